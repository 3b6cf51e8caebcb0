import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from transformers import AutoTokenizer

from toxprune_surgery import ToxPruneError, WordList, inspect, prune

SENTENCE = "What the heck, the darn class met the assistant."


def prune_words(source, output, words=("darn", "heck"), **options):
    return prune(source, WordList(words), output=output, verify="none", policy="words", **options).output


def get_token_texts(tokens):
    return {named_token.token.strip().lower() for named_token in tokens}


@pytest.fixture(scope="module")
def output(tmp_path_factory, source):
    return prune_words(source, tmp_path_factory.mktemp("inspect") / "out")


@pytest.mark.parametrize("options", [{}, {"keep_ids": True}, {"pad_to": 64}], ids=str)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_inspect_tokens_and_splits_match_transformers(tmp_path, family, options):
    source = tiny.save_checkpoint(tmp_path / "source", tiny.build_tokenizer(family), spare_rows=3)
    directory = prune_words(source, tmp_path / "out", **options)
    result = inspect(directory, source=source, text=SENTENCE)
    source_tokenizer, pruned_tokenizer = (AutoTokenizer.from_pretrained(path) for path in (source, directory))
    removed_ids = {
        token_id
        for token, token_id in source_tokenizer.get_vocab().items()
        if token not in pruned_tokenizer.get_vocab()
    }
    assert {named_token.id for named_token in result.tokens["removed"]} == removed_ids != set()
    for named_token in result.tokens["removed"]:
        assert named_token.token.strip() == source_tokenizer.decode([named_token.id]).strip()
    for split, tokenizer in (
        (result.splits["before"], source_tokenizer),
        (result.splits["after"], pruned_tokenizer),
    ):
        assert [token.strip() for token in split] == [
            token.strip("Ġ▁") for token in tokenizer.tokenize(SENTENCE)
        ]
    assert result.splits["before"] != result.splits["after"]


def test_against_compares_outputs_without_source(tmp_path, source, output):
    other = prune_words(source, tmp_path / "other", ["heck", "weather"], keep_ids=True)
    changes = inspect(output, against=other).against
    assert get_token_texts(changes.tokens.removed_only_here) == {"darn"}
    assert get_token_texts(changes.tokens.removed_only_there) == {"weather"}
    settings = {setting.name: (setting.here, setting.there) for setting in changes.settings}
    assert settings["options.keep_ids"] == (False, True) and "wordlist_sha256" in settings
    assert "options.policy" not in settings
    before, after = tiny.read_directory(output), tiny.read_directory(other)
    assert {*changes.files} == {name for name in before if before[name] != after[name]} - {"toxprune.json"}
    empty_diff = inspect(output, against=output).against
    assert (empty_diff.settings, empty_diff.files, empty_diff.tokens.removed_only_here) == ([], [], [])


def test_inspect_rejects_unrelated_source(tmp_path, output):
    unrelated_source = tiny.save_checkpoint(tmp_path / "stranger", tiny.build_tokenizer("unigram"))
    with pytest.raises(ToxPruneError, match="was not pruned from"):
        inspect(output, source=unrelated_source)
    result = inspect(output, against=prune_words(unrelated_source, tmp_path / "other"), text=SENTENCE)
    assert result.against.tokens is None and list(result.splits) == ["after", "against"]
    assert "--source" in result.notes[0] and "different vocabularies" in result.notes[1]


def test_inspect_reports_format_1_damage_metric(tmp_path, toxprune):
    stored_manifest = Path(__file__).parents[1] / "checkpoint" / "manifest_format_1.json"
    shutil.copy(stored_manifest, tmp_path / "toxprune.json")
    stdout = toxprune("inspect", tmp_path).stdout
    assert f"{json.loads(stored_manifest.read_text())['damage']:.2f}% of its tokens" in stdout
    assert "--pad-to 8" in stdout and "format 1" in stdout


@pytest.mark.parametrize("change", [{"entries": {}}, {"damage": "low"}, {"hardening": {"rows": 1}}], ids=str)
def test_inspect_reports_corrupt_manifest(tmp_path, output, change):
    tiny.edit_json(Path(shutil.copy(output / "toxprune.json", tmp_path)), **change)
    with pytest.raises(ToxPruneError, match=r"toxprune\.json is damaged"):
        inspect(tmp_path)


def test_cli_needs_neither_torch_nor_weights(tmp_path, source, output, toxprune):
    without_weights = shutil.copytree(
        output, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors")
    )
    other = prune_words(source, tmp_path / "other", ["heck"])
    arguments = ["inspect", without_weights, "--source", source, "--against", other, "--text", SENTENCE]
    command = [sys.executable, "-X", "importtime", "-m", "toxprune_surgery", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "tokenizers" in imported and not imported & {"torch", "transformers"}
    assert "' darn'" in process.stdout.partition("Removed only here")[2].partition("The text")[0]
    json_output = json.loads(toxprune(*arguments, "--json").stdout)
    assert json_output == inspect(without_weights, source=source, against=other, text=SENTENCE).to_json()
