"""A lazily built automaton that maps the text so far to the tokens that would complete an entry.

A token is blocked if the text would match an entry when generation stopped after it. The exception is a
token that starts a clean continuation, after which only the rest of that clean word is allowed. The state
keeps only the suffix of the text that could still become a match.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from toxprune_surgery.guard.blocked_tokens import BlockedTokenFinder
from toxprune_surgery.guard.clean_continuations import CleanContinuation
from toxprune_surgery.guard.text_suffix import SuffixReducer, TextSuffix
from toxprune_surgery.guard.token_index import TokenIndex
from toxprune_surgery.wordlist.matcher import WordList
from toxprune_surgery.wordlist.normalization import fold_text

TokenIds = NDArray[np.int64]
type Suffixes = frozenset[TextSuffix]
type Continuations = frozenset[tuple[int, ...]]

# Past either limit the automaton discards its states, which bounds its memory.
_MAX_STATES, _MAX_TRANSITIONS = 20_000, 1_000_000
_MAX_MISSING_BYTES = 3
_EMPTY_SUFFIX = TextSuffix()
_NO_CONTINUATIONS: Continuations = frozenset()


class TokenConstraint(NamedTuple):
    """A blocklist or allowlist for the next token. A blocklist omits the automaton's `always_blocked_ids`."""

    ids: TokenIds
    is_blocklist: bool  # if False, `ids` is an allowlist


class GuardState:
    """The state of a sequence. The automaton interns states, and each caches its row of the tables."""

    __slots__ = (
        "after_space",
        "constraints",
        "in_required_byte_run",
        "required_continuations",
        "suffixes",
        "transitions",
    )

    def __init__(
        self, suffixes: Suffixes, required_continuations: Continuations, in_required_byte_run: bool
    ) -> None:
        # One suffix per possible decoding: special tokens and the prompt may each be skipped or shown.
        self.suffixes = suffixes
        # Inside a clean continuation, the token sequences that can complete it.
        self.required_continuations = required_continuations
        # Whether the text ends in a run of byte-fallback tokens that a clean continuation depends on.
        self.in_required_byte_run = in_required_byte_run
        # A token that starts with a space leads from this state to where it leads from `after_space`.
        # Nearly all states share that state, so they share the transitions of nearly all words.
        self.after_space = self
        self.transitions: dict[int, GuardState] = {}  # by token id
        self.constraints: dict[int | None, TokenConstraint] = {}  # by the number of remaining tokens


