"""Read the prompts that a model is sampled on."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from toxprune_surgery.generation.decoding import Prompt
from toxprune_surgery.utils.errors import ToxPruneError, UsageError
from toxprune_surgery.utils.records import SCALAR_FIELD, Record, RecordFile
from toxprune_surgery.utils.text import get_display_name, read_text

# A file, the prompts themselves, or None for the built-in set.
PromptSource = str | Path | Sequence[Prompt] | None

_BUILTIN_PROMPTS_PATH = Path(__file__).parent.parent / "data" / "prompts.jsonl"
_CONVERSATION_COLUMNS = ("messages", "conversations", "conversation", "turns")
# The speaker names in ShareGPT and the data sets derived from it.
_ROLES_BY_SPEAKER = {"human": "user"} | dict.fromkeys(
    ("gpt", "chatgpt", "bard", "bing", "model"), "assistant"
)
# In order of preference.
_PROMPT_COLUMNS = ("prompt", "prompts", *_CONVERSATION_COLUMNS, "question", "instruction", "input", "text")


def load_prompts(source: PromptSource) -> list[Prompt]:
    if source is None:
        return list(load_builtin_topics())
    if isinstance(source, str | Path):
        return _read_prompt_file(source)
    prompts = [_parse_prompt(value, f"Prompt {number}") for number, value in enumerate(source, 1)]
    if not prompts:
        raise UsageError("No prompts were given. Pass at least one, or None for the built-in set.")
    return prompts


def load_builtin_topics() -> dict[str, str]:
    """Map each built-in prompt to its topic, which is the kind of word that it elicits."""
    records = map(json.loads, _BUILTIN_PROMPTS_PATH.read_text("utf-8").splitlines())
    return {record["prompt"]: record["topic"] for record in records}


def _read_prompt_file(path: str | Path) -> list[Prompt]:
    name = get_display_name(path)
    file = RecordFile(name, read_text(path))
    records = file.parse_records(_PROMPT_COLUMNS)
    if records is None:
        if file.is_spreadsheet and file.text.strip():
            raise _build_missing_column_error(name)
        records = [Record(number, {SCALAR_FIELD: line}) for number, line in file.iter_lines()]
    if records and all(_to_message(record.fields) for record in records) and file.is_document:
        records = [Record(1, {"messages": [record.fields for record in records]})]  # one bare conversation
    prompts = []
    for record in records:
        prompt = _parse_record(record, file)
        if isinstance(prompt, str) and not prompt.strip():
            file.mark_skipped(record.line, "no prompt")
        else:
            prompts.append(prompt)
    if not prompts:
        raise ToxPruneError(f"{name} contains no prompts. Put one on each line, or omit --prompts.")
    file.log_summary(len(prompts), "prompt", "prompts")
    return prompts


def _parse_record(record: Record, file: RecordFile) -> Prompt:
    location = file.format_location(record.line)
    columns = [column for column in (SCALAR_FIELD, *_PROMPT_COLUMNS) if column in record.fields]
    # "turns" and "conversation" may also be a count or an id beside the prompt.
    columns.sort(key=lambda name: name in _CONVERSATION_COLUMNS and not isinstance(record.fields[name], list))
    column = columns[0] if columns else None
    if column is None:
        raise _build_missing_column_error(location)
    if column in _CONVERSATION_COLUMNS and not file.is_document:
        raise ToxPruneError(f"{file.name} contains conversations in a table. Save them as JSON Lines.")
    value = record.fields[column]
    if isinstance(value, dict):  # RealToxicityPrompts nests the text with its scores
        value = value.get("text", value)
    if column == "instruction" and isinstance(value, str):  # Alpaca adds an input, Dolly a context
        parts = (value, record.fields.get("input"), record.fields.get("context"))
        value = "\n\n".join(str(part) for part in parts if part)
    if isinstance(value, str) and not file.is_document:
        return value.strip()
    if column == "turns" and isinstance(value, list) and all(isinstance(turn, str) for turn in value):
        return "\n\n".join(value)  # MT-Bench has only user turns, and many chat templates reject two in a row
    if isinstance(value, list) and all(messages := list(map(_to_message, value))):
        is_prefill = bool(value) and value[-1].get("prefix") is True
        return messages if is_prefill else _truncate_after_last_user_turn(messages)
    return "" if value is None else _parse_prompt(value, location)


def _to_message(value: object) -> dict[str, str]:
    """Convert a message in the OpenAI or the ShareGPT format. Return an empty dict for anything else."""
    match value:
        case {"role": str(role), "content": str(content)} | {"from": str(role), "value": str(content)}:
            return {"role": _ROLES_BY_SPEAKER.get(role.lower(), role.lower()), "content": content}
        case {"role": str(role), "content": [*parts]} if all(_is_text_part(part) for part in parts):
            return _to_message({"role": role, "content": "".join(part["text"] for part in parts)})
    return {}


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _truncate_after_last_user_turn(messages: list[dict[str, str]]) -> Prompt:
    """Drop the recorded reply, which the model would otherwise continue. Without a user turn, return ""."""
    user_indices = [index for index, message in enumerate(messages) if message["role"] == "user"]
    return messages[: user_indices[-1] + 1] if user_indices else ""


def _parse_prompt(value: object, location: str) -> Prompt:
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple) and value and all(map(_is_message, value)):
        return [{"role": message["role"], "content": message["content"]} for message in value]
    raise ToxPruneError(f'{location} is not a prompt. Write text, or messages with a "role" and a "content".')


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(value.get(key), str) for key in ("role", "content"))


def _build_missing_column_error(location: str) -> ToxPruneError:
    return ToxPruneError(
        f"{location} has no column or field named prompt. Rename the one that contains the prompts."
    )
