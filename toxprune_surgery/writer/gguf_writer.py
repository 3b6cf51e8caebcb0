"""The steps of `CheckpointWriter` that differ when the source, and so the output, is a GGUF model."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version

from toxprune_surgery.checkpoint import privacy
from toxprune_surgery.checkpoint.auxiliary_files import fetch_publishable_file
from toxprune_surgery.checkpoint.gguf import metadata as gguf_metadata
from toxprune_surgery.checkpoint.gguf.configs import get_token_ids
from toxprune_surgery.checkpoint.gguf.conversion import TransformersLayout, merge_gguf_factors
from toxprune_surgery.checkpoint.gguf.file_names import (
    format_part_names,
    get_quantization_tag,
    is_ollama_blob,
)
from toxprune_surgery.checkpoint.gguf.header import (
    GgufFile,
    MetadataField,
    ValueType,
    encode_header,
    get_alignment,
)
from toxprune_surgery.checkpoint.gguf.modelfile import (
    HUB_SETTINGS_NAMES,
    MODELFILE_NAME,
    iter_hub_instructions,
    read_modelfile,
    render_modelfile,
)
from toxprune_surgery.checkpoint.low_rank import Factors
from toxprune_surgery.checkpoint.manifest import GgufRecord
from toxprune_surgery.checkpoint.pruned_tensor import PrunedTensor
from toxprune_surgery.checkpoint.safetensors_format import Tensor
from toxprune_surgery.checkpoint.stream import ByteRange, FileSpan
from toxprune_surgery.checkpoint.weights import index_tensors_by_name
from toxprune_surgery.utils.errors import ToxPruneError
from toxprune_surgery.utils.text import read_text
from toxprune_surgery.writer.checkpoint_writer import CheckpointWriter
from toxprune_surgery.writer.gguf_input_mask import GgufInputMasks
from toxprune_surgery.writer.shards import OutputShard, group_tensors

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GgufOutputPart(OutputShard):
    """One GGUF file of the output."""

    header: bytes
    alignment: int

    @property
    def metadata_size(self) -> int:
        return len(self.header)

    def iter_chunks(self) -> Iterator[ByteRange]:
        if self.identical_source_path:
            yield FileSpan.from_file(self.identical_source_path)
            return
        yield self.header
        for tensor in self.tensors:
            yield from tensor.iter_byte_ranges()
            yield bytes(-tensor.byte_count % self.alignment)


@dataclass(frozen=True)
class GgufWriter(CheckpointWriter):
    """Writes GGUF files and a Modelfile in place of shards, configs and tokenizer files."""

    @property
    def _source_parts(self) -> list[GgufFile]:
        source = self.plan.checkpoint.source
        return list(map(source.read_gguf_part, source.gguf_names))

    @cached_property
    def _first_part(self) -> GgufFile:
        source = self.plan.checkpoint.source
        return source.read_gguf_part(source.gguf_names[0])

    @cached_property
    def _public_fields(self) -> dict[str, MetadataField]:
        return gguf_metadata.redact_fields(self._first_part.fields)

    @cached_property
    def factors(self) -> Mapping[str, Factors]:
        if self.weight_update is None:
            return {}
        layout = TransformersLayout(self._first_part.metadata)
        return {
            name: layout.to_stored_factors(name, pair) for name, pair in self.weight_update.factors.items()
        }

    def get_trainable_tensors(self) -> dict[str, Tensor]:
        layout, tensors = (
            TransformersLayout(self._first_part.metadata),
            index_tensors_by_name(self.source_shards),
        )
        vocabulary_axes = self.plan.checkpoint.configs.find_vocabulary_axes(tensors)
        return {
            name: layout.create_view(tensor)
            for name, tensor in tensors.items()
            if name.startswith("blk.") and len(tensor.shape) == 2 and name not in vocabulary_axes
        }

    def _merge_factors(self, tensor: Tensor, factors: Factors) -> Tensor:
        return merge_gguf_factors(tensor, factors)

    def _assign_shards(self, tensors: dict[str, PrunedTensor]) -> list[OutputShard]:
        max_shard_bytes = self.output_options.max_shard_bytes
        groups = group_tensors(self.source_shards, tensors, max_shard_bytes)
        names = format_part_names(self._get_output_stem(), len(groups))
        parts: list[OutputShard] = []
        for index, (name, group) in enumerate(zip(names, groups, strict=True)):
            fields = {} if index else self._build_metadata()
            if len(groups) > 1:
                fields |= gguf_metadata.build_split_fields(index, len(groups), len(tensors))
            source_part = self._source_parts[index] if max_shard_bytes is None else None
            is_unchanged = source_part is not None and (
                source_part.fields == fields
                and all(tensor.axis is None and tensor.source.name not in self.factors for tensor in group)
            )
            entries = [(item.source.name, item.source.dtype, item.shape, item.byte_count) for item in group]
            identical_path = source_part.path if source_part and is_unchanged else None
            header = encode_header(fields, entries)
            parts.append(GgufOutputPart(name, group, {}, identical_path, header, get_alignment(fields)))
        _ = self._instructions  # raises if the Modelfile cannot be written, before any weights are
        return parts

    def _build_metadata(self) -> dict[str, MetadataField]:
        fields = gguf_metadata.build_pruned_fields(
            {key: field for key, field in self._public_fields.items() if not key.startswith("split.")},
            self.plan.checkpoint.tokenizer,
            self.id_map,
            self.plan.selection.suppressed_ids,
        )
        if isinstance(self.input_masks, GgufInputMasks):
            fields |= {
                key: MetadataField(ValueType.STRING, text) for key, text in self.input_masks.templates.items()
            }
        return fields | {
            gguf_metadata.VERSION_KEY: MetadataField(ValueType.STRING, version("toxprune")),
            gguf_metadata.WORDLIST_KEY: MetadataField(ValueType.STRING, self.plan.wordlist.compute_digest()),
        }

    def _get_output_stem(self) -> str:
        """Keep only the source's quantization tag, by which llama.cpp and Ollama select a file on the Hub."""
        from gguf import LlamaFileType

        tags_by_file_type = {int(file_type): file_type.name.partition("_")[2] for file_type in LlamaFileType}
        file_type = self._first_part.metadata.get("general.file_type")
        tag = get_quantization_tag(self._first_part.path.name) or (
            tags_by_file_type.get(file_type) if isinstance(file_type, int) else None
        )
        return f"model-{tag}" if tag else "model"

    def _build_format_files(self, shards: Sequence[OutputShard]) -> dict[str, bytes]:
        return {MODELFILE_NAME: render_modelfile([part.name for part in shards], self._instructions).encode()}

    @cached_property
    def _instructions(self) -> list[str]:
        """The source's Ollama template and parameters."""
        source = self.plan.checkpoint.source
        if source.modelfile_path or MODELFILE_NAME in source.file_names:
            path = source.modelfile_path or fetch_publishable_file(source, MODELFILE_NAME)
            instructions = read_modelfile(path).get_portable_instructions()
        else:
            template, system = (
                read_text(fetch_publishable_file(source, name)) if name in source.file_names else ""
                for name in HUB_SETTINGS_NAMES[:2]
            )
            instructions = list(iter_hub_instructions(template, system, source.read_json("params")))
            # Hardening creates a second writer, which must not repeat the warning.
            if is_ollama_blob(source.gguf_names[0]) and self.weight_update is None:
                _logger.warning(
                    "An Ollama blob lacks the model's template and parameters. To keep them, run "
                    "`ollama show MODEL --modelfile > Modelfile`, and prune that Modelfile."
                )
        if privacy.is_private_model_text("\n".join(instructions)):
            raise ToxPruneError(
                f"The Modelfile of {source} has an access token or a path in your home directory, which "
                "would be published with the output. Remove it from the source."
            )
        return instructions

    def build_gguf_record(self) -> GgufRecord:
        source, tokenizer = self.plan.checkpoint.source, self.plan.checkpoint.tokenizer
        promotions = tokenizer.repair_merges(self.id_map.removed_ids, self.id_map.keep_ids).promotions
        return {
            "source_file": source.gguf_names[0] if source.repo else None,
            "token_ids": get_token_ids(self._first_part.metadata),
            "promoted_ids": sorted(map(tokenizer.vocabulary.token_to_id.__getitem__, promotions)),
            "redacted_keys": [
                privacy.redact_prose(key)
                for key, field in self._first_part.fields.items()
                if field is not self._public_fields.get(key) and field != self._public_fields.get(key)
            ],
        }

    def _list_rewritten_files(self) -> list[str]:
        source = self.plan.checkpoint.source
        return [*source.gguf_names, *(() if MODELFILE_NAME in source.file_names else HUB_SETTINGS_NAMES)]
