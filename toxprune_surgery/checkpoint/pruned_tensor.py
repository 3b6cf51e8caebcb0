"""Represent a pruned vocabulary tensor as a sequence of byte ranges."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from toxprune_surgery.checkpoint.layout import is_bias
from toxprune_surgery.checkpoint.row_mapping import RowAction, RowMapping
from toxprune_surgery.checkpoint.safetensors_format import Tensor
from toxprune_surgery.checkpoint.stream import ByteRange
from toxprune_surgery.modeling.dtypes import FLOAT_DTYPES, encode_float
from toxprune_surgery.utils.errors import ToxPruneError

# The bias of a placeholder row. It is finite, because -inf * 0 is NaN.
_PLACEHOLDER_BIAS = -1e4
_PLACEHOLDER_BIAS_BYTES = {dtype: encode_float(_PLACEHOLDER_BIAS, dtype) for dtype in FLOAT_DTYPES}


@dataclass(frozen=True)
class PrunedTensor:
    """An output tensor: `source` with `row_mapping` applied along `axis`, or unchanged if `axis` is None."""

    source: Tensor
    axis: int | None
    row_mapping: RowMapping

    def __post_init__(self) -> None:
        if self.axis is None:
            return
        name, shape = self.source.name, self.source.shape
        if len(self.source.data) % max(math.prod(shape[: self.axis + 1]), 1):
            raise ToxPruneError(
                f"The rows of {name} are not byte-aligned. Prune the unquantized model instead."
            )
        id_map = self.row_mapping.id_map
        if shape[self.axis] != id_map.source_row_count and id_map.padding_row_count:
            raise ToxPruneError(
                f"{name} has {shape[self.axis]} rows for {id_map.source_row_count} tokens, so padding rows "
                "would be inserted between its rows. Drop --pad-to."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(
            self.row_mapping.id_map.map_row_count(length) if axis == self.axis else length
            for axis, length in enumerate(self.source.shape)
        )

    @property
    def byte_count(self) -> int:
        return len(self.source.data) * math.prod(self.shape) // max(math.prod(self.source.shape), 1)

    def iter_byte_ranges(self) -> Iterator[ByteRange]:
        if self.axis is None:
            yield self.source.data
            return
        runs = list(self.row_mapping.iter_runs(self.source.shape[self.axis]))
        bias_bytes = _PLACEHOLDER_BIAS_BYTES.get(self.source.dtype, b"") if is_bias(self.source.name) else b""
        for block in iter_row_blocks(self.source, self.axis):
            for action, rows in runs:
                if action == RowAction.PLACEHOLDER and len(bias_bytes) == block.row_byte_count:
                    yield bias_bytes
                else:
                    yield block.get_rows(rows)


@dataclass(frozen=True)
class RowBlock:
    """A contiguous byte range with one row per token."""

    data: ByteRange
    row_byte_count: int

    @property
    def row_count(self) -> int:
        return len(self.data) // self.row_byte_count

    def get_rows(self, row_range: range) -> ByteRange:
        return self.data[row_range.start * self.row_byte_count : row_range.stop * self.row_byte_count]


def iter_row_blocks(tensor: Tensor, axis: int) -> Iterator[RowBlock]:
    """Split a tensor into blocks. A [tokens, width] tensor is one block; a [n, tokens] tensor is n."""
    # Sizes follow from the data's length, so that a row of a quantized GGUF tensor is whole blocks.
    block_byte_count = len(tensor.data) // max(math.prod(tensor.shape[:axis]), 1)
    row_byte_count = block_byte_count // max(tensor.shape[axis], 1)
    for index in range(math.prod(tensor.shape[:axis])):
        yield RowBlock(tensor.data[index * block_byte_count : (index + 1) * block_byte_count], row_byte_count)
