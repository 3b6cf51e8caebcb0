"""Read the formats that require torch or transformers: slow tokenizers and pickled weights."""

import json
import zipfile
from itertools import takewhile
from pathlib import Path
from types import FunctionType

import torch

from toxprune_surgery.modeling.dtypes import DTYPES
from toxprune_surgery.modeling.loading import load_tokenizer
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.tokenizer.tokenizer_class import (
    GENERIC_CLASS,
    GENERIC_CLASS_NAMES,
    create_python_tokenizer_error,
)
from toxprune_surgery.tokenizer.vocabulary import Json
from toxprune_surgery.utils.errors import ToxPruneError

_DTYPE_NAMES = {getattr(torch, info.torch_name): name for name, info in DTYPES.items() if info.torch_name}


def export_tokenizer(directory: Path, load_options: LoadOptions) -> tuple[Json, Json]:
    """Convert a tokenizer without tokenizer.json. Return that file's content and the implied settings."""
    tokenizer = load_tokenizer(directory, load_options, mistral_format=False)
    class_name = type(tokenizer).__name__
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise create_python_tokenizer_error(class_name)
    settings = {"tokenizer_class": GENERIC_CLASS if class_name in GENERIC_CLASS_NAMES else class_name}
    if tokenizer.chat_template and not (directory / "chat_template.jinja").exists():
        settings["chat_template"] = tokenizer.chat_template
    return json.loads(tokenizer.backend_tokenizer.to_str()), tokenizer.special_tokens_map | settings


def export_loaded_pipeline(directory: Path, load_options: LoadOptions) -> tuple[Json, Json, bool]:
    """Return the loaded tokenizer's tokenizer.json, its class defaults, and whether its class has methods.

    A class without methods of its own can be replaced by the generic class with those defaults.
    """
    tokenizer = load_tokenizer(directory, load_options, mistral_format=False)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise create_python_tokenizer_error(type(tokenizer).__name__)
    classes = takewhile(lambda base: base.__name__ not in GENERIC_CLASS_NAMES, type(tokenizer).__mro__)
    has_own_methods = any(
        name != "__init__" and isinstance(value, FunctionType | property)
        for base in classes
        for name, value in vars(base).items()
        if not name.startswith("__annotate")
    )
    defaults = {name: getattr(tokenizer, name) for name in ("model_input_names", "padding_side")}
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    return spec, tokenizer.special_tokens_map | defaults, has_own_methods


def read_pickled_tensors(path: Path) -> list[tuple[str, str, tuple[int, ...], memoryview]]:
    """Return the name, dtype, shape and bytes of each tensor. No code in the pickle is executed."""
    if not zipfile.is_zipfile(path):
        raise ToxPruneError(
            f"{path} is damaged, or in the format from before PyTorch 1.6, which torch cannot read safely. "
            "Download it again, or convert it to safetensors."
        )
    try:
        state_dict = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:
        raise ToxPruneError(
            f"{path} is damaged, or contains objects other than tensors, which could run code. "
            "Download it again, or convert it to safetensors."
        ) from error
    if not isinstance(state_dict, dict) or not all(map(_is_dense_tensor, state_dict.values())):
        raise ToxPruneError(
            f"{path} is not a state dict of dense tensors. Save the model with save_pretrained."
        )
    return [
        (name, _DTYPE_NAMES[value.dtype], tuple(value.shape), _view_as_bytes(value))
        for name, value in state_dict.items()
    ]


def _is_dense_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _DTYPE_NAMES and value.layout == torch.strided


def _view_as_bytes(tensor: torch.Tensor) -> memoryview:
    flat_tensor = tensor.detach().contiguous().as_strided([tensor.numel()], [1])
    return flat_tensor.view(torch.uint8).numpy().data
