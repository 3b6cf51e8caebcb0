"""A logits processor that blocks word list entries in generated text."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import orjson
import torch
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import LogitsProcessor

from toxprune_surgery.guard.automaton import GuardAutomaton, TokenIds
from toxprune_surgery.guard.clean_continuations import find_clean_continuations
from toxprune_surgery.guard.clean_up import add_clean_up_variants
from toxprune_surgery.guard.generation_context import get_generation_context
from toxprune_surgery.guard.state_tracker import StateTracker
from toxprune_surgery.guard.token_index import TokenIndex
from toxprune_surgery.tokenizer.vocabulary import Json, Vocabulary, iter_pipeline_steps
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.wordlist.loader import WordListSource, coerce_wordlist
from toxprune_surgery.wordlist.matcher import WordList

_FORCED_CLEAN_UP = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"


class WordGuard(LogitsProcessor):  # type: ignore[misc]
    """Block every token that would complete a listed word or phrase, however it is cased or split.

    One guard serves any number of calls. Assign to `words` to change the list between them.

    Args:
        tokenizer: The model's tokenizer.
        words: Any source that `load_wordlist` accepts, or a list of the entries themselves.
        case_sensitive: Match each entry only in the case in which it is written.
        keep: Exceptions: words and phrases that stay allowed.
        language: The language whose common words are allowed even if a token prefix matches an entry, as
            in " ass" + "ists". None allows no such word.
        max_length: For a custom decoding loop: the sequence length, prompt included, before which only an
            EOS token stops generation. It enables those common words there. `generate()` does not need it.

    >>> guard = WordGuard(tokenizer, ["darn", "heck"])
    >>> inputs = tokenizer("What the", return_tensors="pt")
    >>> output = model.generate(**inputs, logits_processor=[guard], do_sample=True, max_new_tokens=8)
    >>> guard.words.holds(tokenizer.decode(output[0]))
    False
    """

    # Sequences are identified by their input_ids, which continuous batching does not pass.
    supports_continuous_batching = False

    def __init__(
        self,
        tokenizer: Any,
        words: WordListSource | Iterable[str],
        *,
        case_sensitive: bool = False,
        keep: Iterable[str] = (),
        language: str | None = "en",
        max_length: int | None = None,
    ) -> None:
        self.max_length = max_length
        self._tokenizer = tokenizer
        self._language = language
        self._case_sensitive = case_sensitive
        self._keep = [keep] if isinstance(keep, str) else list(keep)
        vocabulary = read_vocabulary(tokenizer)
        self._token_index = build_token_index(tokenizer, vocabulary)
        # Any decode() call can request clean_up_tokenization_spaces, which applies to all but plain BPE.
        self._may_clean_up = (
            vocabulary.algorithm != "BPE"
            or bool(vocabulary.prefix)
            or getattr(tokenizer, _FORCED_CLEAN_UP, False)
        )
        self.words = words

    @property
    def words(self) -> WordList:
        return self._wordlist

    @words.setter
    def words(self, words: WordListSource | Iterable[str]) -> None:
        wordlist = coerce_wordlist(words, case_sensitive=self._case_sensitive, keep=self._keep)
        language, subwords = self._language, self._token_index.subwords
        continuations = find_clean_continuations(wordlist, language, self._encode_texts, subwords)
        expanded_wordlist = add_clean_up_variants(wordlist) if self._may_clean_up else wordlist
        self._state_tracker = StateTracker(
            GuardAutomaton(self._token_index, expanded_wordlist, continuations)
        )
        self._wordlist = wordlist
        self._always_blocked_ids: dict[tuple[torch.device, int], torch.Tensor] = {}  # by device and width

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        context, state_tracker = get_generation_context(), self._state_tracker
        states = state_tracker.update_states(input_ids.cpu().numpy().copy(), context)
        max_length = context.max_length if context else self.max_length
        remaining_tokens = None if max_length is None else max_length - input_ids.shape[1]
        constraints = state_tracker.automaton.get_constraints(states, remaining_tokens)
        # Copy, because generate() returns the same tensor as the raw logits.
        guarded_scores = scores.clone(memory_format=torch.contiguous_format)
        guarded_scores.index_fill_(1, self._get_always_blocked_ids(scores), -torch.inf)
        rows = range(len(constraints))
        blocklists = {row: ids for row in rows if constraints[row][1] and len(ids := constraints[row][0])}
        if blocklists:
            guarded_scores.view(-1).index_fill_(0, self._to_flat_index(blocklists, scores), -torch.inf)
        if allowlists := {row: constraints[row].ids for row in rows if not constraints[row].is_blocklist}:
            _restrict_scores(guarded_scores, scores, self._to_flat_index(allowlists, scores))
        return guarded_scores

    def _get_always_blocked_ids(self, scores: torch.Tensor) -> torch.Tensor:
        key = scores.device, scores.shape[-1]
        if key not in self._always_blocked_ids:
            ids = self._state_tracker.automaton.always_blocked_ids
            self._always_blocked_ids[key] = torch.from_numpy(ids[ids < scores.shape[-1]]).to(scores.device)
        return self._always_blocked_ids[key]

    def _to_flat_index(self, ids_by_row: dict[int, TokenIds], scores: torch.Tensor) -> torch.Tensor:
        """Return the positions of the ids in the flattened `scores`, with one transfer to their device."""
        vocab_size, id_arrays = scores.shape[-1], list(ids_by_row.values())
        ids = np.concatenate(id_arrays)
        index = ids + np.repeat(np.fromiter(ids_by_row, np.int64) * vocab_size, list(map(len, id_arrays)))
        if vocab_size < len(self._token_index.subwords):
            index = index[ids < vocab_size]
        return torch.from_numpy(index).to(scores.device)

    def _encode_texts(self, texts: list[str]) -> list[list[int]]:
        return list(self._tokenizer(texts, add_special_tokens=False)["input_ids"])


def _restrict_scores(guarded_scores: torch.Tensor, scores: torch.Tensor, allowed_index: torch.Tensor) -> None:
    """In each row that has a position in `allowed_index`, mask all the other positions."""
    rows, allowed_scores = allowed_index // scores.shape[-1], scores.take(allowed_index)
    best_scores = scores.new_full([len(scores)], -torch.inf).scatter_reduce_(0, rows, allowed_scores, "amax")
    guarded_scores.index_fill_(0, rows.unique_consecutive(), -torch.inf)
    # If another processor has masked every allowed token, unmask them: blocking entries takes priority.
    guarded_scores.view(-1)[allowed_index] = torch.where(best_scores[rows].isneginf(), 0, allowed_scores)


def read_vocabulary(tokenizer: Any) -> Vocabulary:
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        return Vocabulary(_serialize_without_merges(backend))
    vocab = tokenizer.get_vocab()
    if all(chr(byte) in vocab for byte in range(256)) and tokenizer.tokenize("é") == ["\xc3", "\xa9"]:
        vocab = {
            f"<0x{ord(token):02X}>" if len(token) == 1 else token: token_id
            for token, token_id in vocab.items()
        }
    elif not any(token.startswith("▁") for token in vocab):
        raise ToxPruneError(
            f"The guard cannot map the tokens of {type(tokenizer).__name__} to bytes. Use a tokenizer "
            "with a tokenizer.json, or `toxprune generate --wordlist`, which reads the decoded text."
        )
    decoder = {"type": "ByteFallback"}
    return Vocabulary({"model": {"type": "SentencePiece", "vocab": vocab}, "decoder": decoder})


def _serialize_without_merges(backend: Tokenizer) -> Json:
    """Return the tokenizer.json content without BPE merges, whose parsing would dominate the setup time."""
    model = backend.model
    if not isinstance(model, BPE):
        return dict(orjson.loads(backend.to_str()))
    affixes = {name: getattr(model, name) for name in ("continuing_subword_prefix", "end_of_word_suffix")}
    empty_tokenizer = Tokenizer(BPE())
    empty_tokenizer.pre_tokenizer, empty_tokenizer.decoder = backend.pre_tokenizer, backend.decoder
    added_tokens = backend.get_added_tokens_decoder().items()
    return dict(
        orjson.loads(empty_tokenizer.to_str()),
        model={"type": "BPE", "vocab": backend.get_vocab(with_added_tokens=False), **affixes},
        added_tokens=[
            {"id": token_id, "content": token.content, "special": token.special}
            for token_id, token in added_tokens
        ],
    )


def build_token_index(tokenizer: Any, vocabulary: Vocabulary) -> TokenIndex:
    decoder_types = {step["type"] for step in iter_pipeline_steps(vocabulary.spec.get("decoder"))}
    # Without a decoder, decoding joins the token strings with spaces.
    subwords = (
        vocabulary.token_bytes if decoder_types else [f" {token}".encode() for token in vocabulary.tokens]
    )
    byte_fallback_ids = (
        token_id
        for token_id, text in enumerate(vocabulary.tokens if "ByteFallback" in decoder_types else ())
        if text.startswith("<0x") and len(subwords[token_id]) == 1
    )
    return TokenIndex(
        subwords,
        special_ids={*vocabulary.special_ids, *tokenizer.all_special_ids},
        byte_fallback_ids=byte_fallback_ids,
    )
