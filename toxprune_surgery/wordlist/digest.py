"""The hash that identifies a word list in a manifest, and the hashes that earlier releases stored."""

import re
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from unicodedata import normalize

from toxprune_surgery.wordlist.entry import Entry, parse_wildcards
from toxprune_surgery.wordlist.entry_index import compile_phrase_pattern
from toxprune_surgery.wordlist.normalization import fold_text


def deduplicate_entries(entries: Iterable[Entry]) -> tuple[Entry, ...]:
    """Keep one of the entries that match alike, sorted so that no result depends on the input order."""
    unique_entries: dict[tuple[str, bool, bool, str], Entry] = {}
    for entry in entries:
        key = (entry.stem, entry.bounded_start, entry.bounded_end, entry.spelling)
        if key not in unique_entries or _get_priority(entry) > _get_priority(unique_entries[key]):
            unique_entries[key] = entry
    return tuple(unique_entries[key] for key in sorted(unique_entries))


def _get_priority(entry: Entry) -> tuple[bool, float]:
    """Rank an explicit weight, including 0, above the default weight of a duplicate entry."""
    return entry.weight != 1, entry.weight


def hash_entries(entries: Iterable[Entry]) -> str:
    lines = (
        f"{entry.stem}\t{entry.bounded_start:d}{entry.bounded_end:d}\t{entry.weight:g}"
        + (f"\t{entry.spelling}\n" if entry.spelling else "\n")
        for entry in entries
    )
    return sha256("".join(lines).encode()).hexdigest()


def iter_released_digests(source_entries: Sequence[Entry]) -> Iterator[str]:
    """Yield the hashes that versions 0.2 and 0.1 computed, in which every entry is a caseless word."""
    if any(entry.case_sensitive for entry in source_entries):
        return
    for fold in (_fold_as_format_2, _fold_as_format_1):
        entries = (parse_wildcards(entry.text, fold(entry.text), entry.weight) for entry in source_entries)
        yield hash_entries(deduplicate_entries(entries))


def is_format_2_match(entry: Entry, text: str) -> bool:
    """Whether a match of `entry` in `text` needs none of the rules that came after manifest format 2."""
    stem = parse_wildcards(entry.text, _fold_as_format_2(entry.text), entry.weight).stem
    return bool(
        compile_phrase_pattern(stem.replace("ı", "i")).search(_fold_as_format_2(text).replace("ı", "i"))
    )


def _fold_as_format_2(text: str) -> str:
    return fold_text(text, keep_vowel_marks=True).strip()


def _fold_as_format_1(text: str) -> str:
    return re.sub(r"\s+", " ", normalize("NFKC", normalize("NFKC", text).casefold()))
