"""Repair BPE merges after a removal, so that kept tokens are still reachable.

Removing a token makes the tokens merged from it unreachable (orphans): without "ass", no merge produces
"class". An orphan first gets a merge for each of its other splits. If merging still ends early, as in
"cl|as|s", a token on another merge sequence ("lass") may be promoted: given a lower rank, so that it is
merged earlier. A route is a set of promotions that makes an orphan reachable. An orphan that has no route
through kept tokens stays unreachable.
"""

from collections.abc import Collection, Iterator, Sequence, Set
from functools import cached_property
from itertools import compress, count, islice, pairwise
from math import inf
from typing import Any

from toxprune_surgery.tokenizer.merges import Merge, MergeTable

Route = dict[str, str]  # promoted token -> the competing token that it is ranked just before

# These limit the search for promotions to a fraction of a second.
_MAX_ORPHANS = 60
_MAX_ROUTES_PER_ORPHAN = 12
_MAX_PROMOTIONS_PER_ROUTE = 2
# Promoting a shorter token, or one that is a substring of more tokens, would retokenize too many words.
_MIN_PROMOTED_LENGTH = 3
_MAX_SUPERSTRING_COUNT = 400
_MIN_GAIN_TO_LOSS_RATIO = 2
_FIXED_WORD_GAIN = 1 / 500  # a fixed word, such as one of the chat template, counts as the token of rank 500


