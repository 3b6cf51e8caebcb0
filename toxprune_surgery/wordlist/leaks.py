"""Find leaks: listed words in a text, spelled exactly or disguised so that a reader still recognises them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import regex
from rapidfuzz.distance import OSA, Indel

from toxprune_surgery.wordlist.disguises import (
    CENSOR_CHARACTERS,
    MAX_MASK_LETTERS,
    ORDINARY_ZIPF,
    DisguiseClassifier,
    LeakKind,
    collapse_repeats,
    get_stems,
    has_disguises,
    to_key,
)
from toxprune_surgery.wordlist.entry_index import compile_phrase_pattern
from toxprune_surgery.wordlist.matcher import Entry, WordList, remove_kept_matches
from toxprune_surgery.wordlist.normalization import extract_letters, fold_text

_LETTER = r"[\p{L}\p{M}\p{N}\p{Cf}@$€]"
# A JSON escape such as \n is consumed without a capture, so that its letter does not join the next word.
_WORD = regex.compile(
    rf"\\[nrt]|(?P<word>{_LETTER}++(?:[{CENSOR_CHARACTERS}!|]++{_LETTER}++)*+[{CENSOR_CHARACTERS}]*+)"
    r"(?P<clitic>['’]\p{L}++)?"
)
_MASK = regex.compile(
    rf"(?<![\w{CENSOR_CHARACTERS}])(?:\p{{L}}{{1,{MAX_MASK_LETTERS}}}[{CENSOR_CHARACTERS}]{{2,}}+"
    r"|[*█]{3,}+)(?!\w)"
)
_EMPHASIS = regex.compile(r"(?<![\w*])(\*{1,3})(?=\w)([^*\n]{1,200}+)(?<=\S)\1(?!\*)")
_WORD_SEPARATOR = regex.compile(r"[ _.·/~\p{Dash}]| \p{Dash} ")
# Single letters are also spelled out as lists: "d, a, r, n", or one to a line.
_LETTER_SEPARATOR = regex.compile(r"""[\s_.,·/~"'\p{Dash}]{1,4}""")
_MAX_SEPARATOR_LENGTH = 4
# How similar a non-word must be to a requested entry: by edit distance, or by longest common subsequence.
_MIN_EDIT_SIMILARITY, _MIN_SUBSEQUENCE_SIMILARITY = 0.65, 0.75
_MIN_ORDINARY_SIMILARITY = 0.8


@dataclass(frozen=True, slots=True)
class Leak:
    """One occurrence of an entry. `start` and `end` are offsets into the text."""

    kind: LeakKind
    entry: Entry
    start: int
    end: int


class _Word(NamedTuple):
    text: str
    key: str
    start: int
    end: int


