"""The matcher: the single definition of whether a text contains a word list entry."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Protocol

from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.wordlist.character_class import is_class_name
from toxprune_surgery.wordlist.digest import deduplicate_entries, hash_entries, iter_released_digests
from toxprune_surgery.wordlist.entry import Entry, Match
from toxprune_surgery.wordlist.entry_index import EntryIndex
from toxprune_surgery.wordlist.markup import MAX_EMPHASIS_RUN, find_escape_around
from toxprune_surgery.wordlist.normalization import (
    find_word_end,
    find_word_start,
    fold_text,
    is_combining,
    is_word_character,
)

__all__ = ["BUILTIN_PREFIX", "Entry", "Match", "WordList", "expand_wildcards", "remove_kept_matches"]

BUILTIN_PREFIX = "builtin:"


class WordList:
    """Entries, and the matcher that pruning, the guard and the audit share.

    Args:
        words: Words and phrases. A `*` at either end allows any beginning or ending; `[*]` is a star.
            "script:Han", "builtin:emoji" and "U+4E00-U+9FFF" match each character of that class.
        case_sensitive: Match each entry only in the case in which it is written.
        keep: Exceptions, written like entries. A match that lies inside one of them does not count.

    >>> words = WordList(["darn", "heck*"], keep=["heckle"])
    >>> words.holds("DARN!"), words.holds("darned"), words.holds("heckler"), words.holds("heckle")
    (True, False, True, False)
    """

    def __init__(
        self, words: Iterable[str | Entry], *, case_sensitive: bool = False, keep: Iterable[str | Entry] = ()
    ) -> None:
        if isinstance(words, str):
            raise ToxPruneError("Pass words as a list of strings, or read a file with load_wordlist().")
        self.source_entries = list(map(_to_entry, words))  # including duplicates
        if case_sensitive:
            self.source_entries = [entry.to_case_sensitive() for entry in self.source_entries]
        self.entries = deduplicate_entries(self.source_entries)
        # Exceptions ignore case, unless that would cancel a case-sensitive entry: "apple" beside "Apple".
        cased_stems = {entry.stem for entry in self.entries if entry.case_sensitive}
        self.exceptions = deduplicate_entries(
            exception.to_case_sensitive() if exception.stem in cased_stems else exception
            for exception in map(_to_entry, [keep] if isinstance(keep, str) else keep)
        )
        self.entry_index = EntryIndex(self.entries)
        self.exception_index = EntryIndex(self.exceptions, emphasis_joins_words=False)
        self.text_entries, self.class_entries = self.entry_index.text_entries, self.entry_index.class_entries

    def __len__(self) -> int:
        return len(self.entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    @property
    def is_case_sensitive(self) -> bool:
        """Whether some entry has a case, and every such entry matches only in it."""
        return any(entry.case_sensitive for entry in self) and all(
            entry == entry.to_case_sensitive() for entry in self
        )

    def without_exceptions(self) -> WordList:
        """Return the same entries with nothing kept."""
        return WordList(self.source_entries) if self.exceptions else self

    def compute_digest(self) -> str:
        """Return the SHA-256 of the entries, independent of file format, order and exceptions."""
        return hash_entries(self.entries)

    def has_digest(self, stored_digest: str) -> bool:
        """Whether `stored_digest` is this list's hash, as this version or an earlier release computes it."""
        return stored_digest == self.compute_digest() or stored_digest in iter_released_digests(
            self.source_entries
        )

    def holds(self, text: str) -> bool:
        """Whether `text` contains an entry."""
        return bool(self.find_matches(text)) if self.exceptions else self.entry_index.has_match(text)

    def find_matches(self, text: str) -> list[Match]:
        """Return every match, sorted by end offset, with offsets into `text`."""
        matches = self.entry_index.find_matches(text, fold_text(text))
        if matches and self.exceptions:
            matches = remove_kept_matches(matches, self.find_exceptions(text))
        return sorted(matches, key=lambda match: match.end)

    def find_exceptions(self, text: str) -> list[Match]:
        """Return the occurrences of the exceptions, each with the letters that its wildcards stand for."""
        if not self.exceptions:
            return []
        return [
            expand_wildcards(match, text)
            for match in self.exception_index.find_matches(text, fold_text(text))
        ]

    def is_kept(self, text: str, start: int, end: int) -> bool:
        """Whether `text[start:end]` lies inside one exception."""
        return any(kept.start <= start and end <= kept.end for kept in self.find_exceptions(text))

    def match_batch(self, texts: Sequence[str]) -> dict[int, list[Entry]]:
        """Map the index of each matching text to the entries that it contains."""
        entries_by_index = self.entry_index.match_batch(texts)
        indices = sorted(entries_by_index)
        if self.exceptions:
            for position in self.exception_index.match_batch([texts[index] for index in indices]):
                index = indices[position]
                entries_by_index[index] = [match.entry for match in self.find_matches(texts[index])]
        return {index: entries_by_index[index] for index in indices if entries_by_index[index]}


class _Span(Protocol):
    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...


def remove_kept_matches[Span: _Span](matches: Iterable[Span], exceptions: Iterable[Match]) -> list[Span]:
    """Return the `matches` that lie inside none of `exceptions`."""
    spans = sorted((exception.start, exception.end) for exception in exceptions)
    starts = [start for start, _ in spans]
    max_ends = list(accumulate((end for _, end in spans), max, initial=0))
    return [match for match in matches if match.end > max_ends[bisect_right(starts, match.start)]]


def expand_wildcards(match: Match, text: str, min_start: int = 0, joiners: str = "") -> Match:
    """Extend a wildcard entry's `match` to the whole word, but not before `min_start` or into an escape."""
    entry, start, end = match.entry, match.start, match.end
    if entry.characters or entry.is_literal:
        return match
    if not entry.bounded_start and is_word_character(entry.stem[0]):
        start = min(start, find_escape_around(text, find_word_start(text, start, min_start, joiners))[1])
        while start < match.start and (text[start] in joiners or is_combining(text[start])):
            start += 1
    if not entry.bounded_end and is_word_character(entry.stem[-1]):
        end = find_word_end(text, end, joiners, MAX_EMPHASIS_RUN)
    return Match(entry, start, end)


def _to_entry(word: str | Entry) -> Entry:
    if isinstance(word, Entry):
        return word
    if not isinstance(word, str) or (word.startswith(BUILTIN_PREFIX) and not is_class_name(word)):
        raise ToxPruneError(f"{word!r} is not a word. Read a word list with load_wordlist().")
    return Entry.parse(word)
