"""The options of `verify`."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from toxprune_surgery.utils.options import Options, option


class VerificationLevel(StrEnum):
    """The depth of verification. Each level includes the preceding ones."""

    NONE = "none"
    FILES = "files"
    MODEL = "model"
    FULL = "full"


@dataclass(frozen=True)
class VerificationOptions(Options):
    """What `verify` compares the output with, and at which level."""

    TITLE = "Checks"

    source: str | Path | None = option(None, "MODEL", "Also compare with the checkpoint that was pruned.")
    token_ids: str | Path | None = option(None, "FILE", "Also check that the prune covered these token ids.")
    level: VerificationLevel = option(VerificationLevel.MODEL, "files|model|full", "The verification level.")

    def get_constraints(self) -> Iterator[tuple[bool, str]]:
        yield self.level != VerificationLevel.NONE, "--level must be one of files, model, full."
