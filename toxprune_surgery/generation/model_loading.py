"""Load a checkpoint, a GGUF file or a LoRA adapter for generation."""

from pathlib import Path
from typing import Any, Literal, TypedDict

from toxprune_surgery.checkpoint.gguf.loading import load_gguf_model
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.modeling.adapters import ADAPTER_CONFIG_NAME, load_with_base_model
from toxprune_surgery.modeling.loading import (
    load_config,
    load_model,
    load_tokenizer,
    select_device,
    wrap_transformers_errors,
)
from toxprune_surgery.modeling.options import Device, Dtype, LoadOptions
from toxprune_surgery.modeling.precision import should_upcast_to_float32
from toxprune_surgery.utils.errors import ToxPruneError


class LoadKeywords(TypedDict, total=False):
    """The fields of `GenerationLoadOptions`, as keyword arguments."""

    device: Literal["auto", "cpu", "cuda"] | Device
    dtype: Literal["auto", "float32", "bfloat16", "float16"] | Dtype
    device_map: str | None
    trust_remote_code: bool


def load_model_and_tokenizer(model: str | Path, load_options: LoadOptions) -> tuple[Any, Any]:
    """Return a model that can generate, on its device and in its compute dtype, and its tokenizer."""
    device = select_device(load_options.device)
    source = ModelSource.open(model)
    if source.gguf_names:
        loaded_model, tokenizer = load_gguf_model(source, load_options)
    elif ADAPTER_CONFIG_NAME in source.file_names:
        has_tokenizer = "tokenizer_config.json" in source.file_names
        loaded_model, tokenizer = load_with_base_model(model, load_options, has_tokenizer=has_tokenizer)
    else:
        config = load_config(model, load_options)
        tokenizer = load_tokenizer(model, load_options)
        loaded_model = load_model(model, load_options, config=config)
    if not loaded_model.can_generate() or loaded_model.main_input_name != "input_ids":
        raise ToxPruneError(
            f"{model} is a {type(loaded_model).__name__}, which cannot generate from text. "
            "Use a causal or an encoder-decoder language model."
        )
    with wrap_transformers_errors(f"move {model} to {device}"):
        is_auto_dtype = load_options.dtype == Dtype.AUTO and not load_options.device_map
        if is_auto_dtype and device.type == "cpu" and should_upcast_to_float32(loaded_model):
            loaded_model.float()
        return loaded_model if load_options.device_map else loaded_model.to(device), tokenizer
