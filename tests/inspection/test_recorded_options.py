"""What `inspect` and a second prune report about the options of a prune."""

from typer.testing import CliRunner

from toxprune_surgery import WordList, prune
from toxprune_surgery.cli.app import app


def run_inspect(output):
    return " ".join(CliRunner().invoke(app, ["inspect", str(output)]).stdout.split())


def test_inspect_prints_only_real_flags_with_quoted_values(source, tmp_path):
    prune(source, WordList(["darn", "script:Han"]), output=tmp_path / "out", mask_input=True, verify="none")
    text = run_inspect(tmp_path / "out")
    assert "--replacement '***'" in text and "script:Han" in text
    assert "--scripts" not in text and "--damage-languages" not in text


def test_token_ids_without_a_word_list(source, tmp_path, caplog):
    (tmp_path / "ids.txt").write_text("300\n301\n")
    options = {"token_ids": tmp_path / "ids.txt", "verify": "none"}
    output = prune(source, output=tmp_path / "out", **options).output
    assert "listed words" not in run_inspect(output) and "moved ids" not in caplog.text
    prune(output, dry_run=True, **options)
    assert "moved ids" in caplog.text
