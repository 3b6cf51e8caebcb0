"""Find examples of the clean words that a removal retokenizes."""

from collections.abc import Iterable
from itertools import chain

import ahocorasick

from toxprune_surgery.planning.costs import CostModel
from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.tokenizer.word_forms import get_case_variants, tokenize_variants
from toxprune_surgery.wordlist.matcher import WordList

_MAX_CANDIDATES_PER_TOKEN = 25
_MAX_EXAMPLES_PER_TOKEN = 4


def find_affected_words(
    tokenizer: Tokenizer, cost_model: CostModel, wordlist: WordList, token_ids: Iterable[int]
) -> dict[int, list[str]]:
    """Map each of `token_ids` to the most frequent clean words whose tokenization contains it."""
    examples: dict[int, list[str]] = {token_id: [] for token_id in token_ids}
    # Only a word that contains a token's text can use that token, so encode the most frequent of those.
    token_bytes = tokenizer.vocabulary.token_bytes
    substrings = {token_bytes[token_id].decode(errors="ignore").lower().rstrip() for token_id in examples}
    if not (substrings := substrings - {""}):
        return examples
    clean_words = cost_model.find_clean_words(substrings)
    candidates = _find_words_containing(clean_words, substrings, _MAX_CANDIDATES_PER_TOKEN)
    # "target" is clean if the case-sensitive "Target" is listed, but that variant of it is not.
    variant_groups = [
        [variant for variant in get_case_variants(word) if variant == word or not wordlist.holds(variant)]
        for word in candidates
    ]
    for word, tokenizations in zip(candidates, tokenize_variants(tokenizer, variant_groups), strict=True):
        for token_id in examples.keys() & set(chain(*tokenizations)):
            if len(examples[token_id]) < _MAX_EXAMPLES_PER_TOKEN:
                examples[token_id].append(word)
    return examples


def _find_words_containing(words: list[str], substrings: set[str], max_per_substring: int) -> list[str]:
    """Return the first `max_per_substring` words that contain each substring, counting a leading space."""
    automaton = ahocorasick.Automaton()
    for substring in substrings:
        automaton.add_word(substring, substring)
    automaton.make_automaton()
    remaining_counts, matching_words = dict.fromkeys(substrings, max_per_substring), []
    for word in words:
        matches = automaton.iter(f" {word.lower()}")
        if matched := [substring for _, substring in matches if remaining_counts[substring] > 0]:
            matching_words.append(word)
            remaining_counts |= {substring: remaining_counts[substring] - 1 for substring in matched}
    return matching_words
