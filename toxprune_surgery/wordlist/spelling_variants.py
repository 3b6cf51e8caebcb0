"""The other ways in which people write an entry that has spaces or punctuation, as in RedBull and GPT4."""

import re
from functools import cache

from toxprune_surgery.wordlist.frequencies import (
    COMMON_WORD_FREQUENCY,
    infer_script_languages,
    load_word_frequencies,
)
from toxprune_surgery.wordlist.normalization import has_unspaced_script

# A short word without a vowel, such as "dr" or "st", is an abbreviation. A period after any other word
# ends a sentence, and a phrase does not continue across it.
_ABBREVIATION = re.compile(r"(?<![^ ])([b-df-hj-np-tv-xz]{2,3})\.?(?= )")
# Separators between two digits are never dropped: "9-11" is not "911".
_INNER_PUNCTUATION = re.compile(r"(?<=\w)(?<!\d)['-](?=\w)|(?<=\d)['-](?=\w)(?!\d)")
_INNER_SPACE = re.compile(r"(?<!\d) | (?!\d)")
_HYPHEN_BEFORE_NUMBER = re.compile(r"(?<=[^\W\d]{2})-(?=\d)")
_MIN_JOINED_LENGTH = 4  # shorter forms collide with abbreviations and identifiers


def list_spelling_variants(stem: str, bounded_start: bool, bounded_end: bool) -> list[str]:
    """Return the folded `stem`, and its variants that are not ordinary words. There may be duplicates."""
    plain = _ABBREVIATION.sub(r"\1", stem)
    forms = [stem, plain, _ABBREVIATION.sub(r"\1.", stem), _HYPHEN_BEFORE_NUMBER.sub(" ", stem)]
    unpunctuated = [_INNER_PUNCTUATION.sub("", form) for form in forms]
    joined = [_INNER_SPACE.sub("", form) for form in (plain, _INNER_PUNCTUATION.sub("", plain))]
    # Without its apostrophe a possessive is a plural or the same name, so only a common word is exempt.
    min_frequency = COMMON_WORD_FREQUENCY if stem.endswith("'s") else 0
    return forms + [
        form
        for form in dict.fromkeys(unpunctuated + joined)
        if form not in forms
        if has_unspaced_script(form) or not _is_ordinary(form, bounded_start, bounded_end, min_frequency)
    ]


def _is_ordinary(form: str, bounded_start: bool, bounded_end: bool, min_frequency: float) -> bool:
    """Whether `form` would match an ordinary word of English, or of the language that its script implies."""
    if len(form) < _MIN_JOINED_LENGTH:
        return True
    languages = ["en", *infer_script_languages(form)]
    if bounded_start and bounded_end:
        return any(load_word_frequencies(code).get(form, 0) > min_frequency for code in languages)
    delimited_form = "\n" * bounded_start + form + "\n" * bounded_end
    return any(delimited_form in _join_words(code, min_frequency) for code in languages)


@cache
def _join_words(language: str, min_frequency: float) -> str:
    words = (word for word, frequency in load_word_frequencies(language).items() if frequency > min_frequency)
    return "\n".join(["", *words, ""])
