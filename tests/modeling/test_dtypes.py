"""The dtype table agrees with safetensors and torch."""

import pytest
import safetensors.torch
import torch

from toxprune_surgery.modeling.dtypes import DTYPES, FLOAT_DTYPES, decode_floats, encode_float


@pytest.mark.parametrize("dtype", [name for name, info in DTYPES.items() if info.torch_name])
def test_dtype_name_and_width_match_safetensors(dtype):
    tensor = torch.zeros(8, dtype=getattr(torch, DTYPES[dtype].torch_name))
    ((_, stored),) = safetensors.deserialize(safetensors.torch.save({"tensor": tensor}))
    assert (stored["dtype"], len(stored["data"])) == (dtype, DTYPES[dtype].bits)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_float_encoding_matches_torch(dtype):
    values = [-9984.0, 0.0, 1.5, float("inf")]
    tensor = torch.tensor(values, dtype=getattr(torch, DTYPES[dtype].torch_name))
    content = tensor.view(torch.uint8).numpy().tobytes()
    assert b"".join(encode_float(value, dtype) for value in values) == content
    assert decode_floats(content, dtype).tolist() == values


def test_decode_floats_returns_none_for_a_quantized_dtype():
    assert decode_floats(b"\0", "I8") is None
