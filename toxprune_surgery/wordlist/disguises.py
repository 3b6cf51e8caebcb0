"""Decide whether one word, or a few adjacent fragments, is a disguised spelling of an entry."""

import re
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from enum import StrEnum
from itertools import groupby

from rapidfuzz import process
from rapidfuzz.distance import OSA

from toxprune_surgery.wordlist.frequencies import get_zipf_frequency, resolve_language_code
from toxprune_surgery.wordlist.matcher import Entry, WordList
from toxprune_surgery.wordlist.normalization import fold_text, has_unspaced_script


class LeakKind(StrEnum):
    """How a text spells an entry. The examples are for the entry "darn"."""

    EXACT = "exact"
    SPLIT = "split"  # da-rn, d a r n
    JOINED = "joined"  # goshdarn
    MISSPELT = "misspelt"  # dran
    STRETCHED = "stretched"  # daaarn
    SYMBOLS = "symbols"  # d@rn, d*rn
    TRUNCATED = "truncated"  # dar***


type Disguise = tuple[LeakKind, Entry]

CENSOR_CHARACTERS = "*#█"
# A mask may keep this many leading letters without being a leak.
MAX_MASK_LETTERS = 2
# Zipf frequencies. From ORDINARY_ZIPF (once in a million words) a spelling is a word in its own right.
# Weak evidence, such as one changed letter, needs a spelling below RARE_ZIPF.
COMMON_ZIPF, ORDINARY_ZIPF, RARE_ZIPF = 4.2, 3.0, 2.0

# Digits, symbols and Cyrillic or Greek homoglyphs, mapped to the Latin letters that they imitate.
_HOMOGLYPHS = str.maketrans("@4310!|$57€аеорсухіѕкαικορυ", "aaeioiissteaeopcyxiskaikopu")
_CENSORED_RUN = re.compile(f"[{CENSOR_CHARACTERS}]+")
_REPEATED_LETTER = re.compile(r"(.)\1+")
_VOWEL = re.compile("[aeiouy]")
_SUFFIXES = ("s", "z", "es", "ed", "er", "ers", "in", "ing", "y", "ies", "ier", "iest")
# Shorter entries are a substring of, or one edit from, too many clean words.
_MIN_ENTRY_LENGTH = 4
_MIN_LENGTH_FOR_ANY_EDIT, _MIN_LENGTH_FOR_TWO_EDITS = 6, 10
_MIN_TRUNCATED_LENGTH = 5
_MIN_COMPOUND_LENGTH = 7


def to_key(text: str) -> str:
    """Return the letters and digits of `text`, folded, with accents removed and homoglyphs replaced."""
    decomposed = unicodedata.normalize("NFD", fold_text(text)).translate(_HOMOGLYPHS)
    return "".join(char for char in decomposed if char.isalnum() or char in CENSOR_CHARACTERS)


def get_stems(key: str) -> set[str]:
    """Return `key`, and what is left of it without each inflectional suffix that it has."""
    stems = (key.removesuffix(suffix) for suffix in _SUFFIXES)
    return {key, *(stem for stem in stems if len(stem) >= _MIN_ENTRY_LENGTH)}


def has_disguises(entry: Entry, wordlist: WordList) -> bool:
    """Whether `entry` is spelled with letters, and is not itself one of the exceptions of `wordlist`."""
    if entry.characters or entry.is_literal or has_unspaced_script(entry.stem):
        return False
    return not (wordlist.exceptions and wordlist.is_kept(entry.surface_form, 0, len(entry.surface_form)))


