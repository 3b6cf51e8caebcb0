"""Find the tokens that would complete a match after a given text suffix.

Indexes propose a superset of the tokens that interact with the suffix, and the matcher decides each of those.
"""

from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache

from toxprune_surgery.guard.text_suffix import TextSuffix, to_canonical_context
from toxprune_surgery.guard.token_index import TokenIndex, get_incomplete_bytes, to_search_key
from toxprune_surgery.tokenizer.vocabulary import WORD_CONTINUATION_MARKER
from toxprune_surgery.wordlist.character_class import CharacterClass
from toxprune_surgery.wordlist.entry import Entry
from toxprune_surgery.wordlist.markup import decode_escapes, find_incomplete_escape, get_escape_completion
from toxprune_surgery.wordlist.matcher import WordList
from toxprune_surgery.wordlist.normalization import find_cluster_start, fold_text
from toxprune_surgery.wordlist.prefix_index import PrefixIndex

_CACHE_SIZE = 20_000

type _Remainder = tuple[str, bool]  # the rest of an entry's search key, and whether a boundary must follow


class BlockedTokenFinder:
    """Splits the blocked tokens into `always_blocked_ids`, and those that `get_blocked_ids` adds per suffix.

    Args:
        token_index: The vocabulary.
        wordlist: The entries and exceptions.
        prefix_index: The prefixes of both.
        conditional_ids: Tokens that the caller may unblock, which are kept out of `always_blocked_ids`.
    """

    def __init__(
        self,
        token_index: TokenIndex,
        wordlist: WordList,
        prefix_index: PrefixIndex,
        conditional_ids: Iterable[int],
    ) -> None:
        self._token_index = token_index
        self._wordlist = wordlist
        self._prefix_index = prefix_index
        self._remainders_by_prefix: dict[str, set[_Remainder]] = {}
        for prefix, remainder in _iter_key_splits([*wordlist, *wordlist.exceptions]):
            self._remainders_by_prefix.setdefault(prefix, set()).add(remainder)
        self._blocked_characters = _merge_classes(wordlist)
        self.get_blocked_ids = lru_cache(_CACHE_SIZE)(self._compute_blocked_ids)
        self._get_self_matching_ids = lru_cache(_CACHE_SIZE)(self._compute_self_matching_ids)
        self._get_completing_ids = lru_cache(_CACHE_SIZE)(self._compute_completing_ids)
        self._get_matching_after_escape = lru_cache(16)(self._compute_matching_after_escape)
        # The tokens that contain a whole entry. The preceding text can only cancel those matches.
        self._containing_ids = set(wordlist.entry_index.match_batch(token_index.texts))
        exception_ids = self._find_tokens(remainder for _, remainder in _iter_key_splits(wordlist.exceptions))
        unconditional_ids = self._containing_ids - exception_ids - set(conditional_ids)
        for context in ("", WORD_CONTINUATION_MARKER):
            unconditional_ids = self._select_matching_ids(TextSuffix(context), unconditional_ids)
        self._containing_ids -= unconditional_ids
        self.always_blocked_ids = unconditional_ids | self._select_dead_ends(
            b"", token_index.missing_byte_counts
        )

    def _compute_blocked_ids(self, suffix: TextSuffix) -> set[int]:
        token_index = self._token_index
        if suffix.pending_bytes:  # any token but a continuation byte leaves U+FFFD, which ends a word
            candidate_ids = set(token_index.continuation_byte_ids)
            blocked_ids = self._get_self_matching_ids("") - candidate_ids
            blocked_ids |= self._select_dead_ends(suffix.pending_bytes, candidate_ids)
            return blocked_ids | self._select_matching_ids(suffix, candidate_ids)
        text, blocked_ids, candidate_ids = suffix.text, set(), set(self._find_escape_candidates(suffix.text))
        for folded in _fold_readings(text):
            blocked_ids |= self._get_self_matching_ids(to_canonical_context(folded, len(folded)))
            candidate_ids.update(
                token_index.get_composing_ids(folded[find_cluster_start(folded, len(folded)) :])
            )
            for start in self._prefix_index.list_partial_matches(folded):
                candidate_ids |= self._get_completing_ids(to_search_key(folded[start:]))
        if self._wordlist.exceptions and self._has_new_match(text, text + WORD_CONTINUATION_MARKER):
            blocked_ids.update(token_index.word_initial_ids)  # they would undo an exception
        return (blocked_ids - candidate_ids) | self._select_matching_ids(suffix, candidate_ids)

    def _compute_self_matching_ids(self, context: str) -> set[int]:
        return self._select_matching_ids(TextSuffix(context), self._containing_ids)

    def _compute_completing_ids(self, prefix: str) -> set[int]:
        return self._find_tokens(self._remainders_by_prefix.get(prefix, ()))

    def _find_tokens(self, remainders: Iterable[_Remainder]) -> set[int]:
        token_ids: set[int] = set()
        for key, require_boundary in remainders:
            index = self._token_index
            token_ids.update(index.find_by_key(key, require_boundary) if key else index.keyless_prefix_ids)
        return token_ids

    def _find_escape_candidates(self, text: str) -> Iterator[int]:
        """Yield the tokens that may match by completing the escape that `text` ends in."""
        if "\\" not in text or (escape_start := find_incomplete_escape(text)) == len(text):
            return
        pattern = get_escape_completion(text[escape_start:])
        yield from self._get_matching_after_escape(pattern)
        for completion, token_ids in self._token_index.group_by_prefix(pattern).items():
            completed = text + completion
            folded = fold_text(decode_escapes(completed).text)
            has_partial_match = bool(self._prefix_index.list_partial_matches(folded))
            if has_partial_match or self._wordlist.entry_index.has_match(completed):
                yield from token_ids

    def _compute_matching_after_escape(self, pattern: str) -> list[int]:
        """Return the tokens that contain an entry after the prefix that matches `pattern`."""
        rests = {
            token_id: self._token_index.texts[token_id][len(completion) :]
            for completion, token_ids in self._token_index.group_by_prefix(pattern).items()
            for token_id in token_ids
        }
        token_ids = list(rests)
        return [token_ids[index] for index in self._wordlist.entry_index.match_batch(list(rests.values()))]

    def _select_dead_ends(self, pending_bytes: bytes, token_ids: Iterable[int]) -> set[int]:
        """Return the `token_ids` that end inside a character that can only become a class member."""
        characters, subwords = self._blocked_characters, self._token_index.subwords
        return {
            token_id
            for token_id in token_ids
            if characters
            and characters.begins_only_members(get_incomplete_bytes(pending_bytes + subwords[token_id]))
        }

    def _select_matching_ids(self, suffix: TextSuffix, candidate_ids: Collection[int]) -> set[int]:
        """Return the `candidate_ids` that add a match to `suffix`."""
        if not candidate_ids:
            return set()
        token_ids, subwords = list(candidate_ids), self._token_index.subwords
        texts = [
            suffix.text + (suffix.pending_bytes + subwords[token_id]).decode(errors="replace")
            for token_id in token_ids
        ]
        indices: Iterable[int] = self._wordlist.match_batch(texts)
        if self._wordlist.holds(suffix.text):  # a match in the prompt must not block the tokens after it
            indices = [index for index in indices if self._has_new_match(suffix.text, texts[index])]
        return {token_ids[index] for index in indices}

    def _has_new_match(self, text: str, extended_text: str) -> bool:
        existing = {(match.entry, match.start) for match in self._wordlist.find_matches(text)}
        return any(
            (match.entry, match.start) not in existing for match in self._wordlist.find_matches(extended_text)
        )


