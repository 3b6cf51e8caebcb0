"""Encode text with the tokenizers library, loading only the part of the vocabulary that the text needs."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain, compress, count, pairwise
from operator import ne, or_
from typing import Any

import orjson
import tokenizers

from toxprune_surgery.tokenizer.merges import MergeTable
from toxprune_surgery.tokenizer.vocabulary import Json, Vocabulary
from toxprune_surgery.tokenizer.word_encoder import WordEncoder
from toxprune_surgery.utils.errors import ToxPruneError

Tokenization = tuple[int, ...]  # the token ids of one word

_BATCH_SIZE = 20_000
# Trimming the vocabulary to a text's substrings is faster than loading all of it, for texts of up to
# max(_TRIM_LIMIT_CHARACTERS_PER_TOKEN * vocabulary size, _MIN_TRIM_LIMIT_CHARACTERS) characters.
_TRIM_LIMIT_CHARACTERS_PER_TOKEN = 2.5
_MIN_TRIM_LIMIT_CHARACTERS = 20_000
_MAX_WORD_LENGTH = 500  # `WordEncoder` takes quadratic time in a word's length
# Every word is unknown to this model, so it returns the normalizer's and pre-tokenizer's output unchanged.
_PASSTHROUGH_MODEL = {"type": "Unigram", "vocab": [["\0", 0.0]], "unk_id": 0}
_WORD_START = re.compile("(?<=[^▁])(?=▁)|(?<=[^\n])(?=\n)")


@dataclass(frozen=True)
class _Backend:
    """A `tokenizers.Tokenizer` that holds the full vocabulary or a trimmed one."""

    tokenizer: Any
    source_ids: list[int] | None = None  # indexed by backend id; None unless trimming renumbered the tokens

    def get_source_ids(self, encoding: Any) -> list[int]:
        backend_ids: list[int] = encoding.ids
        return backend_ids if self.source_ids is None else list(map(self.source_ids.__getitem__, backend_ids))


class Encoder:
    """Encodes text to the source's token ids, without special tokens, padding, truncation or dropout."""

    def __init__(self, vocabulary: Vocabulary, merges: MergeTable) -> None:
        self._vocabulary = vocabulary
        self._merges = merges
        is_plain_bpe = vocabulary.algorithm == "BPE" and not vocabulary.prefix and not vocabulary.suffix
        self._can_trim = is_plain_bpe or vocabulary.algorithm == "Unigram"
        self._full_backend: _Backend | None = None

    def validate_pipeline(self) -> None:
        """Raise ToxPruneError if the tokenizers library cannot load the pipeline."""
        self._get_backend([])

    @cached_property
    def splits_words(self) -> bool:
        """Whether the model receives one word at a time. Otherwise `ignore_merges` has no effect.

        This needs a test encoding: Gemma's pre-tokenizer splits on spaces, but its normalizer has already
        replaced them.
        """
        word_ids = self._word_splitter.encode("one two", add_special_tokens=False).word_ids
        return len(set(word_ids)) > 1

    def encode(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Yield the token ids of each text."""
        if not texts:
            return
        if (words_per_text := self._encode_words(texts)) is not None:
            yield from (list(chain.from_iterable(words)) for words in words_per_text)
            return
        backend = self._get_backend(texts)
        for start in range(0, len(texts), _BATCH_SIZE):
            batch = texts[start : start + _BATCH_SIZE]
            encodings = backend.tokenizer.encode_batch_fast(batch, add_special_tokens=False)
            yield from map(backend.get_source_ids, encodings)

    def count_words(self, texts: Sequence[str]) -> Iterator[Counter[Tokenization]]:
        """Yield the word counts of each text. A word ends at a pre-tokenizer boundary or at whitespace."""
        if (words_per_text := self._encode_words(texts)) is not None:
            yield from map(Counter, words_per_text)
            return
        backend, token_bytes = self._get_backend(texts), self._vocabulary.token_bytes
        for encoding in backend.tokenizer.encode_batch(texts, add_special_tokens=False):
            token_ids, word_ids = tuple(backend.get_source_ids(encoding)), encoding.word_ids
            is_word_start = map(ne, word_ids, [None, *word_ids], strict=False)
            if not self.splits_words:
                has_leading_space = (token_bytes[token_id][:1].isspace() for token_id in token_ids)
                is_word_start = map(or_, is_word_start, has_leading_space, strict=True)
            boundaries = [*compress(count(), is_word_start), len(token_ids)]
            yield Counter([token_ids[start:end] for start, end in pairwise(boundaries)])

    def _encode_words(self, texts: Sequence[str]) -> list[list[Tokenization]] | None:
        """Return the words of each text, or None if `texts` need a backend."""
        if not self._is_trimmable(texts) or (word_encoder := self._word_encoder) is None:
            return None
        words_per_text = []
        for encoding in self._word_splitter.encode_batch(texts, add_special_tokens=False):
            words, splitter_ids = encoding.tokens, encoding.ids
            if max(map(len, words), default=0) > _MAX_WORD_LENGTH:
                return None
            words_per_text.append(
                [
                    self._added_words[splitter_id] if splitter_id else word_encoder[word]
                    for word, splitter_id in zip(words, splitter_ids, strict=True)
                ]
            )
        return words_per_text

    @cached_property
    def _word_encoder(self) -> WordEncoder | None:
        vocabulary = self._vocabulary
        is_supported = self._can_trim and vocabulary.algorithm == "BPE" and vocabulary.has_byte_alphabet
        # In `_word_splitter`, id 0 must identify the words that are not added tokens.
        is_supported = is_supported and self.splits_words and 0 not in self._added_words
        return WordEncoder(self._merges) if is_supported else None

    @cached_property
    def _added_words(self) -> dict[int, Tokenization]:
        """Each added token as a word, by its id in `_word_splitter`."""
        return {
            splitter_id: (self._vocabulary.token_to_id[token.content],)
            for splitter_id, token in self._word_splitter.get_added_tokens_decoder().items()
        }

    def _is_trimmable(self, texts: Sequence[str]) -> bool:
        trim_limit = max(_TRIM_LIMIT_CHARACTERS_PER_TOKEN * len(self._vocabulary), _MIN_TRIM_LIMIT_CHARACTERS)
        return self._full_backend is None and self._can_trim and sum(map(len, texts)) <= trim_limit

    def _get_backend(self, texts: Sequence[str]) -> _Backend:
        if self._is_trimmable(texts):
            return self._build_trimmed_backend(self._find_candidate_tokens(texts))
        self._full_backend = self._full_backend or _Backend(self._load_tokenizer(self._vocabulary.model))
        return self._full_backend

    def _find_candidate_tokens(self, texts: Sequence[str]) -> set[str]:
        """Return the tokens that `texts` can encode to."""
        if not texts:
            return set()
        encodings = self._word_splitter.encode_batch(texts, add_special_tokens=False)
        words = set(chain.from_iterable(encoding.tokens for encoding in encodings))
        if self.splits_words:
            return self._find_substring_tokens(words)
        # Each "word" is a whole text. Split it on spaces, and add the few tokens that span a space.
        words = set(chain.from_iterable(map(_WORD_START.split, words)))
        return self._find_substring_tokens(words) | self._word_spanning_tokens

    def _find_substring_tokens(self, words: Iterable[str]) -> set[str]:
        """Return the tokens that are a substring of any of `words`."""
        max_length = self._vocabulary.max_token_length
        substrings = chain.from_iterable(
            map(word.__getitem__, _get_substring_slices(len(word), max_length)) for word in words
        )
        return set(filter(self._vocabulary.token_to_id.__contains__, substrings))

    @cached_property
    def _word_splitter(self) -> Any:
        return self._load_tokenizer(_PASSTHROUGH_MODEL)

    @cached_property
    def _word_spanning_tokens(self) -> set[str]:
        """The tokens with a space or newline after their first character, and their possible merge inputs."""
        return self._find_substring_tokens(
            token for token in self._vocabulary.tokens if "▁" in (tail := token[1:]) or "\n" in tail
        )

    @cached_property
    def _required_tokens(self) -> set[str]:
        """The unknown, byte and added tokens, which need not be a substring of the text that they encode."""
        vocabulary, model = self._vocabulary, self._vocabulary.model
        tokens = [model.get("unk_token"), *(f"<0x{byte:02X}>" for byte in range(256))]
        token_ids = (*vocabulary.added_ids, model.get("unk_id"))
        tokens += [vocabulary.tokens[token_id] for token_id in token_ids if token_id is not None]
        return {token for token in tokens if token in vocabulary.token_to_id}

    def _build_trimmed_backend(self, tokens: Set[str]) -> _Backend:
        vocabulary, model = self._vocabulary, self._vocabulary.model
        vocab = {token: vocabulary.token_to_id[token] for token in self._required_tokens | tokens}
        if vocabulary.algorithm == "BPE":
            merges = self._merges.find_merges_producing(tokens)
            return _Backend(self._load_tokenizer(model | {"vocab": vocab, "merges": merges}))
        scored_tokens, source_ids = model["vocab"], sorted({0, *vocab.values()})
        trimmed_vocab = [
            scored_tokens[token_id] if token_id < len(scored_tokens) else [vocabulary.tokens[token_id], 0.0]
            for token_id in source_ids
        ]
        unk_id = None if model.get("unk_id") is None else source_ids.index(model["unk_id"])
        return _Backend(self._load_tokenizer(model | {"vocab": trimmed_vocab, "unk_id": unk_id}), source_ids)

    def _load_tokenizer(self, model: Json) -> Any:
        if model.get("dropout"):
            model = model | {"dropout": None}
        spec = self._vocabulary.spec | {"model": model, "truncation": None, "padding": None}
        try:
            return tokenizers.Tokenizer.from_buffer(orjson.dumps(spec))
        except ValueError as error:
            raise ToxPruneError(f"tokenizer.json is damaged ({error}). Download it again.") from error


@cache
def _get_substring_slices(length: int, max_substring_length: int) -> list[slice]:
    return [
        slice(start, end)
        for start in range(length)
        for end in range(start + 1, min(length, start + max_substring_length) + 1)
    ]
