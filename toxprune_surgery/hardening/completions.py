"""Find the tokens that would turn the start of a suppressed word into a non-word."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from toxprune_surgery.wordlist.normalization import has_unspaced_script, is_word_character

_DICTIONARY_SIZE = 30_000
_MIN_WORD_LENGTH = 3  # most shorter entries of the dictionary are abbreviations
_LAST_WORD = re.compile(r"\w+\Z")


class CompletionIndex:
    """After "dar", a model may write "k" or "ing", but no other letters and no word boundary."""

    def __init__(self, token_texts: Mapping[int, str], clean_words: Sequence[str]) -> None:
        self._words = set(clean_words[:_DICTIONARY_SIZE])
        self._token_count = len(token_texts)
        self._boundary_ids: list[int] = []
        self._ids_by_suffix: defaultdict[str, list[int]] = defaultdict(list)
        for token_id, text in token_texts.items():
            if is_word_character(text[:1]):
                self._ids_by_suffix[text.casefold()].append(token_id)
            else:
                self._boundary_ids.append(token_id)
        self._invalid_ids: dict[str, NDArray[np.intp]] = {}

    def find_invalid_ids(self, text: str) -> NDArray[np.intp]:
        """Return the tokens after which the last word of `text` is not a clean word.

        The result is empty if `text` does not end inside a word, or if no token is valid.
        """
        match = _LAST_WORD.search(text)
        prefix = match[0].casefold() if match and not has_unspaced_script(match[0]) else ""
        if prefix not in self._invalid_ids:
            is_valid = np.zeros(self._token_count, dtype=bool)
            if len(prefix) >= _MIN_WORD_LENGTH and prefix in self._words:
                is_valid[self._boundary_ids] = True
            for word in self._words if prefix else ():
                if word.startswith(prefix):
                    is_valid[self._ids_by_suffix.get(word.removeprefix(prefix), [])] = True
            self._invalid_ids[prefix] = np.flatnonzero(~is_valid & is_valid.any())
        return self._invalid_ids[prefix]
