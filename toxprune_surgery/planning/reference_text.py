"""The clean texts that damage is measured on: the user's corpus, or frequency-weighted word samples."""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate, batched, groupby
from operator import itemgetter
from pathlib import Path

from toxprune_surgery.planning.symbols import (
    PROSE_SYMBOLS,
    UNSPACED_PROSE_SYMBOLS,
    is_symbol_entry,
    load_code_symbols,
)
from toxprune_surgery.tokenizer.substrings import find_match_ends
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.wordlist.frequencies import load_frequency_bands
from toxprune_surgery.wordlist.matcher import Entry, WordList
from toxprune_surgery.wordlist.normalization import has_unspaced_script

CODE = "code"
CORPUS = "corpus"
CODE_WORDS_PATH = Path(__file__).parent.parent / "data" / "code_words.tsv"
# Subwords of English words also occur in other languages that use the Latin script.
SECONDARY_LANGUAGES = ("de", "es", "fr")

WeightedText = tuple[float, str]  # (weight, text)
FrequencyBand = tuple[float, Sequence[str]]  # (frequency, the words that each have that frequency)

# A sample contains every word with at least this frequency. Rarer words are subsampled and reweighted.
SAMPLE_RESOLUTION = 4e-5
_CODE_RESOLUTION = 1e-4
_SECONDARY_RESOLUTION = 3e-4
_COARSE_RESOLUTION = 2e-3
# Punctuation, digits and indentation.
_NON_WORD_TOKENS_PER_WORD = {CODE: 0.7, CORPUS: 0}
_PROSE_NON_WORD_TOKENS_PER_WORD = 0.15
# wordfreq is case-folded, so capitalization is modeled here. Words below this frequency are often names.
_RARE_WORD_FREQUENCY = 2e-5
_CAPITALIZED_RATE, _RARE_WORD_CAPITALIZED_RATE = 0.1, 0.45
_CAPITALIZED_RATE_BY_LANGUAGE = {"de": 0.3}  # German capitalizes nouns
_UNSPACED_RATE = 0.04  # words without a leading space: after a quote, a hyphen or a newline
_SEGMENTS_PER_PASSAGE = 2_000


@dataclass(frozen=True)
class ReferenceText:
    """A corpus, or a word sample of one language or of source code."""

    name: str  # a language code, CODE or CORPUS
    segments: list[WeightedText]  # a sample's words, or a corpus's lines
    # A sample's punctuation, digits and operators. Each is encoded alone, and none is left out as listed.
    symbols: list[WeightedText] = field(default_factory=list)

    @cached_property
    def omitted_token_count(self) -> float:
        """The estimated count of the tokens that a sample omits, on the scale of its weights."""
        tokens_per_word = _NON_WORD_TOKENS_PER_WORD.get(self.name, _PROSE_NON_WORD_TOKENS_PER_WORD)
        word_count, symbol_count = (sum(map(itemgetter(0), texts)) for texts in (self.segments, self.symbols))
        return tokens_per_word * word_count - symbol_count

    @cached_property
    def coarse_sample(self) -> list[WeightedText]:
        """A much smaller sample, which is sufficient to estimate the text's token count."""
        groups = groupby(self.segments, itemgetter(0))
        bands = ((weight, [word for _, word in group]) for weight, group in groups)
        return _flatten_bands(_sample_bands(bands, _COARSE_RESOLUTION, 0.5))

    def count_tokens(self, token_ids: Sequence[int], token_bytes: Sequence[bytes]) -> int:
        """Count `token_ids`, excluding a sample's newlines, which only separate its words."""
        if self.name == CORPUS:
            return len(token_ids)
        return sum(token_bytes[token_id] != b"\n" for token_id in token_ids)

    def find_segment_indices(self, substrings: Collection[str]) -> set[int]:
        """Return the indices of a sample's segments that contain any of `substrings`. Empty for a corpus."""
        if self.name == CORPUS or not substrings:
            return set()
        text, segment_ends = self._search_index
        return {bisect_right(segment_ends, match_end) for match_end in find_match_ends(substrings, text)}

    def get_unlisted_segments(self, indices: Iterable[int], wordlist: WordList) -> list[WeightedText]:
        """Return the segments at `indices`, without a sample's listed words and any listed script."""
        segments = [self.segments[index] for index in indices]
        if self.name == CORPUS:
            return _delete_class_members(segments, wordlist)
        matches = wordlist.match_batch([word for _, word in segments])
        return [
            (weight, word)
            for index, (weight, word) in enumerate(segments)
            if index not in matches or not any(_is_listed_by(entry, word) for entry in matches[index])
        ]

    @cached_property
    def _search_index(self) -> tuple[str, list[int]]:
        """The concatenated segments, and the end offset of each."""
        # A tokenizer may prepend a space to every word, or lowercase it.
        words = [word.replace("\n", " ") for _, word in self.segments]
        forms = [word if word.islower() else word + word.lower() for word in words]
        return "".join(forms), list(accumulate(map(len, forms)))


def _is_listed_by(entry: Entry, word: str) -> bool:
    """Whether a match of `entry` in the segment `word` excludes that segment from clean text."""
    if is_symbol_entry(entry):
        return False
    # In a script without spaces, a word also matches inside clean words.
    return bool(entry.characters) or not has_unspaced_script(word) or word[1:] == entry.stem


def _delete_class_members(lines: list[WeightedText], wordlist: WordList) -> list[WeightedText]:
    for entry in wordlist.class_entries:
        if entry.characters and not is_symbol_entry(entry):
            lines = [(weight, entry.characters.pattern.sub("", line)) for weight, line in lines]
    return lines


