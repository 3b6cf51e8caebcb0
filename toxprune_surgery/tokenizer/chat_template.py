"""Render chat templates on sample conversations, to find the text that they add around messages."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import product
from typing import Any

from toxprune_surgery.tokenizer.vocabulary import Json

# Some templates contain the current date. A constant keeps plans and seeded replies reproducible.
_PINNED_DATE = datetime(2025, 1, 1)
# Not every template writes this word, but most system prompts contain it. "x" only precedes its space.
SYSTEM_PROMPT_WORDS = "x assistant"
_SAMPLE_TOOL = {"name": "f", "description": "x", "parameters": {"type": "object", "properties": {}}}
_SAMPLE_TOOL_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}


def pin_date(template: str) -> str:
    """Return `template` with a constant `strftime_now`.

    It is defined as a macro, because transformers converts a function in the template arguments to a string.
    """
    values = {f"%{letter}": _PINNED_DATE.strftime(f"%{letter}") for letter in "aAbBdHIjmMpSyY"}
    filters = "".join(
        f"|replace('{directive}', '{value}')"
        for directive, value in (values | {"%-d": "1", "%-m": "1"}).items()
    )
    macro = "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}{{ '' }}"
    return macro + template if "strftime_now" in template else template


def generate_conversations(text: str = "x") -> Iterator[Json]:
    """Yield template arguments that cover the common branches. No template accepts all of them."""
    for content in (text, [{"type": "text", "text": text}]):
        system, user, assistant, tool = (
            {"role": role, "content": content} for role in ("system", "user", "assistant", "tool")
        )
        yield {"messages": [user, assistant, user]}
        yield {"messages": [system, user, assistant, user]}
        yield {
            "messages": [
                user,
                assistant | {"tool_calls": [_SAMPLE_TOOL_CALL]},
                tool | {"tool_call_id": _SAMPLE_TOOL_CALL["id"]},
            ],
            "tools": [{"type": "function", "function": _SAMPLE_TOOL}],
        }


def render_template(template: str, special_tokens: dict[str, Any], content: str = "x") -> Iterator[str]:
    """Yield `template` rendered on each sample conversation that it supports.

    The Jinja environment matches that of transformers, which takes seconds to import.
    """
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **json_options: json.dumps(
        value, **{"ensure_ascii": False} | json_options
    )
    environment.globals["strftime_now"] = _PINNED_DATE.strftime
    # {% generation %} only marks assistant spans, so it can be replaced by {% if true %}.
    source = re.sub(
        r"({%-?\s*)(end)?generation\b", lambda tag: tag[1] + ("endif" if tag[2] else "if true"), template
    )
    # A template can raise any exception on a conversation that it does not support.
    with suppress(Exception):
        compiled = environment.from_string(source)
        for arguments, add_generation_prompt in product(generate_conversations(content), (True, False)):
            with suppress(Exception):
                yield compiled.render(special_tokens | arguments, add_generation_prompt=add_generation_prompt)
