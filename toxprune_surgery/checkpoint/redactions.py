"""Decide what a prune removes from a checkpoint for privacy, and reject what it cannot remove safely."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from toxprune_surgery.checkpoint import privacy
from toxprune_surgery.checkpoint.auxiliary_files import (
    MODEL_CARD_NAME,
    is_legal_text,
    read_code_files,
    read_model_card,
    read_remote_code,
    read_unredacted_files,
)
from toxprune_surgery.checkpoint.code_scan import find_private_lines
from toxprune_surgery.checkpoint.config_files import MODEL_CONFIG_NAME
from toxprune_surgery.checkpoint.reader import Checkpoint
from toxprune_surgery.checkpoint.safetensors_format import Shard
from toxprune_surgery.checkpoint.tokenizer_files import SPECIAL_TOKENS_MAP_NAME, TOKENIZER_CONFIG_NAME
from toxprune_surgery.tokenizer.vocabulary import Json
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.text import format_truncated_list


def format_redacted_key(file_name: str, key: str) -> str:
    """Return the manifest's label for a redacted setting. A key can itself be a path."""
    return f"{file_name}: {privacy.redact_prose(key)}"


def find_keys_read_by_code(checkpoint: Checkpoint) -> set[str]:
    """Return the private-looking settings that the model's code names, and that must therefore stay."""
    code = "\n".join(read_remote_code(checkpoint).values())
    if not code:
        return set()
    identifiers = set(re.findall(r"\w+", code)) - {"token"}
    return {
        key
        for settings in _read_configs(checkpoint).values()
        for key in privacy.find_private_keys(settings)
        if key in identifiers and not privacy.LOADER_KEY_PATTERN.fullmatch(key)
    }


def list_redactions(checkpoint: Checkpoint, shards: Sequence[Shard]) -> list[str]:
    """Return a label for each setting and each text file that the output has in redacted form."""
    files, configs = read_unredacted_files(checkpoint), _read_configs(checkpoint)
    kept_keys = find_keys_read_by_code(checkpoint)
    settings_by_name = [
        *_read_settings(checkpoint, files).items(),
        *(("safetensors metadata", shard.metadata) for shard in shards),
    ]
    labels = {
        format_redacted_key(name, key)
        for name, settings in settings_by_name
        for key in privacy.find_private_keys(settings)
        if not (name in configs and key in kept_keys)
    }
    legal_texts = {name: data.decode(errors="replace") for name, data in files.items() if is_legal_text(name)}
    labels |= {name for name, text in legal_texts.items() if privacy.redact_personal(text) != text}
    if privacy.is_private(read_model_card(checkpoint.source) or ""):
        labels.add(MODEL_CARD_NAME)
    return sorted(labels)


def require_publishable(checkpoint: Checkpoint, allow_private_code: bool) -> None:
    """Raise if private data is in something that determines the model's behaviour, and so is never edited."""
    for location, text in _iter_model_texts(checkpoint):
        if privacy.is_private_model_text(text):
            raise ToxPruneError(
                f"{checkpoint.source} has an access token or a path in your home directory in its "
                f"{location}, which would be published with the output. Remove it from the source."
            )
    if not allow_private_code and (locations := list(_find_private_code(checkpoint))):
        raise ToxPruneError(
            f"{checkpoint.source} seems to have a secret or a personal path in its code, which would be "
            f"published with the output: {format_truncated_list(locations, 20, formatter=str)}. "
            "Remove it from the source, or pass --allow-private-code to copy the code as it is."
        )


def _iter_model_texts(checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    tokenizer, vocabulary = checkpoint.tokenizer, checkpoint.tokenizer.vocabulary
    yield "chat template", "\n".join(tokenizer.templates)
    yield "added tokens", "\n".join(vocabulary.tokens[token_id] for token_id in vocabulary.added_ids)
    files = read_unredacted_files(checkpoint)
    if "normalizer.json" in files:
        yield "normalizer.json", files["normalizer.json"].decode(errors="replace")
    for name, key, value in _iter_settings(_read_settings(checkpoint, files)):
        if privacy.MODEL_TEXT_KEY_PATTERN.fullmatch(key):
            # repr writes a line break as "\n", whose letter would hide the start of a token.
            yield f"setting {key} of {name}", repr(value).replace("\\n", " ")


def _find_private_code(checkpoint: Checkpoint) -> Iterator[str]:
    for name, content in read_code_files(checkpoint).items():
        if not name.endswith((".npy", ".npz")):
            yield from (
                f"{name} line {number}" for number in find_private_lines(content.decode(errors="replace"))
            )
    kept_keys = find_keys_read_by_code(checkpoint)
    for name, key, value in _iter_settings(_read_configs(checkpoint) if kept_keys else {}):
        if key in kept_keys and (privacy.is_private(repr(value)) or privacy.is_credential_key(key)):
            yield f"the setting {key} of {name}, which the code reads"


def _iter_settings(settings_by_name: dict[str, Json]) -> Iterator[tuple[str, str, Any]]:
    for name, settings in settings_by_name.items():
        yield from ((name, key, value) for key, value in _iter_descendants(settings))


def _iter_descendants(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _iter_descendants(child)


def _read_configs(checkpoint: Checkpoint) -> dict[str, Json]:
    return {MODEL_CONFIG_NAME: checkpoint.configs.model.raw, **checkpoint.configs.auxiliary}


def _read_settings(checkpoint: Checkpoint, files: dict[str, bytes]) -> dict[str, Json]:
    """Return the source's version of every settings file that the output has."""
    names = [SPECIAL_TOKENS_MAP_NAME, *(name for name in files if name.endswith("config.json"))]
    return {
        **{name: checkpoint.source.read_json(name) for name in names},
        TOKENIZER_CONFIG_NAME: checkpoint.tokenizer.config,
        **_read_configs(checkpoint),
    }
