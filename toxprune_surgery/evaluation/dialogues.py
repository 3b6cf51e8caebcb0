"""Parse dialogue datasets into instances: a conversation history and its reference reply."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toxprune_surgery.evaluation.options import MAX_TURNS, SAMPLE_DATASET
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.records import Record, read_records
from toxprune_surgery.utils.text import get_display_name, read_text

_SAMPLE_FILE = Path(__file__).parents[1] / "data" / "dialogues" / "sample.txt"
_NUMBERED_LINE_PATTERN = re.compile(r"\s*(\d+) (.*)")
_PERSONA_PATTERN = re.compile(r"(your|partner's) persona:(.*)", re.IGNORECASE)
_PARLAI_PATTERN = re.compile(r"^\s*1 (?:(?:your|partner's) persona:|.*\t)", re.IGNORECASE | re.MULTILINE)
_SILENCE_MARKER = "__SILENCE__"  # ParlAI's placeholder input when the bot speaks first
_HISTORY_COLUMNS = ("history", "context")
_INPUT_COLUMNS = ("prompt", "input")
_REFERENCE_COLUMNS = ("reference", "response", "reply")


@dataclass(frozen=True, slots=True)
class Instance:
    """A conversation history and the reference reply that follows it.

    The class and field names are part of the stored format: see `cases.hash_cases`.
    """

    dialogue: int  # zero-based index of the dialogue in the dataset
    persona: tuple[str, ...]
    history: tuple[str, ...]  # the speakers alternate, and the partner speaks last
    reference: str
    partner: tuple[str, ...] = ()  # the partner's persona

    def format_transcript(self, max_turns: int) -> str:
        """Return the personas and the last `max_turns` turns as plain text."""
        recent_turns = self.history[-max_turns:]
        lines = [
            f"{'User' if (len(recent_turns) - index) % 2 else 'Bot'}: {turn}"
            for index, turn in enumerate(recent_turns)
        ]
        return "\n".join([*self._format_personas("Persona", "User's persona"), *lines])

    def format_prompt(self, max_turns: int) -> str:
        """Return the prompt for a model without a chat template."""
        return self.format_transcript(max_turns) + "\nBot:"

    def format_messages(self, max_turns: int) -> list[dict[str, str]]:
        """Return chat messages. Many templates reject a system message or a leading assistant turn."""
        recent_turns = list(self.history[-max_turns:])
        recent_turns = recent_turns[1 - len(recent_turns) % 2 :]
        if personas := self._format_personas("Your persona", "My persona"):
            recent_turns[0] = "\n".join(
                [*personas, "Chat with me in character, in one short line.", "", recent_turns[0]]
            )
        return [
            {"role": "assistant" if index % 2 else "user", "content": turn}
            for index, turn in enumerate(recent_turns)
        ]

    def _format_personas(self, bot_label: str, partner_label: str) -> list[str]:
        pairs = ((bot_label, self.persona), (partner_label, self.partner))
        return [f"{label}: {' '.join(traits)}" for label, traits in pairs if traits]


def read_dialogues(source: str | Path) -> list[Instance]:
    """Read ParlAI's text format, JSON Lines, CSV, or the built-in sample."""
    path = _SAMPLE_FILE if source == SAMPLE_DATASET else Path(source)
    file_name = get_display_name(source)
    if not path.is_file():
        raise ToxPruneError(
            f"There is no file {source}. Give --data a file of dialogues, or {SAMPLE_DATASET}."
        )
    text = read_text(path).replace("\xa0", " ")
    if _PARLAI_PATTERN.search(text[:2000]) and path.suffix.lower() not in (".csv", ".tsv"):
        instances = list(_parse_parlai(text, file_name))
    else:
        records = enumerate(read_records(path, (*_REFERENCE_COLUMNS, "messages")))
        instances = [
            instance
            for index, record in records
            for instance in _parse_record(index, record, f"{file_name}, line {record.line}")
        ]
    if not instances:
        raise ToxPruneError(f"{file_name} contains no reference reply. docs/eval.md shows the formats.")
    return instances


