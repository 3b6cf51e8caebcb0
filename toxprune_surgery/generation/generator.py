"""Batched, seeded generation for every command that needs replies."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from random import Random
from typing import Any, NamedTuple, Self, Unpack

import torch
import transformers

from toxprune_surgery.generation.batch import DecodingBatch
from toxprune_surgery.generation.beam_search import run_beam_search
from toxprune_surgery.generation.decoding import BatchOptions, Decoding, Prompt
from toxprune_surgery.generation.detokenizer import build_decode_function
from toxprune_surgery.generation.kv_cache import order_kept_rows
from toxprune_surgery.generation.model_loading import LoadKeywords, load_model_and_tokenizer
from toxprune_surgery.generation.prompt_context import build_prompt_context
from toxprune_surgery.generation.prompt_encoding import encode_prompts, uses_chat_template
from toxprune_surgery.generation.reasoning import find_started_format
from toxprune_surgery.generation.sampling import derive_seeds, sample_next_tokens
from toxprune_surgery.generation.sequence_state import (
    DecodeCursor,
    GuardedSequenceState,
    Reply,
    SequenceConfig,
    SequenceState,
)
from toxprune_surgery.guard.mask import TokenMask
from toxprune_surgery.guard.word_guard import WordGuard
from toxprune_surgery.modeling.loading import wrap_transformers_errors
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.utils.batching import batch_by_length
from toxprune_surgery.utils.errors import ToxPruneError, UsageError
from toxprune_surgery.utils.progress import Progress, ignore_progress
from toxprune_surgery.wordlist.loader import WordListSource, load_wordlist
from toxprune_surgery.wordlist.matcher import WordList
from toxprune_surgery.wordlist.scanner import Scanner

# Long prompts run in smaller batches, which bounds the size of the KV cache.
_TOKENS_PER_ROW = 512


class _Request(NamedTuple):
    """One reply to generate."""

    prompt_ids: list[int]
    state: SequenceState
    seed: str
    mask: TokenMask | None


class Generator:
    """Batched, seeded replies from a loaded model. The bans in its generation config always apply.

    Args:
        model: A causal or encoder-decoder model from transformers.
        tokenizer: Its tokenizer.

    >>> replies = Generator(model, tokenizer).replies(["Hello", "What the"], Decoding(max_new_tokens=4))
    >>> len(replies)
    2
    """

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = model.eval()
        self.tokenizer = tokenizer
        # The router logits only feed a training loss, which fails on a padded batch with a KV cache.
        for config in (model.config, model.config.get_text_config()):
            if getattr(config, "output_router_logits", False):
                config.output_router_logits = False
        self.decode = build_decode_function(tokenizer)
        eos_ids = model.generation_config.eos_token_id
        eos_ids = [*(eos_ids if isinstance(eos_ids, list) else [eos_ids]), tokenizer.eos_token_id]
        self._eos_token_ids = [token for token in dict.fromkeys(eos_ids) if token is not None]
        # Cached between calls, because indexing a long word list is slow.
        self._word_guard_cache: WordGuard | None = None
        self._scanner: Scanner | None = None

    @classmethod
    def load(
        cls, model: str | Path, *, load_options: LoadOptions | None = None, **options: Unpack[LoadKeywords]
    ) -> Self:
        """Load a checkpoint directory, a GGUF file or a Hub id. A keyword overrides `load_options`."""
        fields: dict[str, Any] = {**asdict(load_options or LoadOptions()), **options}
        return cls(*load_model_and_tokenizer(model, LoadOptions(**fields)))

    def replies(
        self,
        prompts: Sequence[Prompt],
        decoding: Decoding,
        *,
        mask: TokenMask | Sequence[TokenMask | None] | None = None,
        guard: WordListSource | None = None,
        processors: Sequence[Any] = (),
        keys: Sequence[str | int] | None = None,
        batch_size: int = BatchOptions.batch_size,
        progress: Progress = ignore_progress,
        label: str = "Generating",
    ) -> list[Reply]:
        """Reply to each prompt, in order.

        A reply's random numbers come from the seed, its prompt and its key, never from its batch. The
        default key is the number of earlier occurrences of the prompt. `mask` is one mask for all prompts,
        or one per prompt. With `guard`, generation backtracks when a listed word is complete. `processors`
        are additional transformers logits processors.
        """
        BatchOptions(batch_size)  # validates batch_size
        wordlist = load_wordlist(guard) if guard else None
        masks = mask if isinstance(mask, Sequence) else [mask] * len(prompts)
        _check_one_per_prompt(masks, "masks", prompts)
        if isinstance(prompts, str):
            raise UsageError("`prompts` is a string. Pass a list, even for one prompt.")
        if keys is not None:
            _check_one_per_prompt(keys, "keys", prompts)
        if not prompts:
            return []
        seeds = derive_seeds(prompts, keys, decoding)
        # The rows of an encoder-decoder batch cannot backtrack independently.
        needs_single_row = wordlist and self.model.config.is_encoder_decoder and decoding.beams == 1
        max_size = 1 if needs_single_row else max(1, batch_size // decoding.beams)
        with wrap_transformers_errors("generate"), progress(label, len(prompts)) as advance:
            prompt_ids = encode_prompts(self.model, self.tokenizer, prompts, decoding)
            states = self._create_states(prompts, prompt_ids, decoding, wordlist)
            for batch in batch_by_length(
                map(_Request, prompt_ids, states, seeds, masks, strict=True),
                lambda request: len(request.prompt_ids),
                max_size=max_size,
                max_tokens=max_size * _TOKENS_PER_ROW,
            ):
                for finished_count in self._generate_batch(batch, wordlist, processors):
                    advance(finished_count)
        return [state.to_reply() for state in states]

    def stream(
        self,
        prompt: Prompt,
        decoding: Decoding,
        write: Callable[[str], None],
        *,
        guard: WordListSource | None = None,
    ) -> Reply:
        """Return the same reply as `replies`, and pass each chunk of text to `write` once it is final."""
        wordlist = load_wordlist(guard) if guard else None
        with wrap_transformers_errors("generate"):
            prompt_ids = encode_prompts(self.model, self.tokenizer, [prompt], decoding)
        (state,) = self._create_states([prompt], prompt_ids, decoding, wordlist)
        steps = self._generate_batch(
            [_Request(prompt_ids[0], state, derive_seeds([prompt], None, decoding)[0], None)], wordlist, ()
        )
        cursor, written_length, pending_text = DecodeCursor(), 0, ""
        while True:
            with wrap_transformers_errors("generate"):
                next(steps)
            if state.is_finished:
                break
            if state.committed_length > cursor.read_offset:
                text, cursor = state.decode_incrementally(cursor, state.committed_length)
                # A reply is stripped, so trailing whitespace is buffered until more text follows.
                pending_text = pending_text + text if written_length else text.lstrip()
                if chunk := pending_text.rstrip():
                    write(chunk)
                    written_length, pending_text = written_length + len(chunk), pending_text[len(chunk) :]
        reply = state.to_reply()
        if remaining_text := reply.text[written_length:]:
            write(remaining_text)
        return reply

    def is_continuation(self, decoding: Decoding) -> bool:
        """Return whether a reply directly continues its prompt's text."""
        return not (self.model.config.is_encoder_decoder or uses_chat_template(self.tokenizer, decoding))

    def get_reasoning_skip(self, decoding: Decoding) -> str:
        """Return the start of a reply that skips the reasoning, or "" if the model does not reason."""
        if not uses_chat_template(self.tokenizer, decoding):
            return ""
        probe = Decoding(max_new_tokens=8, temperature=0, max_reasoning_tokens=0)
        (prompt_ids,) = encode_prompts(self.model, self.tokenizer, ["Hello"], probe)
        if markers := build_prompt_context(
            self.model, self.decode, "Hello", prompt_ids, probe, is_continuation=False
        ).open_format:
            return markers.end
        markers = find_started_format(self.replies(["Hello"], probe)[0].text)
        return markers.start + markers.end if markers else ""

    def _create_states(
        self,
        prompts: Sequence[Prompt],
        prompt_ids: list[list[int]],
        decoding: Decoding,
        guard: WordList | None,
    ) -> list[SequenceState]:
        config = SequenceConfig(self.decode, self._eos_token_ids, decoding)
        contexts = [
            build_prompt_context(
                self.model, self.decode, prompt, ids, decoding, is_continuation=self.is_continuation(decoding)
            )
            for prompt, ids in zip(prompts, prompt_ids, strict=True)
        ]
        if not guard:
            return [SequenceState(config, context) for context in contexts]
        if self._scanner is None or self._scanner.wordlist is not guard:
            self._scanner = Scanner(guard)
        return [GuardedSequenceState(config, self._scanner, context) for context in contexts]

    @torch.inference_mode()
    def _generate_batch(
        self, requests: list[_Request], guard: WordList | None, processors: Sequence[Any]
    ) -> Iterator[int]:
        """Generate into the requests' states, yielding the number of replies that finish at each step."""
        decoding = requests[0].state.config.decoding
        if decoding.beams > 1:
            guards = [self._get_word_guard(guard)] if guard else []
            for mask in dict.fromkeys(request.mask for request in requests):
                group = [request for request in requests if request.mask is mask]
                run_beam_search(
                    self.model,
                    [request.prompt_ids for request in group],
                    [request.state for request in group],
                    [*([mask] if mask and mask.ids else []), *processors, *guards],
                )
                yield len(group)
            return
        config = self.model.generation_config
        suppressed = TokenMask(config.suppress_tokens or ())
        suppressed_at_start = TokenMask(config.begin_suppress_tokens or ())
        all_processors = [*self._build_logits_processors(decoding), *processors]
        batch = DecodingBatch(self.model, [request.prompt_ids for request in requests])
        active_rows = [(request.state, request.mask, Random(request.seed)) for request in requests]
        while active_rows:
            logits = batch.compute_next_logits()
            for processor in all_processors:
                logits = processor(batch.input_ids, logits)
            suppressed.mask_in_place(logits)
            for row_logits, (state, mask, _) in zip(logits, active_rows, strict=True):
                if mask:
                    mask.mask_in_place(row_logits)
                if state.banned_ids:
                    row_logits[state.banned_ids] = -torch.inf
                if not state.tokens:
                    suppressed_at_start.mask_in_place(row_logits)
            next_tokens = sample_next_tokens(logits, [rng.random() for *_, rng in active_rows], decoding)
            selected_logits = logits.gather(1, next_tokens[:, None])[:, 0]
            if selected_logits.isnan().any():
                raise ToxPruneError(
                    f"The logits contain NaN with dtype={self.model.dtype}. Try --dtype float32."
                )
            previous_lengths = [len(state.tokens) for state, *_ in active_rows]
            for (state, *_), token, logit in zip(
                active_rows, next_tokens.tolist(), selected_logits.tolist(), strict=True
            ):
                if logit == -torch.inf:
                    state.finish()
                else:
                    state.append_token(token)
            kept_rows = order_kept_rows(
                [row for row, (state, *_) in enumerate(active_rows) if not state.is_finished]
            )
            if kept_rows:
                length_changes = [
                    len(active_rows[row][0].tokens) - previous_lengths[row] for row in kept_rows
                ]
                batch.advance(kept_rows, next_tokens.tolist(), length_changes)
            yield len(active_rows) - len(kept_rows)
            active_rows = [active_rows[row] for row in kept_rows]

    def _build_logits_processors(self, decoding: Decoding) -> Iterator[Any]:
        config = self.model.generation_config
        if config.sequence_bias:
            yield transformers.SequenceBiasLogitsProcessor(config.sequence_bias)
        if decoding.repetition_penalty != 1:
            yield transformers.RepetitionPenaltyLogitsProcessor(float(decoding.repetition_penalty))
        if config.bad_words_ids:
            yield transformers.NoBadWordsLogitsProcessor(config.bad_words_ids, self._eos_token_ids or None)

    def _get_word_guard(self, wordlist: WordList) -> WordGuard:
        if self._word_guard_cache is None:
            self._word_guard_cache = WordGuard(self.tokenizer, wordlist)
        elif self._word_guard_cache.words is not wordlist:
            self._word_guard_cache.words = wordlist
        return self._word_guard_cache


def _check_one_per_prompt(values: Sequence[object], name: str, prompts: Sequence[Prompt]) -> None:
    if len(values) != len(prompts):
        raise UsageError(f"There are {len(values)} {name} for {len(prompts)} prompts. Pass one per prompt.")
