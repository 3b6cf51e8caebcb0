"""Store low-rank weight updates, and merge them into tensors in bounded memory."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toxprune_surgery.checkpoint import stream
from toxprune_surgery.checkpoint.safetensors_format import (
    Tensor,
    compute_byte_size,
    encode_header,
    read_shard,
)
from toxprune_surgery.checkpoint.stream import ByteRange, ComputedSpan
from toxprune_surgery.modeling.dtypes import FLOAT_DTYPES, decode_floats, encode_floats
from toxprune_surgery.utils.errors import ToxPruneError

if TYPE_CHECKING:
    from numpy.typing import NDArray

# The format is safetensors. The extension is not, because runtimes load every *.safetensors as weights.
FACTORS_FILE_NAME = "toxprune.factors"
_FACTOR_SUFFIXES = (".left", ".right")
_TILE_ELEMENT_COUNT = 1 << 19

# (left, right) in float32. A stored [m, n] tensor has [m, rank] and [rank, n], and gains `left @ right`.
type Factors = tuple[NDArray[Any], NDArray[Any]]


@dataclass(frozen=True)
class WeightUpdate:
    """The result of hardening, which the writer applies to the source's tensors."""

    factors: Mapping[str, Factors]  # by tensor name; a vocabulary axis is indexed by source id
    metrics: dict[str, Any]  # stored in the manifest, so they must be JSON without any listed word


def merge_factors(tensor: Tensor, factors: Factors) -> Tensor:
    """Return `tensor + left @ right` in the dtype of `tensor`. Its bytes are computed when they are read."""
    left, right = factors
    if tensor.dtype not in FLOAT_DTYPES:
        raise ToxPruneError(f"{tensor.name} has dtype {tensor.dtype}. Harden the unquantized model instead.")
    if (*left.shape[:-1], *right.shape[1:]) != tensor.shape or left.shape[1:] != right.shape[:-1]:
        raise ToxPruneError(
            f"{tensor.name} has shape {list(tensor.shape)}, but its low-rank factors have shapes "
            f"{list(left.shape)} and {list(right.shape)}."
        )
    reader = _MergedReader(tensor, factors)
    return replace(tensor, data=ComputedSpan(reader.read_range, 0, len(tensor.data)))


class _MergedReader:
    """Computes a merged tensor in fixed tiles of rows, so that rounding does not depend on the range read."""

    def __init__(self, tensor: Tensor, factors: Factors) -> None:
        self.tensor, self.factors = tensor, factors
        self.tile_row_count = max(1, _TILE_ELEMENT_COUNT // tensor.shape[1])
        self.tile_size = compute_byte_size(tensor.dtype, (self.tile_row_count, tensor.shape[1]))

    def read_range(self, start: int, stop: int) -> bytes:
        size = self.tile_size
        return b"".join(
            _compute_tile(self, index)[max(start - index * size, 0) : stop - index * size]
            for index in range(start // size, (stop - 1) // size + 1)
        )


@lru_cache(8)
def _compute_tile(reader: _MergedReader, index: int) -> bytes:
    import numpy as np

    tensor, (left, right) = reader.tensor, reader.factors
    content = stream.read_bytes(tensor.data[index * reader.tile_size : (index + 1) * reader.tile_size])
    left_rows = left[index * reader.tile_row_count : (index + 1) * reader.tile_row_count]
    with np.errstate(all="ignore"):
        # In float64, the result is the exact sum rounded to `tensor.dtype`, whatever the BLAS library.
        delta = left_rows.astype(np.float64) @ right.astype(np.float64)
        merged = encode_floats(delta.ravel() + decode_floats(content, tensor.dtype), tensor.dtype)
    values = decode_floats(merged, tensor.dtype)
    if values is None or not np.isfinite(values).all():
        raise ToxPruneError(
            f"{tensor.name} contains NaN or infinity in dtype {tensor.dtype} after hardening. "
            "Harden a bfloat16 or float32 copy of the model, with --dtype float32."
        )
    return merged


def encode_factors(factors: Mapping[str, Factors]) -> list[ByteRange]:
    """Return the content of the factors file, without copying the arrays."""
    arrays = {
        name + suffix: array.astype("<f4", order="C", copy=False)
        for name in sorted(factors)
        for suffix, array in zip(_FACTOR_SUFFIXES, factors[name], strict=True)
    }
    header = encode_header([(key, "F32", array.shape) for key, array in arrays.items()], {})
    return [header, *(array.ravel().view("u1").data for array in arrays.values())]


class FactorsFile:
    """The factors file of an output. Each pair of factors is read on demand."""

    def __init__(self, model_directory: Path, tensor_names: list[str]) -> None:
        path = model_directory / FACTORS_FILE_NAME
        if not path.is_file():
            raise ToxPruneError(f"{FACTORS_FILE_NAME} is missing, so the hardened tensors cannot be checked.")
        self.tensor_names = tensor_names
        self._tensors = {tensor.name: tensor for tensor in read_shard(path).tensors}
        expected_keys = {name + suffix for name in tensor_names for suffix in _FACTOR_SUFFIXES}
        if mismatched_keys := expected_keys ^ self._tensors.keys():
            raise ToxPruneError(
                f"{FACTORS_FILE_NAME} and the manifest's low_rank_tensors disagree on {min(mismatched_keys)}."
            )
        for tensor in self._tensors.values():
            if tensor.dtype != "F32" or len(tensor.shape) != 2:
                raise ToxPruneError(f"{tensor.name} in {FACTORS_FILE_NAME} is not a float32 matrix.")

    def read_factors(self, tensor_name: str) -> Factors:
        import numpy as np

        left, right = (
            np.frombuffer(stream.read_bytes(tensor.data), "<f4").reshape(tensor.shape)
            for tensor in (self._tensors[tensor_name + suffix] for suffix in _FACTOR_SUFFIXES)
        )
        return left, right
