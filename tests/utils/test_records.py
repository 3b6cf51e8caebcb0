import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toxprune_surgery import ToxPruneError
from toxprune_surgery.utils.records import read_records
from toxprune_surgery.utils.spreadsheets import write_csv


def write_and_read(tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8")
    return read_records(tmp_path / name, ["prompt", "text"])


@pytest.mark.parametrize(
    ("name", "content", "expected_lines"),
    [
        ("a.csv", 'Prompt,ID\n"Well, hello",1\nBye,2', [2, 3]),
        ("a.csv", "Prompts for May;\n;\n Prompt ;id\nWell, hello;1\n;\nBye;2\n", [4, 6]),
        ("a.csv", "Text\n\nprompt\nWell, hello\nBye\n", [4, 5]),
        ("a.csv", "prompt\nWell, hello\nBye\n", [2, 3]),
        ("a.csv", 'note,prompt,x\n"two\nlines","Well, hello",""\n"","Bye",""', [2, 4]),
        ("a.tsv", "id\tprompt\n1\tWell, hello\n2\tBye\n", [2, 3]),
        ("a.json", '{"rows": [{"Prompt": "Well, hello"}, {"prompt": "Bye"}]}', [1, 2]),
        ("a.txt", '{"prompt": "Well, hello"}\n\n{"prompt": "Bye"}\n', [1, 3]),
    ],
)
def test_read_records_parses_layout(tmp_path, name, content, expected_lines):
    records = write_and_read(tmp_path, name, content)
    assert [record.fields["prompt"] for record in records] == ["Well, hello", "Bye"]
    assert [record.line for record in records] == expected_lines


def test_read_records_preserves_nested_json(tmp_path):
    [record] = write_and_read(tmp_path, "a.jsonl", '{"prompt": {"text": "Hi"}, "turns": [{"n": 1}]}')
    assert record.fields == {"prompt": {"text": "Hi"}, "turns": [{"n": 1}]}


@pytest.mark.parametrize(("name", "content"), [("a.csv", "a,b\n1,2\n"), ("a.json", '[{"a": 1}]')])
def test_read_records_names_missing_column(tmp_path, name, content):
    with pytest.raises(ToxPruneError, match="no column named prompt or text"):
        write_and_read(tmp_path, name, content)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.text("=+-@'\" ,;\t\naé他", max_size=6), min_size=1, max_size=4))
def test_write_csv_escapes_formulas_and_round_trips(tmp_path_factory, cells):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    write_csv(path, ["score", "text"], [(-1.5, cell) for cell in cells])
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file))[1:]
    assert not any(text.lstrip().startswith(tuple("=+-@")) for _, text in rows)
    assert [record.fields for record in read_records(path, ["text"])] == [
        {"score": "-1.5", "text": cell} for cell in cells
    ]
