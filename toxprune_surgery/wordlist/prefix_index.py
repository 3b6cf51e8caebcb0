"""Find the suffix of a text that is a prefix of an entry, and so could still become a match."""

import re
import unicodedata
from collections.abc import Iterable

from toxprune_surgery.wordlist.entry import Entry
from toxprune_surgery.wordlist.entry_index import GAP_CHARACTERS, MAX_GAP_LENGTH
from toxprune_surgery.wordlist.markup import (
    EMPHASIS_CHARACTERS,
    MAX_EMPHASIS_RUN,
    decode_escapes,
    find_escape_around,
    find_incomplete_escape,
    has_emphasis_character,
    strip_inner_emphasis,
)
from toxprune_surgery.wordlist.normalization import (
    OffsetMap,
    find_cluster_start,
    fold_text,
    is_combining,
    is_word_character,
)

_GAP = re.compile(f"[{GAP_CHARACTERS} ]+")
_NOT_A_KEY = re.compile(f"[{GAP_CHARACTERS}\x80-\U0010ffff]")


class PrefixIndex:
    """The prefixes of a set of entries, in the form that `to_prefix_key` returns."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.max_match_length = 0  # in folded characters, without emphasis
        self._unbounded_prefixes: set[str] = set()
        self._prefixes: set[str] = set()
        for entry in entries:
            for form in entry.folded_forms:
                key = to_prefix_key(form)
                min_length = 0 if unicodedata.combining(form[0]) else 1
                prefixes = [key[:end] for end in range(min_length, len(key) + 1)]
                self._prefixes.update(prefixes)
                if not entry.bounded_start:
                    self._unbounded_prefixes.update(prefixes)
                length = len(unicodedata.normalize("NFD", form)) + (MAX_GAP_LENGTH - 1) * form.count(" ")
                self.max_match_length = max(self.max_match_length, length)

    @property
    def context_token_count(self) -> int:
        """The number of trailing prompt tokens that can affect a match, at four byte tokens per character."""
        return 4 * self.max_match_length + 4

    def list_partial_matches(self, folded: str, min_start: int = 0) -> list[int]:
        """Return the start (>= `min_start`) of each suffix of `folded` that is a prefix, longest first."""
        has_emphasis, length = has_emphasis_character(folded), len(folded)
        max_length = self.max_match_length * (1 + MAX_EMPHASIS_RUN * has_emphasis)
        if min_start < length - max_length:
            min_start = length - max_length
        starts = range(min_start, length)
        if not _NOT_A_KEY.search(folded, min_start):  # fast path: each suffix is its own key
            prefixes = self._prefixes
            return [
                start
                for start in starts
                if folded[start:] in prefixes and folded[start:] in self._get_prefixes(folded, start)
            ]
        return [
            start
            for start in starts
            if (prefixes := self._get_prefixes(folded, start))
            and (
                to_prefix_key(folded[start:]) in prefixes
                or (has_emphasis and to_prefix_key(_remove_emphasis(folded[start:])) in prefixes)
            )
        ]

    def find_partial_match(self, text: str, folded: str, min_start: int = 0) -> int:
        """Return the offset into `text` of the longest partial match, or else `len(text)`.

        An incomplete escape is a partial match, and the offset is never inside an escape. `folded` is the
        folded `text`, and the first `min_start` characters of both are only context.
        """
        if "\\" not in text:
            return self._find_written_partial_match(text, folded, min_start)
        start = self._find_written_partial_match(text, folded, 0)
        decoded = decode_escapes(text[: find_incomplete_escape(text)])
        decoded_start = self._find_written_partial_match(decoded.text, fold_text(decoded.text), 0)
        return find_escape_around(text, min(start, decoded.to_source_offset(decoded_start)))[0]

    def _find_written_partial_match(self, text: str, folded: str, min_start: int) -> int:
        if not (folded_starts := self.list_partial_matches(folded, min_start)):
            return len(text)
        folded_start = folded_starts[0]
        if len(text) == len(folded) and text.isascii():
            return folded_start
        # Folding rarely changes a suffix's length, so try that first.
        estimate = len(text) - (len(folded) - folded_start)
        if (
            estimate >= 0
            and not is_combining(text[estimate])
            and fold_text(text[estimate:]) == folded[folded_start:]
        ):
            return estimate
        return OffsetMap(text).to_source_start(folded_start)

    def _get_prefixes(self, folded: str, start: int) -> set[str]:
        return self._unbounded_prefixes if start and is_word_character(folded[start - 1]) else self._prefixes


def find_last_character(text: str) -> int:
    """Return the start of the last complete character, which a combining mark may still change."""
    if "\\" not in text:
        return find_cluster_start(text, len(text))
    decoded = decode_escapes(text[: find_incomplete_escape(text)])
    return decoded.to_source_offset(find_cluster_start(decoded.text, len(decoded.text)))


def to_prefix_key(folded: str) -> str:
    """Replace each gap with one space and strip combining marks, which may arrive later and in any order."""
    if not folded.isascii():
        decomposed = unicodedata.normalize("NFD", folded)
        folded = "".join([char for char in decomposed if not unicodedata.combining(char)])
    return folded if folded.isalnum() else _GAP.sub(" ", folded)


def _remove_emphasis(folded: str) -> str:
    """Delete the delimiters that are between letters, or would be if a letter came next."""
    return strip_inner_emphasis(folded).text.rstrip(EMPHASIS_CHARACTERS)
