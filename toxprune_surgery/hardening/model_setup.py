"""Load the source for hardening, and choose the layers to change."""

import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import orjson
import tokenizers
import torch

from toxprune_surgery.checkpoint.safetensors_format import Tensor
from toxprune_surgery.generation.decoding import Decoding
from toxprune_surgery.generation.generator import Generator
from toxprune_surgery.guard.mask import TokenMask
from toxprune_surgery.hardening.config import HardeningConfig
from toxprune_surgery.hardening.layers import (
    Mlp,
    capture_activations,
    find_block_stacks,
    find_mlp,
    get_weight,
    iter_linear_layers,
)
from toxprune_surgery.hardening.sampler import Request, Sampler
from toxprune_surgery.hardening.stored_tensors import find_stored_tensors
from toxprune_surgery.masking.normalizer import remove_input_masks
from toxprune_surgery.modeling.distributed import ProcessGroup
from toxprune_surgery.modeling.loading import select_device_map, wrap_transformers_errors
from toxprune_surgery.modeling.options import Dtype, LoadOptions
from toxprune_surgery.planning.plan import Plan
from toxprune_surgery.tokenizer.id_map import IdMap
from toxprune_surgery.utils.errors import ToxPruneError, UsageError

_PROBE_TEXT = "When she asked him about the word, he said that it was"
# By this block a model has merged a word's tokens, and copying has not started.
_DETECTOR_BLOCK_INDEX, _MIN_DETECTOR_DEPTH, _MAX_DETECTOR_DEPTH = 5, 1 / 6, 2 / 5
_MIN_LORA_WIDTH_FRACTION = 1 / 8  # of a layer's input; a narrower output is a router or a gate
# A state-space layer uses these weights without calling their modules, which would bypass LoRA.
_STATE_SPACE_LAYER_SUFFIXES = (".mixer.out_proj", ".mamba.out_proj", ".dt_proj", ".x_proj")


@dataclass(frozen=True)
class TargetLayers:
    """The layers that hardening changes."""

    mlp: Mlp | None  # holds the detector; None if no early block has a dense MLP
    lora_layers: list[Any]
    stored_tensors: dict[Any, Tensor]
    detector_depth: float  # the share of the blocks that a pass up to the detector runs


def load_samplers(
    plan: Plan,
    tensors: Mapping[str, Tensor],
    load_options: LoadOptions,
    process_group: ProcessGroup,
    config: HardeningConfig,
) -> tuple[Sampler, Sampler]:
    """Load the model once, and return it as the source and as if its tokens were already removed."""
    if process_group.world_size == 1:
        weight_bytes = sum(_get_loaded_size(tensor, load_options.dtype) for tensor in tensors.values())
        load_options = select_device_map(weight_bytes, load_options)
    elif load_options.device_map:
        raise UsageError("Under `accelerate launch`, each process loads the whole model. Drop --device-map.")
    generator = Generator.load(plan.checkpoint.source.path, load_options=load_options)
    remove_input_masks(generator.tokenizer)  # those of an earlier prune would hide the words from training
    model = generator.model.requires_grad_(False)
    with wrap_transformers_errors("prune the loaded tokenizer"):
        pruned_tokenizer = _build_pruned_tokenizer(generator.tokenizer, plan)
    reasoning_skip = generator.get_reasoning_skip(Decoding())
    source = Sampler(model, generator.tokenizer, TokenMask(()), process_group, config, reasoning_skip)
    return source, replace(source, tokenizer=pruned_tokenizer, removed_tokens=TokenMask(plan.removed_ids))


def _get_loaded_size(tensor: Tensor, dtype: Dtype) -> int:
    if dtype == Dtype.AUTO:
        return len(tensor.data)
    return math.prod(tensor.shape) * (4 if dtype == Dtype.FLOAT32 else 2)


def _build_pruned_tokenizer(source_tokenizer: Any, plan: Plan) -> Any:
    """Return the output's tokenizer with the source's ids, so that one loaded model serves both."""
    definition = plan.checkpoint.tokenizer
    spec = definition.build_pruned_spec(
        IdMap(tuple(plan.removed_ids), len(definition.vocabulary), keep_ids=True)
    )
    tokenizer = deepcopy(source_tokenizer)
    tokenizer.backend_tokenizer.model = tokenizers.Tokenizer.from_buffer(orjson.dumps(spec)).model
    return tokenizer


def select_target_layers(sampler: Sampler, tensors: Mapping[str, Tensor]) -> TargetLayers:
    """Put the detector in an early block, and LoRA on every linear layer of the later blocks."""
    model = sampler.model
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ToxPruneError(
            "The model does not fit on the GPUs, so some weights were offloaded and cannot be trained. "
            "Pass --device cpu, or use GPUs with more memory."
        )
    first_stack, *other_stacks = find_block_stacks(model)
    blocks = [*first_stack, *(block for stack in other_stacks for block in stack)]
    stored_tensors = find_stored_tensors(
        model, (layer for block in blocks for layer in iter_linear_layers(block)), tensors
    )
    depth = len(first_stack)
    preferred_index = min(
        max(_DETECTOR_BLOCK_INDEX, int(depth * _MIN_DETECTOR_DEPTH)), int((depth - 1) * _MAX_DETECTOR_DEPTH)
    )
    input_ids = torch.tensor([sampler.encode_request(Request(_PROBE_TEXT, False))], device=model.device)
    mlp, lora_start = None, 0
    # A mixture of experts often has dense MLPs in its first blocks only. LoRA needs at least one later block.
    for index in range(min(preferred_index, len(blocks) - 2), -1, -1):
        candidate = find_mlp(model, first_stack[index], input_ids)
        if candidate and all(layer in stored_tensors for layer in candidate.layers):
            mlp, lora_start = candidate, index + 1
            break
    names = {layer: name for name, layer in model.named_modules()}
    lora_layers = [
        layer
        for block in blocks[lora_start:]
        for layer in iter_linear_layers(block)
        if layer in stored_tensors
        and not names[layer].endswith(_STATE_SPACE_LAYER_SUFFIXES)
        and len(get_weight(layer)) >= get_weight(layer).shape[1] * _MIN_LORA_WIDTH_FRACTION
    ]
    if not lora_layers:
        raise ToxPruneError(
            "The checkpoint stores no linear layer as the model runs it, so an update could not be written. "
            "Harden the unquantized model, or drop --harden."
        )
    return TargetLayers(mlp, lora_layers, stored_tensors, lora_start / len(blocks))


def compute_initial_flag(sampler: Sampler, mlp: Mlp, replacement: str) -> torch.Tensor:
    """Return the direction that makes a token's residual stream resemble that of the replacement."""
    prefix_ids = sampler.encode_request(Request(_PROBE_TEXT, False))
    input_ids = torch.tensor(
        [prefix_ids + sampler.encode_continuation(f" {replacement}")], device=sampler.model.device
    )
    _, outputs = capture_activations(sampler.model, mlp.block, input_ids, torch.ones_like(input_ids))
    # The first position is an attention sink, with a far larger norm.
    states = outputs.reshape(input_ids.shape[1], -1)[1:].float()
    direction = torch.nn.functional.normalize(states[-1] - states.mean(0), dim=0)
    flag: torch.Tensor = direction * states.norm(dim=-1).median() * sampler.config.flag_scale
    return flag
