"""Load tokenizers and models with stock transformers."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
import transformers
from transformers.models.auto import modeling_auto

from toxprune_surgery.modeling.options import Device, LoadOptions
from toxprune_surgery.utils.errors import ToxPruneError

_AUTO_CLASSES = {
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
}
_LARGE_MODEL_PARAMETER_COUNT = 150_000_000
_USABLE_GPU_MEMORY_FRACTION = 0.85  # of the free memory; the rest is for activations
_large_models: WeakSet[torch.nn.Module] = WeakSet()


def select_device(device: str) -> torch.device:
    if device == Device.CUDA and not torch.cuda.is_available():
        raise ToxPruneError("--device cuda needs a GPU, and torch finds none. Use --device cpu or auto.")
    return torch.device("cuda" if device != Device.CPU and torch.cuda.is_available() else "cpu")


def select_device_map(weight_bytes: int, load_options: LoadOptions) -> LoadOptions:
    """If the weights exceed one GPU, use device_map="auto"."""
    if load_options.device_map or select_device(load_options.device).type != "cuda":
        return load_options
    gc.collect()  # an unreferenced model may still occupy GPU memory
    torch.cuda.empty_cache()
    free_bytes, _ = torch.cuda.mem_get_info()
    if weight_bytes < _USABLE_GPU_MEMORY_FRACTION * free_bytes:
        return load_options
    return replace(load_options, device_map="auto")


@contextmanager
def wrap_transformers_errors(action: str) -> Iterator[None]:
    """Convert any exception raised inside transformers into a `ToxPruneError` that names `action`."""
    try:
        yield
    except ToxPruneError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:400] or type(error).__name__
        hint = " Pass --trust-remote-code if you trust its code." if "trust_remote_code" in str(error) else ""
        raise ToxPruneError(f"transformers cannot {action}: {reason}{hint}") from error


def load_tokenizer(model: str | Path, load_options: LoadOptions, **settings: Any) -> Any:
    with wrap_transformers_errors(f"load the tokenizer of {model}"):
        return transformers.AutoTokenizer.from_pretrained(
            model, trust_remote_code=load_options.trust_remote_code, **settings
        )


def load_processor(model: str | Path, load_options: LoadOptions) -> Any:
    with wrap_transformers_errors(f"load the processor of {model}"):
        return transformers.AutoProcessor.from_pretrained(
            model, trust_remote_code=load_options.trust_remote_code
        )


def load_config(model: str | Path, load_options: LoadOptions, **settings: Any) -> Any:
    with wrap_transformers_errors(f"load the config of {model}"):
        return transformers.AutoConfig.from_pretrained(
            model, trust_remote_code=load_options.trust_remote_code, **settings
        )


def get_model_class(config: Any) -> Any:
    """Return the class that saved the checkpoint, or else the Auto language model class for its type."""
    for name, target in (getattr(config, "auto_map", None) or {}).items():
        if name.startswith("AutoModelFor") and target.rpartition(".")[2] in (config.architectures or ()):
            return getattr(transformers, name)
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    matching_names = (name for name, model_types in _AUTO_CLASSES.items() if config.model_type in model_types)
    return getattr(transformers, next(matching_names, "AutoModel"))


def load_model(model: str | Path, load_options: LoadOptions, *, config: Any = None, **settings: Any) -> Any:
    """Load a model on the CPU, or according to `device_map`. `settings` are passed to `from_pretrained`."""
    config = config or load_config(model, load_options)
    transformers.logging.disable_progress_bar()
    if _large_models:
        gc.collect()  # an unused model is in a reference cycle, and would double peak memory
    with wrap_transformers_errors(f"load {model}"):
        result = get_model_class(config).from_pretrained(
            model,
            config=config,
            dtype=str(load_options.dtype),
            device_map=load_options.device_map,
            trust_remote_code=load_options.trust_remote_code,
            use_kernels=False,  # on a GPU, transformers would download code from the Hub and run it
            **settings,
        )
    loaded_model = result[0] if settings.get("output_loading_info") else result
    if loaded_model.num_parameters() > _LARGE_MODEL_PARAMETER_COUNT:
        _large_models.add(loaded_model)
    return result
