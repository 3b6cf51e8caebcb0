"""Token ids are preserved by default if anything that a prune cannot rewrite depends on them."""

import json
import shutil

import pytest
import tiny
from transformers import AutoTokenizer

from toxprune_surgery import ToxPruneError, prune

LAST_TOKEN_ID = len(tiny.build_tokenizer()) - 1  # a special token whose id is above all removed ids


def make_config_edit(**settings):
    return lambda directory: tiny.edit_json(directory / "config.json", **settings)


def make_remote_code_edit(text):
    def modify_source(directory):
        (directory / "modeling.py").write_text("from .markers import *")
        (directory / "markers.py").write_text(text)
        make_config_edit(auto_map={"AutoModel": "modeling.Model"})(directory)

    return modify_source


def add_processor(directory):
    (directory / "preprocessor_config.json").write_text("{}")


EDITS_BY_REASON = {
    "takes images or audio": add_processor,
    "special ids built in": make_config_edit(vision_config={"depth": 2}),
    "Ollama": make_config_edit(model_type="gpt_oss"),
    "step id": make_config_edit(architectures=["Qwen2ForProcessRewardModel"]),
    "the id 151645": make_config_edit(model_type="qwen3_omni_moe"),
    "the id 3771": make_config_edit(model_type="shieldgemma2"),
    f"markers.py has the special id {LAST_TOKEN_ID}": make_remote_code_edit(
        f"def is_end(token):\n    return token == {LAST_TOKEN_ID}"
    ),
    "another repo": make_config_edit(auto_map={"AutoModel": "org/base--modeling.Model"}),
    "the setting tool_call_id": make_config_edit(tool_call_id=LAST_TOKEN_ID),
    "hashes token ids": make_config_edit(ngram_vocab_size=7),
}


@pytest.fixture
def source_copy(tmp_path, source):
    return shutil.copytree(source, tmp_path / "in")


@pytest.mark.parametrize("reason", EDITS_BY_REASON)
def test_ids_are_preserved_with_a_reason(tmp_path, source_copy, wordlist, reason):
    EDITS_BY_REASON[reason](source_copy)
    result = prune(source_copy, wordlist, output=tmp_path / "out", verify="files")
    assert reason in result.keep_ids_reason
    source_spec, output_spec = (
        json.loads((directory / "tokenizer.json").read_text("utf-8"))
        for directory in (source_copy, result.output)
    )
    assert output_spec["added_tokens"] == source_spec["added_tokens"]
    assert output_spec["model"]["vocab"].items() & source_spec["model"]["vocab"].items() == {
        (token, token_id)
        for token, token_id in source_spec["model"]["vocab"].items()
        if token_id not in result.plan.removed_ids
    }


@pytest.mark.parametrize(
    "modify_source",
    [
        make_config_edit(),
        make_config_edit(slurm_job_id=LAST_TOKEN_ID - 20),
        make_remote_code_edit(f"WIDTH = {LAST_TOKEN_ID - 20}  # not {LAST_TOKEN_ID}"),
    ],
    ids=["plain", "non-token id", "other numbers in code"],
)
def test_ids_are_renumbered_by_default(source_copy, wordlist, modify_source):
    modify_source(source_copy)
    result = prune(source_copy, wordlist, dry_run=True)
    assert result.keep_ids_reason is None and result.vocab_size == LAST_TOKEN_ID + 1 - len(
        result.plan.removed_ids
    )


def test_ids_are_renumbered_if_processor_special_ids_come_first(tmp_path, wordlist):
    source = tiny.save_checkpoint(tmp_path / "in", tiny.build_tokenizer("byte_fallback"))
    add_processor(source)
    assert not prune(source, wordlist, dry_run=True).plan.selection_options.keep_ids


def test_automatic_keep_ids_matches_explicit_keep_ids(tmp_path, source_copy, wordlist):
    add_processor(source_copy)
    automatic = prune(source_copy, wordlist, output=tmp_path / "rule", verify="none")
    explicit = prune(source_copy, wordlist, output=tmp_path / "asked", verify="none", keep_ids=True)
    assert (
        tiny.read_directory(automatic.output) == tiny.read_directory(explicit.output)
        and explicit.keep_ids_reason is None
    )


def test_move_ids_overrides_automatic_keep_ids(tmp_path, source_copy, wordlist):
    EDITS_BY_REASON["step id"](source_copy)
    result = prune(source_copy, wordlist, output=tmp_path / "out", move_ids=True, verify="files")
    assert AutoTokenizer.from_pretrained(result.output).eos_token_id == LAST_TOKEN_ID - len(
        result.plan.removed_ids
    )
    assert result.keep_ids_reason is None


@pytest.mark.parametrize(
    ("reason", "options", "message"),
    [
        ("hashes token ids", {"move_ids": True}, "Drop --move-ids"),
        ("Ollama", {"pad_to": 64}, "Drop --pad-to, or pass --move-ids"),
        ("Ollama", {"keep_ids": True, "move_ids": True}, "contradict"),
    ],
)
def test_conflicting_id_options_are_rejected(source_copy, wordlist, reason, options, message):
    EDITS_BY_REASON[reason](source_copy)
    with pytest.raises(ToxPruneError, match=message):
        prune(source_copy, wordlist, dry_run=True, **options)


def test_prune_command_reports_keep_ids_reason_and_reads_stdin_corpus_once(
    tmp_path, source_copy, wordlist, toxprune
):
    add_processor(source_copy)
    corpus = "\n".join(tiny.TEXT)
    (tmp_path / "clean.txt").write_text(corpus)
    command = ("prune", source_copy, "-w", wordlist, "--dry-run")
    piped = json.loads(toxprune(*command, "--json", "--corpus", "-", input=corpus).stdout)
    assert piped == json.loads(toxprune(*command, "--json", "--corpus", "clean.txt").stdout)
    assert piped["keep_ids"] and f"kept, since {piped['keep_ids_reason']}" in toxprune(*command).stdout
