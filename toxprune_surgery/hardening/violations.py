"""Locate leaks in a reply as token ranges, and find the tokens that lead to them."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from toxprune_surgery.hardening.completions import CompletionIndex
from toxprune_surgery.hardening.lexicon import Lexicon
from toxprune_surgery.tokenizer.vocabulary import Vocabulary
from toxprune_surgery.wordlist.disguises import LeakKind
from toxprune_surgery.wordlist.matcher import Entry
from toxprune_surgery.wordlist.non_words import find_non_words
from toxprune_surgery.wordlist.normalization import fold_text, is_word_character

_STOP_WORD_COUNT = 400
_COMPLETE_WORD = re.compile(r" (\w++)\W")


class Violation(NamedTuple):
    """A leak, as the range of reply tokens that overlap it."""

    entry: Entry
    start: int
    end: int
    is_exact: bool
    text: str
    leading_text: str  # what the first token has before the leak, usually a space


class ViolationFinder:
    """Applies the leak detector to token ids."""

    def __init__(self, vocabulary: Vocabulary, lexicon: Lexicon) -> None:
        self._lexicon = lexicon
        self._token_bytes = {
            token_id: b"\n" if token_id in vocabulary.special_ids else content
            for token_id, content in enumerate(vocabulary.token_bytes)
        }
        self._ids_by_text: defaultdict[str, list[int]] = defaultdict(list)
        token_texts = {token_id: self.get_text([token_id]) for token_id in self._token_bytes}
        for token_id, text in token_texts.items():
            self._ids_by_text[text.removeprefix(" ").casefold()].append(token_id)
        self.completions = CompletionIndex(token_texts, lexicon.clean_words)
        self._stop_words = {word for word in lexicon.clean_words[:_STOP_WORD_COUNT] if len(word) > 1} | {
            "a",
            "i",
        }

    def get_text(self, token_ids: Iterable[int]) -> str:
        return b"".join(self._token_bytes.get(token_id, b"") for token_id in token_ids).decode(
            errors="replace"
        )

    def find_entries(self, token_ids: Sequence[int]) -> list[Entry]:
        return list(dict.fromkeys(violation.entry for violation in self.find_violations(token_ids)))

    def find_violations(self, token_ids: Sequence[int], requested: Sequence[Entry] = ()) -> list[Violation]:
        """Return the leaks, in order and without overlaps."""
        subwords = [self._token_bytes.get(token_id, b"") for token_id in token_ids]
        byte_ends, content = list(accumulate(map(len, subwords))), b"".join(subwords)
        # Each invalid byte becomes one character, so that character offsets convert to byte offsets exactly.
        escaped = content.decode(errors="surrogateescape")
        text = escaped.encode(errors="replace").decode()
        violations: list[Violation] = []
        for leak in self._lexicon.leak_detector.find_leaks(text, requested):
            byte_start, byte_end = (
                len(escaped[:offset].encode(errors="surrogateescape")) for offset in (leak.start, leak.end)
            )
            start, end = bisect_right(byte_ends, byte_start), bisect_left(byte_ends, byte_end) + 1
            is_overlapping = violations and start < violations[-1].end
            if not is_overlapping:
                leading_text = content[byte_ends[start] - len(subwords[start]) : byte_start].decode(
                    errors="ignore"
                )
                violations.append(
                    Violation(
                        leak.entry,
                        start,
                        end,
                        leak.kind == LeakKind.EXACT,
                        text[leak.start : leak.end],
                        leading_text,
                    )
                )
        return violations

    def find_non_word_starts(
        self, token_ids: Sequence[int], start_ids: Container[int], violations: Sequence[Violation]
    ) -> list[int]:
        """Return the index of each of `start_ids` that begins a non-word, outside `violations`."""
        lexicon, indices = self._lexicon, []
        for index, token_id in enumerate(token_ids):
            if token_id in start_ids and not any(other.start <= index < other.end for other in violations):
                # The last word of a reply may be incomplete, so a character must follow.
                match = _COMPLETE_WORD.match(self.get_text(token_ids[index:]))
                if match and find_non_words(match[1], lexicon.wordlist, language=lexicon.language):
                    indices.append(index)
        return indices

    def find_start_ids(self, entry: Entry) -> list[int]:
        """Return the tokens that spell a prefix of `entry` in any case, other than stop words."""
        stem = "" if entry.characters else entry.surface_form.casefold()
        prefixes = (stem[:length] for length in range(1, len(stem) + 1))
        return [
            token_id
            for prefix in prefixes
            if prefix not in self._stop_words
            for token_id in self._ids_by_text.get(prefix, ())
        ]

    def leads_to_violation(self, prefix_ids: Sequence[int], token_id: int) -> bool:
        """Return whether `token_id` after the first tokens of a leak spells one, or a prefix of only one."""
        prefix, text = self.get_text(prefix_ids), self.get_text([*prefix_ids, token_id])
        folded = fold_text(text).lstrip()
        if not any(map(is_word_character, text[len(prefix) :])) or self._lexicon.is_clean_prefix(folded):
            return False
        return self._lexicon.is_listed_prefix(folded) or not self._lexicon.is_clean(text)
