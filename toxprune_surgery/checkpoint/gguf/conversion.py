"""Convert GGUF tensors for hardening: between ggml types, and to and from transformers' layout."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from toxprune_surgery.checkpoint import stream
from toxprune_surgery.checkpoint.gguf.configs import ARCHITECTURE_KEY
from toxprune_surgery.checkpoint.low_rank import Factors, merge_factors
from toxprune_surgery.checkpoint.safetensors_format import Tensor
from toxprune_surgery.checkpoint.stream import ComputedSpan
from toxprune_surgery.modeling.dtypes import FLOAT_DTYPES
from toxprune_surgery.utils.errors import ToxPruneError

if TYPE_CHECKING:
    from numpy.typing import NDArray

# Q8_0 rounds a row by at most 1.3% of its norm. More, relative to the source's row, means that the update
# has added large values, which would coarsen the other weights of their blocks.
_MAX_Q8_RELATIVE_ERROR = 0.02
_BLOCK_ELEMENT_COUNT = 1 << 20


def decode_rows(tensor: Tensor, start: int, stop: int) -> NDArray[Any]:
    """Return the rows `start:stop` of a matrix as float32."""
    import gguf
    import numpy as np

    row_size = len(tensor.data) // tensor.shape[0]
    content = np.frombuffer(stream.read_bytes(tensor.data[start * row_size : stop * row_size]), np.uint8)
    try:
        return gguf.dequantize(content.reshape(-1, row_size), gguf.GGMLQuantizationType[tensor.dtype])
    except KeyError, NotImplementedError:
        raise ToxPruneError(
            f"The gguf package cannot decode {tensor.name}, which has the type {tensor.dtype}. "
            "Harden another quantization."
        ) from None


def convert_tensor(tensor: Tensor, dtype: str) -> Tensor:
    """Return a matrix in the ggml type `dtype`. Its bytes are computed when they are read."""
    import gguf

    ggml_type = gguf.GGMLQuantizationType[dtype]
    row_count, row_size = gguf.quant_shape_to_byte_shape(tensor.shape, ggml_type)

    def read_range(start: int, stop: int) -> bytes:
        first_row, offset = divmod(start, row_size)
        values = decode_rows(tensor, first_row, -(-stop // row_size))
        return gguf.quantize(values, ggml_type).tobytes()[offset : offset + stop - start]

    return replace(tensor, dtype=dtype, data=ComputedSpan(read_range, 0, row_count * row_size))


def merge_gguf_factors(tensor: Tensor, factors: Factors) -> Tensor:
    """Return `tensor + left @ right`. A quantized tensor becomes Q8_0, or F16 if Q8_0 is too coarse."""
    import numpy as np

    if tensor.dtype in FLOAT_DTYPES:
        return merge_factors(tensor, factors)
    merged = merge_factors(convert_tensor(tensor, "F32"), factors)
    quantized, step = convert_tensor(merged, "Q8_0"), max(1, _BLOCK_ELEMENT_COUNT // tensor.shape[1])
    for start in range(0, tensor.shape[0], step):
        source_rows, merged_rows, quantized_rows = (
            decode_rows(matrix, start, min(start + step, tensor.shape[0]))
            for matrix in (tensor, merged, quantized)
        )
        errors = np.linalg.norm(quantized_rows - merged_rows, axis=1)
        if not (errors <= _MAX_Q8_RELATIVE_ERROR * np.linalg.norm(source_rows, axis=1)).all():
            return convert_tensor(merged, "F16")
    return quantized


class TransformersLayout:
    """Maps the layer matrices of a GGUF model to the layout in which transformers loads them, and back."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        architecture = metadata.get(ARCHITECTURE_KEY)
        self._is_transposed = architecture == "gpt2"  # its Conv1D layers
        # For Llama, the converter interleaves the two halves of each query and key head.
        self._head_counts: dict[str, int] = {}
        if architecture == "llama":
            head_count = metadata["llama.attention.head_count"]
            key_head_count = metadata.get("llama.attention.head_count_kv", head_count)
            self._head_counts = {"attn_q": head_count, "attn_k": key_head_count}
        self._load_bytes = lru_cache(1)(self._compute_bytes)

    def create_view(self, tensor: Tensor) -> Tensor:
        """Return `tensor` as transformers has it, in float32. Its bytes are computed when they are read."""
        shape = tensor.shape[::-1] if self._is_transposed else tensor.shape
        data = ComputedSpan(
            lambda start, stop: self._load_bytes(tensor)[start:stop], 0, 4 * shape[0] * shape[1]
        )
        return Tensor(tensor.name, "F32", shape, data)

    def to_stored_factors(self, name: str, factors: Factors) -> Factors:
        """Convert the factors of a view into those of the stored tensor `name`."""
        left, right = factors
        if self._is_transposed:
            return right.T, left.T
        return left[self._get_stored_rows(name, len(left)).argsort()], right

    def _compute_bytes(self, tensor: Tensor) -> bytes:
        values = decode_rows(tensor, 0, tensor.shape[0])
        return (
            values.T if self._is_transposed else values[self._get_stored_rows(tensor.name, len(values))]
        ).tobytes()

    def _get_stored_rows(self, name: str, row_count: int) -> NDArray[Any]:
        """Return the stored index of each row of the view."""
        import numpy as np

        indices = np.arange(row_count)
        head_count = self._head_counts.get(name.split(".")[-2])
        return indices.reshape(head_count, -1, 2).swapaxes(1, 2).ravel() if head_count else indices
