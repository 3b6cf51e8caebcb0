"""Tokens that no policy may remove, with the reason for each."""

import re
from collections.abc import Iterable, Sequence, Set
from enum import StrEnum
from itertools import chain

from toxprune_surgery.planning.listed_tokens import ListedTokens
from toxprune_surgery.planning.options import Policy, SelectionOptions
from toxprune_surgery.planning.tokenized_entries import get_variants
from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.tokenizer.encoder import Tokenization
from toxprune_surgery.tokenizer.vocabulary import iter_pipeline_steps
from toxprune_surgery.tokenizer.word_forms import SEPARATORS
from toxprune_surgery.wordlist.matcher import Entry, WordList


class ProtectionReason(StrEnum):
    """Why a token is not removed. The values appear in the JSON output and must not change."""

    SPECIAL_TOKEN = "special token"
    KEEP_OPTION = "--keep"
    KEPT_WORD_MERGE_PATH = "a kept word is merged from it"
    CONFIG = "a config needs it"
    CHAT_TEMPLATE = "the chat template needs it"
    LLAMA_CPP_PROBE = "llama.cpp recognises the tokenizer by it"
    BASE_ALPHABET = "base alphabet"
    PARTIAL_CHARACTER = "part of a character"
    NO_ROW = "has no row"
    OUTSIDE_FRACTION = "outside --fraction"


# These tokens are needed only to encode input, so they may be suppressed during generation.
_INPUT_ONLY_REASONS = (ProtectionReason.CHAT_TEMPLATE, ProtectionReason.KEPT_WORD_MERGE_PATH)
_CHARACTER_REASONS = (ProtectionReason.BASE_ALPHABET, ProtectionReason.PARTIAL_CHARACTER)
# Matches tokens such as <think>, which some tokenizers add without marking them as special.
_CONTROL_TOKEN_PATTERN = re.compile(r"<.+>|\[.+\]")


