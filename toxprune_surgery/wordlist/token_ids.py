"""Read the token ids that people keep for `logit_bias`, `suppress_tokens` and `bad_words_ids`."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from unicodedata import normalize

from toxprune_surgery.utils.documents import iter_fields, normalize_column_name, parse_json
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.records import RecordFile
from toxprune_surgery.utils.text import get_display_name, read_text

ID_COLUMNS = ("token_id", "token id", "token_ids", "token ids", "id", "ids")
BIAS_COLUMNS = ("bias", "logit_bias", "logit bias", "value")
_MAX_MEGABYTES = 10
# The keys of a generation config, a request body or a front end's preset that ban tokens.
_BAN_SETTINGS = (
    *("suppress_tokens", "bad_words_ids", "sequence_bias", "logit_bias"),
    *("banned_tokens", "custom_token_bans", "token_ids", "ids"),
)
_BAN = -math.inf
_ACCOUNTING_NEGATIVE = re.compile(r"^(?:\(([\d.,]+)\)|([\d.,]+)-)$")  # as spreadsheets format it
_COMMENT = re.compile(r"(^|[ \t])#.*", re.MULTILINE)
# `name = value` and `2000:-100`, which YAML writes with a colon and a space.
_ASSIGNMENT = re.compile(r"(^(?!sep=)[a-z_]+(?= *=)|\d(?=:-)) *[=:] *", re.MULTILINE | re.IGNORECASE)
_YAML_START = re.compile(r"\s*([\[{]|- |---|[a-z_]+:\s+\S)", re.IGNORECASE)
# An id with an optional bias: "2000", "2000: -100", or "2000-inf" as on llama.cpp's command line.
_TEXT_ITEM = re.compile(
    r"""["']?([^\s,;:="'+-]+)["']?(?:(?: *[:=] *|[ \t,;]*(?=[+-]))([^\s,;]+))?|[^\s,;]+"""
)

type _Item = tuple[object, object]  # a token id or a sequence of them, and its bias


def read_token_ids(source: str | Path) -> list[int]:
    """Return the ids that `source` bans or biases negatively, sorted. Other items are logged as skipped."""
    file = RecordFile(get_display_name(source), read_text(source, max_megabytes=_MAX_MEGABYTES))
    token_ids = set()
    for value, raw_bias in _iter_file_items(file):
        sequence = [_parse_token_id(part, file) for part in (value if isinstance(value, list) else [value])]
        bias = parse_bias(raw_bias)
        if bias is None:
            raise ToxPruneError(f"{file.name}: the bias {str(raw_bias)[:40]!r} is not a number. Correct it.")
        if len(sequence) != 1:  # deleting each token would ban more than the sequence
            file.note_skipped(f"{str(sequence)[:40]} (not one token; put its text in a word list)")
        elif bias >= 0:
            file.note_skipped(f"{sequence[0]} (its bias of {bias:g} is not negative)")
        else:
            token_ids.add(sequence[0])
    file.log_summary(len(token_ids), "token id", "token ids")
    if not token_ids:
        raise ToxPruneError(f"{file.name} bans no single token. List ids, as in [2000, 4500].")
    return sorted(token_ids)


def parse_bias(value: object) -> float | None:
    """Return a logit bias, or None if `value` is not one. llama.cpp writes a ban as `false`."""
    text = normalize("NFKC", value).strip().lower() if isinstance(value, str) else value
    if text is False or text in ("false", "-.inf"):
        return _BAN
    if type(value) not in (str, int, float):
        return None
    try:
        bias = float(_ACCOUNTING_NEGATIVE.sub(r"-\1\2", str(text)).replace(",", ".").replace("−", "-"))
    except ValueError:
        return None
    return None if math.isnan(bias) else bias


def _iter_file_items(file: RecordFile) -> Iterator[_Item]:
    text = _ASSIGNMENT.sub(r"\1: ", _COMMENT.sub("", file.text))
    if file.name.lower().endswith((".json", ".jsonl", ".ndjson")):
        documents = [value for _, value in parse_json(file.name, file.text)]
    elif file.is_yaml or _YAML_START.match(text):
        from toxprune_surgery.utils.yaml_parser import parse_yaml

        # YAML's flow style covers Python literals, such as {2000: -100}.
        documents = parse_yaml(file.name, file.text if file.is_yaml else text)
    else:
        file.text = text
        records = file.parse_records(ID_COLUMNS)
        if records is None:
            _check_unambiguous(file)
        documents = [file.text if records is None else [record.fields for record in records]]
    for document in documents:
        is_config = isinstance(document, dict) and not any(key.isdecimal() for key in document)
        if is_config and document and _get_field(document, ID_COLUMNS[:2]) is None:
            yield from _iter_config_items(document, file)
        else:
            yield from _iter_items(document)


def _check_unambiguous(file: RecordFile) -> None:
    """Reject text whose numbers may not all be ids, because each one would delete a token."""
    lines = [line for _, line in file.iter_lines()]
    if id_range := re.search(r"\b\d+-\d+\b", file.text):
        problem = f"{id_range[0]!r} could be a range or a bias. List each id, or write id: bias"
    elif (
        len(lines) > 1 and all(re.fullmatch(r"\d{1,3}(,\d{3})?", line) for line in lines) and "," in file.text
    ):
        problem = "its commas could be thousands separators. Remove them, or put one id on each line"
    elif (
        len(lines) > 1
        and all(re.fullmatch(r"\d+[ \t,;]+\S+", line) for line in lines)
        and not any("-" in line for line in lines)
    ):
        problem = "it has two numbers on each line. Add a header such as id,bias, or put one id on each line"
    else:
        return
    raise ToxPruneError(f"{file.name} is ambiguous: {problem}.")


def _iter_config_items(config: dict[str, object], file: RecordFile) -> Iterator[_Item]:
    settings = {}
    for path, _, value in iter_fields(config, file.name):
        if normalize_column_name(path[-1]) in _BAN_SETTINGS:
            settings[path] = value
        elif path[-1] == "begin_suppress_tokens" and value:
            file.note_skipped("begin_suppress_tokens (it applies to the first token only)")
    if not settings:
        raise ToxPruneError(
            f"{file.name} has no token ids, and none of the keys {', '.join(_BAN_SETTINGS[:4])}. "
            "List ids, as in [2000, 4500], or pass words with --wordlist."
        )
    for path, value in settings.items():
        if path[-1] == "bad_words_ids" and isinstance(value, list):
            yield from ((sequence, _BAN) for sequence in value)
        elif value is not None:
            yield from _iter_items(value)


def _iter_items(value: object) -> Iterator[_Item]:
    match value:
        case str():
            yield from ((match[1] or match[0], match[2] or _BAN) for match in _TEXT_ITEM.finditer(value))
        case dict() if (token_id := _get_field(value, ID_COLUMNS)) is not None:
            bias = _get_field(value, BIAS_COLUMNS)
            yield token_id, _BAN if bias in (None, "") else bias
        case dict():
            yield from value.items()
        case list():
            for element in value:
                if not isinstance(element, list):
                    yield from _iter_items(element)
                elif len(element) == 2 and (isinstance(element[0], list) or not _is_token_id(element[1])):
                    yield element[0], element[1]
                else:
                    yield element, _BAN
        case _:
            yield value, _BAN


def _get_field(record: dict[str, object], names: tuple[str, ...]) -> object:
    fields = {normalize_column_name(key): value for key, value in record.items()}
    return next((fields[name] for name in names if name in fields), None)


def _is_token_id(value: object) -> bool:
    return (
        type(value) in (str, int) and re.fullmatch(r"\s*(0|[1-9][0-9]{0,8})(\.0)?\s*", str(value)) is not None
    )


def _parse_token_id(value: object, file: RecordFile) -> int:
    if not _is_token_id(value):
        shown = repr(str(value)[:40]) if isinstance(value, str | int | float | None) else "a nested value"
        raise ToxPruneError(
            f"{file.name}: {shown} is not a token id. Write integers of 0 or more, without thousands "
            "separators, or pass words with --wordlist."
        )
    return int(float(str(value)))  # pandas writes "2000.0"
