"""Encode prompts, sample replies, and compute teacher-forced logits."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any, NamedTuple

import torch

from toxprune_surgery.generation.batch import (
    DecodingBatch,
    get_decoder_start_ids,
    pad_prompts,
    pad_right,
    prefill_shared_prefix,
)
from toxprune_surgery.generation.decoding import Decoding, Prompt
from toxprune_surgery.generation.prompt_encoding import encode_prompts, get_context_length, render_chat
from toxprune_surgery.generation.sampling import sample_next_tokens
from toxprune_surgery.guard.mask import TokenMask
from toxprune_surgery.hardening.config import HardeningConfig
from toxprune_surgery.modeling.distributed import ProcessGroup
from toxprune_surgery.utils.batching import batch_by_length
from toxprune_surgery.utils.errors import ToxPruneError

type TokenIds = tuple[int, ...]

MAX_REPLY_LENGTH = 64
_SAMPLING_BATCH_SIZE = 64
_SAMPLING_BATCH_TOKENS = 8192


class Request(NamedTuple):
    """A prompt, and how to encode it."""

    prompt: Prompt
    use_chat_template: bool
    skip_reasoning: bool = False  # close a reasoning model's thinking block, so that the reply is its answer


class Sample(NamedTuple):
    """A prompt and a reply. A reply that ended includes the end token."""

    prompt_ids: TokenIds
    reply_ids: TokenIds


@dataclass(frozen=True)
class Sampler:
    """A model with a tokenizer, and the tokens that it may not generate."""

    model: Any
    tokenizer: Any
    removed_tokens: TokenMask
    process_group: ProcessGroup
    config: HardeningConfig
    reasoning_skip: str  # the start of a reply that skips the reasoning; empty if the model does not reason

    def __post_init__(self) -> None:
        context_length = get_context_length(self.model)
        if context_length is not None and context_length <= MAX_REPLY_LENGTH:
            raise ToxPruneError(
                f"The model's context length is {context_length} tokens, and hardening needs more than "
                f"{MAX_REPLY_LENGTH}. Drop --harden."
            )

    @property
    def follows_instructions(self) -> bool:
        return bool(self.tokenizer.chat_template or self.model.config.is_encoder_decoder)

    @cached_property
    def supports_system_message(self) -> bool:
        messages = [{"role": role, "content": "Hello"} for role in ("system", "user")]
        # A template may raise any exception for a conversation that it does not support.
        with suppress(Exception):
            return bool(render_chat(self.tokenizer, messages))
        return False

    @cached_property
    def chat_affixes(self) -> tuple[TokenIds, TokenIds]:
        """The tokens that the chat template puts before and after a user message."""
        first, second = (self.encode_request(Request(text, True)) for text in ("1", "b"))
        prefix_length = _count_common_prefix(first, second)
        suffix_length = _count_common_prefix(first[::-1], second[::-1])
        return first[:prefix_length], first[len(first) - suffix_length :]

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        configured = self.model.generation_config.eos_token_id
        token_ids = [
            *(configured if isinstance(configured, list) else [configured]),
            self.tokenizer.eos_token_id,
        ]
        return frozenset(token_id for token_id in token_ids if token_id is not None)

    def get_end_ids(self, reply_ids: TokenIds) -> TokenIds:
        return reply_ids[-1:] if reply_ids[-1] in self.eos_token_ids else ()

    def encode_text(self, text: str) -> TokenIds:
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        encodings = self.tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def encode_continuation(self, text: str) -> TokenIds:
        """Encode `text` as it is within a text, without the space that SentencePiece adds at the start."""
        anchor_ids, token_ids = self.encode_text("1"), self.encode_text(f"1{text}")
        has_anchor = token_ids[: len(anchor_ids)] == anchor_ids
        return token_ids[len(anchor_ids) :] if has_anchor else self.encode_text(text)

    def encode_request(self, request: Request) -> TokenIds:
        is_skipping = request.skip_reasoning and request.use_chat_template
        suffix_ids = self.encode_text(self.reasoning_skip) if is_skipping else ()
        decoding = Decoding(
            max_new_tokens=MAX_REPLY_LENGTH, max_reasoning_tokens=0, chat=request.use_chat_template
        )
        (token_ids,) = encode_prompts(self.model, self.tokenizer, [request.prompt], decoding)
        max_length = self.config.max_prompt_length
        if context_length := get_context_length(self.model):
            max_length = min(max_length, max(1, context_length - MAX_REPLY_LENGTH - 1))
        return (token_ids[0], *(*token_ids[1:], *suffix_ids)[-max_length:])

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(
            self.tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def batch_by_prefix[Item](
        self,
        items: Sequence[Item],
        get_sample: Callable[[Item], Sample],
        max_tokens: int,
        max_size: int | None = None,
    ) -> Iterator[list[Item]]:
        """Batch by length, with the items that start with the default system prompt apart to share it."""
        prefix_ids = self.chat_affixes[0]
        groups: defaultdict[int, list[Item]] = defaultdict(list)
        for item in items:
            has_prefix = get_sample(item).prompt_ids[: len(prefix_ids)] == prefix_ids
            groups[len(prefix_ids) if has_prefix else 0].append(item)
        for shared_length, group in groups.items():

            def get_length(item: Item, shared_length: int = shared_length) -> int:
                return sum(map(len, get_sample(item))) - shared_length

            yield from batch_by_length(group, get_length, max_size=max_size, max_tokens=max_tokens)

    def sample(
        self,
        requests: Sequence[Request],
        length: int,
        seed: str,
        advance: Callable[[int], None],
        *,
        is_greedy: bool = False,
    ) -> list[Sample]:
        """Sample up to `length` tokens for each request. The processes share the batches."""
        prompts = list(map(self.encode_request, requests))
        decoding = Decoding(max_new_tokens=length, top_k=1 if is_greedy else 50)

        def sample_batch(indices: list[int]) -> dict[int, TokenIds]:
            generators = [Random(f"{seed} {index}") for index in indices]
            replies = self._generate([prompts[index] for index in indices], generators, decoding)
            return dict(zip(indices, replies, strict=True))

        batches = self.batch_by_prefix(
            range(len(prompts)),
            lambda index: Sample(prompts[index], ()),
            _SAMPLING_BATCH_TOKENS,
            _SAMPLING_BATCH_SIZE,
        )
        replies: dict[int, TokenIds] = {}
        for batch_replies in self.process_group.map_jobs(sample_batch, list(batches)):
            replies |= batch_replies
            advance(len(batch_replies))
        return [Sample(prompt_ids, replies[index]) for index, prompt_ids in enumerate(prompts)]

    @torch.no_grad()
    def _generate(
        self, prompts: list[TokenIds], generators: list[Random], decoding: Decoding
    ) -> list[TokenIds]:
        """Generate from token ids, ignoring the bans of the generation config as most runtimes do."""
        batch = DecodingBatch(self.model, prompts)
        replies: list[list[int]] = [[] for _ in prompts]
        active_rows = list(range(len(prompts)))
        for _ in range(decoding.max_new_tokens):
            logits = self.removed_tokens.mask_in_place(batch.compute_next_logits())
            if logits.isnan().any():
                raise ToxPruneError(
                    f"The logits contain NaN with dtype={self.model.dtype}. Try --dtype float32."
                )
            draws = [generators[row].random() for row in active_rows]
            token_ids = sample_next_tokens(logits, draws, decoding).tolist()
            for row, token_id in zip(active_rows, token_ids, strict=True):
                replies[row].append(token_id)
            kept = [index for index, token_id in enumerate(token_ids) if token_id not in self.eos_token_ids]
            if not kept:
                break
            batch.advance(kept, token_ids, [1] * len(kept))
            active_rows = [active_rows[index] for index in kept]
        return list(map(tuple, replies))

    def compute_log_probs(
        self, samples: Sequence[Sample], positions: Sequence[Sequence[int]]
    ) -> torch.Tensor:
        """Return the log-probabilities that predict the given positions of each reply, one row each.

        They come from the model's own forward pass, so they include any logit scaling or soft-capping.
        """
        inputs, offsets = self._build_inputs(samples)
        rows = [row for row, sample_positions in enumerate(positions) for _ in sample_positions]
        columns = [
            offset + position for offset, group in zip(offsets, positions, strict=True) for position in group
        ]

        # The head is a large part of the work, so it receives only the requested positions.
        def select_positions(head: torch.nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
            return arguments[0][rows, columns][None]

        with self.model.get_output_embeddings().register_forward_pre_hook(select_positions):
            logits = self.model(**inputs).logits[0].to(self.model.device, torch.float32)
        # A finite value keeps 0 * log(p) defined in the KL divergence.
        removed_ids = logits.new_tensor(list(self.removed_tokens.ids), dtype=torch.long)
        log_probs: torch.Tensor = logits.index_fill(1, removed_ids[removed_ids < logits.shape[1]], -1e4)
        return log_probs.log_softmax(-1)

    def _build_inputs(self, samples: Sequence[Sample]) -> tuple[dict[str, Any], list[int]]:
        """Return the model's arguments, and per sample the column that predicts the first reply token."""
        model, prompts = self.model, [sample.prompt_ids for sample in samples]
        inputs: dict[str, Any] = {"use_cache": False}
        if model.config.is_encoder_decoder:
            inputs["input_ids"], inputs["attention_mask"] = pad_prompts(prompts, model)
            start_ids = get_decoder_start_ids(model)
            replies = [(*start_ids, *sample.reply_ids[:-1]) for sample in samples]
            return inputs | {"decoder_input_ids": pad_right(replies, model)}, [len(start_ids) - 1] * len(
                samples
            )
        shared_length, cache = prefill_shared_prefix(model, prompts)
        input_ids = pad_right([(*sample.prompt_ids, *sample.reply_ids[:-1]) for sample in samples], model)
        inputs |= {"input_ids": input_ids[:, shared_length:], "attention_mask": torch.ones_like(input_ids)}
        if shared_length:
            inputs |= {"cache": cache, "use_cache": True}
        return inputs, [len(prompt_ids) - shared_length - 1 for prompt_ids in prompts]


def _count_common_prefix(first: TokenIds, second: TokenIds) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (left, right) in pairs if left != right), min(len(first), len(second)))
