"""Entries that stand for a set of characters: a Unicode script, emoji, or a range of code points."""

import re
import sys
import unicodedata
from array import array
from dataclasses import dataclass
from functools import cache

import regex

from toxprune_surgery.utils.errors import ToxPruneError

SCRIPT_PREFIX = "script:"
EMOJI_NAME = "builtin:emoji"
# Below U+2600, only characters that render as emoji by default: digits, ©, ™ and arrows are ordinary text,
# as are the CJK punctuation marks 〰 and 〽. U+FE0F and U+20E3 turn a text character into an emoji.
_EMOJI_SET = r"[\p{Emoji_Presentation}[\p{Emoji}--[\x00-\u25ff\u3030\u303d]]\ufe0f\u20e3]"
_CODE_POINT_RANGE = re.compile(r"u\+([0-9a-f]{4,6})(?: ?(?:-|–|\.\.) ?(?:u\+)?([0-9a-f]{4,6}))?")
_CHARACTER_RANGE = re.compile(r"\[?([^\x00-\x7f])-([^\x00-\x7f])\]?")
_UTF8_CONTINUATION_BITS = 6


@dataclass(frozen=True, slots=True)
class CharacterClass:
    """A set of characters, each of which matches wherever it occurs."""

    name: str  # "script:Han", "builtin:emoji" or "U+4E00-U+9FFF"
    expression: str  # a character set in the V1 syntax of the `regex` package

    def __contains__(self, char: str) -> bool:
        return self.pattern.match(char) is not None

    @property
    def pattern(self) -> regex.Pattern[str]:
        """A compiled pattern that matches a run of members."""
        return _compile_run_pattern(self.expression)

    @property
    def ranges(self) -> tuple[tuple[int, int], ...]:
        """The members as sorted, inclusive ranges of code points."""
        return _compute_ranges(self.expression)

    def begins_only_members(self, utf8_prefix: bytes) -> bool:
        """Whether every assigned character that starts with these UTF-8 bytes is a member, and one does."""
        return _begins_only_members(self.expression, utf8_prefix)


def is_class_name(text: str) -> bool:
    """Whether `text` names a script, emoji or code points, and so is not a path."""
    name = text.lower()
    return name.startswith(SCRIPT_PREFIX) or name == EMOJI_NAME or bool(_CODE_POINT_RANGE.fullmatch(name))


def parse_character_class(text: str) -> CharacterClass | None:
    """Return the class that `text` names, or None if it is an ordinary entry."""
    lowercase = text.lower()
    if lowercase in (EMOJI_NAME, ":emoji:"):
        return CharacterClass(EMOJI_NAME, _EMOJI_SET)
    if lowercase.startswith(SCRIPT_PREFIX):
        return _parse_script(text[len(SCRIPT_PREFIX) :].strip())
    if bounds := _CODE_POINT_RANGE.fullmatch(lowercase):
        first, last = int(bounds[1], 16), int(bounds[2] or bounds[1], 16)
        if not first <= last <= sys.maxunicode:
            raise ToxPruneError(f"{text!r} is not an ascending range of code points up to U+10FFFF.")
        return CharacterClass(_format_range(first, last), rf"[\U{first:08x}-\U{last:08x}]")
    if (bounds := _CHARACTER_RANGE.fullmatch(text)) and bounds[1] < bounds[2] and _starts_alphabet(bounds[1]):
        raise ToxPruneError(
            f"{text!r} could be a range of characters or a word. For the range, write "
            f"{_format_range(ord(bounds[1]), ord(bounds[2]))} or a script such as script:Han. "
            f"For the word, write '{bounds[1]} {bounds[2]}'."
        )
    return None


def _parse_script(name: str) -> CharacterClass:
    name = name.replace(" ", "_").title()
    expression = rf"\p{{Script={name}}}"
    try:
        # These three values of the Script property are not scripts: they include spaces and digits.
        is_script = re.fullmatch("[A-Za-z_]+", name) and not regex.search(expression, " \u0301\uffff")
    except regex.error:
        is_script = False
    if not is_script:
        raise ToxPruneError(
            f"{name!r} is not a Unicode script. Use a name such as script:Han (Chinese characters), "
            "script:Hiragana, script:Katakana, script:Hangul, script:Cyrillic or script:Arabic."
        )
    return CharacterClass(SCRIPT_PREFIX + name, expression)


def _format_range(first: int, last: int) -> str:
    return f"U+{first:04X}" if first == last else f"U+{first:04X}-U+{last:04X}"


def _starts_alphabet(char: str) -> bool:
    """Whether `char` follows a character of another category, as а, ぁ, 一 and 가 do."""
    return unicodedata.category(chr(ord(char) - 1)) != unicodedata.category(char)


@cache
def _compile_run_pattern(expression: str) -> regex.Pattern[str]:
    return regex.compile(f"{expression}+", regex.V1)


def _build_text(code_points: range) -> str:
    return array("I", code_points).tobytes().decode(f"utf-32-{sys.byteorder[0]}e", "surrogatepass")


@cache
def _compute_ranges(expression: str) -> tuple[tuple[int, int], ...]:
    runs = _compile_run_pattern(expression).finditer(_build_text(range(sys.maxunicode + 1)))
    return tuple((run.start(), run.end() - 1) for run in runs)


@cache
def _begins_only_members(expression: str, utf8_prefix: bytes) -> bool:
    if not utf8_prefix or not 0xC2 <= utf8_prefix[0] <= 0xF4:
        return False
    length = 2 if utf8_prefix[0] < 0xE0 else 3 if utf8_prefix[0] < 0xF0 else 4
    if len(utf8_prefix) > length or any(byte >> _UTF8_CONTINUATION_BITS != 0b10 for byte in utf8_prefix[1:]):
        return False
    value = utf8_prefix[0] & (0x7F >> length)
    for byte in utf8_prefix[1:]:
        value = value << _UTF8_CONTINUATION_BITS | byte & 0x3F
    missing_bits = _UTF8_CONTINUATION_BITS * (length - len(utf8_prefix))
    first = max(value << missing_bits, (0x80, 0x800, 0x10000)[length - 2])  # shorter forms are invalid
    text = _build_text(range(first, min((value + 1) << missing_bits, sys.maxunicode + 1)))
    non_member = regex.compile(rf"[^{expression}\p{{Cn}}\p{{Cs}}]", regex.V1)
    return bool(_compile_run_pattern(expression).search(text)) and not non_member.search(text)
