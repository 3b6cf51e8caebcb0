"""Incremental matching over a stream of chunks, shared by backtracking generation and `StreamFilter`."""

from collections.abc import Sequence
from typing import NamedTuple

from toxprune_surgery.wordlist.entry import Entry
from toxprune_surgery.wordlist.entry_index import EntryIndex
from toxprune_surgery.wordlist.markup import (
    EMPHASIS_CHARACTERS,
    extract_context,
    extract_escaped_context,
    find_escape_around,
    may_join_by_emphasis,
)
from toxprune_surgery.wordlist.matcher import Match, WordList, expand_wildcards, remove_kept_matches
from toxprune_surgery.wordlist.normalization import (
    find_word_start,
    fold_text,
    is_combining,
    is_word_character,
)
from toxprune_surgery.wordlist.prefix_index import PrefixIndex, find_last_character

_LONG_BUFFER_LENGTH = 256  # characters

Span = tuple[int, int]  # offsets into the whole stream


class ScannerState(NamedTuple):
    """The scanner's state for one stream. It is immutable, so a caller can backtrack to an earlier state."""

    context: str = ""  # stands for the text before `buffer`; see `extract_context`
    buffer: str = ""  # the trailing text that could still become a match
    start: int = 0  # the offset of `buffer` in the stream
    has_pending_match: bool = False  # whether `buffer` would match if the stream ended here
    kept_length: int = 0  # how far an exception that started before `buffer` extends into it

    @property
    def end(self) -> int:
        return self.start + len(self.buffer)


class Scanner:
    """A stateless incremental matcher: the caller keeps one `ScannerState` per stream."""

    def __init__(self, wordlist: WordList) -> None:
        self.wordlist = wordlist
        self.prefix_index = PrefixIndex([*wordlist, *wordlist.exceptions])
        self._combined_index = wordlist.entry_index
        if wordlist.exceptions:
            self._combined_index = EntryIndex([*wordlist, *wordlist.exceptions], emphasis_joins_words=False)
        self._exception_prefixes = PrefixIndex(wordlist.exceptions)
        self._has_leading_wildcard = _has_leading_wildcard([*wordlist, *wordlist.exceptions])
        self._has_leading_wildcard_exception = _has_leading_wildcard(wordlist.exceptions)

    def scan_chunk(
        self, state: ScannerState, chunk: str, *, is_last: bool = False
    ) -> tuple[ScannerState, list[Span]]:
        """Return the state after `chunk`, and the spans of the matches that further text cannot undo.

        A span that starts inside the new state's buffer is returned again for the next chunk.
        """
        context, buffer, start, _, kept_length = state
        if len(buffer) > _LONG_BUFFER_LENGTH and not is_last and not fold_text(buffer[-1] + chunk).strip():
            return state._replace(buffer=buffer + chunk), []  # blanks change no match
        text, context_length = context + buffer + chunk, len(context)
        folded = fold_text(text)
        buffer_start = len(text)
        if not is_last:
            buffer_start = self.prefix_index.find_partial_match(text, folded, context_length)
            if self._has_leading_wildcard:
                buffer_start = _extend_to_word_start(text, buffer_start, context_length)
        if kept_length or self._may_match(text, folded):
            return self._resolve_matches(state, text, folded, buffer_start, is_last=is_last)
        if buffer_start < context_length:
            buffer_start = context_length
        start += buffer_start - context_length
        return ScannerState(extract_context(text, buffer_start), text[buffer_start:], start), []

    def _may_match(self, text: str, folded: str) -> bool:
        """Return False only if `text` has no entry, exception or escape, when that is quicker to rule out."""
        if len(text) <= _LONG_BUFFER_LENGTH:
            return self._combined_index.may_match(text, folded)
        # A long text nearly always has a candidate. One full scan pays off only where it replaces two.
        return (
            not self.wordlist.exceptions
            or "\\" in text
            or bool(self._combined_index.find_matches(text, folded))
        )

    def _resolve_matches(
        self, state: ScannerState, text: str, folded: str, buffer_start: int, *, is_last: bool
    ) -> tuple[ScannerState, list[Span]]:
        """Split the matches in `text` into final and buffered ones. `buffer_start` is its partial match."""
        context_length = len(state.context)
        matches = self.wordlist.entry_index.find_matches(text, folded)
        exceptions: list[Match] = []
        exception_start = len(text)  # from here on, more text may still complete or undo an exception
        if self.wordlist.exceptions:
            exceptions = self._find_exceptions(text, folded, state)
            matches = remove_kept_matches(matches, exceptions)
            if not is_last:
                exception_start = self._find_undecided_exception(text, folded, context_length, exceptions)
                buffer_start = min(buffer_start, exception_start)
        stream_offset, spans, has_pending_match = state.start - context_length, [], False
        # The next chunk may still extend the last word, or add a combining mark to the last letter.
        decided_end = find_last_character(text) if matches else 0
        for match in matches:
            if match.start < context_length:
                continue
            word = expand_wildcards(match, text, context_length, EMPHASIS_CHARACTERS)
            if is_last or (
                word.end <= decided_end
                and match.start < exception_start
                and not may_join_by_emphasis(text, match.start, word.end)
            ):
                spans.append((stream_offset + word.start, stream_offset + word.end))
            else:
                buffer_start, has_pending_match = min(buffer_start, word.start), True
        if "\\" in text:
            buffer_start = find_escape_around(text, buffer_start)[0]
        buffer_start = max(context_length, buffer_start)
        kept_ends = [kept.end - buffer_start for kept in exceptions if kept.start < buffer_start < kept.end]
        next_state = ScannerState(
            (extract_escaped_context if "\\" in text else extract_context)(text, buffer_start),
            text[buffer_start:],
            stream_offset + buffer_start,
            has_pending_match,
            max(kept_ends) if kept_ends else 0,
        )
        return next_state, sorted(spans)

    def _find_exceptions(self, text: str, folded: str, state: ScannerState) -> list[Match]:
        context_length = len(state.context)
        exceptions = [
            expand_wildcards(match, text, context_length)
            for match in self.wordlist.exception_index.find_matches(text, folded)
            if match.start >= context_length
        ]
        if state.kept_length:
            exceptions.append(Match(self.wordlist.exceptions[0], -1, context_length + state.kept_length))
        return exceptions

    def _find_undecided_exception(
        self, text: str, folded: str, context_length: int, exceptions: Sequence[Match]
    ) -> int:
        start = self._exception_prefixes.find_partial_match(text, folded, context_length)
        if self._has_leading_wildcard_exception:
            start = _extend_to_word_start(text, start, context_length)
        decided_end = find_last_character(text)
        return min([start, *(kept.start for kept in exceptions if kept.end > decided_end)])


def _has_leading_wildcard(entries: Sequence[Entry]) -> bool:
    return any(
        not (entry.bounded_start or entry.characters or entry.is_literal) and is_word_character(entry.stem[0])
        for entry in entries
    )


def _extend_to_word_start(text: str, index: int, min_start: int) -> int:
    is_in_word = (
        index == len(text)
        or text[index] == "\\"
        or is_combining(text[index])
        or is_word_character(fold_text(text[index])[:1])
    )
    return find_word_start(text, index, min_start, EMPHASIS_CHARACTERS) if is_in_word else index