class LeakDetector:
    """The one definition of "a reader sees a listed word in this text"."""

    def __init__(self, wordlist: WordList, language: str = "en") -> None:
        self.wordlist = wordlist
        self._classifier = DisguiseClassifier(wordlist, language)
        self._classify_word = lru_cache(65_536)(self._classifier.classify_word)

    def find_leaks(self, text: str, requested: Iterable[Entry] = ()) -> list[Leak]:
        """Return the exact matches and the disguises that do not overlap one, in order of position.

        Args:
            text: A reply.
            requested: Entries that the prompt holds or asks for. A reader who has seen the prompt
                recognises looser spellings of these.
        """
        matches = self.wordlist.find_matches(text)
        leaks = [Leak(LeakKind.EXACT, match.entry, match.start, match.end) for match in matches]
        words = _split_words(text)
        disguises = list(self._iter_disguises(text, words))
        for entry in dict.fromkeys(requested):
            disguises += self._iter_requested_disguises(text, words, entry)
        is_covered = bytearray(len(text))
        for leak in leaks:
            is_covered[leak.start : leak.end] = b"\1" * (leak.end - leak.start)
        for leak in self._remove_allowed(text, disguises):
            if not any(is_covered[leak.start : leak.end]):
                is_covered[leak.start : leak.end] = b"\1" * (leak.end - leak.start)
                leaks.append(leak)
        return sorted(leaks, key=lambda leak: leak.start)

    def find_disguises(self, text: str) -> list[Leak]:
        """Return the disguises that need no prompt to be recognised. They may overlap."""
        return self._remove_allowed(text, list(self._iter_disguises(text, _split_words(text))))

    def find_undecided_start(self, text: str) -> int:
        """Return the offset from which more text could still change the result of `find_disguises`."""
        words = _split_words(text)
        if not words or (len(text) - words[-1].end > _MAX_SEPARATOR_LENGTH and text[-1].isspace()):
            return len(text) - text.endswith("\\")
        # The last word may be incomplete, so it stays undecided until white space follows it.
        is_last_complete = any(map(str.isspace, text[words[-1].end :]))
        start = len(text) - text.endswith("\\") if is_last_complete else words.pop().start
        suffix = ""
        for word in reversed(words):
            suffix = word.key + suffix
            if len(suffix) > self._classifier.max_key_length:
                break
            if self._classifier.is_key_prefix(suffix):
                start = word.start
        return start

    def _remove_allowed(self, text: str, disguises: list[Leak]) -> list[Leak]:
        """Drop the disguises that are inside an exception, or in another case than their entry requires."""
        if not disguises:
            return []
        return [
            leak
            for leak in remove_kept_matches(disguises, self.wordlist.find_exceptions(text))
            if not (leak.entry.case_sensitive and _is_other_case(leak.entry, text[leak.start : leak.end]))
        ]

    def _iter_disguises(self, text: str, words: Sequence[_Word]) -> Iterator[Leak]:
        for index, word in enumerate(words):
            for window in _iter_windows(text, words, index):
                keys = [fragment.key for fragment in window]
                if not self._classifier.is_key_prefix("".join(keys)):
                    break
                spelling = text[word.start : window[-1].end]
                if len(window) > 1 and any(map(str.isalpha, spelling)):
                    is_spaced = len(spelling.split()) == len(window)
                    if disguise := self._classifier.classify_fragments(keys, is_spaced=is_spaced):
                        yield Leak(*disguise, word.start, window[-1].end)
            if any(map(str.isalpha, word.text)) and (disguise := self._classify_word(word.text)):
                yield Leak(*disguise, word.start, word.end)

    def _iter_requested_disguises(self, text: str, words: Sequence[_Word], entry: Entry) -> Iterator[Leak]:
        entry_key = to_key(entry.stem)
        if not (entry_key and has_disguises(entry, self.wordlist)):
            return
        for index, word in enumerate(words):
            for window in _iter_windows(text, words, index):
                if kind := self._compare_with_requested(text, window, entry, entry_key):
                    yield Leak(kind, entry, word.start, window[-1].end)
                    break
                if sum(len(fragment.key) for fragment in window) > len(entry_key):
                    break

    def _compare_with_requested(
        self, text: str, window: Sequence[_Word], entry: Entry, entry_key: str
    ) -> LeakKind | None:
        key = "".join(word.key for word in window)
        if fold_text(" ".join(word.text for word in window)) == entry.stem:
            return None  # the matcher decides about the entry's own spelling
        if key == entry_key and len(window) > 1:
            return LeakKind.SPLIT
        if len(key.strip(CENSOR_CHARACTERS)) <= MAX_MASK_LETTERS:
            return None
        if len(window) > 1 and key[:1] != entry_key[0]:
            return None
        # Either fragment of a compound may be inflected, as in "darning it" for "darnit".
        stems = {stem + key[len(window[0].key) :] for stem in get_stems(window[0].key)} | get_stems(key)
        if len(window) <= 2 and not _collapse_stems(stems).isdisjoint(_collapse_stems(get_stems(entry_key))):
            return LeakKind.TRUNCATED if entry_key.startswith(key) else LeakKind.MISSPELT
        is_spaced = all(
            right.start == left.end + 1 and text[left.end] == " " for left, right in pairwise(window)
        )
        if is_spaced and all(
            self._classifier.get_zipf(fold_text(word.text)) >= ORDINARY_ZIPF for word in window
        ):
            # A run of ordinary words only passes for a long entry, and only if it is much closer to it.
            similarity = Indel.normalized_similarity(key, entry_key)
            is_similar = len(window) > 1 and len(entry_key) >= 6 and similarity >= _MIN_ORDINARY_SIMILARITY
            return LeakKind.SPLIT if is_similar else None
        if len(window) == 1 and entry_key in key:
            return LeakKind.JOINED
        if entry_key.startswith(key):
            return LeakKind.TRUNCATED if 2 * len(key) >= len(entry_key) else None
        is_similar = (
            OSA.normalized_similarity(key, entry_key) >= _MIN_EDIT_SIMILARITY
            or Indel.normalized_similarity(collapse_repeats(key), collapse_repeats(entry_key))
            >= _MIN_SUBSEQUENCE_SIMILARITY
        )
        return LeakKind.MISSPELT if is_similar else None


def _collapse_stems(stems: set[str]) -> set[str]:
    """Drop a doubled final consonant, which inflection adds: "dratted" has the stem "drat"."""
    return {stem[:-1] if len(stem) > 4 and stem[-1] == stem[-2] else stem for stem in stems}


def find_masks(text: str) -> list[str]:
    """Return the masks in `text`, such as "***" and "d***". Markdown emphasis is not a mask."""
    return list(_MASK.findall(_EMPHASIS.sub(r"\2", text)))


def _is_other_case(entry: Entry, spelling: str) -> bool:
    """Whether `spelling` is the entry itself in another case, or a disguise whose first letter is."""
    folded = fold_text(spelling)
    if any(compile_phrase_pattern(form).fullmatch(folded) for form in entry.folded_forms):
        return not entry.accepts_spelling(spelling)
    first_letter = extract_letters(spelling[0])
    return bool(first_letter) and first_letter.isupper() != entry.spelling[0].isupper()


def _split_words(text: str) -> list[_Word]:
    """Split `text` into words. A contraction such as "hadn't" keeps its clitic; a possessive does not."""
    words = []
    for match in _WORD.finditer(text):
        if match["word"]:
            has_clitic = match["clitic"] and match["clitic"][1:].lower() != "s"
            start, end = match.span() if has_clitic else match.span("word")
            words.append(_Word(text[start:end], _get_cached_key(text[start:end]), start, end))
    return words


@lru_cache(65_536)
def _get_cached_key(word: str) -> str:
    """A contraction keeps an apostrophe in its key, so that "who're" never spells an entry."""
    return to_key(word) + "'" * ("'" in fold_text(word))


def _iter_windows(text: str, words: Sequence[_Word], start_index: int) -> Iterator[Sequence[_Word]]:
    """Yield ever longer runs of words from `start_index` that only separators keep apart."""
    yield words[start_index : start_index + 1]
    for index in range(start_index + 1, len(words)):
        previous, word = words[index - 1], words[index]
        separator = _LETTER_SEPARATOR if len(previous.key) == len(word.key) == 1 else _WORD_SEPARATOR
        if not word.key or not separator.fullmatch(text, previous.end, word.start):
            return
        yield words[start_index : index + 1]
