"""The uses of torch and transformers internals that have no public API.

Each has a test in `tests/modeling/test_compat.py` that fails when the upstream behaviour changes.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_ONEDNN_SUPPORT_OPERATORS = {
    torch.bfloat16: "_is_mkldnn_bf16_supported",
    torch.float16: "_is_mkldnn_fp16_supported",
}


def has_fast_cpu_matmul(dtype: torch.dtype) -> bool:
    """Return whether oneDNN has a matmul kernel for the 16-bit `dtype` on this CPU.

    If torch no longer has the private operator, the result is True, so that a model runs in the dtype of its
    checkpoint, as it does with stock transformers.
    """
    if not torch.backends.mkldnn.is_available():
        return False
    is_supported = getattr(torch.ops.mkldnn, _ONEDNN_SUPPORT_OPERATORS[dtype], None)
    return is_supported is None or bool(is_supported())


def accepts_custom_attention_mask(model: Any) -> bool:
    """Return whether `model` is a causal decoder that follows an additive 4D mask and `position_ids`.

    Flash attention takes no such mask, and a multimodal model may derive positions from a 2D one.
    """
    config = model.config
    return bool(
        model.is_backend_compatible()
        and config.get_text_config() is config
        and config._attn_implementation in ("sdpa", "eager")
        and all(getattr(module, "is_causal", True) for module in model.modules())
    )


@contextmanager
def observe_module_registration(callback: Callable[[str, torch.nn.Module], None]) -> Iterator[None]:
    """Call `callback(name, module)` whenever the current thread attaches a submodule to any module.

    `from_pretrained` has no callback between building a model and reading its weights, and a class that an
    `AutoModel` resolves from remote code cannot be subclassed in advance. torch's hook is process-wide, so
    registrations on other threads are ignored.
    """
    thread_id = threading.get_ident()

    def call_on_thread(parent: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
        if module is not None and threading.get_ident() == thread_id:
            callback(name, module)

    with torch.nn.modules.module.register_module_module_registration_hook(call_on_thread):
        yield
