"""The raw contents of a word list file, before they are parsed as entries."""

from typing import NamedTuple


class Cell(NamedTuple):
    """An unparsed entry, with its line number and unparsed settings."""

    text: str
    line: int
    weight: object = None
    case_sensitive: object = None
    bias: float | None = None


class FileCells(NamedTuple):
    """The entry cells of one file."""

    cells: list[Cell]
    has_column: bool  # whether the file has the requested column; a file with only one is read either way
