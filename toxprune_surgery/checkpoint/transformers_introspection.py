"""Collect the transformers metadata by inspecting its classes. Run as a module, it prints the JSON."""

import inspect
import json
import re
import sys
from contextlib import redirect_stdout, suppress
from functools import cache
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import tokenization_auto

from toxprune_surgery.checkpoint.config_ids import is_id_related_key
from toxprune_surgery.tokenizer.tokenizer_class import (
    GENERIC_CLASS_NAMES,
    describe_pipeline,
    get_special_token_processors,
)
from toxprune_surgery.tokenizer.vocabulary import Json

_POSITIONS_FROM_PAD_PATTERN = re.compile(
    r"padding_idx \+ 1\b|\.long\(\) \+ (self\.)?padding_idx|\[padding_idx, :\]"
)
# As in `eos_token_id: int = 151645` or `getattr(config, "yes_token_index", 10_784)`.
_HARDCODED_ID_PATTERN = re.compile(
    r"""^[^>#\n]*(?:token_ids?|token_index|SPECIAL_TOKENS)(?:",|(?::[^=\n]+)? =) \[?(\d[\d_, ]*)""",
    re.MULTILINE,
)
_MIN_REMOVABLE_ID = 100  # a lower id is a special token or a single character, and never changes
_DATA_ATTRIBUTES = {"model", "vocab_files_names", "model_input_names"}


def collect_metadata() -> Json:
    models: Json = {}
    for model_type, config_class in transformers.CONFIG_MAPPING.items():
        model_metadata = collect_model_metadata(config_class, model_type)
        # The metadata of a registered type overrides what a parent config reported for it.
        models = model_metadata | models | {model_type: model_metadata[model_type]}
    names = {name for name in tokenization_auto.TOKENIZER_MAPPING_NAMES.values() if name}
    names |= {name for name in dir(transformers) if name.endswith("Tokenizer")}
    classes = {name: _get_tokenizer_class(name) for name in sorted(names) if name not in GENERIC_CLASS_NAMES}
    return {
        "transformers": transformers.__version__,
        "generation_keys": sorted(
            key
            for key in transformers.GenerationConfig().to_dict()
            if not key.startswith(("_", "output_", "transformers_"))
        ),
        "generic_repos": tokenization_auto.MODEL_IDS_TO_TOKENIZERS_BACKEND,
        "python_tokenizers": [
            name
            for name, tokenizer_class in classes.items()
            if issubclass(tokenizer_class, transformers.PythonBackend)
        ],
        "plain_tokenizers": {
            name: description
            for name, tokenizer_class in classes.items()
            if (description := _describe_plain_tokenizer(tokenizer_class))
        },
        "models": dict(sorted(models.items())),
    }


@cache
def collect_model_metadata(config_class: Any, model_type: str) -> Json:
    """Return the metadata of `config_class` and of its sub-configs, by model type."""
    default_config = _try_instantiate(config_class)
    metadata: Json = {}
    sub_config_types, default_overrides = {}, {}
    for key, declared_class in config_class.sub_configs.items():
        sub_config = getattr(default_config, key, None)
        sub_config_class: Any = (
            type(sub_config) if isinstance(sub_config, transformers.PreTrainedConfig) else declared_class
        )
        if sub_config_class is not config_class and issubclass(
            sub_config_class, transformers.PreTrainedConfig
        ):
            sub_config_types[key] = sub_config_class.model_type or f"{model_type}.{key}"
            metadata |= collect_model_metadata(sub_config_class, sub_config_types[key])
            sub_config_defaults = metadata[sub_config_types[key]].get("defaults", {})
            if _find_overridden_defaults(sub_config, sub_config_defaults):
                # Some parents override the defaults of a sub-config, even if the file specifies it.
                explicit_config = _try_instantiate(
                    config_class, **{key: {"model_type": sub_config_class.model_type}}
                )
                default_overrides[key] = _find_overridden_defaults(
                    getattr(explicit_config, key, None), sub_config_defaults
                )
    tokenizer_name = (tokenization_auto.TOKENIZER_MAPPING_NAMES.get(model_type) or "").removesuffix("Fast")
    module_directory = Path(inspect.getfile(config_class)).parent
    code = "".join(path.read_text("utf-8") for path in module_directory.glob("modeling_*.py"))
    class_metadata = {
        "defaults": _find_constant_defaults(default_config),
        "aliases": {
            alias: target
            for alias, target in config_class.attribute_map.items()
            if is_id_related_key(alias) or is_id_related_key(target)
        },
        "parts": sub_config_types,
        "part_defaults": {key: values for key, values in default_overrides.items() if values},
        "positions_from_pad": bool(_POSITIONS_FROM_PAD_PATTERN.search(code)),
        "ids_in_code": _find_hardcoded_ids(code),
        "own_generation_config": "generation_config_class = " in code,
        "tokenizer": tokenizer_name,
        "forces_tokenizer": tokenizer_name not in GENERIC_CLASS_NAMES
        and model_type in tokenization_auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS,
    }
    return metadata | {model_type: {key: value for key, value in class_metadata.items() if value}}