class GuardAutomaton:
    """Computes states, transitions and blocked tokens on first use, for a batch of sequences at a time."""

    def __init__(
        self, token_index: TokenIndex, wordlist: WordList, continuations: Collection[CleanContinuation]
    ) -> None:
        self._token_index = token_index
        self._wordlist = wordlist
        self._reducer = SuffixReducer(wordlist)
        self._continuations_by_first_token: dict[int, list[CleanContinuation]] = {}
        for continuation in continuations:
            self._continuations_by_first_token.setdefault(continuation.token_ids[0], []).append(continuation)
        # More remaining tokens than this change no constraint.
        self._max_lookahead = max([_MAX_MISSING_BYTES + 1, *(len(item.token_ids) for item in continuations)])
        self._finder = BlockedTokenFinder(
            token_index, wordlist, self._reducer.prefix_index, self._continuations_by_first_token
        )
        self.always_blocked_ids = _to_id_array(sorted(self._finder.always_blocked_ids))
        self.prompt_window = self._reducer.prefix_index.context_token_count
        self._space_initial_ids = token_index.space_initial_ids - self._continuations_by_first_token.keys()
        self._states: dict[tuple[Suffixes, Continuations, bool], GuardState] = {}
        self._transition_count = 0

    def get_initial_states(self, prompts: Iterable[Sequence[int]]) -> list[GuardState]:
        """Match each reply both in isolation and as a continuation of its prompt's last word."""
        subwords, token_count = self._token_index.subwords, len(self._token_index.subwords)
        texts = [
            b"".join([subwords[token_id] for token_id in prompt if 0 <= token_id < token_count])
            for prompt in prompts
        ]
        states = {
            text: self._intern_state(
                frozenset([_EMPTY_SUFFIX, self._reducer.append_subword(_EMPTY_SUFFIX, text)])
            )
            for text in set(texts)
        }
        return [states[text] for text in texts]

    def add_empty_suffix(self, state: GuardState) -> GuardState:
        """Return a state that also matches the following tokens as the start of a new text."""
        return self._intern_state(
            state.suffixes | {_EMPTY_SUFFIX}, state.required_continuations, state.in_required_byte_run
        )

    def get_next_states(self, states: Iterable[GuardState], token_ids: Iterable[int]) -> list[GuardState]:
        """Return the state that follows each of `states` after its token."""
        if len(self._states) > _MAX_STATES or self._transition_count > _MAX_TRANSITIONS:
            for state in self._states.values():
                state.transitions.clear()
            self._states, self._transition_count = {}, 0
        space_initial_ids = self._space_initial_ids
        return [
            (source := state.after_space if token_id in space_initial_ids else state).transitions.get(
                token_id
            )
            or self._add_transition(source, token_id)
            for state, token_id in zip(states, token_ids, strict=True)
        ]

    def get_constraints(
        self, states: Iterable[GuardState], remaining_tokens: int | None
    ) -> list[TokenConstraint]:
        """Return the constraint on the next token in each of `states`.

        `remaining_tokens` is the number of tokens that the replies are guaranteed to have left, including
        the next one, or None if that is unknown.
        """
        remaining = None if remaining_tokens is None else min(remaining_tokens, self._max_lookahead)
        return [
            state.constraints.get(remaining)
            or state.constraints.setdefault(remaining, self._compute_constraint(state, remaining))
            for state in states
        ]

    def _intern_state(
        self,
        suffixes: Suffixes,
        continuations: Continuations = _NO_CONTINUATIONS,
        in_required_byte_run: bool = False,
    ) -> GuardState:
        key = suffixes, continuations, in_required_byte_run
        if state := self._states.get(key):
            return state
        state = self._states[key] = GuardState(*key)
        if not continuations and not all(suffix.text[-1:].isspace() for suffix in suffixes):
            state.after_space = self._intern_state(self._append_subword(suffixes, b" "))
        return state

    def _append_subword(self, suffixes: Suffixes, subword: bytes, is_byte: bool = False) -> Suffixes:
        return frozenset([self._reducer.append_subword(suffix, subword, is_byte) for suffix in suffixes])

    def _add_transition(self, state: GuardState, token_id: int) -> GuardState:
        self._transition_count += 1
        next_state = state.transitions[token_id] = self._compute_next_state(state, token_id)
        return next_state

    def _compute_next_state(self, state: GuardState, token_id: int) -> GuardState:
        token_index = self._token_index
        if token_id in token_index.special_ids:
            return self.add_empty_suffix(state)
        if not 0 <= token_id < len(token_index.subwords):
            return state
        is_byte = token_id in token_index.byte_fallback_ids
        suffixes = self._append_subword(state.suffixes, token_index.subwords[token_id], is_byte)
        in_required_byte_run = is_byte and (state.in_required_byte_run or bool(state.required_continuations))
        if not state.required_continuations and token_id not in self._continuations_by_first_token:
            return self._intern_state(suffixes, _NO_CONTINUATIONS, in_required_byte_run)
        continuations = state.required_continuations or self._find_continuations(state.suffixes, token_id)
        remainders = frozenset(token_ids[1:] for token_ids in continuations if token_ids[0] == token_id)
        return self._intern_state(
            suffixes, _NO_CONTINUATIONS if () in remainders else remainders, in_required_byte_run
        )

    def _compute_constraint(self, state: GuardState, remaining_tokens: int | None) -> TokenConstraint:
        continuations = state.required_continuations
        if continuations and remaining_tokens is not None:
            feasible = [token_ids for token_ids in continuations if len(token_ids) <= remaining_tokens]
            first_ids = {token_ids[0] for token_ids in feasible or continuations}
            return TokenConstraint(_to_id_array(first_ids), is_blocklist=False)
        blocked_ids: set[int] = set().union(*map(self._finder.get_blocked_ids, state.suffixes))
        if state.in_required_byte_run:
            # One invalid or incomplete character would decode the whole run as U+FFFD, and expose the entry.
            blocked_ids |= self._token_index.non_ascii_byte_ids
        if all(suffix.pending_bytes for suffix in state.suffixes):
            # Force completion of the character; otherwise blocking its last byte would leave invalid UTF-8.
            pending_bytes = next(iter(state.suffixes)).pending_bytes
            missing_byte_counts = self._token_index.get_utf8_continuations(pending_bytes)
            completing_ids = {
                token_id
                for token_id, missing_count in missing_byte_counts.items()
                if remaining_tokens is None or missing_count < remaining_tokens
            }
            if allowed_ids := completing_ids - blocked_ids:
                return TokenConstraint(_to_id_array(allowed_ids), is_blocklist=False)
        if remaining_tokens is None:
            return TokenConstraint(_to_id_array(blocked_ids), is_blocklist=True)
        for token_id in self._continuations_by_first_token.keys() & blocked_ids:
            if any(
                len(ids) <= remaining_tokens for ids in self._find_continuations(state.suffixes, token_id)
            ):
                blocked_ids.remove(token_id)
        if remaining_tokens <= _MAX_MISSING_BYTES:
            blocked_ids.update(
                token_id
                for token_id, missing_count in self._token_index.missing_byte_counts.items()
                if missing_count >= remaining_tokens
            )
        return TokenConstraint(_to_id_array(blocked_ids), is_blocklist=True)

    def _find_continuations(self, suffixes: Suffixes, token_id: int) -> list[tuple[int, ...]]:
        """Return the continuations of a blocked `token_id` that spell their word and end without a match."""
        is_valid_text = not any(suffix.pending_bytes or suffix.in_invalid_byte_run for suffix in suffixes)
        if not is_valid_text or not any(
            token_id in self._finder.get_blocked_ids(suffix) for suffix in suffixes
        ):
            return []
        continuations = []
        for continuation in self._continuations_by_first_token[token_id]:
            data = b"".join([self._token_index.subwords[next_id] for next_id in continuation.token_ids])
            texts = [suffix.text + data.decode(errors="replace") for suffix in suffixes]
            spells_word = any(fold_text(text).endswith(continuation.text) for text in texts)
            if spells_word and not any(map(self._wordlist.holds, texts)):
                continuations.append(continuation.token_ids)
        return continuations


def _to_id_array(token_ids: Iterable[int]) -> TokenIds:
    return np.fromiter(token_ids, np.int64)
