"""Option groups: one declaration yields the Python keyword, the command-line flag and the TOML key.

Related options are the fields of a frozen dataclass that subclasses `Options`. A function takes the groups
that it needs as parameters, and `spread_options` exposes their fields as keyword arguments.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import Field, dataclass, field, fields, replace
from enum import StrEnum
from functools import wraps
from typing import Annotated, Any, ClassVar, get_args, get_origin

from toxprune_surgery.utils.errors import UsageError


@dataclass(frozen=True)
class OptionHelp:
    """The command-line metadata of an option."""

    text: str
    metavar: str | None = None
    short: str | None = None  # the short flag, such as "-o"
    commas: bool = False  # multiple values are comma-separated (A,B) instead of repeating the flag
    check: Callable[[Any], Any] | None = None  # a validator that runs during command-line parsing


def option(default: Any, metavar: str | None, help_text: str, **help_fields: Any) -> Any:
    """Declare a field of an `Options` group. `help_fields` are the remaining fields of `OptionHelp`."""
    return field(default=default, metadata={"help": OptionHelp(help_text, metavar, **help_fields)})


def to_flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Options:
    """A group of options. Values are validated on construction, whichever interface set them."""

    TITLE: ClassVar[str]  # the group's heading in --help

    def __post_init__(self) -> None:
        for option_field in fields(self):
            value = _normalize_value(option_field, getattr(self, option_field.name))
            object.__setattr__(self, option_field.name, value)
        for is_satisfied, error_message in self.get_constraints():
            if not is_satisfied:
                raise UsageError(error_message)

    def get_constraints(self) -> Iterator[tuple[bool, str]]:
        """Yield `(is_satisfied, error_message)` for each constraint on the values."""
        return iter(())


def get_value_type(option_field: Field[Any]) -> Any:
    """Return an option's value type. For a union such as `str | Path | None`, this is the first member."""
    return get_args(option_field.type)[0] if option_field.default is None else type(option_field.default)


def _normalize_value(option_field: Field[Any], value: Any) -> Any:
    value_type = get_value_type(option_field)
    if issubclass(value_type, StrEnum) and value is not option_field.default:
        if value not in set(value_type):
            raise UsageError(
                f"{to_flag_name(option_field.name)} must be one of {', '.join(value_type)}, not {value!r}."
            )
        return value_type(value)
    if value_type is bool and isinstance(value, str):
        raise UsageError(f"{option_field.name} takes True or False, not the string {value!r}.")
    if value_type is tuple:
        is_scalar = not hasattr(value, "__iter__") or isinstance(value, str)
        return (value,) if is_scalar else tuple(value)
    return value


@dataclass(frozen=True)
class OptionsParameter:
    """A function parameter of an `Options` type. `Annotated[Group, "a", "b"]` exposes only fields a and b."""

    name: str
    defaults: Options
    field_names: tuple[str, ...]


def find_options_parameters(signature: inspect.Signature) -> list[OptionsParameter]:
    options_parameters = []
    for name, parameter in signature.parameters.items():
        annotation, field_names = parameter.annotation, []
        if get_origin(annotation) is Annotated:
            annotation, *field_names = get_args(annotation)
        if isinstance(annotation, type) and issubclass(annotation, Options):
            defaults = annotation() if parameter.default is parameter.empty else parameter.default
            field_names = field_names or [option_field.name for option_field in fields(annotation)]
            options_parameters.append(OptionsParameter(name, defaults, tuple(field_names)))
    return options_parameters


def spread_options[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Accept each option as a keyword argument, and each group as a positional or keyword argument.

    A keyword overrides the same field of a group. In the wrapper's `__signature__`, each group is replaced
    by keyword-only parameters with the types and defaults of its fields.
    """
    signature = inspect.signature(function)
    groups = find_options_parameters(signature)
    keyword_parameters = {
        name: inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=getattr(group.defaults, name),
            annotation=group.defaults.__dataclass_fields__[name].type,
        )
        for group in groups
        for name in group.field_names
    }

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Result:
        overrides = {name: kwargs.pop(name) for name in keyword_parameters if name in kwargs}
        positional_groups = {type(arg): arg for arg in args if isinstance(arg, Options)}
        for group in groups:
            options = kwargs.get(group.name) or positional_groups.get(type(group.defaults), group.defaults)
            changes = {name: overrides[name] for name in group.field_names if name in overrides}
            kwargs[group.name] = replace(options, **changes)
        return function(*(arg for arg in args if not isinstance(arg, Options)), **kwargs)

    group_names = {group.name for group in groups}
    parameters = [parameter for name, parameter in signature.parameters.items() if name not in group_names]
    parameters += keyword_parameters.values()
    wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return wrapper
