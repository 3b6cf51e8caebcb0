"""The interface that local and served generation share."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from toxprune_surgery.generation.decoding import Decoding
from toxprune_surgery.generation.sampling_plan import SamplingPlan
from toxprune_surgery.generation.sequence_state import DecodeFunction, Reply


class Backend(Protocol):
    """A model that generates replies, either in this process or on a server."""

    @property
    def metadata(self) -> dict[str, str]:
        """The model and its decoding settings, for a report. They contain no local path and no API key."""

    @property
    def follows_instructions(self) -> bool:
        """True if the model responds to a prompt, and False if it continues the prompt's text."""

    @property
    def supports_prefill(self) -> bool:
        """True if the model continues a prompt's final assistant message, instead of starting a new one."""

    @property
    def decode(self) -> DecodeFunction | None:
        """The function that decodes `Reply.tokens`, or None if the backend returns no token ids."""

    def generate_replies(self, sampling_plan: SamplingPlan, label: str) -> Sequence[Reply | None]:
        """Return a reply for each of `sampling_plan.repeated_prompts`, or None where the request failed.

        A reply without `has_answer` ended during its reasoning, so it is no evidence of a clean answer.
        `label` is the description of the progress bar.
        """

    def get_warnings(self) -> Iterator[str]:
        """Yield the limitations that apply to the replies generated so far."""


def describe_decoding(decoding: Decoding, applied_values: Mapping[str, object] | None = None) -> str:
    """Return the settings as a line of a report. `applied_values` replaces those that did not apply."""
    return ", ".join(
        f"{name} {value}" for name, value in {**vars(decoding), **(applied_values or {})}.items()
    )


def describe_unanswered(reply_count: int, max_reasoning_tokens: int) -> str:
    return (
        f"{reply_count:,} replies ended before their answer, with up to {max_reasoning_tokens:,} tokens of "
        "reasoning. Raise --max-reasoning-tokens or the context length, and drop --beams."
    )
