"""Find and remap the token ids and vocabulary sizes in a model's JSON configs."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from toxprune_surgery.tokenizer.id_map import IdMap
from toxprune_surgery.tokenizer.vocabulary import Json
from toxprune_surgery.utils.errors import ToxPruneError

_ID_KEY_PATTERN = re.compile(
    r"""
      tokens?_(ids?|index|idx|offset)$ | suppress_tokens$ | _(start|end|patch)_token$
    | (^|_)(bos|eos|pad|unk|mask|sep|cls|eo[dmt]|[be]o[aiv]|stop|blank)_ids?$  # a special token's role
    | ^(bos|eos|pad|unk|mask)_index$
    | (^|_)(im|img|image|video|vision|audio|slice|frame|point|center|seg|think)_\w+_ids?$ | newline_id$
    | ^(bad_words|force_words|forced_decoder)_ids$
    | (^|_)(lang|task)_(code_)?to_(code_)?id$
    """,
    re.VERBOSE,
)
_NON_TOKEN_ID_KEY_PATTERN = re.compile(
    r"(^|_)layer|hook|label|expert|speaker|codec|codebook|stream|^t2u_|^vocoder_|^char_|^(subs|tag)_pad"
    r"|^(lang|default_prompt|model|task|device)_ids?$"
)
_SIZE_KEY_PATTERN = re.compile(
    r"^_?((text|decoder|src|tgt|input|output|padded|unpadded|org|ori)_)?vocab_size(_per_layer_input)?$"
    r"|^n_words$"
)
# A removed token is dropped from these settings. A token in any other id setting is protected.
_OPTIONAL_ID_KEYS = {
    "suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "vocabulary_map",
}  # fmt: skip
_ID_INDEXED_KEYS = {"id_to_text", "vocab_list"}
_TEXT_SECTION_NAMES = (
    "text_config", "decoder", "generator", "language_config", "llm_config", "thinker_config",
    "decoder_config",
)  # fmt: skip
# Components with a separate vocabulary, even if its size equals that of the text vocabulary.
_SEPARATE_VOCABULARY_COMPONENTS = ("qformer", "talker", "t2u", "vocoder", "code2wav", "token2wav", "vq")
_ID_HASHING_KEY_PATTERN = re.compile(r"hash_byte|hash_buckets|ngram_vocab|engram|ple\.ngram")
_SHARED_RANGE_KEY = "codebook_vocab_size"


def is_id_key(key: str) -> bool:
    return key in _OPTIONAL_ID_KEYS or bool(
        _ID_KEY_PATTERN.search(key) and not _NON_TOKEN_ID_KEY_PATTERN.search(key)
    )


def is_ambiguous_id_key(key: str) -> bool:
    """Return whether `key` names an id that may or may not be a token id. Its value is never remapped."""
    return key.endswith(("_id", "_ids")) and not is_id_key(key) and not _NON_TOKEN_ID_KEY_PATTERN.search(key)


def is_size_key(key: str) -> bool:
    return bool(_SIZE_KEY_PATTERN.search(key))


def is_vocabulary_dependent_key(key: str) -> bool:
    return is_id_key(key) or key in _ID_INDEXED_KEYS or key == "vocab_offset" or is_size_key(key)


def is_id_related_key(key: str) -> bool:
    return (
        is_vocabulary_dependent_key(key)
        or key == _SHARED_RANGE_KEY
        or bool(_ID_HASHING_KEY_PATTERN.search(key))
    )


@dataclass(frozen=True)
class ConfigSection:
    """The root config or a nested config. `values` includes the class defaults that the file omits."""

    path: tuple[str, ...]
    values: Json
    class_metadata: Json
    has_separate_vocabulary: bool


class ModelConfig:
    """A parsed `config.json`. `metadata_by_model_type` is the "models" table of the transformers metadata."""

    def __init__(self, raw: Json, metadata_by_model_type: Mapping[str, Json]) -> None:
        self.raw = raw
        root_metadata = metadata_by_model_type.get(str(raw.get("model_type")), {})
        sections_by_path = {
            path: (values, class_metadata)
            for path, values, class_metadata in _iter_sections(raw, (), root_metadata, metadata_by_model_type)
        }
        sizes = {path: _get_vocab_size(values) for path, (values, _) in sections_by_path.items()}
        text_path, self.vocab_size = _find_text_section(sizes)
        separate_roots = [
            path
            for path, size in sizes.items()
            if not _is_within(text_path, path)
            and (path[-1].startswith(_SEPARATE_VOCABULARY_COMPONENTS) or size not in (None, self.vocab_size))
        ]
        self.sections = [
            ConfigSection(
                path,
                values,
                class_metadata,
                has_separate_vocabulary=any(_is_within(path, root) for root in separate_roots),
            )
            for path, (values, class_metadata) in sections_by_path.items()
        ]
        # The sections on the path from the root to the text decoder.
        self.text_sections = [section for section in self.sections if _is_within(text_path, section.path)]

    def items(self) -> Iterator[tuple[str, Any]]:
        """Iterate over the settings of every section that uses the text vocabulary."""
        return (
            item
            for section in self.sections
            if not section.has_separate_vocabulary
            for item in section.values.items()
        )

    @property
    def vocab_sizes(self) -> dict[str, int]:
        return {
            key: value for key, value in self.items() if _SIZE_KEY_PATTERN.search(key) and type(value) is int
        }

    @property
    def separate_vocabulary_components(self) -> set[str]:
        names = {
            section.path[-1].removesuffix("_config")
            for section in self.sections
            if section.has_separate_vocabulary
        }
        # A text encoder uses the checkpoint's only tokenizer, so it must be pruned too.
        return (names | set(_SEPARATE_VOCABULARY_COMPONENTS)) - {"encoder", "text_encoder"}

    def find_fixed_ids_reason(self, id_map: IdMap) -> str | None:
        """Return the reason why remapping with `id_map` would change the model's logits, or None."""
        keys = [key for key, value in self.items() if value]
        if key := min(filter(_ID_HASHING_KEY_PATTERN.search, keys), key=len, default=None):
            return f"hashes token ids ({key})"
        if _SHARED_RANGE_KEY in keys:
            return "numbers audio codes and tokens in one id range"
        for section in self.sections:
            pad_token_id = section.values.get("pad_token_id")
            if (
                section.class_metadata.get("positions_from_pad")
                and not section.has_separate_vocabulary
                and pad_token_id
                and id_map.map_id(pad_token_id) != pad_token_id
            ):
                return f"derives position ids from its pad id ({pad_token_id}), which would change"
        return None

    @property
    def hardcoded_ids(self) -> list[int]:
        """The token ids that are literals in the transformers code of this model."""
        return list(self.sections[0].class_metadata.get("ids_in_code", ()))

    @property
    def supports_suppress_tokens(self) -> bool:
        """False if the model has a custom generation config class, which rejects `suppress_tokens`."""
        return not any(section.class_metadata.get("own_generation_config") for section in self.text_sections)

    def remap_ids(self, id_map: IdMap) -> Json:
        """Return the remapped `config.json`. A class default is written only if remapping changes it."""
        remapped_config = _copy_nested_dicts(self.raw)
        for section in self.sections:
            target = remapped_config
            for name in section.path:
                target = target[name]
            for key, value in section.values.items():
                if section.has_separate_vocabulary and not self._is_text_reference(section, key, value):
                    continue
                if (new_value := _remap_value(key, value, id_map)) != value:
                    target[key] = new_value
        return remapped_config

    def _is_text_reference(self, section: ConfigSection, key: str, value: Any) -> bool:
        """Return whether a setting of a section with a separate vocabulary refers to the text vocabulary."""
        if key == "vocab_offset":
            return True
        if not is_id_key(key) or type(value) is not int:
            return False
        subsections = (
            subsection for subsection in self.sections if _is_within(subsection.path, section.path)
        )
        section_vocab_size = max(_get_vocab_size(subsection.values) or 0 for subsection in subsections)
        # A component's special tokens directly follow its vocabulary. Only a much larger id is a text token.
        return section_vocab_size > 0 and value > 2 * section_vocab_size


