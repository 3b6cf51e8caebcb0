"""Check a hardened tensor that was quantized in the source, and so was encoded again."""

from toxprune_surgery.checkpoint.gguf.conversion import decode_rows
from toxprune_surgery.checkpoint.low_rank import Factors
from toxprune_surgery.checkpoint.safetensors_format import Tensor

# dtype -> the largest rounding error, relative to the largest magnitude in a block of 32 elements.
# Q8_0 rounds to half of 1/127, and stores that scale as a float16.
_RELATIVE_TOLERANCES = {"Q8_0": 1 / 254 + 2**-10, "F16": 2**-10}
_ABSOLUTE_TOLERANCE = 127 * 2**-24  # a subnormal float16 scale
_QUANTIZATION_BLOCK_LENGTH = 32
_BLOCK_ELEMENT_COUNT = 1 << 20


def compare_requantized_tensor(source: Tensor, output: Tensor, factors: Factors) -> str | None:
    """Describe the first difference between `output` and `source + left @ right` beyond one rounding."""
    import numpy as np

    left, right = factors
    if output.dtype not in _RELATIVE_TOLERANCES or not (
        source.shape == output.shape == (len(left), right.shape[1]) and left.shape[1] == len(right)
    ):
        return f"{output.name} is not a Q8_0 or F16 tensor with the shape of the source's and its factors."
    step = max(1, _BLOCK_ELEMENT_COUNT // source.shape[1])
    for start in range(0, len(left), step):
        stop = min(start + step, len(left))
        expected = decode_rows(source, start, stop) + left[start:stop].astype(np.float64) @ right
        errors = abs(decode_rows(output, start, stop) - expected).reshape(-1, _QUANTIZATION_BLOCK_LENGTH)
        magnitudes = abs(expected).reshape(errors.shape).max(axis=1, keepdims=True)
        if not (errors <= _RELATIVE_TOLERANCES[output.dtype] * magnitudes + _ABSOLUTE_TOLERANCE).all():
            return f"{output.name} differs from the source's plus its factors in rows {start} to {stop - 1}."
    return None
