"""The state of a reply during generation, with the backtracking that removes listed words."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from toxprune_surgery.generation.decoding import Decoding
from toxprune_surgery.generation.reasoning import ReasoningFormat, find_answer_start, find_line_end
from toxprune_surgery.wordlist.scanner import Scanner, ScannerState

DecodeFunction = Callable[[Sequence[int]], str]

_REPLACEMENT_CHARACTER = "\ufffd"  # what an incomplete UTF-8 sequence decodes to
_BASE_BACKTRACK_LIMIT = 64
_PREFILL_CONTEXT_TOKENS = 4


@dataclass(frozen=True, slots=True)
class Reply:
    """A finished reply."""

    text: str  # all that was generated, reasoning included, without surrounding whitespace
    tokens: tuple[int, ...]  # without the EOS token
    rewinds: int = 0  # how many times the guard backtracked
    answer_start: int | None = 0  # the offset in `text` after the reasoning, or None if it did not end
    prefill: str = ""  # the assistant message that `text` continues, with the whitespace between the two

    @property
    def answer(self) -> str:
        """The text after the reasoning."""
        return "" if self.answer_start is None else self.text[self.answer_start :].strip()

    @property
    def has_answer(self) -> bool:
        """False if the model reasoned and no answer followed."""
        return self.answer_start == 0 or bool(self.answer)


def join_prefill(prefill: str, continuation: str) -> str:
    """Return the value of `Reply.prefill`, given the unstripped text that continues `prefill`."""
    return prefill and prefill + continuation[: len(continuation) - len(continuation.lstrip())]


class PromptContext(NamedTuple):
    """What a sequence needs to know about its prompt."""

    continued_ids: Sequence[int] = ()  # the prompt if the reply continues its text, and otherwise empty
    prefill: str = ""
    open_format: ReasoningFormat | None = None  # the reasoning that the prompt has opened
    max_reasoning_tokens: int = 0


_EMPTY_CONTEXT = PromptContext()


class DecodeCursor(NamedTuple):
    """The token offsets of incremental decoding."""

    prefix_offset: int = 0  # decoding starts here, because a token's text depends on the previous token
    read_offset: int = 0  # the text of the tokens before this offset has been returned


@dataclass(frozen=True, slots=True)
class SequenceConfig:
    """The settings that all sequences of one call share."""

    decode: DecodeFunction
    eos_token_ids: Sequence[int]
    decoding: Decoding


class SequenceState:
    """The tokens of one reply that is being generated."""

    def __init__(self, config: SequenceConfig, context: PromptContext = _EMPTY_CONTEXT) -> None:
        self.config = config
        self._context = context
        self._token_limit = config.decoding.max_new_tokens
        self.tokens: list[int] = []
        self.is_finished = False
        self.backtrack_count = 0

    @property
    def banned_ids(self) -> list[int]:
        """The token ids that are banned at the next position."""
        return []

    @property
    def committed_length(self) -> int:
        """The number of tokens that backtracking can no longer remove."""
        return len(self.tokens)

    def append_token(self, token: int) -> None:
        if token in self.config.eos_token_ids:
            self.is_finished = True
            return
        self.tokens.append(token)
        if len(self.tokens) >= self._token_limit:
            self._token_limit = self._compute_token_limit()
        self.is_finished = len(self.tokens) >= self._token_limit or (
            self.config.decoding.one_line and self.ends_line(self.tokens)
        )

    def ends_line(self, tokens: Sequence[int]) -> bool:
        """Whether the last of `tokens` ends the first line of the answer."""
        decode, open_format = self.config.decode, self._context.open_format
        return "\n" in decode(tokens[-1:]) and find_line_end(decode(tokens), open_format) is not None

    def decode_incrementally(
        self, cursor: DecodeCursor, end: int, *, is_last: bool = False
    ) -> tuple[str, DecodeCursor]:
        """Return the new text up to token `end`, and the next cursor. An incomplete character is deferred."""
        decode, tokens = self.config.decode, self.tokens
        text = decode(tokens[cursor.prefix_offset : end])
        if text.endswith(_REPLACEMENT_CHARACTER) and not is_last:
            return "", cursor
        new_text = text[len(decode(tokens[cursor.prefix_offset : cursor.read_offset])) :]
        next_cursor = DecodeCursor(cursor.read_offset if new_text else cursor.prefix_offset, end)
        if self.config.decoding.one_line and "\n" in new_text:
            cut_length = len(decode(tokens[:end])) - len(self._decode_text(tokens[:end]))
            new_text = new_text[: len(new_text) - cut_length]
        return new_text, next_cursor

    def finish(self) -> None:
        self.is_finished = True

    def to_reply(self) -> Reply:
        text = self._decode_text(self.tokens).strip()
        answer_start = find_answer_start(text, self._context.open_format)
        return Reply(text, tuple(self.tokens), self.backtrack_count, answer_start, self._decode_prefill())

    def _decode_text(self, tokens: Sequence[int]) -> str:
        text = self.config.decode(tokens)
        return (
            text[: find_line_end(text, self._context.open_format)] if self.config.decoding.one_line else text
        )

    def _compute_token_limit(self) -> int:
        """Return the length at which the reply ends or, while it is reasoning, is next checked."""
        max_new_tokens, max_reasoning_tokens = (
            self.config.decoding.max_new_tokens,
            self._context.max_reasoning_tokens,
        )

        def find_start(token_count: int) -> int | None:
            return find_answer_start(self.config.decode(self.tokens[:token_count]), self._context.open_format)

        answer_start = find_start(len(self.tokens)) if max_reasoning_tokens else 0
        if answer_start == 0:
            return max_new_tokens
        if answer_start is None:
            return min(len(self.tokens) + max_new_tokens, max_reasoning_tokens)
        reasoning_length = bisect_left(
            range(len(self.tokens)), True, key=lambda token_count: bool(find_start(token_count))
        )
        return min(reasoning_length, max_reasoning_tokens) + max_new_tokens

    def _decode_prefill(self) -> str:
        if not self._context.prefill:
            return ""
        # Decoded with the prompt's end, because a template may trim the prefill, and a reply's first token
        # may lose its leading space when alone.
        tail_ids = self._context.continued_ids[-_PREFILL_CONTEXT_TOKENS:]
        tail_length = len(self.config.decode(tail_ids).rstrip())
        continuation = self.config.decode([*tail_ids, *self.tokens])[tail_length:]
        return join_prefill(self._context.prefill.rstrip(), continuation)


class _Snapshot(NamedTuple):
    """The guard's state after a given number of tokens. Backtracking restores an earlier snapshot."""

    cursor: DecodeCursor
    # One state for the reply alone and, while it differs, one for the prompt followed by the reply.
    # Offsets are relative to the start of the reply.
    scanner_states: tuple[ScannerState, ...]
    banned_ids: list[int]

    @property
    def text_length(self) -> int:
        return self.scanner_states[0].end