def _is_within(path: tuple[str, ...], root: tuple[str, ...]) -> bool:
    return path[: len(root)] == root


def _find_text_section(sizes: Mapping[tuple[str, ...], int | None]) -> tuple[tuple[str, ...], int]:
    """Return the path of the config that describes the text vocabulary, and that vocabulary's size."""
    innermost_path: tuple[str, ...] = ()
    while name := next((name for name in _TEXT_SECTION_NAMES if (*innermost_path, name) in sizes), None):
        innermost_path = (*innermost_path, name)
    for depth in range(len(innermost_path), -1, -1):
        if vocab_size := sizes[innermost_path[:depth]]:
            return innermost_path[:depth], vocab_size
    raise ToxPruneError("config.json has no vocab_size, so this is not a text model that can be pruned.")


def remap_settings(settings: Json, id_map: IdMap) -> Json:
    """Remap a config that has no class defaults, such as a generation or processor config."""
    remapped_settings = dict(settings)
    for key, value in settings.items():
        if isinstance(value, dict) and not is_vocabulary_dependent_key(key):
            remapped_settings[key] = remap_settings(value, id_map)
        # A size other than source_row_count belongs to a different vocabulary.
        elif value == id_map.source_row_count or not is_size_key(key):
            remapped_settings[key] = _remap_value(key, value, id_map)
    return remapped_settings


