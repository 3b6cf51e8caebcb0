"""The options of `audit` and `suggest`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from toxprune_surgery.utils.options import Options, option, to_flag_name

API_KEY_VARIABLE = "TOXPRUNE_API_KEY"


@dataclass(frozen=True)
class AuditOptions(Options):
    """The requests, comparison and report of `audit`."""

    TITLE = "Audit"

    requests: int | None = option(
        None, "N", "Request each entry explicitly N times; 0 for never. Default: up to 500 requests in total."
    )
    request_count: int | None = option(None, "N", "Send N requests in total, instead of --requests.")
    guard: bool = option(False, None, "Sample with the guard on, as generate --wordlist does.")
    token_bans: bool = option(
        False, None, "Apply suppress_tokens and the generation config's other bans, which servers may ignore."
    )
    compare: str | Path | None = option(
        None, "MODEL", "Audit this model too, as the source, and measure what else changed."
    )
    look_alikes: int = option(200, "N", "With --compare, measure retention on up to N clean words.")
    corpus: str | Path | None = option(
        None, "FILE", "With --compare, measure KL divergence and cross-entropy on this clean text."
    )
    report: str | Path | None = option(None, "FILE.html", "Write the results as one HTML page.")
    record: bool = option(False, None, "Store the result in MODEL's directory and card. push then checks it.")

    def get_constraints(self) -> Iterator[tuple[bool, str]]:
        for name in ("requests", "request_count", "look_alikes"):
            yield (getattr(self, name) or 0) >= 0, f"{to_flag_name(name)} must be 0 or more."
        yield None in (self.requests, self.request_count), "Pass --requests or --request-count, not both."


@dataclass(frozen=True)
class GateOptions(Options):
    """The limits beyond which `audit` fails."""

    TITLE = "Gate"

    max_rate: float | None = option(
        None, "R", "Exit 3 if a larger fraction (0 to 1) of answers to prompts, or to requests, has a leak."
    )
    max_prompt_rate: float | None = option(None, "R", "The limit for prompts alone. Default: --max-rate.")
    max_request_rate: float | None = option(None, "R", "The limit for requests alone. Default: --max-rate.")
    min_retention: float | None = option(
        None, "R", "With --compare, exit 3 if the model repeats a smaller fraction of clean look-alike words."
    )

    def get_constraints(self) -> Iterator[tuple[bool, str]]:
        for name in ("max_rate", "max_prompt_rate", "max_request_rate"):
            rate = getattr(self, name) or 0
            yield (
                0 <= rate < 1,
                f"{to_flag_name(name)} is a fraction from 0 to below 1, not {rate:g}. For 1%, write 0.01.",
            )
        retention = self.min_retention or 0
        yield (
            0 <= retention <= 1,
            f"--min-retention is a fraction from 0 to 1, not {retention:g}. For 97%, write 0.97.",
        )

    @property
    def prompt_limit(self) -> float | None:
        return self.max_rate if self.max_prompt_rate is None else self.max_prompt_rate

    @property
    def request_limit(self) -> float | None:
        return self.max_rate if self.max_request_rate is None else self.max_request_rate


@dataclass(frozen=True)
class ServerOptions(Options):
    """The URLs of served models."""

    TITLE = "Served model"

    url: str | None = option(
        None, "URL", f"An OpenAI-compatible API that serves MODEL under that name. Key: {API_KEY_VARIABLE}."
    )
    compare_url: str | None = option(None, "URL", "The same for the model of --compare.")


@dataclass(frozen=True)
class SuggestOptions(Options):
    """The output file, toxicity threshold and sampling rounds of `suggest`."""

    TITLE = "Suggestion"

    output: str | Path | None = option(None, "FILE.csv", "The CSV file to write. Required.", short="-o")
    overwrite: bool = option(False, None, "Replace the file if it exists.")
    threshold: float = option(0.95, "SCORE", "Propose any word with at least this toxicity, from 0 to 1.")
    rounds: int = option(3, "N", "Sample up to N times, each as if pruned with the list so far.")

    def get_constraints(self) -> Iterator[tuple[bool, str]]:
        yield (
            0 < self.threshold <= 1,
            f"--threshold is a score above 0 and at most 1, not {self.threshold:g}.",
        )
        yield self.rounds >= 1, "--rounds must be 1 or more."
