"""BPE merges: the rank of each token, and the tokenization of a word when ranks are overridden."""

from collections.abc import Iterable, Mapping, Sequence, Set
from functools import cached_property
from itertools import chain, filterfalse, islice, starmap
from math import inf
from operator import add, ne
from typing import Any

from toxprune_surgery.tokenizer.vocabulary import Vocabulary

Merge = tuple[str, str]


class MergeTable:
    """The merge list of a tokenizer.json. It is empty for algorithms other than BPE."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.serialized: list[Any] = vocabulary.model.get("merges", [])  # "a b" strings or ["a", "b"] lists
        self.is_string_format = bool(self.serialized) and isinstance(self.serialized[0], str)
        self.pairs: list[Any] = (
            [merge.split(" ") for merge in self.serialized] if self.is_string_format else self.serialized
        )
        self._prefix_length = prefix_length = len(vocabulary.prefix)
        self.merged_tokens: list[str] = (
            [left + right[prefix_length:] for left, right in self.pairs]
            if prefix_length
            else list(starmap(add, self.pairs))
        )

    @cached_property
    def ranks(self) -> dict[str, float]:
        """The index of the first merge that produces each token."""
        return dict(zip(reversed(self.merged_tokens), reversed(range(len(self.merged_tokens))), strict=True))

    def find_unknown_tokens(self) -> set[str]:
        """Return the merge inputs and results that are missing from the vocabulary."""
        tokens = chain(self.merged_tokens, chain.from_iterable(self.pairs))
        return set(filterfalse(self.vocabulary.model["vocab"].__contains__, tokens))

    def find_merges_producing(self, tokens: Set[str]) -> list[Any]:
        """Return the serialized merges whose result is in `tokens`."""
        if not tokens:
            return []
        indices = chain.from_iterable(map(self.find_merge_indices, filter(self.ranks.__contains__, tokens)))
        return list(map(self.serialized.__getitem__, sorted(indices)))

    def find_merge_indices(self, token: str) -> Sequence[int]:
        """Return the ascending indices of the merges that produce `token`, which must be in `ranks`."""
        if self._scattered_indices:
            return self._scattered_indices[token]
        merged_tokens, start = self.merged_tokens, int(self.ranks[token])
        end = start + 1
        while end < len(merged_tokens) and merged_tokens[end] == token:
            end += 1
        return range(start, end)

    @cached_property
    def _scattered_indices(self) -> dict[str, list[int]]:
        """Each token's merge indices. Empty if all of them are contiguous, as in nearly every tokenizer."""
        indices: dict[str, list[int]] = {}
        merged_tokens = self.merged_tokens
        if sum(map(ne, merged_tokens, islice(merged_tokens, 1, None), strict=False)) >= len(self.ranks):
            for index, token in enumerate(merged_tokens):
                indices.setdefault(token, []).append(index)
        return indices

    def join_pair(self, left: str, right: str) -> str:
        return left + right[self._prefix_length :]

    def split_into_symbols(self, tokens: Iterable[str]) -> list[str]:
        """Return the initial BPE symbols of the word that consists of `tokens`."""
        prefix, suffix = self.vocabulary.prefix, self.vocabulary.suffix
        symbols: list[str] = []
        for token in tokens:
            if token not in self.ranks:  # a byte, a single character or an added token
                symbols.append(token)
            elif not prefix and not suffix:
                symbols += token
            else:
                token_prefix = prefix if token.startswith(prefix) else ""
                token_suffix = suffix if token.endswith(suffix) else ""
                text = token.removeprefix(token_prefix).removesuffix(token_suffix) or token
                symbols += [token_prefix + text[0], *(prefix + character for character in text[1:])]
                symbols[-1] += token_suffix
        return symbols

    def apply_merges(
        self,
        tokens: Sequence[str],
        rank_overrides: Mapping[str, float],
        applied_merges: list[Merge] | None = None,
    ) -> list[str]:
        """Run BPE on the word that consists of `tokens`, and return its new tokens.

        Any two adjacent parts that concatenate to a token merge at that token's rank, as in tiktoken and
        SentencePiece. A trained merge list gives the same result.

        Args:
            tokens: The word's current tokens.
            rank_overrides: Replaces entries of `ranks`. A removed token has rank infinity.
            applied_merges: If given, each merge is appended to it as it is applied.
        """
        parts, ranks, prefix_length = self.split_into_symbols(tokens), self.ranks, self._prefix_length

        def get_pair_rank(index: int) -> float:
            token = parts[index] + parts[index + 1][prefix_length:]
            return rank_overrides[token] if token in rank_overrides else ranks.get(token, inf)

        pair_ranks = list(map(get_pair_rank, range(len(parts) - 1)))
        while pair_ranks and (min_rank := min(pair_ranks)) < inf:
            index = pair_ranks.index(min_rank)
            if applied_merges is not None:
                applied_merges.append((parts[index], parts[index + 1]))
            parts[index] += parts.pop(index + 1)[prefix_length:]
            del pair_ranks[index]
            if index:
                pair_ranks[index - 1] = get_pair_rank(index - 1)
            if index < len(pair_ranks):
                pair_ranks[index] = get_pair_rank(index)
        return parts

    def find_intermediate_tokens(self, token: str) -> set[str]:
        """Return the merge path of `token`: the result of every merge that BPE applies to produce it."""
        applied_merges: list[Merge] = []
        self.apply_merges([token], {}, applied_merges)
        return {self.join_pair(*merge) for merge in applied_merges}
