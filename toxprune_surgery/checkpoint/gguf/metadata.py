"""Build the metadata of a pruned GGUF file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import orjson

from toxprune_surgery.checkpoint import privacy
from toxprune_surgery.checkpoint.config_ids import remap_settings
from toxprune_surgery.checkpoint.gguf.configs import ARCHITECTURE_KEY, SIZE_KEY_PATTERN, get_token_ids
from toxprune_surgery.checkpoint.gguf.header import MetadataField, ValueType
from toxprune_surgery.tokenizer.definition import Tokenizer, format_placeholder_token
from toxprune_surgery.tokenizer.gguf_tokenizer import (
    EMBEDDED_TOKENIZER_KEY,
    MERGES_KEY,
    SCORES_KEY,
    SUPPRESS_KEY,
    TOKENS_KEY,
    TYPES_KEY,
    TokenType,
    is_merged_by_score,
)
from toxprune_surgery.tokenizer.id_map import IdMap
from toxprune_surgery.utils.errors import ToxPruneError

VERSION_KEY, WORDLIST_KEY = "toxprune.version", "toxprune.wordlist_sha256"
SPLIT_NUMBER_KEY, SPLIT_COUNT_KEY, SPLIT_TENSORS_KEY = "split.no", "split.count", "split.tensors.count"


def build_pruned_fields(
    fields: Mapping[str, MetadataField], tokenizer: Tokenizer, id_map: IdMap, suppressed_ids: Sequence[int]
) -> dict[str, MetadataField]:
    """Apply `id_map` to every key that depends on the vocabulary. `tokenizer` is the source's."""
    metadata = {key: field.value for key, field in fields.items()}
    values = remap_settings(get_token_ids(metadata), id_map) | {
        key: id_map.map_row_count(value)
        for key, value in metadata.items()
        if SIZE_KEY_PATTERN.fullmatch(key) and type(value) is int
    }
    repair = tokenizer.repair_merges(id_map.removed_ids, id_map.keep_ids)
    if not is_merged_by_score(metadata):
        values[MERGES_KEY] = repair.serialize_merges()
    elif MERGES_KEY in metadata:  # llama.cpp ignores these, but transformers reads them
        values[MERGES_KEY] = list(map(" ".join, repair.serialize_merges()))
    pruned = dict(fields)
    if is_merged_by_score(metadata) and repair.promotions and SCORES_KEY in metadata:
        source_scores, token_to_id = metadata[SCORES_KEY], tokenizer.vocabulary.token_to_id
        scores = metadata[SCORES_KEY] = list(source_scores)
        for token, competing_token in repair.promotions.items():
            scores[token_to_id[token]] = source_scores[token_to_id[competing_token]] + 0.5
        pruned[SCORES_KEY] = MetadataField(ValueType.FLOAT32, scores)
    values |= _prune_token_arrays(metadata, id_map)
    pruned |= {key: replace(pruned[key], value=value) for key, value in values.items()}

    still_suppressed = set(metadata.get(SUPPRESS_KEY, ())) - id_map.removed_id_set
    pruned.pop(SUPPRESS_KEY, None)
    if blocked_ids := id_map.get_blocked_ids([*suppressed_ids, *still_suppressed]):
        pruned[SUPPRESS_KEY] = MetadataField(ValueType.INT32, sorted(blocked_ids))
    if (embedded := pruned.pop(EMBEDDED_TOKENIZER_KEY, None)) and (
        text := _prune_embedded_tokenizer(embedded.value, tokenizer, id_map)
    ):
        pruned[EMBEDDED_TOKENIZER_KEY] = MetadataField(ValueType.STRING, text)
    return pruned


def _prune_token_arrays(metadata: Mapping[str, Any], id_map: IdMap) -> dict[str, list[Any]]:
    arrays = {key: list(metadata[key]) for key in (TOKENS_KEY, TYPES_KEY, SCORES_KEY) if metadata.get(key)}
    if not id_map.keep_ids:
        return {
            key: [items[index] for index in id_map.get_kept_ids(len(items))] for key, items in arrays.items()
        }
    for source_id in id_map.removed_ids:
        arrays[TOKENS_KEY][source_id] = format_placeholder_token(source_id)
        if TYPES_KEY in arrays:
            arrays[TYPES_KEY][source_id] = int(TokenType.UNUSED)
    return arrays


def _prune_embedded_tokenizer(text: Any, tokenizer: Tokenizer, id_map: IdMap) -> str | None:
    """Return the pruned tokenizer.json, or None if it is malformed or has other tokens than `tokenizer`."""
    try:
        spec = orjson.loads(text)
        embedded = Tokenizer(spec, {}, is_loaded_verbatim=bool(spec["model"].get("ignore_merges")))
        if embedded.vocabulary.tokens != tokenizer.vocabulary.tokens[: len(embedded.vocabulary)]:
            return None
        return orjson.dumps(embedded.build_pruned_spec(id_map)).decode()
    except ToxPruneError, KeyError, TypeError, ValueError, AttributeError:
        return None


def is_descriptive_key(key: str, metadata: Mapping[str, Any]) -> bool:
    """Whether `key` only describes the file, so that redacting its value does not change the model."""
    return key != ARCHITECTURE_KEY and not key.startswith(
        ("tokenizer.", f"{metadata.get(ARCHITECTURE_KEY)}.")
    )


def redact_fields(fields: Mapping[str, MetadataField]) -> dict[str, MetadataField]:
    """Remove access tokens and local paths, such as the one in `quantize.imatrix.file`."""
    metadata, redacted = {key: field.value for key, field in fields.items()}, {}
    for key, field in fields.items():
        if field.type != ValueType.STRING or not is_descriptive_key(key, metadata):
            redacted[key] = field
            continue
        name = key.rpartition(".")[2]
        value = privacy.sanitize_settings({name: field.value}).get(name)
        if value is not None and not privacy.is_private(key):
            value = (
                list(map(privacy.redact_prose, value))
                if isinstance(value, list)
                else privacy.redact_prose(value)
            )
            redacted[key] = replace(field, value=value)
    return redacted


def build_split_fields(part_index: int, part_count: int, tensor_count: int) -> dict[str, MetadataField]:
    return {
        SPLIT_NUMBER_KEY: MetadataField(ValueType.UINT16, part_index),
        SPLIT_TENSORS_KEY: MetadataField(ValueType.INT32, tensor_count),
        SPLIT_COUNT_KEY: MetadataField(ValueType.UINT16, part_count),
    }
