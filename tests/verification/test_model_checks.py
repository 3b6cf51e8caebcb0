"""Verification of models that do not load or run in the usual way."""

import shutil

import pytest
import tiny
import torch
import transformers

from scripts.sweep import vocabulary
from scripts.sweep.configs import MODEL_SIZES, build_tiny_config
from toxprune_surgery import CheckFailed, WordList, prune, verify
from toxprune_surgery.modeling import loading
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.verification import model_checks, probe


def raise_error(*arguments, **settings):
    raise RuntimeError("no")


def test_verify_fails_if_probe_cannot_run_model(tmp_path, source, wordlist, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", raise_error)
    monkeypatch.setattr(probe, "_run_embedding_and_head", raise_error)
    with pytest.raises(CheckFailed, match="could not run this model"):
        prune(source, wordlist, output=tmp_path / "out")


def test_verify_fails_if_large_model_cannot_be_truncated(tmp_path, source, wordlist, monkeypatch):
    monkeypatch.setattr(model_checks, "MAX_UNTRUNCATED_MODEL_BYTES", 0)
    monkeypatch.setattr(model_checks, "get_total_memory_bytes", lambda: 0)
    monkeypatch.setattr(transformers.LlamaForCausalLM, "post_init", lambda model: model.model.layers[1])
    with pytest.raises(CheckFailed, match="could not run this model"):
        prune(source, wordlist, output=tmp_path / "out")


def test_verify_falls_back_to_files_level_if_source_fails_to_load(tmp_path, source, wordlist, monkeypatch):
    monkeypatch.setattr(transformers.LlamaForCausalLM, "from_pretrained", raise_error)
    report = prune(source, wordlist, output=tmp_path / "out").report
    assert report.level == "files" and "the source fails to load" in report.notes[0]


def test_probe_runs_text_submodel_of_composite_model(tmp_path):
    thinker = build_tiny_config(
        "qwen2_5_omni_thinker", "Qwen2_5OmniThinkerForConditionalGeneration", MODEL_SIZES[0], low_pad_id=False
    )
    thinker.text_config.rope_parameters["mrope_section"] = [4, 6, 6]
    config = transformers.Qwen2_5OmniConfig(thinker_config=thinker.to_dict(), enable_audio_output=False)
    source = tmp_path / "in"
    transformers.Qwen2_5OmniForConditionalGeneration(config).save_pretrained(source)
    vocabulary.build_tokenizer().save_pretrained(source)
    torch.save({}, source / "spk_dict.pt")
    result = prune(source, WordList(vocabulary.LISTED_WORDS), output=tmp_path / "out")
    assert "kept logits equal (whole model)" in result.report.passed
    (result.output / "spk_dict.pt").unlink()
    assert any("cannot load" in difference for difference in verify(result.output, source=source).differences)


def test_verify_detects_unloadable_processor(tmp_path, source, wordlist):
    source_copy = shutil.copytree(source, tmp_path / "in")
    feature_extractor = transformers.WhisperFeatureExtractor()
    transformers.Wav2Vec2Processor(feature_extractor, tiny.build_tokenizer(chat=True)).save_pretrained(
        source_copy
    )
    result = prune(source_copy, wordlist, output=tmp_path / "out")
    assert "processor loads" in result.report.passed
    (result.output / "processor_config.json").write_text('{"processor_class": "Wav2Vec2Processor"}')
    assert any(
        "cannot load the processor" in difference
        for difference in verify(result.output, source=source_copy).differences
    )


@pytest.mark.parametrize(
    ("weight_bytes", "expected"), [(50, LoadOptions()), (90, LoadOptions(device_map="auto"))]
)
def test_select_device_map_handles_model_larger_than_gpu(monkeypatch, weight_bytes, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (100, 200))
    assert loading.select_device_map(weight_bytes, LoadOptions()) == expected


def test_load_model_disables_hub_kernels(source):
    assert not loading.load_model(source, LoadOptions(device_map="auto")).use_kernels


def test_probe_runs_model_with_device_map(tmp_path, source, wordlist, monkeypatch):
    pytest.importorskip("accelerate")
    device_map = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu", "lm_head": "disk"}
    load_options = LoadOptions(device="cpu", device_map=device_map | {"model.rotary_emb": "cpu"})
    monkeypatch.setattr(model_checks, "select_device_map", lambda *_: load_options)
    report = prune(source, wordlist, output=tmp_path / "out", verify="full").report
    assert report.passed[-2:] == ["kept logits equal (whole model)", "generates"]
