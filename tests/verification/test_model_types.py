"""A sample of scripts/sweep/sweep_model_types.py: one model type per vocabulary tensor layout."""

import pytest
import tiny
import transformers

from scripts.sweep import page, trial
from scripts.sweep.models import get_classes_by_type
from scripts.sweep.trial import Outcome, Verdict
from toxprune_surgery import prune, verify
from toxprune_surgery.checkpoint import config_ids
from toxprune_surgery.checkpoint.pruned_tensor import PrunedTensor
from toxprune_surgery.verification import model_checks, probe


def run_sweep_trial(tmp_path, model_type):
    return trial.run_trial(tmp_path / "trial", model_type, get_classes_by_type()[model_type][-1])


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param("phi", id="head bias"),
        pytest.param("t5", id="shared embedding"),
        pytest.param("mbart", id="final_logits_bias"),
        pytest.param("mobilebert", id="one column per token"),
        pytest.param("cpmant", id="rows past the vocabulary"),
        pytest.param("gemma3n_text", id="per-layer embeddings"),
        pytest.param("deepseek_v4", id="tid2eid"),
        pytest.param("llava", id="nested configs"),
        pytest.param("instructblip", id="a Q-Former's vocabulary"),
        pytest.param("whisper", id="speech"),
    ],
)
def test_model_type_is_pruned_exactly(tmp_path, model_type):
    outcome = run_sweep_trial(tmp_path, model_type)
    takes_media = model_type in ("llava", "instructblip", "whisper")
    assert (outcome.verdict, outcome.reason) == (Verdict.KEEP_IDS if takes_media else Verdict.EXACT, "")
    assert outcome.verification_scope == (
        "embedding and head" if model_type == "instructblip" else "first layer"
    )


def test_roberta_is_exact_only_if_pad_id_is_unchanged(tmp_path):
    outcome = run_sweep_trial(tmp_path, "roberta")
    assert outcome.verdict == Verdict.EXACT and outcome.low_pad_id


@pytest.mark.parametrize(
    ("model_type", "verdict", "reason"),
    [("blt", Verdict.KEEP_IDS, "hashes token ids"), ("fsmt", Verdict.REFUSED, "two vocabularies")],
)
def test_unsupported_model_type_reports_reason(tmp_path, model_type, verdict, reason):
    outcome = run_sweep_trial(tmp_path, model_type)
    assert outcome.verdict == verdict and reason in outcome.reason


def test_sweep_detects_stale_token_id(tmp_path, monkeypatch):
    monkeypatch.setattr(config_ids, "_map_ids", lambda key, value, change: value)
    outcome = run_sweep_trial(tmp_path, "gpt2")
    assert outcome.verdict == Verdict.WRONG and "eos_token_id" in outcome.reason


def test_sweep_detects_truncated_bias(tmp_path, monkeypatch):
    iter_byte_ranges = PrunedTensor.iter_byte_ranges
    monkeypatch.setattr(
        PrunedTensor,
        "iter_byte_ranges",
        lambda tensor: (
            [tensor.source.data[: tensor.byte_count]]
            if "bias" in tensor.source.name
            else iter_byte_ranges(tensor)
        ),
    )
    outcome = run_sweep_trial(tmp_path, "phi")
    assert outcome.verdict == Verdict.WRONG and "logits differ" in outcome.reason


def test_support_page_lists_each_type_under_its_outcome():
    text = page.render_page({
        "gpt2": Outcome(Verdict.EXACT, verification_scope="first layer"),
        "fsmt": Outcome(Verdict.REFUSED, "Two vocabularies."),
        "dia": Outcome(Verdict.NOT_BUILT, "IndexError"),
        "ctrl": Outcome(Verdict.EXACT, verification_scope="first layer"),
        "gpt_oss": Outcome(
            Verdict.KEEP_IDS, verification_scope="first layer", keep_ids_reason="servers know them"
        ),
    })  # fmt: skip
    assert "## Exact, and ids move by default\n\n`gpt2`.\n" in text and text.endswith(" `dia`.\n")
    assert "such a checkpoint is refused: `ctrl`." in text and text.count("`ctrl`") == 1
    assert "| `fsmt` | Two vocabularies. |" in text and "| `gpt_oss` | servers know them |" in text
    assert "IndexError" not in text


def test_large_model_truncation_does_not_affect_later_loads(tmp_path, source, wordlist, monkeypatch):
    load_results, load_model = [], probe.load_model
    monkeypatch.setattr(
        probe,
        "load_model",
        lambda *args, **kwargs: load_results.append(load_model(*args, **kwargs)) or load_results[-1],
    )
    monkeypatch.setattr(model_checks, "MAX_UNTRUNCATED_MODEL_BYTES", 0)
    assert "kept logits equal (first layer)" in prune(source, wordlist, output=tmp_path / "out").report.passed
    assert [len(model.model.layers) for model, _ in load_results] == [1, 1]
    assert len(transformers.AutoModelForCausalLM.from_pretrained(source).model.layers) == 2


@pytest.mark.parametrize("source_also_fails", [False, True])
def test_generation_error_is_difference_unless_source_also_fails(
    tmp_path, source, wordlist, monkeypatch, source_also_fails
):
    output = prune(source, wordlist, output=tmp_path / "out", verify="none").output

    def generate(model, input_ids, **settings):
        assert model.vocab_size == len(tiny.build_tokenizer()) and not source_also_fails
        return input_ids

    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", generate)
    report = verify(output, source=source, level="full")
    assert report.ok == source_also_fails
    assert "cannot generate" in (report.notes if source_also_fails else report.differences)[0]


def test_model_output_is_redirected_to_stderr(tmp_path, source, wordlist, monkeypatch, capsys):
    # Reformer prints as it generates.
    monkeypatch.setattr(
        transformers.LlamaForCausalLM, "generate", lambda _, input_ids, **__: print("hello") or input_ids
    )
    assert prune(source, wordlist, output=tmp_path / "out", verify="full").report.level == "full"
    captured = capsys.readouterr()
    assert captured.out == "" and "hello" in captured.err


def test_forward_error_only_in_output_is_difference(tmp_path, source, wordlist, monkeypatch):
    output = prune(source, wordlist, output=tmp_path / "out", verify="none").output
    forward = transformers.LlamaForCausalLM.forward

    def forward_unless_pruned(model, input_ids, use_cache):
        assert model.vocab_size == len(tiny.build_tokenizer())
        return forward(model, input_ids)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", forward_unless_pruned)
    assert any("cannot run" in difference for difference in verify(output, source=source).differences)
