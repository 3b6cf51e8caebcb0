"""Add an output's low-rank factors to the loaded source, so that their logits can be compared."""

from collections import defaultdict
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import torch

from toxprune_surgery.checkpoint import stream
from toxprune_surgery.checkpoint.low_rank import FactorsFile, merge_factors
from toxprune_surgery.checkpoint.reader import read_shards
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.checkpoint.safetensors_format import Tensor
from toxprune_surgery.checkpoint.weights import index_tensors_by_name
from toxprune_surgery.modeling.dtypes import DTYPES, FLOAT_DTYPES
from toxprune_surgery.utils.errors import ToxPruneError


def add_factors(source_directory: Path, factors_file: FactorsFile, model: Any) -> None:
    """Merge the factors into `model`, which was loaded from `source_directory` and may be truncated.

    transformers renames tensors on load, so a parameter is identified by its first row, then by its name.
    """
    tensors_by_shape: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
    for tensor in index_tensors_by_name(read_shards(ModelSource.open(source_directory))).values():
        if len(tensor.shape) == 2 and tensor.dtype in FLOAT_DTYPES:
            tensors_by_shape[tensor.shape].append(tensor)
    first_rows = {
        tensor.name: _read_rows(tensor, 1)[0] for tensors in tensors_by_shape.values() for tensor in tensors
    }
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ToxPruneError("The model does not fit in memory, so its low-rank factors cannot be merged.")
        candidates = [
            tensor
            for tensor in tensors_by_shape[tuple(parameter.shape)]
            if torch.equal(first_rows[tensor.name].to(parameter), parameter[0])
        ]
        similarities = [SequenceMatcher(None, name, tensor.name).ratio() for tensor in candidates]
        stored = candidates[similarities.index(max(similarities))] if candidates else None
        if stored and stored.name in factors_file.tensor_names:
            merged = merge_factors(stored, factors_file.read_factors(stored.name))
            parameter.data = _read_rows(merged, merged.shape[0]).to(parameter)


def _read_rows(tensor: Tensor, row_count: int) -> torch.Tensor:
    content = bytearray(stream.read_bytes(tensor.data[: len(tensor.data) // tensor.shape[0] * row_count]))
    return torch.frombuffer(content, dtype=getattr(torch, DTYPES[tensor.dtype].torch_name)).view(
        row_count, -1
    )
