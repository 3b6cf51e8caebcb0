"""Identify the tensors that have one row per token, from their names and shapes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from toxprune_surgery.checkpoint.config_ids import ModelConfig
from toxprune_surgery.utils.errors import ToxPruneError

Shape = tuple[int, ...]

# Module names that always identify a vocabulary tensor.
_VOCABULARY_MODULE_PATTERN = re.compile(
    r"(text_)?embed_(text_)?tokens(_per_layer)?|word_embeddings?|wte|tok_embeddings|tokens_embed"
    r"|embed_(in|out)|(text_|generator_)?lm_head|vocab_projector|final_logits_bias|tid2eid"
)
# Module names that identify one only outside the transformer layers, and only if the shape matches.
_LIKELY_MODULE_PATTERN = re.compile(
    r"shared|decoder|predictions|output_(layer|projection)|proj_out|lm_loss|ff_out|unembed|mlm_score"
    r"|(text|input|token|text_token|value)_embed(ding)?s?(_layer)?|embedding_decoder"
)
# Module names that also require that no other dimension in the config equals the vocabulary size.
_AMBIGUOUS_MODULE_PATTERN = re.compile(r"head|cls|out(put|_proj)?|proj|w|emb|embed(ding)?s?(_layer)?|layer0")
# Layers whose dimension equals the vocabulary size only by coincidence.
_NON_VOCABULARY_LAYER_PATTERN = re.compile(
    r"norm|ln|dense|transform(?!er)|pos|wpe|type|pooler|classifier|score|qa_outputs|seq_rel|project"
)
_POSITIONAL_PATTERN = re.compile(r"pos|wpe|ctx|context|seq_?len|window")
_LAYER_INDEX_PATTERN = re.compile(r"\.\d+\.")
_TOKEN_RELATED_PATTERN = re.compile(r"(?<!position_)(?<!rotary_)emb|vocab|token|heads?\.")
# Tensors with one column per token.
_TRANSPOSED_TENSOR_PATTERN = re.compile(r"final_logits_bias$|cls\.predictions\.dense\.weight$")
_HEAD_BIAS_PATTERN = re.compile(r"^bias$|(mlm|lm_head|lm_predictions)\.bias$")
_PACKED_TENSOR_NAMES = {"qweight", "qzeros", "weight_packed", "absmax", "g_idx", "weight_format"}


@dataclass(frozen=True)
class _ConfigDimensions:
    """The dimensions that tensor shapes are compared with."""

    vocab_size: int
    declared_sizes: set[int]  # every vocabulary size in the config
    extended_sizes: set[int]  # the row counts of embeddings that exceed vocab_size
    context_lengths: set[int]  # the position counts in the config
    other_sizes: set[int]  # every other integer in the config
    is_padding_possible: bool  # remote code may round the row count up; no transformers class does


def find_vocabulary_axes(shapes: Mapping[str, Shape], config: ModelConfig) -> dict[str, int]:
    """Map the name of each vocabulary tensor to its token axis. Raise if the layout is ambiguous."""
    _require_one_vocabulary(config)
    component_names = "|".join(map(re.escape, sorted(config.separate_vocabulary_components)))
    separate_component_pattern = re.compile(rf"(^|[._])({component_names})(model)?[._]")
    text_shapes = {
        name: shape for name, shape in shapes.items() if shape and not separate_component_pattern.search(name)
    }
    for name, shape in text_shapes.items():
        if (
            name.endswith(".embedding")
            and shape[0] < config.vocab_size
            and name.replace(".embedding", ".new_embedding") in text_shapes
        ):
            raise ToxPruneError(
                f"The rows of the vocabulary are split over {name} and a second tensor. Load the model, save "
                "it with save_pretrained(directory, save_original_format=False), and prune that."
            )
    vocab_sizes = config.vocab_sizes
    integer_settings = [
        (key, value) for key, value in config.items() if type(value) is int and key not in vocab_sizes
    ]
    dimensions = _ConfigDimensions(
        vocab_size=config.vocab_size,
        declared_sizes={config.vocab_size, *vocab_sizes.values()},
        extended_sizes={
            shape[0]
            for name, shape in text_shapes.items()
            if shape[0] > config.vocab_size and _VOCABULARY_MODULE_PATTERN.fullmatch(_get_module_name(name))
        },
        context_lengths={value for key, value in integer_settings if _POSITIONAL_PATTERN.search(key)},
        other_sizes={value for key, value in integer_settings if not _POSITIONAL_PATTERN.search(key)},
        is_padding_possible=bool(config.raw.get("auto_map")),
    )
    axes = {
        name: axis
        for name, shape in text_shapes.items()
        if (axis := _infer_token_axis(name, shape, dimensions)) is not None
    }
    # Tensors stored with a pruned weight, such as its quantization scales, must be pruned with it.
    for name in sorted(text_shapes.keys() - axes.keys()):
        if (
            f"{name.rpartition('.')[0]}.weight" in axes
            and _validate_token_axis(name, text_shapes[name], dimensions) == 0
        ):
            axes[name] = 0
    if not any(len(shapes[name]) > 1 and axis == 0 for name, axis in axes.items()):
        raise ToxPruneError(
            f"No tensor is named and shaped like an embedding of {config.vocab_size} tokens. "
            "Check that config.json belongs to these weights; if it does, this layout is not supported."
        )
    return axes


def is_bias(name: str) -> bool:
    return name.endswith((".bias", "final_logits_bias"))


def _get_module_name(name: str) -> str:
    *modules, leaf = name.split(".")
    return leaf if _VOCABULARY_MODULE_PATTERN.fullmatch(leaf) or not modules else modules[-1]


def _is_packed(name: str, shape: Shape) -> bool:
    return name.rpartition(".")[2] in _PACKED_TENSOR_NAMES or (name.endswith(".weight") and shape[1:] == (1,))


def _infer_token_axis(name: str, shape: Shape, dimensions: _ConfigDimensions) -> int | None:
    """Return the token axis, or None if the tensor has none. Raise if that is ambiguous."""
    module_name = _get_module_name(name)
    if _TRANSPOSED_TENSOR_PATTERN.search(name) and len(shape) == 2 and shape[1] in dimensions.declared_sizes:
        return 1
    if _VOCABULARY_MODULE_PATTERN.fullmatch(module_name):
        return _validate_token_axis(name, shape, dimensions)
    if _LAYER_INDEX_PATTERN.search(name) and not _TOKEN_RELATED_PATTERN.search(name):
        return None

    # The name is inconclusive, so use the shape.
    matching_sizes = (dimensions.declared_sizes | dimensions.extended_sizes).intersection(shape)
    unrelated_sizes = (
        dimensions.other_sizes | dimensions.context_lengths
        if _POSITIONAL_PATTERN.search(name)
        else dimensions.other_sizes
    )
    may_be_coincidence = not unrelated_sizes.isdisjoint(matching_sizes)
    has_likely_name = _LIKELY_MODULE_PATTERN.fullmatch(module_name)
    has_ambiguous_name = _AMBIGUOUS_MODULE_PATTERN.fullmatch(module_name)
    if has_likely_name or (has_ambiguous_name and not may_be_coincidence):
        # No dimension of a flattened or extended tensor equals the vocabulary size.
        is_flattened = _is_packed(name, shape) and 2 * shape[0] % dimensions.vocab_size == 0
        is_extended = (
            has_likely_name and shape[0] > dimensions.vocab_size and shape[0] not in dimensions.other_sizes
        )
        if matching_sizes or is_flattened or is_extended:
            return _validate_token_axis(name, shape, dimensions)
    if not matching_sizes:
        return None
    if _HEAD_BIAS_PATTERN.search(name):
        return 0
    if may_be_coincidence and not has_ambiguous_name and _NON_VOCABULARY_LAYER_PATTERN.search(name.lower()):
        return None
    raise ToxPruneError(
        f"The tensor {name} {list(shape)} has a dimension equal to the vocabulary size, but its name does "
        "not identify it as a vocabulary tensor, so it is unclear whether to prune it. "
        "This layout is not supported."
    )


def _validate_token_axis(name: str, shape: Shape, dimensions: _ConfigDimensions) -> int | None:
    """Return 0 for a vocabulary tensor, or None for an exempt one. Raise if its row count is invalid."""
    if all(length == 1 for length in shape):
        return None  # a per-tensor scale
    if name.endswith((".new_embedding", ".eoi_embedding")):
        return None  # special token rows, stored separately from the vocabulary
    vocab_size = dimensions.vocab_size
    # Extra rows after the vocabulary (image or audio tokens) shift with it, unless they are padding:
    # the model would pad the new size differently.
    is_padded = dimensions.is_padding_possible and shape[0] % 64 == 0 and vocab_size % 64 != 0
    if not _is_packed(name, shape) and (
        shape[0] in dimensions.declared_sizes or (vocab_size < shape[0] and not is_padded)
    ):
        return 0
    raise ToxPruneError(
        f"The tensor {name} {list(shape)} does not have one row for each of the {vocab_size} tokens in "
        "config.json. If it is quantized, prune the unquantized model and quantize afterwards; if not, "
        "check that the config belongs to these weights and that the model has one vocabulary."
    )


def _require_one_vocabulary(config: ModelConfig) -> None:
    vocab_sizes, raw = config.vocab_sizes, config.raw
    pairs = (("src_vocab_size", "tgt_vocab_size"), ("vocab_size", "decoder_vocab_size"))
    reasons = [
        f"{first_key} and {second_key} differ"
        for first_key, second_key in pairs
        if first_key in vocab_sizes
        and second_key in vocab_sizes
        and vocab_sizes[first_key] != vocab_sizes[second_key]
    ]
    if raw.get("share_encoder_decoder_embeddings") is False or len(set(raw.get("langs") or ())) > 1:
        reasons.append("its encoder and decoder do not share one")
    if reasons:
        raise ToxPruneError(
            f"This model has two vocabularies ({reasons[0]}), and one tokenizer cannot describe both. "
            "Block the words at decode time instead."
        )
