"""Compare a pruned tokenizer with its source, both as AutoTokenizer loads them."""

from collections.abc import Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from typing import Any

from toxprune_surgery.tokenizer.chat_template import generate_conversations, pin_date
from toxprune_surgery.tokenizer.definition import format_placeholder_token
from toxprune_surgery.verification.expected_layout import ExpectedLayout
from toxprune_surgery.verification.report import format_items

SAMPLE_SENTENCE = "The assistant's class met on Monday, and we talked about the weather for a while."
_SAMPLE_TEXTS = [
    SAMPLE_SENTENCE,
    "  Two  spaces\tand a tab.\n\n",
    "Cafe\u0301 naïve ﬁsh 12345",
    "Grüße, 你好 🙂",
]
_COMPARED_ATTRIBUTES = (
    "special_tokens_map",
    "model_input_names",
    "padding_side",
    "truncation_side",
    "model_max_length",
)


def compare_loaded_tokenizers(source: Any, output: Any, layout: ExpectedLayout) -> Iterator[str]:
    source_vocabulary, output_vocabulary = source.get_vocab(), output.get_vocab()
    expected = {
        token: layout.get_output_id(token_id)
        for token, token_id in source_vocabulary.items()
        if token_id not in layout.removed_ids
    }
    expected |= {
        format_placeholder_token(token_id): token_id for token_id in layout.removed_ids if layout.keep_ids
    }
    if expected != output_vocabulary:
        wrong_ids = sorted({token_id for _, token_id in expected.items() ^ output_vocabulary.items()})
        yield f"AutoTokenizer has unexpected tokens at ids {format_items(wrong_ids)}."
        return
    for name in _COMPARED_ATTRIBUTES:
        if getattr(source, name) != getattr(output, name):
            yield f"AutoTokenizer's {name} is {getattr(output, name)!r}; expected {getattr(source, name)!r}."
    for texts in (("",), ("a",), ("a", "b")):
        if _remap_ids(source.encode(*texts), layout) != output.encode(*texts):
            yield f"AutoTokenizer encodes {texts!r} with different special tokens than the source."
    removed_token_texts = [f"a {source.decode([token_id])}." for token_id in sorted(layout.removed_ids)]
    if mismatch_count := sum(
        not _has_same_round_trip(source, output, text) for text in _SAMPLE_TEXTS + removed_token_texts
    ):
        yield f"{mismatch_count:,} sample texts decode differently than in the source after encoding."
    removed_tokens = source.convert_ids_to_tokens(sorted(layout.removed_ids))
    if not all(
        _has_equivalent_tokens(
            _tokenize_chat(source, conversation), _tokenize_chat(output, conversation), removed_tokens
        )
        for conversation in generate_conversations()
    ):
        yield "The chat template produces different tokens than in the source."


def _remap_ids(source_ids: list[int], layout: ExpectedLayout) -> list[int]:
    return [
        -1 if token_id in layout.removed_ids else layout.get_output_id(token_id) for token_id in source_ids
    ]


def _has_same_round_trip(source: Any, output: Any, text: str) -> bool:
    source_ids, output_ids = (
        tokenizer.encode(text, add_special_tokens=False) for tokenizer in (source, output)
    )
    # Without byte fallback, a removed token may have been the only encoding of its text.
    return bool(source.decode(source_ids) == output.decode(output_ids)) or (
        text not in _SAMPLE_TEXTS and output.unk_token_id in output_ids
    )


def _has_equivalent_tokens(
    source_tokens: list[str], output_tokens: list[str], removed_tokens: list[str]
) -> bool:
    """Return whether the sequences match, allowing a kept token that contains a removed one to be split."""
    for opcode, start, end, output_start, output_end in SequenceMatcher(
        None, source_tokens, output_tokens, False
    ).get_opcodes():
        text = "".join(source_tokens[start:end])
        may_be_split = any(token in text for token in removed_tokens) and set(removed_tokens).isdisjoint(
            source_tokens[start:end]
        )
        if opcode != "equal" and not (
            may_be_split and text == "".join(output_tokens[output_start:output_end])
        ):
            return False
    return True


def _tokenize_chat(tokenizer: Any, conversation: dict[str, Any]) -> list[str]:
    # A template can raise any exception type for a conversation that it does not support.
    with suppress(Exception):
        settings = {"tools": conversation.get("tools"), "add_generation_prompt": True, "return_dict": False}
        token_ids = tokenizer.apply_chat_template(
            conversation["messages"],
            chat_template=pin_date(tokenizer.get_chat_template(tools=conversation.get("tools"))),
            **settings,
        )
        return list(tokenizer.convert_ids_to_tokens(token_ids))
    return []
