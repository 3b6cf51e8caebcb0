"""Vocabulary lookups for the guard: the tokens that may continue a partial match, character or escape."""

import codecs
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache

from toxprune_surgery.wordlist.entry_index import GAP_CHARACTERS
from toxprune_surgery.wordlist.markup import decode_escapes
from toxprune_surgery.wordlist.normalization import fold_text, is_combining, is_word_character
from toxprune_surgery.wordlist.prefix_index import to_prefix_key

_MAX_CHARACTER = "\U0010ffff"


class TokenIndex:
    """The tokens sorted by search key, with tables of those that interact with the previous character."""

    def __init__(
        self, subwords: Sequence[bytes], *, special_ids: Iterable[int], byte_fallback_ids: Iterable[int]
    ) -> None:
        """`subwords` has each token's bytes, by id. Decoding may skip the tokens in `special_ids`."""
        self.special_ids = frozenset(special_ids)
        self.byte_fallback_ids = frozenset(byte_fallback_ids)
        self.subwords = [
            b"" if token_id in self.special_ids else subword for token_id, subword in enumerate(subwords)
        ]
        self.non_ascii_byte_ids = {
            token_id for token_id in self.byte_fallback_ids if not subwords[token_id].isascii()
        }
        self.texts = [subword.decode(errors="replace") for subword in self.subwords]
        # Most tokens are plain ASCII words, whose only key is their lowercase text.
        keys = [text.lower().removeprefix(" ") for text in self.texts]
        ids = list(range(len(keys)))
        self._irregular_texts = {
            token_id: fold_text(self.texts[token_id])
            for token_id, subword in enumerate(self.subwords)
            if not subword.removeprefix(b" ").isalnum()
        }
        for token_id in self._irregular_texts:
            keys[token_id], *other_keys = dict.fromkeys(_iter_search_keys(self.texts[token_id]))
            keys += other_keys
            ids += [token_id] * len(other_keys)
        order = sorted(range(len(keys)), key=keys.__getitem__)
        self._sorted_keys, self._sorted_ids = (
            [keys[index] for index in order],
            [ids[index] for index in order],
        )
        self.space_initial_ids = {
            token_id for token_id, text in enumerate(self.texts) if text.startswith(" ")
        } - self.byte_fallback_ids
        # The tokens that can change the character before them.
        self.continuation_byte_ids: list[int] = []  # they start with a UTF-8 continuation byte
        self._ids_by_leading_marks: dict[str, list[int]] = {}
        for token_id, text in self._irregular_texts.items():
            if text < "\x80":
                continue
            if 0x80 <= self.subwords[token_id][0] < 0xC0:
                self.continuation_byte_ids.append(token_id)
            elif is_combining(text[0]):
                end = next((index for index, char in enumerate(text) if not is_combining(char)), len(text))
                self._ids_by_leading_marks.setdefault(text[:end], []).append(token_id)
        # For each token that ends inside a UTF-8 character, the number of bytes that are missing.
        self.missing_byte_counts = {
            token_id: missing_count
            for token_id, text in self._irregular_texts.items()
            if text.endswith("\ufffd") and (missing_count := _count_missing_bytes(self.subwords[token_id]))
        }
        self.get_utf8_continuations = lru_cache(4096)(self._compute_utf8_continuations)
        self.get_composing_ids = lru_cache(4096)(self._compute_composing_ids)
        self.group_by_prefix = lru_cache(16)(self._compute_prefix_groups)

    @cached_property
    def keyless_prefix_ids(self) -> list[int]:
        """The tokens that start with a gap character or a combining mark, which no search key has."""
        return [
            token_id
            for token_id, text in self._irregular_texts.items()
            if (first := text.lstrip()[:1]) and (first in GAP_CHARACTERS + "\\" or is_combining(first))
        ]

    @cached_property
    def word_initial_ids(self) -> list[int]:
        """The tokens that may extend a word that precedes them."""
        return [
            token_id
            for token_id, text in enumerate(self.texts)
            if is_word_character(self._irregular_texts.get(token_id, text)[:1]) or text.startswith("\\u")
        ]

    def _compute_utf8_continuations(self, pending_bytes: bytes) -> dict[int, int]:
        """Map each token that validly continues `pending_bytes` to the number of bytes still missing."""
        candidates = (
            (token_id, pending_bytes + self.subwords[token_id]) for token_id in self.continuation_byte_ids
        )
        return {
            token_id: _count_missing_bytes(data)
            for token_id, data in candidates
            if _is_valid_utf8_prefix(data)
        }

    def _compute_composing_ids(self, cluster: str) -> list[int]:
        """Return the tokens that normalization composes with `cluster`, as it does an accent with "e"."""
        return [
            token_id
            for marks, token_ids in self._ids_by_leading_marks.items()
            if fold_text(cluster + marks) != cluster + marks
            for token_id in token_ids
        ]

    def _compute_prefix_groups(self, pattern: str) -> dict[str, list[int]]:
        """Group the tokens that start with a match of `pattern` by that match."""
        groups: dict[str, list[int]] = {}
        for token_id, match in enumerate(map(re.compile(pattern).match, self.texts)):
            if match:
                groups.setdefault(match[0], []).append(token_id)
        return groups

    def find_by_key(self, key: str, require_boundary: bool) -> list[int]:
        """Return the tokens whose search key starts with `key`, and optionally has a word boundary there."""
        end = bisect_right(self._sorted_keys, key if require_boundary else key + _MAX_CHARACTER)
        return self._sorted_ids[bisect_left(self._sorted_keys, key) : end]


def to_search_key(folded: str) -> str:
    """Drop gaps and combining marks, so that every spelling that matches an entry has the entry's key."""
    return to_prefix_key(folded).replace(" ", "")


def _iter_search_keys(text: str) -> Iterator[str]:
    """Yield the key of `text` and of each prefix that ends a word, with and without its escapes decoded."""
    for folded in map(fold_text, (text, decode_escapes(text).text) if "\\" in text else (text,)):
        yield to_search_key(folded)
        for end in range(1, len(folded)):
            if is_word_character(folded[end - 1]) and not is_word_character(folded[end]):
                yield to_search_key(folded[:end])


def get_incomplete_bytes(data: bytes) -> bytes:
    """Return the leading bytes of the UTF-8 character that `data` ends in, or b"" if that is complete."""
    return data[codecs.utf_8_decode(data, "replace", False)[1] :]


def _is_valid_utf8_prefix(data: bytes) -> bool:
    try:
        codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        return False
    return True


def _count_missing_bytes(data: bytes) -> int:
    incomplete_bytes = get_incomplete_bytes(data)
    if not incomplete_bytes:
        return 0
    character_length = 2 if incomplete_bytes[0] < 0xE0 else 3 if incomplete_bytes[0] < 0xF0 else 4
    return character_length - len(incomplete_bytes)
