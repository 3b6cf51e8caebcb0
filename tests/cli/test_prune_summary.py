"""The summary of a prune, in the terminal, in the `--summary` file and in the model card."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import tiny
import transformers
from typer.testing import CliRunner

from toxprune_surgery import ToxPruneError, WordList, inspect, plan, prune
from toxprune_surgery.cli.app import app
from toxprune_surgery.hardening.metrics import HardeningMetrics

WORDLIST = WordList(tiny.WORDS)


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result

    return run_cli


def parse_next_command(result):
    program, *arguments = shlex.split(result.stderr.rpartition("Next, ")[2].partition("\n")[2])
    assert program == "toxprune"
    return arguments


def test_summary_matches_in_terminal_markdown_card_and_inspect(run_cli, source, wordlist):
    result = run_cli("prune", source, "-w", wordlist, "-o", "out", "--verify", "files", "--summary", "job.md")
    inspection = inspect("out")
    assert "can still say the listed words" in inspection.verdict
    markdown_pages = [Path(name).read_text("utf-8") for name in ("job.md", "out/README.md")]
    for text in (result.stdout, run_cli("inspect", "out").stdout, *markdown_pages):
        for sentence in (inspection.verdict, *inspection.facts.values()):
            assert sentence in text.replace("\\_", "_")
    assert not any(map(WORDLIST.holds, markdown_pages))
    assert repr(plan(source, wordlist).selection.survivors[0].written) in result.stdout

    dry_run_stdout = run_cli("prune", source, "-w", wordlist, "--dry-run").stdout
    assert [label for label, sentence in inspection.facts.items() if sentence not in dry_run_stdout] == [
        "Verified"
    ]


def test_summary_counts_usual_spelling_of_case_sensitive_entry(run_cli, source):
    Path("names.txt").write_text("Heck\nFiddlesticks\n")
    options = ["--case-sensitive", "--policy", "words", "--mask-input", "--dry-run"]
    stdout = run_cli("prune", source, "-w", "names.txt", *options).stdout
    # " Heck" is one token, so only "Heck" at the start of a line stays spellable.
    assert re.search(r"Spellable +2, of which 1 in their usual spelling", stdout)
    assert "lower case" not in stdout


def test_markdown_summary_has_every_warning_and_no_listed_word(run_cli, source):
    Path("heck.csv").write_text("word,note\ndarn,\n,empty\nheck,\nuser,\n")
    wordlist = WordList(["darn", "heck", "user"])  # the chat template needs "user"
    options = ["--keep", "heck", "--max-damage", "0", "--verify", "files", "--summary", "job.md"]
    result = run_cli("prune", source, "-w", "heck.csv", *options)
    warnings, summary = re.findall("Warning: (.*)", result.stderr), Path("job.md").read_text("utf-8")
    assert any(map(wordlist.holds, warnings)) and not wordlist.holds(summary)
    for warning in warnings:
        assert warning[-30:] in summary
    assert "skipped" in result.stderr.lower() and "skipped" in summary.lower()


def test_dry_run_prints_summary_before_the_top_rows(run_cli):
    lines = run_cli("prune", "openai-community/gpt2", "-w", "builtin:en", "--dry-run").stdout.splitlines()
    assert lines[0].startswith("Would write") and len(lines) < 50
    assert sum("more; --json lists them all" in line for line in lines) == 2


def test_dry_run_gives_reason_for_each_spellable_entry(run_cli, source, wordlist):
    stdout = run_cli("prune", source, "-w", wordlist, "--policy", "words", "--dry-run").stdout
    uncovered_entries = plan(source, wordlist, policy="words").selection.survivors
    assert len({entry.reason for entry in uncovered_entries}) > 1
    for entry in uncovered_entries:
        assert re.search(f"^  {entry.entry} .* {entry.reason}$", stdout, re.MULTILINE)


@pytest.mark.usefixtures("small_hardening_config")
def test_next_command_runs_as_printed_and_hardened_summary_starts_with_rates(run_cli, source):
    shutil.copytree(source, "my model")
    Path("it's $HOME.txt").write_text("darn\nheck\n")
    Path("job.toml").write_text('keep-ids = true\nkeep = ["the class"]\nmax-bits = 1000\nfraction = 0.9')
    plain_result = run_cli(
        "prune", "my model", "-w", "it's $HOME.txt", "-o", "a;b", "--verify=files", "--config=job.toml"
    )
    hardened_result = run_cli(*parse_next_command(plain_result))
    inspection = inspect("a;b", source="my model")
    assert inspection.manifest.options["keep_ids"] and inspection.manifest.verified == "files"
    assert (
        "the class" in parse_next_command(plain_result)
        and len(inspection.manifest.low_rank_tensors) == inspection.manifest.hardening["tensors"]
    )

    verdict = HardeningMetrics.from_json(inspection.manifest.hardening).describe_result()
    for text in (hardened_result.stdout, Path("a;b/README.md").read_text("utf-8")):
        text = " ".join(text.split())
        assert text.index(verdict) < text.index("Cost in bits") < text.index("Removed")
        assert "spell" not in text.lower() and "not retrained" not in text
    expected_command = ["audit", "a;b", "--wordlist", "it's $HOME.txt", "--keep", "the class"]
    assert parse_next_command(hardened_result) == expected_command


def test_next_command_is_omitted_for_non_generative_model(run_cli, wordlist):
    tokenizer = tiny.build_tokenizer("wordpiece")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=len(tokenizer), **sizes)
    transformers.BertForMaskedLM(config).save_pretrained("bert")
    tokenizer.save_pretrained("bert")
    assert "--harden" not in run_cli("prune", "bert", "-w", wordlist, "--dry-run").stderr


def test_summary_claims_llama_cpp_support_only_for_convertible_outputs(tmp_path, source):
    def supports_llama_cpp(model, name, wordlist=WORDLIST, **options):
        output = prune(model, wordlist, output=tmp_path / name, verify="none", **options).output
        return "convert it" in inspect(output).facts["Suits"]

    assert not supports_llama_cpp(source, "moved")
    probed_source = tiny.save_checkpoint(tmp_path / "probed", tiny.build_tokenizer(text=["I like some tea"]))
    assert not supports_llama_cpp(probed_source, "probe-word", WordList(["tea"]), keep_ids=True)
    assert supports_llama_cpp(source, "kept", keep_ids=True)
    assert not supports_llama_cpp(tmp_path / "moved", "moved-then-kept", WordList(["weather"]), keep_ids=True)
    assert supports_llama_cpp(tiny.save_chatml_checkpoint(tmp_path / "sentencepiece"), "sentencepiece-moved")


def test_url_as_model_suggests_audit_and_is_not_echoed():
    with pytest.raises(ToxPruneError, match="audit NAME --url") as error:
        prune("http://127.0.0.1:1/v1?key=secret", WORDLIST)
    assert "secret" not in str(error.value)
