"""One TOML file for `prune` and `audit`."""

import json
from pathlib import Path

import pytest
import typer
from tiny_gguf import save_gguf
from typer.testing import CliRunner

from toxprune_surgery import Decoding, prune
from toxprune_surgery.cli.app import app
from toxprune_surgery.utils.errors import UsageError

SAMPLE_CONFIG = Path(__file__).parents[2] / "configs" / "toxprune.toml"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse_config(command_name, config_text, *arguments):
    """Return the parameter values that the real command receives from `--config`, without running it."""
    Path("job.toml").write_text(config_text, "utf-8")
    root_command = typer.main.get_command(app)
    parent = typer.Context(root_command)
    command = root_command.get_command(parent, command_name)
    return command.make_context(command_name, [*arguments, "--config", "job.toml"], parent).params


@pytest.mark.parametrize("output_line", ["", 'output = ""', 'output = "out"'])
def test_audit_reads_prune_output(source, wordlist, output_line):
    Path("job.toml").write_text(
        f'model = "{source}"\nwordlist = "{wordlist}"\nverify = "files"\nmax_rate = 0.9\n{output_line}\n'
        "json = true\n[audit]\nlimit = 2\nsamples = 3\nmax_new_tokens = 2"
    )
    prune_result, audit_result = (
        json.loads(CliRunner().invoke(app, [name, "--config", "job.toml"], catch_exceptions=False).stdout)
        for name in ("prune", "audit")
    )
    assert Path(audit_result["model"]).samefile(prune_result["output"])
    assert (audit_result["replies"], audit_result["max_rate"]) == (6, 0.9)


def test_audit_only_config_audits_its_model(source, wordlist):
    Path("job.toml").write_text(f'model = "{source}"\nlimit = 1\nmax-new-tokens = 1\njson = true')
    result = CliRunner().invoke(app, ["audit", "-w", str(wordlist), "--config", "job.toml"])
    assert json.loads(result.stdout)["model"] == str(source)


@pytest.mark.parametrize(
    ("config_text", "expected_prune_prompts", "expected_audit_prompts"),
    [
        ('prompts = "a"\nharden = true\nmax-rate = 0.1', "a", None),
        ('prompts = "a"\n[prune]\nharden = true\n[audit]\nprompts = "b"', "a", "b"),
        ('prompts = "a"\npolicy = "words"\nmax-rate = 0.1', None, "a"),
        ('prompts = "b"\n[prune]\nharden = true\nprompts = "a"', "a", "b"),
    ],
)
def test_audit_never_gets_hardening_prompts(config_text, expected_prune_prompts, expected_audit_prompts):
    assert parse_config("prune", config_text, "model")["prompts"] == expected_prune_prompts
    assert parse_config("audit", config_text, "model")["prompts"] == expected_audit_prompts


def test_audit_with_url_needs_its_own_model_name():
    config_text = 'model = "source"\noutput = "pruned"\n[audit]\nurl = "unused"'
    assert parse_config("prune", config_text)["model"] == "source"
    assert parse_config("audit", config_text + '\nmodel = "served"')["model"] == "served"
    with pytest.raises(typer.BadParameter) as error:
        parse_config("audit", config_text)
    assert "Missing argument 'MODEL'" in error.value.format_message()


@pytest.mark.parametrize("command_name", ["prune", "audit"])
@pytest.mark.parametrize(
    ("config_text", "expected_message"),
    [
        ("max-rat = 0.1", "Did you mean 'max-rate'"),
        ('[audit]\npolicy = "words"', r"'policy' in \[audit\]"),
        ("[prune]\nmax-rate = 0.1", r"'max-rate' in \[prune\]"),
        ("[adit]\nlimit = 1", "unknown option 'adit'"),
        ('push = "me/clean"\nmax-rate = 0.1', "before the audit"),
        ('harden = true\nprompts = "a"\n[audit]\nprompts = "./a"', "hardening is fitted on"),
    ],
)
def test_config_error_in_either_section_fails_both_commands(command_name, config_text, expected_message):
    with pytest.raises(UsageError, match=f"^job.toml: .*{expected_message}"):
        parse_config(command_name, config_text, "model")


def test_sample_config_hardens_and_sets_max_rate():
    prune_values, audit_values = (
        parse_config(name, SAMPLE_CONFIG.read_text("utf-8")) for name in ("prune", "audit")
    )
    assert prune_values["harden"] is True
    assert audit_values["max_rate"] == 0.05
    assert Path(audit_values["model"]) == Path(prune_values["output"]).absolute()
    assert list(prune_values["wordlist"]) == list(audit_values["wordlist"]) == ["builtin:en"]


@pytest.mark.parametrize("command_name", ["prune", "audit"])
@pytest.mark.parametrize(
    ("config_text", "message"),
    [
        ("max-rate = 0.01\nmax_rate = 0.9", "set the same option"),
        ("[audit]\nmax-rate = 0.01\nMAX-RATE = 0.9", "set the same option"),
        ('w = "a.txt"\nwordlist = "b.txt"', "set twice"),
        ('harden = "false"', "true or false, without quotes"),
        ("[prune]\nharden = 0", "true or false, without quotes"),
        ("output = false", "not true or false"),
    ],
)
def test_config_rejects_duplicate_keys_and_wrong_types(command_name, config_text, message):
    with pytest.raises(UsageError, match=message):
        parse_config(command_name, config_text, "model")


def test_options_reject_string_booleans():
    with pytest.raises(UsageError, match="True or False"):
        Decoding(chat="false")


def test_unwritable_summary_is_rejected_during_parsing():
    with pytest.raises(UsageError, match="Cannot write"):
        parse_config("audit", "", "model", "--summary", "/proc/job.md")


@pytest.mark.parametrize(
    ("model", "output"),
    [
        ("tiny-Q4_0.gguf", "./tiny-Q4_0-pruned"),
        ("Modelfile", None),
        ("absent-00001-of-00002.gguf", "./absent-pruned"),
        ("hf.co/me/tiny-GGUF:Q4_K_M", "./tiny-GGUF-pruned"),
    ],
)
def test_audit_reads_default_output_of_gguf_prune(model, output, wordlist):
    save_gguf(Path("tiny-Q4_0.gguf"))
    Path("Modelfile").write_text("FROM ./tiny-Q4_0.gguf\n")
    output = output or f"./{prune(model, wordlist, dry_run=True).output}"
    assert parse_config("audit", f'model = "{model}"\nverify = "files"')["model"] == output
