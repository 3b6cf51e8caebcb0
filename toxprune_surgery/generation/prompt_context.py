"""Derive a reply's prefill, open reasoning format and reasoning limit from its prompt."""

from typing import Any

from toxprune_surgery.generation.decoding import Decoding, Prompt, get_prefill
from toxprune_surgery.generation.prompt_encoding import get_context_length
from toxprune_surgery.generation.reasoning import find_open_format
from toxprune_surgery.generation.sequence_state import DecodeFunction, PromptContext

_MAX_MARKER_TOKENS = 32  # enough for a reasoning marker in a byte-level vocabulary


def build_prompt_context(
    model: Any,
    decode: DecodeFunction,
    prompt: Prompt,
    prompt_ids: list[int],
    decoding: Decoding,
    *,
    is_continuation: bool,
) -> PromptContext:
    prefill = "" if model.config.is_encoder_decoder else get_prefill(prompt)
    max_reasoning_tokens = decoding.max_reasoning_tokens
    if context_length := get_context_length(model):
        free_tokens = context_length - len(prompt_ids) - decoding.max_new_tokens
        max_reasoning_tokens = max(0, min(max_reasoning_tokens, free_tokens))
    return PromptContext(
        prompt_ids if prefill or is_continuation else (),
        prefill,
        find_open_format(decode(prompt_ids[-_MAX_MARKER_TOKENS:])),
        max_reasoning_tokens,
    )
