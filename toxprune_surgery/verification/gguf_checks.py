"""Check the metadata of a pruned GGUF model. llama.cpp loads a stale merge or id without an error."""

from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any

import orjson

from toxprune_surgery.checkpoint import stream
from toxprune_surgery.checkpoint.gguf.configs import SIZE_KEY_PATTERN, get_token_ids
from toxprune_surgery.checkpoint.gguf.header import GgufFile, ValueType
from toxprune_surgery.checkpoint.gguf.metadata import VERSION_KEY, WORDLIST_KEY, is_descriptive_key
from toxprune_surgery.checkpoint.gguf.modelfile import MODELFILE_NAME, read_modelfile
from toxprune_surgery.checkpoint.manifest import GgufRecord, Manifest
from toxprune_surgery.checkpoint.privacy import redact_prose
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.checkpoint.stream import FileSpan
from toxprune_surgery.tokenizer.gguf_tokenizer import (
    CHAT_TEMPLATE_KEY,
    EMBEDDED_TOKENIZER_KEY,
    MERGES_KEY,
    SCORES_KEY,
    SUPPRESS_KEY,
    TOKENS_KEY,
    TYPES_KEY,
    TokenType,
    is_merged_by_score,
)
from toxprune_surgery.tokenizer.vocabulary import Vocabulary
from toxprune_surgery.verification.expected_layout import ExpectedLayout
from toxprune_surgery.verification.gguf_reader import parse_header
from toxprune_surgery.verification.report import format_items

# Other checks cover these keys.
_SKIPPED_KEYS = (TOKENS_KEY, MERGES_KEY, SUPPRESS_KEY, EMBEDDED_TOKENIZER_KEY, VERSION_KEY, WORDLIST_KEY)


def check_gguf_files(output: ModelSource) -> Iterator[str]:
    """Check that a second reader finds the same metadata and tensors, and that the Modelfile loads them."""
    for part in map(output.read_gguf_part, output.gguf_names):
        file = FileSpan.from_file(part.path)
        offsets = [tensor.data.start for tensor in part.tensors if isinstance(tensor.data, FileSpan)]
        try:
            header = parse_header(stream.read_bytes(file[: min(offsets, default=len(file))]), len(file))
        except (ValueError, LookupError) as error:
            yield f"llama.cpp cannot load {part.path.name}: {error}."
            continue
        values = {key: (int(field.type), field.value) for key, field in part.fields.items()}
        tensors = [
            (item.name, item.shape, offset) for item, offset in zip(part.tensors, offsets, strict=True)
        ]
        if header.tensors != tensors or not _is_equal(header.values, values):
            yield f"Two readers disagree on the header of {part.path.name}."
    if MODELFILE_NAME in output.file_names:
        model_path = read_modelfile(output.fetch_file(MODELFILE_NAME)).find_model_path()
        if model_path.resolve() != output.path.resolve():
            yield f"FROM in {MODELFILE_NAME} does not name {output.path.name}."


def check_gguf_metadata(
    output: ModelSource, row_count: int, manifest: Manifest, record: GgufRecord, source: ModelSource | None
) -> Iterator[str]:
    """Compare the metadata with the manifest and, if `source` is set, key by key with the source's."""
    part, layout = output.read_gguf_part(output.gguf_names[0]), ExpectedLayout(manifest)
    metadata = part.metadata
    if row_count != layout.row_count:
        yield f"The embedding has {row_count:,} rows; the manifest implies {layout.row_count:,}."
    expected_values = {VERSION_KEY: manifest.version, WORDLIST_KEY: manifest.wordlist_sha256}
    expected_values |= {key: _remap_ids(value, layout) for key, value in record["token_ids"].items()}
    for key in sorted({*expected_values, *get_token_ids(metadata)}):
        if metadata.get(key) != expected_values.get(key):
            yield f"{key} is {metadata.get(key)!r:.80}; expected {expected_values.get(key)!r:.80}."
    suppress_field = part.fields.get(SUPPRESS_KEY)
    if suppress_field and suppress_field.type != ValueType.INT32:
        yield f"{SUPPRESS_KEY} is not an INT32 array, so llama.cpp rejects it."
    if missing_ids := sorted(layout.suppressed_ids.difference(metadata.get(SUPPRESS_KEY, ()))):
        yield f"{SUPPRESS_KEY} is missing {format_items(missing_ids)}."
    yield from _check_token_arrays(metadata)
    template_digest = sha256(str(metadata.get(CHAT_TEMPLATE_KEY)).encode()).hexdigest()
    if manifest.input_masks and template_digest != manifest.input_masks[-1].pattern_sha256:
        yield f"{CHAT_TEMPLATE_KEY} does not have the input masks in the manifest."
    if source:
        yield from _compare_with_source(source.read_gguf_part(source.gguf_names[0]), part, manifest, record)


