"""Word frequencies from wordfreq, used to distinguish common words from fragments."""

import gzip
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import regex

from toxprune_surgery.utils.errors import UsageError

if TYPE_CHECKING:
    from toxprune_surgery.wordlist.matcher import WordList

COMMON_WORD_FREQUENCY = 10 ** (3.7 - 9)  # Zipf 3.7: five occurrences per million words

# An entry in one of these scripts implies its language, regardless of --language.
_LANGUAGE_BY_SCRIPT = {
    "Han": "zh", "Hiragana": "ja", "Katakana": "ja", "Hangul": "ko", "Cyrillic": "ru",
    "Arabic": "ar", "Hebrew": "he", "Greek": "el", "Devanagari": "hi",
}  # fmt: skip
# wordfreq stores these languages under a different code.
_LANGUAGE_ALIASES = {"no": "nb", "hr": "sh", "sr": "sh", "bs": "sh", "tl": "fil"}
# wordfreq would first segment these languages with jieba or MeCab, which a single word does not need.
_SEGMENTED_LANGUAGES = ("zh", "ja", "ko")


def infer_languages(language: str, wordlist: WordList) -> list[str]:
    """Return the codes of English, of `language`, and of each language that the entries' scripts imply."""
    letters = "".join({char for entry in wordlist if not entry.stem.isascii() for char in entry.stem})
    return list(dict.fromkeys(["en", resolve_language_code(language), *infer_script_languages(letters)]))


def infer_script_languages(text: str) -> list[str]:
    """Return the code of each language that a script of `text` implies."""
    if text.isascii():
        return []
    return [code for script, code in _LANGUAGE_BY_SCRIPT.items() if regex.search(rf"\p{{{script}}}", text)]


@cache
def load_frequency_bands(language: str, list_name: str) -> list[tuple[float, list[str]]]:
    """Return (frequency, words) pairs, most frequent first. `list_name` is "small" or "best".

    This reads the file that `wordfreq.read_cBpack` documents, because importing wordfreq takes 0.1 s.
    """
    package = find_spec("wordfreq")
    assert package and package.origin
    path = Path(package.origin).with_name("data") / f"large_{language}.msgpack.gz"
    if list_name == "small" or not path.exists():  # "best" is the large list, if the language has one
        path = path.with_name(f"small_{language}.msgpack.gz")
    _header, *bands = msgspec.msgpack.decode(gzip.decompress(path.read_bytes()))
    return [(10 ** (-centibels / 100), words) for centibels, words in enumerate(bands) if words]


@cache
def load_word_frequencies(language: str) -> dict[str, float]:
    """Return the frequency of each case-folded word of Zipf 3 or more, most frequent first."""
    return {word: frequency for frequency, words in load_frequency_bands(language, "small") for word in words}


def get_zipf_frequency(word: str, language: str) -> float:
    """Return the higher of a folded word's Zipf frequencies in `language` and in English.

    Zipf 3 is one occurrence per million words, 6 is one per thousand, and 0 means unknown.
    """
    return max(_look_up_zipf(word, code) for code in {"en", resolve_language_code(language)})


def _look_up_zipf(word: str, code: str) -> float:
    import wordfreq

    if code not in _SEGMENTED_LANGUAGES:
        return float(wordfreq.zipf_frequency(word, code))
    frequency = wordfreq.get_frequency_dict(code).get(word)
    return float(wordfreq.freq_to_zipf(frequency)) if frequency else 0.0


def look_up_frequencies(words: set[str], language_codes: Sequence[str]) -> dict[str, float]:
    """Look up `words` in wordfreq's full lists, without building a dict of those lists."""
    frequencies: dict[str, float] = {}
    for code in language_codes:
        for frequency, band_words in load_frequency_bands(code, "best"):
            for word in words.intersection(band_words):
                frequencies[word] = max(frequencies.get(word, 0), frequency)
    return frequencies


@cache
def resolve_language_code(language: str) -> str:
    """Return wordfreq's code for `language`, such as "pt" for "pt-BR". Raise `UsageError` if it has none."""
    code = language.lower().replace("_", "-").partition("-")[0]
    if code == "en":
        return code
    import wordfreq

    code = _LANGUAGE_ALIASES.get(code, code)
    supported_codes = sorted(wordfreq.available_languages("small"))
    if code not in supported_codes:
        raise UsageError(
            f"There are no word frequencies for --language {language}. "
            f"Use one of {', '.join(supported_codes)}, or omit the flag. "
            "`prune` can measure any language from a --corpus."
        )
    return code
