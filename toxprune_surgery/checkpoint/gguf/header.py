"""Read and write GGUF headers. The gguf package's reader is 50 times slower on a large vocabulary."""

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from pathlib import Path
from typing import Any, BinaryIO

from toxprune_surgery.checkpoint.safetensors_format import MAX_HEADER_BYTES, Tensor
from toxprune_surgery.checkpoint.stream import FileSpan
from toxprune_surgery.utils.errors import ToxPruneError

MAGIC = b"GGUF"
MAX_ARRAY_ITEMS = 4_000_000  # in all arrays of a file; Gemma 4 has 1.3 million
MAX_ENTRY_COUNT = 100_000  # of metadata keys, and of tensors
MAX_ALIGNMENT = 1 << 20
UNKNOWN_TYPE_PREFIX = "TYPE_"
_VERSIONS = (2, 3)
_MAX_AXES = 4
_UINT64 = struct.Struct("<Q")


class ValueType(IntEnum):
    """The type of a metadata value, as the GGUF specification numbers it."""

    UINT8 = 0
    INT8 = 1
    UINT16 = 2
    INT16 = 3
    UINT32 = 4
    INT32 = 5
    FLOAT32 = 6
    BOOL = 7
    STRING = 8
    ARRAY = 9
    UINT64 = 10
    INT64 = 11
    FLOAT64 = 12


_STRUCT_CODES = "BbHhIif?  Qqd"  # indexed by ValueType


@dataclass(frozen=True)
class MetadataField:
    """A metadata value. If `value` is a list, it is an array, and `type` is the type of its items."""

    type: ValueType
    value: Any


@dataclass(frozen=True)
class TensorType:
    """A ggml type, which stores each `block_length` elements of a row in `block_size` bytes."""

    name: str
    block_length: int
    block_size: int


@dataclass(frozen=True)
class GgufFile:
    """The header of one GGUF file."""

    path: Path
    fields: dict[str, MetadataField]
    tensors: list[Tensor]  # in storage order; each shape has its slowest axis first, as in torch

    @cached_property
    def metadata(self) -> dict[str, Any]:
        return {key: field.value for key, field in self.fields.items()}


@cache
def load_tensor_types() -> dict[int, TensorType]:
    from gguf import GGML_QUANT_SIZES

    # llama.cpp has these types, and the gguf package's latest release does not.
    recent_types = {
        42: TensorType("Q2_0", 64, 18),
        43: TensorType("F8_E4M3", 1, 1),
        143: TensorType("PTQ1_0", 128, 28),
    }
    return recent_types | {
        int(ggml_type): TensorType(ggml_type.name, *sizes) for ggml_type, sizes in GGML_QUANT_SIZES.items()
    }


