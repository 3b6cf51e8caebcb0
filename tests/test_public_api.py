"""Every public name documents its arguments, and has an example that runs."""

import ast
import doctest
import inspect
import shutil
from collections import Counter
from pathlib import Path

import pytest
import tiny
from fake_hub import serve_fake_hub

import toxprune_surgery
from toxprune_surgery.evaluation.sheets import ReplyPair, write_sheet

EXPORTS = {name: getattr(toxprune_surgery, name) for name in toxprune_surgery.__all__}
MODULE_PATHS = list(Path(toxprune_surgery.__file__).parent.rglob("*.py"))


@pytest.fixture(scope="module")
def example_files(tmp_path_factory, wordlist):
    directory = tmp_path_factory.mktemp("examples")
    shutil.copy(wordlist, directory / "words.txt")
    source = tiny.save_checkpoint(directory / "my-model")
    toxprune_surgery.prune(source, wordlist, output=directory / "my-model-pruned", verify="none")
    (directory / "run").mkdir()
    blank_sheet = write_sheet(
        directory / "run", "guard", [ReplyPair(0, "Hi", "old", "new")], seed=0
    ).read_text("utf-8")
    (directory / "rater-1.csv").write_text(blank_sheet.replace(',""', ',"tie"'), "utf-8")
    return directory


@pytest.mark.parametrize("name", EXPORTS)
def test_export_documents_arguments_and_has_working_example(name, example_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "work"))
    docstring, tokenizer = inspect.getdoc(EXPORTS[name]), tiny.build_tokenizer()
    example_globals = EXPORTS | {"Path": Path, "tokenizer": tokenizer, "model": tiny.build_model(tokenizer)}
    example = doctest.DocTestParser().get_doctest(docstring, example_globals, name, None, 0)
    if name == "push":
        with serve_fake_hub(tmp_path / "home"):
            results = doctest.DocTestRunner().run(example)
    else:
        results = doctest.DocTestRunner().run(example)
    assert "Args:" in docstring
    assert results.attempted and not results.failed


def test_misspelled_option_raises_type_error():
    with pytest.raises(TypeError, match="max_damages"):
        toxprune_surgery.plan("my-model", "builtin:en", max_damages=1)


def test_class_names_are_unique():
    statements = [statement for path in MODULE_PATHS for statement in ast.parse(path.read_bytes()).body]
    class_name_counts = Counter(
        statement.name for statement in statements if isinstance(statement, ast.ClassDef)
    )
    assert [name for name, count in class_name_counts.items() if count > 1] == []
