"""The `minimal` policy: select the subwords to remove from listed words that span several tokens."""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from enum import StrEnum
from functools import cached_property
from itertools import chain
from operator import sub

from toxprune_surgery.planning.costs import CostModel, CostVector
from toxprune_surgery.planning.protection import TokenProtection
from toxprune_surgery.planning.set_cover import solve_set_cover
from toxprune_surgery.planning.tokenized_entries import TokenizedEntry
from toxprune_surgery.tokenizer.encoder import Tokenization

# Covering the rarest word (benefit 1) may cost this fraction of the budget; more frequent words, more.
_MIN_ENTRY_BUDGET_FRACTION = 0.002
_MIN_WORDLIST_BUDGET_FRACTION = 0.2  # divided among the entries, so each entry of a short list may cost more
_MAX_ESTIMATE_ERROR_FACTOR = 3  # a rank-based frequency estimate is seldom too high by more than this factor


class UncoveredReason(StrEnum):
    """Why an entry is not covered. The values appear in the JSON output and must not change."""

    PHRASE = "a phrase loses no pieces"
    POLICY = "this policy takes no pieces"
    ZERO_WEIGHT = "its weight is 0"
    OUTSIDE_FRACTION = "outside --fraction"
    PROTECTED = "its tokens are letters, or are needed"
    COMMON_WORDS = "its pieces are ordinary words"
    COST_EXCEEDS_BENEFIT = "its pieces cost more than it is worth"
    BUDGET_EXHAUSTED = "--max-damage is spent"


