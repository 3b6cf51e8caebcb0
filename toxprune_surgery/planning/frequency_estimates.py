"""Estimate token frequencies from the vocabulary alone, for tokens that the reference texts do not cover."""

import math
import unicodedata
from bisect import bisect_left
from collections import defaultdict
from functools import cached_property

from toxprune_surgery.planning.reference_text import SAMPLE_RESOLUTION
from toxprune_surgery.tokenizer.definition import Tokenizer

_ZIPF_CONSTANT = 0.06  # frequency = _ZIPF_CONSTANT / rank, approximately
_REFERENCE_VOCAB_SIZE = 50_000  # _ZIPF_CONSTANT is fitted to GPT-2; smaller vocabularies use each token more
_MIN_FREQUENCY = 1e-7
# Rounded from Poisson regressions of subword counts in prose, dialogue and GSM8K, for GPT-2 and SmolLM2.
# A frequent word start has a low weight, because most of its uses merge into a whole word.
_NOISY_COST_WEIGHT, _WORD_START_RANK_WEIGHT, _INNER_RANK_WEIGHT, _RARE_RANK_WEIGHT = 0.3, 0.15, 0.45, 0.35
_MAX_NOISY_COST = 3e-4  # the part of a measured cost above this, about ten sampled words, counts in full
LATIN = "LATIN"


def detect_script(text: str) -> str:
    """Return the script of the first letter, from its Unicode name: "LATIN", "THAI", "CJK"."""
    letter = next((character for character in text if unicodedata.category(character)[0] in "LM"), "a")
    return LATIN if letter.isascii() else unicodedata.name(letter, LATIN).partition(" ")[0]


class FrequencyEstimator:
    """Derives a token's frequency from its Unigram score, or from its rank by Zipf's law."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = tokenizer.vocabulary
        self._scale = min(max(_REFERENCE_VOCAB_SIZE / len(self._vocabulary), 1), 2)

    def estimate_frequency(self, token_id: int) -> float:
        """Return the token's frequency in the tokenizer's training data, which is mostly English."""
        vocabulary = self._vocabulary
        if token_id in vocabulary.added_ids:
            return _MIN_FREQUENCY
        if vocabulary.algorithm == "Unigram":
            score = vocabulary.model["vocab"][token_id][1]
            # Byte tokens have a score of 0, which is not a real log-probability.
            return max(self._scale * math.exp(score), _MIN_FREQUENCY) if score < 0 else _MIN_FREQUENCY
        if vocabulary.algorithm != "BPE":
            # Greedy longest-match tokenization reuses short subwords more often than BPE does.
            return 2 * self._scale * _ZIPF_CONSTANT / max(token_id - self._alphabet_size, 1)
        rank = self._tokenizer.merges.ranks.get(vocabulary.tokens[token_id])
        if rank is None:
            return _MIN_FREQUENCY
        return self._scale * _ZIPF_CONSTANT / (bisect_left(self._sorted_merge_ranks, rank) + 1)

    def estimate_frequency_in_script(self, token_id: int) -> float:
        """Return the token's frequency in text of its script, which may be rare in the training data."""
        frequency = self.estimate_frequency(token_id)
        script = detect_script(self._vocabulary.token_texts[token_id])
        return frequency / max(self._script_frequencies[script], frequency)

    def smooth_cost(self, token_id: int, measured_cost: float, extra_tokens: int) -> float:
        """Blend a BPE token's `measured_cost` on the English sample with the cost that its rank implies.

        A subword occurs in only a few sampled words, and the sample has no rare names. The rank reflects
        both, since the tokenizer was trained on a large corpus. Each use costs `extra_tokens`.
        """
        frequency = self.estimate_frequency(token_id)
        is_word_start = self._vocabulary.token_texts[token_id].startswith(" ")
        prior_frequency = frequency * (_WORD_START_RANK_WEIGHT if is_word_start else _INNER_RANK_WEIGHT)
        prior_frequency += _RARE_RANK_WEIGHT * min(frequency, SAMPLE_RESOLUTION)
        discount = (1 - _NOISY_COST_WEIGHT) * min(measured_cost, _MAX_NOISY_COST)
        return max(measured_cost - discount, 0) + extra_tokens * prior_frequency

    @cached_property
    def _sorted_merge_ranks(self) -> list[float]:
        return sorted(self._tokenizer.merges.ranks.values())

    @cached_property
    def _alphabet_size(self) -> int:
        """The number of special, unused and single-character tokens that start a WordPiece vocabulary."""
        vocabulary = self._vocabulary
        for token_id, token in enumerate(vocabulary.tokens):
            if token[:1] not in "[<" and not vocabulary.is_base_token(token_id):
                return token_id
        return 0

    @cached_property
    def _script_frequencies(self) -> defaultdict[str, float]:
        frequencies: defaultdict[str, float] = defaultdict(float)
        for token_id, text in enumerate(self._vocabulary.token_texts):
            if not text.isascii():
                frequencies[detect_script(text)] += self.estimate_frequency(token_id)
        return frequencies
