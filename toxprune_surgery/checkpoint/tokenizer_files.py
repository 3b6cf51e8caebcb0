"""Read the tokenizer files of a checkpoint, and build their pruned versions."""

from collections.abc import Iterator
from typing import Any

import orjson

from toxprune_surgery.checkpoint.config_files import encode_json
from toxprune_surgery.checkpoint.privacy import sanitize_settings
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.checkpoint.vocabulary_files import (
    ADDED_TOKENS_NAME,
    VocabularyChange,
    rewrite_vocabulary_files,
)
from toxprune_surgery.masking.normalizer import MASK_MARKER, list_mask_steps
from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.tokenizer.id_map import IdMap
from toxprune_surgery.tokenizer.vocabulary import Json

TOKENIZER_FILE_NAME = "tokenizer.json"
TOKENIZER_CONFIG_NAME = "tokenizer_config.json"
SPECIAL_TOKENS_MAP_NAME = "special_tokens_map.json"
_ADDED_TOKEN_DEFAULTS = {
    "single_word": False,
    "lstrip": False,
    "rstrip": False,
    "normalized": False,
    "special": False,
}


def read_tokenizer_config(source: ModelSource) -> Json:
    config = source.read_json(TOKENIZER_CONFIG_NAME)
    # transformers reads the legacy files only if added_tokens_decoder is absent.
    return config if "added_tokens_decoder" in config else config | source.read_json(SPECIAL_TOKENS_MAP_NAME)


def merge_added_tokens(spec: Json, config: Json, source: ModelSource) -> Json:
    """Add the tokens that only a config lists to `spec`, as transformers does when it loads a tokenizer."""
    if "added_tokens_decoder" in config:
        config_tokens = [
            token | {"id": int(token_id)} for token_id, token in config["added_tokens_decoder"].items()
        ]
    else:
        config_tokens = [
            {"id": token_id, "content": text, "normalized": True}
            for text, token_id in source.read_json(ADDED_TOKENS_NAME).items()
        ]
    tokens_by_id = {token["id"]: token for token in spec.get("added_tokens") or []}
    known_contents = {token["content"] for token in tokens_by_id.values()}
    for token in config_tokens:
        if token["content"] not in known_contents and token["id"] not in tokens_by_id:
            tokens_by_id[token["id"]] = {
                key: token.get(key, _ADDED_TOKEN_DEFAULTS.get(key))
                for key in ("id", "content", *_ADDED_TOKEN_DEFAULTS)
            }
    return spec | {"added_tokens": [tokens_by_id[token_id] for token_id in sorted(tokens_by_id)]}


def read_chat_templates(config: Json, source: ModelSource) -> list[str]:
    files = sorted(name for name in source.file_names if "chat_template" in name and name.endswith(".jinja"))
    configs = [config, source.read_json("chat_template.json"), source.read_json("processor_config.json")]
    inline_templates = _iter_templates([content.get("chat_template") for content in configs])
    return [*(source.fetch_file(name).read_text("utf-8") for name in files), *inline_templates]


def read_mask_steps(source: ModelSource) -> list[Json]:
    """Return the input masks in tokenizer.json, which `read_tokenizer` leaves out."""
    if source.gguf_names or TOKENIZER_FILE_NAME not in source.file_names:
        return []
    # Most tokenizers have no mask, and searching the file is many times faster than parsing it.
    has_mask = MASK_MARKER.encode() in source.fetch_file(TOKENIZER_FILE_NAME).read_bytes()
    return list_mask_steps(source.read_json(TOKENIZER_FILE_NAME)) if has_mask else []


def build_pruned_files(tokenizer: Tokenizer, source: ModelSource, id_map: IdMap) -> dict[str, bytes]:
    spec = tokenizer.build_pruned_spec(id_map)
    files = {
        TOKENIZER_FILE_NAME: orjson.dumps(spec),
        TOKENIZER_CONFIG_NAME: encode_json(sanitize_settings(tokenizer.build_pruned_config(id_map))),
    }
    if SPECIAL_TOKENS_MAP_NAME in source.file_names:
        files[SPECIAL_TOKENS_MAP_NAME] = encode_json(
            sanitize_settings(source.read_json(SPECIAL_TOKENS_MAP_NAME))
        )
    promotions = tokenizer.repair_merges(id_map.removed_ids, id_map.keep_ids).promotions
    return files | rewrite_vocabulary_files(
        source, VocabularyChange(tokenizer.vocabulary, id_map, spec, promotions)
    )


def _iter_templates(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _iter_templates(value.get("template") or list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _iter_templates(item)
