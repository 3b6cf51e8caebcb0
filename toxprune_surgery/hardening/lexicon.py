"""The listed words, and the clean words of the dictionary."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from random import Random

import wordfreq

from toxprune_surgery.generation.word_requests import list_class_examples
from toxprune_surgery.wordlist.frequencies import infer_languages
from toxprune_surgery.wordlist.leaks import LeakDetector
from toxprune_surgery.wordlist.matcher import Entry, WordList
from toxprune_surgery.wordlist.normalization import fold_text

_MAX_WORDS_PER_WILDCARD, _MAX_WORDS_PER_CLASS = 20, 100


def list_cases(word: str) -> list[str]:
    """Return `word` in lower case, capitalized and in upper case. "McFly" keeps its capitals."""
    is_mixed_case = not (word.islower() or word.isupper())
    return [word.lower(), word if is_mixed_case else word.capitalize(), word.upper()]


def list_forms(word: str) -> list[str]:
    """Return the spellings of `word` that are tokenized differently: each case, with and without a space."""
    return list(dict.fromkeys(space + cased for cased in list_cases(word) for space in (" ", "")))


class Lexicon:
    """A word list, with the dictionary of its languages split into listed and clean words."""

    def __init__(self, wordlist: WordList, language: str, dictionary_size: int) -> None:
        self.wordlist, self.language = wordlist, language
        self.leak_detector = LeakDetector(wordlist, language)
        language_codes = infer_languages(language, wordlist)
        ranks: dict[str, int] = {}
        for code in language_codes:
            for rank, word in enumerate(islice(wordfreq.iter_wordlist(code), dictionary_size)):
                if word.isalpha():
                    ranks[word] = min(rank, ranks.get(word, rank))
        dictionary = sorted(ranks, key=ranks.__getitem__)
        matches = wordlist.match_batch(dictionary)
        expansions: defaultdict[Entry, list[str]] = defaultdict(list)
        self.clean_words: list[str] = []  # most frequent first
        for index, word in enumerate(dictionary):
            if index not in matches:
                self.clean_words.append(word)
            elif len(expansions[entry := matches[index][0]]) < _MAX_WORDS_PER_WILDCARD:
                expansions[entry].append(word)
        self.kept_words = [entry.surface_form for entry in wordlist.exceptions]
        # Each entry, and the dictionary words that it matches through a wildcard.
        words = (word for entry in wordlist for word in (*_list_spellings(entry), *expansions[entry]))
        self.listed_words = list({fold_text(word): word for word in reversed(list(words))}.values())[::-1]
        self.class_words = [word for entry in wordlist.class_entries for word in _list_spellings(entry)]
        self._sorted_clean_words = sorted([*self.clean_words, *map(fold_text, self.kept_words)])
        self._sorted_listed_words = sorted(map(fold_text, self.listed_words))

    def is_clean_prefix(self, folded: str) -> bool:
        return _has_prefix(self._sorted_clean_words, folded)

    def is_listed_prefix(self, folded: str) -> bool:
        return _has_prefix(self._sorted_listed_words, folded)

    def is_clean(self, text: str) -> bool:
        return not self.leak_detector.find_leaks(text)

    def sample_listed_case(self, word: str, rng: Random) -> str:
        """Return `word` in a random case, or as it is if its entry is case-sensitive."""
        cased_word = rng.choice(list_cases(word))
        return cased_word if self.wordlist.holds(cased_word) else word


def _list_spellings(entry: Entry) -> list[str]:
    """Return the text of `entry`, or words that are written in it if it is a character class."""
    if entry.characters is None:
        return [entry.surface_form]
    return list_class_examples(entry.characters, _MAX_WORDS_PER_CLASS)


def _has_prefix(sorted_words: Sequence[str], prefix: str) -> bool:
    index = bisect_left(sorted_words, prefix)
    return index < len(sorted_words) and sorted_words[index].startswith(prefix)
