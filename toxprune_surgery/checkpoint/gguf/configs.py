"""The token ids and vocabulary tensors of a GGUF file, behind the interface of a checkpoint's configs."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from toxprune_surgery.checkpoint.config_files import GENERATION_CONFIG_NAME, CheckpointConfigs
from toxprune_surgery.checkpoint.config_ids import ModelConfig
from toxprune_surgery.checkpoint.gguf.header import UNKNOWN_TYPE_PREFIX, GgufFile
from toxprune_surgery.checkpoint.safetensors_format import Tensor
from toxprune_surgery.tokenizer.gguf_tokenizer import KEY_PREFIX, SUPPRESS_KEY, TOKENS_KEY
from toxprune_surgery.utils.errors import ToxPruneError

ARCHITECTURE_KEY = "general.architecture"
EMBEDDING_NAME = "token_embd.weight"
ID_KEY_PATTERN = re.compile(r".*token_ids?")
SIZE_KEY_PATTERN = re.compile(r"[^.]+\.vocab_size(_\w+)?")

# Tensors with one row per token.
_VOCABULARY_TENSOR_PATTERN = re.compile(
    r"(token_embd|output|per_layer_token_embd|value_embd"
    r"|blk\.\d+\.(nextn\.(embed_tokens|shared_head_head)|ffn_gate_tid2eid))\.(weight|bias)"
)
# Tensors whose dimension may equal the vocabulary size by coincidence.
_LAYER_TENSOR_PATTERN = re.compile(r"position_embd|(blk\.\d+\.)?(attn|ffn|ssm|\w*norm)|(v|a|mm)\.")
_ID_HASHING_KEY_PATTERN = re.compile(r"\.(engram|ple\.ngram_size)")
_MULTIMODAL_KEY_PATTERN = re.compile(r"[^.]+\.(vision|audio)\.")
_BUILT_IN_ID_REASONS = {
    r"gemma[34]\w*|llama4|mllama|gpt-?oss|qwen2\d*vl|qwen3(vl|5)\w*": "Ollama has this model's ids built in",
    r"deepseek2": "llama.cpp identifies this model's variant by its vocabulary size",
}
_LLAMA3_EOT_ID, _LLAMA3_END_OF_TEXT_ID = 128009, 128001


@dataclass(frozen=True)
class GgufConfigs(CheckpointConfigs):
    """The settings of a GGUF file. `model` has its id keys, under their GGUF names."""

    metadata: Mapping[str, Any]

    def find_vocabulary_axes(self, tensors: Mapping[str, Tensor]) -> dict[str, int]:
        """Return the vocabulary tensors. Their token axis is the slowest, so a row is whole blocks."""
        if EMBEDDING_NAME not in tensors or "d2t" in tensors:
            raise ToxPruneError(
                f"The GGUF file has no {EMBEDDING_NAME}, or maps its ids to another model's. Pass the "
                "language model, not its vocabulary, adapter or draft model."
            )
        vocab_size = self.model.vocab_size
        integers = {key: value for key, value in self.metadata.items() if type(value) is int}
        other_sizes = {value for key, value in integers.items() if not SIZE_KEY_PATTERN.fullmatch(key)}
        vocab_sizes = {value for key, value in integers.items() if SIZE_KEY_PATTERN.fullmatch(key)}
        vocab_sizes |= {vocab_size, len(self.metadata[TOKENS_KEY])}
        axes = {}
        for name, tensor in tensors.items():
            if _VOCABULARY_TENSOR_PATTERN.fullmatch(name):
                _validate_vocabulary_tensor(tensor, vocab_sizes, vocab_size)
                axes[name] = 0
            elif (matching_sizes := vocab_sizes.intersection(tensor.shape)) and not (
                _LAYER_TENSOR_PATTERN.match(name) and matching_sizes <= other_sizes
            ):
                raise ToxPruneError(
                    f"The tensor {name} {list(tensor.shape)} has a dimension equal to the vocabulary size, "
                    "but is not a known vocabulary tensor, so it is unclear whether to prune it. This "
                    "architecture is not supported."
                )
        return axes

    def iter_keep_ids_reasons(self) -> Iterator[str]:
        """Yield a clause for each dependency on the source's ids that a prune cannot rewrite."""
        metadata, tokens = self.metadata, self.metadata[TOKENS_KEY]
        for pattern, reason in _BUILT_IN_ID_REASONS.items():
            if re.fullmatch(pattern, str(metadata.get(ARCHITECTURE_KEY))):
                yield reason
        if tokens[_LLAMA3_EOT_ID : _LLAMA3_EOT_ID + 1] == ["<|eot_id|>"] and (
            metadata.get(f"{KEY_PREFIX}pre", "default") == "default"
            or metadata.get(f"{KEY_PREFIX}eos_token_id") == _LLAMA3_END_OF_TEXT_ID
        ):
            yield "Ollama corrects this file's metadata only if it finds Llama 3's ids"
        for key, value in metadata.items():
            if _MULTIMODAL_KEY_PATTERN.match(key):
                yield "this model takes images or audio, and Ollama has such models' special ids built in"
            elif isinstance(value, list) and len(value) == len(tokens) and not key.startswith(KEY_PREFIX):
                yield f"the metadata array {key} may be indexed by token id"


