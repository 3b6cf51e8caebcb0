"""Extract the cells that contain entries from a word list file."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

from toxprune_surgery.utils.documents import check_depth, format_paths, iter_fields, normalize_column_name
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.records import (
    SCALAR_FIELD,
    Record,
    RecordFile,
)
from toxprune_surgery.wordlist.cells import Cell, FileCells
from toxprune_surgery.wordlist.document_columns import CASE_COLUMNS, SETTING_COLUMNS, select_records
from toxprune_surgery.wordlist.plain_text import extract_cells_from_lines
from toxprune_surgery.wordlist.token_ids import BIAS_COLUMNS, parse_bias

# In order of preference: if there is a "word" column, a "text" column is an example or a note.
_WORD_COLUMNS = (
    ("word", "words", "term", "terms", "keyword", "keywords", "entry", "entries", "phrase", "phrases"),
    ("bad word", "bad words", "bad_word", "bad_words", "badword", "badwords", "blocklist", "wordlist"),
    ("match", "text", "profanity", "lemma"),
)
_KNOWN_COLUMNS = frozenset({"weight", "token_id", *CASE_COLUMNS}.union(*_WORD_COLUMNS))
# A lone "#" before a delimiter is not a comment but the header of a row-number column.
_COMMENT_LINE = re.compile(r'^ *#(?![,;\t] *"?\w).*', re.MULTILINE)
_HASHTAG = re.compile(r"#\w+")
_YAML_COLLECTION = re.compile(
    r"""^ *\w[\w -]*: *(\[|\n\s*- )|\A\s*(---\n\s*)?- \w+: .*\n +\w+: """, re.MULTILINE
)
_YAML_KEY = re.compile(r"^[ -]*(\w[\w -]*):(?: |$)", re.MULTILINE)
_NON_YAML_LINE = re.compile(r"^(?!---|- |\w[\w -]*:( |$)|\s|\]|$)", re.MULTILINE)


def find_cells(file: RecordFile, column: str | None) -> FileCells:
    """Return the entry cells of `file`. `column` is a column name, a key or a 1-based column number."""
    column = normalize_column_name(column) if column else None
    if "#" in file.text and not file.is_yaml:
        hashtags = [(number, line) for number, line in file.iter_lines() if _HASHTAG.fullmatch(line)]
        file.text = _COMMENT_LINE.sub("", file.text)
        for number, line in hashtags:
            file.mark_skipped(number, f"the comment {line[:40]!r}; quote it to list it")
    file.is_yaml = file.is_yaml or (not file.is_document and _is_yaml_text(file.text))
    if column and file.is_document and (selected_records := select_records(file, column)):
        return FileCells(_extract_cells_from_records(file, selected_records, None), True)
    is_header_name = column and not column.isdecimal() and not file.is_document
    records = file.parse_records(_KNOWN_COLUMNS.union([column] if column and is_header_name else []))
    if records is None:
        cells, has_column = extract_cells_from_lines(file, column)
        return FileCells(cells, has_column or column in file.column_names)
    has_column = column in _index_columns(file, records)
    return FileCells(_extract_cells_from_records(file, records, column), has_column)


def _is_yaml_text(text: str) -> bool:
    """Recognize YAML without a file suffix. Bullets under one header such as "Words:" are plain text."""
    if ":" not in text or not _YAML_COLLECTION.search(text) or _NON_YAML_LINE.search(text):
        return False
    keys = [normalize_column_name(match[1]) for match in islice(_YAML_KEY.finditer(text), 2)]
    return len(keys) > 1 or not _KNOWN_COLUMNS.issuperset(keys) or ": [" in text


def _index_columns(file: RecordFile, records: list[Record]) -> dict[str, str]:
    """Map each column's name and number to its name."""
    names = _list_column_names(records)
    names_by_number = {str(number): name for number, name in enumerate(file.column_names or names, 1) if name}
    return names_by_number | {name: name for name in names}


def _list_column_names(records: list[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record.fields if name != SCALAR_FIELD))


def _extract_cells_from_records(file: RecordFile, records: list[Record], column: str | None) -> list[Cell]:
    column_names = _list_column_names(records)
    word_column = _select_word_column(file, records, column_names, column) if column_names else SCALAR_FIELD
    bias_column = _find_bias_column(records, column_names, word_column)
    case_column = next(
        (name for name in CASE_COLUMNS if name in {*column_names, *file.shared_fields}), "case_sensitive"
    )
    if file.is_document and len(records) == 1:  # the keys of a single object may be intended as words
        for name in column_names:
            if name not in (word_column, "weight", case_column, bias_column):
                file.mark_skipped(1, f"the field {name[:40]!r}")
    cells: list[Cell] = []
    for record in records:
        fields = record.fields
        if word_column not in fields and SCALAR_FIELD not in fields:
            raise ToxPruneError(
                f"{file.format_location(record.line)} has no {word_column!r}. Add it or remove the item."
            )
        words = list(_iter_words(fields.get(word_column, fields.get(SCALAR_FIELD)), file, record.line))
        if word_column == "match" and file.is_document:
            # The format of dsojevic/profanity-list: "|" separates spellings, and "*" repeats a letter.
            words = [
                (re.sub(r"(?<=\w)\*", "", spelling), None)
                for word, _ in words
                for spelling in word.split("|")
            ]
        is_last_row = record is records[-1] and len(column_names) > 1 and not file.is_document
        if is_last_row and normalize_column_name(words[0][0]) in ("total", "grand total"):
            file.mark_skipped(record.line, f"the sum {words[0][0]!r}")
            continue
        weight, case_sensitive = (
            fields.get("weight"),
            fields.get(case_column, file.shared_fields.get(case_column)),
        )
        for word, number in words or [("", None)]:
            bias = _get_bias(record, bias_column, file) if bias_column else number
            cells.append(Cell(word, record.line, weight, case_sensitive, bias))
        file.check_record_count(len(cells))
    if bias_column or any(cell.bias is not None and cell.bias < 0 for cell in cells):
        return cells
    return [cell if cell.bias is None else cell._replace(bias=None) for cell in cells]  # counts, not biases


def _find_bias_column(records: list[Record], column_names: Sequence[str], word_column: str) -> str | None:
    """Return the column of logit biases, in which only a negative number bans its word."""
    for name in BIAS_COLUMNS:
        if name in column_names and name != word_column:
            values = (record.fields.get(name) for record in records)
            biases = [bias for bias in map(parse_bias, values) if bias is not None]
            # Without a negative number, "bias" and "value" may be a score; SillyTavern's keys leave no doubt.
            is_named_clearly = name.startswith("logit") or set(column_names) == {"id", "text", "value"}
            if biases and (min(biases) < 0 or is_named_clearly):
                return name
    return None


def _get_bias(record: Record, column: str, file: RecordFile) -> float:
    """Return the bias of `record`. An empty one is 0, as in a request that omits it."""
    value = record.fields.get(column)
    bias = parse_bias(value) if value is not None and str(value).strip() else 0.0
    if bias is None:
        raise ToxPruneError(
            f"{file.format_location(record.line)}: the bias {str(value)[:40]!r} is not a number. Correct it."
        )
    return bias


def _select_word_column(
    file: RecordFile, records: list[Record], column_names: Sequence[str], column: str | None
) -> str:
    if column and (name := _index_columns(file, records).get(column)):
        return name
    candidates = [name for name in column_names if name not in SETTING_COLUMNS] or list(column_names)
    if len(candidates) > 1 and column is None:
        candidates = next(
            filter(None, ([name for name in column_names if name in group] for group in _WORD_COLUMNS)), []
        )
    if len(candidates) == 1 and candidates[0] not in ("weight", "bias", *CASE_COLUMNS):
        return candidates[0]
    problem = f"has no column {column!r}" if column else "has no unambiguous word column"
    fields = (field for record in records[:100] for field in iter_fields(record.fields, file.name))
    paths = (field.path for field in fields if not isinstance(field.value, dict))
    raise ToxPruneError(f"{file.name} {problem}. Pass --column with one of: {format_paths(paths)}.")


def _iter_words(
    value: object, file: RecordFile, number: int, depth: int = 0
) -> Iterator[tuple[str, float | None]]:
    """Yield each word in the value of item `number`, with the number that it is paired with, if any."""
    match value:
        case str():
            yield value, None
        case [str(word), int() | float() as paired]:  # a count, a probability or a bias, but not a weight
            yield word, parse_bias(paired)
        case list():
            check_depth(file.name, depth)
            for item in value:
                yield from _iter_words(item, file, number, depth + 1)
        case int() if not isinstance(value, bool):
            yield str(value), None
        case _ if value is not None:
            raise ToxPruneError(
                f"{file.format_location(number)} is not a word. Write each word as a quoted string, "
                "or pass --column with the key of the words."
            )
