"""A second GGUF reader, with the layout rules of llama.cpp's loader.

It shares no code with `checkpoint.gguf.header`, so that a fault common to that reader and writer shows.
"""

import math
from dataclasses import dataclass
from typing import Any

# The numpy dtype of each scalar type id. 8 is a string and 9 is an array.
_DTYPES = {0: "u1", 1: "i1", 2: "<u2", 3: "<i2", 4: "<u4", 5: "<i4", 6: "<f4", 7: "?"}
_DTYPES |= {10: "<u8", 11: "<i8", 12: "<f8"}


@dataclass(frozen=True)
class StoredHeader:
    """The content of a GGUF header."""

    values: dict[str, tuple[int, Any]]  # the type id of a value or of its items, and the value
    tensors: list[tuple[str, tuple[int, ...], int]]  # the name, shape and file offset of each tensor


def parse_header(content: bytes, file_size: int) -> StoredHeader:
    """Parse `content`, the start of a file. Raise ValueError or LookupError if llama.cpp would reject it."""
    import numpy as np
    from gguf import GGML_QUANT_SIZES

    position = 4

    def read_items(type_id: int, count: int) -> list[Any]:
        nonlocal position
        if type_id != 8:
            numbers = np.frombuffer(content, _DTYPES[type_id], count, position)
            position += numbers.nbytes
            return list(numbers.tolist())
        strings, end = [], position
        for _ in range(min(count, len(content) // 8)):
            start = end + 8
            end = start + int.from_bytes(content[end:start], "little")
            strings.append(content[start:end].decode())
        position = end
        return strings

    if content[:4] != b"GGUF" or read_items(4, 1) != [3]:
        raise ValueError("it is not GGUF version 3")
    tensor_count, key_count = read_items(10, 2)
    values: dict[str, tuple[int, Any]] = {}
    for _ in range(key_count):
        [key], [type_id] = read_items(8, 1), read_items(4, 1)
        if type_id == 9:
            [type_id], [count] = read_items(4, 1), read_items(10, 1)
            values[key] = type_id, read_items(type_id, count)
        else:
            values[key] = type_id, read_items(type_id, 1)[0]
    alignment = values.get("general.alignment", (4, 32))[1]
    entries: list[tuple[str, tuple[int, ...], int]] = []
    expected_offset: int | None = 0
    for _ in range(tensor_count):
        [name], dimensions = read_items(8, 1), read_items(10, *read_items(4, 1))
        [type_id], [offset] = read_items(4, 1), read_items(10, 1)
        if expected_offset not in (offset, None):
            raise ValueError(f"{name} does not directly follow the previous tensor")
        entries.append((name, tuple(dimensions[::-1]), offset))
        expected_offset = None  # for a type that the gguf package does not know
        if type_id in GGML_QUANT_SIZES:
            block_length, block_size = GGML_QUANT_SIZES[type_id]
            size = math.prod(dimensions) // block_length * block_size
            expected_offset = offset + (size + alignment - 1) // alignment * alignment
    data_start = (position + alignment - 1) // alignment * alignment
    if expected_offset and data_start + expected_offset != file_size:
        raise ValueError(f"it has {file_size:,} bytes; its header implies {data_start + expected_offset:,}")
    return StoredHeader(values, [(name, shape, data_start + offset) for name, shape, offset in entries])
