"""Markup that a reader never sees: Markdown emphasis inside a word, and JSON escapes."""

import re
from bisect import bisect_right
from collections.abc import Callable

import regex

from toxprune_surgery.wordlist.normalization import (
    UNSPACED_CHARACTERS,
    find_cluster_start,
    fold_text,
    is_word_character,
)

EMPHASIS_CHARACTERS = "*~"  # CommonMark has no emphasis with "_" inside a word
MAX_EMPHASIS_RUN = 3
MAX_EMPHASISED_LENGTH = 32  # how far ahead the closing delimiter may be
_LETTER = r"[\p{L}\p{N}\p{M}]"
# A pair encloses word characters only. Otherwise an entry could match inside it, and its mask undo the pair.
_PAIRED_LETTER = rf"(?:(?![{UNSPACED_CHARACTERS}\p{{Inherited}}]){_LETTER})"
_RUN = rf"[*~]{{1,{MAX_EMPHASIS_RUN}}}"
_INNER_EMPHASIS = regex.compile(rf"[*~](?<={_LETTER}.)[*~]{{0,{MAX_EMPHASIS_RUN - 1}}}(?={_LETTER})")
# A delimiter run between letters that closes or opens emphasis, as in "**C**heck" and "C**heck**".
_JOINING_EMPHASIS = regex.compile(
    rf"(?<=[*~]{_PAIRED_LETTER}+){_RUN}(?={_LETTER})"
    rf"|(?<={_LETTER}){_RUN}(?={_PAIRED_LETTER}{{1,{MAX_EMPHASISED_LENGTH}}}[*~])"
)
_UNCLOSED_EMPHASIS = regex.compile(rf"(?:{_RUN})?{_LETTER}{{0,{MAX_EMPHASISED_LENGTH}}}")
# Matched in reverse: the delimiter before the last word, its last letter, and the delimiters after that.
_TRAILING_EMPHASIS = regex.compile(rf"(?r)(?:([*~]){_PAIRED_LETTER}*)?({_LETTER})({_RUN})?")
_CONTEXT_WINDOW = 64  # characters
_HEX = "[0-9a-fA-F]"
_HIGH_SURROGATE = rf"\\u[dD][89abAB]{_HEX}{{2}}"
ESCAPE = re.compile(rf"\\[nrt]|{_HIGH_SURROGATE}\\u[dD][c-fC-F]{_HEX}{{2}}|\\u{_HEX}{{4}}")
_INCOMPLETE_ESCAPE = re.compile(rf"(?:{_HIGH_SURROGATE})?\\(?:u{_HEX}{{0,3}})?\Z|{_HIGH_SURROGATE}\Z")
_TRAILING_ESCAPE = regex.compile(rf"({ESCAPE.pattern})([\p{{M}}\p{{DI}}*~]*+)\Z")
# Matched in reverse: a delimiter, and a word after it that may contain escapes.
_TRAILING_ESCAPED_WORD = regex.compile(
    rf"(?r)[*~](?:{_LETTER}|\p{{DI}}|\\(?=u{_HEX}{{4}})){{1,{_CONTEXT_WINDOW}}}(?:{_RUN})?"
)
MAX_ESCAPE_LENGTH = 12


class Rewrite:
    """A text in which each match of a pattern is replaced, with a mapping of offsets back to the source."""

    def __init__(
        self, source: str, pattern: re.Pattern[str] | regex.Pattern[str], decode: Callable[[str], str]
    ) -> None:
        # The offsets at which each run of unchanged text starts, in the result and in the source.
        self._starts, self._source_starts = [0], [0]
        parts = []
        for match in pattern.finditer(source):
            parts.append(source[self._source_starts[-1] : match.start()] + decode(match[0]))
            self._starts.append(self._starts[-1] + len(parts[-1]))
            self._source_starts.append(match.end())
        self.is_changed = bool(parts)
        self.text = "".join(parts) + source[self._source_starts[-1] :]

    def to_source_offset(self, offset: int) -> int:
        """Map `offset` into the source, after any text that was deleted there."""
        index = bisect_right(self._starts, offset) - 1
        return self._source_starts[index] + offset - self._starts[index]


def has_emphasis_character(text: str) -> bool:
    return "*" in text or "~" in text


def strip_inner_emphasis(text: str) -> Rewrite:
    """Delete the emphasis delimiters that stand between two letters."""
    return Rewrite(text, _INNER_EMPHASIS, lambda _: "")


