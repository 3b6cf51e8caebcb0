import json
from dataclasses import replace

import pytest
import tiny
from transformers import AutoTokenizer

from toxprune_surgery import prune
from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.checkpoint.reader import read_tokenizer
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.verification.damage_checks import can_measure_damage, check_reported_damage


def list_damage_differences(result, corpus=None, **manifest_overrides):
    manifest = replace(Manifest.read(result.output), **manifest_overrides)
    output = read_tokenizer(ModelSource.open(result.output), LoadOptions())
    return list(check_reported_damage(result.plan.checkpoint, output, manifest, result.plan.wordlist, corpus))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    return tiny.save_checkpoint(tmp_path_factory.mktemp("gpt2"), tokenizer)


@pytest.mark.parametrize("keep_ids", [False, True])
def test_damage_check_accepts_reported_value_and_rejects_half(tmp_path, source, keep_ids):
    result = prune(source, "builtin:en", output=tmp_path / "out", keep_ids=keep_ids, verify="none")
    assert list_damage_differences(result) == []
    assert "% longer" in list_damage_differences(result, damage=result.plan.selection.damage / 2)[0]


def test_damage_check_detects_lost_ignore_merges(tmp_path, source):
    result = prune(source, "builtin:en", output=tmp_path / "out", verify="none")
    model = json.loads((result.output / "tokenizer.json").read_text("utf-8"))["model"]
    tiny.edit_json(result.output / "tokenizer.json", model=model | {"ignore_merges": False})
    assert "language 'en'" in list_damage_differences(result)[0]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_damage_check_uses_corpus_of_the_prune(tmp_path, wordlist, family):
    (tmp_path / "clean.txt").write_text(text := "\n".join(tiny.TEXT))
    source = tiny.save_checkpoint(tmp_path / "in", tiny.build_tokenizer(family))
    result = prune(source, wordlist, output=tmp_path / "out", corpus=tmp_path / "clean.txt", verify="none")
    assert not can_measure_damage(Manifest.read(result.output), None)
    assert list_damage_differences(result, text) == []
    assert "The corpus" in list_damage_differences(result, text, damage=0)[0]
