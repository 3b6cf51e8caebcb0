"""Check that an output's tokenizer files are consistent with each other, the manifest and the source."""

from collections.abc import Iterator
from typing import Any

from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.checkpoint.vocabulary_files import list_vocabulary_files, matches_vocabulary
from toxprune_surgery.tokenizer.definition import Tokenizer, format_placeholder_token
from toxprune_surgery.tokenizer.vocabulary import Vocabulary, iter_pipeline_steps
from toxprune_surgery.verification.expected_layout import ExpectedLayout
from toxprune_surgery.verification.report import format_items
from toxprune_surgery.wordlist.digest import is_format_2_match
from toxprune_surgery.wordlist.matcher import WordList


def check_tokenizer_files(output: ModelSource, tokenizer: Tokenizer, layout: ExpectedLayout) -> Iterator[str]:
    vocabulary, row_count = tokenizer.vocabulary, layout.unpadded_row_count
    if out_of_range_ids := vocabulary.find_ids_without_rows(row_count):
        yield f"The tokenizer has {len(out_of_range_ids):,} token ids out of range for {row_count:,} rows."
    if unknown_tokens := tokenizer.merges.find_unknown_tokens():
        yield f"The tokenizer's merges use {len(unknown_tokens):,} tokens that are not in its vocabulary."
    for location, token, token_id in _iter_declared_ids(tokenizer):
        if vocabulary.token_to_id.get(token, token_id) != token_id:
            yield f"{location} maps {token!r} to {token_id}; expected {vocabulary.token_to_id.get(token)}."
    if layout.keep_ids and (
        remaining_ids := [
            token_id
            for token_id in layout.placeholder_ids
            if vocabulary.token_to_id.get(format_placeholder_token(token_id)) != token_id
        ]
    ):
        yield f"The tokenizer still has the removed ids {format_items(remaining_ids)}."
    for name in list_vocabulary_files(output):
        if not matches_vocabulary(name, output.fetch_file(name).read_bytes(), vocabulary):
            yield f"{name} is inconsistent with tokenizer.json."


def check_no_listed_tokens(vocabulary: Vocabulary, wordlist: WordList, manifest: Manifest) -> Iterator[str]:
    layout = ExpectedLayout(manifest)
    allowed_ids = {*map(layout.get_output_id, manifest.spared_ids), *layout.placeholder_ids}
    matching_ids = {
        token_id
        for token_id, entries in wordlist.match_batch(vocabulary.token_texts).items()
        if manifest.format > 2
        or any(is_format_2_match(entry, vocabulary.token_texts[token_id]) for entry in entries)
    }
    if remaining_ids := sorted(matching_ids - allowed_ids):
        yield f"{len(remaining_ids):,} tokens still contain a listed word: ids {format_items(remaining_ids)}."


def check_token_ids(token_ids: list[int], manifest: Manifest) -> Iterator[str]:
    """Check that each source id is removed or protected. Other checks compare the manifest with the files."""
    if remaining_ids := sorted(set(token_ids).difference(manifest.removed_ids, manifest.spared_ids)):
        yield f"The prune did not cover these ids of --token-ids: {format_items(remaining_ids)}."


def compare_vocabularies(source: Vocabulary, output: Vocabulary, layout: ExpectedLayout) -> Iterator[str]:
    removed_ids = layout.removed_ids
    if remaining_ids := [
        token_id
        for token_id in sorted(removed_ids)
        if token_id < len(source) and source.tokens[token_id] in output.token_to_id
    ]:
        yield (
            f"The tokenizer still has {len(remaining_ids):,} removed tokens: "
            f"source ids {format_items(remaining_ids)}."
        )
    if layout.keep_ids:
        expected = [
            format_placeholder_token(token_id) if token_id in removed_ids else token
            for token_id, token in enumerate(source.tokens)
        ]
    else:
        expected = [token for token_id, token in enumerate(source.tokens) if token_id not in removed_ids]
    if expected != output.tokens:
        yield "The tokenizer's vocabulary is not the source's, in order, minus the removed tokens."


def _iter_declared_ids(tokenizer: Tokenizer) -> Iterator[tuple[str, str, Any]]:
    """Yield (location, token, id) for each id that the tokenizer declares outside its vocabulary."""
    for token_id, token in tokenizer.config.get("added_tokens_decoder", {}).items():
        yield "added_tokens_decoder", token["content"], int(token_id)
    for step in iter_pipeline_steps(tokenizer.spec.get("post_processor")):
        pairs = [step[role] for role in ("cls", "sep") if role in step]
        for token in step.get("special_tokens", {}).values():
            pairs += zip(token["tokens"], token["ids"], strict=True)
        yield from (("The post-processor", text, token_id) for text, token_id in pairs)
