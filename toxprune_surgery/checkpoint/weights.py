"""Find and read the weights files that transformers would load."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.checkpoint.safetensors_format import Shard, Tensor
from toxprune_surgery.utils.errors import ToxPruneError

WEIGHTS_NAME = "model.safetensors"
WEIGHTS_INDEX_NAME = "model.safetensors.index.json"
_ENTRY_FILE_NAMES = (WEIGHTS_NAME, WEIGHTS_INDEX_NAME, "pytorch_model.bin", "pytorch_model.bin.index.json")


def find_entry_file(source: ModelSource) -> str:
    """Return the name of the single weights file, or of the shard index."""
    configured_name = source.read_json("config.json").get("transformers_weights")
    for name in (
        [_validate_file_name(configured_name, "config.json")] if configured_name else _ENTRY_FILE_NAMES
    ):
        if name in source.file_names:
            return name
    if any(name.endswith(".safetensors") and "-of-" in name for name in source.file_names):
        raise ToxPruneError(f"{source} has shards but no {WEIGHTS_INDEX_NAME}. Download that file too.")
    raise ToxPruneError(
        f"{source} has no {configured_name or 'model.safetensors, pytorch_model.bin or index of shards'}. "
        "Download the weights, or save the model with save_pretrained."
    )


def read_weights(source: ModelSource, read_shard: Callable[[Path], Shard]) -> list[Shard]:
    entry_name = find_entry_file(source)
    if not entry_name.endswith(".json"):
        return [read_shard(source.fetch_file(entry_name))]
    weight_map = source.read_json(entry_name).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise ToxPruneError(f"{entry_name} in {source} has no weight_map. Download it again.")
    names = sorted({_validate_file_name(name, entry_name) for name in weight_map.values()})
    if missing_names := [name for name in names if name not in source.file_names]:
        raise ToxPruneError(
            f"{source} is missing the shard {missing_names[0]}, which {entry_name} names. Download it."
        )
    # The shard headers are authoritative: they can contain tensors that the index omits.
    shards = [read_shard(source.fetch_file(name)) for name in names]
    shard_counts = Counter(tensor.name for shard in shards for tensor in shard.tensors)
    for name in (*weight_map, *shard_counts):
        if shard_counts[name] != 1:
            raise ToxPruneError(
                f"The tensor {name} is in {shard_counts[name]} shards of {source}, so they and {entry_name} "
                "do not belong together. Download the model again."
            )
    return shards


def index_tensors_by_name(shards: Sequence[Shard]) -> dict[str, Tensor]:
    return {tensor.name: tensor for shard in shards for tensor in shard.tensors}


def _validate_file_name(name: object, referring_file: str) -> str:
    if not isinstance(name, str) or Path(name).name != name or "\\" in name:
        raise ToxPruneError(
            f"{referring_file} names {name!r}, which is outside the model directory. Repair it."
        )
    if not name.endswith((".safetensors", ".bin", ".index.json")):
        raise ToxPruneError(f"{referring_file} names {name!r}, which is not a weights file. Repair it.")
    return name
