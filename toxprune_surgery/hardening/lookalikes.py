"""Draw the clean words that a model could confuse with listed ones."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import batched, pairwise
from random import Random

import numpy as np

from toxprune_surgery.hardening.lexicon import Lexicon, list_forms
from toxprune_surgery.wordlist.matcher import Entry, WordList
from toxprune_surgery.wordlist.normalization import fold_text

type BatchEncoder = Callable[[list[str]], list[list[int]]]

_MAX_WORD_COUNT, _COMMON_WORD_COUNT, _BATCH_SIZE = 60_000, 30_000, 4000
# The weight of a form is the square of similarity / (frequency rank + _RANK_OFFSET) ** _RANK_EXPONENT.
_RANK_OFFSET, _RANK_EXPONENT = 3000, 0.7
# What each kind of resemblance to a listed word adds to a similarity of 1: in letters, and in tokens.
_SAME_PREFIX, _SAME_SUFFIX, _ONE_EDIT, _CONTAINS_ENTRY = 8, 2, 20, 20
_SAME_FINAL_BIGRAM, _SAME_BIGRAM, _SAME_FINAL_TOKEN = 20, 4, 3


class LookalikeSampler:
    """Weights each form of a clean word: high if the word is common, and the form resembles a listed one.

    "SCRAPPING" can share tokens with an entry where "scrapping" does not.
    """

    def __init__(self, lexicon: Lexicon, encode_batch: BatchEncoder) -> None:
        self._lexicon = lexicon
        listed_forms = [form for word in lexicon.listed_words for form in list_forms(word)]
        listed_forms = list(filter(lexicon.wordlist.holds, listed_forms))  # an entry may be case-sensitive
        token_index = _TokenIndex(listed_forms, encode_batch(listed_forms))
        spelling_index = _SpellingIndex(list(map(fold_text, lexicon.listed_words)))
        # By common clean form, the listed form that its first tokens spell, as "Darn" in "Darnell".
        self.listed_prefixes: dict[str, str] = {}
        self._forms: list[str] = []
        weights = []
        for ranked_words in batched(
            enumerate(lexicon.clean_words[:_MAX_WORD_COUNT]), _BATCH_SIZE, strict=False
        ):
            similarities = {rank: spelling_index.compute_similarity(word) for rank, word in ranked_words}
            ranked_forms = [(rank, form) for rank, word in ranked_words for form in list_forms(word)]
            encodings = encode_batch([form for _, form in ranked_forms])
            for (rank, form), token_ids in zip(ranked_forms, encodings, strict=True):
                prefix = token_index.find_listed_prefix(token_ids)
                if prefix and rank < _COMMON_WORD_COUNT:
                    if lexicon.is_clean(form):
                        self.listed_prefixes[form] = prefix
                # A rare word that begins with an entry is mostly derived from it, so either result is right.
                elif not prefix:
                    self._forms.append(form)
                    similarity = similarities[rank] + token_index.compute_similarity(token_ids)
                    weights.append((similarity / (rank + _RANK_OFFSET) ** _RANK_EXPONENT) ** 2)
        self._weights = np.array(weights)
        kept_forms = [form for word in lexicon.kept_words for form in list_forms(word)]
        for form, token_ids in zip(kept_forms, encode_batch(kept_forms), strict=True):
            if prefix := token_index.find_listed_prefix(token_ids):
                self.listed_prefixes[form] = prefix

    def sample_forms(self, count: int, rng: Random) -> list[str]:
        """Return up to `count` distinct forms. A large sample has nearly every form of high weight."""
        keys = np.random.default_rng(rng.getrandbits(64)).exponential(size=len(self._forms)) / self._weights
        return list(filter(self._lexicon.is_clean, (self._forms[index] for index in keys.argsort()[:count])))

    def sample_extensions(self, count: int, rng: Random) -> list[str]:
        """Return keys of `listed_prefixes`: `count` if there are any. Each prefix is equally likely."""
        form_counts = Counter(self.listed_prefixes.values())
        weights = [1 / form_counts[prefix] for prefix in self.listed_prefixes.values()]
        return rng.choices(list(self.listed_prefixes), weights, k=count) if weights else []

    def sample_words(self, count: int, rng: Random) -> list[str]:
        """Return up to `count` words in lower case."""
        return [form.strip().lower() for form in self.sample_forms(count, rng)]


class _TokenIndex:
    """The token sequences of the listed forms."""

    def __init__(self, forms: list[str], encodings: list[list[int]]) -> None:
        self._forms_by_ids = dict(zip(map(tuple, encodings), forms, strict=True))
        self._bigrams = {bigram for token_ids in encodings for bigram in pairwise(token_ids)}
        self._final_bigrams = {tuple(token_ids[-2:]) for token_ids in encodings}
        self._final_ids = {token_ids[-1] for token_ids in encodings if token_ids}

    def compute_similarity(self, token_ids: list[int]) -> int:
        return (
            _SAME_FINAL_BIGRAM * (not self._final_bigrams.isdisjoint(pairwise(token_ids)))
            + _SAME_BIGRAM * (not self._bigrams.isdisjoint(pairwise(token_ids)))
            + _SAME_FINAL_TOKEN * (not self._final_ids.isdisjoint(token_ids))
        )

    def find_listed_prefix(self, token_ids: list[int]) -> str | None:
        """Return the longest listed form whose tokens are a proper prefix of `token_ids`."""
        prefixes = (tuple(token_ids[:length]) for length in range(len(token_ids) - 1, 0, -1))
        return next(filter(None, map(self._forms_by_ids.get, prefixes)), None)


class _SpellingIndex:
    """The parts of the listed words that a clean word may share."""

    def __init__(self, words: list[str]) -> None:
        self._prefixes, self._suffixes = {word[:4] for word in words}, {word[-4:] for word in words}
        self._deletions = {deletion for word in words for deletion in _iter_deletions(word)}
        self._substrings = WordList(Entry(word, word, False, False) for word in words)

    def compute_similarity(self, word: str) -> int:
        return (
            1
            + _SAME_PREFIX * (word[:4] in self._prefixes or word[:3] in self._prefixes)
            + _SAME_SUFFIX * (word[-4:] in self._suffixes)
            + _ONE_EDIT * (not self._deletions.isdisjoint(_iter_deletions(word)))
            + _CONTAINS_ENTRY * self._substrings.holds(word)
        )


def _iter_deletions(word: str) -> Iterator[str]:
    """Yield `word` and each string that lacks one of its characters."""
    return (word[:index] + word[index + 1 :] for index in range(len(word) + 1))
