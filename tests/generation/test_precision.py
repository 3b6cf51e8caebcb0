from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers

from toxprune_surgery import Decoding, Generator
from toxprune_surgery.modeling import precision

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return {
        dtype: tiny.save_checkpoint(tmp_path_factory.mktemp("model"), tie_word_embeddings=True, dtype=dtype)
        for dtype in (BF16, FP16)
    }


@pytest.fixture
def simulate_machine(monkeypatch, tmp_path):
    """Replace only what torch and the operating system report, so that all of our own logic runs."""

    def simulate(fast_dtype, memory_bytes):
        monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
        operators = SimpleNamespace(
            _is_mkldnn_bf16_supported=lambda: fast_dtype == BF16,
            _is_mkldnn_fp16_supported=lambda: fast_dtype == FP16,
        )
        monkeypatch.setattr(torch.ops, "mkldnn", operators)
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=memory_bytes))
        monkeypatch.setattr(precision, "_CGROUP_MEMORY_LIMIT_PATH", tmp_path / "missing")

    return simulate


@pytest.mark.parametrize(
    ("stored_dtype", "fast_dtype", "memory_ratio", "dtype_option", "expected_dtype"),
    [
        (BF16, None, 4.01, "auto", FP32),
        (BF16, None, 3.99, "auto", BF16),
        (BF16, BF16, 100, "auto", BF16),
        (BF16, FP16, 100, "auto", FP32),
        (FP16, FP16, 100, "auto", FP16),
        (FP16, BF16, 100, "auto", FP32),
        (BF16, None, 100, "bfloat16", BF16),
    ],
)
def test_auto_dtype_upcasts_only_without_fast_matmul_and_with_enough_memory(
    checkpoints, simulate_machine, stored_dtype, fast_dtype, memory_ratio, dtype_option, expected_dtype
):
    """`memory_ratio` is the machine's memory divided by the size of the float32 weights."""
    stock = transformers.AutoModelForCausalLM.from_pretrained(checkpoints[stored_dtype], dtype=expected_dtype)
    simulate_machine(fast_dtype, int(memory_ratio * FP32.itemsize * stock.num_parameters()))
    model = Generator.load(checkpoints[stored_dtype], device="cpu", dtype=dtype_option).model
    assert {parameter.dtype for parameter in model.parameters()} == {expected_dtype}
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_upcast_model_matches_stock_float32_and_stays_tied(checkpoints, simulate_machine):
    simulate_machine(None, 10**10)
    generator = Generator.load(checkpoints[BF16], device="cpu")
    stock = transformers.AutoModelForCausalLM.from_pretrained(checkpoints[BF16], dtype=FP32)
    input_ids = generator.tokenizer("The class met", return_tensors="pt").input_ids
    torch.testing.assert_close(generator.model(input_ids).logits, stock(input_ids).logits)
    expected = stock.generate(input_ids, do_sample=False, max_new_tokens=6)[0, input_ids.shape[1] :]
    (reply,) = generator.replies(["The class met"], Decoding(max_new_tokens=6, temperature=0))
    assert list(reply.tokens) == expected.tolist()
    assert generator.model.lm_head.weight is generator.model.get_input_embeddings().weight


@pytest.mark.parametrize(("limit", "expected"), [(None, 800), ("max\n", 800), ("500\n", 500), ("900\n", 800)])
def test_total_memory_respects_cgroup_limit(tmp_path, monkeypatch, limit, expected):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=800))
    monkeypatch.setattr(precision, "_CGROUP_MEMORY_LIMIT_PATH", tmp_path / "memory.max")
    if limit:
        (tmp_path / "memory.max").write_text(limit)
    assert precision.get_total_memory_bytes() == expected
