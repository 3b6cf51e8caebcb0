"""Read the parts of a GGUF model, which may be split over several files."""

from toxprune_surgery.checkpoint.gguf.metadata import SPLIT_COUNT_KEY, SPLIT_NUMBER_KEY, SPLIT_TENSORS_KEY
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.checkpoint.safetensors_format import Shard
from toxprune_surgery.utils.errors import ToxPruneError


def read_gguf_shards(source: ModelSource) -> list[Shard]:
    """Return the parts of `source`. Raise if their split keys do not describe one complete model."""
    parts = list(map(source.read_gguf_part, source.gguf_names))
    names = [tensor.name for part in parts for tensor in part.tensors]
    for index, part in enumerate(parts):
        stored_count = part.metadata.get(SPLIT_COUNT_KEY) or 1  # a merged file has 0
        is_consistent = (
            (part.metadata.get(SPLIT_NUMBER_KEY, 0), stored_count) == (index, len(parts))
            and part.metadata.get(SPLIT_TENSORS_KEY, len(names)) == len(names)
            and len(set(names)) == len(names)
        )
        if not is_consistent:
            raise ToxPruneError(
                f"{part.path} is one of {stored_count!r:.20} parts, which do not match the "
                f"{len(parts)} files found. Put all parts in one directory, under their original names."
            )
    return [Shard(part.path.name, part.tensors, {}, part.path) for part in parts]
