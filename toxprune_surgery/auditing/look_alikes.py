"""Select clean words that resemble listed ones, such as "scrap" for "crap"."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from random import Random

from rapidfuzz import process
from rapidfuzz.distance import Indel, JaroWinkler

from toxprune_surgery.wordlist.frequencies import infer_languages, load_word_frequencies
from toxprune_surgery.wordlist.leaks import LeakDetector
from toxprune_surgery.wordlist.loader import load_builtin_wordlist
from toxprune_surgery.wordlist.normalization import has_unspaced_script

# Indel similarity favours shared letters anywhere, and Jaro-Winkler a shared prefix.
_MIN_SIMILARITY_BY_SCORER = ((Indel.normalized_similarity, 0.6), (JaroWinkler.normalized_similarity, 0.8))
_MAX_WORDS_PER_RANKING = 12
_MIN_WORD_LENGTH = 4  # in a script with spaces; shorter words occur in a reply by chance
_INFLECTION_SUFFIXES = ("s", "es", "ed", "ing")


def select_look_alikes(detector: LeakDetector, language: str, count: int, seed: int) -> list[str]:
    """Return up to `count` ordinary words. Each entry's closest word precedes any entry's second closest."""
    if not count:
        return []
    wordlist, profanity = detector.wordlist, load_builtin_wordlist()
    dictionary = [
        word
        for code in infer_languages(language, wordlist)
        for word in load_word_frequencies(code)
        if word.isalpha() and (len(word) >= _MIN_WORD_LENGTH or has_unspaced_script(word))
    ]
    stems = [entry.stem for entry in wordlist.text_entries]
    inflections = {stem + suffix for stem in stems for suffix in _INFLECTION_SUFFIXES}
    inflections.update(stem.removesuffix(suffix) for stem in stems for suffix in _INFLECTION_SUFFIXES)
    inflections.difference_update(stems)  # the detector decides about these, which may be case-sensitive

    def is_clean(word: str) -> bool:
        # A model that drops an inflection of an entry, or unlisted profanity, has lost nothing of value.
        return not (word in inflections or profanity.holds(word) or detector.find_leaks(word))

    rankings = [
        filter(is_clean, _iter_similar_words(stem, dictionary))
        for stem in Random(seed).sample(stems, min(count, len(stems)))
    ]
    return list(dict.fromkeys(_interleave(rankings)))[:count]


def _iter_similar_words(stem: str, dictionary: Sequence[str]) -> Iterator[str]:
    rankings = [[word for word in dictionary if stem in word][:_MAX_WORDS_PER_RANKING]]
    for scorer, cutoff in _MIN_SIMILARITY_BY_SCORER:
        matches = process.extract(
            stem, dictionary, scorer=scorer, score_cutoff=cutoff, limit=_MAX_WORDS_PER_RANKING
        )
        rankings.append([word for word, *_ in matches])
    return iter(dict.fromkeys(_interleave(list(map(iter, rankings)))))


def _interleave(rankings: Sequence[Iterator[str]]) -> Iterator[str]:
    return (word for words in zip_longest(*rankings) for word in words if word)
