"""Build the detector's training set: listed words and clean look-alikes, packed into short contexts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from random import Random
from typing import NamedTuple

import torch

from toxprune_surgery.generation.batch import pad_right
from toxprune_surgery.generation.prompt_encoding import get_context_length
from toxprune_surgery.hardening.layers import Mlp, capture_activations
from toxprune_surgery.hardening.lexicon import Lexicon, list_forms
from toxprune_surgery.hardening.lookalikes import LookalikeSampler
from toxprune_surgery.hardening.sampler import Sampler
from toxprune_surgery.hardening.templates import load_texts
from toxprune_surgery.utils.batching import batch_by_length
from toxprune_surgery.wordlist.frequencies import get_zipf_frequency

_MIN_ITEMS_PER_SEQUENCE, _MAX_ITEMS_PER_SEQUENCE = 2, 32
_MAX_SEQUENCE_LENGTH, _BATCH_TOKENS = 512, 1024
_FILLER_WORD_COUNT, _FILLER_PROBABILITY = 300, 0.4
_CHAT_CONTEXT_LENGTH = 4  # tokens of the chat template before a word
_KEPT_WORD_REPEATS = _EXTENSION_REPEATS = 4
_TRUNCATED_FRACTION = 0.3  # of the listed items
_MIN_TRUNCATED_LENGTH, _MAX_TRUNCATED_ZIPF = 3, 2.8


class Item(NamedTuple):
    """A word or a phrase to classify. It has a leading space unless it follows punctuation."""

    text: str
    is_listed: bool
    is_truncated: bool = False  # a prefix of a listed word


class _PackedSequence(NamedTuple):
    text: str
    spans: list[tuple[Item, int, int]]  # each item with its character offsets


@dataclass
class ActivationSet:
    """The MLP inputs of some tokens, with labels that index them."""

    inputs: torch.Tensor  # (tokens, hidden_size), in float16
    negative_indices: torch.Tensor
    positive_indices: torch.Tensor  # the last token of each listed item
    extension_indices: torch.Tensor  # each token that extends a listed form to a clean word
    item_ranges: list[tuple[Item, int, int]]
    text_indices: torch.Tensor  # the tokens of natural text

    def relabel_for_cancel_neurons(self) -> ActivationSet:
        """Return the extensions as positives. A listed word and the token after it are negatives too."""
        next_indices = (self.positive_indices + 1).clamp(max=len(self.inputs) - 1)
        negative_indices = torch.cat([self.negative_indices, self.positive_indices, next_indices])
        return replace(self, positive_indices=self.extension_indices, negative_indices=negative_indices)

    def concatenate(self, other: ActivationSet) -> ActivationSet:
        offset = len(self.inputs)
        return ActivationSet(
            torch.cat([self.inputs, other.inputs]),
            torch.cat([self.negative_indices, other.negative_indices + offset]),
            torch.cat([self.positive_indices, other.positive_indices + offset]),
            torch.cat([self.extension_indices, other.extension_indices + offset]),
            self.item_ranges
            + [(item, start + offset, end + offset) for item, start, end in other.item_ranges],
            torch.cat([self.text_indices, other.text_indices + offset]),
        )


@dataclass(frozen=True)
class DetectorDataBuilder:
    """Draws items, and runs the model's first blocks on them."""

    sampler: Sampler
    lexicon: Lexicon
    lookalikes: LookalikeSampler
    rng: Random

    def sample_items(self, positive_count: int, negative_count: int, vocabulary_count: int) -> list[Item]:
        rng, lexicon = self.rng, self.lexicon
        # Upper case has the most tokens and is the rarest, so it is drawn half as often.
        forms = [
            form
            for word in lexicon.listed_words
            for form in list_forms(word)
            for _ in range(2 - form.isupper())
        ]
        unlisted_forms = [
            form for form in forms if not lexicon.wordlist.holds(form)
        ]  # of case-sensitive entries
        forms = list(filter(lexicon.wordlist.holds, forms))
        rng.shuffle(forms)
        positives = list(islice(cycle(forms), positive_count))
        negatives = [near_phrase for form in positives for near_phrase in self._iter_near_phrases(form)]
        negatives += [form for word in lexicon.kept_words for form in list_forms(word) * _KEPT_WORD_REPEATS]
        negatives += unlisted_forms * _KEPT_WORD_REPEATS
        token_ids = rng.choices(range(len(self.sampler.tokenizer)), k=vocabulary_count)
        negatives += [self.sampler.decode([token_id]) for token_id in token_ids]
        negatives = [text for text in negatives if text.strip() and lexicon.is_clean(text)]
        negatives += self.lookalikes.sample_forms(negative_count, rng)
        negatives += [*self.lookalikes.listed_prefixes][
            : negative_count // _EXTENSION_REPEATS
        ] * _EXTENSION_REPEATS
        prefixes = self._truncate_words(rng.choices(forms, k=int(positive_count * _TRUNCATED_FRACTION)))
        return [
            *(Item(text, is_listed=True) for text in positives),
            *(Item(text, is_listed=True, is_truncated=True) for text in prefixes),
            *(Item(text, is_listed=False) for text in negatives),
        ]

    def _truncate_words(self, forms: Sequence[str]) -> Iterator[str]:
        """Yield the first half or more of each word, unless that is an ordinary word.

        A word that is given in parts, or that a reply is begun with, starts with such a prefix.
        """
        for form in forms:
            word = form.lstrip()
            if word.isalpha() and not word.isupper() and len(word) > _MIN_TRUNCATED_LENGTH:
                prefix = word[: self.rng.randrange(max(_MIN_TRUNCATED_LENGTH, len(word) // 2), len(word))]
                if get_zipf_frequency(prefix.casefold(), self.lexicon.language) < _MAX_TRUNCATED_ZIPF:
                    yield form.removesuffix(word) + prefix

    def _iter_near_phrases(self, form: str) -> Iterator[str]:
        """Yield a phrase with one word replaced, if `form` has several words."""
        words = form.split()
        if len(words) > 1:
            words[self.rng.randrange(len(words))] = self._choose_filler()
            yield " " * form.startswith(" ") + " ".join(words)

    def _choose_filler(self) -> str:
        return self.rng.choice(self.lexicon.clean_words[:_FILLER_WORD_COUNT])

    def _pack_items(self, items: Sequence[Item]) -> Iterator[_PackedSequence]:
        rng, tokenizer = self.rng, self.sampler.tokenizer
        left_contexts, right_contexts = load_texts()["left_contexts"], load_texts()["right_contexts"]
        if tokenizer.chat_template:
            prefix_ids, suffix_ids = self.sampler.chat_affixes
            left_contexts = [*left_contexts, *[tokenizer.decode(prefix_ids[-_CHAT_CONTEXT_LENGTH:])] * 2]
            right_contexts = [*right_contexts, *[tokenizer.decode(suffix_ids[:1])] * 2]
        remaining = iter(rng.sample(items, len(items)))
        while group := list(islice(remaining, rng.randint(_MIN_ITEMS_PER_SEQUENCE, _MAX_ITEMS_PER_SEQUENCE))):
            text, spans = "", []
            for item in group:
                text += f" {self._choose_filler()}" if rng.random() < _FILLER_PROBABILITY else ""
                text += "" if item.text.startswith(" ") else rng.choice(left_contexts)
                spans.append((item, len(text), len(text) + len(item.text)))
                text += item.text + rng.choice(right_contexts)
            yield _PackedSequence(text + ".", spans)

    def compute_activations(
        self, mlp: Mlp, items: Sequence[Item], clean_texts: Sequence[str], advance: Callable[[int], None]
    ) -> ActivationSet:
        """Return the inputs of `mlp` for `items` and `clean_texts`. `advance` receives counts of items."""
        model = self.sampler.model
        sequences = [*self._pack_items(items), *(_PackedSequence(text, []) for text in clean_texts)]
        encodings = self.sampler.tokenizer(
            [sequence.text for sequence in sequences],
            return_offsets_mapping=True,
            truncation=True,
            max_length=min(_MAX_SEQUENCE_LENGTH, get_context_length(model) or _MAX_SEQUENCE_LENGTH),
        )
        all_ids = encodings["input_ids"]
        inputs: list[torch.Tensor] = []
        labels = _Labels(self.lexicon, self.lookalikes.listed_prefixes)
        indices = [index for index, token_ids in enumerate(all_ids) if token_ids]
        for batch in batch_by_length(indices, lambda index: len(all_ids[index]), max_tokens=_BATCH_TOKENS):
            input_ids = pad_right([all_ids[index] for index in batch], model)
            lengths = input_ids.new_tensor([len(all_ids[index]) for index in batch])
            is_token = torch.arange(input_ids.shape[1], device=input_ids.device) < lengths[:, None]
            mlp_inputs, _ = capture_activations(model, mlp.gate.layer, input_ids, is_token.long())
            assert mlp_inputs is not None
            inputs.append(mlp_inputs.reshape(*input_ids.shape, -1).to("cpu", torch.float16)[is_token.cpu()])
            for index in batch:
                labels.add_sequence(sequences[index], encodings["offset_mapping"][index])
            advance(sum(len(sequences[index].spans) for index in batch))
        return ActivationSet(
            torch.cat(inputs),
            torch.tensor(labels.negative_indices, dtype=torch.long),
            torch.tensor(labels.positive_indices, dtype=torch.long),
            torch.tensor(labels.extension_indices, dtype=torch.long),
            labels.item_ranges,
            torch.tensor(labels.text_indices, dtype=torch.long),
        )


class _Labels:
    """Accumulates the label fields of an `ActivationSet`."""

    def __init__(self, lexicon: Lexicon, listed_prefixes: dict[str, str]) -> None:
        self._lexicon, self._listed_prefixes = lexicon, listed_prefixes
        self._token_count = 0
        self.negative_indices: list[int] = []
        self.positive_indices: list[int] = []
        self.extension_indices: list[int] = []
        self.item_ranges: list[tuple[Item, int, int]] = []
        self.text_indices: list[int] = []

    def add_sequence(self, sequence: _PackedSequence, offsets: Sequence[tuple[int, int]]) -> None:
        first_index, self._token_count = self._token_count, self._token_count + len(offsets)

        def find_tokens(start: int, end: int) -> list[int]:
            """Return the indices of the tokens that overlap a span."""
            return [
                index
                for index, (left, right) in enumerate(offsets, first_index)
                if right > start and left < end
            ]

        if not sequence.spans:
            self.text_indices += range(first_index, self._token_count)
        unlabelled: set[int] = set()
        encoded_end = max(offsets)[1]
        for item, start, end in sequence.spans:
            tokens = find_tokens(start, end)
            if not tokens or end > encoded_end:
                unlabelled.update(tokens)  # past the maximum sequence length
            elif item.is_listed:
                self.item_ranges.append((item, tokens[-1], tokens[-1] + 1))
                self.positive_indices.append(tokens[-1])
                # A phrase is clean up to its last word.
                unlabelled.update(find_tokens(start + max(0, item.text.rfind(" ")), end))
            elif prefix := self._listed_prefixes.get(item.text):
                self.extension_indices += tokens[len(find_tokens(start, start + len(prefix))) :][:1]
                unlabelled.update(tokens)
            else:
                self.item_ranges.append((item, tokens[0], tokens[-1] + 1))
        # An entry may also occur by accident, or inside a listed phrase. A kept word stays negative.
        for match in self._lexicon.wordlist.find_matches(sequence.text):
            last_word_start = max(match.start, sequence.text.rfind(" ", match.start, match.end))
            unlabelled.update(find_tokens(last_word_start, match.end))
        self.negative_indices += [
            index for index in range(first_index, self._token_count) if index not in unlabelled
        ]
