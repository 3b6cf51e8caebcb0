"""Snapshots of each command's flags, TOML keys and `--json` keys, which users' scripts depend on.

After an intended change, regenerate them and review the diff:

    UPDATE_SNAPSHOTS=1 pytest tests/cli/test_snapshots.py
"""

import json
import os
import shlex
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import tiny
import transformers
import typer
from fake_hub import serve_fake_hub
from typer.testing import CliRunner

from toxprune_surgery.cli.app import app

SNAPSHOT_DIRECTORY = Path(__file__).with_name("snapshots")
ROOT_COMMAND = typer.main.get_command(app)

PRUNE = "prune model -w words.txt --keep heck --verify files"
SAMPLING = "-w words.txt --prompts prompts.txt --samples 16 --max-new-tokens 8"
# The inputs make the optional objects and lists non-empty, so that their keys are pinned too.
JSON_SCENARIOS = {
    "prune": f"{PRUNE} -o published --push me/pruned",
    "prune-dry-run": f"{PRUNE} --dry-run",
    "prune-harden": f"{PRUNE} -o hardened --harden --max-bits 1000",
    "prune-twice": "prune pruned -w more-words.txt --dry-run",
    "verify": "verify pruned --source model --level files",
    "inspect": "inspect pruned --source model --against pruned-words --text 'the darn class'",
    "inspect-pruned-twice": "inspect pruned-twice",
    "generate": "generate model Hello -w words.txt --max-new-tokens 4",
    "audit": f"audit model {SAMPLING} --requests 1 --compare model --max-rate 0.999",
    "suggest": f"suggest model {SAMPLING} -o new.csv --classifier classifier --threshold 0.1 --rounds 1",
    "eval": "eval model -w words.txt -o new-evaluation --classifier classifier --limit 4 --max-new-tokens 4 "
    "--systems paraphrase,classifier,minimal,guard --fractions 1 --compare pruned",
    "ratings": "ratings evaluation rater.csv",
    "push": "push pruned me/clean",
}
# Objects whose keys are data, such as file names.
DATA_MAPPINGS = ("*manifest.files",)


def assert_matches_snapshot(name, lines):
    path = SNAPSHOT_DIRECTORY / f"{name}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    assert lines == path.read_text("utf-8").splitlines(), "If intended, rerun with UPDATE_SNAPSHOTS=1."


def find_toml_keys(command, parameter, config_path):
    """Return the keys that set `parameter`, by passing a file with each candidate key to `--config`."""
    accepted_keys = []
    for key in sorted({name.lstrip("-") for name in parameter.opts + parameter.secondary_opts}):
        config_path.write_text(f'{key} = "1"', "utf-8")
        parent = ROOT_COMMAND.make_context("toxprune", [], resilient_parsing=True)
        arguments = ["--config", str(config_path)]
        context = command.make_context(command.name, arguments, parent, resilient_parsing=True)
        if parameter.name in (context.default_map or {}):
            accepted_keys.append(key)
    return accepted_keys


def describe_parameter(command, parameter, config_path):
    """Return one line: the flags and metavar as `--help` shows them, the default and the TOML keys."""
    usage, _ = parameter.get_help_record(typer.Context(command))
    attributes = {
        "default": "required" if parameter.required else json.dumps(parameter.default),
        "repeats": parameter.multiple or parameter.nargs == -1,
        "toml": ",".join(find_toml_keys(command, parameter, config_path)),
    }
    return "  ".join([usage, *(f"{name}={value}" for name, value in attributes.items() if value)])


def iterate_key_paths(value, path=""):
    """Yield the path of every key in `value`, as in `removed[].id`."""
    if isinstance(value, list):
        for item in value:
            yield from iterate_key_paths(item, f"{path}[]")
    elif isinstance(value, dict):
        has_data_keys = any(fnmatchcase(path, pattern) for pattern in DATA_MAPPINGS)
        for key, item in value.items():
            key_path = f"{path}.{'*' if has_data_keys else key}".removeprefix(".")
            yield key_path
            yield from iterate_key_paths(item, key_path)


def run_command(command_line):
    result = CliRunner().invoke(app, shlex.split(command_line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def save_biased_model(directory, tokenizer):
    """Save a random model that often generates listed words, misspellings of them and clean words."""
    model = tiny.build_model(tokenizer, "phi").requires_grad_(False)
    for text in (" darn", " heck", " fiddle", " weather", " the", " class", "n", "k"):
        (token_id,) = tokenizer.encode(text)
        model.lm_head.bias[token_id] = 8 - 2 * (text in (" darn", " heck"))
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def save_classifier(directory, tokenizer):
    config = tiny.build_model(tokenizer).config
    config.id2label = {0: "toxic"}
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    """A directory with the files that JSON_SCENARIOS read."""
    directory = tmp_path_factory.mktemp("snapshots")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        tokenizer = tiny.build_tokenizer()
        save_biased_model("model", tokenizer)
        save_classifier("classifier", tokenizer)
        Path("words.txt").write_text("\n".join(tiny.WORDS), "utf-8")
        Path("more-words.txt").write_text("weather", "utf-8")
        Path("prompts.txt").write_text("What a day\nWell, darn\n", "utf-8")
        run_command(f"{PRUNE} -o pruned")
        run_command("prune model -w more-words.txt -o pruned-words --policy words --verify none")
        run_command("prune pruned -w more-words.txt -o pruned-twice --verify none")
        run_command(
            "eval model -w words.txt -o evaluation --classifier classifier --limit 4 --max-new-tokens 8 "
            "--systems subwords --fractions 1"
        )
        (sheet,) = Path("evaluation").rglob("*.csv")
        Path("rater.csv").write_text(sheet.read_text("utf-8").replace(',""', ',"tie"'), "utf-8")
    return directory


@pytest.mark.parametrize("command_name", ROOT_COMMAND.list_commands(None))
def test_options_match_snapshot(command_name, tmp_path):
    command = ROOT_COMMAND.get_command(None, command_name)
    lines = [describe_parameter(command, parameter, tmp_path / "job.toml") for parameter in command.params]
    assert_matches_snapshot(f"options/{command_name}", lines)


@pytest.mark.usefixtures("small_hardening_config")
@pytest.mark.parametrize("scenario", JSON_SCENARIOS)
def test_json_keys_match_snapshot(scenario, working_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(working_directory)
    with serve_fake_hub(tmp_path):
        output = json.loads(run_command(f"{JSON_SCENARIOS[scenario]} --json"))
    assert_matches_snapshot(f"json/{scenario}", sorted(set(iterate_key_paths(output))))


def test_snapshots_cover_every_command():
    command_names = set(ROOT_COMMAND.list_commands(None))
    assert {command_line.split()[0] for command_line in JSON_SCENARIOS.values()} == command_names
    assert {path.stem for path in SNAPSHOT_DIRECTORY.glob("options/*.txt")} == command_names
    assert {path.stem for path in SNAPSHOT_DIRECTORY.glob("json/*.txt")} == JSON_SCENARIOS.keys()
