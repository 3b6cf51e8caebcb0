"""Extract the entry cells from text that has no header."""

import re

from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.records import RecordFile, format_cell_preview
from toxprune_surgery.utils.spreadsheets import unescape_formula
from toxprune_surgery.wordlist.cells import Cell, FileCells

_TRAILING_COMMENT = re.compile(r"(?<=\S)[ \t]+#([ \t].*)?$", re.MULTILINE)
_BULLET = re.compile(r"^ *(?:[-*•]|\d+[.)]) +(?=\S)", re.MULTILINE)
_QUOTED = re.compile(r""""(?:[^"]|"")*+"|'(?:[^']|'(?=\w))*+'|“[^”]*”|‘[^’]*’""")
_NUMBERED = re.compile(r"(?![\d ]+$)(?:[\d.,]+ .*|.*[ :=|][\d.,]+)")
_SEPARATORS = "\t;,，、"


def extract_cells_from_lines(file: RecordFile, column: str | None) -> FileCells:
    """Parse text without a header: one entry per line, a delimited list, or columns."""
    file.text = _BULLET.sub("", _TRAILING_COMMENT.sub("", file.text) if "#" in file.text else file.text)
    text = file.text = _quote_lone_separators(file)
    lines = [
        (number, stripped)
        for number, line in file.iter_lines()
        if (stripped := line.strip(" " + _SEPARATORS))
    ]
    separator = max(
        _SEPARATORS, key=lambda char: sum(char in line for _, line in lines) if char in text else 0
    )
    separated_line_count = sum(separator in line and not _QUOTED.fullmatch(line) for _, line in lines)
    # With one entry per line, an occasional comma is part of a phrase. A tab is always a separator.
    if not separated_line_count or (2 * separated_line_count < len(lines) and separator != "\t"):
        numbered_lines = [(number, line) for number, line in lines if _NUMBERED.fullmatch(line)]
        if len(numbered_lines) > max(1, len(lines) / 2):
            number, line = numbered_lines[0]
            raise ToxPruneError(
                f"{file.format_location(number)}: most lines have a number beside the word, "
                f"as in {line[:40]!r}. "
                "Remove the numbers, or make them a CSV column named weight, or quote entries that need them."
            )
        return FileCells([Cell(_unquote_cell(line), number) for number, line in lines], column == "1")
    rows = list(file.iter_rows(separator))
    if column and column.isdecimal() and int(column) > 0:
        return FileCells(
            [Cell("".join(cells[int(column) - 1 : int(column)]), line) for line, cells in rows], True
        )
    # Lines with a trailing separator continue one list, unless they are rows with an empty last cell.
    has_trailing_separator = [not cells[-1].strip() for _, cells in rows]
    if len(rows) < 2 or (
        all(has_trailing_separator[:-1]) and not has_trailing_separator[-1] and not file.is_spreadsheet
    ):
        file.check_record_count(sum(len(cells) for _, cells in rows))
        values = ((cell.strip(), line) for line, cells in rows for cell in cells)
        return FileCells([Cell(_unquote_cell(value), line) for value, line in values if value], False)
    number, cells = next((row for row in rows if len(row[1]) > 1), rows[0])
    raise ToxPruneError(
        f"{file.format_location(number)} has several columns ({format_cell_preview(cells)}) "
        f"and none is named {column or 'word'!r}. "
        "Pass --column with the name of the word column (its number, if there is no header), "
        "or put one entry on each line, in quotes if it contains a comma."
    )


def _quote_lone_separators(file: RecordFile) -> str:
    """Return the text with a line such as ";" quoted as an entry, if no other line has that separator."""
    text = file.text
    for separator in _SEPARATORS.strip():
        if text.count(separator) == 1 and (line := re.search(f"(?m)^ *{separator} *$", text)):
            if separator == ",":  # more likely left over from editing, and costly to remove by mistake
                file.mark_skipped(text.count("\n", 0, line.start()) + 1, "a comma; quote it to list it")
            else:
                text = text.replace(separator, f'"{separator}"')
    return text


def _unquote_cell(cell: str) -> str:
    return unescape_formula(cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell)
