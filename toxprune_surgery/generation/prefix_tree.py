"""Prefill a batch so that each distinct prompt prefix runs through the model once, without padding.

The prompts form a trie with one token per node. The model reads the nodes as one sequence, in depth-first
order, with each node's depth as its position and a 4D attention mask that shows it only its ancestors.
"""

from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from typing import Any

import torch
from transformers import DynamicCache

# Attention within a chunk is quadratic, and on an accelerator each forward pass has a fixed cost.
_CPU_CHUNK_LENGTH, _ACCELERATOR_CHUNK_LENGTH = 192, 2048


class PrefixTree:
    """A trie of token sequences, whose nodes are numbered in depth-first order."""

    def __init__(self, sequences: Sequence[tuple[int, ...]]) -> None:
        self.token_ids: list[int] = []
        self._depths: list[int] = []
        self._subtree_ends: list[int] = []  # the descendants of node i are those before `_subtree_ends[i]`
        paths: dict[tuple[int, ...], list[int]] = {(): []}
        previous: tuple[int, ...] = ()
        for sequence in sorted(set(sequences)):
            shared_length = sum(takewhile(bool, map(eq, previous, sequence, strict=False)))
            new_nodes = range(len(self.token_ids), len(self.token_ids) + len(sequence) - shared_length)
            paths[sequence] = [*paths[previous][:shared_length], *new_nodes]
            self.token_ids += sequence[shared_length:]
            self._depths += range(shared_length, len(sequence))
            self._subtree_ends += new_nodes
            for node in paths[sequence]:
                self._subtree_ends[node] = new_nodes.stop
            previous = sequence
        self._paths = [paths[sequence] for sequence in sequences]

    def prefill_cache(self, model: Any) -> Any:
        """Return a KV cache with one left-padded row per sequence."""
        width = max(map(len, self._paths))
        nodes = torch.tensor([[0] * (width - len(path)) + path for path in self._paths])
        cache = DynamicCache(config=model.config)
        for layer, chunks in zip(cache.layers, self._compute_node_states(model), strict=True):
            keys, values = (torch.cat(states, dim=1) for states in zip(*chunks, strict=True))
            chunks.clear()
            layer.update(*(states[:, nodes.to(states.device)].transpose(0, 1) for states in (keys, values)))
        return cache

    def _compute_node_states(self, model: Any) -> list[list[tuple[torch.Tensor, torch.Tensor]]]:
        """Return the keys and values of the nodes by layer and chunk, with shape (head, node, feature)."""
        token_ids, depths, subtree_ends = (
            torch.tensor(values, device=model.device)
            for values in (self.token_ids, self._depths, self._subtree_ends)
        )
        chunk_length = _CPU_CHUNK_LENGTH if model.device.type == "cpu" else _ACCELERATOR_CHUNK_LENGTH
        cache, cached_nodes = DynamicCache(config=model.config), token_ids[:0]
        node_states: list[list[tuple[torch.Tensor, torch.Tensor]]] = [[] for _ in cache.layers]
        for nodes in torch.arange(len(token_ids), device=model.device).split(chunk_length):
            cached_nodes = torch.cat([cached_nodes, nodes])
            is_hidden = (nodes[:, None] < cached_nodes) | (nodes[:, None] >= subtree_ends[cached_nodes])
            model(
                input_ids=token_ids[nodes][None],
                position_ids=depths[nodes][None],
                attention_mask=is_hidden.to(model.dtype)[None, None] * torch.finfo(model.dtype).min,
                cache=cache,
                use_cache=True,
                logits_to_keep=1,
            )
            # Only the ancestors of the next node have descendants in later chunks.
            (ancestors,) = (subtree_ends[cached_nodes] > nodes[-1] + 1).nonzero(as_tuple=True)
            cached_nodes = cached_nodes[ancestors]
            for layer, chunks in zip(cache.layers, node_states, strict=True):
                keys, values = layer.keys, layer.values
                chunks.append((keys[0, :, -len(nodes) :].clone(), values[0, :, -len(nodes) :].clone()))
                layer.reset()
                layer.update(*(states[:, :, ancestors.to(states.device)] for states in (keys, values)))
        return node_states
