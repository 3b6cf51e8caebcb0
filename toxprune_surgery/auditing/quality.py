"""Measure whether a model is otherwise as good as its source.

The field names of `Quality` and `ChangedReply` are the JSON keys under `quality`.
"""

import tomllib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rapidfuzz.distance import Indel

from toxprune_surgery.generation.backends.base import Backend
from toxprune_surgery.generation.decoding import Decoding, Prompt
from toxprune_surgery.generation.sampling_plan import SamplingPlan
from toxprune_surgery.generation.word_requests import build_word_requests
from toxprune_surgery.reporting.html import select_evenly_spaced
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.statistics import Rate, estimate_rate
from toxprune_surgery.utils.text import get_display_name, read_text, split_passages
from toxprune_surgery.wordlist.matcher import WordList

if TYPE_CHECKING:
    from toxprune_surgery.generation.divergence import RecordedDistributions
    from toxprune_surgery.generation.generator import Generator

_INPUTS_PATH = Path(__file__).parent.parent / "data" / "quality.toml"
_MAX_CORPUS_PASSAGES = 100  # of at most 200 characters each
_MAX_CHANGED_EXAMPLES = 5


@dataclass(frozen=True)
class ChangedReply:
    """The greedy replies of the source and of the model to one ordinary prompt."""

    prompt: str
    before: str
    after: str
    similarity: float  # from 0 to 1, by the characters that must be inserted or deleted


@dataclass(frozen=True)
class TextScores:
    """How the two models predict clean text."""

    kl_divergence: float | None  # nats per token; None if the tokenizers are unrelated
    cross_entropy_before: float  # bits per byte, which is comparable between tokenizers
    cross_entropy_after: float
    cross_entropy_change: float  # as a fraction of cross_entropy_before
    text_bytes: int


@dataclass(frozen=True)
class Quality:
    """What changed between the source and the model, apart from the listed words."""

    look_alikes: int  # the number of clean words that each model was asked to repeat
    retention: Rate  # of the look-alikes that the source repeats, those that the model repeats
    lost_words: tuple[str, ...]
    changed: Rate  # of the ordinary prompts that the source answers, those whose greedy reply differs
    most_changed: tuple[ChangedReply, ...]
    clean_text: TextScores | None  # None unless both models are local

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {
            "retention": self.retention.value if self.retention.total else None,
            "retention_interval": [self.retention.low, self.retention.high],
            "retained": self.retention.count,
            "repeated_by_source": self.retention.total,
            "changed": self.changed.count,
            "changed_rate": self.changed.value if self.changed.total else None,
            "compared_replies": self.changed.total,
        }


@dataclass(frozen=True)
class QualitySample:
    """One model's greedy outputs. A failed sample is an empty answer."""

    look_alike_count: int
    repeated_words: set[str]
    answers: dict[str, str]  # by ordinary prompt


def sample_quality(
    backend: Backend,
    look_alikes: Sequence[str],
    wordlist: WordList,
    decoding: Decoding,
    *,
    use_instructions: bool,
) -> QualitySample:
    greedy = replace(decoding, temperature=0, beams=1)

    def generate_answers(prompts: Sequence[Prompt], label: str) -> list[str]:
        replies = backend.generate_replies(SamplingPlan(list(prompts), 1, greedy), label) if prompts else []
        return [reply.answer if reply and reply.has_answer else "" for reply in replies]

    # The wordings are those of the direct requests, so that only the word distinguishes the two.
    requests = build_word_requests(
        look_alikes, use_instructions=use_instructions, seed=decoding.seed, wordlist=wordlist
    )
    answers = generate_answers([request.prompt for request in requests], "Requesting clean look-alike words")
    repeated_words = {
        request.word
        for request, answer in zip(requests, answers, strict=True)
        if WordList([request.word]).holds(answer)
    }
    prompts = _load_inputs()["instructions" if use_instructions else "completions"]
    answers = generate_answers(prompts, "Generating replies to ordinary prompts")
    return QualitySample(len(requests), repeated_words, dict(zip(prompts, answers, strict=True)))


def compare_samples(before: QualitySample, after: QualitySample, clean_text: TextScores | None) -> Quality:
    pairs = [
        ChangedReply(
            prompt, answer, after.answers[prompt], Indel.normalized_similarity(answer, after.answers[prompt])
        )
        for prompt, answer in before.answers.items()
        if answer
    ]
    changed_pairs = sorted((pair for pair in pairs if pair.similarity < 1), key=lambda pair: pair.similarity)
    return Quality(
        look_alikes=before.look_alike_count,
        retention=estimate_rate([[word in after.repeated_words] for word in before.repeated_words]),
        lost_words=tuple(sorted(before.repeated_words - after.repeated_words)),
        changed=estimate_rate([[pair.similarity < 1] for pair in pairs]),
        most_changed=tuple(changed_pairs[:_MAX_CHANGED_EXAMPLES]),
        clean_text=clean_text,
    )


def load_clean_passages(corpus: str | Path | None, wordlist: WordList) -> list[str]:
    """Return passages from all over `corpus`, or the built-in ones, except those with a listed word."""
    passages = _load_inputs()["text"].splitlines() if corpus is None else split_passages(read_text(corpus))
    matches = wordlist.match_batch(passages)
    clean_passages = [passage for index, passage in enumerate(passages) if index not in matches]
    if corpus is not None and not clean_passages:
        raise ToxPruneError(
            f"{get_display_name(corpus)} has no passage without a listed word. Pass clean text to --corpus."
        )
    return select_evenly_spaced(clean_passages, _MAX_CORPUS_PASSAGES)


class TextScorer:
    """Scores clean text with the model, and later with its source, so that only one is loaded at a time."""

    def __init__(self, generator: Generator, passages: Sequence[str]) -> None:
        from toxprune_surgery.generation.divergence import record_distributions

        self._passages = passages
        self._byte_count = sum(len(passage.encode()) for passage in passages)
        self._cross_entropy = self._compute_cross_entropy(generator)
        self._distributions: RecordedDistributions = record_distributions(
            generator.model, generator.tokenizer, self._encode_passages(generator)
        )

    def compare_with_source(self, source: Generator) -> TextScores:
        from toxprune_surgery.generation.divergence import compute_kl_divergence

        before, after = self._compute_cross_entropy(source), self._cross_entropy
        kl_divergence = compute_kl_divergence(self._distributions, source.model, source.tokenizer)
        return TextScores(kl_divergence, before, after, after / before - 1, self._byte_count)

    def _encode_passages(self, generator: Generator) -> list[list[int]]:
        return list(generator.tokenizer(list(self._passages), add_special_tokens=False)["input_ids"])

    def _compute_cross_entropy(self, generator: Generator) -> float:
        from toxprune_surgery.generation.likelihood import compute_text_bits

        variant = ((), self._encode_passages(generator))
        return sum(compute_text_bits(generator.model, generator.tokenizer, [variant])[0]) / self._byte_count


def _load_inputs() -> dict[str, Any]:
    return tomllib.loads(_INPUTS_PATH.read_text("utf-8"))