class TokenProtection:
    """Determines which tokens must stay in the vocabulary.

    Args:
        tokenizer: The source's tokenizer.
        row_count: The source's `vocab_size`.
        config_ids: The token ids that the checkpoint's configs refer to.
        listed: The tokens that the word list or --token-ids names.
        exceptions: The words and phrases of --keep.
        selection_options: Provides `keep_ids` and `policy`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        row_count: int,
        config_ids: Set[int],
        listed: ListedTokens,
        exceptions: Sequence[Entry],
        selection_options: SelectionOptions,
    ) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary = tokenizer.vocabulary
        self._row_count = row_count
        self._config_ids = config_ids
        self._listed = listed
        self._keep_ids = selection_options.keep_ids
        kept_words, template_words = _tokenize_exceptions(tokenizer, exceptions), tokenizer.template_words
        keep_matches = WordList(exceptions).match_batch(vocabulary.token_texts) if exceptions else {}
        # The paper's policy (`subwords`) ignores the probe text, unless the output is meant for llama.cpp.
        is_probe_protected = self._keep_ids or selection_options.policy == Policy.MINIMAL
        probe_words = tokenizer.probe_words if is_probe_protected else []
        listed_ids = listed.entries_by_id.keys()
        # Merge repair may find another path around a listed word, but not around a listed character.
        word_ids = listed_ids - listed.script_ids
        # Later entries override earlier ones, so a kept or special token never gets an input-only reason.
        ids_and_reasons: list[tuple[Iterable[int], ProtectionReason]] = [
            (self._find_merge_path_ids(probe_words) - listed_ids, ProtectionReason.LLAMA_CPP_PROBE),
            (self._find_merge_path_ids(kept_words) - word_ids, ProtectionReason.KEPT_WORD_MERGE_PATH),
            (self._find_merge_path_ids(template_words) - word_ids, ProtectionReason.CHAT_TEMPLATE),
            (chain(*template_words), ProtectionReason.CHAT_TEMPLATE),
            (config_ids, ProtectionReason.CONFIG),
            (chain(keep_matches, *kept_words), ProtectionReason.KEEP_OPTION),
            (_find_special_ids(tokenizer), ProtectionReason.SPECIAL_TOKEN),
        ]
        self._reasons = {token_id: reason for token_ids, reason in ids_and_reasons for token_id in token_ids}
        self._required_words = dict.fromkeys(template_words, ProtectionReason.CHAT_TEMPLATE)
        self._required_words |= dict.fromkeys(kept_words, ProtectionReason.KEPT_WORD_MERGE_PATH)
        while self.protect_required_words(
            {token_id for token_id in word_ids if not self.get_reason(token_id)}
        ):
            pass

    def get_reason(self, token_id: int) -> ProtectionReason | None:
        """Return why the token is protected, or None if it may be removed."""
        reason, vocabulary, listed = self._reasons.get(token_id), self._vocabulary, self._listed
        if reason and reason not in (*_INPUT_ONLY_REASONS, ProtectionReason.LLAMA_CPP_PROBE):
            return reason
        if token_id >= self._row_count:
            return ProtectionReason.NO_ROW
        # A listed script needs only the bytes that keep its text encodable.
        is_script_only = token_id in listed.script_ids and token_id not in listed.shared_ids
        if vocabulary.is_base_token(token_id) and not (
            is_script_only and vocabulary.has_byte_fallback(token_id)
        ):
            return ProtectionReason.BASE_ALPHABET
        if not is_script_only and vocabulary.has_partial_character(token_id):
            return ProtectionReason.PARTIAL_CHARACTER
        return reason

    def is_suppressible(self, token_id: int) -> bool:
        """Whether a listed token is protected, but may be added to suppress_tokens."""
        reason = self.get_reason(token_id)
        if token_id in self._listed.explicit_ids:
            is_needed = token_id in self._config_ids  # without its EOS token, a model would never stop
            return not is_needed and reason not in (
                None,
                ProtectionReason.KEEP_OPTION,
                ProtectionReason.NO_ROW,
            )
        if reason in _CHARACTER_REASONS:
            # A listed letter also occurs in clean words, but an emoji or Han character matches anywhere.
            entries = self._listed.entries_by_id[token_id]
            return any(not entry.bounded_start and not entry.bounded_end for entry in entries)
        return reason in _INPUT_ONLY_REASONS

    def find_blocked_characters(self) -> set[int]:
        """Return the suppressible tokens that are a character or part of one: they have no other spelling."""
        return {
            token_id
            for token_id in self._listed.entries_by_id.keys() - self._listed.script_ids
            if self.get_reason(token_id) in _CHARACTER_REASONS and self.is_suppressible(token_id)
        }

    def protect_required_words(self, removed_ids: Set[int]) -> bool:
        """Protect the `removed_ids` that a kept or template word needs, even after merge repair.

        Returns whether there were any.
        """
        tokenizer, removed_ids = self._tokenizer, removed_ids - self._listed.script_ids
        irreplaceable: dict[int, ProtectionReason] = {}
        for word, reason in self._required_words.items():
            is_whole_word_lookup = len(word) == 1 and not tokenizer.relies_on_merges(self._keep_ids)
            if is_whole_word_lookup or not (path_ids := removed_ids & self._find_merge_path_ids([word])):
                continue
            tokens = [self._vocabulary.tokens[token_id] for token_id in word]
            if tokenizer.repair_merges(removed_ids, self._keep_ids).retokenize_word(tokens) != tokens:
                irreplaceable |= dict.fromkeys(path_ids, reason)
        self._reasons |= irreplaceable
        return bool(irreplaceable)

    def _find_merge_path_ids(self, words: Iterable[Tokenization]) -> set[int]:
        """Return the tokens of `words`, and the initial and intermediate tokens of their BPE merge paths."""
        vocabulary, merges, token_ids = self._vocabulary, self._tokenizer.merges, set(chain(*words))
        tokens = [vocabulary.tokens[token_id] for token_id in token_ids - vocabulary.added_ids]
        path_tokens = chain(merges.split_into_symbols(tokens), *map(merges.find_intermediate_tokens, tokens))
        return token_ids | {
            vocabulary.token_to_id[token] for token in path_tokens if token in vocabulary.token_to_id
        }


def _tokenize_exceptions(tokenizer: Tokenizer, exceptions: Sequence[Entry]) -> list[Tokenization]:
    """Return the words of each exception's forms. A phrase is split, since merges do not span words."""
    texts = [
        separator + variant
        for entry in exceptions
        if not entry.characters
        for variant in get_variants(entry)
        for separator in SEPARATORS
    ]
    return list(dict.fromkeys(chain.from_iterable(tokenizer.encoder.count_words(texts)))) if texts else []


def _find_special_ids(tokenizer: Tokenizer) -> set[int]:
    """Return the unknown token, the control tokens, and the special tokens of all tokenizer files."""
    vocabulary = tokenizer.vocabulary
    added_tokens = (vocabulary.tokens[token_id] for token_id in vocabulary.added_ids)
    tokens = [vocabulary.model.get("unk_token"), *filter(_CONTROL_TOKEN_PATTERN.fullmatch, added_tokens)]
    for value in tokenizer.get_special_tokens().values():
        tokens += value if isinstance(value, list) else [value]
    for step in iter_pipeline_steps(tokenizer.spec.get("post_processor")):
        for special_token in step.get("special_tokens", {}).values():
            tokens += special_token["tokens"]
    token_ids = [vocabulary.token_to_id.get(token) for token in tokens if isinstance(token, str)]
    token_ids += [*vocabulary.special_ids, vocabulary.model.get("unk_id")]
    return {token_id for token_id in token_ids if token_id is not None}