def _check_token_arrays(metadata: Mapping[str, Any]) -> Iterator[str]:
    """The vocabulary checks cover the merges that llama.cpp uses, but not these copies of the vocabulary."""
    tokens = metadata[TOKENS_KEY]
    if is_merged_by_score(metadata) and MERGES_KEY in metadata:
        results = {merge.replace(" ", "", 1) for merge in metadata[MERGES_KEY]}
        if stale_count := len(results.difference(tokens)):
            yield f"{MERGES_KEY} produces {stale_count:,} tokens that are not in the vocabulary."
    if EMBEDDED_TOKENIZER_KEY in metadata:
        try:
            embedded_tokens = Vocabulary(orjson.loads(metadata[EMBEDDED_TOKENIZER_KEY])).tokens
        except KeyError, TypeError, ValueError, AttributeError:
            embedded_tokens = []
        if not embedded_tokens or embedded_tokens != tokens[: len(embedded_tokens)]:
            yield f"{EMBEDDED_TOKENIZER_KEY} has other tokens than {TOKENS_KEY}."


def _compare_with_source(
    source: GgufFile, output: GgufFile, manifest: Manifest, record: GgufRecord
) -> Iterator[str]:
    source_fields, metadata, layout = source.fields, output.metadata, ExpectedLayout(manifest)
    for key in sorted({*source_fields, *output.fields}.difference(_SKIPPED_KEYS, record["token_ids"])):
        is_redacted = redact_prose(key) in record["redacted_keys"] and is_descriptive_key(key, metadata)
        if is_redacted or key.startswith("split."):
            continue
        if key not in source_fields or key not in metadata:
            yield f"{key} is only in the {'output' if key in metadata else 'source'}."
            continue
        expected, actual = source_fields[key].value, metadata[key]
        if SIZE_KEY_PATTERN.fullmatch(key) and type(expected) is int:
            expected = layout.get_output_length(expected)
        elif (
            key.startswith(CHAT_TEMPLATE_KEY) and manifest.options["mask_input"] and isinstance(expected, str)
        ):
            actual = (
                str(actual)[-len(expected) :] if expected else ""
            )  # the masking code precedes the template
        elif key in (TYPES_KEY, SCORES_KEY):
            expected = _get_expected_array(key, expected, actual, layout, record["promoted_ids"])
        if not _is_equal(actual, expected):
            yield f"{key} is {actual!r:.80}; expected {expected!r:.80}."
        elif output.fields[key].type != source_fields[key].type and key != SCORES_KEY:
            yield f"{key} has the type {output.fields[key].type.name}, unlike in the source."
    if record["token_ids"] != get_token_ids(source.metadata):
        yield "The special token ids in the manifest are not the source's."
    still_suppressed = set(source.metadata.get(SUPPRESS_KEY, ())) - layout.removed_ids
    if set(metadata.get(SUPPRESS_KEY, ())) != {
        *map(layout.get_output_id, still_suppressed),
        *layout.suppressed_ids,
    }:
        yield f"{SUPPRESS_KEY} is not the source's plus the ids in the manifest."
    if not is_merged_by_score(metadata):
        yield from _compare_merges(source.metadata, metadata, layout)


def _get_expected_array(
    key: str,
    source_items: list[Any],
    output_items: list[Any],
    layout: ExpectedLayout,
    promoted_ids: Sequence[int],
) -> list[Any]:
    items = list(source_items)
    for source_id in promoted_ids if key == SCORES_KEY else ():
        # Merge repair raises these scores, and the damage check measures the result.
        if source_id < len(items) and (output_id := layout.get_output_id(source_id)) < len(output_items):
            items[source_id] = max(items[source_id], output_items[output_id])
    if not layout.keep_ids:
        return [item for source_id, item in enumerate(items) if source_id not in layout.removed_ids]
    return [
        int(TokenType.UNUSED) if key == TYPES_KEY and source_id in layout.removed_ids else item
        for source_id, item in enumerate(items)
    ]


def _compare_merges(
    source: Mapping[str, Any], output: Mapping[str, Any], layout: ExpectedLayout
) -> Iterator[str]:
    source_tokens = source[TOKENS_KEY]
    removed_tokens = {source_tokens[index] for index in layout.removed_ids if index < len(source_tokens)}
    lost_merges = [
        merge
        for merge in set(source.get(MERGES_KEY, ())).difference(output.get(MERGES_KEY, ()))
        if removed_tokens.isdisjoint([*merge.split(" "), merge.replace(" ", "")])
    ]
    if lost_merges:
        yield f"{MERGES_KEY} lacks {len(lost_merges):,} of the source's merges between kept tokens."


def _remap_ids(value: int | list[int], layout: ExpectedLayout) -> Any:
    return list(map(layout.get_output_id, value)) if isinstance(value, list) else layout.get_output_id(value)


def _is_equal(first: Any, second: Any) -> bool:
    return bool(first == second) or repr(first) == repr(second)  # NaN != NaN
