import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import pytest

from toxprune_surgery.utils.options import Options, option, spread_options


@dataclass(frozen=True)
class ExampleOptions(Options):
    output: str | Path | None = option(None, "DIR", "The output directory.")
    seed: int = option(0, "N", "The random seed.")


@spread_options
def get_options(model: str, options: ExampleOptions):
    return options


def test_signature_has_field_types_and_defaults():
    parameters = inspect.signature(get_options).parameters.values()
    assert [(parameter.name, parameter.annotation, parameter.default) for parameter in parameters] == [
        ("model", str, inspect.Parameter.empty),
        ("output", str | Path | None, None),
        ("seed", int, 0),
    ]


def test_keyword_overrides_group_field():
    options, expected = ExampleOptions(output="out", seed=1), ExampleOptions(output="out", seed=2)
    assert get_options("model", options, seed=2) == expected
    assert get_options("model", options=options, seed=2) == expected


def test_annotated_group_exposes_only_named_fields():
    @spread_options
    def get_seed(options: Annotated[ExampleOptions, "seed"] = ExampleOptions(seed=7)):
        return options.seed

    assert str(inspect.signature(get_seed)) == "(*, seed: int = 7)"
    assert (get_seed(), get_seed(seed=3)) == (7, 3)
    with pytest.raises(TypeError, match="output"):
        get_seed(output="out")
