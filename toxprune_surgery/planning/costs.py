"""The cost of removing a token: the relative growth in token count of each reference text.

The reported texts are the corpus, or else the user's languages and source code; the damage is their growth.
Secondary texts (other languages) only constrain the `minimal` policy.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence, Set
from functools import cached_property
from itertools import chain
from math import sumprod

import regex

from toxprune_surgery.planning import reference_text
from toxprune_surgery.planning.benefits import BenefitEstimator, load_profanities
from toxprune_surgery.planning.frequency_estimates import LATIN, FrequencyEstimator, detect_script
from toxprune_surgery.planning.options import Policy, SelectionOptions
from toxprune_surgery.planning.token_usage import UsageIndex
from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.tokenizer.retokenization import count_tokens_without
from toxprune_surgery.tokenizer.substrings import find_text_indices
from toxprune_surgery.wordlist.frequencies import (
    COMMON_WORD_FREQUENCY,
    load_word_frequencies,
)
from toxprune_surgery.wordlist.matcher import WordList
from toxprune_surgery.wordlist.normalization import fold_text, has_unspaced_script

CostVector = tuple[float, ...]  # the relative growth of each text, in `CostModel.budget_multipliers` order

_SECONDARY_BUDGET_MULTIPLIER = 4 / 3  # a secondary text may grow by this multiple of --max-damage
# Below 1, because a retokenized word harms the model more than its extra tokens indicate, and text with many
# proper names grows more than the sample does.
_PROSE_BUDGET_SCALE = 0.58
# The sum of smoothed costs is also limited to this fraction of the whole budget, which bounds the bits lost.
_SMOOTHED_BUDGET_FRACTION = 0.44
# Above 1, because in other languages subwords often merge with their neighbors in new ways, so the text
# grows by less than the sum of the costs.
_SECONDARY_BUDGET_SCALE = 4
# Prose exhausts its budget first, so the other texts' costs count for less when tokens are ranked.
_CODE_COST_WEIGHT, _SECONDARY_COST_WEIGHT = 0.1, 0.01
# Without a leading space, a lowercase token is mostly a suffix, as "job" is in "nutjob". Zipf 5.7:
_MIN_UNSPACED_WORD_FREQUENCY = 10 ** (5.7 - 9)
_MIN_SHORT_WORD_FREQUENCY = 10 ** (4.3 - 9)  # Zipf 4.3
_MIN_CODE_WORD_FREQUENCY = 5e-5
_PRIOR_TOKEN_COUNT = 20_000  # the weight, in tokens, of the built-in costs when averaged with a corpus's
_SCRIPT_SAMPLE_SIZE = 500  # a sample covers the scripts of this many of its most frequent words
_GRAPHEME_PATTERN = regex.compile(r"\X")  # a letter with its accents and vowel signs


class CostModel:
    """Estimates the cost of removing each token, and measures the damage of a set of removals.

    The tokens of a listed script cost nothing, since only listed text uses them.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        wordlist: WordList,
        languages: Sequence[str],
        corpus: str | None,
        selection_options: SelectionOptions,
        script_ids: Set[int],
        blocked_ids: Set[int],
    ) -> None:
        self._tokenizer = tokenizer
        self._wordlist = wordlist
        self._languages = languages
        self.benefit_estimator = BenefitEstimator(wordlist, languages)
        self._script_ids = script_ids
        self._blocked_ids = blocked_ids - script_ids
        self.corpus = corpus
        self._keep_ids = selection_options.keep_ids
        self.frequency_estimator = FrequencyEstimator(tokenizer)
        texts = reference_text.load_reference_texts(languages, corpus)
        self._reported_text_names = [text.name for text in texts]
        if selection_options.policy == Policy.MINIMAL and corpus is None:
            texts += reference_text.load_secondary_texts(languages)
        elif selection_options.policy == Policy.MINIMAL:
            # The built-in texts give a cost to tokens that do not occur in the corpus.
            texts += reference_text.load_reference_texts(languages, None)
        self._usage_index = UsageIndex(tokenizer, texts, wordlist)
        self._growth_cache: dict[frozenset[int], dict[str, float]] = {}

    @property
    def budget_multipliers(self) -> dict[str, float]:
        """The maximum growth of each constrained text, as a multiple of the budget (--max-damage)."""
        names = self._reported_text_names
        if self.corpus is None:
            names = [usage.text.name for usage in self._usage_index.text_usages]
        return {
            name: 1 if name in self._reported_text_names else _SECONDARY_BUDGET_MULTIPLIER for name in names
        }

    def get_subword_budget(self, text_name: str, growth_limit: float, listed_growth: float) -> float:
        """Return a text's maximum sum of estimated subword costs. The listed tokens add `listed_growth`."""
        remaining = growth_limit - listed_growth
        if text_name in (reference_text.CODE, reference_text.CORPUS):
            return remaining
        if text_name not in self._languages:
            return _SECONDARY_BUDGET_SCALE * remaining
        if self._is_smoothed(text_name):
            return min(_PROSE_BUDGET_SCALE * remaining, _SMOOTHED_BUDGET_FRACTION * growth_limit)
        return _PROSE_BUDGET_SCALE * remaining

    def compute_growth(self, removed_ids: Set[int]) -> dict[str, float]:
        """Return the relative growth of each text when all of `removed_ids` are removed."""
        if (cache_key := frozenset(removed_ids - self._script_ids)) not in self._growth_cache:
            self._growth_cache[cache_key] = self._usage_index.compute_growth(
                cache_key, self._blocked_ids, self._keep_ids
            )
        return self._growth_cache[cache_key]

    def compute_damage(self, removed_ids: Set[int]) -> dict[str, float]:
        """Return `compute_growth` for the reported texts only."""
        return {name: self.compute_growth(removed_ids)[name] for name in self._reported_text_names}

    def compute_individual_damage(self, token_ids: Collection[int]) -> dict[int, float]:
        """Return, for each token, the largest growth of a reported text when only that token is removed."""
        reported_count = len(self._reported_text_names)
        measured_costs = self._measure_costs(set(token_ids) - self._script_ids)
        return dict.fromkeys(token_ids, 0.0) | {
            token_id: max(costs[:reported_count]) for token_id, costs in measured_costs.items()
        }

    def estimate_costs(self, token_ids: Collection[int]) -> dict[int, CostVector]:
        """Return the costs to charge to the budget: smoothed, so that an unseen token has a positive cost."""
        cost_vectors = {}
        for token_id, measured_costs in self._measure_costs(token_ids).items():
            extra_tokens = max(self._count_extra_tokens(token_id, token_id), 1)
            min_cost = extra_tokens * self._estimate_min_frequency(token_id)
            costs = tuple(
                self.frequency_estimator.smooth_cost(token_id, cost, extra_tokens)
                if self._is_smoothed(usage.text.name) and self._is_latin(token_id)
                else max(cost, min_cost)
                for usage, cost in zip(self._usage_index.text_usages, measured_costs, strict=True)
            )
            if self.corpus is not None:
                corpus_size = self._usage_index.text_usages[0].token_count
                corpus_cost, prior_cost = measured_costs[0], max(costs[1:])
                weighted_sum = corpus_cost * corpus_size + prior_cost * _PRIOR_TOKEN_COUNT
                costs = (max(corpus_cost, weighted_sum / (corpus_size + _PRIOR_TOKEN_COUNT)),)
            cost_vectors[token_id] = costs
        return cost_vectors

    def aggregate_costs(self, cost_vector: Sequence[float]) -> float:
        """Reduce `cost_vector` to a scalar for ranking tokens."""
        return sumprod(cost_vector, self._text_weights)

    def is_letter(self, token_id: int) -> bool:
        """Whether the token is one grapheme cluster, ignoring whitespace."""
        text = self._tokenizer.vocabulary.format_token(token_id).strip()
        return _GRAPHEME_PATTERN.fullmatch(text) is not None

    def is_common_word(self, token_id: int) -> bool:
        """Whether the token is a frequent whole word in prose or code, other than a profanity."""
        text = self._tokenizer.vocabulary.token_texts[token_id]
        word = fold_text(text).lstrip(" ._(-").rstrip()
        if word in load_profanities():
            return False
        if text.isascii() and text.isalpha() and text.islower():
            min_frequency = _MIN_UNSPACED_WORD_FREQUENCY
        elif word.isascii() and len(word) <= 3:  # nearly every such string is an abbreviation
            min_frequency = _MIN_SHORT_WORD_FREQUENCY
        else:
            min_frequency = COMMON_WORD_FREQUENCY
        is_common_in_prose = any(
            load_word_frequencies(language).get(word, 0) >= min_frequency for language in self._languages
        )
        return is_common_in_prose or (len(word) > 2 and word in self._code_words)

    def is_script_sampled(self, token_id: int) -> bool:
        """Whether a built-in reference text uses the token's script."""
        script = detect_script(self._tokenizer.vocabulary.token_texts[token_id])
        return script == LATIN or script in self._sampled_scripts

    def find_clean_words(self, substrings: Collection[str]) -> list[str]:
        """Return the unlisted words that contain any of `substrings`, in lowercase and after a space.

        They come from the corpus, or else from each language, most frequent first.
        """
        if self.corpus is None:
            words = list(chain.from_iterable(map(load_word_frequencies, reversed(self._languages))))
        else:
            counts = Counter(filter(str.isalpha, self.corpus.split()))
            words = [word for word, _ in counts.most_common(100_000)]
        words = [
            words[index] for index in find_text_indices(substrings, [f" {word}".lower() for word in words])
        ]
        # In a script without spaces, an entry also matches inside clean words. Keep those words.
        matches = self._wordlist.match_batch(words)
        return [word for index, word in enumerate(words) if index not in matches or has_unspaced_script(word)]

    def _measure_costs(self, token_ids: Collection[int]) -> dict[int, list[float]]:
        """Return each token's cost per text: the extra tokens for it and its descendants / text length."""
        usages = self._usage_index.text_usages
        self._usage_index.index_tokens(token_ids)
        # With whole-word lookup, a descendant is retokenized only inside words of two or more tokens.
        relies_on_merges = self._tokenizer.relies_on_merges(self._keep_ids)
        counts_per_text = [
            usage.token_counts if relies_on_merges else usage.subword_counts for usage in usages
        ]
        descendants = self._find_descendants(token_ids, set().union(*counts_per_text))
        costs = {}
        for token_id in token_ids:
            extra_tokens = self._count_extra_tokens(token_id, token_id)
            descendant_extra_tokens = {
                descendant_id: self._count_extra_tokens(descendant_id, token_id)
                for descendant_id in descendants[token_id]
            }
            costs[token_id] = [
                (
                    extra_tokens * usage.token_counts.get(token_id, 0)
                    + _compute_weighted_sum(descendant_extra_tokens, descendant_counts)
                )
                / usage.token_count
                for usage, descendant_counts in zip(usages, counts_per_text, strict=True)
            ]
        return costs

    def _count_extra_tokens(self, token_id: int, removed_id: int) -> int:
        """Return how many more tokens the text of `token_id` needs after `removed_id` is removed."""
        if token_id in self._blocked_ids:
            return 1
        return count_tokens_without(self._tokenizer, (token_id,), {removed_id}) - 1

    def _find_descendants(
        self, token_ids: Collection[int], candidate_ids: Set[int]
    ) -> defaultdict[int, list[int]]:
        """Map each of `token_ids` to the tokens in `candidate_ids` that have it on their BPE merge path."""
        vocabulary, descendants = self._tokenizer.vocabulary, defaultdict(list)
        if vocabulary.algorithm == "BPE":
            subwords = {vocabulary.tokens[token_id] for token_id in token_ids}
            candidates = [vocabulary.tokens[token_id] for token_id in sorted(candidate_ids)]
            for token in vocabulary.find_tokens_containing(subwords, candidates):
                for ancestor in (self._tokenizer.merges.find_intermediate_tokens(token) & subwords) - {token}:
                    descendants[vocabulary.token_to_id[ancestor]].append(vocabulary.token_to_id[token])
        return descendants

    def _is_smoothed(self, text_name: str) -> bool:
        """Whether `smooth_cost` applies. Without whole-word lookup, frequent words dominate a cost."""
        is_bpe = self._tokenizer.vocabulary.algorithm == "BPE"
        return text_name == "en" and is_bpe and not self._tokenizer.relies_on_merges(self._keep_ids)

    def _is_latin(self, token_id: int) -> bool:
        return detect_script(self._tokenizer.vocabulary.token_texts[token_id]) == LATIN

    def _estimate_min_frequency(self, token_id: int) -> float:
        """Return the frequency to assume for a token that is rare or absent in the built-in texts."""
        estimator, resolution = self.frequency_estimator, reference_text.SAMPLE_RESOLUTION
        if self._is_latin(token_id):
            return min(estimator.estimate_frequency(token_id), resolution)
        frequency = estimator.estimate_frequency_in_script(token_id)
        return min(frequency, resolution) if self.is_script_sampled(token_id) else frequency

    @cached_property
    def _text_weights(self) -> list[float]:
        """The weight of each component of a cost vector."""
        weights = dict.fromkeys(self._reported_text_names, 1.0) | {reference_text.CODE: _CODE_COST_WEIGHT}
        return [weights.get(name, _SECONDARY_COST_WEIGHT) for name in self.budget_multipliers]

    @cached_property
    def _sampled_scripts(self) -> set[str]:
        samples = reference_text.load_reference_texts(self._languages, None)
        return {detect_script(word) for text in samples for _, word in text.segments[:_SCRIPT_SAMPLE_SIZE]}

    @cached_property
    def _code_words(self) -> set[str]:
        return reference_text.get_common_code_words(_MIN_CODE_WORD_FREQUENCY)


def _compute_weighted_sum(values: Mapping[int, int], weights: Mapping[int, float]) -> float:
    return sum(value * weights.get(key, 0) for key, value in values.items())
