"""Shrink a model type's default config, and set its token ids to those of the sweep's tokenizer.

These rules are deliberately independent of toxprune's, so that the sweep does not share its bugs.
"""

import copy
import re
from dataclasses import dataclass
from typing import Any

import transformers

from scripts.sweep.overrides import CONFIG_INIT_ARGUMENTS, CONFIG_OVERRIDES
from scripts.sweep.vocabulary import MARKER_IDS, ROLE_IDS, ROW_COUNT, TOKEN_COUNT

_SECONDARY_ROW_COUNT = 512  # size of any second vocabulary; larger than every removed id
_TOKEN_KEY = re.compile(r"token_(ids?|index|offset)$|^(bos|eos|pad|unk|mask)_index$|^begin_suppress_tokens$")
_DEPTH_KEY = re.compile(
    r"(num_hidden|num|n|num_decoder|num_encoder|encoder|decoder|num_global)_layers?$|^(depth|layers|num_blocks)$"
)
# Some default configs set these to None, although the model requires a value.
_REQUIRED_KEY = re.compile(r"head_dim|num_key_value_heads|num_experts_per_tok")


@dataclass(frozen=True)
class ModelSize:
    """The dimensions that a default config is shrunk to."""

    head_dim: int
    layer_count: int | None  # None keeps the default layer count

    def get_limit(self, key: str) -> int | None:
        """Return the maximum value for `key`, from the first matching pattern. None means no limit."""
        limits = {
            r"position|seq_?len|max_|_max|_rate$|theta|_base$|kernel|(patch|image)_size|window|chunk": None,
            r"per_tok|top_?k|num_selected_experts|^moe_k$": 2,
            r"^(n_groups?|num_expert_groups?|mamba_n_groups|o_groups|num_query_groups)$": 2,
            r"shared_experts$": 1,
            r"experts$|expert_num$": 4,
            r"^qk_head_dim$": 2 * self.head_dim,
            r"head_?(dim|size)$|^(d_kv|d_head|mamba_d_head|dim_head|kv_channels|rotary_dim)$": self.head_dim,
            r"heads?(_per_layer)?$": 2,
            r"vocab|codebook_size|num_embeddings": _SECONDARY_ROW_COUNT,
            r"(size|dims?|sizes|rank|width|channels?|units|embd|_mlp)$|^(d_|dim_|dff$)": 2 * self.head_dim,
            r"hidden_size|_d_s": 2 * self.head_dim,
        }
        return next((limit for pattern, limit in limits.items() if re.search(pattern, key)), None)


# Tried in order. Some types split a head at fixed offsets, and some refer to layers by index.
MODEL_SIZES = (ModelSize(32, 4), ModelSize(128, 4), ModelSize(32, None))


def build_tiny_config(model_type: str, class_name: str, size: ModelSize, *, low_pad_id: bool) -> Any:
    """With `low_pad_id`, the pad id is lower than every removed id."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    default_config = config_class(**copy.deepcopy(CONFIG_INIT_ARGUMENTS.get(model_type, {})))
    vocab_size = default_config.get_text_config(decoder=True).vocab_size
    role_ids = ROLE_IDS | {"pad": 1} if low_pad_id else ROLE_IDS
    assigned_ids = {
        f"{role}_{suffix}": token_id
        for role, token_id in role_ids.items()
        for suffix in ("token_id", "index")
    }
    return config_class.from_dict(
        _shrink_config(default_config, vocab_size, assigned_ids, size) | CONFIG_OVERRIDES.get(class_name, {})
    )


def _shrink_config(
    config: Any, default_vocab_size: int, assigned_ids: dict[str, int], size: ModelSize
) -> dict[str, Any]:
    values = config.to_dict()
    is_secondary_vocabulary = values.get("vocab_size") not in (None, default_vocab_size)
    layer_counts = {value for key, value in values.items() if _DEPTH_KEY.search(key) and type(value) is int}
    for key, value in list(values.items()):
        if isinstance(sub_config := vars(config).get(key), transformers.PreTrainedConfig):
            values[key] = _shrink_config(sub_config, default_vocab_size, assigned_ids, size)
        elif _is_token_id_setting(key, value):
            values[key] = _assign_token_id(key, value, assigned_ids, is_secondary_vocabulary)
        elif "vocab" in key and value == default_vocab_size:
            values[key] = ROW_COUNT
        elif key == "unpadded_vocab_size":
            values[key] = TOKEN_COUNT
        elif key == "max_position_embeddings" and type(value) is int:
            values[key] = max(value, 1024)  # some types use the pad id as a position
        elif value is None and _REQUIRED_KEY.fullmatch(key):
            values[key] = size.get_limit(key)
        elif size.layer_count and _DEPTH_KEY.search(key) and type(value) is int:
            values[key] = min(value, size.layer_count)
        elif size.layer_count and isinstance(value, list | tuple) and len(value) in layer_counts:
            values[key] = _clamp_setting(key, _truncate_layer_settings(value, size.layer_count), size)
        else:
            values[key] = _clamp_setting(key, value, size)
    return values | copy.deepcopy(CONFIG_OVERRIDES.get(config.model_type or type(config).__name__, {}))


def _is_token_id_setting(key: str, value: Any) -> bool:
    if key.startswith("t2u_") or (key.endswith("tokens") and not value):
        return False
    is_nonstandard_id_key = key.endswith("_id") and (value is None or (type(value) is int and value > 255))
    return is_nonstandard_id_key or bool(_TOKEN_KEY.search(key))


def _assign_token_id(
    key: str, value: Any, assigned_ids: dict[str, int], is_secondary_vocabulary: bool
) -> Any:
    if isinstance(value, list | tuple):
        return [
            _assign_token_id(f"{key}{index or ''}", item, assigned_ids, is_secondary_vocabulary)
            for index, item in enumerate(value)
        ]
    if is_secondary_vocabulary:
        return value and min(value, _SECONDARY_ROW_COUNT - 1)
    key = key.lstrip("_").replace("token_index", "token_id")
    return assigned_ids.setdefault(key, MARKER_IDS[len(assigned_ids) % len(MARKER_IDS)])


def _truncate_layer_settings(settings: Any, layer_count: int) -> list[Any]:
    """Truncate per-layer `settings` to `layer_count`. Layer types that occur only later go at the end."""
    truncated = list(settings[:layer_count])
    missing_types = list(
        dict.fromkeys(
            layer_type
            for layer_type in settings
            if isinstance(layer_type, str) and layer_type not in truncated
        )
    )
    return truncated[: layer_count - len(missing_types)] + missing_types


def _clamp_setting(key: str, value: Any, size: ModelSize) -> Any:
    if key == "mrope_section" and size.head_dim == 32:
        return [8, 4, 4]
    if key == "per_layer_config" and size.layer_count and value:
        return {size.layer_count - 1: _clamp_setting("", value[min(value)], size)}
    if isinstance(value, list | tuple):
        return type(value)(_clamp_setting(key, item, size) for item in value)
    if isinstance(value, dict):
        return {name: _clamp_setting(str(name), item, size) for name, item in value.items()}
    limit = size.get_limit(key)
    return min(value, limit) if type(value) is int and limit else value