def is_joined_by_emphasis(text: str, index: int) -> bool:
    """Whether `text[index]` is part of a paired delimiter, so that the letters on both sides are one word."""
    run_start = index
    while run_start > max(index - MAX_EMPHASIS_RUN, 0) and text[run_start - 1] in EMPHASIS_CHARACTERS:
        run_start -= 1
    run = _JOINING_EMPHASIS.match(text, run_start)
    return run is not None and is_word_character(text[run_start - 1]) and is_word_character(text[run.end()])


def may_join_by_emphasis(text: str, start: int, end: int) -> bool:
    """Whether text that has yet to arrive could join `text[start:end]` to an adjacent word by emphasis."""
    if not has_emphasis_character(
        fold_text(text[find_cluster_start(text, start) : start] + text[end : end + 1])
    ):
        return False
    rest = decode_escapes(text[end : find_incomplete_escape(text)]).text
    return _UNCLOSED_EMPHASIS.fullmatch(fold_text(rest)) is not None


def balance_emphasis(mask: str, before: str, masked_text: str, after: str) -> str:
    """Return `mask` with the delimiter in `masked_text` that pairs with one next to it, as in "**H**eck"."""
    opening, closing = (
        before[len(before.rstrip(EMPHASIS_CHARACTERS)) :],
        after.removesuffix(after.lstrip(EMPHASIS_CHARACTERS)),
    )
    if opening == closing:
        return mask
    runs = re.findall(_RUN, masked_text)
    return closing * (runs.count(closing) % 2) + mask + opening * (runs.count(opening) % 2)


def decode_escapes(text: str) -> Rewrite:
    r"""Replace each \n, \r, \t and \uXXXX with its character."""
    return Rewrite(text, ESCAPE, _decode_escape)


def _decode_escape(escape: str) -> str:
    return (
        escape.encode().decode("unicode_escape").encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    )


def find_incomplete_escape(text: str) -> int:
    """Return the start of the escape that more text could still complete, or else `len(text)`."""
    match = _INCOMPLETE_ESCAPE.search(text, max(len(text) - MAX_ESCAPE_LENGTH, 0))
    return match.start() if match else len(text)


def find_escape_around(text: str, index: int) -> tuple[int, int]:
    """Return the span of the escape that a cut at `index` would split, or else the empty span at `index`."""
    escapes = ESCAPE.finditer(text, max(index - MAX_ESCAPE_LENGTH, 0), index + MAX_ESCAPE_LENGTH)
    return next(
        (escape.span() for escape in escapes if escape.start() < index < escape.end()), (index, index)
    )


def extract_context(text: str, index: int) -> str:
    """Return a short text that has the same effect as `text[:index]` on a match that starts at `index`."""
    previous = text[index - 1 : index] if index else ""
    if (
        previous.isascii()
        and not ("\\" in text or "*" in text or "~" in text)
        and (text.isascii() or previous == " ")
    ):
        return previous if previous == " " else fold_text(previous)  # fast path
    start = find_cluster_start(text, index - _CONTEXT_WINDOW) if index > _CONTEXT_WINDOW else 0
    if "\\" in text and (escape := _TRAILING_ESCAPE.search(text, max(start - MAX_ESCAPE_LENGTH, 0), index)):
        return str(escape[1]) + fold_text(escape[2])[-MAX_EMPHASIS_RUN - 1 :]
    folded = fold_text(text[start:index])
    if has_emphasis_character(folded) and (emphasis := _TRAILING_EMPHASIS.match(folded)):
        return "".join(emphasis.groups(""))
    return folded[-1:]


def extract_escaped_context(text: str, index: int) -> str:
    """Like `extract_context`, but keep an escaped word whole, since its emphasis pairs once decoded."""
    word = _TRAILING_ESCAPED_WORD.match(text, 0, index)
    return word[0] if word and "\\" in word[0] else extract_context(text, index)


def get_escape_completion(incomplete_escape: str) -> str:
    """Return a pattern for the text that completes `incomplete_escape`."""
    digits = incomplete_escape.rpartition("\\")[2]
    missing_count = len("uXXXX") - len(digits)
    if not digits:
        return f"[nrt]|u{_HEX}{{4}}"
    return f"{_HEX}{{{missing_count}}}" if missing_count else rf"\\u{_HEX}{{4}}"  # or a low surrogate
