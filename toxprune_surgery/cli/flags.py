"""Turn a function that takes option groups into a command, with a flag for each option."""

import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from enum import StrEnum
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from toxprune_surgery.cli.console import log_to_stderr
from toxprune_surgery.utils.errors import UsageError
from toxprune_surgery.utils.options import (
    OptionHelp,
    find_options_parameters,
    get_value_type,
    spread_options,
    to_flag_name,
)
from toxprune_surgery.wordlist.options import WordListOptions

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A checkpoint directory, a GGUF file or a Hub id.")
]
WordlistOption = Annotated[
    list[str] | None,
    typer.Option(
        "--wordlist",
        "-w",
        metavar="FILE",
        help="A word list, builtin:en, builtin:emoji, script:NAME, or - for stdin. Repeats.",
        rich_help_panel=WordListOptions.TITLE,
    ),
]


def build_command_callback(function: Callable[..., None]) -> Callable[..., None]:
    """Wrap `function` in the signature that typer needs: one annotated parameter for each option."""
    callback = log_to_stderr()(spread_options(function))
    signature = inspect.signature(callback)
    parameters = dict(signature.parameters)
    option_groups = {group.name: group for group in find_options_parameters(inspect.signature(function))}
    for group in option_groups.values():
        for option_field in fields(group.defaults):
            if option_field.name in group.field_names:
                parameters[option_field.name] = _build_flag_parameter(
                    parameters[option_field.name], option_field, group.defaults.TITLE
                )
    parameter_names: list[str] = []
    for name in inspect.signature(function).parameters:
        parameter_names += option_groups[name].field_names if name in option_groups else [name]
    ordered_parameters = [parameters[name] for name in dict.fromkeys(parameter_names)]
    callback.__signature__ = signature.replace(parameters=ordered_parameters)  # type: ignore[attr-defined]
    callback.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    return callback


def _build_flag_parameter(
    parameter: inspect.Parameter, option_field: Field[Any], title: str
) -> inspect.Parameter:
    option_help: OptionHelp = option_field.metadata["help"]
    flag, default, callback = to_flag_name(option_field.name), parameter.default, option_help.check
    value_type = get_value_type(option_field)
    if option_help.commas:
        value_type, callback = str, _build_comma_parser(flag, default)
        default = ",".join(map(str, default))
    elif value_type is tuple:
        value_type, default = list[str], []
    elif default is True:
        flag += "/--no" + flag[1:]
    typer_option = typer.Option(
        *filter(None, (flag, option_help.short)),
        metavar=option_help.metavar,
        help=option_help.text,
        callback=callback,
        case_sensitive=not (isinstance(value_type, type) and issubclass(value_type, StrEnum)),
        rich_help_panel=title,
    )
    return parameter.replace(annotation=Annotated[value_type, typer_option], default=default)


def _build_comma_parser(flag: str, default_values: tuple[Any, ...]) -> Callable[[str], list[Any]]:
    def parse_values(text: str) -> list[Any]:
        try:
            return list(map(type(default_values[0]), text.replace(",", " ").lower().split()))
        except ValueError:
            example = ",".join(map(str, default_values))
            raise UsageError(f"{flag} takes numbers, as in {example}, not {text!r}.") from None

    return parse_values


class GroupedHelpCommand(TyperCommand):
    """A command whose plain-text help has a section for each option group.

    Typer groups options only in its rich layout, which is slower and parses help text as markup.
    """

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if help_record := parameter.get_help_record(ctx):
                default_title = "Arguments" if parameter.param_type_name == "argument" else "Other"
                sections.setdefault(getattr(parameter, "rich_help_panel", None) or default_title, []).append(
                    help_record
                )
        for title in sorted(sections, key=lambda title: title == "Other"):
            with formatter.section(title):
                formatter.write_dl(sections[title])
