"""Choose the precision in which a model runs on the CPU."""

from pathlib import Path
from typing import Any

import psutil

from toxprune_surgery.modeling.compat import has_fast_cpu_matmul

_CGROUP_MEMORY_LIMIT_PATH = Path("/sys/fs/cgroup/memory.max")
_MAX_MEMORY_FRACTION = 0.25  # for the float32 weights; the rest is for the 16-bit ones and activations


def get_total_memory_bytes() -> int:
    """Return the physical memory, or the cgroup memory limit if that is lower."""
    total: int = psutil.virtual_memory().total
    limit = _CGROUP_MEMORY_LIMIT_PATH.read_text().strip() if _CGROUP_MEMORY_LIMIT_PATH.exists() else "max"
    return total if limit == "max" else min(total, int(limit))


def should_upcast_to_float32(model: Any) -> bool:
    """Without a fast 16-bit CPU matmul, a batch takes 5 to 50 times as long as in float32."""
    if model.dtype.itemsize != 2 or getattr(model, "is_quantized", False) or has_fast_cpu_matmul(model.dtype):
        return False
    return bool(4 * model.num_parameters() < _MAX_MEMORY_FRACTION * get_total_memory_bytes())