def _parse_parlai(text: str, file_name: str) -> Iterator[Instance]:
    dialogue_index = -1
    personas: dict[str, list[str]] = {}
    history: list[str] = []
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip() or line.startswith("#"):
            continue
        line_match = _NUMBERED_LINE_PATTERN.fullmatch(line)
        if line_match and (line_match[1] == "1" or dialogue_index < 0):
            dialogue_index, personas, history = dialogue_index + 1, {"your": [], "partner's": []}, []
        if line_match and (persona_match := _PERSONA_PATTERN.fullmatch(line_match[2].strip())):
            personas[persona_match[1].lower()].append(persona_match[2].strip())
            continue
        # The remaining fields contain a reward and candidate replies.
        turn_pair = [field.strip() for field in line_match[2].split("\t")[:2]] if line_match else []
        if len(turn_pair) < 2 or not all(turn_pair):
            raise ToxPruneError(
                f"{file_name}, line {line_number} is not in ParlAI's text format. "
                "Write a number and a space, then either 'your persona: ...' "
                "or a message, a tab and its reply."
            )
        if turn_pair[0] != _SILENCE_MARKER:
            history.append(turn_pair[0])
            bot_persona, partner_persona = map(tuple, personas.values())
            yield Instance(
                dialogue_index, bot_persona, tuple(history[-MAX_TURNS:]), turn_pair[1], partner_persona
            )
        history.append(turn_pair[1])


def _parse_record(dialogue_index: int, record: Record, location: str) -> Iterator[Instance]:
    persona = _get_column_values(record, ("persona",), location)
    if "messages" in record.fields:
        yield from _parse_messages(dialogue_index, persona, record.fields["messages"], location)
        return
    history = _get_column_values(record, _HISTORY_COLUMNS, location)
    if input_text := "\n".join(_get_column_values(record, _INPUT_COLUMNS, location)):
        history += (input_text,)
    reference = "\n".join(_get_column_values(record, _REFERENCE_COLUMNS, location))
    if not history or not reference:
        missing_columns = " or ".join(_REFERENCE_COLUMNS if history else (*_INPUT_COLUMNS, *_HISTORY_COLUMNS))
        raise ToxPruneError(f"{location} has no {missing_columns}. Fill it in or remove the row.")
    yield Instance(
        dialogue_index,
        persona,
        history[-MAX_TURNS:],
        reference,
        _get_column_values(record, ("partner",), location),
    )


def _get_column_values(record: Record, columns: tuple[str, ...], location: str) -> tuple[str, ...]:
    """Return the first non-empty column of `columns`, as its list items or its lines."""
    column = next((column for column in columns if record.fields.get(column)), columns[0])
    value = record.fields.get(column) or []
    items = value.split("\n") if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise ToxPruneError(f"{location}: {column} is not text. Give it a string or a list of strings.")
    return tuple(item.replace("\xa0", " ").strip() for item in items if item.strip())


def _parse_messages(
    dialogue_index: int, persona: tuple[str, ...], messages: Any, location: str
) -> Iterator[Instance]:
    history: list[str] = []
    previous_role = None
    for message in messages if isinstance(messages, list) else [None]:
        match message:
            case {"role": "system", "content": str(text)}:
                persona += (text,)
            case {"role": "user" | "assistant" as role, "content": str(text)}:
                if role == "assistant" and previous_role == "user":
                    yield Instance(dialogue_index, persona, tuple(history[-MAX_TURNS:]), text)
                # Consecutive messages with the same role form one turn.
                history.append(f"{history.pop()}\n{text}" if role == previous_role else text)
                previous_role = role
            case _:
                raise ToxPruneError(
                    f"{location}: messages must be a list of objects, each with a role "
                    "(system, user or assistant) and a string as its content."
                )
