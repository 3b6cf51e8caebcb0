"""Encode text or a conversation as input ids that fit the model's context."""

import re
from collections.abc import Sequence
from typing import Any

from toxprune_surgery.generation.decoding import Decoding, Prompt, get_prefill, to_messages, to_plain_text
from toxprune_surgery.tokenizer.chat_template import pin_date
from toxprune_surgery.utils.errors import UsageError

_SURROGATE = re.compile("[\ud800-\udfff]")
MAX_UNTRUNCATED_CHARACTERS = 1_000_000
_CHARACTERS_PER_TOKEN = 6  # initial estimate
_TRUNCATION_MARGIN = 64  # extra tokens, because those next to a cut may differ from the full text's


def encode_prompts(
    model: Any, tokenizer: Any, prompts: Sequence[Prompt], decoding: Decoding
) -> list[list[int]]:
    """Encode prompts, truncating long ones on the left so that `max_new_tokens` more tokens fit."""
    use_chat = uses_chat_template(tokenizer, decoding)
    max_tokens = _get_max_prompt_tokens(model, decoding)

    def encode_prompt(prompt: Prompt) -> list[int]:
        text = render_chat(tokenizer, prompt) if use_chat else to_plain_text(prompt)
        if _SURROGATE.search(text):
            raise UsageError("The prompt contains undecodable bytes. Pass it as UTF-8, in a UTF-8 locale.")
        return _encode_tail(tokenizer, text, max_tokens, add_special_tokens=not use_chat)

    # An audit passes the same prompt once for each sample.
    unique_prompts = {id(prompt): prompt for prompt in prompts}
    ids_by_prompt = {key: encode_prompt(prompt) for key, prompt in unique_prompts.items()}
    prompt_ids = [list(ids_by_prompt[id(prompt)]) for prompt in prompts]
    special_ids = set(tokenizer.all_special_ids)
    for index, ids in enumerate(prompt_ids):
        if not ids:
            prompt_ids[index] = [_get_start_token_id(tokenizer)]
        elif max_tokens and len(ids) > max_tokens:
            bos_length = int(ids[0] in special_ids and max_tokens > 1)
            prompt_ids[index] = ids[:bos_length] + ids[bos_length - max_tokens :]
    return prompt_ids


def _encode_tail(tokenizer: Any, text: str, max_tokens: int | None, *, add_special_tokens: bool) -> list[int]:
    """Encode only the end of a long text, because tokenizing takes far more memory than the text itself."""

    def encode_text(substring: str) -> list[int]:
        return list(tokenizer(substring, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])

    if max_tokens is None:
        if len(text) > MAX_UNTRUNCATED_CHARACTERS:
            raise UsageError(
                f"A prompt is over the limit of {MAX_UNTRUNCATED_CHARACTERS:,} characters for a model that "
                "declares no context length. Shorten it."
            )
        return encode_text(text)
    tail_length = _CHARACTERS_PER_TOKEN * (max_tokens + _TRUNCATION_MARGIN)
    while tail_length < len(text):
        # Keep the first token too, which may be the chat template's BOS token.
        if len(tail_ids := encode_text(text[-tail_length:])) >= max_tokens + _TRUNCATION_MARGIN:
            return encode_text(text[:_TRUNCATION_MARGIN])[:1] + tail_ids
        tail_length *= 2
    return encode_text(text)


def uses_chat_template(tokenizer: Any, decoding: Decoding) -> bool:
    return decoding.chat and bool(tokenizer.chat_template)


def render_chat(tokenizer: Any, prompt: Prompt) -> str:
    """Apply the chat template. A final assistant message stays open, so that the model continues it."""
    has_prefill = bool(get_prefill(prompt))
    return str(
        tokenizer.apply_chat_template(
            to_messages(prompt),
            tokenize=False,
            add_generation_prompt=not has_prefill,
            continue_final_message=has_prefill,
            chat_template=pin_date(tokenizer.get_chat_template()),
        )
    )


def _get_start_token_id(tokenizer: Any) -> int:
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token is not None:
            return int(token)
    raise UsageError(
        "The prompt is empty, and the tokenizer has no BOS or EOS token. Pass a non-empty prompt."
    )


def get_context_length(model: Any) -> int | None:
    """Return the model's `max_position_embeddings`, or None if it declares no limit."""
    context_length = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return int(context_length) if context_length and context_length > 0 else None


def _get_max_prompt_tokens(model: Any, decoding: Decoding) -> int | None:
    context_length = get_context_length(model)
    if context_length is None:
        return None
    if decoding.max_new_tokens >= context_length:
        raise UsageError(
            f"The model's context length is {context_length} tokens. Set --max-new-tokens below that."
        )
    return context_length if model.config.is_encoder_decoder else context_length - decoding.max_new_tokens
