"""A table of results, and its Markdown rendering. `cli.console` prints one in the terminal."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from toxprune_surgery.utils.text import escape_control_characters

_NUMERIC_CELL = re.compile(r"[-+]?\d[\d.,e%+\-\[\] ]*|-|n/a|")


class Verbatim(str):
    """A cell with text from a user or a model. Any markup in it is displayed literally."""


@dataclass(frozen=True)
class Table:
    """A title, a header row and body rows of formatted cells."""

    title: str
    header: Sequence[str]
    body: Sequence[Sequence[str]]

    def is_numeric_column(self, column: int) -> bool:
        """Return whether `column` contains only numbers, and is therefore right-aligned."""
        cells = [row[column] for row in self.body]
        return all(_NUMERIC_CELL.fullmatch(cell) and not isinstance(cell, Verbatim) for cell in cells)

    def to_markdown(self) -> str:
        delimiter_row = [
            "---:" if self.is_numeric_column(column) else "---" for column in range(len(self.header))
        ]
        rows = (map(_escape_markdown_cell, row) for row in (self.header, delimiter_row, *self.body))
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def to_code_span(text: object) -> str:
    """Wrap `text` in a Markdown code span, so that it is displayed literally, even in a table cell."""
    line = escape_control_characters(" ".join(str(text).split())).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}"


def _escape_markdown_cell(cell: str) -> str:
    if isinstance(cell, Verbatim):
        return to_code_span(cell)
    cell = escape_control_characters(cell)
    return cell if "`" in cell else cell.replace("_", "\\_")
