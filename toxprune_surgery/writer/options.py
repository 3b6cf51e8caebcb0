"""The output options of `prune`."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from toxprune_surgery.utils.options import Options, option
from toxprune_surgery.verification.options import VerificationLevel

MAX_PAD_TO = 65_536
_SIZE_PATTERN = re.compile(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i)?)?b?")


@dataclass(frozen=True)
class OutputOptions(Options):
    """Where and how the pruned checkpoint is written, and how it is verified."""

    TITLE = "Output"

    output: str | Path | None = option(
        None, "DIR", "The output directory. Default: ./<model name>-pruned.", short="-o"
    )
    overwrite: bool = option(False, None, "Replace an earlier output.")
    max_shard_size: str | int | None = option(
        None, "SIZE", "The maximum shard size, such as 5GB. Default: keep the source's shards."
    )
    pad_to: int = option(1, "N", "Pad the vocabulary to a multiple of N rows.")
    move_ids: bool = option(False, None, "Renumber token ids even if a runtime depends on them.")
    link: bool = option(False, None, "Hard-link unchanged shards to the source's.")
    allow_private_code: bool = option(
        False, None, "Copy model code even if it seems to contain a secret or a personal path."
    )
    verify: VerificationLevel = option(VerificationLevel.MODEL, None, "The verification level.")
    dry_run: bool = option(False, None, "Show the plan, and write nothing.")

    def get_constraints(self) -> Iterator[tuple[bool, str]]:
        yield (
            1 <= self.pad_to <= MAX_PAD_TO,
            f"--pad-to must be from 1 to {MAX_PAD_TO}, not {self.pad_to}. A typical value is 64.",
        )
        yield (
            self.max_shard_size is None or self.max_shard_bytes is not None,
            f"--max-shard-size takes a size such as 500MB or 5GB, not {self.max_shard_size!r}.",
        )

    @property
    def max_shard_bytes(self) -> int | None:
        """`max_shard_size` in bytes, or None. 5GB is 5 * 10**9, as in transformers; 5GiB is 5 * 2**30."""
        match = _SIZE_PATTERN.fullmatch(str(self.max_shard_size).strip().lower())
        if match is None:
            return None
        number, prefix, binary_marker = match.groups(" ")
        byte_count = float(number) * (1024 if binary_marker == "i" else 1000) ** " kmgt".index(prefix)
        return int(byte_count) if 1 <= byte_count < math.inf else None
