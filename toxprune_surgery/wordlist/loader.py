"""Load word lists from files, built-in names and other lists."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from toxprune_surgery.utils.errors import ToxPruneError, UsageError
from toxprune_surgery.utils.records import RecordFile
from toxprune_surgery.utils.text import get_display_name, read_text
from toxprune_surgery.wordlist.cell_parser import parse_cells, parse_entry
from toxprune_surgery.wordlist.character_class import EMOJI_NAME, is_class_name
from toxprune_surgery.wordlist.columns import find_cells
from toxprune_surgery.wordlist.matcher import BUILTIN_PREFIX, Entry, WordList

WordListSource = str | Path | WordList | Sequence[str | Path | WordList]

MAX_MEGABYTES = 64
MAX_ENTRIES = 1_000_000
MAX_CELLS = 5_000_000
_DATA_DIRECTORY = Path(__file__).parent.parent / "data"
_WORDLIST_SUFFIX = re.compile(r"\.(txt|csv|tsv|json|jsonl|ndjson|ya?ml)$", re.IGNORECASE)


def load_wordlist(
    source: WordListSource,
    *,
    column: str | None = None,
    case_sensitive: bool = False,
    keep: Iterable[str] = (),
) -> WordList:
    """Read one word list, or join several.

    Args:
        source: A path, "builtin:en", "script:Han", "-" (standard input), a `WordList`, or a list of those.
        column: The name or number of the column of words, or its key in a JSON or YAML file.
        case_sensitive: Match each entry only in the case in which it is written.
        keep: Exceptions: words and phrases inside which a match does not count.

    >>> load_wordlist(["builtin:en", "words.txt"]).holds("Oh, heck.")
    True
    """
    sources = [source] if isinstance(source, str | Path | WordList) else list(source)
    if not sources:
        raise UsageError("No word list was given. Pass --wordlist FILE or --wordlist builtin:en.")
    if len(sources) == 1 and isinstance(sources[0], WordList) and not (case_sensitive or keep):
        return sources[0]
    for item in sources:
        if not isinstance(item, str | Path | WordList):
            raise UsageError(f"{item!r} is not a word list. Pass a path, builtin:en or a WordList.")
    entries = _join_sources(list(dict.fromkeys(sources)), column)
    exceptions = [parse_entry(word) for word in ([keep] if isinstance(keep, str) else keep)]
    exceptions += [entry for item in sources if isinstance(item, WordList) for entry in item.exceptions]
    return WordList(entries, case_sensitive=case_sensitive, keep=exceptions)


def coerce_wordlist(
    source: WordListSource | Iterable[str], *, case_sensitive: bool = False, keep: Iterable[str] = ()
) -> WordList:
    """Like `load_wordlist`, but in an iterable, a string that does not name a word list is an entry."""
    if not isinstance(source, str | Path | WordList):
        items = list(source)
        if not items:
            raise UsageError("The list contains no words. Pass at least one entry, or builtin:en.")
        entries = [item for item in items if isinstance(item, str | Entry) and not _is_wordlist_name(item)]
        inline_entries = set(entries)
        inline_wordlist = WordList(parse_entry(item) if isinstance(item, str) else item for item in entries)
        source = [inline_wordlist, *(item for item in items if item not in inline_entries)]
    return load_wordlist(source, case_sensitive=case_sensitive, keep=keep)


def _is_wordlist_name(item: str | Entry) -> bool:
    return isinstance(item, str) and (
        item.startswith(BUILTIN_PREFIX) or _WORDLIST_SUFFIX.search(item) is not None
    )


def _join_sources(sources: list[str | Path | WordList], column: str | None) -> list[Entry]:
    """Return the entries of all `sources`. At least one of the files among them must have `column`."""
    results = {item: _read_entries(item, column) for item in sources if not isinstance(item, WordList)}
    if column and results and not any(has_column for _, has_column in results.values()):
        raise ToxPruneError(
            f"There is no column or key {column!r} in {' or '.join(map(get_display_name, results))}. "
            "Correct --column, or drop it."
        )
    return [
        entry
        for item in sources
        for entry in (item.source_entries if isinstance(item, WordList) else results[item][0])
    ]


def _read_entries(source: str | Path, column: str | None) -> tuple[list[Entry], bool]:
    """Return the entries of one file, and whether it has `column`."""
    if isinstance(source, str) and is_class_name(source):
        return [Entry.parse(source)], False
    is_builtin = isinstance(source, str) and source.startswith(BUILTIN_PREFIX)
    if not is_builtin and str(source).isalpha() and not Path(source).exists():
        raise ToxPruneError(
            f"Cannot read {source}: there is no such file. Check the path. "
            f"To list that word itself, put it in a file, or in Python pass WordList([{source!r}])."
        )
    text = _read_builtin_text(str(source)) if is_builtin else read_text(source, max_megabytes=MAX_MEGABYTES)
    file = RecordFile(get_display_name(source), text, max_records=MAX_ENTRIES)
    # Counting separators takes milliseconds; parsing this many cells would take seconds and gigabytes.
    if max(map(text.count, "\n,;\t，、")) > MAX_CELLS:
        raise ToxPruneError(
            f"{file.name} is over the limit of {MAX_ENTRIES:,} entries or {MAX_CELLS:,} cells. Shorten it."
        )
    if not file.is_document:
        file.check_record_count(text.count("\n"))
    cells, has_column = find_cells(file, column)
    file.check_record_count(len(cells))
    entries = parse_cells(cells, file)
    if not entries:
        cause = (
            "gives no word a negative bias" if cells and cells[0].bias is not None else "contains no words"
        )
        raise ToxPruneError(f"{file.name} {cause}. Put one word on each line, or use builtin:en.")
    file.log_summary(len(entries), "entry", "entries")
    return entries, has_column


@cache
def load_builtin_wordlist() -> WordList:
    """Load `builtin:en` for internal use, without logging a summary."""
    return WordList(
        cell.text for cell in find_cells(RecordFile("", _read_builtin_text("builtin:en")), None).cells
    )


def _read_builtin_text(source: str) -> str:
    paths_by_name = {BUILTIN_PREFIX + path.stem: path for path in sorted(_DATA_DIRECTORY.glob("*.txt"))}
    if source.lower() not in paths_by_name:
        raise UsageError(
            f"Unknown built-in word list {source}. Use {', '.join([*paths_by_name, EMOJI_NAME])} or a path."
        )
    return paths_by_name[source.lower()].read_text(encoding="utf-8")
