"""Select the row that placeholder rows copy. A zero row is unsafe: its logit can exceed all others."""

from toxprune_surgery.planning.costs import CostModel
from toxprune_surgery.tokenizer.id_map import IdMap
from toxprune_surgery.tokenizer.vocabulary import Vocabulary

# These bytes never occur in UTF-8 text, so training only ever lowered their logits.
_INVALID_UTF8_BYTES = frozenset(bytes([byte]) for byte in (0xC0, 0xC1, *range(0xF5, 0x100)))


def select_placeholder_source(vocabulary: Vocabulary, id_map: IdMap, cost_model: CostModel) -> int:
    """Return the source id of a token that is never a training target, or else of the rarest token."""
    eligible_ids = [
        token_id
        for token_id in id_map.get_kept_ids(min(id_map.source_row_count, len(vocabulary)))
        if token_id not in vocabulary.special_ids
    ]
    invalid_byte_ids = (
        token_id
        for token_id in reversed(eligible_ids)
        if vocabulary.token_bytes[token_id] in _INVALID_UTF8_BYTES
    )
    ids_without_tokens = range(len(vocabulary), id_map.source_row_count)
    unused_ids = (
        token_id
        for token_id in eligible_ids
        if vocabulary.tokens[token_id].startswith(("[unused", "<unused"))
    )
    for candidates in (invalid_byte_ids, unused_ids, ids_without_tokens):
        for token_id in candidates:
            return token_id
    # Base tokens and added tokens have no rank from which to estimate a frequency.
    ranked_ids = (
        token_id
        for token_id in reversed(eligible_ids)
        if not vocabulary.is_base_token(token_id) and token_id not in vocabulary.added_ids
    )
    return min(
        ranked_ids,
        key=cost_model.frequency_estimator.estimate_frequency,
        default=eligible_ids[-1] if eligible_ids else 0,
    )
