"""Select the tokens to remove, and report which word list entries the selection covers.

A tokenization is covered if at least one of its tokens is removed. An entry is covered if all of its
tokenizations are. The field names of the dataclasses in this module are keys of the JSON output.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from hashlib import sha256
from itertools import chain

from toxprune_surgery.planning.costs import CostModel
from toxprune_surgery.planning.listed_tokens import ListedTokens
from toxprune_surgery.planning.options import Policy, SelectionOptions
from toxprune_surgery.planning.previous_prune import PreviousPrune
from toxprune_surgery.planning.protection import ProtectionReason, TokenProtection
from toxprune_surgery.planning.subword_selection import SubwordSelector, UncoveredReason
from toxprune_surgery.planning.tokenized_entries import (
    TokenizedEntry,
    find_uncovered_entries,
    tokenize_entries,
)
from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.tokenizer.encoder import Tokenization
from toxprune_surgery.tokenizer.vocabulary import Vocabulary
from toxprune_surgery.wordlist.matcher import Entry, WordList

# In a longer list, `minimal` selects subwords only for the primary forms of the less beneficial entries.
_MAX_COMPLETE_ENTRIES = 3000


@dataclass(frozen=True)
class RemovedToken:
    """A token that the plan removes."""

    id: int
    token: str
    reason: (
        str  # "word" if it contains a listed word, "piece" if it is a subword of one, "id" for --token-ids
    )
    entry: str  # empty for "id"
    cost: float  # the growth of clean text, in percent, if only this token is removed


@dataclass(frozen=True)
class ProtectedToken:
    """A token that contains a listed word and is not removed."""

    id: int
    token: str
    reason: ProtectionReason
    suppressed: bool  # whether it is added to suppress_tokens, which not every runtime applies
    cost: float


@dataclass(frozen=True)
class UncoveredEntry:
    """An entry that the pruned model can still generate with one of its original tokenizations."""

    entry: str
    written: str  # the most likely uncovered form: "darn", "Darn" or "DARN"
    tokens: tuple[str, ...]  # the tokens of that form
    usual: bool  # whether that is the primary form: after a space, and lowercase unless case-sensitive
    reason: UncoveredReason


@dataclass(frozen=True)
class Selection:
    """The tokens that a prune removes, and their effect on the word list and on clean text."""

    removed: tuple[RemovedToken, ...]
    spared: tuple[ProtectedToken, ...]
    broken: tuple[str, ...]  # the covered entries, including their uppercase forms
    survivors: tuple[UncoveredEntry, ...]  # the uncovered entries, most likely to be generated first
    spellable: tuple[str, ...]  # the uncovered single words
    spellable_phrases: tuple[str, ...]  # the uncovered phrases
    spellable_in_capitals: tuple[str, ...]  # the entries of `spellable` that are uncovered only in uppercase
    # This prune's growth of each reference text, in percent. Keys: a language code, "code" or "corpus".
    damage_by_text: dict[str, float]
    earlier: PreviousPrune | None

    @property
    def damage(self) -> float:
        """The largest growth of a reference text, in percent, including previous prunes."""
        return max(0, *self.damage_by_text.values()) + (self.earlier.damage if self.earlier else 0.0)

    @property
    def has_removed_subwords(self) -> bool:
        return any(token.reason == "piece" for token in self.removed)

    @property
    def suppressed_ids(self) -> list[int]:
        return [token.id for token in self.spared if token.suppressed]


def select_tokens(
    tokenizer: Tokenizer,
    wordlist: WordList,
    listed: ListedTokens,
    protection: TokenProtection,
    cost_model: CostModel,
    selection_options: SelectionOptions,
    previous_prune: PreviousPrune | None,
) -> Selection:
    """Apply `selection_options.policy`."""
    vocabulary, policy, fraction = tokenizer.vocabulary, selection_options.policy, selection_options.fraction
    token_matches = listed.entries_by_id
    complete_count = len(wordlist) if policy == Policy.SUBWORDS else _MAX_COMPLETE_ENTRIES
    tokenized_entries = tokenize_entries(
        tokenizer,
        wordlist.text_entries,
        cost_model.benefit_estimator.estimate_relative_frequency,
        complete_count,
    )
    # Maps each selected token to the text of the entry that it is reported under.
    selected = {
        token_id: entries[0].text if entries else ""
        for token_id, entries in token_matches.items()
        if not protection.get_reason(token_id)
    }
    selector = None
    if policy == Policy.SUBWORDS:
        entry_by_subword = {
            token_id: tokenized.entry.text
            for tokenized in reversed(tokenized_entries)
            for token_id in chain(*tokenized.tokenizations)
        }
        selected = {
            token_id: entry
            for token_id, entry in entry_by_subword.items()
            if not protection.get_reason(token_id)
        } | selected
    elif policy == Policy.MINIMAL:
        selector = SubwordSelector(
            tokenized_entries, protection, cost_model, selection_options.max_damage / 100
        )
        if not (previous_prune and previous_prune.took_these_pieces):
            previous_damage = previous_prune.damage / 100 if previous_prune else 0
            subword_ids = selector.select_subwords(set(selected), previous_damage)
            selected |= _attribute_subwords(subword_ids, tokenized_entries)

    removed_ids = _sample_fraction(selected, fraction, selection_options.seed)
    protected_ids = sorted(token_matches.keys() - removed_ids)
    damage_by_id = cost_model.compute_individual_damage([*removed_ids, *protected_ids])

    def get_uncovered_reason(tokenized: TokenizedEntry, tokenization: Tokenization) -> UncoveredReason:
        if not selected.keys().isdisjoint(tokenization):
            return UncoveredReason.OUTSIDE_FRACTION
        if not token_matches.keys().isdisjoint(tokenization):
            return UncoveredReason.PROTECTED
        if policy == Policy.SUBWORDS:
            is_standard_form = tokenization in tokenized.tokenizations
            return UncoveredReason.PROTECTED if is_standard_form else UncoveredReason.POLICY
        if tokenized.entry.is_phrase:
            return UncoveredReason.PHRASE
        return selector.get_uncovered_reason(tokenized, tokenization) if selector else UncoveredReason.POLICY

    uncovered = [
        *_iter_uncovered_classes(vocabulary, listed, protected_ids),
        *find_uncovered_entries(tokenizer, tokenized_entries, removed_ids),
    ]
    uncovered_entry_ids = {id(tokenized.entry) for tokenized, _ in uncovered}  # hashing an Entry is slow
    return Selection(
        removed=tuple(
            RemovedToken(
                id=token_id,
                token=vocabulary.format_token(token_id),
                reason="piece" if token_id not in token_matches else "word" if selected[token_id] else "id",
                entry=selected[token_id],
                cost=100 * damage_by_id[token_id],
            )
            for token_id in sorted(removed_ids)
        ),
        spared=tuple(
            ProtectedToken(
                id=token_id,
                token=vocabulary.format_token(token_id),
                reason=protection.get_reason(token_id) or ProtectionReason.OUTSIDE_FRACTION,
                suppressed=bool(fraction) and protection.is_suppressible(token_id),
                cost=100 * damage_by_id[token_id],
            )
            for token_id in protected_ids
        ),
        broken=tuple(entry.text for entry in wordlist if id(entry) not in uncovered_entry_ids),
        survivors=tuple(
            UncoveredEntry(
                entry=tokenized.entry.text,
                written=vocabulary.decode_tokens(tokenization).strip(),
                tokens=tuple(map(vocabulary.format_token, tokenization)),
                usual=tokenization == tokenized.tokenizations[0],
                reason=get_uncovered_reason(tokenized, tokenization),
            )
            for tokenized, tokenization in uncovered
        ),
        spellable=tuple(tokenized.entry.text for tokenized, _ in uncovered if not tokenized.entry.is_phrase),
        spellable_phrases=tuple(
            tokenized.entry.text for tokenized, _ in uncovered if tokenized.entry.is_phrase
        ),
        spellable_in_capitals=tuple(
            tokenized.entry.text
            for tokenized, tokenization in uncovered
            if not tokenized.entry.is_phrase and tokenization in tokenized.uppercase_tokenizations
        ),
        damage_by_text={
            name: 100 * growth for name, growth in cost_model.compute_damage(removed_ids).items()
        },
        earlier=previous_prune,
    )


def _iter_uncovered_classes(
    vocabulary: Vocabulary, listed: ListedTokens, protected_ids: list[int]
) -> Iterator[tuple[TokenizedEntry, Tokenization]]:
    """Yield each character class that has a member in one of `protected_ids`, with the first such token."""
    first_id_by_entry: dict[Entry, int] = {}
    for token_id in protected_ids:
        for entry in listed.entries_by_id[token_id]:
            if entry.characters and not vocabulary.has_partial_character(token_id):
                first_id_by_entry.setdefault(entry, token_id)
    for entry, token_id in first_id_by_entry.items():
        yield TokenizedEntry(entry, 1, [(token_id,)]), (token_id,)


def _attribute_subwords(subword_ids: list[int], tokenized_entries: list[TokenizedEntry]) -> dict[int, str]:
    """Map each of `subword_ids` to the text of the most frequent entry that uses it."""
    entry_by_subword: dict[int, str] = {}
    pending_ids = set(subword_ids)
    for tokenized in sorted(tokenized_entries, key=lambda tokenized: -tokenized.relative_frequency):
        if pending_ids and tokenized.entry.weight and not tokenized.entry.is_phrase:
            used_ids = pending_ids.intersection(chain(*tokenized.get_weights()))
            entry_by_subword |= dict.fromkeys(used_ids, tokenized.entry.text)
            pending_ids -= used_ids
    return entry_by_subword


def _sample_fraction(token_ids: Collection[int], fraction: float, seed: int) -> set[int]:
    """Return a prefix of a seeded permutation, so that a smaller `fraction` is a subset of a larger one."""
    if fraction == 1:
        return set(token_ids)
    shuffled_ids = sorted(token_ids, key=lambda token_id: sha256(f"{seed}:{token_id}".encode()).digest())
    return set(shuffled_ids[: round(fraction * len(shuffled_ids))])
