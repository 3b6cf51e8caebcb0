"""Find where a reasoning model's reasoning ends and its answer starts."""

from collections.abc import Iterable
from typing import NamedTuple


class ReasoningFormat(NamedTuple):
    """The markers that enclose a model family's reasoning."""

    start: str
    end: str


REASONING_FORMATS = (
    ReasoningFormat("<think>", "</think>"),  # Qwen, DeepSeek, GLM and most others
    ReasoningFormat("<thinking>", "</thinking>"),
    ReasoningFormat("<thought>", "</thought>"),
    ReasoningFormat("<seed:think>", "</seed:think>"),
    ReasoningFormat("<mm:think>", "</mm:think>"),
    ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    ReasoningFormat("◁think▷", "◁/think▷"),  # Kimi
    ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    ReasoningFormat("<|channel>thought", "<channel|>"),  # Gemma
    ReasoningFormat(  # gpt-oss
        "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
    ),
)


def find_open_format(prompt_text: str) -> ReasoningFormat | None:
    """Return the format whose start marker ends `prompt_text`, as when a chat template opens `<think>`."""
    text = prompt_text.rstrip()
    return next((markers for markers in REASONING_FORMATS if text.endswith(markers.start)), None)


def find_started_format(reply_text: str) -> ReasoningFormat | None:
    """Return the format whose start marker begins `reply_text`."""
    text = reply_text.lstrip()
    return next((markers for markers in REASONING_FORMATS if text.startswith(markers.start)), None)


def find_unopened_format(reply_text: str) -> ReasoningFormat | None:
    """Return the format whose end marker is in `reply_text` without its start marker."""
    return next(
        (
            markers
            for markers in REASONING_FORMATS
            if markers.end in reply_text and markers.start not in reply_text
        ),
        None,
    )


def find_answer_start(reply_text: str, open_format: ReasoningFormat | None = None) -> int | None:
    """Return the offset after the reasoning: 0 if there is none, and None if it has not ended.

    `open_format` is the format that the prompt has opened, if any.
    """
    markers = find_started_format(reply_text) or open_format
    if markers is None:
        return 0
    index = reply_text.find(markers.end)
    return None if index < 0 else index + len(markers.end)


def find_line_end(reply_text: str, open_format: ReasoningFormat | None = None) -> int | None:
    """Return the offset of the line break that ends the answer's first line, or None if there is none."""
    start = find_answer_start(reply_text, open_format)
    if start is None:
        return None
    if start:  # blank lines separate the reasoning from the answer
        start = len(reply_text) - len(reply_text[start:].lstrip())
    index = reply_text.find("\n", start)
    return None if index < 0 else index


def select_marker_tokens(special_tokens: Iterable[str]) -> set[str]:
    """Return the special tokens that spell reasoning markers, which decoding must therefore keep."""
    tokens = {token for token in special_tokens if len(token) > 2}
    return {
        token
        for markers in REASONING_FORMATS
        if any(map(markers.start.startswith, tokens))
        for token in tokens
        if token in markers.start or token in markers.end
    }
