"""Read the JSON configs that contain token ids, and build their pruned versions."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from toxprune_surgery.checkpoint.config_ids import ModelConfig, extract_ids, is_id_key, remap_settings
from toxprune_surgery.checkpoint.layout import find_vocabulary_axes
from toxprune_surgery.checkpoint.privacy import sanitize_settings
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.checkpoint.safetensors_format import Tensor
from toxprune_surgery.tokenizer.id_map import IdMap
from toxprune_surgery.tokenizer.vocabulary import Json
from toxprune_surgery.utils.errors import ToxPruneError

MODEL_CONFIG_NAME = "config.json"
GENERATION_CONFIG_NAME = "generation_config.json"


@dataclass(frozen=True)
class CheckpointConfigs:
    """The model config of a checkpoint, with its generation and processor configs."""

    model: ModelConfig
    auxiliary: dict[str, Json]  # the generation and processor configs, by file name
    generation_keys: Sequence[str]  # the settings that GenerationConfig accepts

    def items(self) -> Iterator[tuple[str, Any]]:
        yield from self.model.items()
        for settings in self.auxiliary.values():
            yield from _iter_nested_items(settings)

    def list_token_ids(self) -> list[tuple[str, int]]:
        """Return `(key, token_id)` for every token id in the configs."""
        return [
            (key, token_id)
            for key, value in self.items()
            if is_id_key(key)
            for token_id in extract_ids(key, value)
        ]

    def find_vocabulary_axes(self, tensors: Mapping[str, Tensor]) -> dict[str, int]:
        return find_vocabulary_axes({name: tensor.shape for name, tensor in tensors.items()}, self.model)

    def build_pruned_configs(
        self, id_map: IdMap, suppressed_ids: Sequence[int], kept_keys: Collection[str] = ()
    ) -> dict[str, Json]:
        """Return each config by file name. `kept_keys` stay even if their values are private."""
        model_config = self.model.remap_ids(id_map)
        model_config.pop("transformers_weights", None)  # the output uses the default weights file name
        files = {MODEL_CONFIG_NAME: model_config} | {
            name: remap_settings(settings, id_map) for name, settings in self.auxiliary.items()
        }
        if blocked_ids := id_map.get_blocked_ids(suppressed_ids):
            generation_config = files.setdefault(
                GENERATION_CONFIG_NAME, self._build_default_generation_config(id_map)
            )
            generation_config["suppress_tokens"] = sorted(
                blocked_ids.union(generation_config.get("suppress_tokens") or ())
            )
            # With this flag, transformers may rebuild the settings from config.json and drop suppress_tokens.
            generation_config.pop("_from_model_config", None)
        return {
            name: sanitize_settings(settings, lambda key: key not in kept_keys)
            for name, settings in files.items()
        }

    def _build_default_generation_config(self, id_map: IdMap) -> Json:
        """Return the settings that transformers reads from config.json if there is no generation config."""
        generation_settings = {
            key: value
            for section in reversed(self.model.text_sections)
            for key, value in section.values.items()
            if key in self.generation_keys and value is not None
        }
        return remap_settings(generation_settings, id_map)


def read_model_config(source: ModelSource) -> Json:
    if "adapter_config.json" in source.file_names:
        raise ToxPruneError(
            f"{source} contains a LoRA adapter. Merge it into its base model (PEFT's merge_and_unload) and "
            "prune the result, or prune the base alone with --keep-ids."
        )
    if MODEL_CONFIG_NAME in source.file_names:
        return source.read_json(MODEL_CONFIG_NAME)
    raise ToxPruneError(f"{source} has no {MODEL_CONFIG_NAME}. Pass a checkpoint in transformers' format.")


def read_auxiliary_configs(source: ModelSource) -> dict[str, Json]:
    names = (
        name
        for name in source.file_names
        if name == GENERATION_CONFIG_NAME or (name.endswith("processor_config.json") and "/" not in name)
    )
    return {name: source.read_json(name) for name in sorted(names)}


def encode_json(content: Json) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def _iter_nested_items(settings: Json) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        yield key, value
        if isinstance(value, dict):
            yield from _iter_nested_items(value)
