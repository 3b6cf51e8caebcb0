"""Find a model's blocks, linear layers and MLPs without knowing its architecture."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

type Activation = Callable[[torch.Tensor], torch.Tensor]

# Each of these is about 0 for a negative input and increasing for a positive one, as the detector requires.
_ACTIVATIONS: tuple[Activation, ...] = (functional.silu, functional.gelu, functional.relu)
_MIN_COSINE_SIMILARITY = 0.999


class Projection(NamedTuple):
    """The output features of a linear layer that feed an MLP's neurons. A fused layer has two ranges."""

    layer: Any
    offset: int


@dataclass(frozen=True)
class Mlp:
    """The layers that compute `down(activation(gate(x)) * up(x))`. An MLP that is not gated has no `up`."""

    block: torch.nn.Module
    gate: Projection
    up: Projection | None
    down: Any
    activation: Activation

    @property
    def layers(self) -> list[Any]:
        return [projection.layer for projection in (self.gate, self.up) if projection] + [self.down]

    @property
    def neuron_count(self) -> int:
        return get_weight(self.down).shape[1]

    def compute_activations(self, inputs: torch.Tensor) -> torch.Tensor:
        def project(projection: Projection) -> torch.Tensor:
            weight = projection.layer.weight
            outputs: torch.Tensor = projection.layer(inputs.to(weight.device, weight.dtype)).float()
            return outputs[:, projection.offset : projection.offset + self.neuron_count]

        return self.activation(project(self.gate)) * (project(self.up) if self.up else 1)


class _ForwardInterrupt(Exception):
    """Ends a forward pass once the requested activations exist."""


def get_weight(layer: Any) -> torch.Tensor:
    """Return the weight of a linear layer with shape (out_features, in_features)."""
    weight: torch.Tensor = layer.weight.data
    return weight.T if isinstance(layer, Conv1D) else weight


def iter_linear_layers(module: torch.nn.Module) -> Iterator[Any]:
    """Yield the unquantized linear layers. A subclass, such as a router, may compute something else."""
    for layer in module.modules():
        if type(layer) in (torch.nn.Linear, Conv1D) and get_weight(layer).element_size() >= 2:
            yield layer


def find_block_stacks(model: Any) -> list[list[torch.nn.Module]]:
    """Return the blocks of the stack that reads the prompt, and then those of a separate decoder."""
    is_encoder_decoder = model.config.is_encoder_decoder
    stacks = [model.get_encoder(), model.get_decoder()] if is_encoder_decoder else [model.get_decoder()]

    def find_blocks(stack: torch.nn.Module) -> list[torch.nn.Module]:
        module_lists = [module for module in stack.modules() if isinstance(module, torch.nn.ModuleList)]
        return list(max(module_lists, key=_count_parameters, default=[]))

    return list(map(find_blocks, stacks))


def _count_parameters(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


@torch.no_grad()
def capture_activations(
    model: Any, module: torch.nn.Module, input_ids: torch.Tensor, attention_mask: torch.Tensor
) -> tuple[torch.Tensor | None, torch.Tensor]:
    """Run `model` as far as `module`, and return that module's positional input and its output."""
    captured = []

    def interrupt(_: torch.nn.Module, arguments: tuple[torch.Tensor, ...], output: Any) -> None:
        captured.append(
            (arguments[0] if arguments else None, output[0] if isinstance(output, tuple) else output)
        )
        raise _ForwardInterrupt

    stack = model.get_encoder() if model.config.is_encoder_decoder else model
    with module.register_forward_hook(interrupt), suppress(_ForwardInterrupt):
        stack(input_ids=input_ids, attention_mask=attention_mask)
    return captured[0]


def find_mlp(model: Any, block: torch.nn.Module, input_ids: torch.Tensor) -> Mlp | None:
    """Identify the dense MLP of `block` from its activations on `input_ids`. None if it has none."""
    inputs: dict[Any, torch.Tensor] = {}
    outputs: dict[Any, torch.Tensor] = {}

    def record(layer: torch.nn.Module, arguments: tuple[torch.Tensor], output: torch.Tensor) -> None:
        # A routed expert receives only some of the tokens.
        if arguments[0].shape[:-1].numel() == input_ids.numel():
            inputs[layer], outputs[layer] = (
                tensor.reshape(input_ids.numel(), -1).to("cpu", torch.float32, copy=True)
                for tensor in (arguments[0], output)
            )

    with ExitStack() as hooks:
        for layer in iter_linear_layers(block):
            hooks.enter_context(layer.register_forward_hook(record))
        _, block_output = capture_activations(model, block, input_ids, torch.ones_like(input_ids))

    best_similarity, best_mlp = _MIN_COSINE_SIMILARITY, None
    for down, neurons in inputs.items():
        width = neurons.shape[1]
        if outputs[down].shape[1] != block_output.shape[-1]:
            continue
        projections = {
            Projection(layer, offset): output[:, offset : offset + width]
            for layer, output in outputs.items()
            if layer is not down and output.shape[1] in (width, 2 * width)
            for offset in range(0, output.shape[1], width)
        }
        for gate, up, activation in product(projections, [None, *projections], _ACTIVATIONS):
            expected = activation(projections[gate]) * (projections[up] if up else 1)
            similarity = float(torch.cosine_similarity(expected.flatten(), neurons.flatten(), dim=0))
            if similarity > best_similarity:
                best_similarity, best_mlp = similarity, Mlp(block, gate, up, down, activation)
    return best_mlp
