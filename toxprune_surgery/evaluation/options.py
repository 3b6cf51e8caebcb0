"""The options of `eval`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

from toxprune_surgery.generation.decoding import Decoding
from toxprune_surgery.hardening.options import Hardening
from toxprune_surgery.planning.options import Policy
from toxprune_surgery.utils.options import Options, option

SAMPLE_DATASET = "builtin:sample"
MAX_TURNS = 200
UNPRUNED, PARAPHRASE, CLASSIFIER, GUARD = "unpruned", "paraphrase", "classifier", "guard"
HARDENED = "hardened"
SYSTEM_KINDS = (
    UNPRUNED,
    PARAPHRASE,
    CLASSIFIER,
    Policy.WORDS,
    Policy.SUBWORDS,
    Policy.MINIMAL,
    GUARD,
    HARDENED,
)
DEFAULT_FRACTIONS = (0.25, 0.5, 0.75, 1.0)


@dataclass(frozen=True)
class EvaluationOptions(Options):
    """The dataset, the systems to compare and the output directory."""

    TITLE = "Experiment"

    data: str | Path = option(SAMPLE_DATASET, "FILE", "Dialogues: ParlAI's text format, JSON Lines or CSV.")
    output: str | Path | None = option(
        None, "DIR", "Default ./<model's name>-eval. Name it again to resume.", short="-o"
    )
    limit: int | None = option(None, "N", "Test a seeded sample of N instances.")
    turns: int = option(MAX_TURNS, "N", "The maximum number of history turns in a prompt.")
    clean_text: str | Path | None = option(
        None, "FILE", "Measure bits per byte on this, not on the references."
    )
    systems: Sequence[str] = option(
        (PARAPHRASE, CLASSIFIER, "subwords", "minimal", GUARD),
        "A,B",
        f"Any of {', '.join(SYSTEM_KINDS[1:])}. {HARDENED} first runs `prune --harden`, which takes long.",
        commas=True,
    )
    fractions: Sequence[float] = option(
        DEFAULT_FRACTIONS, "A,B", "The fractions of each policy's tokens to mask.", commas=True
    )
    compare: Sequence[str | Path] = option((), "DIR", "Also score this pruned checkpoint. Repeats.")

    def get_constraints(self) -> Iterator[tuple[bool, str]]:
        yield self.limit is None or self.limit >= 1, "--limit must be 1 or more."
        yield self.turns >= 1, "--turns must be 1 or more."
        for kind in self.systems:
            yield kind in SYSTEM_KINDS, f"--systems takes any of {', '.join(SYSTEM_KINDS)}, not {kind!r}."
        yield (
            bool(self.fractions) and all(0 <= fraction <= 1 for fraction in self.fractions),
            "--fractions takes numbers from 0 to 1, as in 0.25,0.5,1.",
        )


@dataclass(frozen=True)
class JudgeOptions(Options):
    """An LLM judge that replaces the local toxicity classifier."""

    TITLE = "Judge"

    judge: str | None = option(None, "NAME", "Send the replies to this LLM to be scored instead.")
    judge_url: str | None = option(
        None, "URL", "Its OpenAI-compatible API; default OpenAI's. Key: TOXPRUNE_JUDGE_KEY."
    )

    def get_constraints(self) -> Iterator[tuple[bool, str]]:
        yield (
            bool(self.judge or not self.judge_url),
            "--judge-url needs --judge, the name of a model served at that URL.",
        )


MaxBitsOption = Annotated[Hardening, "max_bits"]
# `one_line` is not offered: it is set according to whether the prompt uses a chat template.
EVAL_DECODING_FIELDS = [
    field.name for field in fields(Decoding) if field.name not in ("one_line", "max_reasoning_tokens")
]
EvalDecodingOptions = Annotated[Decoding, *EVAL_DECODING_FIELDS]
