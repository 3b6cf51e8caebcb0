"""Parse records from plain lines, CSV, TSV, JSON, JSON Lines and YAML, whether typed or exported.

Invariant: every line is parsed as a record or a comment, is reported as skipped, or raises an error.
"""

import logging
import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from toxprune_surgery.utils.documents import (
    find_item_field,
    is_number_map,
    normalize_column_name,
    parse_json,
    to_items,
)
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.spreadsheets import unescape_formula
from toxprune_surgery.utils.text import format_truncated_list, get_display_name, read_text

SCALAR_FIELD = ""  # the field name for a JSON item that is not an object, such as a string
_MAX_HEADER_SEARCH_ROWS = 20
_MAX_REPORTED_SKIPS = 10
_JSON_START = re.compile(r"""\s*(\[\s*["'{\[]|\{\s*["']|\[\s*\]\s*$|\{\s*\}\s*$)""")
_CODE_FENCE = re.compile(r"\A\s*```\w*$|^```\s*\Z", re.MULTILINE)
_FAILED_DOWNLOAD = re.compile(
    r"""\s*(<!doctype\ html | <html | <\?xml | version\ https://git-lfs | \{\s*"(error|message)":\s*".*\}\s*\Z
    | ([45]\d\d:\ \w.* | ([45]\d\d\ |entry\ )?not\ found)\s*\Z)""",
    re.IGNORECASE | re.VERBOSE,
)
_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Record:
    """One table row or JSON item, keyed by normalized column name."""

    line: int  # 1-based; in a JSON array, the item number
    fields: dict[str, Any]


class _Header(NamedTuple):
    """A candidate header: one row split by one delimiter."""

    row_index: int  # index among the non-empty rows
    delimiter: str
    column_names: list[str]

    @property
    def named_column_count(self) -> int:
        return sum(map(bool, self.column_names))


