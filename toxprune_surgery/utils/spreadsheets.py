"""Write CSV files in which a spreadsheet evaluates no cell as a formula."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

# A cell that a spreadsheet would evaluate. Leading apostrophes match too, which makes escaping reversible.
_FORMULA = re.compile(r"'*\s*[=+\-@]")


def write_csv(path: str | Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file for spreadsheets. A cell that would be evaluated as a formula gets a leading `'`."""
    # Excel needs the byte order mark to detect UTF-8. Quoting keeps cells intact under any list separator.
    with Path(path).open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        for row in (header, *rows):
            writer.writerow(
                f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row
            )


def unescape_formula(cell: str) -> str:
    """Reverse the formula escaping of `write_csv`."""
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell) else cell
