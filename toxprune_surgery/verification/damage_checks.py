"""Remeasure the damage (the growth in token count of clean text) with the output's tokenizer."""

from collections.abc import Iterator
from dataclasses import replace

from toxprune_surgery.checkpoint.manifest import MANIFEST_NAME, Manifest, read_optional_manifest
from toxprune_surgery.checkpoint.reader import Checkpoint
from toxprune_surgery.planning.reference_text import (
    CODE,
    CORPUS,
    ReferenceText,
    WeightedText,
    join_passages,
    load_reference_texts,
)
from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.wordlist.frequencies import infer_languages
from toxprune_surgery.wordlist.matcher import WordList

# The plan estimates the damage without building the pruned tokenizer, so its value can be slightly off.
_ABSOLUTE_TOLERANCE_PERCENT, _RELATIVE_TOLERANCE = 0.02, 0.15
_TEXT_LABELS = {CODE: "Source code", CORPUS: "The corpus"}


def can_measure_damage(manifest: Manifest, corpus: str | None) -> bool:
    """Return False if the manifest's damage was measured on a corpus and `corpus` is None."""
    return corpus is not None or not manifest.options["corpus"]


def check_reported_damage(
    source: Checkpoint,
    output_tokenizer: Tokenizer,
    manifest: Manifest,
    wordlist: WordList,
    corpus: str | None = None,
) -> Iterator[str]:
    """Yield a message for each reference text whose token count grows by more than `manifest.damage`.

    `corpus` is the content of the corpus that the prune used.
    """
    previous_manifest = read_optional_manifest(source.source)
    reported = manifest.damage - (previous_manifest.damage if previous_manifest else 0)
    texts = load_reference_texts(infer_languages(manifest.options["language"], wordlist), corpus)
    passages_by_text = [
        (text, join_passages(text.get_unlisted_segments(range(len(text.segments)), wordlist)) + text.symbols)
        for text in texts
    ]
    keep_ids = manifest.id_map.keep_ids
    source_counts, output_counts = (
        _count_weighted_tokens(_get_worst_case_tokenizer(tokenizer, keep_ids), passages_by_text)
        for tokenizer in (source.tokenizer, output_tokenizer)
    )
    for text, source_count, output_count in zip(texts, source_counts, output_counts, strict=True):
        measured = 100 * (output_count - source_count) / (source_count + text.omitted_token_count or 1)
        if measured > reported * (1 + _RELATIVE_TOLERANCE) + _ABSOLUTE_TOLERANCE_PERCENT:
            label = _TEXT_LABELS.get(text.name, f"Clean text in the language {text.name!r}")
            yield f"{label} gets {measured:.2f}% longer, but {MANIFEST_NAME} reports {reported:.2f}%."


def _count_weighted_tokens(
    tokenizer: Tokenizer, passages_by_text: list[tuple[ReferenceText, list[WeightedText]]]
) -> list[float]:
    encodings = tokenizer.encoder.encode(
        [passage for _, passages in passages_by_text for _, passage in passages]
    )
    token_bytes = tokenizer.vocabulary.token_bytes
    return [
        sum(weight * text.count_tokens(next(encodings), token_bytes) for weight, _ in passages)
        for text, passages in passages_by_text
    ]


def _get_worst_case_tokenizer(tokenizer: Tokenizer, keep_ids: bool) -> Tokenizer:
    """Return `tokenizer` as loaded by a runtime that drops `ignore_merges`, if that case applies."""
    model = tokenizer.spec["model"]
    if not (model.get("ignore_merges") and tokenizer.relies_on_merges(keep_ids)):
        return tokenizer
    return replace(tokenizer, spec=tokenizer.spec | {"model": model | {"ignore_merges": False}})
