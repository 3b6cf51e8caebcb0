"""A KV cache layer that appends and removes rows in place.

`DynamicLayer` copies the whole cache for each new token, and again whenever a row finishes.
"""

from typing import Any

import torch
from transformers import DynamicLayer

_MIN_SPARE_POSITIONS = 16
_SPARE_FRACTION = 0.25  # geometric growth keeps the total copying linear in the length


class BufferedLayer(DynamicLayer):  # type: ignore[misc]
    """A `DynamicLayer` whose `keys` and `values` are views of buffers with spare positions."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.__dict__.update(vars(layer))
        self._buffers: list[torch.Tensor] = []
        self._keys_view: torch.Tensor | None = None

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not (length := self.get_seq_length()):
            self._buffers, self._keys_view = [], None
            super().update(key_states, value_states, *args, **kwargs)
            return self.keys, self.values
        new_length = length + key_states.shape[2]
        # The inherited methods, such as `reorder_cache`, replace `keys` with a tensor outside the buffer.
        if self.keys is not self._keys_view or new_length > self._buffers[0].shape[2]:
            capacity = new_length + max(_MIN_SPARE_POSITIONS, int(_SPARE_FRACTION * new_length))
            self._buffers = [_copy_to_buffer(states, capacity) for states in (self.keys, self.values)]
        for buffer, states in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[:, :, length:new_length] = states
        self._set_views(new_length)
        return self.keys, self.values

    def move_rows(self, source_rows: torch.Tensor, target_rows: torch.Tensor, row_count: int) -> None:
        """Copy the rows at `source_rows` to `target_rows`, and keep the first `row_count` rows."""
        if not (length := self.get_seq_length()):
            return
        if self.keys is not self._keys_view:
            self._buffers = [self.keys, self.values]
        for states in (self.keys, self.values):
            states[target_rows.to(states.device)] = states[source_rows.to(states.device)]
        self._buffers = [buffer[:row_count] for buffer in self._buffers]
        self._set_views(length)

    def _set_views(self, length: int) -> None:
        self.keys: torch.Tensor = self._buffers[0][:, :, :length]
        self.values: torch.Tensor = self._buffers[1][:, :, :length]
        self._keys_view = self.keys


def _copy_to_buffer(states: torch.Tensor, capacity: int) -> torch.Tensor:
    row_count, head_count, length, head_dim = states.shape
    buffer = states.new_empty(row_count, head_count, capacity, head_dim)
    buffer[:, :, :length] = states
    return buffer


def order_kept_rows(kept_rows: list[int]) -> list[int]:
    """Order `kept_rows` so that the fewest rows move: the last rows fill the gaps."""
    kept_set = set(kept_rows)
    last_rows = iter(row for row in kept_rows if row >= len(kept_rows))
    return [row if row in kept_set else next(last_rows) for row in range(len(kept_rows))]
