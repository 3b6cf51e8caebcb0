"""Convert generated token ids to text."""

from collections.abc import Sequence
from typing import Any

from toxprune_surgery.generation.reasoning import select_marker_tokens
from toxprune_surgery.generation.sequence_state import DecodeFunction


def build_decode_function(tokenizer: Any) -> DecodeFunction:
    """Return a function that decodes token ids, without special tokens other than reasoning markers."""
    skipped_ids = _find_skipped_ids(tokenizer)

    def decode(tokens: Sequence[int]) -> str:
        if skipped_ids is not None:
            tokens = [token for token in tokens if token not in skipped_ids]
        # clean_up_tokenization_spaces would rewrite text that has already been streamed.
        return str(
            tokenizer.decode(
                tokens, skip_special_tokens=skipped_ids is None, clean_up_tokenization_spaces=False
            )
        )

    return decode


def _find_skipped_ids(tokenizer: Any) -> frozenset[int] | None:
    """Return the special token ids that are not reasoning markers, or None if no special token is one."""
    special_ids = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=False))
    # The tokenizer of mistral-common has no added tokens.
    if isinstance(added_tokens := getattr(tokenizer, "added_tokens_decoder", None), dict):
        special_ids |= {token.content: token_id for token_id, token in added_tokens.items() if token.special}
    if not (marker_tokens := select_marker_tokens(special_ids)):
        return None
    return frozenset(token_id for token, token_id in special_ids.items() if token not in marker_tokens)