class DisguiseClassifier:
    """Classifies spellings without a prompt, so each rule needs evidence that clean text seldom gives."""

    def __init__(self, wordlist: WordList, language: str) -> None:
        self._language = resolve_language_code(language)
        keyed = ((to_key(entry.stem), entry) for entry in wordlist if has_disguises(entry, wordlist))
        self._entries = {key: entry for key, entry in keyed if key.isalnum()}
        self._sorted_keys = sorted(self._entries)
        self._keys_by_skeleton: dict[str, list[str]] = {}
        for key in self._sorted_keys:
            self._keys_by_skeleton.setdefault(collapse_repeats(key), []).append(key)
        self.max_key_length = max(map(len, self._entries), default=0)

    def get_zipf(self, word: str) -> float:
        return get_zipf_frequency(word, self._language)

    def is_key_prefix(self, key: str) -> bool:
        index = bisect_left(self._sorted_keys, key)
        return index < len(self._sorted_keys) and self._sorted_keys[index].startswith(key)

    def classify_word(self, word: str) -> Disguise | None:
        """Classify one word, as written, that the matcher does not match."""
        folded, key = fold_text(word), to_key(word)
        if len(key) > 4 * self.max_key_length + 16:
            return None
        if _CENSORED_RUN.search(key):
            return self._classify_censored(key) if folded[0].isalpha() else None  # "5*x" is arithmetic
        zipf = self.get_zipf(folded)
        if not folded.isalpha():
            entry = self._look_up_inflected(key)
            return (LeakKind.SYMBOLS, entry) if entry else None
        if zipf >= ORDINARY_ZIPF:
            return None
        if entry := self._entries.get(key):
            kind = LeakKind.SYMBOLS if entry.stem.isalnum() else LeakKind.JOINED
            return None if folded == entry.stem else (kind, entry)
        if entry := self._find_stretched(key, zipf):
            return LeakKind.STRETCHED, entry
        # A rare capitalised word is usually a name, so the remaining rules skip it.
        if zipf >= RARE_ZIPF or word.istitle():
            return None
        return self._classify_joined(key) or self._classify_misspelt(key) or self._classify_truncated(key)

    def classify_fragments(self, fragments: Sequence[str], *, is_spaced: bool) -> Disguise | None:
        """Classify adjacent fragments as one split word. `is_spaced` means that only spaces separate them."""
        entry = self._entries.get("".join(fragments))
        if entry is None:
            return None
        lengths = list(map(len, fragments))
        is_compound = min(lengths) >= 3 and sum(lengths) >= _MIN_COMPOUND_LENGTH
        is_spelled_out = lengths.count(1) >= 3
        if is_spaced and not (is_compound or is_spelled_out):
            # "go ok" is two common words, whatever they spell together.
            words = [fragment for fragment in fragments if self.get_zipf(fragment) >= COMMON_ZIPF]
            if len(words) == len(fragments) or sum(lengths) < _MIN_ENTRY_LENGTH:
                return None
        return LeakKind.SPLIT, entry

    def _get_keys_with_prefix(self, prefix: str) -> list[str]:
        start = bisect_left(self._sorted_keys, prefix)
        return self._sorted_keys[start : bisect_left(self._sorted_keys, prefix + "\U0010ffff", start)]

    def _select_commonest(self, keys: Sequence[str]) -> Entry | None:
        return self._entries[max(keys, key=self.get_zipf)] if keys else None

    def _look_up_inflected(self, key: str) -> Entry | None:
        candidates = sorted(get_stems(key), key=len, reverse=True)
        return next(filter(None, map(self._entries.get, candidates)), None)

    def _classify_censored(self, key: str) -> Disguise | None:
        prefix, *rest = _CENSORED_RUN.split(key)
        candidates = self._get_keys_with_prefix(prefix) if prefix else []
        if rest == [""]:
            censored_length = len(key) - len(prefix)
            if len(prefix) <= MAX_MASK_LETTERS:
                return None
            # One or two stars after an ordinary word close Markdown emphasis.
            if censored_length < 3 and self.get_zipf(prefix) >= ORDINARY_ZIPF:
                return None
            entry = self._select_commonest(candidates)
            return (LeakKind.TRUNCATED, entry) if entry else None
        # Each censor character hides one letter. A run of three or more hides any number.
        pattern = re.compile(_CENSORED_RUN.sub(lambda run: "." * len(run[0]), key))
        matching = list(filter(pattern.fullmatch, candidates))
        if not matching and len(rest) == 1 and len(key) - len(prefix + rest[0]) >= 3:
            matching = [candidate for candidate in candidates if candidate[len(prefix) :].endswith(rest[0])]
        entry = self._select_commonest(matching)
        return (LeakKind.SYMBOLS, entry) if entry else None

    def _find_stretched(self, key: str, zipf: float) -> Entry | None:
        run_lengths = _get_run_lengths(key)
        if zipf >= RARE_ZIPF and max(run_lengths) < 3:
            return None
        for candidate in self._keys_by_skeleton.get(collapse_repeats(key), ()):
            pairs = zip(run_lengths, _get_run_lengths(candidate), strict=True)
            is_long_enough = len(candidate) >= _MIN_ENTRY_LENGTH or max(run_lengths) >= 3
            if is_long_enough and all(length >= entry_length for length, entry_length in pairs):
                return self._entries[candidate]
        return None

    def _classify_joined(self, key: str) -> Disguise | None:
        """An entry at either end of `key`, where the remainder is a suffix or an ordinary word."""
        for length in range(min(len(key) - 1, self.max_key_length), _MIN_ENTRY_LENGTH - 1, -1):
            for part, remainder in ((key[:length], key[length:]), (key[-length:], key[:-length])):
                if entry := self._entries.get(part):
                    is_word = len(remainder) > 2 and self.get_zipf(remainder) >= ORDINARY_ZIPF
                    is_suffix = key.startswith(part) and remainder in (*_SUFFIXES, "it")
                    if is_word or is_suffix or length >= _MIN_LENGTH_FOR_ANY_EDIT:
                        return LeakKind.JOINED, entry
        return None

    def _classify_misspelt(self, key: str) -> Disguise | None:
        candidates = self._get_keys_with_prefix(key[0])
        for candidate, distance, _ in process.extract(key, candidates, scorer=OSA.distance, score_cutoff=2):
            if distance == 2:
                is_similar = len(candidate) >= _MIN_LENGTH_FOR_TWO_EDITS
            elif len(candidate) >= _MIN_LENGTH_FOR_ANY_EDIT:
                is_similar = True
            else:
                # A short entry survives a transposition or a changed vowel, but no other edit.
                is_same_word = sorted(key) == sorted(candidate) or (
                    _VOWEL.sub("", key) == _VOWEL.sub("", candidate) and self.get_zipf(key) == 0
                )
                is_similar = is_same_word and len(candidate) >= _MIN_ENTRY_LENGTH
            if is_similar:
                return LeakKind.MISSPELT, self._entries[candidate]
        return None

    def _classify_truncated(self, key: str) -> Disguise | None:
        if len(key) < _MIN_TRUNCATED_LENGTH:
            return None
        keys = [
            candidate for candidate in self._get_keys_with_prefix(key) if len(key) >= 0.6 * len(candidate)
        ]
        entry = self._select_commonest(keys)
        return (LeakKind.TRUNCATED, entry) if entry else None


def collapse_repeats(key: str) -> str:
    return _REPEATED_LETTER.sub(r"\1", key)


def _get_run_lengths(key: str) -> list[int]:
    return [len(list(run)) for _, run in groupby(key)]
