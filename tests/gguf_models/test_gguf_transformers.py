"""Run GGUF models in transformers, for `audit` and `--harden`."""

import numpy as np
import pytest
import tiny
import torch
import transformers
from tiny_gguf import TOKENS, build_tokenizer_metadata, read_model, save_gguf, write_gguf

from toxprune_surgery import Generator, ToxPruneError, WordList, audit, inspect, prune, verify
from toxprune_surgery.checkpoint import stream
from toxprune_surgery.checkpoint.low_rank import WeightUpdate
from toxprune_surgery.planning.plan import plan
from toxprune_surgery.utils.progress import ignore_progress
from toxprune_surgery.verification.options import VerificationLevel
from toxprune_surgery.writer.gguf_writer import GgufWriter
from toxprune_surgery.writer.manifest_writer import write_manifest
from toxprune_surgery.writer.options import OutputOptions

WORDS = WordList(tiny.WORDS)


def load_parameters(path):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32
    )
    return {name: parameter.detach().numpy() for name, parameter in model.named_parameters()}


def test_audit_runs_gguf_output(tmp_path):
    output = prune(save_gguf(tmp_path / "a.gguf"), WORDS, output=tmp_path / "out").output
    generator = Generator.load(output)
    assert generator.tokenizer.tokenize(" darn") != ["Ġdarn"] and generator.tokenizer.chat_template
    result = audit(output, WORDS, prompts=["Hi", "Hello"], samples=2, requests=0, max_new_tokens=8)
    assert result.listed.total == 4


def test_audit_of_split_model_names_the_alternatives(tmp_path):
    save_gguf(tmp_path / "a.gguf", split_max_tensors=8)
    with pytest.raises(ToxPruneError, match=r"llama-gguf-split.*--url"):
        audit(tmp_path, WORDS)


@pytest.mark.parametrize(("dtype", "expected_dtype"), [("Q4_0", "Q8_0"), ("F16", "F16")])
def test_weight_update_changes_the_loaded_layers_and_nothing_else(tmp_path, dtype, expected_dtype):
    source, output = save_gguf(tmp_path / "a.gguf", dtype=dtype), tmp_path / "out"
    writer = GgufWriter(plan(source, WORDS), OutputOptions())
    views, parameters, rng = writer.get_trainable_tensors(), load_parameters(source), np.random.default_rng(0)
    layers = {"attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "ffn_down": "mlp.down_proj"}
    names = {f"blk.1.{stored}.weight": f"model.layers.1.{loaded}.weight" for stored, loaded in layers.items()}
    factors = {}
    for name, loaded_name in names.items():
        assert stream.read_bytes(views[name].data) == parameters[loaded_name].tobytes()
        row_count, column_count = views[name].shape
        factors[name] = tuple(
            rng.normal(0, 0.2, shape).astype("f4") for shape in ((row_count, 2), (2, column_count))
        )
    factors["blk.1.ffn_down.weight"][1][:, 3] *= 100  # a large column, which Q8_0 blocks would not preserve
    writer = GgufWriter(writer.plan, OutputOptions(), WeightUpdate(factors, {}))
    output.mkdir()
    write_manifest(writer, output, writer.write_files(output, ignore_progress), VerificationLevel.FILES)

    path = next(output.glob("*.gguf"))
    merged_parameters, source_tensors = load_parameters(path), read_model(source)[1]
    for name, (data, ggml_type) in read_model(path)[1].items():
        if name in names:
            assert ggml_type.name == ("F16" if "ffn_down" in name else expected_dtype)
            expected = parameters[names[name]] + np.matmul(*factors[name])
            np.testing.assert_allclose(merged_parameters[names[name]], expected, rtol=1e-3, atol=5e-3)
        elif name.startswith("blk."):
            assert np.array_equal(data, source_tensors[name][0])
    assert verify(output, source=source).differences == []
    factors_path = output / "toxprune.factors"
    factors_path.write_bytes(factors_path.read_bytes()[:-4] + np.float32(3).tobytes())
    assert "differs from the source's plus its factors" in "\n".join(
        verify(output, source=source).differences
    )


def test_gpt2_layers_are_transposed_for_hardening(tmp_path):
    values = np.random.default_rng(0).normal(size=(64, 32)).astype("f4")
    settings = {
        "block_count": 1,
        "embedding_length": 32,
        "feed_forward_length": 64,
        "attention.head_count": 2,
    }
    metadata = {f"gpt2.{key}": value for key, value in settings.items()} | build_tokenizer_metadata()
    embedding = np.zeros((len(metadata[TOKENS]), 32), "f4")
    tensors = {"token_embd.weight": (embedding, None), "blk.0.ffn_up.weight": (values, None)}
    write_gguf(path := tmp_path / "a.gguf", metadata, tensors, "gpt2")
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_inner=64, n_head=2, vocab_size=len(embedding))
    model = transformers.GPT2LMHeadModel.from_pretrained(tmp_path, gguf_file=path.name, config=config)
    left, right = values[:32, :2], values[:, :2].T
    writer = GgufWriter(
        plan(path, WORDS), OutputOptions(), WeightUpdate({"blk.0.ffn_up.weight": (left, right)}, {})
    )
    view = writer.get_trainable_tensors()["blk.0.ffn_up.weight"]
    assert stream.read_bytes(view.data) == model.transformer.h[0].mlp.c_fc.weight.detach().numpy().tobytes()
    np.testing.assert_allclose(np.matmul(*writer.factors[view.name]), (left @ right).T, atol=1e-5)


@pytest.mark.usefixtures("small_hardening_config")
def test_harden_encodes_only_the_trained_tensors_again(tmp_path):
    source = save_gguf(tmp_path / "a.gguf")
    result = prune(source, WORDS, output=tmp_path / "out", harden=True, max_bits=1000)
    trained_names = inspect(result.output).manifest.low_rank_tensors
    assert {"blk.0.ffn_down.weight", "blk.1.attn_q.weight", "blk.1.attn_k.weight"} <= set(trained_names)
    source_tensors = read_model(source)[1]
    for name, (data, ggml_type) in read_model(result.output)[1].items():
        if name in trained_names:
            assert ggml_type.name in ("Q8_0", "F16")
        elif name.startswith("blk."):
            assert np.array_equal(data, source_tensors[name][0])
    assert result.report.ok