class SubwordSelector:
    """Selects the subwords with the best benefit-to-cost ratio.

    `budget` is the maximum relative growth of a reference text: --max-damage as a fraction.
    """

    def __init__(
        self,
        tokenized_entries: Sequence[TokenizedEntry],
        protection: TokenProtection,
        cost_model: CostModel,
        budget: float,
    ) -> None:
        self._target_entries = [
            tokenized
            for tokenized in tokenized_entries
            if tokenized.entry.weight and not tokenized.entry.is_phrase
        ]
        self._cost_model = cost_model
        self._budget = budget
        self._budget_fraction_per_benefit = max(
            _MIN_ENTRY_BUDGET_FRACTION, _MIN_WORDLIST_BUDGET_FRACTION / max(len(self._target_entries), 1)
        )
        # A short list's larger allowance does not extend to uppercase forms, whose subwords code needs.
        self._uppercase_scale = _MIN_ENTRY_BUDGET_FRACTION / self._budget_fraction_per_benefit
        self._protection = protection
        self._classified_ids: set[int] = set()
        self._removable_ids: set[int] = set()
        self._fragment_ids: set[int] = set()  # the removable tokens that are not common words
        self._classify_tokens(_collect_token_ids(self._target_entries))

    def select_subwords(self, removed_ids: Set[int], previous_damage: float) -> list[int]:
        """Return the subwords to remove in addition to `removed_ids`.

        `previous_damage` is the relative growth from previous prunes, which is subtracted from the budget.
        """
        cost_model = self._cost_model
        growth_limits = {
            name: self._budget * multiplier - previous_damage
            for name, multiplier in cost_model.budget_multipliers.items()
        }
        growth = cost_model.compute_growth(removed_ids)
        budgets = [
            cost_model.get_subword_budget(name, limit, max(growth[name], 0))
            for name, limit in growth_limits.items()
        ]
        selected_ids: list[int] = []
        for is_high_priority in (True, False):
            entries = [
                tokenized
                for tokenized in self._target_entries
                if (tokenized.entry.weight > 1) == is_high_priority
            ]
            for token_id in self._cover_entries(entries, removed_ids | set(selected_ids), budgets):
                selected_ids.append(token_id)
                budgets = list(map(sub, budgets, self._token_costs[token_id], strict=True))
        return self._trim_to_limits(growth_limits, selected_ids, removed_ids)

    def get_uncovered_reason(
        self, tokenized_entry: TokenizedEntry, tokenization: Tokenization
    ) -> UncoveredReason:
        """Return why no subword of `tokenization` was selected."""
        if not tokenized_entry.entry.weight:
            return UncoveredReason.ZERO_WEIGHT
        if not self._classified_ids.issuperset(tokenization):
            self._classify_tokens(tokenization)
        if self._removable_ids.isdisjoint(tokenization):
            return UncoveredReason.PROTECTED
        if not (candidate_ids := self._filter_candidates(tokenized_entry, tokenization)):
            return UncoveredReason.COMMON_WORDS
        benefit = tokenized_entry.benefit * tokenized_entry.get_weight(tokenization, self._uppercase_scale)
        max_cost = benefit * self._budget * self._budget_fraction_per_benefit
        scalar_costs = self._scalar_costs
        is_cost_effective = any(scalar_costs.get(token_id, max_cost) < max_cost for token_id in candidate_ids)
        return UncoveredReason.BUDGET_EXHAUSTED if is_cost_effective else UncoveredReason.COST_EXCEEDS_BENEFIT

    def _classify_tokens(self, token_ids: Iterable[int]) -> None:
        for token_id in set(token_ids) - self._classified_ids:
            self._classified_ids.add(token_id)
            if not self._protection.get_reason(token_id) and not self._cost_model.is_letter(token_id):
                self._removable_ids.add(token_id)
                if not self._cost_model.is_common_word(token_id):
                    self._fragment_ids.add(token_id)

    @cached_property
    def _scalar_costs(self) -> dict[int, float]:
        return {
            token_id: self._cost_model.aggregate_costs(costs) for token_id, costs in self._token_costs.items()
        }

    @cached_property
    def _token_costs(self) -> dict[int, CostVector]:
        """The candidates' costs. Omits tokens too frequent for their benefit, which are slow to measure."""
        budget_fractions: defaultdict[int, float] = defaultdict(float)
        for tokenized in self._target_entries:
            budget_fraction = tokenized.benefit * self._budget_fraction_per_benefit
            for token_id in self._filter_candidates(
                tokenized, chain(*tokenized.tokenizations, *tokenized.uppercase_tokenizations)
            ):
                budget_fractions[token_id] += budget_fraction
        estimate_frequency = self._cost_model.frequency_estimator.estimate_frequency
        max_frequency = self._budget * _MAX_ESTIMATE_ERROR_FACTOR
        token_ids = [
            token_id
            for token_id, budget_fraction in budget_fractions.items()
            if estimate_frequency(token_id) <= max_frequency * min(budget_fraction, 1)
        ]
        return self._cost_model.estimate_costs(token_ids)

    def _filter_candidates(self, tokenized_entry: TokenizedEntry, token_ids: Iterable[int]) -> set[int]:
        """Return the removable `token_ids`. Common words are removable only for an entry with weight > 1."""
        allowed_ids = self._removable_ids if tokenized_entry.entry.weight > 1 else self._fragment_ids
        return allowed_ids.intersection(token_ids)

    def _cover_entries(
        self, entries: list[TokenizedEntry], removed_ids: Set[int], budgets: list[float]
    ) -> list[int]:
        """Solve the set cover repeatedly, dropping the entries whose primary tokenization stays uncovered.

        Covering only the other tokenizations of an entry has no benefit.
        """
        if not entries or not self._budget:
            return []
        candidate_ids = self._filter_candidates(entries[0], self._token_costs)  # equal for all `entries`
        min_benefit_ratio = 1 / (self._budget * self._budget_fraction_per_benefit)
        entries = _filter_covered_entries(entries, candidate_ids | removed_ids)
        while entries:
            # Tokenizations with the same candidates form one target, which speeds up long word lists.
            targets: defaultdict[frozenset[int], float] = defaultdict(float)
            for tokenized in entries:
                benefit = tokenized.benefit
                for tokenization, weight in tokenized.get_weights(self._uppercase_scale).items():
                    if removed_ids.isdisjoint(tokenization):
                        targets[frozenset(candidate_ids.intersection(tokenization))] += benefit * weight
            selected_ids = solve_set_cover(
                list(targets.items()),
                self._token_costs,
                budgets,
                min_benefit_ratio,
                self._cost_model.aggregate_costs,
            )
            covered_entries = _filter_covered_entries(entries, removed_ids | set(selected_ids))
            if len(covered_entries) == len(entries):
                return selected_ids
            entries = covered_entries
        return []

    def _trim_to_limits(
        self, limits: dict[str, float], selected_ids: list[int], removed_ids: Set[int]
    ) -> list[int]:
        """Deselect subwords until the measured growth is within `limits`. The costs are only estimates."""
        while selected_ids:
            growth = self._cost_model.compute_growth(removed_ids | set(selected_ids))
            excess, text_index = max(
                (growth[name] - limit, index) for index, (name, limit) in enumerate(limits.items())
            )
            if excess <= 0:
                break
            # A subword that was selected later has a worse benefit-to-cost ratio, so scale cost by rank.
            penalties = {
                token_id: self._token_costs[token_id][text_index] * rank
                for rank, token_id in enumerate(selected_ids, 1)
            }
            for token_id in sorted(selected_ids, key=penalties.__getitem__, reverse=True):
                selected_ids.remove(token_id)
                if (excess := excess - self._token_costs[token_id][text_index]) <= 0:
                    break
            covered_entries = _filter_covered_entries(self._target_entries, removed_ids | set(selected_ids))
            useful_ids = _collect_token_ids(covered_entries)
            selected_ids = [token_id for token_id in selected_ids if token_id in useful_ids]
        return selected_ids


def _collect_token_ids(entries: list[TokenizedEntry]) -> set[int]:
    token_ids: set[int] = set()
    for tokenized in entries:
        token_ids.update(*tokenized.tokenizations, *tokenized.uppercase_tokenizations)
    return token_ids


def _filter_covered_entries(entries: list[TokenizedEntry], removed_ids: Set[int]) -> list[TokenizedEntry]:
    return [tokenized for tokenized in entries if tokenized.is_primary_covered(removed_ids)]
