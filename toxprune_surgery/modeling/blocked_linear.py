"""Compute large 16-bit linear layers in float32 on a CPU that has no fast 16-bit matmul."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from toxprune_surgery.modeling.compat import has_fast_cpu_matmul

_BLOCK_ELEMENT_COUNT = 2_000_000  # a float32 block of this size fits in the L3 cache


def upcast_linear_layers(model: Any) -> AbstractContextManager[object]:
    """Return a context that speeds up the forward pass of `model`, if it has large 16-bit CPU weights."""
    return _BlockedLinearMode() if any(map(_is_slow_weight, model.parameters())) else nullcontext()


class _BlockedLinearMode(TorchFunctionMode):
    """Upcasts one block of weight rows at a time, so that no float32 copy of a weight is held in memory.

    torch's 16-bit kernel also accumulates in float32 and rounds once, so only the summation order differs.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.nn.functional.linear and not kwargs and _is_slow_linear(*args):
            return _compute_linear_in_blocks(*args)
        return func(*args, **(kwargs or {}))


def _is_slow_weight(weight: torch.Tensor) -> bool:
    return (
        type(weight) in (torch.Tensor, torch.nn.Parameter)  # a quantized tensor subclass has its own kernel
        and weight.is_cpu
        and weight.ndim == 2
        and weight.numel() > _BLOCK_ELEMENT_COUNT
        and weight.dtype in (torch.bfloat16, torch.float16)
        and not has_fast_cpu_matmul(weight.dtype)
    )


def _is_slow_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> bool:
    # Operands of different dtypes must still raise torch's error.
    return (
        _is_slow_weight(weight)
        and inputs.dtype == weight.dtype
        and (bias is None or bias.dtype == weight.dtype)
    )


def _compute_linear_in_blocks(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    float_inputs, rows_per_block = inputs.float(), max(_BLOCK_ELEMENT_COUNT // weight.shape[1], 1)
    outputs = float_inputs.new_empty(*inputs.shape[:-1], len(weight))
    buffer = float_inputs.new_empty(rows_per_block, weight.shape[1])
    for block, block_outputs in zip(
        weight.split(rows_per_block), outputs.split(rows_per_block, -1), strict=True
    ):
        block_outputs.copy_(torch.nn.functional.linear(float_inputs, buffer[: len(block)].copy_(block)))
    return (outputs if bias is None else outputs + bias).to(weight.dtype)
