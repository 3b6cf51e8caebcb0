"""Extract the text that a reader would see from an OpenAI-compatible message."""

import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from toxprune_surgery.generation.backends.openai_client import JsonObject

_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
_OTHER_ANSWER_FIELDS = ("refusal", "tool_calls", "function_call")
_REASONING_PART_TYPES = ("thinking", "reasoning")
# The keys within those fields that contain generated text. The others contain ids and signatures.
_TEXT_KEYS = ("text", "thinking", "summary", "refusal", "function", "custom", "name", "input")
_JSON_ESCAPES = re.compile(r"""(?:\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})+""")
# An object or an array, which may be in a Markdown code block, or a string.
_JSON_START = re.compile(r'\s*(```\w*\s*)?[{\["]')


def split_message(message: JsonObject) -> tuple[str, str]:
    """Return the reasoning that the server has separated, and the remaining text."""
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    reasoning_parts = [message.get(name) for name in _REASONING_FIELDS] + [*filter(_is_reasoning_part, parts)]
    # Some servers return the same reasoning in two fields.
    reasoning = "\n".join(dict.fromkeys(filter(None, map(_join_parts, reasoning_parts))))
    text = _join_parts([part for part in parts if not _is_reasoning_part(part)])
    if _JSON_START.match(text):
        text = _unescape_json(text)
    other_texts = _extract_texts([message.get(name) for name in _OTHER_ANSWER_FIELDS])
    return reasoning, "\n".join(filter(None, [text, *other_texts]))


def _is_reasoning_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _REASONING_PART_TYPES


def _join_parts(value: Any) -> str:
    """Join content parts. Clients concatenate them, so a word may span two, or show them as paragraphs."""
    texts = list(_extract_texts(value))
    concatenated = "".join(texts)
    has_joined_word = any(left[-1].isalnum() and right[0].isalnum() for left, right in pairwise(texts))
    return "\n".join([concatenated, *texts]) if has_joined_word else concatenated


def _extract_texts(value: Any) -> Iterator[str]:
    """Yield the texts in a message field, which may be a string, a list of parts or a tool call."""
    if isinstance(value, str) and value:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _extract_texts(item)
    elif isinstance(value, dict):
        yield from _extract_texts([value.get(key) for key in _TEXT_KEYS])
        if arguments := value.get("arguments"):
            yield _unescape_json(arguments if isinstance(arguments, str) else json.dumps(arguments))


def _unescape_json(text: str) -> str:
    """Decode the JSON escapes in `text`, which would hide a word as in "\\ndarn"."""
    # Decode each run of escapes separately, because max_tokens may have truncated the JSON.
    return _JSON_ESCAPES.sub(lambda match: json.loads(f'"{match[0]}"'), text)
