"""The remote code of a checkpoint runs only with trust_remote_code."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import tiny
import transformers

from toxprune_surgery import ToxPruneError, prune, verify

LAST_TOKEN_ID = len(tiny.build_tokenizer()) - 1
REMOTE_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({marker_path!r}).touch()

class CustomConfig(LlamaConfig):
    model_type = "custom"
    stop_token_id: int = {last}

class CustomForCausalLM(LlamaForCausalLM):
    config_class = CustomConfig
"""


@pytest.fixture
def marker_path(tmp_path, monkeypatch):
    """The file that the remote code creates when it is imported."""
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path / "ran"


def save_remote_code_checkpoint(marker_path, **settings):
    directory = tiny.save_checkpoint(marker_path.with_name("source"))
    (directory / "custom.py").write_text(REMOTE_CODE.format(marker_path=str(marker_path), last=LAST_TOKEN_ID))
    auto_map = {"AutoConfig": "custom.CustomConfig", "AutoModelForCausalLM": "custom.CustomForCausalLM"}
    tiny.edit_json(directory / "config.json", auto_map=auto_map, **settings)
    return directory


def test_unknown_model_type_is_rejected_without_trust(tmp_path, wordlist, marker_path):
    source = save_remote_code_checkpoint(
        marker_path, model_type="custom", architectures=["CustomForCausalLM"]
    )
    with pytest.raises(ToxPruneError, match="--trust-remote-code"):
        prune(source, wordlist, output=tmp_path / "out")
    assert not marker_path.exists()


def test_known_model_type_uses_the_stock_class_without_trust(tmp_path, wordlist, marker_path):
    result = prune(save_remote_code_checkpoint(marker_path), wordlist, output=tmp_path / "out", verify="full")
    assert result.report.level == "full"
    assert (result.output / "custom.py").exists()
    assert not marker_path.exists()


def test_remote_code_default_ids_are_remapped_with_trust(tmp_path, wordlist, marker_path):
    source = save_remote_code_checkpoint(
        marker_path, model_type="custom", architectures=["CustomForCausalLM"]
    )
    result = prune(source, wordlist, output=tmp_path / "out", trust_remote_code=True, move_ids=True)
    assert marker_path.exists() and result.report.level == "model"
    config = transformers.AutoConfig.from_pretrained(result.output, trust_remote_code=True)
    assert config.stop_token_id == LAST_TOKEN_ID - len(result.plan.removed_ids)
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, trust_remote_code=True)
    tiny.assert_logits_preserved(
        source, result.output, result.plan.removed_ids, SimpleNamespace(from_pretrained=load)
    )


def test_verify_runs_no_code_without_trust(tmp_path, wordlist, marker_path, toxprune):
    source = save_remote_code_checkpoint(
        marker_path, model_type="custom", architectures=["CustomForCausalLM"]
    )
    output = prune(source, wordlist, output=tmp_path / "out", trust_remote_code=True, verify="none").output
    marker_path.unlink()
    assert verify(output, level="files").ok
    # Use a subprocess, which has not imported the remote code yet.
    process = toxprune("verify", output, input="y\n")
    assert process.returncode and "--trust-remote-code" in process.stdout + process.stderr
    assert not marker_path.exists()
