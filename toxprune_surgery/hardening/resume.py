"""Store the finished steps of a hardening run, so that an interrupted run resumes."""

import logging
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from toxprune_surgery.modeling.distributed import ProcessGroup

logger = logging.getLogger(__name__)


class ResumeState:
    """Results by step name, in one file that only rank 0 reads and writes.

    The values are tensors and built-in containers, which `torch.load` reads without running any code.
    """

    def __init__(self, path: Path, fingerprint: str, process_group: ProcessGroup) -> None:
        self._path, self._fingerprint, self._process_group = path, fingerprint, process_group
        self._results: dict[str, Any] = process_group.broadcast(
            self._read() if process_group.rank == 0 else None
        )

    def _read(self) -> dict[str, Any]:
        if not self._path.exists():
            return {}
        try:
            fingerprint, results = torch.load(self._path, map_location="cpu", weights_only=True)
        except RuntimeError, ValueError, TypeError, EOFError, OSError, pickle.UnpicklingError:
            logger.info("%s is unreadable, so hardening starts again.", self._path)
            return {}
        if fingerprint != self._fingerprint:
            logger.info("%s is from a run with other inputs, so hardening starts again.", self._path)
            return {}
        logger.info("Resuming from %s.", self._path)
        return dict(results)

    def get_result(self, name: str) -> Any:
        return self._results.get(name)

    def save_result(self, name: str, result: Any) -> None:
        self._results[name] = result
        if self._process_group.rank == 0:
            staged_path = self._path.with_suffix(".tmp")
            try:
                with staged_path.open("wb") as file:
                    torch.save((self._fingerprint, self._results), file)
                staged_path.replace(self._path)
            finally:
                staged_path.unlink(missing_ok=True)

    def get_or_compute[Result](self, name: str, compute: Callable[[], Result]) -> Result:
        """Return the stored result, or else compute it. All processes continue with that of rank 0."""
        if name not in self._results:
            self.save_result(name, self._process_group.broadcast(compute()))
        result: Result = self._results[name]
        return result