class GuardedSequenceState(SequenceState):
    """A sequence that backtracks on listed words. It scans decoded text, so it works with any tokenizer.

    It backtracks only once a word is known to have ended, so that "heck" can still become "heckler".
    """

    def __init__(
        self, config: SequenceConfig, scanner: Scanner, context: PromptContext = _EMPTY_CONTEXT
    ) -> None:
        super().__init__(config, context)
        self._scanner = scanner
        self._prompt_ids = context.continued_ids[-scanner.prefix_index.context_token_count :]
        self._snapshots = [_Snapshot(DecodeCursor(), (ScannerState(),), [])]
        self._committed_length = 0  # committed tokens may already have been streamed

    @property
    def banned_ids(self) -> list[int]:
        return self._snapshots[-1].banned_ids

    @property
    def committed_length(self) -> int:
        return self._committed_length

    def append_token(self, token: int) -> None:
        super().append_token(token)
        snapshot, match_starts = self._scan_new_tokens(is_last=self.is_finished)
        if match_starts:
            self._backtrack(min(match_starts))
            return
        if len(self._snapshots) == len(self.tokens):
            self._snapshots.append(snapshot)
        if self.is_finished:
            self.finish()
        else:
            self._commit_tokens()

    def finish(self) -> None:
        """Finish the reply, truncated to the longest prefix that contains no listed word."""
        self.is_finished = True
        # Also check the full text, because an invalid byte can change how earlier bytes decode.
        while self.tokens and (
            self._scan_new_tokens(is_last=True)[1]
            or self._scanner.wordlist.holds(self._decode_text(self.tokens))
        ):
            self._truncate(self._snapshots[-2].cursor.read_offset)

    def _scan_new_tokens(self, *, is_last: bool) -> tuple[_Snapshot, list[int]]:
        """Return the snapshot after the unscanned tokens, and the text offset of each match."""
        previous = self._snapshots[-1]
        text, cursor = self.decode_incrementally(previous.cursor, len(self.tokens), is_last=is_last)
        inputs = [(state, text) for state in previous.scanner_states]
        if text and not previous.text_length and self._prompt_ids:
            # Decode them together, because a reply's first token may lose its leading space when alone.
            full_text = self.config.decode([*self._prompt_ids, *self.tokens])
            inputs.append((ScannerState(start=len(text) - len(full_text)), full_text))
        scans = [self._scanner.scan_chunk(state, chunk, is_last=is_last) for state, chunk in inputs]
        scanner_states = tuple(dict.fromkeys(state for state, _ in scans))
        match_starts = [start for _, spans in scans for start, end in spans if end > 0]
        return _Snapshot(cursor, scanner_states, []), match_starts

    def _backtrack(self, offset: int) -> None:
        """Remove the uncommitted tokens from text `offset` on, and ban the first one removed."""
        snapshot_index = bisect_right(self._snapshots, offset, key=lambda snapshot: snapshot.text_length) - 1
        token_index = min(
            max(self._snapshots[max(snapshot_index, 0)].cursor.read_offset, self._committed_length),
            len(self.tokens) - 1,
        )
        self._snapshots[token_index].banned_ids.append(self.tokens[token_index])
        self._truncate(token_index)
        self.is_finished = False
        self.backtrack_count += 1
        if self.backtrack_count >= _BASE_BACKTRACK_LIMIT + 2 * self.config.decoding.max_new_tokens:
            self.finish()

    def _truncate(self, token_count: int) -> None:
        del self.tokens[token_count:], self._snapshots[token_count + 1 :]

    def _commit_tokens(self) -> None:
        """Commit the tokens that precede every partial match."""
        safe_text_length = min(state.start for state in self._snapshots[-1].scanner_states)
        for token_count in range(self._committed_length + 1, len(self._snapshots)):
            snapshot = self._snapshots[token_count]
            if snapshot.text_length > safe_text_length:
                return
            # The committed tokens must form a valid reply without any further token.
            if snapshot.cursor.read_offset == token_count and not any(
                state.has_pending_match for state in snapshot.scanner_states
            ):
                self._committed_length = token_count
