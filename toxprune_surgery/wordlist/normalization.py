"""Text folding: the normalization under which visually equivalent strings compare equal."""

import re
from bisect import bisect_left, bisect_right
from functools import cache
from unicodedata import category, normalize

import regex

UNSPACED_CHARACTERS = (
    r"\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"
)
_UNSPACED_SCRIPT = regex.compile(f"[{UNSPACED_CHARACTERS}]")
# Vowel signs are word characters; accents that NFKC did not compose are not. Unicode classes the emoji ℹ as
# a letter, so it is excluded explicitly.
_LETTER_OR_DIGIT = regex.compile(r"[[\p{L}\p{N}[\p{M}--\p{Inherited}]]--ℹ]", regex.V1)
_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")
_HYPHEN = regex.compile(r"[\p{Dash}\u2043]")
# The optional vowel marks of Arabic and Hebrew, and the Arabic tatweel. Hamza and madda change the letter.
_OPTIONAL_MARK = re.compile(
    "[\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7\u0610-\u061a\u0640\u064b-\u0652\u0656-\u065e\u0670]"
)
_APOSTROPHES = "`´ʹʻʼʽ՚‘’‛′＇｀"
_ASCII_BYTES = bytes(range(128))
# Whitespace that NFKC does not map to U+0020.
_OTHER_WHITESPACE = "\t\n\v\f\r\x1c\x1d\x1e\x1f\x85\u1680\u2028\u2029"
_SPACE_RUN = re.compile("  +")
_DOTTED_I = re.compile("i\u0307+")  # the case-folded form of Turkish İ
_BLOCK_LENGTH = 64  # characters
# A wildcard match extends to the whole word, by at most this many characters on each side.
MAX_WORD_EXTENSION = 64


def fold_text(text: str, *, keep_vowel_marks: bool = False) -> str:
    """Case-fold, remove invisible characters, unify apostrophes and hyphens, and collapse whitespace."""
    text = text.lower().replace("`", "'") if text.isascii() else _fold_unicode(text, keep_vowel_marks)
    if not text.isprintable():
        for char in _OTHER_WHITESPACE:
            if char in text:
                text = text.replace(char, " ")
    return _SPACE_RUN.sub(" ", text) if "  " in text else text


def extract_non_ascii(text: str) -> str:
    """Return the non-ASCII characters of `text`, many times faster than a loop or a pattern would."""
    return text.encode(errors="surrogatepass").translate(None, _ASCII_BYTES).decode(errors="surrogatepass")


def _fold_unicode(text: str, keep_vowel_marks: bool) -> str:
    symbols, non_ascii = "", set(extract_non_ascii(text))
    for char in filter(_needs_special_folding, non_ascii):
        if _is_symbol(char):
            symbols += char
        elif not (keep_vowel_marks and _has_optional_mark(char)):
            text = text.replace(char, _normalize_character(char))
    text = text.replace("`", "'")
    if not keep_vowel_marks and all(map(_is_already_folded, non_ascii)):  # fast path
        return text.encode().lower().decode()
    if not symbols:
        return _fold_letters(text)
    parts = re.split(f"([{''.join(sorted(symbols))}])", text)
    parts[::2] = map(_fold_letters, parts[::2])
    return "".join(parts)


def _fold_letters(text: str) -> str:
    # Case folding can denormalize the text, hence the second NFKC pass.
    text = normalize("NFKC", text).casefold()
    return normalize("NFKC", _DOTTED_I.sub("i", text) if "\u0307" in text else text).replace("ʼ", "'")


@cache
def _is_already_folded(char: str) -> bool:
    """Whether `_fold_letters` leaves the normalized `char` unchanged, whatever precedes it."""
    char = _normalize_character(char)
    return len(char) == 1 and (char < "\u02b0" or category(char)[0] == "P") and _fold_letters(char) == char


@cache
def _needs_special_folding(char: str) -> bool:
    return _normalize_character(char) != char or _is_symbol(char)


@cache
def _normalize_character(char: str) -> str:
    if _INVISIBLE.match(char):
        return ""
    if _has_optional_mark(char):
        return _OPTIONAL_MARK.sub("", normalize("NFKC", char))
    return "'" if char in _APOSTROPHES else "-" if _HYPHEN.match(char) else char


def _has_optional_mark(char: str) -> bool:
    return _OPTIONAL_MARK.search(normalize("NFKC", char)) is not None


@cache
def _is_symbol(char: str) -> bool:
    """Whether this is a symbol, such as ™ or 🈶, that NFKC would turn into letters or digits."""
    return (category(char)[0] == "S" or char == "ℹ") and any(map(str.isalnum, normalize("NFKC", char)))


