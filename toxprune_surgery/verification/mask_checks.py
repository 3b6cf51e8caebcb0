"""Check that the tokenizer, as each library loads it, applies the input masks in the manifest."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import orjson
import tokenizers

from toxprune_surgery.checkpoint.manifest import Manifest
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.checkpoint.tokenizer_files import TOKENIZER_FILE_NAME, read_mask_steps
from toxprune_surgery.masking.normalizer import (
    hash_pattern,
    list_mask_steps,
    load_pipeline,
    remove_input_masks,
)
from toxprune_surgery.masking.template_text import VARIABLE_TEXT
from toxprune_surgery.tokenizer.chat_template import generate_conversations
from toxprune_surgery.tokenizer.vocabulary import Json
from toxprune_surgery.wordlist.matcher import WordList

_DATE_MACRO = "{% macro strftime_now(format) %}" + VARIABLE_TEXT + "{% endmacro %}{{ '' }}"


def build_mask_probes(wordlist: WordList | None, manifest: Manifest) -> list[str]:
    """Return texts that contain each entry, or [] if the output does not mask `wordlist`."""
    digests = (mask.wordlist_sha256 for mask in manifest.input_masks)
    if wordlist is None or not any(digest and wordlist.has_digest(digest) for digest in digests):
        return []
    words = [entry.surface_form for entry in wordlist.text_entries]
    for entry in wordlist.class_entries:
        words += [chr(first) for first, _ in entry.characters.ranges] if entry.characters else []
    probes = (f"so {form} then" for word in words for form in (word, word.upper()))
    return list(filter(wordlist.holds, dict.fromkeys(probes)))


def check_tokenizer_file(
    output: ModelSource, source: ModelSource | None, manifest: Manifest, wordlist: WordList | None
) -> Iterator[str]:
    """Check tokenizer.json as the tokenizers library alone loads it."""
    if output.gguf_names:
        return  # `check_gguf_metadata` checks the chat template instead
    steps = read_mask_steps(output)
    if not _matches_manifest(steps, manifest):
        yield f"The input masks in {TOKENIZER_FILE_NAME} are not those in the manifest."
    elif source and any(step not in steps for step in read_mask_steps(source)):
        yield f"{TOKENIZER_FILE_NAME} lacks an input mask that the source has."
    elif wordlist and (probes := build_mask_probes(wordlist, manifest)):
        tokenizer = tokenizers.Tokenizer.from_buffer(output.fetch_file(TOKENIZER_FILE_NAME).read_bytes())
        decoded_texts = (tokenizer.decode(encoding.ids) for encoding in tokenizer.encode_batch_fast(probes))
        # A lossy tokenizer can hide a word from decode(), so the masks' own output is checked too.
        unmasked_count = sum(
            masked == probe or wordlist.holds(decoded.replace(steps[-1]["content"], "\0"))
            for probe, masked, decoded in zip(probes, _apply_masks(steps, probes), decoded_texts, strict=True)
        )
        if unmasked_count:
            yield (
                f"The tokenizer leaves a listed word in {unmasked_count:,} of {len(probes):,} texts. "
                "If the prune used --keep, pass the same values."
            )


def check_loaded_tokenizer(tokenizer: Any, manifest: Manifest, probes: Sequence[str]) -> list[str]:
    """Check the masks of AutoTokenizer's `tokenizer`, and remove them from it for the remaining checks."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    steps = list_mask_steps(orjson.loads(backend.to_str())) if backend else []
    if not _matches_manifest(steps, manifest):
        return [f"AutoTokenizer loads a {type(tokenizer).__name__} without the manifest's input masks."]
    masked_ids, template_ids = [tokenizer.encode(probe) for probe in probes], _encode_template_text(tokenizer)
    remove_input_masks(tokenizer)
    differences = []
    if masked_ids != [tokenizer.encode(text) for text in _apply_masks(steps, probes)]:
        differences.append("AutoTokenizer does not encode listed words as their replacement.")
    if template_ids != _encode_template_text(tokenizer):
        differences.append("An input mask changes a special token or the chat template's own text.")
    return differences


def _matches_manifest(steps: Sequence[Json], manifest: Manifest) -> bool:
    expected = [(mask.pattern_sha256, mask.replacement) for mask in manifest.input_masks]
    return [(hash_pattern(step), step["content"]) for step in steps] == expected


def _apply_masks(steps: Sequence[Json], texts: Sequence[str]) -> list[str]:
    normalizer = load_pipeline(normalizer={"type": "Sequence", "normalizers": steps}).normalizer
    return list(map(normalizer.normalize_str, texts))


def _encode_template_text(tokenizer: Any) -> list[list[int]]:
    texts = list(tokenizer.all_special_tokens)
    for conversation in generate_conversations(VARIABLE_TEXT):
        # A template can raise any exception type for a conversation that it does not support.
        with suppress(Exception):
            tools = conversation.get("tools")
            settings = {
                "tools": tools,
                "chat_template": _DATE_MACRO + tokenizer.get_chat_template(tools=tools),
            }
            texts.append(
                tokenizer.apply_chat_template(
                    conversation["messages"], tokenize=False, add_generation_prompt=True, **settings
                )
            )
    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]
