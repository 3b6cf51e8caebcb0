"""Parse cells as entries, and reject those that would not match what their author intended."""

import logging
import math
import re
from collections.abc import Sequence
from itertools import groupby
from unicodedata import normalize

from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.records import RecordFile
from toxprune_surgery.utils.text import format_truncated_list
from toxprune_surgery.wordlist.cells import Cell
from toxprune_surgery.wordlist.matcher import Entry
from toxprune_surgery.wordlist.normalization import fold_text
from toxprune_surgery.wordlist.token_ids import ID_COLUMNS

MAX_ENTRY_LENGTH = 300
_MAX_EXPLAINED_ERRORS = 10
_MAX_LISTED_RANGES = 1000
# Only regex syntax that symbol spellings ("a$$", "sh!+", "s.o.b.", "f*ck") do not use.
_REGEX_SYNTAX = re.compile(
    r"""\\[bBdDsSwW*] | \\[pP]\{ | \(\? | \([^()]*\|[^()]*\) | \w\)[?+*] | \.[*+]
    | \w\[(?!\*\])[^\]\[]+\] | \[(?!\*\])[^\]\[]+\][\w+*?\[] | \[\^?\w-\w[^\]]*\] | \{\d+(,\d*)?\}
    | ^\^\w | ^~/.+/[gimsu]*$ | ^/[^/]+/[gi]{1,2}[msu]*$ | [a-z]\+[a-z]\+""",
    re.VERBOSE,
)
# Regex syntax that also occurs in plain text, such as mojibake ("don?t") and spam ("fast|quick").
_AMBIGUOUS_SYNTAX = re.compile(r"\\u[0-9a-fA-F]{4} | [a-z]\?[a-z] | ^[a-z]+s\?$ | \w{3}\|\w{3}", re.VERBOSE)
_UNCLOSED_QUOTE = re.compile(r'"[^"]*')
# A file in which ambiguous entries are rarer than this is plain text, and so are those entries.
_MAX_AMBIGUOUS_FRACTION = 0.01
# From a chat or a web page; the entry would match only with its markup. A line has lost its trailing ";".
_MARKUP = re.compile(r"\*\*\w[^*]*\*\*|<(b|i|em|strong)>.+</\1>.*|.*\w&nbsp;?")
# Indicates a line copied from source code, a log with ANSI colors, or a multi-line cell.
_STRAY_SYNTAX = re.compile(r"""[\x00-\x08\n\x0e-\x1f] | \[["'] | ["']\] """, re.VERBOSE)
# The "?" that starts a URL's query is not a quantifier.
_URL_QUERY = re.compile(r"(php|aspx?|ashx|html?|jsp|cgi|cfm|/\w*)\?|\?(http|www|url|\w+=)")
_TOKEN_IDS = re.compile(r"""[\[{\s]*+(["']?[0-9]++["']?(: *-[0-9]+)?[\]},\s]*+)++""")
_PADDING = " \0\t\n\xa0\u200b\u200e\u200f\u2060\ufeff"
_BOOLEANS = dict.fromkeys(("true", "yes", "y", "t", "1", "1.0", "x", "on"), True) | dict.fromkeys(
    ("false", "no", "n", "f", "0", "0.0", "off", ""), False
)
_log = logging.getLogger(__name__)


def parse_cells(cells: Sequence[Cell], file: RecordFile) -> list[Entry]:
    """Return the entries in `cells`. One error reports every invalid cell."""
    _reject_token_ids(cells, file)
    entries, errors = [], dict[int, str]()
    ambiguous_cells = [cell for cell in cells if _is_ambiguous(cell.text.strip(_PADDING))]
    allow_ambiguous = len(ambiguous_cells) < _MAX_AMBIGUOUS_FRACTION * len(cells)
    for cell in cells:
        text = cell.text.strip(_PADDING)
        if cell.bias is not None and cell.bias >= 0:
            file.mark_skipped(cell.line, f"{text[:40]!r}, whose bias of {cell.bias:g} is not negative")
        elif not fold_text(text[: MAX_ENTRY_LENGTH + 1]).strip(_PADDING):
            file.mark_skipped(cell.line, "no word")
        else:
            try:
                weight, case_sensitive = _parse_weight(cell.weight), _parse_boolean(cell.case_sensitive)
                entries.append(parse_entry(text, weight, case_sensitive, allow_ambiguous=allow_ambiguous))
            except ToxPruneError as error:
                errors.setdefault(cell.line, str(error))
    if errors:
        raise ToxPruneError(_format_errors(errors, file))
    if ambiguous_cells and allow_ambiguous:
        _log.warning(
            "%s: these entries are not read as patterns, and match only as written: %s.",
            file.name,
            format_truncated_list([cell.text[:40] for cell in ambiguous_cells], _MAX_EXPLAINED_ERRORS),
        )
    if entries and all(entry.text[0] == "/" == entry.text[-1] for entry in entries):
        _log.warning(
            "Every entry of %s is between slashes. They are matched as text, slashes included.", file.name
        )
    return entries


