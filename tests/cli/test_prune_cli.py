import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"


def test_prune_json_reports_source_token_ids(tmp_path, source, wordlist, toxprune):
    process = toxprune("prune", source, "--wordlist", wordlist, "--json")
    result = json.loads(process.stdout)
    assert (process.returncode, result["output"]) == (0, f"{source.name}-pruned")
    assert result["verification"]["level"] == "model"
    assert "\x1b" not in process.stderr and "\r" not in process.stderr
    tiny.assert_logits_preserved(
        source, tmp_path / result["output"], [removal["id"] for removal in result["removed"]]
    )


def test_prune_output_is_deterministic(tmp_path, source, wordlist, toxprune):
    wordlist_by_hash_seed = {"1": wordlist.read_text(), "2": ", ".join(reversed(tiny.WORDS))}
    for hash_seed, text in wordlist_by_hash_seed.items():
        env = os.environ | {"PYTHONHASHSEED": hash_seed, "HF_HUB_OFFLINE": "1"}
        toxprune("prune", source, "-w", "-", "-o", hash_seed, "--verify", "files", input=text, env=env)
    assert tiny.read_directory(tmp_path / "1") == tiny.read_directory(tmp_path / "2") != {}


def test_dry_run_lists_tokens_and_writes_nothing(tmp_path, source, wordlist, toxprune):
    stdout = toxprune("prune", source, "-w", wordlist, "--dry-run").stdout
    assert "' darn'" in stdout and re.search("oh bother .* a phrase loses no pieces", stdout)
    removed = json.loads(toxprune("prune", source, "-w", wordlist, "--dry-run", "--json").stdout)["removed"]
    assert any("ass" in word for removal in removed for word in removal["touches"])
    assert not list(tmp_path.iterdir())


def test_command_line_overrides_config(tmp_path, source, wordlist, toxprune):
    config_text = (
        f'wordlist = ["{wordlist}"]\npolicy = "subwords"\nkeep = "heck"\ndry_run = true\njson = true'
    )
    (tmp_path / "job.toml").write_text(config_text, "utf-16")
    for extra_arguments, policy in (([], "subwords"), (["--policy", "words"], "words")):
        result = json.loads(toxprune("prune", source, "--config", "job.toml", *extra_arguments).stdout)
        assert (result["policy"], result["dry_run"]) == (policy, True)
        assert " heck" in [token["token"] for token in result["spared"]]


@pytest.mark.parametrize("config", sorted(CONFIG_DIRECTORY.glob("prune-*.toml")), ids=lambda path: path.name)
def test_example_configs_run(source, toxprune, config):
    assert toxprune("prune", source, "--config", config, "--dry-run").returncode == 0


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--fraction", "25"], "write 0.25"),
        (["--max-shard-size", "big"], "such as 500MB"),
        (["--keep-ids", "--pad-to", "64"], "Drop one"),
        (["--language", "klingon"], "no word frequencies"),
        (["--config", "typo.toml"], "Did you mean 'policy'"),
        (["--replace"], "--overwrite"),
    ],
)
def test_usage_error_exits_with_2(tmp_path, source, wordlist, toxprune, arguments, expected_message):
    (tmp_path / "typo.toml").write_text('polcy = "words"')
    process = toxprune("prune", source, "-w", wordlist, *arguments)
    assert (process.returncode, process.stdout) == (2, "")
    assert expected_message in process.stderr


@pytest.mark.parametrize("command_name", ["--help", "prune"])
def test_help_and_prune_with_file_checks_do_not_import_torch(tmp_path, source, wordlist, command_name):
    arguments = [source, "-w", wordlist, "--verify", "files"] if command_name == "prune" else []
    command = [sys.executable, "-X", "importtime", "-m", "toxprune_surgery", command_name, *arguments]
    import_log = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=True).stderr
    imported_modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "typer" in imported_modules and not imported_modules & {"torch", "transformers"}


def test_generate_exits_without_leak_report(source, toxprune):
    process = toxprune("generate", source, "Hello", "--max-new-tokens=2")
    assert process.returncode == 0
    assert "leaked" not in process.stderr


def test_closed_pipe_preserves_summary_and_exit_code(tmp_path, source, wordlist):
    def run_with_closed_pipe(*arguments):
        read_end, write_end = os.pipe()
        os.close(read_end)
        command = [sys.executable, "-m", "toxprune_surgery", *arguments]
        with os.fdopen(write_end) as pipe:
            return subprocess.run(command, stdout=pipe, stderr=pipe, cwd=tmp_path).returncode

    prune_arguments = (
        "prune",
        source,
        "-w",
        wordlist,
        "-o",
        "out",
        "--verify",
        "none",
        "--summary",
        "job.md",
    )
    assert run_with_closed_pipe(*prune_arguments) == 0
    (tmp_path / "out" / "stray.bin").touch()
    assert run_with_closed_pipe("verify", "out", "--level", "files", "--json", "--summary", "job.md") == 3
    assert (tmp_path / "job.md").read_text("utf-8").count("### toxprune") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require valid Unicode in file names")
def test_output_name_may_be_invalid_utf8(tmp_path, source, wordlist, toxprune):
    name = os.fsdecode(b"caf\xe9")
    assert toxprune("prune", source, "-w", wordlist, "-o", name, "--summary", "job.md").returncode == 0
    assert toxprune("verify", name, "--level", "files", "--summary", "job.md").returncode == 0
    assert "logits match" in (tmp_path / "job.md").read_text("utf-8")
