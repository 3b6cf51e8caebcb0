"""Compare an output's configs with its manifest, and key by key with the source's configs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from toxprune_surgery.checkpoint.config_files import (
    GENERATION_CONFIG_NAME,
    MODEL_CONFIG_NAME,
    CheckpointConfigs,
)
from toxprune_surgery.checkpoint.config_ids import (
    extract_ids,
    is_id_key,
    is_size_key,
    is_vocabulary_dependent_key,
)
from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.checkpoint.reader import Checkpoint
from toxprune_surgery.tokenizer.vocabulary import Json, Vocabulary
from toxprune_surgery.verification.expected_layout import ExpectedLayout
from toxprune_surgery.verification.privacy_checks import apply_redactions
from toxprune_surgery.verification.report import format_items

# These lists suppress or bias tokens. An item that refers to a removed token must be dropped.
_TOKEN_FILTER_KEYS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")
_IGNORED_KEYS = ("transformers_weights", "_from_model_config")
_TOKEN_KEY_PATTERN = re.compile(
    r"token|words|decoder_ids|sequence_bias|vocab|newline|(bos|eos|pad|unk|mask|stop)_"
)


def compare_configs_with_manifest(configs: CheckpointConfigs, manifest: Manifest) -> Iterator[str]:
    layout = ExpectedLayout(manifest)
    row_count = layout.row_count
    if configs.model.vocab_size != row_count:
        yield (
            f"{MODEL_CONFIG_NAME} has a vocabulary size of {configs.model.vocab_size:,}; "
            f"the manifest implies {row_count:,}."
        )
    allowed_ids = set(map(layout.get_output_id, manifest.rowless_ids))
    for key, token_id in dict.fromkeys(configs.list_token_ids()):
        if token_id >= row_count and token_id not in allowed_ids:
            yield f"{key} in a config contains the id {token_id}, out of range for {row_count:,} rows."
    suppress_tokens = configs.auxiliary.get(GENERATION_CONFIG_NAME, {}).get("suppress_tokens") or ()
    if unsuppressed_ids := sorted(layout.suppressed_ids.difference(suppress_tokens)):
        yield f"suppress_tokens in {GENERATION_CONFIG_NAME} is missing {format_items(unsuppressed_ids)}."


def compare_configs_with_source(
    source: Checkpoint, output_configs: CheckpointConfigs, manifest: Manifest
) -> Iterator[str]:
    layout = ExpectedLayout(manifest)
    source_configs, vocabulary = source.configs, source.tokenizer.vocabulary
    # Sections include the config class's defaults, which must be compared as well.
    output_sections = {section.path: section.values for section in output_configs.model.sections}
    for section in source_configs.model.sections:
        if not all(apply_redactions({key: {}}, MODEL_CONFIG_NAME, manifest) for key in section.path):
            continue
        comparator = _ConfigComparator(
            MODEL_CONFIG_NAME, manifest, layout, vocabulary, section.has_separate_vocabulary
        )
        yield from comparator.compare_settings(
            _drop_nested_configs(section.values), _drop_nested_configs(output_sections.get(section.path, {}))
        )
    for name in sorted(source_configs.auxiliary.keys() | output_configs.auxiliary.keys()):
        default = _infer_generation_config(source_configs) if name == GENERATION_CONFIG_NAME else {}
        yield from _ConfigComparator(name, manifest, layout, vocabulary).compare_settings(
            source_configs.auxiliary.get(name, default), output_configs.auxiliary.get(name, {})
        )


def _drop_nested_configs(values: Json) -> Json:
    """Return `values` without its nested configs, which are compared as separate sections."""
    return {
        key: value
        for key, value in values.items()
        if not isinstance(value, dict) or is_vocabulary_dependent_key(key) or key in ("label2id", "id2label")
    }


def _infer_generation_config(configs: CheckpointConfigs) -> Json:
    """Without a generation config, transformers takes each setting from the outermost config that has it."""
    generation_config: Json = {}
    for section in configs.model.text_sections:
        for key in configs.generation_keys:
            if section.values.get(key) is not None:
                generation_config.setdefault(key, section.values[key])
    return generation_config


@dataclass(frozen=True)
class _ConfigComparator:
    """Compares one config file, or one section of it, with the expected result of pruning."""

    file_name: str
    manifest: Manifest
    layout: ExpectedLayout
    source_vocabulary: Vocabulary
    # True for a submodel with a separate vocabulary. Its ids may or may not refer to the text vocabulary.
    has_separate_vocabulary: bool = False

    def compare_settings(self, source_settings: Json, output_settings: Json) -> Iterator[str]:
        source_settings = apply_redactions(source_settings, self.file_name, self.manifest)
        if self.manifest.format <= 2:
            output_settings = apply_redactions(output_settings, self.file_name, self.manifest)
        for key in sorted((source_settings.keys() | output_settings.keys()).difference(_IGNORED_KEYS)):
            source_value, output_value = source_settings.get(key), output_settings.get(key)
            if (
                isinstance(source_value, dict)
                and isinstance(output_value, dict)
                and not is_vocabulary_dependent_key(key)
            ):
                yield from self.compare_settings(source_value, output_value)
                continue
            expected = self._get_expected_value(key, source_value)
            if (
                key == "suppress_tokens"
                and self.file_name == GENERATION_CONFIG_NAME
                and self.layout.suppressed_ids
            ):
                expected = sorted(self.layout.suppressed_ids.union(expected or ()))
            if not _is_equal(output_value, expected) and not (
                self.has_separate_vocabulary and _is_equal(output_value, source_value)
            ):
                yield f"{key} in {self.file_name} is {output_value!r:.80}; expected {expected!r:.80}."
            elif (
                not _is_equal(output_value, source_value)
                and is_id_key(key)
                and not self._is_confirmed_id_key(key, source_value)
            ):
                yield f"{key} in {self.file_name} was renumbered but may not be a token id."

    def _get_expected_value(self, key: str, value: Any) -> Any:
        removed_ids, get_output_id = self.layout.removed_ids, self.layout.get_output_id
        if not value:
            return value
        if is_size_key(key) and type(value) is int:
            is_vocabulary_size = not self.has_separate_vocabulary and (
                self.file_name == MODEL_CONFIG_NAME or value == self.layout.source_row_count
            )
            return self.layout.get_output_length(value) if is_vocabulary_size else value
        if key == "id_to_text":
            return {
                str(get_output_id(int(source_id))): text
                for source_id, text in value.items()
                if int(source_id) not in removed_ids
            }
        if key == "vocab_list":
            return [item for source_id, item in enumerate(value) if source_id not in removed_ids]
        if key == "vocabulary_map":
            return {
                text: get_output_id(source_id)
                for text, source_id in value.items()
                if source_id not in removed_ids
            }
        if key in _TOKEN_FILTER_KEYS and isinstance(value, list):
            value = [item for item in value if removed_ids.isdisjoint(extract_ids(key, [item]))] or None
        if key == "sequence_bias":
            return value and [[self._remap_ids(token_ids), bias] for token_ids, bias in value]
        if key == "forced_decoder_ids":
            return [[position, self._remap_ids(token_id)] for position, token_id in value]
        return self._remap_ids(value) if is_id_key(key) or key == "vocab_offset" else value

    def _remap_ids(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._remap_ids(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self._remap_ids, value))
        return self.layout.get_output_id(value) if type(value) is int else value

    def _is_confirmed_id_key(self, key: str, value: Any) -> bool:
        """Cross-check `is_id_key`: `key` refers to tokens, or only added or out-of-range ids moved."""
        moved_ids = (
            source_id
            for source_id in extract_ids(key, value)
            if self.layout.get_output_id(source_id) != source_id
        )
        is_added_token = (
            source_id in self.source_vocabulary.added_ids or source_id >= len(self.source_vocabulary)
            for source_id in moved_ids
        )
        return bool(_TOKEN_KEY_PATTERN.search(key)) or all(is_added_token)


def _is_equal(first: Any, second: Any) -> bool:
    return repr(first) == repr(second)  # compares repr, because NaN != NaN
