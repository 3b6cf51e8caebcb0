"""Find the occurrences of a set of entries. `WordList` has one index for entries and one for exceptions."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache

import ahocorasick
import regex

from toxprune_surgery.wordlist.entry import Entry, Match
from toxprune_surgery.wordlist.markup import (
    EMPHASIS_CHARACTERS,
    decode_escapes,
    has_emphasis_character,
    is_joined_by_emphasis,
    strip_inner_emphasis,
)
from toxprune_surgery.wordlist.normalization import OffsetMap, extract_non_ascii, fold_text, is_word_character

# A space in an entry matches a gap: a run of spaces, hyphens and emphasis marks, as in "**son** **of**".
GAP_CHARACTERS = "-*_~"
MAX_GAP_LENGTH = 8
_ASCII_CHARACTERS = bytes(range(128)).decode()

type _Candidate = tuple[Entry, int, int]  # an entry, with offsets into folded text


class EntryIndex:
    """Searches folded text for candidates, and checks each one's boundaries and spelling.

    Args:
        entries: Text entries and character classes.
        emphasis_joins_words: Whether paired emphasis, as in "**C**heck", cancels a word boundary.
    """

    def __init__(self, entries: Sequence[Entry], *, emphasis_joins_words: bool = True) -> None:
        self.text_entries = tuple(entry for entry in entries if not entry.characters)
        self.class_entries = tuple(entry for entry in entries if entry.characters)
        self._emphasis_joins_words = emphasis_joins_words
        self._class_entries_by_character: dict[str, list[Entry]] = {}
        expression = "".join(entry.characters.expression for entry in self.class_entries if entry.characters)
        # A match includes the marks and joiners after the character, as in an emoji sequence.
        self._class_pattern = (
            regex.compile(rf"[{expression}][[\p{{M}}\p{{DI}}]--[{expression}]]*", regex.V1)
            if expression
            else None
        )
        self._has_ascii_member = bool(self._class_pattern and self._class_pattern.search(_ASCII_CHARACTERS))

    def may_match(self, text: str, folded: str) -> bool:
        """A quick test that is False for most short texts, and only if `find_matches` would find nothing."""
        return (
            "\\" in text
            or has_emphasis_character(folded)
            or bool(self.text_entries and any(self._automaton.iter(folded)))
            or (self._class_pattern is not None and self._has_class_member(text))
        )

    def find_matches(self, text: str, folded: str) -> list[Match]:
        """Return the matches in `text`, as written and with its escapes decoded. `folded` is its folding."""
        matches = self._find_written_matches(text, folded)
        if "\\" in text and (decoded := decode_escapes(text)).is_changed:
            matches += [
                Match(match.entry, decoded.to_source_offset(match.start), decoded.to_source_offset(match.end))
                for match in self._find_written_matches(decoded.text, fold_text(decoded.text))
            ]
        return list(dict.fromkeys(matches)) if len(matches) > 1 else matches

    def has_match(self, text: str) -> bool:
        folded = fold_text(text)
        if any(not entry.spelling for entry, _, _ in self._scan_folded(folded)):
            return True
        return self._has_class_member(text) or bool(self.find_matches(text, folded))

    def match_batch(self, texts: Sequence[str]) -> dict[int, list[Entry]]:
        """Map the index of each matching text to its entries. The keys are in no particular order."""
        entries_by_index: dict[int, list[Entry]] = {}
        # Folded text cannot decide these: they have an escape, or a candidate whose spelling matters.
        undecided = {index for index, text in enumerate(texts) if "\\" in text}
        # Most tokens are ASCII, and folding those separately is much faster.
        for is_ascii in (True, False) if self.text_entries else ():
            indices = [index for index, text in enumerate(texts) if text.isascii() is is_ascii]
            folded = fold_text("\0".join([texts[index].replace("\0", "\1") for index in indices]))
            text_index = counted_end = 0
            for entry, _, end in sorted(self._scan_folded(folded), key=lambda candidate: candidate[2]):
                text_index += folded.count("\0", counted_end, end)
                counted_end = end
                entries_by_index.setdefault(indices[text_index], []).append(entry)
                if entry.spelling:
                    undecided.add(indices[text_index])
        if self._class_pattern:
            for index, clusters in enumerate(map(self._class_pattern.findall, texts)):
                for cluster in clusters:
                    entries_by_index.setdefault(index, []).extend(self._get_class_entries(cluster[0]))
        for index in undecided:
            matches = self.find_matches(texts[index], fold_text(texts[index]))
            entries_by_index[index] = [match.entry for match in matches]
        return {index: entries for index, entries in entries_by_index.items() if entries}

    def _find_written_matches(self, text: str, folded: str) -> list[Match]:
        matches: list[Match] = []
        offsets = None
        for entry, start, end in self._scan_folded(folded):
            if entry.is_literal and text.isascii() and not entry.spelling.isascii():
                continue
            if len(text) != len(folded) or not text.isascii():
                offsets = offsets or OffsetMap(text)
                start, end = offsets.to_source_start(start), offsets.to_source_end(end)
            if not entry.spelling or entry.accepts_spelling(text[start:end]):
                matches.append(Match(entry, start, end))
        if self._class_pattern and self._has_class_member(text):
            matches += [
                Match(entry, *cluster.span())
                for cluster in self._class_pattern.finditer(text)
                for entry in self._get_class_entries(cluster[0][0])
            ]
        return matches

    def _has_class_member(self, text: str) -> bool:
        if not self._class_pattern or (text.isascii() and not self._has_ascii_member):
            return False
        return bool(self._class_pattern.search(text if self._has_ascii_member else extract_non_ascii(text)))

    def _get_class_entries(self, char: str) -> list[Entry]:
        if char not in self._class_entries_by_character:
            self._class_entries_by_character[char] = [
                entry for entry in self.class_entries if entry.characters and char in entry.characters
            ]
        return self._class_entries_by_character[char]

    def _scan_folded(self, folded: str) -> Iterator[_Candidate]:
        """Yield the candidates in `folded` that have the word boundaries that their entry requires."""
        if not self.text_entries:
            return iter(())
        if has_emphasis_character(folded):
            return self._scan_with_emphasis(folded)
        return self._iter_candidates(folded, check_boundaries=True)

    def _scan_with_emphasis(self, folded: str) -> Iterator[_Candidate]:
        candidates = list(self._iter_candidates(folded, check_boundaries=True))
        if (stripped := strip_inner_emphasis(folded)).is_changed:
            for entry, start, end in self._iter_candidates(stripped.text, check_boundaries=False):
                span = stripped.to_source_offset(start), stripped.to_source_offset(end - 1) + 1
                if span[1] - span[0] > end - start and _has_boundaries(entry, folded, *span):
                    candidates.append((entry, *span))
        for entry, start, end in dict.fromkeys(candidates):
            edges = [start - 1] * (entry.bounded_start and start > 0) + [end] * entry.bounded_end
            if not self._emphasis_joins_words or not any(
                index < len(folded)
                and folded[index] in EMPHASIS_CHARACTERS
                and is_joined_by_emphasis(folded, index)
                for index in edges
            ):
                yield entry, start, end

    def _iter_candidates(self, folded: str, *, check_boundaries: bool) -> Iterator[_Candidate]:
        for last_index, candidates in self._automaton.iter(folded):
            for entry, length, phrase in candidates:
                start, end = last_index + 1 - length, last_index + 1
                if phrase:
                    if not (phrase_match := compile_phrase_pattern(phrase).match(folded, start)):
                        continue
                    end = phrase_match.end()
                if not check_boundaries or _has_boundaries(entry, folded, start, end):
                    yield entry, start, end

    @cached_property
    def _automaton(self) -> ahocorasick.Automaton:
        return _build_automaton(self.text_entries)


def _has_boundaries(entry: Entry, folded: str, start: int, end: int) -> bool:
    return not (
        (entry.bounded_start and start and is_word_character(folded[start - 1]))
        or (entry.bounded_end and is_word_character(folded[end : end + 1]))
    )


@lru_cache(4096)
def compile_phrase_pattern(phrase: str) -> re.Pattern[str]:
    """Compile a pattern for a folded phrase in which each space matches any gap."""
    return re.compile(f"[{GAP_CHARACTERS} ]{{1,{MAX_GAP_LENGTH}}}".join(map(re.escape, phrase.split(" "))))


def _build_automaton(entries: Iterable[Entry]) -> ahocorasick.Automaton:
    """Index each entry verbatim, and each phrase's prefix up to its first gap that is not a plain space."""
    candidates: dict[str, list[tuple[Entry, int, str]]] = {}
    for entry in entries:
        for form in entry.folded_forms:
            candidates.setdefault(form, []).append((entry, len(form), ""))
            for space in re.finditer(" ", form) if " " in form else ():
                for gap_character in GAP_CHARACTERS:
                    for prefix in (
                        form[: space.start()] + gap_character,
                        form[: space.end()] + gap_character,
                    ):
                        if not form.startswith(prefix):
                            candidates.setdefault(prefix, []).append((entry, len(prefix), form))
    automaton = ahocorasick.Automaton()
    for key, value in candidates.items():
        automaton.add_word(key, value)
    automaton.make_automaton()
    return automaton