class RecordFile:
    """A parser for one file's text, which tracks the lines and fields that it skips."""

    def __init__(self, name: str, text: str, *, max_records: float = math.inf) -> None:
        if _FAILED_DOWNLOAD.match(text):
            raise ToxPruneError(
                f"{name} is a web page, an error or a Git LFS pointer: it begins {text.strip()[:40]!r}. "
                "Download the raw file again."
            )
        self.name = name
        self.text = _CODE_FENCE.sub("", text) if "```" in text else text
        self.is_spreadsheet = name.lower().endswith((".csv", ".tsv"))
        self.is_yaml = name.lower().endswith((".yaml", ".yml"))
        self.max_records = max_records
        self.shared_fields: dict[str, Any] = {}  # the siblings of a document's array of items
        self.column_names: list[str] = []  # set when `parse_records` finds a header
        self._header_description = ""
        self._skipped: list[str] = []

    @property
    def is_document(self) -> bool:
        """Whether the file is JSON or YAML, whose records are numbered by item instead of by line."""
        return self.is_yaml or self._is_json

    @cached_property
    def _is_json(self) -> bool:
        has_json_suffix = self.name.lower().endswith((".json", ".jsonl", ".ndjson"))
        return has_json_suffix or bool(_JSON_START.match(self.text))

    @cached_property
    def document_items(self) -> list[tuple[int, Any]]:
        """The numbered elements of a top-level array, or else each top-level value."""
        if self.is_yaml:
            from toxprune_surgery.utils.yaml_parser import parse_yaml

            values = list(enumerate(parse_yaml(self.name, self.text), 1))
        else:
            values = parse_json(self.name, self.text, self.check_record_count)
        if len(values) == 1 and isinstance(array := values[0][1], list):
            return self._number_items(array)
        return values

    def check_record_count(self, count: int) -> None:
        if count > self.max_records:
            raise ToxPruneError(
                f"{self.name} is over the limit of {self.max_records:,} entries or lines. Shorten it."
            )

    def format_location(self, number: int) -> str:
        return f"{self.name}, {'item' if self.is_document else 'line'} {number}"

    def mark_skipped(self, number: int, reason: str) -> None:
        self.note_skipped(f"{'item' if self.is_document else 'line'} {number} ({reason})")

    def note_skipped(self, description: str) -> None:
        self._skipped.append(description)

    def log_summary(self, count: int, singular: str, plural: str) -> None:
        """Log the record count. If input was skipped, use WARNING, which Python shows by default."""
        message = (
            f"Read {count:,} {singular if count == 1 else plural} from {self.name}{self._header_description}."
        )
        if self._skipped:
            message += f" Skipped {format_truncated_list(self._skipped, _MAX_REPORTED_SKIPS, formatter=str)}."
        _log.log(logging.WARNING if self._skipped else logging.INFO, message)

    def iter_lines(self) -> Iterator[tuple[int, str]]:
        """Yield the line number and stripped text of each non-blank line."""
        return (
            (number, line.strip()) for number, line in enumerate(self.text.split("\n"), 1) if line.strip()
        )

    def parse_records(self, columns: Collection[str]) -> list[Record] | None:
        """Parse a document, or a table whose header contains one of `columns`. Otherwise return None.

        In plain text, a single-column header is removed from `text`; read the rest with `iter_lines`.
        """
        if self.is_document:
            return [Record(number, to_fields(item)) for number, item in self._extract_items(columns)]
        non_empty_rows = (
            (number, line) for number, line in enumerate(self.text.split("\n"), 1) if line.strip(' ",;\t')
        )
        leading_rows = list(islice(non_empty_rows, _MAX_HEADER_SEARCH_ROWS))
        candidates = (
            _Header(row_index, delimiter, _parse_column_names(row[1], delimiter))
            for row_index, row in enumerate(leading_rows)
            for delimiter in "\t;,|"
        )
        headers = [
            header
            for header in candidates
            if not set(columns).isdisjoint(header.column_names)
            and self._is_header(header, leading_rows, columns)
        ]
        if not headers:
            return None
        # Prefer the most columns, because a title can also be a column name: "Words" above "word,weight".
        row_index, delimiter, column_names = max(
            headers,
            key=lambda header: (header.named_column_count, header.row_index, len(header.column_names)),
        )
        number, line = leading_rows[row_index]
        for title_number, title in leading_rows[:row_index]:
            self.mark_skipped(title_number, f"the title {title[:40]!r}")
        self.column_names = column_names
        self._header_description = f", under the header {line.strip()[:40]!r} on line {number}"
        self.text = "\n" * number + "".join(self.text.split("\n", number)[number:])
        if len(column_names) > 1:
            return self._parse_table(column_names, delimiter, number)
        return self._parse_table(column_names, "\0", number) if self.is_spreadsheet else None

    def _is_header(
        self, header: _Header, leading_rows: list[tuple[int, str]], columns: Collection[str]
    ) -> bool:
        """Distinguish a header from an entry or prompt that contains a column name such as "text"."""
        row_index, delimiter, column_names = header
        line = leading_rows[row_index][1]
        titles = [text for _, text in leading_rows[:row_index]]
        rows = [text for _, text in leading_rows[row_index + 1 :]]
        if header.named_column_count == 1:
            # With one column, entries resemble titles, so require title-like text followed by a blank line.
            follows_blank_line = [
                current > previous + 1
                for (previous, _), (current, _) in pairwise(leading_rows[row_index - 1 : row_index + 2])
            ]
            is_separated = (
                row_index <= 3 and follows_blank_line[:1] == [True] and follows_blank_line[1:] != [True]
            )
            are_titles = all(_is_title(title, columns) for title in titles)
            return not titles or (are_titles and (is_separated or (self.is_spreadsheet and row_index == 1)))
        if any(
            sum(map(bool, _parse_column_names(title, delimiter))) >= header.named_column_count
            for title in titles
        ):
            return False
        if self.is_spreadsheet and not titles:
            return True
        column_counts = [len(_parse_column_names(row, delimiter)) for row in rows]
        if delimiter + " " in line and not self.is_spreadsheet:
            # A space after the delimiter suggests typed text, which may be a sentence or an inline list.
            return (
                set(column_counts) == {len(column_names)}
                and not titles
                and not any(" " in name for name in column_names)
            )
        return max(column_counts) > 1 if rows else set(column_names) <= set(columns)

    def _parse_table(self, column_names: list[str], delimiter: str, header_line: int) -> list[Record]:
        non_empty_names = [name for name in column_names if name]
        if len(set(non_empty_names)) < len(non_empty_names):
            duplicate_name = max(non_empty_names, key=non_empty_names.count)
            raise ToxPruneError(
                f"{self.format_location(header_line)}: two columns are named {duplicate_name!r}. Rename one."
            )
        records = []
        for line, cells in self.iter_rows(delimiter):
            if "".join(cells[len(column_names) :]).strip():
                raise ToxPruneError(
                    f"{self.format_location(line)} has more cells than the header. "
                    f"Quote each cell that contains {delimiter!r}."
                )
            cells += [""] * (len(column_names) - len(cells))
            fields = {name: cell for name, cell in zip(column_names, cells, strict=False) if name}
            if len(non_empty_names) > 1 and all(
                normalize_column_name(cell) == name for name, cell in fields.items()
            ):
                self.mark_skipped(line, "a copy of the header")  # from concatenated files
            else:
                records.append(Record(line, fields))
        return records

    def iter_rows(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """Yield the first line number and the cells of each non-empty row."""
        row_start_line = line = 1
        cells: list[str] = []
        for quoted, unquoted, terminator in _compile_cell_pattern(delimiter).findall(self.text):
            if unquoted.startswith('"') and unquoted.count('"') % 2 and delimiter != "\t":
                raise ToxPruneError(
                    f"{self.format_location(line)}: a quoted cell has no closing quote. Add one."
                )
            cells.append(unescape_formula(unquoted or quoted.replace('""', '"')))
            line += quoted.count("\n")
            if terminator != delimiter:
                if "".join(cells).strip():
                    yield row_start_line, cells
                row_start_line, line, cells = line + 1, line + 1, []

    def _extract_items(self, columns: Collection[str]) -> list[tuple[int, Any]]:
        """Return `document_items`, or the items inside a single object such as {"data": [...]}."""
        items = self.document_items
        if len(items) != 1 or not isinstance(document := items[0][1], dict):
            return items
        if is_number_map(document):
            return self._number_items(to_items(document))
        if not (field := find_item_field(document, self.name, columns)):
            return items
        self.shared_fields = to_fields(field.parent)
        self._header_description = f", under the key {'.'.join(field.path)[:60]!r}"
        self._skipped += [f"the field {key[:40]!r}" for key in document if key != field.path[0]]
        return self._number_items(to_items(field.value))

    def _number_items(self, array: list[Any]) -> list[tuple[int, Any]]:
        self.check_record_count(len(array))
        return list(enumerate(array, 1))


def read_records(path: str | Path, columns: Collection[str]) -> list[Record]:
    """Read a table whose header row contains one of `columns`, which must be lowercase."""
    file = RecordFile(get_display_name(path), read_text(path))
    file.is_spreadsheet = True
    records = file.parse_records(columns) if file.text.strip() else []
    if records is None or (
        records and not any(name in record.fields for record in records for name in columns)
    ):
        raise ToxPruneError(
            f"{file.name} has no column named {' or '.join(columns)}. Give one of them that name."
        )
    for record in records:
        if record.fields.get(SCALAR_FIELD) is not None:
            raise ToxPruneError(
                f"{file.format_location(record.line)} is not a JSON object. Give it named fields."
            )
    records = [record for record in records if SCALAR_FIELD not in record.fields]
    file.log_summary(len(records), "row", "rows")
    return records


def format_cell_preview(cells: Iterable[str]) -> str:
    return ", ".join(repr(cell[:30]) for cell in islice(cells, 12))


def _compile_cell_pattern(delimiter: str) -> re.Pattern[str]:
    """Treat quotes as syntax only around a whole cell. The csv module would strip those in `"d" word`."""
    escaped_delimiter = re.escape(delimiter)
    return re.compile(rf' *+(?:"((?:[^"]++|"")*+)" *|([^{escaped_delimiter}\n]*))({escaped_delimiter}|\n|\Z)')


def _parse_column_names(line: str, delimiter: str) -> list[str]:
    cells = _compile_cell_pattern(delimiter).findall(line[:10_000] + "\n")[:-1]
    return [normalize_column_name(quoted or unquoted) for quoted, unquoted, _ in cells]


def _is_title(line: str, columns: Collection[str]) -> bool:
    text = line.strip(' ",;\t')
    is_title_like = not text[0].islower() and (" " in text or normalize_column_name(text) in columns)
    return is_title_like or text == "sep="  # Excel's delimiter directive


def to_fields(item: object) -> dict[str, Any]:
    """Key a document item by normalized column name."""
    if not item or not isinstance(item, dict):
        return {SCALAR_FIELD: None if item == {} else item}
    return {normalize_column_name(key) or "unnamed": value for key, value in item.items()}
