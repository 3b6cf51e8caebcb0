"""Exempt special tokens and the chat template's own text from an input mask.

A normalizer receives the rendered conversation, one segment between special tokens at a time. A listed word
in the template, such as a role name, is therefore recognized by its position in a segment and its context.
"""

from collections.abc import Iterator

import tokenizers

from toxprune_surgery.masking.character_sets import escape_text
from toxprune_surgery.masking.normalizer import load_pipeline
from toxprune_surgery.tokenizer.chat_template import render_template
from toxprune_surgery.tokenizer.definition import Tokenizer
from toxprune_surgery.utils.errors import ToxPruneError

VARIABLE_TEXT = "\U0010fffd"  # a private-use character that stands for a message or a date
_CONTEXT_LENGTH = 24  # characters on each side of a match


def exempt_template_text(pattern: str, tokenizer: Tokenizer) -> str:
    """Return `pattern` with a guard against each of its matches in a template or a special token."""
    fragments = sorted(set(_iter_fragments(tokenizer)))
    guards: list[str] = []
    # A guard can uncover a shorter or a later match, so repeat until there is none.
    while True:
        guarded_pattern = pattern + "".join(guards)
        splitter = tokenizers.pre_tokenizers.Split(tokenizers.Regex(guarded_pattern), "removed", invert=True)
        new_guards = {
            _format_guard(text, start, end, is_first, is_last)
            for text, is_first, is_last in fragments
            for _, (start, end) in splitter.pre_tokenize_str(text)
        }.difference(guards)
        if not new_guards:
            return guarded_pattern
        guards += sorted(new_guards)


def _iter_fragments(tokenizer: Tokenizer) -> Iterator[tuple[str, bool, bool]]:
    """Yield each constant text, and whether it is the first and the last part of its segment."""
    variables = tokenizer.get_special_tokens() | {"strftime_now": lambda _: VARIABLE_TEXT}
    texts = {
        text
        for template in tokenizer.templates
        for text in render_template(template, variables, content=VARIABLE_TEXT)
    }
    added_tokens = tokenizer.spec.get("added_tokens") or []
    separators = [token for token in added_tokens if not token["normalized"]]
    splitter = load_pipeline(added_tokens=separators)
    for text in texts:
        encoding = splitter.encode(text)
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            parts = text[start:end].split(VARIABLE_TEXT) if token_id == 0 else []
            yield from ((part, index == 0, index == len(parts) - 1) for index, part in enumerate(parts))
    # These tokens are searched for after normalization, so they can be anywhere in a segment.
    for token in added_tokens:
        if token["normalized"] and token["special"]:
            yield token["content"], False, False


def _format_guard(text: str, start: int, end: int, is_first: bool, is_last: bool) -> str:
    context_start, context_end = max(start - _CONTEXT_LENGTH, 0), end + _CONTEXT_LENGTH
    before = (r"\A" if is_first and context_start == 0 else "") + escape_text(text[context_start:end])
    after = escape_text(text[end:context_end]) + (r"\z" if is_last and context_end >= len(text) else "")
    if not (is_first or is_last) and text.strip(" ") == text[start:end]:
        raise ToxPruneError(
            f"The chat template or a special token has the listed text {text[start:end]!r} with no context "
            "that distinguishes it from a message, so --mask-input would change it. Remove the entry, or "
            "--keep it."
        )
    return f"(?!(?<={before}){after})"
