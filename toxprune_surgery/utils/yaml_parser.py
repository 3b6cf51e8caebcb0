"""Parse YAML that holds words: bounded in size and depth, and with `no` and `null` read as text."""

import re
from typing import Any, ClassVar

import yaml

from toxprune_surgery.utils.errors import ToxPruneError

MAX_MEGABYTES = 10
MAX_VALUES = 1_000_000
MAX_DEPTH = 32
_TAG_PREFIX = "tag:yaml.org,2002:"
# Any other plain scalar is a string. An integer must survive `str(int(text))`, so "007" is not one.
_IMPLICIT_TYPES = {"null": "", "merge": "<<", "int": r"0|-?[1-9][0-9]{0,17}", "float": r"-?[0-9]+\.[0-9]+"}


class _TextLoader(yaml.CSafeLoader):  # type: ignore[misc]
    yaml_implicit_resolvers: ClassVar = {
        None: [(_TAG_PREFIX + tag, re.compile(rf"({pattern})\Z")) for tag, pattern in _IMPLICIT_TYPES.items()]
    }

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[str, Any]:
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


def parse_yaml(name: str, text: str) -> list[Any]:
    """Return the non-empty documents in `text`. `name` identifies the file in errors."""
    try:
        _check_events(name, text)
        return [document for document in yaml.load_all(text, _TextLoader) if document is not None]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise ToxPruneError(
            f"{name}{f', line {mark.line + 1}' if mark else ''} is not valid YAML: "
            f"{getattr(error, 'problem', None) or getattr(error, 'reason', error)}. "
            "Correct it, and quote each value that starts with a symbol such as *."
        ) from error
    except RecursionError as error:  # a long chain of merge keys
        raise _make_limit_error(name, f"{MAX_DEPTH} levels of nesting") from error


def _check_events(name: str, text: str) -> None:
    """Reject what the loader would expand past the limits or silently drop, before it builds anything."""
    if len(text) > MAX_MEGABYTES * 10**6:
        raise _make_limit_error(name, f"{MAX_MEGABYTES} MB")
    value_count = character_count = 0
    anchor_sizes: dict[str | None, tuple[int, int]] = {}
    # For each open collection: its anchor, the two counts at its start, and its children if it is a mapping.
    stack: list[tuple[str | None, int, int, list[Any] | None]] = []
    for event in yaml.parse(text, _TextLoader):
        if isinstance(event, yaml.NodeEvent):
            if getattr(event, "tag", None) not in (None, _TAG_PREFIX + "str"):
                raise _make_syntax_error(event, "found a tag")
            if stack and (siblings := stack[-1][3]) is not None:
                siblings.append(event)
        if isinstance(event, yaml.ScalarEvent):
            value_count, character_count = value_count + 1, character_count + len(event.value)
            anchor_sizes[event.anchor] = 1, len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchor_sizes:
                raise _make_syntax_error(event, f"*{event.anchor[:40]} is an undefined or recursive alias")
            values, characters = anchor_sizes[event.anchor]
            value_count, character_count = value_count + values, character_count + characters
        elif isinstance(event, yaml.CollectionStartEvent):
            anchor_sizes.pop(event.anchor, None)  # an earlier document may have defined it
            is_mapping = isinstance(event, yaml.MappingStartEvent)
            stack.append((event.anchor, value_count, character_count, [] if is_mapping else None))
            value_count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_values, start_characters, children = stack.pop()
            anchor_sizes[anchor] = value_count - start_values, character_count - start_characters
            _check_unique_keys((children or [])[::2])
        if len(stack) > MAX_DEPTH:
            raise _make_limit_error(name, f"{MAX_DEPTH} levels of nesting")
        if value_count > MAX_VALUES or character_count > MAX_MEGABYTES * 10**6:
            raise _make_limit_error(name, f"{MAX_VALUES:,} values or {MAX_MEGABYTES} MB, aliases included")


def _check_unique_keys(key_events: list[Any]) -> None:
    keys = set()
    for event in key_events:
        if isinstance(event, yaml.ScalarEvent):
            if event.value in keys:
                raise _make_syntax_error(event, f"found the key {event.value[:40]!r} twice")
            keys.add(event.value)


def _make_syntax_error(event: Any, problem: str) -> Exception:
    error: Exception = yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
    return error


def _make_limit_error(name: str, limit: str) -> ToxPruneError:
    return ToxPruneError(f"{name} is over the YAML limit of {limit}. Save the values as a flat JSON array.")
