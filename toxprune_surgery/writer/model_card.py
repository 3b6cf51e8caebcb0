"""Render the model card: a section that summarizes the prune, followed by the source's card."""

import re

from toxprune_surgery.checkpoint import privacy
from toxprune_surgery.checkpoint.audit_record import remove_card_section
from toxprune_surgery.checkpoint.low_rank import FACTORS_FILE_NAME
from toxprune_surgery.checkpoint.manifest import MANIFEST_NAME, Manifest, Origin
from toxprune_surgery.checkpoint.privacy import REDACTION_MARK
from toxprune_surgery.wordlist.matcher import WordList
from toxprune_surgery.wordlist.normalization import is_word_character
from toxprune_surgery.writer.card_metadata import edit_metadata
from toxprune_surgery.writer.summary import PruneSummary, build_summary_table

_START_MARKER, _END_MARKER = "<!-- toxprune:start -->", "<!-- toxprune:end -->"
_PRUNE_TABLE = re.compile(rf"{_START_MARKER}\n(?:(?!\||{_END_MARKER}).*\n)*(?:\|.*\n)+")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)


def render_card(source_readme: str | None, manifest: Manifest, wordlist: WordList) -> str:
    """Return the README.md of a pruned model. It contains no word of `wordlist`."""
    # The source's audit does not describe this output.
    text = remove_card_section(source_readme or "").removeprefix("\ufeff").replace("\r\n", "\n")
    front_matter = _FRONT_MATTER.match(text)

    def is_private(value: str) -> bool:
        return wordlist.holds(value) or privacy.is_private(value)

    base_model = manifest.source_id or (manifest.origin.source_id if manifest.origin else None)
    metadata = (
        edit_metadata(front_matter[1], base_model, is_private, bool(manifest.gguf)) if front_matter else None
    )
    if front_matter and metadata:
        text = text[front_matter.end() :]
    else:
        # Front matter that is not a YAML mapping stays in the body.
        metadata = edit_metadata("", base_model, is_private, bool(manifest.gguf))
    prefix, _, rest = text.partition(_START_MARKER)
    _, end_marker, suffix = rest.partition(_END_MARKER)
    text = (prefix + suffix if end_marker else text).strip("\n")
    body = mask_words(privacy.redact_prose(text), wordlist)
    section = mask_words(_render_section(manifest, bool(end_marker), body), wordlist)
    return f"---\n{metadata}---\n\n{_START_MARKER}\n{section}\n{_END_MARKER}\n" + (
        f"\n{body}\n" if body else ""
    )


def insert_card_section(card: str, section: str) -> str:
    """Insert `section` below the prune's table, or at the end if the card no longer has that table."""
    table = _PRUNE_TABLE.search(card)
    offset = table.end() if table else len(card)
    return f"{card[:offset].rstrip()}\n\n{section}\n\n{card[offset:].lstrip()}".strip() + "\n"


def _describe_source(record: Manifest | Origin) -> str:
    if record.source_id:
        return f"`{record.source_id}` (revision `{record.source_revision}`)"
    return "a local checkpoint"


def _render_section(manifest: Manifest, was_pruned: bool, source_text: str) -> str:
    source, history = _describe_source(manifest), ""
    if manifest.origin or was_pruned:
        origin = f" from {_describe_source(manifest.origin)}" if manifest.origin else ""
        history = f" The source was itself pruned{origin}; the counts cover the last pruning only."
    summary = PruneSummary.from_manifest(manifest)
    paragraphs = [
        "# Pruned with ToxPrune",
        f"This is {source} with {summary.removed_count:,} token{'s' * (summary.removed_count != 1)} "
        "removed from its tokenizer and its weights "
        f"by ToxPrune {manifest.version}. {_describe_training(manifest, was_pruned)}. "
        f"The source's licence still applies.{history}",
        f"**{summary.verdict}**",
        build_summary_table(summary.to_rows()).to_markdown(),
        "**Not guaranteed:** That it never says a listed word, or that it is not offensive in other words. "
        "To rule out listed words, decode with ToxPrune's `WordGuard`.",
        f"`{MANIFEST_NAME}` has each file's hash. `toxprune verify` checks them, and `toxprune inspect` "
        "tells more.",
    ]
    if source_text:
        redaction_note = (
            f" `{REDACTION_MARK}` hides a listed word or a private detail."
            if REDACTION_MARK in source_text
            else ""
        )
        paragraphs += [
            f"The source's card follows. Its figures and examples are the source's.{redaction_note}",
            "---",
        ]
    return "\n\n".join(paragraphs)


def _describe_training(manifest: Manifest, was_pruned: bool) -> str:
    if manifest.low_rank_tensors:
        text = (
            f"Hardening against a word list added a low-rank update to {len(manifest.low_rank_tensors):,} of "
            f"its tensors; `{FACTORS_FILE_NAME}` has the factors"
        )
    elif manifest.hardening:
        text = f"{len(manifest.fitted_ids):,} rows of its head were fitted against a word list"
    else:
        text = "This prune trained no weight" if manifest.origin or was_pruned else "It was not retrained"
    if manifest.origin and manifest.origin.hardenings:
        text += f". An earlier prune hardened it; `{MANIFEST_NAME}` has the figures measured then"
    return text


def mask_words(text: str, wordlist: WordList) -> str:
    """Return `text` with every match of `wordlist` redacted."""
    mask = "" if wordlist.holds(REDACTION_MARK) else REDACTION_MARK
    # Match offsets are cheaper to compute per line. The loop handles phrases that span lines.
    text = "\n".join(_mask_matches(line, wordlist, mask) for line in text.split("\n"))
    while wordlist.holds(text):
        text = _mask_matches(text, wordlist, mask)
    return text


def _mask_matches(text: str, wordlist: WordList, mask: str) -> str:
    parts, position = [], 0
    for match in sorted(wordlist.find_matches(text), key=lambda match: match.start):
        start, end = match.start, match.end
        # A wildcard match can cover part of a word. Extend it, because the rest would reveal the word.
        while start > position and is_word_character(text[start]) and is_word_character(text[start - 1]):
            start -= 1
        while is_word_character(text[end - 1]) and is_word_character(text[end : end + 1]):
            end += 1
        if start >= position:
            parts += [text[position:start], mask]
        position = max(position, end)
    return "".join(parts) + text[position:]
