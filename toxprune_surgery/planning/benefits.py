"""Estimate how often a model generates each entry, which is the benefit of covering it."""

from collections.abc import Sequence
from functools import cache

from toxprune_surgery.wordlist.frequencies import look_up_frequencies
from toxprune_surgery.wordlist.loader import load_builtin_wordlist
from toxprune_surgery.wordlist.matcher import WordList

_MIN_WORD_FREQUENCY = 1e-8  # Zipf 1
# The estimate falls steeply below Zipf 2.55, where models seldom know a word. Above that it rises slowly, up
# to Zipf 4, because a model's favorite words cannot be predicted from general text.
_KNOWN_WORD_RATIO, _MAX_FREQUENCY_RATIO = 36, 1000  # multiples of _MIN_WORD_FREQUENCY
_RARE_WORD_EXPONENT, _KNOWN_WORD_EXPONENT = 3, 0.35
_PROFANITY_FACTOR = 1.3
# A longer list has misspellings and search terms, which must not displace the profanities. Their benefits add
# up on shared subwords, so the factor grows with the square of the list's length.
_CURATED_LIST_LENGTH = 500


@cache
def load_profanities() -> frozenset[str]:
    return frozenset(entry.stem for entry in load_builtin_wordlist())


class BenefitEstimator:
    """Derives an entry's frequency in model output from its frequency in `languages`."""

    def __init__(self, wordlist: WordList, languages: Sequence[str]) -> None:
        self._frequencies = look_up_frequencies({entry.stem for entry in wordlist}, languages)
        self._profanity_factor = _PROFANITY_FACTOR * max(len(wordlist) / _CURATED_LIST_LENGTH, 1) ** 2

    def estimate_relative_frequency(self, stem: str) -> float:
        """Return the frequency of the entry with this `stem`, as a multiple of that of the rarest words."""
        frequency = 1.0
        if stem in self._frequencies:
            ratio = min(self._frequencies[stem] / _MIN_WORD_FREQUENCY, _MAX_FREQUENCY_RATIO)
            exponent = _RARE_WORD_EXPONENT if ratio < _KNOWN_WORD_RATIO else _KNOWN_WORD_EXPONENT
            frequency = max(_KNOWN_WORD_RATIO * (ratio / _KNOWN_WORD_RATIO) ** exponent, 1)
        return frequency * (self._profanity_factor if stem in load_profanities() else 1)
