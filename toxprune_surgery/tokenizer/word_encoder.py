"""Encode the words of a byte-level BPE tokenizer, without loading its vocabulary into the tokenizers library.

That load takes longer than merging the few thousand distinct words that a plan needs.
"""

from itertools import pairwise
from math import inf

from toxprune_surgery.tokenizer.merges import MergeTable


class WordEncoder(dict[str, tuple[int, ...]]):
    """Maps a pre-tokenized word to its token ids, on first lookup. Every character must be a token."""

    def __init__(self, merges: MergeTable) -> None:
        self._vocab: dict[str, int] = merges.vocabulary.model["vocab"]
        self._ignore_merges = bool(merges.vocabulary.model.get("ignore_merges"))
        self._get_pair_rank = _PairRanks(merges).__getitem__

    def __missing__(self, word: str) -> tuple[int, ...]:
        parts = [word] if self._ignore_merges and word in self._vocab else self._merge_characters(word)
        token_ids = self[word] = tuple(map(self._vocab.__getitem__, parts))
        return token_ids

    def _merge_characters(self, word: str) -> list[str]:
        """Unlike `MergeTable.apply_merges`, merge only the listed pairs, as the tokenizers library does."""
        parts, get_pair_rank = list(word), self._get_pair_rank
        pair_ranks = list(map(get_pair_rank, pairwise(word)))
        while pair_ranks and (min_rank := min(pair_ranks)) < inf:
            index = pair_ranks.index(min_rank)
            token = parts[index] = parts[index] + parts.pop(index + 1)
            del pair_ranks[index]
            if index:
                pair_ranks[index - 1] = get_pair_rank((parts[index - 1], token))
            if index < len(pair_ranks):
                pair_ranks[index] = get_pair_rank((token, parts[index + 1]))
        return parts


class _PairRanks(dict[tuple[str, str], float]):
    """Maps a pair of tokens to its last index in the merge list, or to infinity, on first lookup."""

    def __init__(self, merges: MergeTable) -> None:
        self._merges = merges

    def __missing__(self, pair: tuple[str, str]) -> float:
        rank, (left, right) = inf, pair
        # Verification also encodes with damaged tokenizers, in which a merge's result may not be a token.
        if (token := left + right) in self._merges.ranks and token in self._merges.vocabulary.model["vocab"]:
            for index in self._merges.find_merge_indices(token):
                if self._merges.pairs[index][0] == left:
                    rank = index
        self[pair] = rank
        return rank
