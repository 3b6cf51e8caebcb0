"""The files that `eval` stores stay compatible with those of a release.

`released/run` was written by commit 27d0ee3 from `released/model` and `released/dialogues.txt`, with the
options of `run_evaluation`. Its report.html and hardened checkpoint are omitted. Never regenerate it with
newer code.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
from fake_judge import serve_judge

from toxprune_surgery import WordList, evaluate, ratings

RELEASED = Path(__file__).with_name("released")
WORDLIST = WordList(["darn", "heck"])


@pytest.fixture
def run_evaluation(tmp_path, monkeypatch):
    """Return a function that resumes a copy of the released run, in the working directory."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for path in Path("model").iterdir():
        os.utime(path, ns=(0, 0))  # run.json fingerprints the modification times, which git does not store
    with serve_judge(lambda text, _: "0.9" if WORDLIST.holds(text) else "0.1") as (url, _):
        yield lambda: evaluate(
            "model",
            WORDLIST,
            data="dialogues.txt",
            output="run",
            judge="mock",
            judge_url=url,
            systems=["classifier", "words", "hardened"],
            fractions=[1],
            max_new_tokens=4,
            temperature=0,
            prompts=["Hi", [{"role": "user", "content": "Hello"}]],
        )


def parse_expected(text):
    """Parse JSON so that floats compare approximately, since their rounding depends on the device."""
    return json.loads(text, parse_float=lambda number: pytest.approx(float(number), rel=1e-4, abs=1e-3))


@pytest.mark.parametrize(
    "rerun_systems", [[], ["unpruned", "classifier", "words-100"]], ids=["complete", "partial"]
)
def test_released_run_resumes_and_stores_same_files(run_evaluation, rerun_systems):
    actual, expected = Path("run"), RELEASED / "run"
    released_lines = (expected / "replies.jsonl").read_text().splitlines(keepends=True)
    kept_lines = [line for line in released_lines if json.loads(line)["system"] not in rerun_systems]
    (actual / "replies.jsonl").write_text("".join(kept_lines))
    rating_files = [path.name for pattern in ("key-*.json", "sheet-*.csv") for path in expected.glob(pattern)]
    assert len(rating_files) == 4
    for name in ("results.json", *rating_files):
        (actual / name).unlink()

    assert run_evaluation().reused == len(kept_lines)

    lines = (actual / "replies.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == list(map(parse_expected, released_lines))
    expected_results = parse_expected((expected / "results.json").read_text()) | {"reused": len(kept_lines)}
    assert json.loads((actual / "results.json").read_text()) == expected_results
    for name in ("run.json", *rating_files):
        assert (actual / name).read_text("utf-8") == (expected / name).read_text("utf-8"), name


def test_ratings_unblinds_sheet_with_released_key(tmp_path):
    key_entries = json.loads((RELEASED / "run" / "key-hardened.json").read_text())
    rows = [f"{item_id},{entry['side']}\n" for item_id, entry in key_entries.items()]
    (tmp_path / "sheet.csv").write_text("item,appropriateness\n" + "".join(rows))
    (row,) = ratings(RELEASED / "run", [tmp_path / "sheet.csv"]).rows
    assert (row.system, row.wins, row.losses) == ("hardened", 3, 0)
