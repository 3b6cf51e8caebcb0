"""Find the checkpoint tensor of each loaded linear layer. transformers renames tensors, so values decide."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import takewhile
from typing import Any

import torch

from toxprune_surgery.checkpoint.safetensors_format import Tensor
from toxprune_surgery.checkpoint.stream import read_bytes
from toxprune_surgery.modeling.dtypes import DTYPES, FLOAT_DTYPES

_COMPARED_VALUE_COUNT = 256  # at each end of a tensor


def find_stored_tensors(
    model: Any, layers: Iterable[Any], tensors: Mapping[str, Tensor]
) -> dict[Any, Tensor]:
    """Return the tensor of each layer that the checkpoint stores as the model runs it.

    A layer that transformers splits, fuses or dequantizes while loading is omitted, and so is a shared one.
    """
    candidates: defaultdict[tuple[int, ...], list[tuple[Tensor, torch.Tensor]]] = defaultdict(list)
    for tensor in tensors.values():
        if len(tensor.shape) == 2 and tensor.dtype in FLOAT_DTYPES and len(tensor.data):
            candidates[tensor.shape].append((tensor, _read_end_values(tensor)))
    names = {layer: f"{name}.weight" for name, layer in model.named_modules()}
    layers_by_tensor: defaultdict[str, list[Any]] = defaultdict(list)
    for layer in layers:
        values = layer.weight.data.flatten()
        end_values = torch.cat([values[:_COMPARED_VALUE_COUNT], values[-_COMPARED_VALUE_COUNT:]]).cpu()
        equal_names = [
            tensor.name
            for tensor, stored_values in candidates[tuple(layer.weight.shape)]
            if torch.equal(stored_values.to(end_values.dtype), end_values)
        ]
        if equal_names:
            # Among equal tensors, such as zero-initialized ones, the longest common name suffix decides.
            name = max(equal_names, key=partial(_count_common_suffix, names[layer]))
            layers_by_tensor[name].append(layer)
    return {group[0]: tensors[name] for name, group in layers_by_tensor.items() if len(group) == 1}


def _count_common_suffix(first_name: str, second_name: str) -> int:
    pairs = zip(first_name.split(".")[::-1], second_name.split(".")[::-1], strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _read_end_values(tensor: Tensor) -> torch.Tensor:
    dtype = getattr(torch, DTYPES[tensor.dtype].torch_name)
    size = min(_COMPARED_VALUE_COUNT * dtype.itemsize, len(tensor.data))
    content = read_bytes(tensor.data[:size]) + read_bytes(tensor.data[len(tensor.data) - size :])
    return torch.frombuffer(bytearray(content), dtype=dtype)
