"""Negative log-likelihood of texts under a model, with and without some of its tokens."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from toxprune_surgery.generation.batch import pad_right
from toxprune_surgery.generation.decoding import Decoding
from toxprune_surgery.generation.prompt_encoding import encode_prompts, get_context_length
from toxprune_surgery.modeling.loading import wrap_transformers_errors
from toxprune_surgery.utils.batching import batch_by_length
from toxprune_surgery.utils.errors import ToxPruneError

TokenIds = tuple[int, ...]
_MAX_WINDOW_TOKENS = 256
_MAX_BATCH_TOKENS = 512  # small, because each position has logits for the whole vocabulary


def compute_nll(logits: torch.Tensor, target_ids: torch.Tensor, kept_mask: torch.Tensor) -> torch.Tensor:
    """Return each target's negative log-likelihood in nats, with shape (..., variants).

    Args:
        logits: Shape (..., vocabulary). Overwritten, to avoid a copy.
        target_ids: Shape (...).
        kept_mask: Shape (vocabulary, variants), with 1 for a kept token and 0 for a removed one. The
            softmax is normalized over the kept tokens, as it is after the removed rows are deleted.
    """
    logits -= logits.amax(-1, keepdim=True)
    target_logits = logits.gather(-1, target_ids[..., None])
    return (logits.exp_() @ kept_mask).log() - target_logits


@torch.inference_mode()
def compute_text_bits(
    model: Any, tokenizer: Any, variants: Sequence[tuple[Sequence[int], Sequence[Sequence[int]]]]
) -> list[list[float]]:
    """Return the negative log-likelihood in bits, indexed by variant and then by text.

    A variant is a pair: its removed token ids, and its encoding of each text. Variants encode most
    texts identically, so each distinct window of tokens runs through the model once.
    """
    windows_by_variant = [split_into_windows(model, tokenizer, texts) for _, texts in variants]
    unique_windows = {window for texts in windows_by_variant for windows in texts for window in windows}
    bits_by_window: dict[TokenIds, list[float]] = {}
    kept_mask = None
    for batch, target_ids, logits in iter_window_logits(model, tokenizer, unique_windows):
        if kept_mask is None:
            kept_mask = logits.new_ones(logits.shape[-1], len(variants))
            for variant_index, (removed_ids, _) in enumerate(variants):
                kept_mask[[token for token in removed_ids if token < len(kept_mask)], variant_index] = 0
        for window, nll in zip(batch, compute_nll(logits, target_ids, kept_mask), strict=True):
            bits_by_window[window] = (nll[: len(window)].sum(0) / math.log(2)).tolist()
    if not all(math.isfinite(bits) for window_bits in bits_by_window.values() for bits in window_bits):
        raise ToxPruneError(
            f"The log-likelihood is not finite with dtype={model.dtype}. Try --dtype float32."
        )
    return [
        [sum(bits_by_window[window][variant_index] for window in windows) for windows in texts]
        for variant_index, texts in enumerate(windows_by_variant)
    ]


def split_into_windows(model: Any, tokenizer: Any, texts: Sequence[Sequence[int]]) -> list[list[TokenIds]]:
    """Split each text's token ids into windows that fit the model's context."""
    size = _MAX_WINDOW_TOKENS
    if context_length := get_context_length(model):
        size = min(size, context_length - len(_get_start_ids(model, tokenizer)))
    return [[tuple(ids[start : start + size]) for start in range(0, len(ids), size)] for ids in texts]


def iter_window_logits(
    model: Any, tokenizer: Any, windows: set[TokenIds]
) -> Iterator[tuple[list[TokenIds], torch.Tensor, torch.Tensor]]:
    """Yield each batch of windows, its right-padded ids, and the logits that predict each id."""
    start_ids = _get_start_ids(model, tokenizer)
    for batch in batch_by_length(sorted(windows), len, max_tokens=_MAX_BATCH_TOKENS):
        with wrap_transformers_errors("score the clean text"):
            target_ids, logits = _compute_target_logits(model, start_ids, batch)
        yield batch, target_ids, logits


def _get_start_ids(model: Any, tokenizer: Any) -> list[int]:
    return encode_prompts(model, tokenizer, [""], Decoding(max_new_tokens=1, chat=False))[0]


def _compute_target_logits(
    model: Any, start_ids: list[int], batch: list[TokenIds]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the right-padded target ids, and the logits that predict each of them."""
    target_ids = pad_right(batch, model)
    input_ids = target_ids.new_tensor([start_ids] * len(batch))
    if model.config.is_encoder_decoder:
        logits = model(input_ids=input_ids, labels=target_ids).logits
    else:
        input_ids = torch.cat([input_ids, target_ids[:, :-1]], dim=1)
        logits = model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False).logits
    return target_ids, logits[:, -target_ids.shape[1] :].to(target_ids.device, torch.float32)
