"""Find the tokens that a word list or --token-ids names. Every policy removes them, whatever they cost."""

import codecs
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from toxprune_surgery.planning.symbols import is_symbol_entry
from toxprune_surgery.tokenizer.vocabulary import Vocabulary
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.text import format_truncated_list
from toxprune_surgery.wordlist.character_class import CharacterClass
from toxprune_surgery.wordlist.matcher import Entry, WordList

MAX_VOCABULARY_FRACTION_PER_ENTRY = 0.01
_MIN_MATCH_LIMIT = 50  # an entry may always match this many tokens, however small the vocabulary
# Below 1 for the byte 0xE4, which begins 4,032 Han characters and 64 hexagram symbols.
_MIN_LEAD_BYTE_MEMBER_FRACTION = 0.98
_THREE_BYTE_LEADS = range(0xE1, 0xF0)
_CODE_POINTS_PER_LEAD_BYTE = 0x1000


@dataclass(frozen=True)
class ListedTokens:
    """The listed token ids, with the entries that match each."""

    entries_by_id: dict[int, list[Entry]]  # the list is empty for a token that only --token-ids names
    explicit_ids: set[int]  # from --token-ids
    # The tokens that contain or begin a character of a listed script, or of any class without punctuation.
    script_ids: set[int]
    # The `script_ids` whose last byte also begins a few other characters, which must encode as before.
    shared_ids: set[int]


def find_listed_tokens(
    vocabulary: Vocabulary, wordlist: WordList, token_ids: Collection[int] = ()
) -> ListedTokens:
    """Ignore the exceptions of `wordlist`: their tokens are listed, and then protected.

    Raises ToxPruneError if one of `token_ids` is not a token, or if a word matches more than
    `MAX_VOCABULARY_FRACTION_PER_ENTRY` of the tokens.
    """
    if unknown_ids := sorted(
        token_id for token_id in token_ids if not (token_id < len(vocabulary) and vocabulary.tokens[token_id])
    ):
        raise ToxPruneError(
            f"--token-ids has ids that are not among this tokenizer's {len(vocabulary):,} tokens: "
            f"{format_truncated_list(unknown_ids)}. Use the ids of this model's tokenizer."
        )
    has_only_words = not wordlist.class_entries and not wordlist.exceptions
    words = wordlist if has_only_words else WordList(wordlist.text_entries)
    entries_by_id = words.match_batch(vocabulary.token_texts) if len(words) else {}
    _check_match_counts(entries_by_id, len(vocabulary))
    exclusive_ids: set[int] = set()
    shared_ids: set[int] = set()
    for entry in wordlist.class_entries:
        assert entry.characters
        is_script = not is_symbol_entry(entry)
        for token_id, is_shared in _iter_class_tokens(vocabulary, entry.characters):
            entries_by_id.setdefault(token_id, []).append(entry)
            if is_script:
                (shared_ids if is_shared else exclusive_ids).add(token_id)
    return ListedTokens(
        {token_id: [] for token_id in token_ids} | entries_by_id,
        explicit_ids=set(token_ids),
        script_ids=exclusive_ids | shared_ids,
        shared_ids=shared_ids - exclusive_ids,
    )


def _check_match_counts(entries_by_id: dict[int, list[Entry]], vocab_size: int) -> None:
    match_counts = Counter(entry for entries in entries_by_id.values() for entry in set(entries))
    for entry, count in match_counts.most_common(1):
        if count > max(MAX_VOCABULARY_FRACTION_PER_ENTRY * vocab_size, _MIN_MATCH_LIMIT):
            raise ToxPruneError(
                f"The entry {entry.text!r} matches {count:,} tokens, {count / vocab_size:.1%} of the "
                f"vocabulary; the limit is {MAX_VOCABULARY_FRACTION_PER_ENTRY:.0%}. Make the entry longer, "
                "or list the words individually."
            )


def _iter_class_tokens(vocabulary: Vocabulary, characters: CharacterClass) -> Iterator[tuple[int, bool]]:
    """Yield (token id, whether it is shared) for each token that contains or begins a member."""
    search_member = characters.pattern.search
    has_ascii_members = any(search_member(chr(code_point)) for code_point in range(128))
    for token_id, token_bytes in enumerate(vocabulary.token_bytes):
        if token_bytes.isascii() and not has_ascii_members:
            continue
        text, decoded_count = codecs.utf_8_decode(token_bytes, "ignore", False)
        if search_member(text):
            yield token_id, False
        elif prefix := token_bytes[decoded_count:]:
            if characters.begins_only_members(prefix):
                yield token_id, False
            elif len(prefix) == 1 and _begins_mostly_members(prefix[0], characters):
                yield token_id, True


def _begins_mostly_members(lead_byte: int, characters: CharacterClass) -> bool:
    if lead_byte not in _THREE_BYTE_LEADS:
        return False
    start = (lead_byte & 0x0F) * _CODE_POINTS_PER_LEAD_BYTE
    text = "".join(map(chr, range(start, start + _CODE_POINTS_PER_LEAD_BYTE)))
    return sum(map(len, characters.pattern.findall(text))) >= _MIN_LEAD_BYTE_MEMBER_FRACTION * len(text)