def has_gguf_magic(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def get_alignment(fields: Mapping[str, MetadataField]) -> int:
    field = fields.get("general.alignment", MetadataField(ValueType.UINT32, 32))
    if type(field.value) is not int or not 0 < field.value <= MAX_ALIGNMENT or field.value.bit_count() != 1:
        raise ValueError(f"general.alignment is not a power of 2 up to {MAX_ALIGNMENT:,}")
    return field.value


def read_gguf(path: Path, size: int | None = None) -> GgufFile:
    """Parse the header of `path`. For a file that is still being written, `size` is its final size."""
    file_span = FileSpan.from_file(path) if size is None else FileSpan(path, 0, size)
    try:
        with path.open("rb") as file:
            fields, entries = _HeaderParser(file, len(file_span)).parse_header()
            alignment = get_alignment(fields)
            body = file_span[file.tell() + -file.tell() % alignment :]
        return GgufFile(path, fields, _locate_tensors(entries, body, alignment))
    except (ValueError, struct.error) as error:
        raise ToxPruneError(f"{path} is not a valid GGUF file: {error}. Download it again.") from error


@dataclass(frozen=True, order=True)
class _TensorEntry:
    offset: int
    shape: tuple[int, ...]
    name: str
    type_id: int


class _HeaderParser:
    """Checks each length against the remaining bytes before it allocates anything."""

    def __init__(self, file: BinaryIO, file_size: int) -> None:
        self._file = file
        self._remaining_bytes = min(file_size, MAX_HEADER_BYTES)
        self._remaining_items = MAX_ARRAY_ITEMS
        self._overrun_message = (
            f"its header is corrupt or over the limit of {MAX_HEADER_BYTES // 10**6} MB"
            if file_size > MAX_HEADER_BYTES
            else "it is truncated within its header, or a length in it is corrupt"
        )

    def parse_header(self) -> tuple[dict[str, MetadataField], list[_TensorEntry]]:
        if self._read_numbers("4s")[0] != MAGIC:
            raise ValueError("it does not start with the bytes 'GGUF'")
        version, tensor_count, key_count = self._read_numbers("IQQ")
        if version not in _VERSIONS:
            raise ValueError(f"its version is {version}, and only little-endian versions 2 and 3 are read")
        if max(tensor_count, key_count) > MAX_ENTRY_COUNT:
            raise ValueError(f"it declares more than {MAX_ENTRY_COUNT:,} tensors or metadata keys")
        fields = {self._read_strings(1)[0]: self._read_field() for _ in range(key_count)}
        entries = [self._read_tensor_entry() for _ in range(tensor_count)]
        if len(fields) < key_count or len({entry.name for entry in entries}) < tensor_count:
            raise ValueError("a metadata key or a tensor name occurs twice")
        return fields, entries

    def _read_field(self) -> MetadataField:
        value_type = ValueType(self._read_numbers("I")[0])
        if value_type != ValueType.ARRAY:
            return MetadataField(value_type, self._read_items(value_type, 1)[0])
        type_id, count = self._read_numbers("IQ")
        self._remaining_items -= count
        if self._remaining_items < 0:
            raise ValueError(f"its arrays have more than {MAX_ARRAY_ITEMS:,} items")
        if type_id == ValueType.ARRAY:
            raise ValueError("it has a nested array, which llama.cpp rejects")
        return MetadataField(ValueType(type_id), self._read_items(ValueType(type_id), count))

    def _read_tensor_entry(self) -> _TensorEntry:
        name, (axis_count,) = self._read_strings(1)[0], self._read_numbers("I")
        if not 1 <= axis_count <= _MAX_AXES:
            raise ValueError(f"the tensor {name!r:.80} has {axis_count} axes")
        *dimensions, type_id, offset = self._read_numbers(f"{axis_count}QIQ")
        return _TensorEntry(offset, tuple(reversed(dimensions)), name, type_id)

    def _read_items(self, value_type: ValueType, count: int) -> list[Any]:
        if value_type == ValueType.STRING:
            return self._read_strings(count)
        return list(self._read_numbers(f"{count}{_STRUCT_CODES[value_type]}"))

    def _read_numbers(self, struct_format: str) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{struct_format}")
        self._remaining_bytes -= layout.size
        if self._remaining_bytes < 0:
            raise ValueError(self._overrun_message)
        return layout.unpack(self._file.read(layout.size))

    def _read_strings(self, count: int) -> list[str]:
        read, remaining_bytes, strings = self._file.read, self._remaining_bytes, []
        for _ in range(count):
            length = int.from_bytes(read(8), "little")
            remaining_bytes -= 8 + length
            if remaining_bytes < 0:
                raise ValueError(self._overrun_message)
            strings.append(read(length).decode())
        self._remaining_bytes = remaining_bytes
        return strings


def _locate_tensors(entries: list[_TensorEntry], body: FileSpan, alignment: int) -> list[Tensor]:
    tensors, entries = [], sorted(entries)
    offsets = [*(entry.offset for entry in entries), len(body)]
    if entries and offsets[0]:
        raise ValueError("its first tensor does not follow its header")
    for entry, next_offset in zip(entries, offsets[1:], strict=True):
        # A tensor of an unknown type extends to the next one, and is copied as it is.
        dtype, size = f"{UNKNOWN_TYPE_PREFIX}{entry.type_id}", max(next_offset - entry.offset, 1)
        if tensor_type := load_tensor_types().get(entry.type_id):
            if entry.shape[-1] % tensor_type.block_length:
                raise ValueError(f"the rows of {entry.name!r:.80} are not whole {tensor_type.name} blocks")
            dtype = tensor_type.name
            size = math.prod(entry.shape) // tensor_type.block_length * tensor_type.block_size
        if entry.offset + size > len(body):
            raise ValueError(f"it is truncated within the tensor {entry.name!r:.80}")
        if entry.offset % alignment or not 0 <= next_offset - entry.offset - size < alignment:
            raise ValueError(f"the bytes of {entry.name!r:.80} do not match its shape or the next offset")
        tensors.append(Tensor(entry.name, dtype, entry.shape, body[entry.offset : entry.offset + size]))
    return tensors


def encode_header(
    fields: Mapping[str, MetadataField], entries: Sequence[tuple[str, str, Sequence[int], int]]
) -> bytes:
    """Encode a padded header. `entries` are `(name, dtype, shape, byte count)`, in storage order."""
    type_ids = {tensor_type.name: type_id for type_id, tensor_type in load_tensor_types().items()}
    parts = [MAGIC, struct.pack("<IQQ", _VERSIONS[-1], len(entries), len(fields))]
    for key, field in fields.items():
        parts.append(_encode_items(ValueType.STRING, [key]))
        if isinstance(field.value, list):
            parts.append(struct.pack("<IIQ", ValueType.ARRAY, field.type, len(field.value)))
            parts.append(_encode_items(field.type, field.value))
        else:
            parts += [struct.pack("<I", field.type), _encode_items(field.type, [field.value])]
    alignment, offset = get_alignment(fields), 0
    for name, dtype, shape, byte_count in entries:
        type_id = type_ids[dtype] if dtype in type_ids else int(dtype.removeprefix(UNKNOWN_TYPE_PREFIX))
        parts.append(_encode_items(ValueType.STRING, [name]))
        parts.append(struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), type_id, offset))
        offset += byte_count + -byte_count % alignment
    header = b"".join(parts)
    return header + bytes(-len(header) % alignment)


def _encode_items(value_type: ValueType, items: list[Any]) -> bytes:
    if value_type != ValueType.STRING:
        return struct.pack(f"<{len(items)}{_STRUCT_CODES[value_type]}", *items)
    return b"".join([_UINT64.pack(len(content)) + content for content in map(str.encode, items)])
