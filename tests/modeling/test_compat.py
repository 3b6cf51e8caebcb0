"""These tests fail when torch or transformers changes an internal that `modeling/compat.py` uses."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
import transformers

from toxprune_surgery.modeling import compat
from toxprune_surgery.modeling.compat import (
    accepts_custom_attention_mask,
    has_fast_cpu_matmul,
    observe_module_registration,
)

requires_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")


@requires_onednn
def test_fast_cpu_matmul_is_reported_by_torch_operators():
    assert has_fast_cpu_matmul(torch.bfloat16) is torch.ops.mkldnn._is_mkldnn_bf16_supported()
    assert has_fast_cpu_matmul(torch.float16) is torch.ops.mkldnn._is_mkldnn_fp16_supported()


@requires_onednn
def test_fast_cpu_matmul_is_assumed_if_the_operator_is_missing(monkeypatch):
    monkeypatch.setitem(compat._ONEDNN_SUPPORT_OPERATORS, torch.bfloat16, "_removed_operator")
    assert has_fast_cpu_matmul(torch.bfloat16)


def test_custom_attention_mask_needs_a_causal_model_with_dense_attention():
    tokenizer = tiny.build_tokenizer()
    model = tiny.build_model(tokenizer)
    assert accepts_custom_attention_mask(model)
    model.set_attn_implementation("flex_attention")
    assert not accepts_custom_attention_mask(model)
    assert not accepts_custom_attention_mask(tiny.build_model(tokenizer, "bert"))


def test_module_registration_is_observed_before_weights_load_and_only_on_this_thread(source):
    layer_devices = []

    def record_layer_device(name, module):
        if name == "layers":
            layer_devices.append(next(module.parameters()).device.type)

    def build_other_model():
        torch.nn.ModuleDict({"layers": torch.nn.Linear(1, 1)})

    with observe_module_registration(record_layer_device), ThreadPoolExecutor(1) as executor:
        transformers.AutoModelForCausalLM.from_pretrained(source)
        executor.submit(build_other_model).result()
    build_other_model()
    assert layer_devices == ["meta"]
