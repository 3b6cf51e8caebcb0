"""The options for fetching and loading a model."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from toxprune_surgery.utils.options import Options, option


class Device(StrEnum):
    """The values of --device."""

    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


class Dtype(StrEnum):
    """The values of --dtype."""

    AUTO = "auto"  # the checkpoint's dtype, unless should_upcast_to_float32
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


@dataclass(frozen=True)
class LoadOptions(Options):
    """Which revision of a model to load, and the device and dtype to run it with."""

    TITLE = "Model"

    revision: str | None = option(None, "REV", "A branch, tag or commit of a Hub id.")
    device: Device = option(Device.AUTO, None, "Where the model runs.")
    dtype: Dtype = option(
        Dtype.AUTO,
        None,
        "The compute dtype. auto is the checkpoint's dtype, or float32 if that is slow on this CPU.",
    )
    device_map: str | None = option(None, "MAP", "Split a large model across devices, for example: auto.")
    trust_remote_code: bool = option(False, None, "Allow the custom code in the checkpoint to run.")


# The subset of the options that each type of command accepts.
PlanLoadOptions = Annotated[LoadOptions, "revision", "trust_remote_code"]
VerifyLoadOptions = Annotated[LoadOptions, "device", "trust_remote_code"]
GenerationLoadOptions = Annotated[LoadOptions, "device", "dtype", "device_map", "trust_remote_code"]
