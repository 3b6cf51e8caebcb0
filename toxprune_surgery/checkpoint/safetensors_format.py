"""Read and write safetensors headers. The safetensors library cannot stream tensor bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from toxprune_surgery.checkpoint.stream import ByteRange, FileSpan
from toxprune_surgery.modeling.dtypes import DTYPES
from toxprune_surgery.utils.errors import ToxPruneError

MAX_HEADER_BYTES = 100_000_000  # the limit in the safetensors library
_MAX_AXES = 64
DTYPE_BITS = {name: info.bits for name, info in DTYPES.items()}


@dataclass(frozen=True)
class Tensor:
    """A stored tensor. `dtype` is a safetensors dtype name, such as "BF16"."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: ByteRange


@dataclass(frozen=True)
class Shard:
    """One weights file."""

    name: str
    tensors: Sequence[Tensor]
    metadata: dict[str, str]
    path: Path | None  # None unless it is a safetensors file


def compute_byte_size(dtype: str, shape: Sequence[int]) -> int:
    return math.prod(shape) * DTYPE_BITS[dtype] // 8


def read_shard(path: Path) -> Shard:
    """Parse the header of `path`."""
    file_span = FileSpan.from_file(path)
    try:
        with path.open("rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
            if header_size > MAX_HEADER_BYTES:
                raise ValueError(f"its header is over the limit of {MAX_HEADER_BYTES // 10**6} MB")
            if 8 + header_size > len(file_span):
                raise ValueError("it is truncated within its header")
            header = orjson.loads(file.read(header_size))
        if not isinstance(header, dict):
            raise ValueError("its header is not a JSON object")
        metadata = {} if (stored_metadata := header.pop("__metadata__", None)) is None else stored_metadata
        if not isinstance(metadata, dict) or not all(isinstance(item, str) for item in metadata.values()):
            raise ValueError("its metadata is not a map of strings")
        return Shard(path.name, _parse_tensors(header, file_span[8 + header_size :]), metadata, path)
    except ValueError as error:
        raise ToxPruneError(f"{path} is not a valid safetensors file: {error}. Download it again.") from error


def _parse_tensors(header: dict[str, Any], body: FileSpan) -> list[Tensor]:
    tensors, end = [], 0
    for start, stop, name, dtype, shape in sorted(_parse_header_entry(*item) for item in header.items()):
        if start != end or (stop - start) * 8 != math.prod(shape) * DTYPE_BITS[dtype]:
            raise ValueError(f"the bytes of {name!r} do not match its shape or the adjacent tensors")
        tensors.append(Tensor(name, dtype, shape, body[start:stop]))
        end = stop
    if end > len(body):
        raise ValueError(f"it is truncated, {end - len(body):,} bytes short")
    if end < len(body):
        raise ValueError(f"{len(body) - end:,} trailing bytes follow its last tensor")
    return tensors


def _parse_header_entry(name: str, entry: Any) -> tuple[int, int, str, str, tuple[int, ...]]:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [start, stop]}:
            numbers = (start, stop, *shape)
            if len(shape) <= _MAX_AXES and all(type(number) is int and number >= 0 for number in numbers):
                if dtype not in DTYPE_BITS:
                    raise ValueError(f"{name!r} has the unknown dtype {dtype!r}")
                return start, stop, name, dtype, tuple(shape)
    raise ValueError(f"the header's entry for {name!r} is malformed")


def encode_header(entries: Sequence[tuple[str, str, Sequence[int]]], metadata: dict[str, str]) -> bytes:
    """Encode the header for `entries`, which are `(name, dtype, shape)` in storage order."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"} | metadata}
    end = 0
    for name, dtype, shape in entries:
        start, end = end, end + compute_byte_size(dtype, shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    header_bytes = orjson.dumps(header)
    header_bytes += b" " * (-len(header_bytes) % 8)
    return len(header_bytes).to_bytes(8, "little") + header_bytes