def extract_visible(text: str) -> str:
    """Return `text` without whitespace and invisible characters. Look-alikes stay distinct."""
    return normalize("NFC", "".join(_INVISIBLE.sub("", text).split()))


def extract_letters(text: str) -> str:
    """Return the letters of `text` that have a case, normalized as `fold_text` does but in their own case."""
    if not text.isascii():
        text = normalize("NFKD", "".join([char for char in text if not _is_symbol(char)]))
    return "".join([char for char in text if char.lower() != char.upper() and char.isalpha()])


def has_unspaced_script(text: str) -> bool:
    """Whether `text` contains a script that has no spaces between words."""
    return not text.isascii() and _UNSPACED_SCRIPT.search(text) is not None


@cache
def is_word_character(char: str) -> bool:
    """Whether a folded character extends an adjacent word. The empty string counts as a word boundary."""
    return _LETTER_OR_DIGIT.match(char) is not None and not has_unspaced_script(char)


@cache
def is_combining(char: str) -> bool:
    """Whether folding may merge `char` into the previous character: a mark, or a Hangul vowel or final."""
    folded_char = fold_text(char)[:1]
    return not folded_char or category(folded_char)[0] == "M" or "\u1160" <= folded_char <= "\u11ff"


def find_cluster_start(text: str, end: int) -> int:
    """Return the index of the last base character before `end`, skipping back over combining characters."""
    start = max(end - 1, 0)
    while start and is_combining(text[start]):
        start -= 1
    return start


def find_word_start(text: str, index: int, min_start: int = 0, joiners: str = "") -> int:
    """Move `index` back over the word that precedes it in unfolded `text`, but not before `min_start`.

    The word continues across the characters in `joiners`.
    """
    start = index
    for position in reversed(range(max(min_start, index - MAX_WORD_EXTENSION), index)):
        if not (text[position] in joiners or is_combining(text[position])):
            if not _continues_word(text[position]):
                break
            start = position
    return start


def find_word_end(text: str, index: int, joiners: str = "", max_joiners: int = 0) -> int:
    """Move `index` forward over the word in unfolded `text`, and across runs of `max_joiners` `joiners`."""
    end, joiner_count = index, 0
    for position in range(index, min(len(text), index + MAX_WORD_EXTENSION)):
        if text[position] in joiners and joiner_count < max_joiners:
            joiner_count += 1
        elif not _continues_word(text[position]):
            break
        elif not (joiner_count and is_combining(text[position])):
            end, joiner_count = position + 1, 0
    return end


@cache
def _continues_word(char: str) -> bool:
    return is_combining(char) or all(map(is_word_character, fold_text(char)))


class OffsetMap:
    """Maps offsets into `fold_text(text)` back to offsets into `text`."""

    def __init__(self, text: str) -> None:
        self._text = text
        # Split into blocks that fold independently, so that a lookup folds one block instead of all of it.
        self._starts, self._folded_starts = [0], [0]
        while (start := self._starts[-1]) < len(text):
            end = min(start + _BLOCK_LENGTH, len(text))
            while end < len(text) and (is_combining(text[end]) or fold_text(text[end])[0] == " "):
                end += 1
            self._starts.append(end)
            self._folded_starts.append(self._folded_starts[-1] + len(fold_text(text[start:end])))

    def to_source_start(self, offset: int) -> int:
        """Return the largest source offset that has at most `offset` folded characters before it."""
        block = bisect_right(self._folded_starts, offset) - 1
        if block == len(self._starts) - 1:
            return len(self._text)
        return self._search_block(block, offset + 1) - 1

    def to_source_end(self, offset: int) -> int:
        """Return the smallest source offset after `offset` folded characters and their combining marks."""
        block = max(bisect_left(self._folded_starts, offset) - 1, 0)
        end = self._search_block(block, offset)
        while end < len(self._text) and is_combining(self._text[end]) and self._is_absorbed(block, end):
            end += 1
        return end

    def _search_block(self, block: int, offset: int) -> int:
        block_start, block_offset = self._starts[block], offset - self._folded_starts[block]
        ends = range(block_start, self._starts[block + 1] + 1)
        return block_start + bisect_left(
            ends, block_offset, key=lambda end: len(fold_text(self._text[block_start:end]))
        )

    def _is_absorbed(self, block: int, index: int) -> bool:
        """Whether the character at `index` adds nothing to the length of the folded text."""
        preceding_text = self._text[max(self._starts[block], index - _BLOCK_LENGTH) : index]
        return len(fold_text(preceding_text + self._text[index])) == len(fold_text(preceding_text))
