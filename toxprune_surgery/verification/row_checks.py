"""Check an output's tensors row by row: kept rows, placeholder rows and fitted rows."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path

from toxprune_surgery.checkpoint import stream
from toxprune_surgery.checkpoint.file_jobs import run_concurrently
from toxprune_surgery.checkpoint.layout import is_bias
from toxprune_surgery.checkpoint.low_rank import FactorsFile
from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.checkpoint.pruned_tensor import RowBlock, iter_row_blocks
from toxprune_surgery.checkpoint.safetensors_format import Tensor
from toxprune_surgery.checkpoint.stream import ByteRange, FileSpan
from toxprune_surgery.modeling.dtypes import DTYPES, decode_floats
from toxprune_surgery.utils.progress import ProgressCallback
from toxprune_surgery.verification.expected_layout import ExpectedLayout
from toxprune_surgery.verification.factor_checks import compare_merged_tensor
from toxprune_surgery.verification.quantized_checks import compare_requantized_tensor
from toxprune_surgery.verification.readback import ReadbackResult

_MAX_PLACEHOLDER_BIAS = -1000.0


def check_placeholder_rows(
    tensors: Mapping[str, Tensor], vocabulary_axes: Mapping[str, int], layout: ExpectedLayout
) -> Iterator[str]:
    for name, axis in vocabulary_axes.items():
        tensor = tensors[name]
        placeholder_ids = [token_id for token_id in layout.placeholder_ids if token_id < tensor.shape[axis]]
        if placeholder_ids and not all(
            _has_valid_placeholders(tensor, block, placeholder_ids, layout)
            for block in iter_row_blocks(tensor, axis)
        ):
            yield f"{name} has placeholder rows that were not overwritten."


def _has_valid_placeholders(
    tensor: Tensor, block: RowBlock, placeholder_ids: list[int], layout: ExpectedLayout
) -> bool:
    """Return whether the placeholder rows copy the placeholder source or, in a bias, are very negative."""
    placeholder_row = _read_row(block, placeholder_ids[0])
    if any(_read_row(block, token_id) != placeholder_row for token_id in placeholder_ids[1:]):
        return False
    values = decode_floats(placeholder_row, tensor.dtype)
    if is_bias(tensor.name) and values is not None and values.size == 1:
        return bool(values[0] <= _MAX_PLACEHOLDER_BIAS)
    if layout.placeholder_source_id is None:
        return _count_matching_rows(placeholder_row, block) > len(placeholder_ids)
    # A tensor may have fewer rows than the vocabulary.
    copied_row_index = min(layout.placeholder_source_id, block.row_count - 1)
    return (
        layout.placeholder_source_id not in placeholder_ids
        and _read_row(block, copied_row_index) == placeholder_row
    )


def _count_matching_rows(row: bytes, block: RowBlock) -> int:
    rows_per_chunk = max(1, stream.CHUNK_SIZE // block.row_byte_count)
    match_count = 0
    for start in range(0, block.row_count, rows_per_chunk):
        content = stream.read_bytes(block.get_rows(range(start, start + rows_per_chunk)))
        match_count += sum(
            content.startswith(row, offset) for offset in range(0, len(content), block.row_byte_count)
        )
    return match_count


def check_fitted_rows(
    tensors: Mapping[str, Tensor], vocabulary_axes: Mapping[str, int], manifest: Manifest
) -> Iterator[str]:
    """Check that the fitted rows exist and are finite. The source has no values to compare them with."""
    import numpy as np

    fitted_ids = list(map(ExpectedLayout(manifest).get_output_id, manifest.fitted_ids))
    for name in manifest.fitted_tensors:
        if (
            name not in vocabulary_axes
            or max(fitted_ids, default=0) >= tensors[name].shape[vocabulary_axes[name]]
        ):
            yield f"The manifest lists fitted rows that {name} does not have."
            continue
        content = b"".join(
            _read_row(block, token_id)
            for block in iter_row_blocks(tensors[name], vocabulary_axes[name])
            for token_id in fitted_ids
        )
        values = decode_floats(content, tensors[name].dtype)
        if values is None or not np.isfinite(values).all():
            yield f"{name} has fitted rows that are not finite numbers."


def _read_row(block: RowBlock, index: int) -> bytes:
    return stream.read_bytes(block.get_rows(range(index, index + 1)))


def compare_tensors(
    source_tensors: Mapping[str, Tensor],
    output_tensors: Mapping[str, Tensor],
    vocabulary_axes: Mapping[str, int],
    readbacks: Mapping[Path, ReadbackResult],
    manifest: Manifest,
    factors_file: FactorsFile | None,
    advance: ProgressCallback,
) -> Iterator[str]:
    """Compare every byte that pruning must preserve, and every value that `factors_file` determines.

    `vocabulary_axes` refers to the source's tensors. Ranges that `readbacks` has compared are not read again.
    """
    layout = ExpectedLayout(manifest)

    def compare_tensor(name: str, advance: ProgressCallback) -> str | None:
        fitted_ids = layout.fitted_ids if name in manifest.fitted_tensors else ()
        source, output, axis = source_tensors[name], output_tensors[name], vocabulary_axes.get(name)
        difference = _compare_shape(source, output, axis, layout)
        if factors_file and name in factors_file.tensor_names and source.dtype not in DTYPES:
            difference = compare_requantized_tensor(source, output, factors_file.read_factors(name))
        elif not difference and factors_file and name in factors_file.tensor_names:
            difference = compare_merged_tensor(source, output, factors_file.read_factors(name), axis, layout)
        elif not difference:
            difference = _compare_bytes(source, output, axis, layout, fitted_ids, readbacks)
        advance(len(output_tensors[name].data))
        return difference

    yield from (
        f"The tensor {name} is missing." for name in sorted(source_tensors.keys() - output_tensors.keys())
    )
    yield from (
        f"The tensor {name} is not in the source."
        for name in sorted(output_tensors.keys() - source_tensors.keys())
    )
    yield from filter(
        None,
        run_concurrently(
            (partial(compare_tensor, name) for name in output_tensors if name in source_tensors), advance
        ),
    )


def _compare_shape(source: Tensor, output: Tensor, axis: int | None, layout: ExpectedLayout) -> str | None:
    expected_shape = tuple(
        layout.get_output_length(length) if dimension == axis else length
        for dimension, length in enumerate(source.shape)
    )
    if (output.dtype, output.shape) != (source.dtype, expected_shape):
        return (
            f"{output.name} is {output.dtype} {list(output.shape)}; "
            f"expected {source.dtype} {list(expected_shape)}."
        )
    return None


def _compare_bytes(
    source: Tensor,
    output: Tensor,
    axis: int | None,
    layout: ExpectedLayout,
    fitted_ids: Collection[int],
    readbacks: Mapping[Path, ReadbackResult],
) -> str | None:
    def is_verified_copy(source_range: ByteRange, output_range: ByteRange) -> bool:
        return (
            isinstance(output_range, FileSpan)
            and output_range.path in readbacks
            and readbacks[output_range.path].is_verified_copy(source_range, output_range)
        )

    if axis is None:
        is_equal = is_verified_copy(source.data, output.data) or stream.has_equal_bytes(
            source.data, output.data
        )
        return None if is_equal else f"{output.name} differs from the source's."
    ranges = list(layout.iter_unchanged_ranges(source.shape[axis], fitted_ids))
    for source_block, output_block in zip(
        iter_row_blocks(source, axis), iter_row_blocks(output, axis), strict=True
    ):
        pairs_by_output_ids = {
            output_ids: pair
            for source_ids, output_ids in ranges
            if not is_verified_copy(
                *(pair := (source_block.get_rows(source_ids), output_block.get_rows(output_ids)))
            )
        }
        if (index := stream.find_unequal_pair(list(pairs_by_output_ids.values()))) is not None:
            output_ids = list(pairs_by_output_ids)[index]
            return (
                f"{output.name} differs from the source's in a kept row "
                f"from {output_ids.start} to {output_ids.stop - 1}."
            )
    return None
