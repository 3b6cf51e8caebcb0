"""Write the checkpoint that a `Plan` describes."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from toxprune_surgery.checkpoint import stream, tokenizer_files
from toxprune_surgery.checkpoint.audit_record import AUDIT_RECORD_NAME
from toxprune_surgery.checkpoint.auxiliary_files import (
    MODEL_CARD_NAME,
    list_omitted_files,
    read_auxiliary_files,
    read_model_card,
)
from toxprune_surgery.checkpoint.config_files import encode_json
from toxprune_surgery.checkpoint.file_jobs import FileJobExecutor, gather_results
from toxprune_surgery.checkpoint.low_rank import (
    FACTORS_FILE_NAME,
    Factors,
    WeightUpdate,
    encode_factors,
    merge_factors,
)
from toxprune_surgery.checkpoint.manifest import MANIFEST_NAME, FileRecord, GgufRecord
from toxprune_surgery.checkpoint.pruned_tensor import PrunedTensor
from toxprune_surgery.checkpoint.reader import read_shards
from toxprune_surgery.checkpoint.redactions import (
    find_keys_read_by_code,
    list_redactions,
    require_publishable,
)
from toxprune_surgery.checkpoint.row_mapping import RowMapping
from toxprune_surgery.checkpoint.safetensors_format import Shard, Tensor
from toxprune_surgery.checkpoint.stream import ByteRange
from toxprune_surgery.checkpoint.weights import find_entry_file, index_tensors_by_name
from toxprune_surgery.planning.plan import Plan
from toxprune_surgery.tokenizer.id_map import IdMap
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.progress import Progress
from toxprune_surgery.verification.options import VerificationLevel
from toxprune_surgery.verification.readback import ReadbackPool
from toxprune_surgery.writer.input_mask import InputMasks
from toxprune_surgery.writer.options import OutputOptions
from toxprune_surgery.writer.placeholder_rows import select_placeholder_source
from toxprune_surgery.writer.shards import OutputShard, assign_shards, build_index_files
from toxprune_surgery.writer.staging import require_disk_space

_POLL_INTERVAL_SECONDS = 0.005
_BYTES_COPIED_PER_MODEL_CHECK = 16 * 10**9  # about what one core copies during a model check
_HARDENING_DISK_OVERHEAD = 0.1  # for the factors file and the resume file, relative to the weights


@dataclass(frozen=True)
class CheckpointWriter:
    """Writes the shards, configs and tokenizer files of a pruned checkpoint.

    `GgufWriter` overrides the steps that depend on the file format.
    """

    plan: Plan
    output_options: OutputOptions
    weight_update: WeightUpdate | None = None
    input_masks: InputMasks | None = None
    replacement: str | None = None  # set if input masking or hardening uses it

    @cached_property
    def id_map(self) -> IdMap:
        row_count = self.plan.checkpoint.configs.model.vocab_size
        return IdMap(
            tuple(self.plan.removed_ids),
            row_count,
            self.plan.selection_options.keep_ids,
            self.output_options.pad_to,
        )

    @cached_property
    def row_mapping(self) -> RowMapping:
        vocabulary = self.plan.checkpoint.tokenizer.vocabulary
        placeholder_source_id = (
            select_placeholder_source(vocabulary, self.id_map, self.plan.cost_model)
            if self.id_map.placeholder_ids
            else 0
        )
        return RowMapping(self.id_map, placeholder_source_id)

    @property
    def factors(self) -> Mapping[str, Factors]:
        return self.weight_update.factors if self.weight_update else {}

    @cached_property
    def source_shards(self) -> list[Shard]:
        return read_shards(self.plan.checkpoint.source)

    @cached_property
    def _auxiliary_files(self) -> dict[str, bytes]:
        require_publishable(self.plan.checkpoint, self.output_options.allow_private_code)
        return read_auxiliary_files(self.plan.checkpoint)

    @cached_property
    def redacted_keys(self) -> list[str]:
        """The settings and files from which private details are removed."""
        if gguf_record := self.build_gguf_record():
            return gguf_record["redacted_keys"]
        return list_redactions(self.plan.checkpoint, self.source_shards)

    def plan_shards(self) -> list[OutputShard]:
        tensors = index_tensors_by_name(self.source_shards)
        axes = self.plan.checkpoint.configs.find_vocabulary_axes(tensors)
        if unknown_names := self.factors.keys() - tensors.keys():
            raise ToxPruneError(f"The source has no tensor {min(unknown_names)} for hardening to update.")
        tensors |= {name: self._merge_factors(tensors[name], pair) for name, pair in self.factors.items()}
        pruned_tensors = {
            name: PrunedTensor(tensor, axes.get(name), self.row_mapping) for name, tensor in tensors.items()
        }
        return self._assign_shards(pruned_tensors)

    def get_trainable_tensors(self) -> dict[str, Tensor]:
        """Return the source's tensors as hardening sees them. `weight_update` refers to these."""
        return index_tensors_by_name(self.source_shards)

    def validate_output(self, output: Path, has_weights: bool) -> None:
        """Raise any error that writing would, so that it does not come after a long training run.

        `has_weights` is False for a dry run that does not download them.
        """
        shards = self.plan_shards() if has_weights else []
        _ = self._auxiliary_files
        read_model_card(self.plan.checkpoint.source)
        if shards:
            self._build_format_files(shards)
        existing_directory = next(directory for directory in output.resolve().parents if directory.exists())
        shard_bytes = sum(shard.size for shard in shards)
        require_disk_space(existing_directory, int(shard_bytes * (1 + _HARDENING_DISK_OVERHEAD)))

    def write_files(
        self,
        output_directory: Path,
        progress: Progress,
        readback_pool: ReadbackPool | None = None,
        on_metadata_written: Callable[[dict[str, FileRecord]], None] | None = None,
    ) -> dict[str, FileRecord]:
        """Write all files except the model card and the manifest, and return their records by name.

        Args:
            readback_pool: Reads each shard back while the shard is written.
            on_metadata_written: Called when the configs and the tokenizer are on disk, while the weights are
                still being written. In the records that it receives, each shard's hash is empty.
        """
        shards = self.plan_shards()
        checkpoint = self.plan.checkpoint
        auxiliary_files = self._auxiliary_files
        bytes_to_write = 0
        for shard in shards:
            is_linked = shard.link_or_clone(output_directory, self.output_options.link)
            bytes_to_write += 0 if is_linked else shard.size
        require_disk_space(output_directory, bytes_to_write)
        total_bytes = sum(shard.size for shard in shards)
        with (
            progress("Writing", total_bytes, in_bytes=True) as advance,
            FileJobExecutor() as executor,
        ):
            futures = [
                executor.submit(
                    partial(
                        shard.write_file,
                        output_directory,
                        readback_pool=readback_pool,
                        has_low_priority=self._is_model_check_slower(total_bytes),
                    ),
                    advance,
                )
                for shard in shards
            ]
            # The tokenizer holds the GIL for long periods, which would delay the start of the first job.
            _wait_for_file_size(output_directory / shards[0].name, shards[0].metadata_size, futures[0])
            small_files = self._write_small_files(output_directory, shards, auxiliary_files)
            if on_metadata_written:
                on_metadata_written(small_files | {shard.name: shard.build_record("") for shard in shards})
            record_groups = [small_files, *gather_results(futures)]
        checkpoint.source.require_unchanged()
        return {name: record for records in record_groups for name, record in records.items()}

    def list_omitted_files(self, files: dict[str, FileRecord]) -> list[str]:
        included_names = {
            *files,
            *self._list_rewritten_files(),
            MODEL_CARD_NAME,
            MANIFEST_NAME,
            AUDIT_RECORD_NAME,
        }
        return list_omitted_files(self.plan.checkpoint.source, included_names)

    def build_gguf_record(self) -> GgufRecord | None:
        return None

    def _is_model_check_slower(self, total_bytes: int) -> bool:
        """Return whether the model check is the critical path, which the copy's threads must not preempt."""
        runs_model = self.output_options.verify in (VerificationLevel.MODEL, VerificationLevel.FULL)
        is_gguf = bool(self.plan.checkpoint.source.gguf_names)
        return runs_model and not is_gguf and total_bytes < _BYTES_COPIED_PER_MODEL_CHECK

    def _list_rewritten_files(self) -> list[str]:
        """Return the source files whose content the output has under another name."""
        return [find_entry_file(self.plan.checkpoint.source), *(shard.name for shard in self.source_shards)]

    def _merge_factors(self, tensor: Tensor, factors: Factors) -> Tensor:
        return merge_factors(tensor, factors)

    def _assign_shards(self, tensors: dict[str, PrunedTensor]) -> list[OutputShard]:
        return assign_shards(self.source_shards, tensors, self.output_options.max_shard_bytes)

    def _build_format_files(self, shards: Sequence[OutputShard]) -> dict[str, bytes]:
        """Return the files that a runtime loads with `shards`."""
        checkpoint = self.plan.checkpoint
        configs = checkpoint.configs.build_pruned_configs(
            self.id_map, self.plan.selection.suppressed_ids, find_keys_read_by_code(checkpoint)
        )
        configs |= build_index_files(shards)
        return {
            **{name: encode_json(content) for name, content in configs.items()},
            **tokenizer_files.build_pruned_files(checkpoint.tokenizer, checkpoint.source, self.id_map),
        }

    def _write_small_files(
        self, output_directory: Path, shards: list[OutputShard], auxiliary_files: dict[str, bytes]
    ) -> dict[str, FileRecord]:
        contents = auxiliary_files | self._build_format_files(shards)
        if self.input_masks:
            contents = self.input_masks.update_files(contents, self.plan.checkpoint)
        records = {
            name: write_recorded_file(output_directory / name, content) for name, content in contents.items()
        }
        if self.factors:
            records[FACTORS_FILE_NAME] = write_recorded_file(
                output_directory / FACTORS_FILE_NAME, *encode_factors(self.factors)
            )
        return records


def _wait_for_file_size(path: Path, min_size: int, write_future: Future[Any]) -> None:
    """Wait until `path` exists and has `min_size` bytes, or raise the error of the job that writes it."""
    while not path.exists() or path.stat().st_size < min_size:
        if write_future.done():
            write_future.result()
            return
        time.sleep(_POLL_INTERVAL_SECONDS)


def write_recorded_file(path: Path, *byte_ranges: ByteRange) -> FileRecord:
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileRecord(
        sum(map(len, byte_ranges)), stream.write_and_hash_file(byte_ranges, path, lambda byte_count: None)
    )