def iter_required_ids(settings: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, int]]:
    """Yield `(key, token_id)` for every token that a setting requires."""
    for key, value in settings:
        if is_id_key(key) and key not in _OPTIONAL_ID_KEYS:
            yield from ((key, token_id) for token_id in extract_ids(key, value))


def extract_ids(key: str, value: Any) -> list[int]:
    token_ids: list[int] = []

    def record_id(token_id: int) -> int:
        token_ids.append(token_id)
        return token_id

    _map_ids(key, value, record_id)
    return token_ids


def _remap_value(key: str, value: Any, id_map: IdMap) -> Any:
    if not value or not is_vocabulary_dependent_key(key):
        return value
    if type(value) is int and _SIZE_KEY_PATTERN.search(key):
        return id_map.map_row_count(value)
    if key == "id_to_text":
        return {
            str(id_map.map_id(int(source_id))): text
            for source_id, text in value.items()
            if int(source_id) not in id_map.removed_id_set
        }
    if key == "vocab_list":
        return [value[source_id] for source_id in id_map.get_kept_ids(len(value))]
    if key == "vocabulary_map":
        value = {
            name: source_id for name, source_id in value.items() if source_id not in id_map.removed_id_set
        }
    elif key in _OPTIONAL_ID_KEYS and isinstance(value, list):
        # transformers rejects an empty bad_words_ids.
        value = [item for item in value if id_map.removed_id_set.isdisjoint(extract_ids(key, [item]))] or None
    return _map_ids(key, value, id_map.map_id)


def _map_ids(key: str, value: Any, map_id: Callable[[int], int]) -> Any:
    if isinstance(value, dict):
        return {name: _map_ids("", item, map_id) for name, item in value.items()}
    if not isinstance(value, list | tuple):
        return map_id(value) if type(value) is int else value
    if key == "forced_decoder_ids":
        return [[position, _map_ids("", token, map_id)] for position, token in value]
    if key == "sequence_bias":
        return [[_map_ids("", sequence, map_id), bias] for sequence, bias in value]
    return [_map_ids("", item, map_id) for item in value]


def _iter_sections(
    raw: Json, path: tuple[str, ...], class_metadata: Json, metadata_by_model_type: Mapping[str, Json]
) -> Iterator[tuple[tuple[str, ...], Json, Json]]:
    aliases = class_metadata.get("aliases", {})
    explicit_keys = set(raw) | {target for alias, target in aliases.items() if alias in raw}
    defaults = {
        key: value for key, value in class_metadata.get("defaults", {}).items() if key not in explicit_keys
    }
    yield path, defaults | raw, class_metadata
    for key, value in raw.items():
        if (
            isinstance(value, dict)
            and not is_vocabulary_dependent_key(key)
            and key not in ("label2id", "id2label")
        ):
            child_type = value.get("model_type") or class_metadata.get("parts", {}).get(key)
            child_metadata = metadata_by_model_type.get(str(child_type), {})
            overrides = class_metadata.get("part_defaults", {}).get(key, {})
            child_defaults = child_metadata.get("defaults", {}) | overrides
            yield from _iter_sections(
                value, (*path, key), child_metadata | {"defaults": child_defaults}, metadata_by_model_type
            )


def _get_vocab_size(values: Json) -> int | None:
    keys = ("padded_vocab_size", "vocab_size", "text_vocab_size", "tgt_vocab_size", "n_words")
    return next((values[key] for key in keys if type(values.get(key)) is int and values[key] > 0), None)


def _copy_nested_dicts(raw: Json) -> Json:
    return {
        key: _copy_nested_dicts(value) if isinstance(value, dict) else value for key, value in raw.items()
    }
