"""Count a word's tokens after a removal, without building the pruned tokenizer."""

from collections.abc import Set
from math import inf

from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.tokenizer.encoder import Tokenization
from toxprune_surgery.tokenizer.vocabulary import Vocabulary

_UNKNOWN_SCORE = -100.0  # Unigram log-probability of a character that is not in the vocabulary


def count_tokens_without(tokenizer: Tokenizer, word: Tokenization, removed_ids: Set[int]) -> int:
    """Return the token count of `word` after `removed_ids` are removed. BPE ranks are not promoted."""
    vocabulary = tokenizer.vocabulary
    tokens = [vocabulary.tokens[token_id] for token_id in word]
    if vocabulary.algorithm == "BPE":
        rank_overrides = {vocabulary.tokens[token_id]: inf for token_id in removed_ids}
        return len(tokenizer.merges.apply_merges(tokens, rank_overrides))
    if vocabulary.algorithm == "Unigram":
        return _count_unigram_tokens(vocabulary, "".join(tokens), removed_ids)
    if vocabulary.algorithm == "WordPiece":
        text = tokens[0] + "".join(token.removeprefix(vocabulary.prefix) for token in tokens[1:])
        return _count_wordpiece_tokens(vocabulary, text, removed_ids)
    return len(word)


def _count_unigram_tokens(vocabulary: Vocabulary, text: str, removed_ids: Set[int]) -> int:
    """Return the length of the Viterbi segmentation of `text`."""
    scored_tokens = vocabulary.model["vocab"]
    best_paths = [(0.0, 0)]  # (score, token count) for each prefix of `text`
    for end in range(1, len(text) + 1):
        paths = [(best_paths[-1][0] + _UNKNOWN_SCORE, best_paths[-1][1] + 1)]
        for start in range(max(end - vocabulary.max_token_length, 0), end):
            token_id = vocabulary.token_to_id.get(text[start:end], len(scored_tokens))
            if token_id < len(scored_tokens) and token_id not in removed_ids:
                score, token_count = best_paths[start]
                paths.append((score + scored_tokens[token_id][1], token_count + 1))
        best_paths.append(max(paths))
    return best_paths[-1][1]


def _count_wordpiece_tokens(vocabulary: Vocabulary, text: str, removed_ids: Set[int]) -> int:
    """Return the length of the greedy longest-match segmentation of `text`."""
    token_count, start = 0, 0
    while True:
        candidates = ((end, vocabulary.token_to_id.get(text[:end])) for end in range(len(text), start, -1))
        end = next(
            (end for end, token_id in candidates if token_id is not None and token_id not in removed_ids),
            start + 1,
        )
        token_count += 1
        if end >= len(text):
            return token_count
        text, start = vocabulary.prefix + text[end:], len(vocabulary.prefix)
