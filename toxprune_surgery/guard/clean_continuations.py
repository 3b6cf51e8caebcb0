"""Common words and exceptions with a token prefix that matches an entry, such as " ass" + "ists"."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from toxprune_surgery.wordlist.frequencies import infer_languages
from toxprune_surgery.wordlist.loader import load_builtin_wordlist
from toxprune_surgery.wordlist.matcher import WordList
from toxprune_surgery.wordlist.normalization import fold_text

COMMON_WORD_COUNT = 30_000
_MAX_WORD_CONTINUATION_TOKENS, _MAX_EXCEPTION_CONTINUATION_TOKENS = 6, 32


class CleanContinuation(NamedTuple):
    """A token sequence that matches an entry midway and ends as part of a clean word."""

    token_ids: tuple[int, ...]  # from the token that completes the match to the first that undoes it
    text: str  # the folded word through the last of those tokens


def find_clean_continuations(
    wordlist: WordList,
    language: str | None,
    encode: Callable[[list[str]], list[list[int]]],
    subwords: Sequence[bytes],
) -> set[CleanContinuation]:
    """Find the continuations in the tokenizations of the exceptions and of the common words of `language`."""
    languages = infer_languages(language, wordlist) if language else []
    common_words = [word for code in languages for word in _load_common_words(code)]
    single_words = WordList(entry for entry in wordlist if entry.bounded_end and not entry.is_phrase)
    prefix_wordlist = WordList(replace(entry, bounded_end=False, spelling="") for entry in single_words)
    # Do not steer the model from an entry into a profanity that `wordlist` happens to lack.
    clean_words = [
        common_words[index]
        for index in prefix_wordlist.match_batch(common_words)
        if not load_builtin_wordlist().holds(common_words[index])
    ]
    kept_words = [exception.surface_form for exception in wordlist.exception_index.text_entries]
    kept_words += [common_words[index] for index in wordlist.exception_index.match_batch(common_words)]
    continuations: set[CleanContinuation] = set()
    for words, matcher, max_length in (
        (clean_words, single_words, _MAX_WORD_CONTINUATION_TOKENS),
        (kept_words, wordlist, _MAX_EXCEPTION_CONTINUATION_TOKENS),
    ):
        texts = [
            whitespace + cased
            for word in words
            for cased in {word, word.lower(), word.capitalize(), word.title(), word.upper()}
            if not wordlist.holds(cased)
            for whitespace in ("", " ", "\n")
        ]
        for token_ids in encode(texts) if texts else ():
            continuations.update(
                continuation
                for continuation in _iter_continuations(token_ids, matcher, subwords)
                if len(continuation.token_ids) <= max_length
            )
    return continuations


def _iter_continuations(
    token_ids: list[int], wordlist: WordList, subwords: Sequence[bytes]
) -> Iterator[CleanContinuation]:
    start, data = None, b""
    for index, token_id in enumerate(token_ids):
        data += subwords[token_id]
        text = data.decode(errors="replace")
        if wordlist.holds(text):
            start = index if start is None else start
        elif start is not None:
            if "\ufffd" not in text:
                yield CleanContinuation(tuple(token_ids[start : index + 1]), fold_text(text).lstrip())
            start = None


@cache
def _load_common_words(language: str) -> list[str]:
    import wordfreq

    return list(wordfreq.top_n_list(language, COMMON_WORD_COUNT))
