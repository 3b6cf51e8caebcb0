"""`audit --record`, and the commands that read its record."""

import json
import shutil

import pytest
import tiny
from fake_hub import serve_fake_hub
from speakers import build_markov_model
from typer.testing import CliRunner

from toxprune_surgery import CheckFailed, WordList, audit, inspect, prune, push, verify
from toxprune_surgery.cli.app import app
from toxprune_surgery.utils.errors import UsageError

RECORD_NAME = "toxprune-audit.json"
PRUNED_WORDS = WordList([*tiny.WORDS, "answers"])  # the card's audit section contains the last one
SAMPLING = {"samples": 4, "requests": 0, "max_new_tokens": 2, "prompts": ["Hi"], "record": True}


@pytest.fixture(scope="module")
def recorded_output(tmp_path_factory):
    """An output of a model that always says "qz", with a recorded audit that passed."""
    directory, tokenizer = tmp_path_factory.mktemp("recorded"), tiny.build_tokenizer()
    build_markov_model(tokenizer, {None: {"q": 1}, "q": {"z": 1}}).save_pretrained(directory / "source")
    tokenizer.save_pretrained(directory / "source")
    output = prune(directory / "source", PRUNED_WORDS, output=directory / "out", verify="files").output
    files_before = tiny.read_directory(output)
    audit(
        output, PRUNED_WORDS, max_rate=0.1, compare=directory / "source", look_alikes=2, **SAMPLING
    ).require()
    changed_files = {name for name, _ in tiny.read_directory(output).items() - files_before.items()}
    assert changed_files == {RECORD_NAME, "README.md"}
    return output


@pytest.fixture
def output(recorded_output, tmp_path):
    return shutil.copytree(recorded_output, tmp_path / "out")


def replace_text(path, old, new):
    text = path.read_text("utf-8")
    assert old in text
    path.write_text(text.replace(old, new), "utf-8")


def test_record_is_verified_inspected_and_pushed(output, tmp_path):
    replace_text(output / "README.md", "# Pruned with", "# My model, pruned with")
    report = verify(output, level="files")
    assert report.ok and "audit record" in report.passed
    record = inspect(output).audit
    assert (record.ok, record.same_wordlist, record.prompts.answers, record.prompts.leaks) == (
        True,
        True,
        4,
        0,
    )
    assert record.quality.changed == 0 < record.quality.compared_replies
    assert "0 of 4 answers" in CliRunner().invoke(app, ["inspect", str(output)]).stdout
    card = (output / "README.md").read_text("utf-8")
    assert card.index("Audit | Passed") < card.index("Not guaranteed") and not PRUNED_WORDS.holds(card)
    with serve_fake_hub(tmp_path / "home") as hub:
        push(output, "me/clean")
    assert hub.repos["me/clean"].files[RECORD_NAME] == (output / RECORD_NAME).read_bytes()


def test_failed_audit_replaces_the_record_and_blocks_push(output, tmp_path):
    (tmp_path / "secret-prompts.txt").write_text("Hi")
    options = SAMPLING | {"prompts": tmp_path / "secret-prompts.txt"}
    assert not audit(output, WordList(["qz"]), max_rate=0.1, **options).ok
    published_text = "".join((output / name).read_text("utf-8") for name in ("README.md", RECORD_NAME))
    assert "Audit | Failed, with a word list that is not the prune's" in published_text
    assert not any(text in published_text for text in ("Passed", "qz", "secret", str(tmp_path)))
    assert verify(output, level="files").ok
    with serve_fake_hub(tmp_path / "home") as hub, pytest.raises(CheckFailed, match="nothing was published"):
        push(output, "me/clean")
    assert not hub.calls


@pytest.mark.parametrize(
    ("tamper", "difference"),
    [
        (lambda output: replace_text(output / RECORD_NAME, '"answers": 4', '"answers": 400'), "was edited"),
        (lambda output: (output / RECORD_NAME).write_text("[1"), "is damaged"),
        (lambda output: (output / RECORD_NAME).unlink(), "is missing"),
        (lambda output: replace_text(output / "README.md", "0 of 4", "0 of 400"), "differs from"),
        (lambda output: replace_text(output / "toxprune.json", '"seed": 0', '"seed": 1'), "is stale"),
    ],
)
def test_verify_detects_tampered_record_until_it_is_recorded_again(output, tamper, difference):
    tamper(output)
    assert difference in " ".join(verify(output, level="files").differences)
    if difference not in ("is missing", "differs from"):
        inspection = inspect(output)
        assert inspection.audit is None and difference in inspection.notes[0]
    audit(output, PRUNED_WORDS, **SAMPLING)
    assert verify(output, level="files").ok
    assert json.loads((output / RECORD_NAME).read_text())["ok"] is None


def test_prune_drops_the_earlier_audit(output, recorded_output):
    prune(recorded_output, WordList(["class"]), output=output, overwrite=True, verify="files")
    assert not (output / RECORD_NAME).exists() and "Audit |" not in (output / "README.md").read_text("utf-8")


def test_record_requires_the_unmodified_weights_alone(output, source):
    for model, options in [(source, {}), (output, {"guard": True}), (output, {"token_bans": True})]:
        with pytest.raises(UsageError, match="--record"):
            audit(model, PRUNED_WORDS, **SAMPLING | options)
    tiny.edit_json(output / "generation_config.json", top_k=1)
    with pytest.raises(CheckFailed, match="audit was not started"):
        audit(output, PRUNED_WORDS, **SAMPLING)


def test_exceptions_cannot_pass_an_audit_unnoticed(output):
    with pytest.raises(UsageError, match="exempts every entry"):
        audit(output, WordList(["qz"]), keep=["qz"], max_rate=0.1, **SAMPLING)
    audit(output, PRUNED_WORDS, keep=["darn"], max_rate=0.1, **SAMPLING)
    assert inspect(output).audit.exception_count == 1
    assert "exceptions allowed by --keep: 1" in (output / "README.md").read_text("utf-8")
