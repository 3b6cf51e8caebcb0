"""The progress-reporting interface, which keeps long-running jobs independent of the display."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

ProgressCallback = Callable[[int], None]


class Progress(Protocol):
    """A factory of progress tasks, such as progress bars."""

    def __call__(
        self, label: str, total: int | None = None, *, in_bytes: bool = False
    ) -> AbstractContextManager[ProgressCallback]:
        """Start a task. The context manager yields a thread-safe callback that takes each increment."""


def ignore_progress(
    label: str, total: int | None = None, *, in_bytes: bool = False
) -> AbstractContextManager[ProgressCallback]:
    """The no-op implementation of `Progress`."""
    return nullcontext(lambda increment: None)
