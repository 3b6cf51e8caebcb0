"""Parse JSON, and find the items in a JSON or YAML document however deeply they are nested."""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from toxprune_surgery.utils.errors import ToxPruneError

MAX_DEPTH = 32
# Such an array belongs to one record, and is not the file's array of records.
_CONVERSATION_KEYS = {"messages", "conversation", "conversations", "turns"}
# Reading an array with such a key would invert the file's meaning, so it is never selected implicitly.
_ALLOW_LIST_PREFIXES = ("allow", "white", "exempt", "except", "ignore", "keep", "safe")

type KeyPath = tuple[str, ...]


class Field(NamedTuple):
    """One key of an object at any depth. `path` holds the keys that lead to it, without array indices."""

    path: KeyPath
    parent: dict[str, Any]
    value: Any


def parse_json(
    name: str, text: str, check_line_count: Callable[[int], None] = lambda count: None
) -> list[tuple[int, Any]]:
    """Return a JSON document, or each value of JSON Lines, with its line number."""
    import orjson

    try:
        return [(1, orjson.loads(text))]
    except orjson.JSONDecodeError as error:
        document_failure = error.lineno, error
    check_line_count(text.count("\n"))
    values: list[tuple[int, Any]] = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                values.append((number, orjson.loads(line.strip())))
        except orjson.JSONDecodeError as error:
            # If the first line is also invalid, the file is a single JSON document, not JSON Lines.
            error_line, cause = (number, error) if values else document_failure
            raise ToxPruneError(
                f"{name}, line {error_line} is not valid JSON: {cause.msg} (column {cause.colno}). "
                "Correct it."
            ) from error
    return values


def iter_fields(
    value: object, name: str, *, enter_arrays: bool = True, path: KeyPath = (), depth: int = 0
) -> Iterator[Field]:
    """Yield every field below `value`, parents first. `name` identifies the file in errors."""
    check_depth(name, depth)
    if isinstance(value, dict):
        for key, child in value.items():
            yield Field((*path, key), value, child)
            if isinstance(child, dict | list):
                yield from iter_fields(
                    child, name, enter_arrays=enter_arrays, path=(*path, key), depth=depth + 1
                )
    elif isinstance(value, list) and enter_arrays:
        for child in value:
            if isinstance(child, dict | list):
                yield from iter_fields(child, name, path=path, depth=depth + 1)


def check_depth(name: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ToxPruneError(f"{name} is over the limit of {MAX_DEPTH} levels of nesting. Flatten it.")


def is_number_map(value: object) -> bool:
    """Whether `value` maps words to weights or biases, as {"darn": 2} does."""
    return isinstance(value, dict) and all(type(number) in (int, float) for number in value.values())


def to_items(collection: list[Any] | dict[str, Any]) -> list[Any]:
    """Return the elements of an array, or a record for each word of a number map."""
    if isinstance(collection, list):
        return collection
    column = "bias" if any(number < 0 for number in collection.values()) else "weight"
    return [{"word": word, column: number} for word, number in collection.items()]


def find_item_field(document: dict[str, Any], name: str, columns: Collection[str]) -> Field | None:
    """Return the field that holds the items of `document`, or None if `document` is itself one record."""
    for key, value in document.items():
        key = normalize_column_name(key)
        if _is_conversation(key, value) or (key in columns and not _is_collection(value)):
            return None
    candidates = [
        field
        for field in iter_fields(document, name, enter_arrays=False)
        if isinstance(field.value, list)
        or (is_number_map(field.value) and normalize_column_name(field.path[-1]) in {*columns, "logit_bias"})
    ]
    top_level = [field for field in candidates if len(field.path) == 1]
    if len(top_level) == 1 and _has_known_column(top_level[0], columns):
        return top_level[0]
    if len(candidates) > 1 or (candidates and _is_allow_list(candidates[0].path)):
        problem = "several arrays" if len(candidates) > 1 else "only an array of allowed values"
        raise ToxPruneError(
            f"{name} contains {problem} ({format_paths(field.path for field in candidates)}). "
            "Keep one, or for a word list pass --column with its name."
        )
    return candidates[0] if candidates else None


def format_paths(paths: Iterable[KeyPath]) -> str:
    return ", ".join(repr(".".join(key[:30] for key in path)) for path in islice(dict.fromkeys(paths), 20))


def normalize_column_name(cell: str) -> str:
    return " ".join(cell.lower().split()).removesuffix(":")


def _is_collection(value: object) -> bool:
    return isinstance(value, list) or is_number_map(value)


def _is_allow_list(path: KeyPath) -> bool:
    return any(key.lower().startswith(_ALLOW_LIST_PREFIXES) and "safety" not in key.lower() for key in path)


def _is_conversation(key: str, value: object) -> bool:
    if key == "conversations" and isinstance(value, list):  # may also hold one record for each conversation
        return all(isinstance(item, dict) and not {"from", "role"}.isdisjoint(item) for item in value)
    return key in _CONVERSATION_KEYS


def _has_known_column(field: Field, columns: Collection[str]) -> bool:
    first_item = field.value[0] if isinstance(field.value, list) and field.value else None
    keys = [field.path[-1], *(first_item if isinstance(first_item, dict) else ())]
    return any(normalize_column_name(key) in columns for key in keys)
