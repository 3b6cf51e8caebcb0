"""Reduce the decoded text to the suffix that can affect future matches."""

import codecs
import re
from typing import NamedTuple

from toxprune_surgery.tokenizer.vocabulary import WORD_CONTINUATION_MARKER
from toxprune_surgery.wordlist.markup import EMPHASIS_CHARACTERS, extract_context
from toxprune_surgery.wordlist.matcher import WordList
from toxprune_surgery.wordlist.normalization import fold_text, is_word_character
from toxprune_surgery.wordlist.prefix_index import PrefixIndex, find_last_character

_INVALID_BYTE = b"\xff"
_INVALID_CHARACTER = "\ufffd"
# Text that has no markup, and that folding only converts to lowercase.
_PLAIN_TEXT = re.compile(f"{WORD_CONTINUATION_MARKER}?(?:[!-)+-[\\]^_a-}}]| (?! ))+")


class TextSuffix(NamedTuple):
    """The trailing part of the decoded text that can affect future matches."""

    text: str = ""  # starts with the context of any text that was truncated; see `to_canonical_context`
    pending_bytes: bytes = b""  # the leading bytes of an incomplete UTF-8 character
    in_invalid_byte_run: bool = False  # in a run of byte-fallback tokens that decodes entirely to U+FFFD


class SuffixReducer:
    """Appends tokens to suffixes. Texts that behave alike get equal suffixes, so that caches hit."""

    def __init__(self, wordlist: WordList) -> None:
        self._wordlist = wordlist
        entries = [*wordlist, *wordlist.exceptions]
        self.prefix_index = PrefixIndex(entries)
        self._is_spelling_significant = any(entry.spelling or entry.characters for entry in entries)

    def append_subword(self, suffix: TextSuffix, subword: bytes, is_byte: bool = False) -> TextSuffix:
        """Return the suffix after `subword`. `is_byte` marks a byte-fallback token."""
        data = suffix.pending_bytes + (_INVALID_BYTE if is_byte and suffix.in_invalid_byte_run else subword)
        decoded_text, consumed_length = codecs.utf_8_decode(data, "replace", False)
        text = self._truncate(suffix.text + decoded_text)
        return TextSuffix(text, data[consumed_length:], is_byte and _INVALID_CHARACTER in decoded_text)

    def _truncate(self, text: str) -> str:
        """Keep any partial match, and the last character, which a combining mark may still change."""
        if not self._wordlist.exceptions and _PLAIN_TEXT.fullmatch(text):  # fast path
            folded = text.lower()
            start = min(self.prefix_index.list_partial_matches(folded), default=len(text) - 1)
            is_in_word = start > 0 and text[start - 1 : start + 1].isalnum()
            return (
                WORD_CONTINUATION_MARKER * is_in_word
                + (text if self._is_spelling_significant else folded)[start:]
            )
        folded = fold_text(text)
        if not (self._is_spelling_significant or "\\" in folded):
            text = folded
        last_start = find_last_character(text)
        start = min(
            self.prefix_index.find_partial_match(text, folded),
            last_start,
            # The next token may undo an exception that reaches the end of the text.
            *(kept.start for kept in self._wordlist.find_exceptions(text) if kept.end > last_start),
        )
        first = fold_text(text[start:])[:1]
        needs_context = start > 0 and (
            is_word_character(first) or first.isalnum() or first in EMPHASIS_CHARACTERS + "\\"
        )
        return (to_canonical_context(text, start) if needs_context else "") + text[start:]


def to_canonical_context(text: str, index: int) -> str:
    """Like `extract_context`, but with one placeholder for all word characters, and no other punctuation."""
    context = extract_context(text, index)
    if context.startswith("\\") and len(context) > 1:
        return context
    return "".join(
        [
            WORD_CONTINUATION_MARKER if is_word_character(char) else char
            for char in context
            if len(context) > 1 or is_word_character(char) or char in EMPHASIS_CHARACTERS
        ]
    )
