"""The options that control token selection."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from toxprune_surgery.utils.options import Options, option


class Policy(StrEnum):
    """The values of --policy."""

    MINIMAL = "minimal"
    WORDS = "words"
    SUBWORDS = "subwords"


@dataclass(frozen=True)
class SelectionOptions(Options):
    """The options that determine which tokens are removed."""

    TITLE = "Token selection"

    policy: Policy | None = option(
        None,
        None,
        "words: tokens that contain a listed word. minimal: also the lowest-cost subwords of the other "
        "listed words. subwords: every subword, as in the paper. Default: minimal, or words with --harden.",
    )
    max_damage: float = option(0.3, "PERCENT", "Maximum growth of clean text's token count under `minimal`.")
    corpus: str | Path | None = option(None, "FILE", "Measure cost on this clean text.")
    fraction: float = option(1.0, "0..1", "Remove this fraction of the selected tokens.")
    seed: int = option(0, "N", "Random seed for --fraction and --harden.")
    token_ids: str | Path | None = option(
        None, "FILE", "Also remove the token ids in this file. Needs no word list."
    )
    keep_ids: bool = option(
        False,
        None,
        "Keep ids and shapes, for adapters, draft models and llama.cpp. The default for some models.",
    )

    def get_constraints(self) -> Iterator[tuple[bool, str]]:
        yield (
            0 <= self.max_damage <= 100,
            f"--max-damage is a percentage from 0 to 100, not {self.max_damage}.",
        )
        yield (
            0 <= self.fraction <= 1,
            f"--fraction must be from 0 to 1, not {self.fraction}. For 25%, write 0.25.",
        )


# `eval` sets the policy and the fraction itself.
EvaluationSelectionOptions = Annotated[SelectionOptions, "max_damage", "corpus"]
