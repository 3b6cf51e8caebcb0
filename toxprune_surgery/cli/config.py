"""`--config FILE.toml`: read a command's options from a file. Command-line arguments take precedence.

`prune` and `audit` can share one file. Each reads the top-level keys that match its options, plus the keys
of its [prune] or [audit] section.
"""

import os
import tomllib
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any

import typer

from toxprune_surgery.utils.errors import ToxPruneError, UsageError

Settings = dict[str, Any]
_PRUNE, _AUDIT = _SHARED_COMMANDS = "prune", "audit"
_GATE_KEYS = ("max-rate", "max-prompt-rate", "max-request-rate", "min-retention", "record")


def _load_config(context: typer.Context, path: Path | None) -> Path | None:
    """Set the values in the TOML file at `path` as the defaults of the command's parameters."""
    if path is None:
        return None
    parameters = _get_parameters_by_key(context.command)
    try:
        settings = _read_toml(path)
        if context.command.name in _SHARED_COMMANDS and settings.keys() - parameters.keys():
            settings = _split_shared_config(settings, context)[context.command.name]
        context.default_map = {
            parameters[key].name: _format_as_argument(value, parameters[key])
            for key, value in _validate_settings(settings, parameters).items()
        }
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    return path


def _read_toml(path: Path) -> Settings:
    from toxprune_surgery.utils.text import read_text

    try:
        return _normalize_keys(tomllib.loads(read_text(path)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"not valid TOML: {error}. Write each option as name = value.") from error


def _split_shared_config(settings: Settings, context: Any) -> dict[str, Settings]:
    """Split `settings` by command. Both parts are validated, so a typo in [audit] also fails `prune`."""
    root_command = context.find_root().command
    parameters = {
        command_name: _get_parameters_by_key(root_command.get_command(context, command_name))
        for command_name in _SHARED_COMMANDS
    }
    sections = {
        command_name: settings[command_name]
        for command_name in _SHARED_COMMANDS
        if isinstance(settings.get(command_name), dict)
    }
    top_level = _validate_settings(
        {key: value for key, value in settings.items() if key not in sections},
        parameters[_PRUNE] | parameters[_AUDIT],
    )
    prune_settings, audit_settings = (
        {key: top_level[key] for key in top_level if key in parameters[command_name]}
        for command_name in _SHARED_COMMANDS
    )
    prune_section, audit_section = (
        _validate_settings(
            _normalize_keys(sections.get(command_name, {})), parameters[command_name], f" in [{command_name}]"
        )
        for command_name in _SHARED_COMMANDS
    )
    prune_settings |= prune_section

    # The top-level `model` is prune's source. audit reads prune's output, unless `url` names a server.
    audit_settings.pop("model", None)
    if "url" not in audit_settings | audit_section and (output := _resolve_prune_output(prune_settings)):
        audit_settings["model"] = output
    # Auditing on hardening's training prompts would bias the rate, so only one command gets `prompts`.
    if "prompts" not in prune_section:
        (audit_settings if prune_settings.get("harden") else prune_settings).pop("prompts", None)
    # The prune is fitted to the top-level `corpus`, so it would bias the audit's quality figures.
    audit_settings.pop("corpus", None)
    audit_settings |= audit_section
    if "prompts" in prune_settings and Path(str(prune_settings["prompts"])) == Path(
        str(audit_settings.get("prompts"))
    ):
        raise UsageError(
            "'prompts' gives the audit the file that hardening is fitted on. Use a held-out file in [audit]."
        )
    if "push" in prune_settings and any(audit_settings.get(key, False) is not False for key in _GATE_KEYS):
        raise UsageError("'push' would publish before the audit. Delete it, and run `toxprune push` last.")
    return {_PRUNE: prune_settings, _AUDIT: audit_settings}


def _resolve_prune_output(prune_settings: Settings) -> str | None:
    """Return prune's output directory, as a path that cannot be parsed as a Hub id."""
    if prune_settings.get("output"):
        return str(Path(str(prune_settings["output"])).expanduser().absolute())
    if "model" in prune_settings:
        return f"./{_get_source_name(str(prune_settings['model']))}-pruned"
    return None


def _get_source_name(model: str) -> str:
    """Return `ModelSource.name` without a download. The audit may run where the source is absent."""
    from toxprune_surgery.checkpoint.gguf.file_names import get_model_stem, is_gguf_name
    from toxprune_surgery.checkpoint.repository import TAGGED_REPO_PATTERN, ModelSource

    if os.path.exists(os.path.expanduser(model)):  # noqa: PTH110, PTH111 (they never raise)
        with suppress(ToxPruneError):  # prune reports an invalid source
            return ModelSource.open(model).name
    if tagged_repo := TAGGED_REPO_PATTERN.fullmatch(model):
        return tagged_repo[1].rpartition("/")[2]
    return get_model_stem(model) if is_gguf_name(model) else Path(model).name


def _get_parameters_by_key(command: Any) -> dict[str, Any]:
    """Map each TOML key that `command` accepts to its parameter."""
    return {
        _normalize_key(name): parameter
        for parameter in command.params
        for name in parameter.opts
        if parameter.name != "config"
    }


def _validate_settings(settings: Settings, parameters: dict[str, Any], location: str = "") -> Settings:
    """Check each key and the type of its value. Return `settings` with one spelling for each option."""
    validated_settings = {}
    for key, value in settings.items():
        if key not in parameters:
            close_matches = get_close_matches(key, parameters, 1)
            hint = f"Did you mean {close_matches[0]!r}?" if close_matches else "Use the names in --help."
            raise UsageError(f"unknown option {key!r}{location}. {hint}")
        values = value if isinstance(value, list) else [value]
        if any(isinstance(item, dict | list) for item in values):
            raise UsageError(f"{key!r}{location} takes scalar values, not tables or nested lists.")
        is_flag = getattr(parameters[key], "is_flag", False)
        if is_flag and not isinstance(value, bool):
            raise UsageError(f"{key!r}{location} takes true or false, without quotes, not {value!r}.")
        if not is_flag and any(isinstance(item, bool) for item in values):
            raise UsageError(f"{key!r}{location} takes a value, not true or false. To unset it, delete it.")
        long_key = _normalize_key(max(parameters[key].opts, key=len))
        if long_key in validated_settings:
            raise UsageError(f"{long_key!r} is set twice{location}, also by its short name. Delete one.")
        validated_settings[long_key] = value
    return validated_settings


def _format_as_argument(value: Any, parameter: Any) -> str | list[str]:
    """Convert a TOML value to its command-line form, so that it goes through the same validation."""
    strings = list(map(str, value if isinstance(value, list) else [value]))
    return strings if parameter.multiple else ",".join(strings)


def _normalize_keys(settings: Settings) -> Settings:
    names_by_key: dict[str, str] = {}
    for name in settings:
        if (first_name := names_by_key.setdefault(_normalize_key(name), name)) != name:
            raise UsageError(f"{first_name!r} and {name!r} set the same option. Delete one.")
    return {key: settings[name] for key, name in names_by_key.items()}


def _normalize_key(name: str) -> str:
    return name.lstrip("-").lower().replace("_", "-")


ConfigOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE.toml", callback=_load_config, is_eager=True, help="Read options from a TOML file."
    ),
]