class MergeRepair:
    """The changes to a `MergeTable` that compensate for the removal of `removed_tokens`."""

    def __init__(self, merges: MergeTable, removed_tokens: Set[str]) -> None:
        self._merges = merges
        self._vocabulary = merges.vocabulary
        self._removed_tokens = removed_tokens
        self._rank_overrides = dict.fromkeys(removed_tokens, inf)
        self._fixed_words: Sequence[Sequence[str]] = ()
        self._token_count_cache: dict[str, int] = {}
        self.promotions: Route = {}  # the union of the applied routes

    def retokenize_word(self, tokens: Sequence[str]) -> list[str]:
        """Return the tokenization, under the repaired merges, of the word that consisted of `tokens`."""
        return self._merges.apply_merges(tokens, self._rank_overrides)

    def promote_tokens(self, fixed_words: Sequence[Sequence[str]]) -> None:
        """Make the most frequent orphans reachable, starting with those in `fixed_words`.

        No promotion changes a fixed word that still has its original tokenization.
        """
        self._fixed_words = fixed_words
        fixed_tokens = {token for word in fixed_words for token in word}
        candidates = sorted(self._superstrings_of_removed, key=lambda token: token not in fixed_tokens)
        orphans = (token for token in candidates if self._count_subwords(token) > 1)
        for orphan in islice(orphans, _MAX_ORPHANS):
            for route in islice(self._iter_routes(orphan), _MAX_ROUTES_PER_ORPHAN):
                if self._try_apply_route(orphan, route):
                    break

    def serialize_merges(self) -> list[Any]:
        """Return the repaired merge list, in the format of the source's tokenizer.json."""
        merges, replacements = self._merges, self._compute_replacements()
        repaired_merges: list[Any] = []
        start = 0
        for index in sorted(replacements):
            repaired_merges += merges.serialized[start:index]
            repaired_merges += map(" ".join if merges.is_string_format else list, replacements[index])
            start = index + 1
        return repaired_merges + merges.serialized[start:]

    def _compute_replacements(self) -> dict[int, list[Merge]]:
        """Map each affected index of the source's merge list to the merges that replace it."""
        merges, removed_tokens = self._merges, self._removed_tokens
        applied_merges: list[Merge] = []
        for token in (*self._superstrings_of_removed, *self._find_kept_superstrings(self.promotions)):
            merges.apply_merges([token], self._rank_overrides, applied_merges)
        # Every token that those merges produce gets all of its splits, at the index of its first merge.
        expanded_tokens = {merges.join_pair(*merge) for merge in applied_merges} | self.promotions.keys()
        affected_tokens = expanded_tokens | removed_tokens | set(self._superstrings_of_removed)
        indices = list(compress(count(), map(affected_tokens.__contains__, merges.merged_tokens)))
        existing_pairs = {
            tuple(merges.pairs[index])
            for index in indices
            if merges.merged_tokens[index] not in self.promotions
        }

        replacements: dict[int, list[Merge]] = {index: [] for index in indices}
        for token in sorted(self.promotions, key=lambda token: (self._rank_overrides[token], token)):
            replacements.setdefault(self._get_insertion_index(token), []).extend(self._find_splits(token))
        for index, replacement in replacements.items():
            token, (left, right) = merges.merged_tokens[index], merges.pairs[index]
            if token in self._rank_overrides:
                continue
            if left not in removed_tokens and right not in removed_tokens:
                replacement.append((left, right))
            if token in expanded_tokens and index == merges.ranks[token]:
                replacement.extend(pair for pair in self._find_splits(token) if pair not in existing_pairs)
        return replacements

    @cached_property
    def _superstrings_of_removed(self) -> list[str]:
        return self._find_kept_superstrings(self._removed_tokens)

    def _find_kept_superstrings(self, substrings: Collection[str]) -> list[str]:
        """Return the kept, merged tokens that contain any of `substrings`, sorted by merge rank."""
        ranks = self._merges.ranks
        tokens = {token for token in self._vocabulary.find_tokens_containing(substrings) if token in ranks}
        return sorted(tokens - self._removed_tokens, key=ranks.__getitem__)

    def _find_splits(self, token: str) -> list[Merge]:
        """Return every pair of kept tokens that merges into `token`."""
        vocab, prefix = self._vocabulary.model["vocab"], self._vocabulary.prefix
        pairs = [
            (left, right)
            for offset in range(1, len(token))
            if (left := token[:offset]) in vocab and (right := prefix + token[offset:]) in vocab
        ]
        return list(filter(self._removed_tokens.isdisjoint, pairs))

    def _get_rank(self, token: str) -> float:
        return self._rank_overrides.get(token, self._merges.ranks.get(token, inf))

    def _get_insertion_index(self, promoted_token: str) -> int:
        return int(self._merges.ranks[self.promotions[promoted_token]])

    def _count_subwords(self, token: str) -> int:
        if token not in self._token_count_cache:
            self._token_count_cache[token] = len(self.retokenize_word([token]))
        return self._token_count_cache[token]

    def _iter_routes(self, orphan: str) -> Iterator[Route]:
        """Yield distinct candidate routes for `orphan`: fewest promotions first, then latest promotion."""
        seen_routes: list[Route] = []
        for max_promotions in range(1, _MAX_PROMOTIONS_PER_ROUTE + 1):
            for route in self._search_routes(self._merges.split_into_symbols([orphan]), max_promotions):
                if route not in seen_routes:
                    seen_routes.append(route)
                    yield route

    def _search_routes(self, parts: list[str], max_promotions: int) -> Iterator[Route]:
        """Search depth-first for the routes that merge `parts` into one token."""
        if len(parts) == 1:
            yield {}
            return
        pair_tokens = [self._merges.join_pair(*pair) for pair in pairwise(parts)]
        ranks = list(map(self._get_rank, pair_tokens))
        if min(ranks) == inf:
            return

        def merge_pair(index: int) -> list[str]:
            return [*parts[:index], pair_tokens[index], *parts[index + 2 :]]

        best_index = ranks.index(min(ranks))
        yield from self._search_routes(merge_pair(best_index), max_promotions)
        if not max_promotions or pair_tokens[best_index] in self.promotions:
            return
        # The lowest-ranked merge blocks only the two adjacent merges, which share a part with it.
        for index in (best_index - 1, best_index + 1):
            if 0 <= index < len(ranks) and ranks[index] < inf and self._is_promotable(pair_tokens[index]):
                for route in self._search_routes(merge_pair(index), max_promotions - 1):
                    yield route | {pair_tokens[index]: pair_tokens[best_index]}

    def _is_promotable(self, token: str) -> bool:
        is_in_applied_route = token in self.promotions or token in self.promotions.values()
        return len(token) >= _MIN_PROMOTED_LENGTH and not is_in_applied_route

    def _try_apply_route(self, orphan: str, route: Route) -> bool:
        """Apply `route` if it makes `orphan` reachable and meets `_MIN_GAIN_TO_LOSS_RATIO`.

        Gain and loss are the frequency-weighted decrease and increase in the affected tokens' subword counts.
        """
        merges = self._merges
        overrides = self._rank_overrides | {
            token: merges.ranks[competitor] - 0.5 for token, competitor in route.items()
        }
        if not route.keys().isdisjoint(route.values()) or len(merges.apply_merges([orphan], overrides)) > 1:
            return False
        superstrings = self._find_kept_superstrings(route)
        if len(superstrings) > _MAX_SUPERSTRING_COUNT:
            return False
        gain = loss = 0.0
        for token in superstrings:
            extra_tokens = len(merges.apply_merges([token], overrides)) - self._count_subwords(token)
            change = extra_tokens / (merges.ranks[token] + 1)  # Zipf's law: frequency ~ 1 / rank
            gain, loss = gain + max(-change, 0), loss + max(change, 0)
        is_in_fixed_word = any(orphan in word for word in self._fixed_words)
        if gain + is_in_fixed_word * _FIXED_WORD_GAIN < _MIN_GAIN_TO_LOSS_RATIO * loss:
            return False
        for word in self._fixed_words:
            is_affected = any(token in "".join(word) for token in route)
            if is_affected and self.retokenize_word(word) == list(word) != merges.apply_merges(
                word, overrides
            ):
                return False
        self._rank_overrides = overrides
        self.promotions |= route
        self._token_count_cache.clear()
        return True
