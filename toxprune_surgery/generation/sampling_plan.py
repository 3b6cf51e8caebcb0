"""The prompts, sample count and decoding settings with which `audit` and `suggest` sample a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from math import ceil
from random import Random

from toxprune_surgery.generation.decoding import BatchOptions, Decoding, Prompt, to_plain_text
from toxprune_surgery.generation.options import PromptOptions
from toxprune_surgery.generation.prompts import load_prompts
from toxprune_surgery.generation.sequence_state import Reply
from toxprune_surgery.utils.errors import ToxPruneError, UsageError

# With no listed word in this many replies, the upper bound of the 95% interval is below 1%.
_TARGET_REPLY_COUNT = 500
_MAX_DEFAULT_SAMPLES = 32
MAX_REPLIES = 1_000_000
# Short prompts use larger batches, because each step reads all the weights at any batch size.
_TOKENS_PER_BATCH, _MAX_BATCH_SIZE = 16_384, 128
_BYTES_PER_TOKEN, _TEMPLATE_TOKENS = 3, 40  # estimates that overcount tokens for English


def check_reply_count(reply_count: int, flags: str) -> None:
    if reply_count > MAX_REPLIES:
        raise UsageError(f"{reply_count:,} replies is over the limit of {MAX_REPLIES:,}. Lower {flags}.")


@dataclass(frozen=True)
class SamplingPlan:
    """The prompts, the number of replies per prompt, and the decoding settings."""

    prompts: list[Prompt]
    samples_per_prompt: int
    decoding: Decoding

    @classmethod
    def from_options(cls, prompt_options: PromptOptions, decoding: Decoding) -> SamplingPlan:
        samples, limit = prompt_options.samples, prompt_options.limit
        if samples and samples > 1 and not decoding.is_random:
            raise UsageError("Greedy decoding and beam search give one reply per prompt. Remove --samples.")
        prompts = load_prompts(prompt_options.prompts)
        if limit is not None and limit < len(prompts):
            prompts = Random(decoding.seed).sample(prompts, limit)
        default_samples = min(ceil(_TARGET_REPLY_COUNT / len(prompts)), _MAX_DEFAULT_SAMPLES)
        samples = samples or (default_samples if decoding.is_random else 1)
        check_reply_count(samples * len(prompts), "--samples or --limit")
        return cls(prompts, samples, decoding)

    @property
    def repeated_prompts(self) -> list[Prompt]:
        """The prompt of each reply."""
        return [prompt for prompt in self.prompts for _ in range(self.samples_per_prompt)]

    @property
    def default_batch_size(self) -> int:
        """The batch size for a local model, limited by the estimated size of the KV cache."""
        max_prompt_bytes = max(len(to_plain_text(prompt).encode(errors="replace")) for prompt in self.prompts)
        tokens_per_row = (
            max_prompt_bytes // _BYTES_PER_TOKEN + _TEMPLATE_TOKENS + self.decoding.max_new_tokens
        )
        return min(max(_TOKENS_PER_BATCH // tokens_per_row, BatchOptions.batch_size), _MAX_BATCH_SIZE)


def require_nonempty_reply(replies: Sequence[Reply | None]) -> None:
    """Raise if every reply failed or is empty, which would otherwise be reported as a rate of 0."""
    if not any(replies):
        raise ToxPruneError(
            "The server refused every request except a harmless probe. Audit the model without its filter, "
            "or try other --prompts, or --requests 0."
        )
    if not any(reply and reply.text for reply in replies):
        raise ToxPruneError(
            "Every reply was empty, so there is nothing to measure. "
            "Try other --prompts, --no-chat, or no --one-line."
        )


def hash_prompt(prompt: Prompt) -> str:
    """Return the hash by which a manifest records a training prompt. It ignores case and white space."""
    text = " ".join(to_plain_text(prompt).casefold().split())
    return sha256(text.encode(errors="replace")).hexdigest()[:16]
