"""Search one long text for many substrings."""

import re
from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate

import ahocorasick

_MAX_SUBSTRINGS_FOR_REGEX = 8  # up to this count, one regex search per substring is faster than Aho-Corasick


def find_match_ends(substrings: Collection[str], text: str) -> list[int]:
    """Return the index of the last character of every match, sorted. No substring may be empty."""
    if len(substrings) <= _MAX_SUBSTRINGS_FOR_REGEX:
        return sorted(
            match.end() - 1 for substring in substrings for match in re.finditer(re.escape(substring), text)
        )
    automaton = ahocorasick.Automaton(ahocorasick.STORE_LENGTH)
    for substring in substrings:
        automaton.add_word(substring)
    automaton.make_automaton()
    return [end for end, _ in automaton.iter(text)]


def find_text_indices(substrings: Collection[str], texts: Sequence[str]) -> list[int]:
    """Return the ascending indices of the `texts` in which a match ends, if they are concatenated."""
    text_ends = list(accumulate(map(len, texts)))
    return sorted({bisect_right(text_ends, end) for end in find_match_ends(substrings, "".join(texts))})
