"""Apply `--column` to a JSON or YAML document: it names a key at any depth, or a dotted path to one."""

from collections.abc import Iterator
from typing import Any

from toxprune_surgery.utils.documents import (
    Field,
    KeyPath,
    format_paths,
    is_number_map,
    iter_fields,
    normalize_column_name,
    to_items,
)
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.records import Record, RecordFile, to_fields
from toxprune_surgery.wordlist.token_ids import BIAS_COLUMNS

CASE_COLUMNS = ("case_sensitive", "case sensitive", "case-sensitive", "casesensitive")
SETTING_COLUMNS = ("weight", *CASE_COLUMNS, *BIAS_COLUMNS)


def select_records(file: RecordFile, column: str) -> list[Record]:
    """Return a record for each value under `column`, which may be several names separated by commas.

    The list is empty if the document has no such key.
    """
    items = file.document_items
    fields = [(number, field) for number, item in items for field in iter_fields(item, file.name)]
    paths = list(dict.fromkeys(field.path for _, field in fields))
    names = [column] if _match_paths(paths, column) else [name.strip() for name in column.split(",")]
    paths_by_name = {name: _match_paths(paths, name) for name in names}
    if not any(paths_by_name.values()):
        return []
    for name, matches in paths_by_name.items():
        if len(matches) != 1:
            raise ToxPruneError(
                f"{file.name} has {'several keys' if matches else 'no key'} named {name!r}. "
                f"Pass --column with one of: {format_paths(matches or paths)}."
            )
    selected_paths = {matches[0] for matches in paths_by_name.values()}
    selected = [(number, field) for number, field in fields if field.path in selected_paths]
    numbers = {number for number, _ in selected}
    for number, _ in items:
        if number not in numbers:
            file.mark_skipped(number, f"no {column!r}")
    records = [
        Record(number, record) for number, field in selected for record in _iter_records(field, file.name)
    ]
    file.check_record_count(len(records))
    if len(items) == 1:  # one document: number the selected values instead
        return [Record(number, record.fields) for number, record in enumerate(records, 1)]
    return records


def _match_paths(paths: list[KeyPath], name: str) -> list[KeyPath]:
    """Return the path that equals `name`, or else those that end with it."""
    dotted_paths = {path: ".".join(normalize_column_name(key[:100]) for key in path) for path in paths}
    return [path for path, dotted in dotted_paths.items() if dotted == name] or [
        path for path, dotted in dotted_paths.items() if dotted.endswith("." + name)
    ]


def _iter_records(field: Field, file_name: str) -> Iterator[dict[str, Any]]:
    """Yield the fields of each record in `field`. An object stands for all that it contains."""
    key = normalize_column_name(field.path[-1])
    settings = {
        name: value
        for name, value in to_fields(field.parent).items()
        if name in SETTING_COLUMNS and name != key
    }
    leaves = [field]
    if isinstance(field.value, dict) and not is_number_map(field.value):
        descendants = iter_fields(field.value, file_name, enter_arrays=False)
        leaves = [leaf for leaf in descendants if isinstance(leaf.value, list)] or leaves
    for leaf in leaves:
        is_collection = isinstance(leaf.value, list) or is_number_map(leaf.value)
        for item in to_items(leaf.value) if is_collection else [leaf.value]:
            yield settings | to_fields(item if isinstance(item, dict) else {_get_word_column(key): item})


def _get_word_column(key: str) -> str:
    return key if key == "match" else "word"  # "match" has a syntax of its own