def _find_hardcoded_ids(code: str) -> list[int]:
    lines = "\n".join(line for line in code.splitlines() if "token" in line.lower())
    numbers = {
        int(number)
        for match in _HARDCODED_ID_PATTERN.findall(lines)
        for number in re.findall(r"\d[\d_]*", match)
    }
    return sorted(number for number in numbers if number >= _MIN_REMOVABLE_ID)


def _try_instantiate(config_class: Any, **settings: Any) -> Any:
    # A class that cannot be instantiated without arguments has no defaults.
    with suppress(Exception):
        return config_class(**settings)


def _find_overridden_defaults(sub_config: Any, defaults: Json) -> Json:
    if not isinstance(sub_config, transformers.PreTrainedConfig):
        return {}
    return {
        key: value for key, value in _get_id_settings(sub_config).items() if value != defaults.get(key, value)
    }


def _get_id_settings(config: Any) -> Json:
    settings = {
        key: value
        for key, value in vars(config).items()
        if is_id_related_key(key) and isinstance(value, int | list | tuple)
    }
    return {key: json.loads(json.dumps(value)) for key, value in settings.items()}


def _find_constant_defaults(config: Any) -> Json:
    """Return the constant defaults. A default that is derived from another value needs no remapping."""
    if config is None:
        return {}
    values = _get_id_settings(config)
    declared_keys = {
        key for key in values if isinstance(getattr(type(config), key, None), int | list | tuple)
    }
    sub_configs = [getattr(config, key, None) for key in config.sub_configs]
    resized_configs = [
        _try_instantiate(type(config), **{key: values[key] + 64})
        for key in declared_keys
        if "vocab_size" in key
    ]
    return {
        key: value
        for key, value in values.items()
        if key in declared_keys
        or not (
            any(getattr(sub_config, key, None) == value for sub_config in sub_configs)
            or any(getattr(resized_config, key, value) != value for resized_config in resized_configs)
        )
    }


def _get_tokenizer_class(name: str) -> type:
    with suppress(ImportError, AttributeError):
        tokenizer_class = tokenization_auto.tokenizer_class_from_name(name)
        if isinstance(tokenizer_class, type):
            return tokenizer_class
    return object


def _describe_plain_tokenizer(tokenizer_class: Any) -> Json | None:
    """Describe a byte-level class that only sets a pipeline and default tokens. Return None for any other."""
    generic_class = transformers.TokenizersBackend
    if tokenizer_class.__bases__ != (generic_class,):
        return None
    if any(not name.startswith("__") and name not in _DATA_ATTRIBUTES for name in vars(tokenizer_class)):
        return None
    if (tokenizer := _try_instantiate(tokenizer_class)) is None:
        return None
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    if describe_pipeline(spec)["decoder"] != ["ByteLevel"]:
        return None
    return {
        "pipeline": describe_pipeline(spec),
        # None means that the class uses the post-processor of tokenizer.json.
        "framing": get_special_token_processors(spec)
        if "post_processor" in inspect.getsource(tokenizer_class)
        else None,
        "settings": tokenizer.special_tokens_map | {"model_input_names": tokenizer.model_input_names},
    }


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):  # an imported module may print
        collected_metadata = collect_metadata()
    json.dump(collected_metadata, sys.stdout)