def _validate_vocabulary_tensor(tensor: Tensor, vocab_sizes: set[int], vocab_size: int) -> None:
    if tensor.dtype.startswith(UNKNOWN_TYPE_PREFIX):
        raise ToxPruneError(
            f"{tensor.name} has the unknown ggml type {tensor.dtype.removeprefix(UNKNOWN_TYPE_PREFIX)}, "
            "whose rows may be interleaved. Upgrade the gguf package, or prune another quantization."
        )
    # Ollama's Gemma 3n has no per-layer embeddings for its last tokens.
    is_prefix = tensor.name.startswith("per_layer") and 0 < tensor.shape[0] < vocab_size
    is_matrix_or_bias = len(tensor.shape) == (1 if tensor.name.endswith(".bias") else 2)
    has_whole_rows = len(tensor.data) > 0 and len(tensor.data) % tensor.shape[0] == 0
    if not (is_matrix_or_bias and has_whole_rows and (tensor.shape[0] in vocab_sizes or is_prefix)):
        raise ToxPruneError(
            f"The tensor {tensor.name} {list(tensor.shape)} does not have one row for each of the "
            f"{vocab_size:,} tokens. This architecture is not supported."
        )


def read_gguf_configs(first_part: GgufFile) -> GgufConfigs:
    metadata = first_part.metadata
    if TOKENS_KEY not in metadata:
        raise ToxPruneError(
            f"{first_part.path} has no vocabulary. Pass the language model, not its projector or adapter. "
            "A split model's files must keep their names, which end in -00001-of-0000N.gguf."
        )
    # Ollama's files may have more tokens than rows.
    row_counts = (tensor.shape[0] for tensor in first_part.tensors if tensor.name == EMBEDDING_NAME)
    settings = {"vocab_size": next(row_counts, 0) or len(metadata[TOKENS_KEY])} | get_token_ids(metadata)
    settings = dict.fromkeys(filter(_ID_HASHING_KEY_PATTERN.search, metadata), True) | settings
    generation_config = {"suppress_tokens": list(map(int, metadata.get(SUPPRESS_KEY, ())))}
    return GgufConfigs(ModelConfig(settings, {}), {GENERATION_CONFIG_NAME: generation_config}, (), metadata)


def get_token_ids(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that are a token id or a list of them. An unsigned -1 means no token."""
    return {
        key: value
        for key, value in metadata.items()
        if ID_KEY_PATTERN.fullmatch(key)
        and all(
            type(item) is int and item < 2**31 for item in (value if isinstance(value, list) else [value])
        )
    }
