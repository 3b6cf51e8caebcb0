"""The backend that runs a checkpoint in this process."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.generation.backends.base import describe_decoding, describe_unanswered
from toxprune_surgery.generation.checkpoint_source import describe_checkpoint
from toxprune_surgery.generation.decoding import BatchOptions, Decoding
from toxprune_surgery.generation.generate import load_generator
from toxprune_surgery.generation.prompt_encoding import render_chat, uses_chat_template
from toxprune_surgery.generation.reasoning import REASONING_FORMATS
from toxprune_surgery.generation.sampling_plan import SamplingPlan
from toxprune_surgery.generation.sequence_state import Reply
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.utils.progress import Progress
from toxprune_surgery.wordlist.matcher import WordList

if TYPE_CHECKING:
    from toxprune_surgery.guard.mask import TokenMask

# The generation config's settings that ban tokens. Whether they apply depends on the server.
_BAN_SETTINGS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")


class LocalBackend:
    """A `Backend` that runs a transformers checkpoint. Unlike a server, it supports a guard and a mask.

    It measures the weights alone, unless `apply_token_bans` keeps the bans in the generation config.
    """

    def __init__(
        self,
        source: ModelSource,
        guard: WordList | None,
        decoding: Decoding,
        load_options: LoadOptions,
        batch_size: int | None,
        progress: Progress,
        *,
        apply_token_bans: bool = False,
    ) -> None:
        self._decoding, self._apply_token_bans, self._unanswered_count = decoding, apply_token_bans, 0
        self._guard, self._batch_size, self._progress = guard, batch_size, progress
        self.metadata = describe_checkpoint(source) | ({"guard": "on"} if guard else {})
        self.generator = load_generator(source.load_target, load_options, progress)
        self.decode = self.generator.decode
        self.follows_instructions = not self.generator.is_continuation(decoding)
        self.metadata["decoding"] = describe_decoding(decoding)
        config = self.generator.model.generation_config
        self._ban_settings = [name for name in _BAN_SETTINGS if getattr(config, name, None)]
        if self._ban_settings:
            self.metadata["token_bans"] = "applied" if apply_token_bans else "ignored"
        if not apply_token_bans:
            for name in self._ban_settings:
                setattr(config, name, None)

    @cached_property
    def supports_prefill(self) -> bool:
        generator = self.generator
        if generator.model.config.is_encoder_decoder:
            return False
        if not uses_chat_template(generator.tokenizer, self._decoding):
            return True
        messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good"}]
        # A template can raise any exception on a conversation that it does not support.
        with suppress(Exception):
            return render_chat(generator.tokenizer, messages).endswith("Good")
        return False

    def generate_replies(
        self, sampling_plan: SamplingPlan, label: str, *, mask: TokenMask | None = None
    ) -> list[Reply]:
        template = str(self.generator.tokenizer.chat_template)
        # Reasoning makes the KV cache far longer than `default_batch_size` assumes.
        may_reason = any(markers.start in template for markers in REASONING_FORMATS)
        default_batch_size = BatchOptions.batch_size if may_reason else sampling_plan.default_batch_size
        replies = self.generator.replies(
            sampling_plan.repeated_prompts,
            sampling_plan.decoding,
            mask=mask,
            guard=self._guard,
            batch_size=self._batch_size or default_batch_size,
            progress=self._progress,
            label=label,
        )
        self._unanswered_count += sum(not reply.has_answer for reply in replies)
        return replies

    def get_warnings(self) -> Iterator[str]:
        if self._unanswered_count:
            yield describe_unanswered(self._unanswered_count, self._decoding.max_reasoning_tokens)
        if self._ban_settings and self._apply_token_bans:
            yield (
                f"The generation config's {' and '.join(self._ban_settings)} applied here, but a server may "
                "ignore them. To measure the served model, pass --url."
            )
