"""Assign pruned tensors to safetensors shards, and write the shards."""

import errno
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from toxprune_surgery.checkpoint import stream
from toxprune_surgery.checkpoint.copy_job import CopyJob
from toxprune_surgery.checkpoint.manifest import FileRecord
from toxprune_surgery.checkpoint.privacy import sanitize_settings
from toxprune_surgery.checkpoint.pruned_tensor import PrunedTensor
from toxprune_surgery.checkpoint.safetensors_format import DTYPE_BITS, Shard, encode_header
from toxprune_surgery.checkpoint.stream import ByteRange, ComputedSpan, FileSpan
from toxprune_surgery.checkpoint.weights import WEIGHTS_INDEX_NAME, WEIGHTS_NAME
from toxprune_surgery.tokenizer.vocabulary import Json
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.progress import ProgressCallback
from toxprune_surgery.verification.readback import ReadbackPool


@dataclass(frozen=True)
class OutputShard:
    """One safetensors file of the output."""

    name: str
    tensors: Sequence[PrunedTensor]
    metadata: dict[str, str]
    identical_source_path: Path | None  # the source shard, if the output shard is byte-identical to it

    @cached_property
    def size(self) -> int:
        return sum(map(len, self.iter_chunks()))

    @property
    def metadata_size(self) -> int:
        """The length of the file's prefix that contains the model's configs and tokenizer."""
        return 0

    def iter_chunks(self) -> Iterator[ByteRange]:
        if self.identical_source_path:
            yield FileSpan.from_file(self.identical_source_path)
            return
        # Widest dtypes first, as in the safetensors library, so that every tensor is aligned.
        tensors = sorted(self.tensors, key=lambda tensor: -DTYPE_BITS[tensor.source.dtype])
        yield encode_header(
            [(tensor.source.name, tensor.source.dtype, tensor.shape) for tensor in tensors], self.metadata
        )
        for tensor in tensors:
            yield from tensor.iter_byte_ranges()

    def link_or_clone(self, output_directory: Path, link: bool) -> bool:
        """Hard-link (if `link`) or reflink an unchanged shard. Return whether the file was created."""
        if self.identical_source_path is None:
            return False
        if not link:
            return stream.reflink_file(self.identical_source_path, output_directory / self.name)
        try:
            (output_directory / self.name).hardlink_to(self.identical_source_path.resolve())
        except OSError as error:
            cause = "they are on different filesystems" if error.errno == errno.EXDEV else error.strerror
            raise ToxPruneError(
                f"Cannot link {self.identical_source_path} into the output: {cause}. Drop --link."
            ) from error
        return True

    def write_file(
        self,
        output_directory: Path,
        advance: ProgressCallback,
        readback_pool: ReadbackPool | None = None,
        has_low_priority: bool = False,
    ) -> dict[str, FileRecord]:
        """Write the shard unless it is linked. With `readback_pool`, also read it back.

        The hash is that of the planned content, so verification reports a file that differs from it.
        """
        job = CopyJob(
            list(self.iter_chunks()),
            output_directory / self.name,
            readback_pool is not None,
            has_low_priority,
        )
        result = job.run(advance)
        if readback_pool and result.is_verified:
            readback_pool.record_verified_copy(job.path, job.byte_ranges, result.blake3)
        return {self.name: self.build_record(result.blake3)}

    def build_record(self, digest: str) -> FileRecord:
        return FileRecord(self.size, digest, unchanged=self.identical_source_path is not None)


def group_tensors(
    source_shards: Sequence[Shard], tensors: dict[str, PrunedTensor], max_shard_bytes: int | None
) -> list[list[PrunedTensor]]:
    """Pack `tensors` into groups of up to `max_shard_bytes`, or mirror `source_shards` if that is None."""
    if max_shard_bytes is None:
        return [[tensors[tensor.name] for tensor in shard.tensors] for shard in source_shards]
    groups: list[list[PrunedTensor]] = [[]]
    group_bytes = 0
    for tensor in tensors.values():
        if groups[-1] and group_bytes + tensor.byte_count > max_shard_bytes:
            groups.append([])
            group_bytes = 0
        groups[-1].append(tensor)
        group_bytes += tensor.byte_count
    return groups


def assign_shards(
    source_shards: Sequence[Shard], tensors: dict[str, PrunedTensor], max_shard_bytes: int | None
) -> list[OutputShard]:
    groups = group_tensors(source_shards, tensors, max_shard_bytes)
    shard_count = len(groups)
    names = (
        [f"model-{number:05d}-of-{shard_count:05d}.safetensors" for number in range(1, shard_count + 1)]
        if shard_count > 1
        else [WEIGHTS_NAME]
    )
    if max_shard_bytes is not None or not all(shard.path for shard in source_shards):
        metadata = sanitize_settings(source_shards[0].metadata)
        return [OutputShard(name, group, metadata, None) for name, group in zip(names, groups, strict=True)]
    return [
        _mirror_source_shard(shard, shard.name if shard_count > 1 else WEIGHTS_NAME, group)
        for shard, group in zip(source_shards, groups, strict=True)
    ]


def _mirror_source_shard(shard: Shard, name: str, tensors: Sequence[PrunedTensor]) -> OutputShard:
    metadata = sanitize_settings(shard.metadata)
    is_unchanged = metadata == shard.metadata and all(
        tensor.axis is None and not isinstance(tensor.source.data, ComputedSpan) for tensor in tensors
    )
    return OutputShard(name, tensors, metadata, shard.path if is_unchanged else None)


def build_index_files(shards: Sequence[OutputShard]) -> dict[str, Json]:
    if len(shards) == 1:
        return {}
    total_size = sum(tensor.byte_count for shard in shards for tensor in shard.tensors)
    weight_map = {tensor.source.name: shard.name for shard in shards for tensor in shard.tensors}
    return {
        WEIGHTS_INDEX_NAME: {
            "metadata": {"total_size": total_size},
            "weight_map": dict(sorted(weight_map.items())),
        }
    }
