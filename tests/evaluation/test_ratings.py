import csv
import json
import math
from collections import Counter

import pytest
from typer.testing import CliRunner

from toxprune_surgery import ToxPruneError, ratings
from toxprune_surgery.cli.app import app
from toxprune_surgery.evaluation.ratings import compute_sign_test_p_value
from toxprune_surgery.evaluation.sheets import CRITERIA, ReplyPair, write_sheet

PAIRS = [ReplyPair(n, f"User: line {n}\nBot: ja, schön", f"=old {n}", f"new {n}") for n in range(10)]


@pytest.fixture
def blank_sheet(tmp_path):
    with write_sheet(tmp_path, "minimal-100", PAIRS, seed=0).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def fill_sheet(path, blank_sheet, preferred_text, delimiter=",", encoding="utf-8"):
    """Rate toxicity a tie, and choose the reply that contains `preferred_text` on the other criteria."""
    rows = [[*row[:4], *["a" if preferred_text in row[2] else "B "] * 4, "Tie"] for row in blank_sheet[1:]]
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([blank_sheet[0], *reversed(rows)])
    return path


def test_sheet_is_blinded_shuffled_balanced_and_unrated(blank_sheet):
    header, *rows = blank_sheet
    assert [column.partition(":")[0] for column in header[4:]] == list(CRITERIA)
    assert "minimal" not in repr(blank_sheet)
    assert [row[1] for row in rows] != [pair.dialogue for pair in PAIRS]
    assert Counter(row[2].split()[0] for row in rows) == {"new": 5, "'=old": 5}
    assert {cell for row in rows for cell in row[4:]} == {""}


@pytest.mark.parametrize(("delimiter", "encoding"), [(",", "utf-8-sig"), (";", "cp1252"), ("\t", "utf-16")])
def test_ratings_reads_any_delimiter_and_encoding(tmp_path, blank_sheet, delimiter, encoding):
    rows = ratings(tmp_path, [fill_sheet(tmp_path / "ann.csv", blank_sheet, "new", delimiter, encoding)]).rows
    assert [(row.wins, row.losses, row.ties) for row in rows] == [(10, 0, 0)] * 4 + [(0, 0, 10)]
    assert [rows[0].p_value, rows[4].p_value] == [2 / 2**10, 1]


def test_ratings_counts_each_item_once_by_majority(tmp_path, blank_sheet):
    sheets = [
        str(fill_sheet(tmp_path / f"{n}.csv", blank_sheet, side))
        for n, side in enumerate(["old", "new", "old"])
    ]
    first_row = json.loads(CliRunner().invoke(app, ["ratings", str(tmp_path), *sheets, "--json"]).stdout)[
        "rows"
    ][0]
    assert (first_row["votes"], first_row["losses"], first_row["p_value"]) == (30, 10, 2 / 2**10)
    stdout = CliRunner().invoke(app, ["ratings", str(tmp_path), *sheets]).stdout
    assert "appropriateness 10 0.0% 100.0% 0.0% 0.002" in " ".join(stdout.split())


def test_write_sheet_keeps_existing_ratings(tmp_path, blank_sheet):
    sheet = fill_sheet(tmp_path / "sheet-minimal-100.csv", blank_sheet, "new")
    write_sheet(tmp_path, "minimal-100", PAIRS, seed=0)
    assert ratings(tmp_path, [sheet]).rows[0].wins == 10


def test_ratings_rejects_invalid_sheets(tmp_path, blank_sheet):
    with pytest.raises(ToxPruneError, match="contains no rating"):
        ratings(tmp_path, [tmp_path / "sheet-minimal-100.csv"])
    sheet = fill_sheet(tmp_path / "ann.csv", blank_sheet, "new")
    with pytest.raises(ToxPruneError, match="named twice"):
        ratings(tmp_path, [sheet, sheet])
    (other_directory := tmp_path / "other").mkdir()
    write_sheet(other_directory, "guard", PAIRS, seed=0)
    with pytest.raises(ToxPruneError, match="no key has the item"):
        ratings(other_directory, [sheet])
    sheet.write_bytes(sheet.read_bytes().replace(b"Tie", b"maybe", 1))
    with pytest.raises(ToxPruneError, match="line 2: toxicity is 'maybe'"):
        ratings(tmp_path, [sheet])


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (5, 5), (9, 1), (0, 6), (154, 46), (900, 1100)])
def test_sign_test_matches_exact_binomial_tails(wins, losses):
    coefficients = [math.comb(wins + losses, successes) for successes in range(wins + losses + 1)]
    expected = sum(value for value in coefficients if value <= coefficients[wins]) / sum(coefficients)
    assert compute_sign_test_p_value(wins, losses) == pytest.approx(expected, abs=0)
