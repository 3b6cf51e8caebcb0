"""Editors and type checkers see the keywords and return type of each exported function."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import toxprune_surgery
from scripts.release.update_api_stub import STUB_PATH, generate_stub

IMPORTS = ["from pathlib import Path", "from toxprune_surgery import " + ", ".join(toxprune_surgery.__all__)]
VALID_STATEMENTS = [
    'output: Path = prune("model", "words.txt", policy="words", keep="heck", max_damage=1).output',
    'is_ok: bool = verify(Path("pruned"), level="files", wordlist=WordList(["darn"])).ok',
    'text: str = generate("model", "Hi", decoding=Decoding(temperature=0), seed=1).text',
    'generator: Generator = Generator.load("model", device="cpu", dtype="float32", trust_remote_code=True)',
    'evaluate("model", ["builtin:en", Path("words.txt")], fractions=0.5, compare=[Path("pruned")])',
]
# Each statement, and a part of the error that mypy reports for it.
INVALID_STATEMENTS = {
    'prune("model", "words.txt", max_damages=1)': 'did you mean "max_damage"',
    'prune("model", "words.txt", max_damage="1")': "[arg-type]",
    'prune("model", "words.txt", policy="word")': "[arg-type]",
    'plan("model", "words.txt", output="pruned")': 'Unexpected keyword argument "output"',
    'Generator.load("model", dtype="float")': "[arg-type]",
    'audit("model", "words.txt").requires()': "[attr-defined]",
    "from toxprune_surgery import prun": "[attr-defined]",
    **{f"{name}(unknown=1)": 'Unexpected keyword argument "unknown"' for name in toxprune_surgery.__all__},
}


@pytest.fixture(scope="module")
def errors_by_statement(tmp_path_factory):
    """Run mypy once, on a script that has one statement per line."""
    directory = tmp_path_factory.mktemp("mypy")
    statements = [*IMPORTS, *VALID_STATEMENTS, *INVALID_STATEMENTS]
    (directory / "script.py").write_text("\n".join(statements), "utf-8")
    # Without site-packages, mypy does not analyse torch and transformers, which takes a minute.
    flags = ["--strict", "--no-site-packages", "--follow-imports=silent", f"--cache-dir={os.devnull}"]
    process = subprocess.run(
        [sys.executable, "-m", "mypy", *flags, "script.py"],
        capture_output=True,
        text=True,
        cwd=directory,
        env=os.environ | {"MYPYPATH": str(Path(toxprune_surgery.__file__).parents[1])},
    )
    assert process.returncode == 1, process.stdout + process.stderr
    errors = dict.fromkeys(statements, "")
    for line_number, message in re.findall(r"^script\.py:(\d+): error: (.*)", process.stdout, re.MULTILINE):
        errors[statements[int(line_number) - 1]] += message
    return errors


def test_api_stub_is_up_to_date():
    assert STUB_PATH.read_text("utf-8") == generate_stub(), "Run python -m scripts.release.update_api_stub."


@pytest.mark.parametrize("statement", IMPORTS + VALID_STATEMENTS)
def test_mypy_accepts_valid_statement(errors_by_statement, statement):
    assert errors_by_statement[statement] == ""


@pytest.mark.parametrize(("statement", "expected_error"), INVALID_STATEMENTS.items())
def test_mypy_rejects_invalid_statement(errors_by_statement, statement, expected_error):
    assert expected_error in errors_by_statement[statement]