def parse_entry(
    text: str, weight: float = 1.0, case_sensitive: bool = False, *, allow_ambiguous: bool = False
) -> Entry:
    """Like `Entry.parse`, but reject text that was probably not meant as an entry."""
    if len(text) > MAX_ENTRY_LENGTH:
        raise ToxPruneError(
            f"The entry is over the limit of {MAX_ENTRY_LENGTH} characters. "
            "Put one word or phrase on each line."
        )
    is_rejected = not allow_ambiguous and _is_ambiguous(text)
    if _STRAY_SYNTAX.search(text) or (is_rejected and _UNCLOSED_QUOTE.fullmatch(text)):
        raise ToxPruneError(
            f"{text!r} contains a stray quote, bracket, line break or control character. Remove it."
        )
    if _MARKUP.fullmatch(text):
        raise ToxPruneError(
            f"{text!r} contains Markdown or HTML. Remove the markup, or write [*] for a star."
        )
    if is_rejected or (not text.isalnum() and _REGEX_SYNTAX.search(_URL_QUERY.sub("/", text))):
        raise ToxPruneError(
            f"{text!r} looks like a regular expression, and entries are matched as plain text. "
            "List each spelling, use * at either end of a word, or write [*] for a star."
        )
    return Entry.parse(text, weight, case_sensitive=case_sensitive)


def _is_ambiguous(text: str) -> bool:
    """Whether `text` could be plain text, but also a regular expression or an unclosed quotation."""
    if text.isalnum() or len(text) > MAX_ENTRY_LENGTH:
        return False
    return bool(_UNCLOSED_QUOTE.fullmatch(text) or _AMBIGUOUS_SYNTAX.search(_URL_QUERY.sub("/", text)))


def _reject_token_ids(cells: Sequence[Cell], file: RecordFile) -> None:
    """Raise if `file` has only token ids. Numbers in quotes, or in a column named for words, are entries."""
    has_id_header = bool(cells) and cells[0].text.lower().removesuffix(":") in (
        *ID_COLUMNS,
        "token",
        "tokens",
    )
    id_cells = cells[1:] if has_id_header else cells
    if not id_cells or not all(_TOKEN_IDS.fullmatch(cell.text.strip()) for cell in id_cells):
        return
    is_quoted = re.search(rf"""["']{re.escape(id_cells[0].text)}["'](?!\s*:)""", file.text)
    is_word_column = file.column_names and set(ID_COLUMNS).isdisjoint(file.column_names)
    if has_id_header or id_cells[0].bias is not None or not (is_quoted or is_word_column):
        raise ToxPruneError(
            f"{file.name} contains token ids, not words. Pass it to `toxprune prune --token-ids`, "
            "or put each number in quotes to list it as a word."
        )


def _format_errors(errors: dict[int, str], file: RecordFile) -> str:
    messages = [
        f"{file.format_location(number)}: {errors[number]}" for number in list(errors)[:_MAX_EXPLAINED_ERRORS]
    ]
    if len(errors) > _MAX_EXPLAINED_ERRORS:
        # Consecutive numbers have a constant difference from their index.
        runs = (list(run) for _, run in groupby(enumerate(errors), lambda pair: pair[1] - pair[0]))
        ranges = [f"{run[0][1]}-{run[-1][1]}" if len(run) > 1 else str(run[0][1]) for run in runs]
        messages.append(
            f"{len(errors):,} {'items' if file.is_document else 'lines'} are invalid: "
            f"{format_truncated_list(ranges, _MAX_LISTED_RANGES, formatter=str)}."
        )
    return "\n".join(messages)


def _parse_boolean(value: object) -> bool:
    text = "" if value is None else str(value).strip().lower()
    if text not in _BOOLEANS:
        raise ToxPruneError(f"case_sensitive is {text[:40]!r}. Write true or false, or leave it empty.")
    return _BOOLEANS[text]


def _parse_weight(value: object) -> float:
    if value is None or not (text := str(value).strip()):
        return 1.0
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        as_integer, as_decimal = text.replace(",", ""), text.replace(",", ".")
        raise ToxPruneError(f"The weight {text} could be {as_integer} or {as_decimal}. Write one of those.")
    try:
        weight = float(normalize("NFKC", text).replace(",", "."))
    except ValueError:
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise ToxPruneError(f"The weight {text[:40]!r} is not a number of 0 or more. Write one, such as 1.5.")
    return weight