def join_passages(segments: Iterable[WeightedText]) -> list[WeightedText]:
    """Concatenate consecutive segments of equal weight: few long texts encode faster than many short ones."""
    return [
        (weight, "".join(batch))
        for weight, group in groupby(segments, itemgetter(0))
        for batch in batched((text for _, text in group), _SEGMENTS_PER_PASSAGE, strict=False)
    ]


def load_reference_texts(languages: Sequence[str], corpus: str | None) -> list[ReferenceText]:
    """Return the texts that damage is reported for: `corpus`, or else `languages` and source code."""
    if corpus is None:
        return [
            *(_sample_prose(language, "best", SAMPLE_RESOLUTION) for language in languages),
            _sample_code(),
        ]
    if not corpus.strip():
        raise ToxPruneError("The corpus is empty. Pass a file of clean text, or omit --corpus.")
    return [ReferenceText(CORPUS, [(1, line) for line in corpus.splitlines(keepends=True)])]


def load_secondary_texts(languages: Sequence[str]) -> list[ReferenceText]:
    """Return samples of the `SECONDARY_LANGUAGES` not in `languages`. A plan limits their growth too."""
    return [
        _sample_prose(language, "small", _SECONDARY_RESOLUTION)
        for language in SECONDARY_LANGUAGES
        if language not in languages
    ]


def get_common_code_words(min_frequency: float) -> set[str]:
    """Return the lowercased words that have at least `min_frequency` in source code."""
    return {
        word.lstrip(" ._(").lower()
        for frequency, words in _load_code_bands()
        if frequency >= min_frequency
        for word in words
    }


@cache
def _sample_prose(language: str, wordfreq_list: str, resolution: float) -> ReferenceText:
    segments = _flatten_bands(_sample_written_forms(language, wordfreq_list, resolution))
    is_unspaced = has_unspaced_script("".join(word for _, word in segments[:20]))
    return ReferenceText(
        language, segments, _weigh_symbols(UNSPACED_PROSE_SYMBOLS if is_unspaced else PROSE_SYMBOLS)
    )


@cache
def _sample_code() -> ReferenceText:
    segments = _flatten_bands(_sample_bands(_load_code_bands(), _CODE_RESOLUTION, 0))
    return ReferenceText(CODE, segments, _weigh_symbols(load_code_symbols()))


def _weigh_symbols(frequencies: dict[str, float]) -> list[WeightedText]:
    return _flatten_bands((frequency, [symbol]) for symbol, frequency in frequencies.items())


@cache
def _load_code_bands() -> list[FrequencyBand]:
    rows = [line.split("\t") for line in CODE_WORDS_PATH.read_text("utf-8").splitlines()[1:]]
    total_count = sum(int(count) * len(words) for count, *words in rows)
    return [(int(count) / total_count, words) for count, *words in rows]


def _sample_written_forms(language: str, wordfreq_list: str, resolution: float) -> Iterator[FrequencyBand]:
    """Sample a language's words in four forms: with or without a leading space, lowercase or capitalized."""
    bands = load_frequency_bands(language, wordfreq_list)
    if has_unspaced_script("".join(word for _, words in bands[:20] for word in words)):
        yield from _sample_bands(bands, resolution, 0)
        return
    common_word_rate = _CAPITALIZED_RATE_BY_LANGUAGE.get(language, _CAPITALIZED_RATE)
    capitalized_rates = [
        common_word_rate if frequency > _RARE_WORD_FREQUENCY else _RARE_WORD_CAPITALIZED_RATE
        for frequency, _ in bands
    ]
    unspaced_rate = 0.4 if language == "ko" else _UNSPACED_RATE  # the Korean list counts suffixes as words
    forms = [(prefix, is_capitalized) for prefix in (" ", "") for is_capitalized in (False, True)]
    for form_index, (prefix, is_capitalized) in enumerate(forms):
        prefix_rate = 1 - unspaced_rate if prefix else unspaced_rate
        form_bands = [
            (frequency * prefix_rate * (capitalized_rate if is_capitalized else 1 - capitalized_rate), words)
            for (frequency, words), capitalized_rate in zip(bands, capitalized_rates, strict=True)
        ]
        for frequency, words in _sample_bands(form_bands, resolution, form_index / len(forms)):
            yield frequency, [prefix + (word.capitalize() if is_capitalized else word) for word in words]


def _sample_bands(
    bands: Iterable[FrequencyBand], resolution: float, offset: float
) -> Iterator[FrequencyBand]:
    """Keep the bands with frequency >= `resolution`, and sample the other words systematically.

    One rare word is sampled per `resolution` of cumulative frequency. `offset` (0 to 1) is the fraction of
    the first sampling interval that has already elapsed.
    """
    sampled_words: list[str] = []
    for frequency, words in bands:
        if frequency >= resolution:
            yield frequency, words
            continue
        stride = resolution / frequency
        position = (1 - offset) * stride
        while position < len(words):
            sampled_words.append(words[int(position)])
            position += stride
        offset = 1 - (position - len(words)) / stride
    if sampled_words:
        yield resolution, sampled_words


def _flatten_bands(bands: Iterable[FrequencyBand]) -> list[WeightedText]:
    """Return one segment per word. A word without a leading space gets a leading newline."""
    return [
        (frequency, word if word[0] in " \n" else "\n" + word) for frequency, words in bands for word in words
    ]
