"""A linear layer computed in float32 blocks gives the result of torch's 16-bit kernel."""

import pytest
import torch

from toxprune_surgery.modeling import blocked_linear
from toxprune_surgery.modeling.blocked_linear import upcast_linear_layers


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(blocked_linear, "_BLOCK_ELEMENT_COUNT", 100)
    monkeypatch.setattr(blocked_linear, "has_fast_cpu_matmul", lambda dtype: False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("batch_shape", [(), (5,), (2, 3)])
@torch.inference_mode()
def test_blocked_linear_matches_torch(dtype, has_bias, batch_shape):
    torch.manual_seed(0)
    layer = torch.nn.Linear(16, 37, bias=has_bias, dtype=dtype)
    inputs = torch.randn(*batch_shape, 16, dtype=dtype)
    with upcast_linear_layers(layer) as mode:
        outputs = layer(inputs)
    assert mode is not None
    torch.testing.assert_close(outputs, layer(inputs), rtol=torch.finfo(dtype).eps, atol=1e-3)


@pytest.mark.parametrize(("row_count", "dtype"), [(37, torch.float32), (6, torch.bfloat16)])
def test_float32_or_small_model_runs_unchanged(row_count, dtype):
    with upcast_linear_layers(torch.nn.Linear(16, row_count, dtype=dtype)) as mode:
        assert mode is None


def test_mismatched_dtypes_raise():
    layer = torch.nn.Linear(16, 37, dtype=torch.bfloat16)
    with upcast_linear_layers(layer), pytest.raises(RuntimeError, match="dtype"):
        layer(torch.zeros(2, 16))