def _fold_readings(text: str) -> set[str]:
    """Return `text` folded, as written and with its escapes decoded."""
    return {fold_text(text), fold_text(decode_escapes(text).text)} if "\\" in text else {fold_text(text)}


def _iter_key_splits(entries: Iterable[Entry]) -> Iterator[tuple[str, _Remainder]]:
    """Yield each way in which a token boundary can divide the search key of an entry."""
    for entry in entries:
        for form in entry.folded_forms:
            key = to_search_key(form)
            for length in range(0 if not to_search_key(form[0]) else 1, len(key)):
                yield key[:length], (key[length:], entry.bounded_end)
            if not form[-1].isascii() or not to_search_key(form[-1]):  # a mark or gap character is missing
                yield key, ("", False)


def _merge_classes(wordlist: WordList) -> CharacterClass | None:
    """Return the characters of all class entries, except those that an exception can contain."""
    if not wordlist.class_entries:
        return None
    members = "".join(entry.characters.expression for entry in wordlist if entry.characters)
    kept = "".join(
        entry.characters.expression
        if entry.characters
        else "".join(rf"\U{ord(char):08x}" for char in entry.text + entry.stem)
        for entry in wordlist.exceptions
    )
    return CharacterClass("", f"[[{members}]--[{kept}]]" if kept else f"[{members}]")
