"""The matcher's text folding, expressed as Oniguruma character classes over unfolded text.

A tokenizer must not change clean text, so it cannot fold the text before it searches it.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from unicodedata import category, decomposition, normalize

from toxprune_surgery.wordlist.normalization import extract_letters, fold_text, is_word_character

# Planes 4 to 13 are unassigned, and planes 15 and 16 are for private use.
_CODE_POINT_RANGES = (range(0xD800), range(0xE000, 0x40000), range(0xE0000, 0xE1000))


def escape_text(text: str) -> str:
    """Return the regex that matches `text` literally, inside or outside a character class."""
    return "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text)


def format_ranges(ranges: Iterable[tuple[int, int]]) -> str:
    """Return the content of a character class for inclusive `ranges` of code points."""
    return "".join(
        escape_text(chr(first)) + (f"-{escape_text(chr(last))}" if last > first else "")
        for first, last in ranges
    )


def format_class(characters: Iterable[str]) -> str:
    ranges: list[tuple[int, int]] = []
    for code in sorted(set(map(ord, characters))):
        first = ranges.pop()[0] if ranges and ranges[-1][1] == code - 1 else code
        ranges.append((first, code))
    return f"[{format_ranges(ranges)}]"


@cache
def compute_unfoldings() -> dict[str, list[str]]:
    """Map a folded string to the characters that fold to it. Letters without case or variants are omitted."""
    unfoldings = defaultdict(list)
    for char in (chr(code) for codes in _CODE_POINT_RANGES for code in codes):
        is_plain = category(char) in ("Lo", "Co", "Cn") and not decomposition(char)
        # Some unassigned code points and Hangul fillers are invisible.
        if not is_plain or char >= "\U000e0000" or char in "\u115f\u1160":
            unfoldings[fold_text(char)].append(char)
    return dict(unfoldings)


def list_unfoldings(folded: str) -> list[str]:
    return compute_unfoldings().get(folded, []) + [folded] * (len(folded) == 1)


@cache
def format_word_class() -> str:
    """Return the class of the characters that extend a word, including accents that compose with a letter."""
    letters = (chr(code) for code in _CODE_POINT_RANGES[0] if category(chr(code)) == "Lo")
    rare_letters = (chr(code) for code in range(0xE000, 0x20000) if category(chr(code)) == "Lo")
    folded_by_char = {char: char for char in (*letters, *rare_letters)} | {
        char: folded for folded, characters in compute_unfoldings().items() for char in characters
    }
    accents = {
        mark
        for folded in compute_unfoldings()
        if len(folded) == 1 and is_word_character(folded)
        for mark in normalize("NFD", folded)[1:]
    }
    return format_class(
        char for char, folded in folded_by_char.items() if is_word_character(folded[:1]) or folded in accents
    )


def split_units(form: str, spelling: str) -> list[str] | None:
    """Return one regex for each character or ligature of the folded `form`. A space is returned unchanged.

    `spelling` has the cased letters of a case-sensitive entry, and is otherwise empty. The result is None if
    no text both folds to `form` and has that spelling.
    """
    if not spelling:
        return [unit if unit == " " else _format_unit(unit) for unit in _compile_unit_pattern().findall(form)]
    units = []
    while form:
        letters = spelling[:1] if extract_letters(form[0]) else ""
        folded = fold_text(letters) if len(fold_text(letters)) > 1 else form[0]  # ß folds to ss
        if folded == form[0]:
            letters = spelling[: len(extract_letters(folded))]
        if not (form.startswith(folded) and (unit := _format_cased_unit(folded, letters))):
            return None
        units.append(" " if folded == " " else unit)
        form, spelling = form[len(folded) :], spelling[len(letters) :]
    return units


@cache
def _compile_unit_pattern() -> re.Pattern[str]:
    ligatures = [
        folded for folded in compute_unfoldings() if len(folded) > 1 and (folded.isalpha() or folded == "...")
    ]
    return re.compile("|".join([*map(re.escape, sorted(ligatures, key=len, reverse=True)), "."]))


@cache
def _format_unit(folded: str) -> str:
    """Return the regex for `folded` written as one character, or as its parts."""
    parts = folded if len(folded) > 1 else normalize("NFD", folded)
    character_class = format_class(list_unfoldings(folded)) if list_unfoldings(folded) else "(?!)"
    if len(parts) == 1:
        return character_class
    separator = "" if len(folded) == 1 else r"\g<join>"
    return f"(?:{character_class}|{separator.join(map(_format_unit, parts))})"


@cache
def _format_cased_unit(folded: str, letters: str) -> str:
    """Return the regex for `folded` in the case of `letters`, or "" if there is no such character."""
    characters = [char for char in list_unfoldings(folded) if extract_letters(char) == letters]
    if not characters:
        return ""
    decomposed_forms = sorted({normalize("NFD", char) for char in characters} - set(characters))
    if not decomposed_forms:
        return format_class(characters)
    return f"(?:{'|'.join([format_class(characters), *map(escape_text, decomposed_forms)])})"
