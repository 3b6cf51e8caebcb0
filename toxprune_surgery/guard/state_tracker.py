"""Track each sequence's automaton state across calls of the logits processor."""

import numpy as np
from numpy.typing import NDArray

from toxprune_surgery.guard.automaton import GuardAutomaton, GuardState
from toxprune_surgery.guard.generation_context import GenerationContext

TokenArray = NDArray[np.int64]
# A linked list of a sequence's states, from its current length back to the end of the prompt.
type _History = tuple[GuardState, _History | None]


class StateTracker:
    """Derives each sequence's state incrementally from the sequences of the previous call."""

    def __init__(self, automaton: GuardAutomaton) -> None:
        self.automaton = automaton
        self._call_identity: object = None
        self._prompt_length = 0
        self._previous_sequences: TokenArray = np.empty((0, 0), np.int64)
        self._previous_histories: list[_History] = []

    def update_states(self, sequences: TokenArray, context: GenerationContext | None) -> list[GuardState]:
        """Return the state of each row of `sequences`, and store the rows for the next call."""
        call_identity = context.call_identity if context else None
        if call_identity is not self._call_identity:
            self._call_identity = call_identity
            self._previous_sequences, self._previous_histories = sequences[:0], []
            self._prompt_length = context.sequence_length if context else 0
        if self._previous_histories and np.array_equal(self._previous_sequences, sequences[:, :-1]):
            histories = self._append_tokens(self._previous_histories, sequences[:, -1])
        else:
            histories = self._rebuild_histories(sequences)
        self._previous_sequences, self._previous_histories = sequences, histories
        return [state for state, _ in histories]

    def _rebuild_histories(self, sequences: TokenArray) -> list[_History]:
        """Handle new prompts, rows that beam search reordered, and backtracking after a rejected draft."""
        has_context, length = self._call_identity is not None, sequences.shape[1]
        histories: dict[int, _History] = {}
        # Resume from a previous row that equals this one, or else that equals all but its last token.
        previous_length = self._previous_sequences.shape[1]
        for shared_length in (length - 1, length) if previous_length == length - 1 else (length, length - 1):
            rows, parents = self._find_parents(sequences, shared_length, skipped_rows=histories)
            if shared_length < length and rows:
                parents = self._append_tokens(parents, sequences[rows, -1])
            if not has_context and previous_length != length - 1:
                # Outside generate(), the sequence may be a new prompt instead, so keep both interpretations.
                parents = [(self.automaton.add_empty_suffix(state), previous) for state, previous in parents]
            histories.update(zip(rows, parents, strict=True))
        if rows := [row for row in range(len(sequences)) if row not in histories]:
            prompt_length = min(self._prompt_length, length) if has_context else length
            prompts = sequences[rows, max(prompt_length - self.automaton.prompt_window, 0) : prompt_length]
            replayed: list[_History] = [
                (state, None) for state in self.automaton.get_initial_states(prompts.tolist())
            ]
            for token_ids in sequences[rows, prompt_length:].T:
                replayed = self._append_tokens(replayed, token_ids)
            histories.update(zip(rows, replayed, strict=True))
        return [histories[row] for row in range(len(sequences))]

    def _find_parents(
        self, sequences: TokenArray, shared_length: int, skipped_rows: dict[int, _History]
    ) -> tuple[list[int], list[_History]]:
        """Return the rows that share `shared_length` tokens with a previous row, and its history there."""
        rows: list[int] = []
        parents: list[_History] = []
        backtrack_count = self._previous_sequences.shape[1] - shared_length
        if backtrack_count < 0 or len(skipped_rows) == len(sequences):
            return rows, parents
        prefixes = map(np.ndarray.tobytes, self._previous_sequences[:, :shared_length])
        histories_by_prefix = dict(zip(prefixes, self._previous_histories, strict=True))
        for row, prefix in enumerate(sequences[:, :shared_length]):
            history = None if row in skipped_rows else histories_by_prefix.get(prefix.tobytes())
            for _ in range(backtrack_count if history else 0):
                history = history and history[1]
            if history:
                rows.append(row)
                parents.append(history)
        return rows, parents

    def _append_tokens(self, histories: list[_History], token_ids: TokenArray) -> list[_History]:
        states = self.automaton.get_next_states([state for state, _ in histories], token_ids.tolist())
        return list(zip(states, histories, strict=True))
