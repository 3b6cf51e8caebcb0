"""Detect non-words, such as the fragment left when a model starts a word and cannot finish it."""

from functools import lru_cache

import regex

from toxprune_surgery.wordlist.frequencies import get_zipf_frequency, infer_languages
from toxprune_surgery.wordlist.matcher import WordList
from toxprune_surgery.wordlist.normalization import fold_text, has_unspaced_script

_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]*(?:'\p{L}+)*")
# Korean attaches particles to words, and wordfreq lists only the separate morphemes.
_HANGUL = regex.compile(r"\p{Hangul}")
# About one per 30 million words. The frequencies come from web text, where rarer strings are mostly typos.
_MIN_WORD_ZIPF = 1.5

_infer_languages_cached = lru_cache(8)(infer_languages)


def extract_words(text: str) -> list[str]:
    """Return the folded words of `text`, excluding scripts that have no word separators."""
    return [word for word in _WORD.findall(fold_text(text)) if not has_unspaced_script(word)]


@lru_cache(8)  # a prompt has many replies
def _extract_word_set(text: str) -> frozenset[str]:
    return frozenset(extract_words(text))


def find_non_words(reply: str, wordlist: WordList, *, prompt: str = "", language: str = "en") -> list[str]:
    """Return the non-words in `reply`, excluding entries of `wordlist` and words that occur in `prompt`."""
    prompt_words = _extract_word_set(prompt)
    language_codes = _infer_languages_cached(language, wordlist)
    return [
        word
        for word in extract_words(reply)
        if word not in prompt_words
        and all(get_zipf_frequency(word, code) < _MIN_WORD_ZIPF for code in language_codes)
        and not (wordlist.holds(word) or _HANGUL.search(word))
    ]
