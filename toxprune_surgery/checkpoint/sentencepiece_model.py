"""Prune a SentencePiece model so that it matches tokenizer.json."""

from typing import Any

from toxprune_surgery.tokenizer.definition import format_placeholder_token
from toxprune_surgery.tokenizer.id_map import IdMap
from toxprune_surgery.tokenizer.vocabulary import Vocabulary


def matches_vocabulary(content: bytes, vocabulary: Vocabulary) -> bool:
    return _parse_model(content, vocabulary) is not None


def prune_model(content: bytes, vocabulary: Vocabulary, id_map: IdMap, promotions: dict[str, str]) -> bytes:
    """Return the pruned model. `content` must satisfy `matches_vocabulary`."""
    model = _parse_model(content, vocabulary)
    # SentencePiece merges the highest score first, so this reproduces the merge order of tokenizer.json.
    affected_tokens = {*promotions, *promotions.values()}
    pieces = {piece.piece: piece for piece in model.pieces if piece.piece in affected_tokens}
    scores = {token: pieces[competing_token].score + 0.5 for token, competing_token in promotions.items()}
    for token, score in scores.items():
        pieces[token].score = score
    # Match by token text, because some tokenizers offset the SentencePiece ids.
    removed_id_by_token = {vocabulary.tokens[source_id]: source_id for source_id in id_map.removed_ids}
    for index in reversed(
        [index for index, piece in enumerate(model.pieces) if piece.piece in removed_id_by_token]
    ):
        piece = model.pieces[index]
        if id_map.keep_ids:
            piece.piece, piece.type = format_placeholder_token(removed_id_by_token[piece.piece]), piece.UNUSED
        else:
            del model.pieces[index]
    model.trainer_spec.vocab_size = len(model.pieces)
    # These fields contain the local paths of the training files.
    model.trainer_spec.ClearField("input")
    model.trainer_spec.ClearField("model_prefix")
    model.normalizer_spec.ClearField("normalization_rule_tsv")
    # Drop the self-test samples: SentencePiece does not load a model whose samples encode differently.
    model.DiscardUnknownFields()
    return bytes(model.SerializeToString(deterministic=True))


def _parse_model(content: bytes, vocabulary: Vocabulary) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    try:
        model = ModelProto.FromString(content)
    except DecodeError:
        return None
    token_ids = [
        vocabulary.token_to_id.get(piece.piece, -1) for piece in model.pieces if piece.type == piece.NORMAL
    ]
    return model if token_ids and token_ids[0] >= 0 and token_ids == sorted(token_ids) else None
