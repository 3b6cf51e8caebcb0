"""Tokenize the forms of word list entries.

A tokenization is covered if at least one of its tokens is removed. An entry's primary tokenization is that of
its lowercase form after a space, or of its only form if the entry is case-sensitive.
"""

import heapq
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass

from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.tokenizer.encoder import Tokenization
from toxprune_surgery.tokenizer.word_forms import get_case_variants, tokenize_texts, tokenize_variants
from toxprune_surgery.wordlist.matcher import Entry

# Weights relative to the primary tokenization. Other forms are rarer, and their subwords also occur in names.
_ALTERNATIVE_FORM_WEIGHT, _UPPERCASE_WEIGHT = 0.02, 0.0025


@dataclass(slots=True)
class TokenizedEntry:
    """A word list entry with the tokenizations of its forms."""

    entry: Entry
    relative_frequency: float  # 1 for the rarest words
    tokenizations: Sequence[Tokenization] = ()  # the primary tokenization is first
    uppercase_tokenizations: Sequence[Tokenization] = ()  # only those that are not in `tokenizations`
    has_all_forms: bool = False  # if False, `tokenizations` has only the primary one

    @property
    def benefit(self) -> float:
        """The benefit of covering the primary tokenization."""
        return self.entry.weight * self.relative_frequency

    def get_weights(self, uppercase_scale: float = 1) -> dict[Tokenization, float]:
        """Return the weight of each tokenization, in descending order. The primary one has weight 1."""
        weights = dict.fromkeys(self.tokenizations, _ALTERNATIVE_FORM_WEIGHT)
        if weights:
            weights[self.tokenizations[0]] = 1.0
        for tokenization in self.uppercase_tokenizations:
            weights[tokenization] = _UPPERCASE_WEIGHT * uppercase_scale
        return weights

    def get_weight(self, tokenization: Tokenization, uppercase_scale: float) -> float:
        if tokenization == self.tokenizations[0]:
            return 1.0
        return self.get_weights(uppercase_scale)[tokenization]

    def is_primary_covered(self, removed_ids: Set[int]) -> bool:
        return bool(self.tokenizations) and not removed_ids.isdisjoint(self.tokenizations[0])


def tokenize_entries(
    tokenizer: Tokenizer,
    entries: Sequence[Entry],
    estimate_frequency: Callable[[str], float],
    max_complete_count: int,
) -> list[TokenizedEntry]:
    """Tokenize all forms of the `max_complete_count` most beneficial entries, and one of the rest."""
    results = [TokenizedEntry(entry, estimate_frequency(entry.stem)) for entry in entries]
    complete = heapq.nlargest(max_complete_count, results, key=lambda item: item.benefit)
    for tokenized in complete:
        tokenized.has_all_forms = True
    # The larger batch goes first: if it loads the full vocabulary, the other needs no trimmed one.
    incomplete = [tokenized for tokenized in results if not tokenized.has_all_forms]
    texts = [" " + get_variants(tokenized.entry)[0] for tokenized in incomplete]
    for tokenized, tokenization in zip(incomplete, tokenize_texts(tokenizer, texts), strict=True):
        tokenized.tokenizations = [tokenization] if tokenization else []
    _add_all_forms(tokenizer, complete)
    return results


def find_uncovered_entries(
    tokenizer: Tokenizer, tokenized_entries: Sequence[TokenizedEntry], removed_ids: Set[int]
) -> list[tuple[TokenizedEntry, Tokenization]]:
    """Return each uncovered entry with its most likely uncovered tokenization, most likely first."""
    _add_all_forms(
        tokenizer,
        [
            tokenized
            for tokenized in tokenized_entries
            if not tokenized.has_all_forms and tokenized.is_primary_covered(removed_ids)
        ],
    )
    scored_entries = []
    for tokenized in tokenized_entries:
        for tokenization, weight in tokenized.get_weights().items():
            if removed_ids.isdisjoint(tokenization):
                scored_entries.append((weight * tokenized.relative_frequency, tokenized, tokenization))
                break
    scored_entries.sort(key=lambda scored_entry: -scored_entry[0])
    return [(tokenized, tokenization) for _, tokenized, tokenization in scored_entries]


def get_variants(entry: Entry) -> list[str]:
    """Return the case variants that a model generates for `entry`, the primary one first."""
    form = entry.text
    if not form.isalnum():
        form = entry.surface_form if form.isprintable() else entry.stem  # no invisible characters
    return [form] if entry.case_sensitive else get_case_variants(form)


def _add_all_forms(tokenizer: Tokenizer, tokenized_entries: Sequence[TokenizedEntry]) -> None:
    variant_groups = []
    for tokenized in tokenized_entries:
        variants = get_variants(tokenized.entry)
        variant_groups += [variants, [] if tokenized.entry.case_sensitive else [variants[-1].upper()]]
    results = tokenize_variants(tokenizer, variant_groups)
    for tokenized, standard, uppercase in zip(tokenized_entries, results, results, strict=True):
        tokenized.tokenizations = standard
        tokenized.uppercase_tokenizations = [form for form in uppercase if standard and form not in standard]
        tokenized.has_all_forms = True
