"""The prompt type, and the options for decoding and batching."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from toxprune_surgery.utils.options import Options, option

# Text, or messages with a "role" and a "content".
Prompt = str | Sequence[Mapping[str, str]]


def get_prefill(prompt: Prompt) -> str:
    """Return the last message if it is the assistant's, which the reply then continues. Otherwise ""."""
    if isinstance(prompt, str) or not prompt or prompt[-1]["role"] != "assistant":
        return ""
    return prompt[-1]["content"]


def to_messages(prompt: Prompt) -> list[Mapping[str, str]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def to_plain_text(prompt: Prompt) -> str:
    if isinstance(prompt, str):
        return prompt
    text = "".join(f"{message['content']}\n" for message in prompt)
    return text.removesuffix("\n") if get_prefill(prompt) else text


@dataclass(frozen=True)
class Decoding(Options):
    """How each next token is chosen.

    Args:
        **options: Those under "Decoding" in `toxprune generate --help`, with `_` for `-`.

    >>> Decoding(temperature=0).is_random
    False
    """

    TITLE = "Decoding"

    max_new_tokens: int = option(40, "N", "Maximum reply length, in tokens, after any reasoning.")
    temperature: float = option(1.0, "T", "Sampling temperature; 0 is greedy.")
    top_k: int = option(50, "K", "Sample from the K most likely tokens; 0 for all.")
    top_p: float = option(1.0, "P", "Sample from the most likely tokens whose probabilities sum to P.")
    beams: int = option(1, "N", "Above 1, use beam search instead of sampling.")
    repetition_penalty: float = option(1.0, "R", "Above 1, discourage repeated tokens.")
    seed: int = option(0, "N", "The same seed gives the same replies.")
    one_line: bool = option(False, None, "End each reply at its first line break.")
    chat: bool = option(True, None, "Use the chat template where there is one.")
    max_reasoning_tokens: int = option(2048, "N", "Maximum length of the reasoning before an answer.")

    def get_constraints(self) -> Iterator[tuple[bool, str]]:
        yield self.max_new_tokens >= 1, "--max-new-tokens must be 1 or more."
        yield self.max_reasoning_tokens >= 0, "--max-reasoning-tokens must be 0 or more."
        yield 0 <= self.temperature < math.inf, "--temperature must be 0 (greedy) or more."
        yield self.seed >= 0, "--seed must be 0 or more."
        yield self.top_k >= 0, "--top-k must be 0 (no limit) or more."
        yield 0 < self.top_p <= 1, "--top-p must be above 0 and at most 1."
        yield 1 <= self.beams <= 256, "--beams must be from 1 to 256."
        yield 0 < self.repetition_penalty < math.inf, "--repetition-penalty must be above 0."

    @property
    def is_random(self) -> bool:
        return self.beams == 1 and self.temperature > 0 and self.top_k != 1


@dataclass(frozen=True)
class BatchOptions(Options):
    """The batch size, with a fixed default."""

    TITLE = "Model"

    batch_size: int = option(32, "N", "Prompts per batch.")

    def get_constraints(self) -> Iterator[tuple[bool, str]]:
        yield self.batch_size >= 1, "--batch-size must be 1 or more."
