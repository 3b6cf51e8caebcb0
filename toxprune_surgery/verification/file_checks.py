"""Check an output's files against its manifest."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from toxprune_surgery.checkpoint.audit_record import AUDIT_RECORD_NAME
from toxprune_surgery.checkpoint.auxiliary_files import MODEL_CARD_NAME
from toxprune_surgery.checkpoint.manifest import MANIFEST_NAME, Manifest
from toxprune_surgery.checkpoint.repository import ModelSource
from toxprune_surgery.checkpoint.safetensors_format import Shard
from toxprune_surgery.checkpoint.weights import WEIGHTS_INDEX_NAME, index_tensors_by_name
from toxprune_surgery.verification.readback import ReadbackResult


def list_recorded_files(output: ModelSource, manifest: Manifest) -> list[Path]:
    """Return the paths of the files in the manifest that exist in `output`."""
    paths = (output.directory / name for name in manifest.files if name in output.file_names)
    return [path for path in paths if path.is_file()]


def compare_files_with_manifest(
    output: ModelSource, manifest: Manifest, readbacks: Mapping[Path, ReadbackResult]
) -> Iterator[str]:
    """Compare file names, sizes and hashes. The model card's content is exempt, because users edit it."""
    for name in sorted(
        output.file_names - {MANIFEST_NAME, AUDIT_RECORD_NAME, MODEL_CARD_NAME, *manifest.files}
    ):
        yield f"{name} is not in the manifest. It may contain the unpruned weights or vocabulary."
    for name, record in manifest.files.items():
        path = output.directory / name
        if name not in output.file_names or path not in readbacks:
            yield f"{name} is missing."
        elif (size := path.stat().st_size) != record.size and name != MODEL_CARD_NAME:
            yield f"{name} has {size:,} bytes; the manifest records {record.size:,}."
        elif readbacks[path].blake3 != record.blake3 and name != MODEL_CARD_NAME:
            yield f"{name} does not match its hash in the manifest."


def check_shards(output: ModelSource, shards: Sequence[Shard]) -> Iterator[str]:
    """Read every header with the safetensors library, and compare the index file with `shards`."""
    from safetensors import SafetensorError, safe_open

    for shard in shards:
        try:
            with safe_open(output.directory / shard.name, "numpy") as file:
                if sorted(file.keys()) != sorted(tensor.name for tensor in shard.tensors):
                    yield f"safetensors reads different tensor names from {shard.name}."
        except SafetensorError as error:
            yield f"safetensors cannot read {shard.name}: {error}."
    if index := output.read_json(WEIGHTS_INDEX_NAME):
        weight_map = {tensor.name: shard.name for shard in shards for tensor in shard.tensors}
        if index.get("weight_map") != weight_map:
            yield f"weight_map in {WEIGHTS_INDEX_NAME} does not match the shards."
        total_size = sum(len(tensor.data) for tensor in index_tensors_by_name(shards).values())
        if index.get("metadata") != {"total_size": total_size}:
            yield f"{WEIGHTS_INDEX_NAME} does not record the tensors' total size, {total_size:,}."
