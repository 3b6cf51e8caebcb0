"""The safetensors dtypes and their torch and numpy equivalents. This module does not import torch."""

import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True)
class DtypeInfo:
    """The properties of one safetensors dtype."""

    bits: int
    torch_name: str = ""  # the attribute of `torch`; empty if the dtype is only copied as bytes
    float_format: str = ""  # the struct and numpy format of the narrowest IEEE float that contains it


DTYPES = {
    "F64": DtypeInfo(64, "float64", "<d"),
    "F32": DtypeInfo(32, "float32", "<f"),
    "F16": DtypeInfo(16, "float16", "<e"),
    "BF16": DtypeInfo(16, "bfloat16", "<f"),  # the upper 16 bits of a float32
    "F8_E4M3": DtypeInfo(8, "float8_e4m3fn"),
    "F8_E5M2": DtypeInfo(8, "float8_e5m2"),
    "F8_E4M3FNUZ": DtypeInfo(8),
    "F8_E5M2FNUZ": DtypeInfo(8),
    "F8_E8M0": DtypeInfo(8),
    "F6_E2M3": DtypeInfo(6),
    "F6_E3M2": DtypeInfo(6),
    "F4": DtypeInfo(4),
    "C64": DtypeInfo(64, "complex64"),
    "I64": DtypeInfo(64, "int64"),
    "I32": DtypeInfo(32, "int32"),
    "I16": DtypeInfo(16, "int16"),
    "I8": DtypeInfo(8, "int8"),
    "U64": DtypeInfo(64),
    "U32": DtypeInfo(32),
    "U16": DtypeInfo(16),
    "U8": DtypeInfo(8, "uint8"),
    "BOOL": DtypeInfo(8, "bool"),
}
FLOAT_DTYPES = tuple(name for name, info in DTYPES.items() if info.float_format)


def encode_float(value: float, dtype: str) -> bytes:
    """Return the little-endian bytes of `value` in one of `FLOAT_DTYPES`. BF16 is truncated, not rounded."""
    info = DTYPES[dtype]
    return struct.pack(info.float_format, value)[-info.bits // 8 :]


def encode_floats(values: NDArray[Any], dtype: str) -> bytes:
    """Return the little-endian bytes of `values` in one of `FLOAT_DTYPES`, rounded to nearest even."""
    rounded = values.astype(DTYPES[dtype].float_format)
    if dtype == "BF16":
        bits = rounded.view("<u4")
        rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2")
    return rounded.tobytes()


def decode_floats(content: bytes, dtype: str) -> NDArray[Any] | None:
    """Return `content` as a flat array, or None if `dtype` is not one of `FLOAT_DTYPES`."""
    import numpy as np

    if dtype not in FLOAT_DTYPES:
        return None
    if dtype == "BF16":  # numpy has no bfloat16
        content = (np.frombuffer(content, "<u2").astype("<u4") << 16).tobytes()
    return np.frombuffer(content, DTYPES[dtype].float_format)
