"""Load a model in stock transformers, run it on a few tokens, and keep only the results."""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from toxprune_surgery.modeling.blocked_linear import upcast_linear_layers
from toxprune_surgery.modeling.compat import observe_module_registration
from toxprune_surgery.modeling.loading import load_config, load_model, select_device, wrap_transformers_errors
from toxprune_surgery.modeling.options import LoadOptions
from toxprune_surgery.utils.errors import ToxPruneError

_MAX_NEW_TOKENS = 16
_LAYER_STACK_NAME = re.compile(r"h|(\w+_)?(layer|block)s?")


class ModelLoadError(ToxPruneError):
    """transformers cannot load the model, for a reason unrelated to the probe's load settings."""


@dataclass(frozen=True)
class ProbeResult:
    """The outputs of one forward pass and, optionally, one greedy generation."""

    logits: torch.Tensor  # per position; for a model with no head, the last hidden state
    dtype: torch.dtype
    missing_weights: frozenset[str]  # absent from the checkpoint, so transformers initialized them
    generated_ids: list[int]
    is_truncated: bool  # only the first layer was loaded
    forward_error: str | None  # if set, only the embedding and the head were run
    generation_error: str | None

    @property
    def scope(self) -> str:
        """The part of the model that was run."""
        if self.forward_error:
            return "embedding and head"
        return "first layer" if self.is_truncated else "whole model"


@torch.inference_mode()
def probe_model(
    model_directory: Path,
    token_ids: Sequence[int],
    load_options: LoadOptions,
    *,
    truncate: bool,
    generate: bool,
    update_weights: Callable[[Any], None] | None = None,
) -> ProbeResult:
    """Run the model on `token_ids`. With `truncate`, load only the first layer of each layer stack."""
    device = select_device(load_options.device)
    truncated_stacks: list[str] = []
    model, missing_weights = _load_with_missing_weights(
        model_directory, load_options, truncated_stacks if truncate else None
    )
    generated_ids, forward_error, generation_error = [], None, None
    if update_weights:
        update_weights(model)
    with wrap_transformers_errors(f"run {model_directory}"):
        model = _get_text_generator(model if load_options.device_map else model.to(device))
        # With a device map, accelerate moves the input to each submodule's device.
        input_ids = torch.tensor([token_ids], device=device)
        try:
            logits = _run_forward(model, input_ids, model_directory)
        except ToxPruneError as error:
            # Some models require image or audio input, or all of their layers.
            logits, forward_error = _run_embedding_and_head(model, input_ids), str(error)
    if generate and model.can_generate() and not forward_error and not _has_media_encoder(model):
        try:
            with wrap_transformers_errors(f"generate with {model_directory}"):
                sequences = model.generate(
                    input_ids, max_new_tokens=_MAX_NEW_TOKENS, do_sample=False, num_beams=1
                )
                generated_ids = sequences[
                    0, 0 if model.config.is_encoder_decoder else len(token_ids) :
                ].tolist()
        except ToxPruneError as error:
            generation_error = str(error)
    return ProbeResult(
        logits.float().cpu(),
        model.dtype,
        missing_weights,
        generated_ids,
        bool(truncated_stacks),
        forward_error,
        generation_error,
    )


def _load_with_missing_weights(
    model_directory: Path, load_options: LoadOptions, truncated_stacks: list[str] | None
) -> tuple[Any, frozenset[str]]:
    """Return the model and the names of the weights missing from the checkpoint.

    Unless `truncated_stacks` is None, layer stacks are truncated and their names are appended to it.
    """
    try:
        with (
            nullcontext()
            if truncated_stacks is None
            else observe_module_registration(partial(_truncate_layer_stacks, truncated_stacks))
        ):
            # A class that overrides from_pretrained may not support output_loading_info.
            with suppress(ToxPruneError):
                model, loading_info = load_model(model_directory, load_options, output_loading_info=True)
                return model, frozenset(loading_info["missing_keys"])
            return load_model(model_directory, load_options), frozenset()
    except ToxPruneError as error:
        has_custom_loading = bool(truncated_stacks or load_options.device_map)
        # A quantized model often needs an extra package or a GPU, regardless of the load settings.
        if has_custom_loading and not hasattr(
            load_config(model_directory, load_options), "quantization_config"
        ):
            raise
        raise ModelLoadError(str(error)) from error.__cause__


def _get_text_generator(model: Any) -> Any:
    """Return `model`, or its first generative submodel if it has no forward pass (as in Qwen2.5-Omni)."""
    if type(model).forward is not torch.nn.Module.forward:
        return model
    submodels = (
        submodel for submodel in model.children() if isinstance(submodel, transformers.GenerationMixin)
    )
    return next(submodels, model)


def _run_forward(model: Any, input_ids: torch.Tensor, model_directory: Path) -> torch.Tensor:
    with wrap_transformers_errors(f"run {model_directory}"):
        inputs: dict[str, Any] = {"input_ids": input_ids}
        if _has_media_encoder(model):
            # An image or audio encoder does not use the vocabulary, so a constant replaces its output.
            hidden_size = model.get_encoder().config.hidden_size
            hidden_states = (
                torch.linspace(-1, 1, 4 * hidden_size)
                .view(1, 4, hidden_size)
                .to(input_ids.device, model.dtype)
            )
            encoder_outputs = transformers.modeling_outputs.BaseModelOutput(last_hidden_state=hidden_states)
            encoder_outputs.attention_mask = None
            inputs = {"encoder_outputs": encoder_outputs}
        if _has_decoder(model):
            inputs["decoder_input_ids"] = input_ids
        with upcast_linear_layers(model):
            outputs = model(**inputs, use_cache=False) if model.can_generate() else model(**inputs)
        logits: torch.Tensor = outputs[0] if outputs.get("logits") is None else outputs["logits"]
        return logits


def _run_embedding_and_head(model: Any, input_ids: torch.Tensor) -> torch.Tensor:
    hidden_states: torch.Tensor = model.get_input_embeddings()(input_ids)
    if (head := model.get_output_embeddings()) is not None:
        # The embedding size may differ from the head's input size.
        hidden_states = head(
            hidden_states[..., torch.arange(head.weight.shape[-1]) % hidden_states.shape[-1]]
        )
    return hidden_states


def _has_decoder(model: Any) -> bool:
    return "decoder_input_ids" in inspect.signature(model.forward).parameters


def _has_media_encoder(model: Any) -> bool:
    return _has_decoder(model) and model.main_input_name != "input_ids"


def _truncate_layer_stacks(truncated_stacks: list[str], name: str, module: torch.nn.Module) -> None:
    """Truncate `module` and its children to one layer if they are layer stacks, and record their names.

    This runs while the model is constructed, before its weights are read. The other layers do not depend on
    the vocabulary, and the file checks compare their bytes. The config is not changed, because its validation
    and some tensor shapes depend on the layer count.
    """
    # A stack may be empty when it is attached to its parent. It is complete once that parent is attached.
    for stack_name, stack in [(name, module), *module.named_children()]:
        if isinstance(stack, torch.nn.ModuleList) and _is_layer_stack(stack_name, stack):
            del stack[1:]
            truncated_stacks.append(stack_name)


def _is_layer_stack(name: str, modules: torch.nn.ModuleList) -> bool:
    # Up to three modules of different classes are the sublayers of one layer, as in T5.
    is_homogeneous = len(set(map(type, modules))) == 1
    return bool(_LAYER_STACK_NAME.fullmatch(name)) and len(modules) > (1 if is_homogeneous else 3)
