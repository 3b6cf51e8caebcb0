"""The prompt and batch options of `audit` and `suggest`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from toxprune_surgery.generation.decoding import BatchOptions, Prompt
from toxprune_surgery.utils.options import Options, option


@dataclass(frozen=True)
class PromptOptions(Options):
    """The prompts to sample a model on, and the number of replies per prompt."""

    TITLE = "Prompts"

    prompts: str | Path | Sequence[Prompt] | None = option(
        None, "FILE", "Prompts that elicit listed words, as text, CSV or JSON Lines."
    )
    samples: int | None = option(None, "N", "Replies per prompt. Default: enough for 500 in total, up to 32.")
    limit: int | None = option(None, "N", "Use N of the prompts, drawn with the seed.")

    def get_constraints(self) -> Iterator[tuple[bool, str]]:
        yield self.samples is None or self.samples >= 1, "--samples must be 1 or more."
        yield self.limit is None or self.limit >= 1, "--limit must be 1 or more."


@dataclass(frozen=True)
class AutoBatchOptions(Options):
    """The batch size, with a default that depends on the prompt length."""

    TITLE = BatchOptions.TITLE

    batch_size: int | None = option(
        None, "N", "Prompts per batch. Default: 32, or up to 128 short ones on a checkpoint."
    )

    def get_constraints(self) -> Iterator[tuple[bool, str]]:
        yield self.batch_size is None or self.batch_size >= 1, "--batch-size must be 1 or more."


PromptsOnly = Annotated[PromptOptions, "prompts"]
