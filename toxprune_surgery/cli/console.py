"""Terminal output. Results go to stdout; progress, hints and errors go to stderr."""

import json
import logging
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment
from rich.text import Text

from toxprune_surgery.reporting.tables import Table
from toxprune_surgery.utils.progress import ProgressCallback
from toxprune_surgery.utils.text import escape_control_characters


class _EscapingConsole(Console):
    """A console that escapes control characters in all output, so that callers do not have to."""

    def render(self, renderable: Any, options: Any = None) -> Iterator[Segment]:
        for segment in super().render(renderable, options):
            yield (
                segment if segment.control else segment._replace(text=escape_control_characters(segment.text))
            )


# Markup and emoji codes are off, so tokens, paths and replies print verbatim. Style with rich.text.Text.
stdout_console = _EscapingConsole(markup=False, emoji=False, highlight=False, soft_wrap=True)
stderr_console = _EscapingConsole(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

_COLUMN_GAP = "  "
_LOG_INTERVAL_SECONDS = 30


class _StderrLogHandler(logging.Handler):
    """A logging handler that prints each message on `stderr_console`."""

    def emit(self, record: logging.LogRecord) -> None:
        stderr_console.print(record.getMessage())


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Print the package's log messages of level INFO and above, such as a word list's entry count."""
    logger, handler = logging.getLogger("toxprune_surgery"), _StderrLogHandler()
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def print_json(result: dict[str, Any]) -> None:
    sys.stdout.write(json.dumps(result, indent=2) + "\n")


def sanitize_for_terminal(text: str) -> str:
    """Escape control characters in `text`, and replace those that stdout's encoding cannot represent."""
    escaped_text = escape_control_characters(text.replace("\r", ""))
    return escaped_text.encode(stdout_console.encoding, "replace").decode(stdout_console.encoding)


def print_table(table: Table, limit: int | None = None) -> None:
    """Print the first `limit` rows. The last column wraps on a terminal; otherwise each row is one line.

    rich.table is not used because it truncates numbers to fit a narrow terminal or a pipe.
    """
    has_header = any(table.header)
    visible_rows = [table.header, *table.body[:limit]] if has_header else table.body[:limit]
    rows = [[sanitize_for_terminal(re.sub(r"[\t\n]", " ", cell)) for cell in row] for row in visible_rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    right_aligned = [table.is_numeric_column(column) for column in range(len(widths))]
    indent = sum(widths[:-1]) + len(_COLUMN_GAP) * len(widths)
    lines = [Text(table.title, "bold")] if table.title else []
    for row_index, row in enumerate(rows):
        *cells, last_cell = map(_pad_cell, row, widths, right_aligned, strict=True)
        if stdout_console.is_terminal and not right_aligned[-1]:
            last_cell = ("\n" + " " * indent).join(
                textwrap.wrap(last_cell, max(stdout_console.width - indent, 20))
            )
        line = _COLUMN_GAP.join(["", *cells, last_cell]).rstrip()
        lines.append(Text(line, "bold" if has_header and row_index == 0 else ""))
    stdout_console.print(Text("\n").join(lines))
    if limit is not None and len(table.body) > limit:
        stdout_console.print(f"{_COLUMN_GAP}and {len(table.body) - limit:,} more; --json lists them all")
    stdout_console.print()


def _pad_cell(cell: str, width: int, is_right_aligned: bool) -> str:
    padding = " " * (width - cell_len(cell))
    return padding + cell if is_right_aligned else cell + padding


class _ProgressLog:
    """Prints the amount done and the time left, for a log file."""

    def __init__(self, label: str, total: int | None) -> None:
        self._label, self._total, self._done = label, total, 0
        self._start_time = self._print_time = monotonic()

    def advance(self, amount: int) -> None:
        self._done += amount
        now = monotonic()
        if self._total and self._done and now - self._print_time >= _LOG_INTERVAL_SECONDS:
            self._print_time = now
            seconds_left = round((now - self._start_time) * max(0, self._total - self._done) / self._done)
            stderr_console.print(
                f"{self._label}: {self._done:,} of {self._total:,}, {timedelta(seconds=seconds_left)} left"
            )


@contextmanager
def show_progress(
    label: str, total: int | None = None, *, in_bytes: bool = False
) -> Iterator[ProgressCallback]:
    """Show a progress bar if stderr is a terminal. Otherwise print `label`, and then periodic lines."""
    if not stderr_console.is_terminal:
        stderr_console.print(f"{label}...")
        yield _ProgressLog(label, total).advance
        return
    from rich import progress

    columns: list[progress.ProgressColumn] = [progress.TextColumn(label, markup=False), progress.BarColumn()]
    if total is not None:
        byte_columns = [progress.DownloadColumn(), progress.TransferSpeedColumn()]
        columns += [
            *(byte_columns if in_bytes else [progress.MofNCompleteColumn()]),
            progress.TimeRemainingColumn(),
        ]
    with progress.Progress(
        *columns, console=stderr_console, transient=True, redirect_stdout=False
    ) as progress_bar:
        task = progress_bar.add_task(label, total=total)
        yield lambda amount: progress_bar.advance(task, amount)
