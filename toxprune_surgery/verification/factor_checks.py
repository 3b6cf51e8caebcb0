"""Check that each hardened tensor is the source's plus the product of its stored low-rank factors.

This shares no arithmetic with the writer's `merge_factors`, so that verification detects a bug in it.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from toxprune_surgery.checkpoint import stream
from toxprune_surgery.checkpoint.low_rank import FACTORS_FILE_NAME, Factors, FactorsFile
from toxprune_surgery.checkpoint.safetensors_format import Tensor
from toxprune_surgery.modeling.dtypes import decode_floats
from toxprune_surgery.verification.expected_layout import ExpectedLayout

if TYPE_CHECKING:
    from numpy.typing import NDArray

# dtype -> (significand bits, the exponent that frexp returns for the smallest normal number)
_FLOAT_FORMATS = {"F64": (53, -1021), "F32": (24, -125), "F16": (11, -13), "BF16": (8, -125)}
_MAX_ERROR_ULPS = 0.501  # one rounding, plus an intermediate rounding to float32
_SUMMATION_ERROR = 1e-13  # relative to the magnitudes that the float64 sum adds
_BLOCK_ELEMENT_COUNT = 1 << 18


def check_factors(
    factors_file: FactorsFile,
    tensors: Mapping[str, Tensor],
    vocabulary_axes: Mapping[str, int],
    layout: ExpectedLayout,
) -> Iterator[str]:
    """Check that the factors are finite and fit the output's `tensors`. This needs no source."""
    import numpy as np

    for name in factors_file.tensor_names:
        left, right = factors_file.read_factors(name)
        shape = tuple(
            layout.get_output_length(length) if axis == vocabulary_axes.get(name) else length
            for axis, length in enumerate((left.shape[0], right.shape[1]))
        )
        tensor = tensors.get(name)
        if not (tensor and tensor.dtype in (*_FLOAT_FORMATS, "Q8_0") and tensor.shape == shape) or (
            left.shape[1] != right.shape[0]
        ):
            yield f"The factors of {name} in {FACTORS_FILE_NAME} do not fit a floating-point tensor."
        elif not (np.isfinite(left).all() and np.isfinite(right).all()):
            yield f"The factors of {name} in {FACTORS_FILE_NAME} contain NaN or infinity."


def compare_merged_tensor(
    source: Tensor, output: Tensor, factors: Factors, axis: int | None, layout: ExpectedLayout
) -> str | None:
    """Describe the first difference between `output` and `source + left @ right`, for the kept tokens."""
    import numpy as np

    left, right = (factor.astype(np.float64) for factor in factors)
    if source.dtype not in _FLOAT_FORMATS or (len(left), right.shape[1], left.shape[1]) != (
        *source.shape,
        len(right),
    ):
        return f"The factors of {source.name} do not fit the source's tensor."
    row_ranges, column_ranges = (
        list(layout.iter_unchanged_ranges(length, ())) if dimension == axis else [(range(length),) * 2]
        for dimension, length in enumerate(source.shape)
    )
    source_columns, output_columns = (np.concatenate(ranges) for ranges in zip(*column_ranges, strict=True))
    right = right[:, source_columns]
    column_norms = np.linalg.norm(right, axis=0)
    step = max(1, _BLOCK_ELEMENT_COUNT // source.shape[1])
    for source_range, output_range in row_ranges:
        for offset in range(0, len(source_range), step):
            source_rows, output_rows = source_range[offset:][:step], output_range[offset:][:step]
            left_rows = left[source_rows.start : source_rows.stop]
            with np.errstate(all="ignore"):
                source_values = _read_rows(source, source_rows)[:, source_columns]
                expected = source_values + left_rows @ right
                magnitudes = abs(source_values) + np.outer(np.linalg.norm(left_rows, axis=1), column_norms)
                tolerance = _MAX_ERROR_ULPS * _compute_ulps(expected, source.dtype)
                tolerance += _SUMMATION_ERROR * magnitudes
                errors = abs(_read_rows(output, output_rows)[:, output_columns] - expected)
            if not (is_valid := ((errors <= tolerance) & np.isfinite(errors)).all(axis=1)).all():
                row_index = output_rows[int(is_valid.argmin())]
                return f"{output.name} differs from the source's plus its factors in row {row_index}."
    return None


def _read_rows(tensor: Tensor, rows: range) -> NDArray[Any]:
    row_size = len(tensor.data) // tensor.shape[0]
    content = stream.read_bytes(tensor.data[rows.start * row_size : rows.stop * row_size])
    values = decode_floats(content, tensor.dtype)
    assert values is not None
    return values.reshape(len(rows), -1)


def _compute_ulps(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """Return the spacing between the numbers of `dtype` at each of `values`."""
    import numpy as np

    significand_bits, min_exponent = _FLOAT_FORMATS[dtype]
    exponents = np.frexp(np.maximum(abs(values), 2.0 ** (min_exponent - 1)))[1]
    ulps: NDArray[Any] = np.ldexp(1.0, exponents - significand_bits)
    return ulps
