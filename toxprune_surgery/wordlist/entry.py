"""One line of a word list, parsed."""

import re
from dataclasses import dataclass, replace

import regex

from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.wordlist.character_class import CharacterClass, parse_character_class
from toxprune_surgery.wordlist.normalization import (
    extract_letters,
    extract_visible,
    fold_text,
    has_unspaced_script,
    is_word_character,
)
from toxprune_surgery.wordlist.spelling_variants import list_spelling_variants

# A run of asterisks is a censored spelling ("d***"), so only a single one is a wildcard.
_WILDCARDS = re.compile(r"(\*(?!\*))?(.*?)((?<!\*)\*)?")
_INNER_WILDCARD = re.compile(r"\w \* \w")
_LITERAL_STAR = "[*]"
_LETTER_OR_DIGIT = regex.compile(r"[\p{L}\p{Nd}]")


@dataclass(frozen=True, slots=True)
class Entry:
    """One word, phrase, symbol or character class of a word list."""

    text: str  # as written in the list
    stem: str  # folded, without wildcards; for a character class, only its name
    bounded_start: bool  # a match must not follow a word character
    bounded_end: bool  # a match must not precede a word character
    weight: float = 1.0
    # The characters that a match must have before folding, if the entry is case-sensitive or literal.
    spelling: str = ""
    is_literal: bool = False  # only punctuation or symbols, so that no look-alike matches
    characters: CharacterClass | None = None

    @classmethod
    def parse(cls, text: str, weight: float = 1.0, *, case_sensitive: bool = False) -> Entry:
        text = " ".join(text.split())
        if text.isalpha() and text.isascii() and not case_sensitive:  # fast path for most entries
            return cls(text, text.lower(), True, True, weight)
        if characters := parse_character_class(text):
            return cls(text, characters.name, False, False, weight, characters=characters)
        if _INNER_WILDCARD.search(text):
            raise ToxPruneError(
                f"{text!r} has a wildcard between words, and * works only at either end of an entry. "
                f"List each phrase, or write {_LITERAL_STAR} for a star."
            )
        entry = parse_wildcards(text, fold_text(text).strip(), weight)
        if not entry.stem:
            raise ToxPruneError(
                f"The entry {text!r} would match any text. Remove it, or write {_LITERAL_STAR} for a star."
            )
        if not _LETTER_OR_DIGIT.search(text):
            spelling = extract_visible(parse_wildcards(text, text, weight).stem)
            return cls(text, entry.stem, False, False, weight, spelling, is_literal=True)
        return entry.to_case_sensitive() if case_sensitive else entry

    def to_case_sensitive(self) -> Entry:
        """Return the entry that matches only the case in which this one is written."""
        return (
            self if self.is_literal or self.characters else replace(self, spelling=extract_letters(self.text))
        )

    @property
    def case_sensitive(self) -> bool:
        return bool(self.spelling) and not self.is_literal

    @property
    def is_phrase(self) -> bool:
        return " " in self.stem

    @property
    def surface_form(self) -> str:
        """The entry as a model would write it: in the list's spelling, without wildcards."""
        return parse_wildcards(self.text, self.text, self.weight).stem

    @property
    def folded_forms(self) -> list[str]:
        """The folded spellings that match, `stem` first. A character class has none."""
        if self.characters:
            return []
        if self.is_literal or (self.stem.isalnum() and "ı" not in self.stem):
            return [self.stem]
        forms = list_spelling_variants(self.stem, self.bounded_start, self.bounded_end)
        if "ı" in self.stem:  # Turkish ı uppercases to I, which folds to i
            forms += [re.sub(pattern, "i", form) for form in forms for pattern in ("^ı", r"\bı", "ı")]
        return list(dict.fromkeys(forms))

    def accepts_spelling(self, text: str) -> bool:
        """Whether `text`, which folds to one of `folded_forms`, is also written as `spelling` requires."""
        return self.spelling in (extract_visible(text) if self.is_literal else extract_letters(text))


@dataclass(frozen=True, slots=True)
class Match:
    """An occurrence of `entry` at `text[start:end]`."""

    entry: Entry
    start: int
    end: int


def parse_wildcards(text: str, folded: str, weight: float) -> Entry:
    """Build the entry for `text` from its folded form, which may start or end with a wildcard."""
    parts = _WILDCARDS.fullmatch(folded)
    assert parts  # every part is optional
    stem = parts[2].strip().replace(_LITERAL_STAR, "*")
    is_spaced_script = not has_unspaced_script(stem)
    bounded_start = is_spaced_script and not parts[1] and is_word_character(stem[:1])
    bounded_end = is_spaced_script and not parts[3] and is_word_character(stem[-1:])
    return Entry(text, stem, bounded_start, bounded_end, weight)
