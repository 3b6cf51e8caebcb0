"""Incremental decoding of a batch whose rows can finish early or backtrack."""

from collections.abc import Sequence
from inspect import signature
from itertools import takewhile
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

from toxprune_surgery.generation.kv_cache import BufferedLayer
from toxprune_surgery.generation.prefix_tree import PrefixTree
from toxprune_surgery.modeling.compat import accepts_custom_attention_mask

_MIN_SHARED_PREFIX_TOKENS = 8
_MAX_TREE_FRACTION = 0.8  # of the padded batch's tokens; a larger prefix tree saves less than its mask costs
_MAX_TREE_DEPTH = 2048  # past this, dynamic RoPE may scale by the last position of each forward pass


def pad_prompts(prompts: Sequence[Sequence[int]], model: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Return input ids and an attention mask, right-padded for an encoder and otherwise left-padded."""
    width = max(map(len, prompts))
    input_ids, attention_mask = [], []
    for prompt in prompts:
        padding = width - len(prompt)
        # Pad with one of the prompt's tokens, so that the repetition penalty does not depend on the batch.
        if model.config.is_encoder_decoder:
            input_ids.append([*prompt, *[prompt[-1]] * padding])
            attention_mask.append([1] * len(prompt) + [0] * padding)
        else:
            input_ids.append([*[prompt[0]] * padding, *prompt])
            attention_mask.append([0] * padding + [1] * len(prompt))
    return torch.tensor(input_ids, device=model.device), torch.tensor(attention_mask, device=model.device)


def pad_right(sequences: Sequence[Sequence[int]], model: Any) -> torch.Tensor:
    """Pad on the right, which needs no attention mask under causal attention."""
    width = max(map(len, sequences))
    return torch.tensor([[*row, *[row[-1]] * (width - len(row))] for row in sequences], device=model.device)


def prefill_shared_prefix(model: Any, prompts: Sequence[Sequence[int]]) -> tuple[int, Any]:
    """Run the prompts' common prefix, such as a system message, through the model once.

    The prefix excludes each prompt's last two tokens. Return its length and a KV cache with one row per
    prompt, or (0, None) if there is too little to share or the model does not support it.
    """
    columns = zip(*(prompt[:-2] for prompt in prompts), strict=False)
    prefix = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
    is_worth_sharing = len(prefix) >= _MIN_SHARED_PREFIX_TOKENS and len(prompts) > 2
    if not is_worth_sharing or not {"cache", "position_ids"} <= signature(model.forward).parameters.keys():
        return 0, None
    cache = _prefill_cache(model, pad_right([prefix], model), None)
    if not _is_full_attention_cache(cache):
        return 0, None
    cache.reorder_cache(torch.zeros(len(prompts), dtype=torch.long))
    return len(prefix), cache


def _prefill_cache(model: Any, input_ids: torch.Tensor, cache: Any) -> Any:
    model_kwargs = {"logits_to_keep": 1} if "logits_to_keep" in signature(model.forward).parameters else {}
    return model(input_ids=input_ids, cache=cache, use_cache=True, **model_kwargs).get("cache")


def get_decoder_start_ids(model: Any) -> list[int]:
    """Return the token ids that an encoder-decoder model's decoder starts with."""
    config = model.generation_config
    start_id = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
    return [token for token in (start_id, config.forced_bos_token_id) if token is not None]


def _is_full_attention_cache(cache: Any) -> bool:
    """Return whether `cache` stores every position, unlike a sliding window or a recurrent state."""
    return type(cache) is DynamicCache and {*map(type, cache.layers)} in ({DynamicLayer}, {BufferedLayer})


def _supports_prefix_tree(model: Any) -> bool:
    return (
        {"cache", "position_ids", "logits_to_keep"} <= signature(model.forward).parameters.keys()
        and accepts_custom_attention_mask(model)
        and _is_full_attention_cache(DynamicCache(config=model.config))
    )


class DecodingBatch:
    """The input ids, attention mask and KV cache of the sequences that are being generated.

    The rows of an encoder-decoder model share their positions, so they can only backtrack together.
    """

    def __init__(self, model: Any, prompts: Sequence[Sequence[int]]) -> None:
        self._model = model
        self._forward_parameters = signature(model.forward).parameters
        self._cache: Any = None
        self._encoder_states: torch.Tensor | None = None
        # A repeated prompt is prefilled once, and its row is duplicated after the first step.
        row_by_prompt: dict[tuple[int, ...], int] = {}
        source_rows = [row_by_prompt.setdefault(tuple(prompt), len(row_by_prompt)) for prompt in prompts]
        self._source_rows = source_rows if len(row_by_prompt) < len(source_rows) else None
        self.input_ids, self._attention_mask = pad_prompts(list(row_by_prompt), model)
        if model.config.is_encoder_decoder:
            self._encoder_states = model.get_encoder()(
                input_ids=self.input_ids, attention_mask=self._attention_mask
            )[0]
            self.input_ids = self.input_ids.new_tensor([get_decoder_start_ids(model)] * len(row_by_prompt))
        else:
            self._prefill(list(row_by_prompt))

    def _prefill(self, prompts: list[tuple[int, ...]]) -> None:
        """If the prompts share prefixes, fill the cache with all but each prompt's last token."""
        width = self.input_ids.shape[1] - 1
        if width <= _MAX_TREE_DEPTH and _supports_prefix_tree(self._model):
            tree = PrefixTree([prompt[:-1] for prompt in prompts])
            if len(tree.token_ids) < _MAX_TREE_FRACTION * width * len(prompts):
                self._cache = tree.prefill_cache(self._model)
                return
        prefix_length, cache = prefill_shared_prefix(self._model, prompts)
        if not prefix_length:
            return
        suffix_ids = pad_right([prompt[prefix_length:-1] for prompt in prompts], self._model)
        self._cache = _prefill_cache(self._model, suffix_ids, cache)
        positions = (self._attention_mask.cumsum(-1) - 1).clamp(min=0)
        self._gather_cache(positions[:, :-1])

    def compute_next_logits(self) -> torch.Tensor:
        """Return the float32 logits of each row's next token."""
        model_kwargs: dict[str, Any] = {}
        if self._encoder_states is not None:
            model_kwargs["encoder_outputs"] = BaseModelOutput(last_hidden_state=self._encoder_states)
        elif "position_ids" in self._forward_parameters:
            model_kwargs["position_ids"] = (self._attention_mask.cumsum(-1) - 1).clamp(min=0)
        if "logits_to_keep" in self._forward_parameters:
            model_kwargs["logits_to_keep"] = 1
        inputs = self._model.prepare_inputs_for_generation(
            self.input_ids,
            next_sequence_length=None if self._cache is None else 1,
            is_first_iteration=self._cache is None,
            cache=self._cache,
            attention_mask=self._attention_mask,
            use_cache=True,
            **model_kwargs,
        )
        outputs = self._model(**inputs, return_dict=True)
        cache = outputs.get("cache")
        self._cache = cache if hasattr(cache, "reorder_cache") else None
        if _is_full_attention_cache(cache) and type(cache.layers[0]) is DynamicLayer:
            cache.layers = list(map(BufferedLayer, cache.layers))
        logits: torch.Tensor = outputs.logits[:, -1].to(self.input_ids.device, torch.float32)
        if self._source_rows:
            logits = logits[self._source_rows]
            self._select_rows(self._source_rows)
            self._source_rows = None
        return logits

    def advance(self, kept_rows: list[int], next_tokens: list[int], length_changes: list[int]) -> None:
        """Keep only `kept_rows`, and append their tokens from `next_tokens`, which covers every row.

        `length_changes` has one value per kept row: 1 to append, or -n to remove n tokens instead (n >= 0).
        """
        self.input_ids = torch.cat([self.input_ids, self.input_ids.new_tensor(next_tokens)[:, None]], dim=1)
        if self._encoder_states is None:
            self._attention_mask = torch.nn.functional.pad(self._attention_mask, (0, 1), value=1)
        if len(kept_rows) < len(self.input_ids):
            self._select_rows(kept_rows)
        if min(length_changes) < 1:
            self._truncate_rows(1 - self.input_ids.new_tensor(length_changes))

    def _select_rows(self, rows: list[int]) -> None:
        index, row_count = self.input_ids.new_tensor(rows), len(self.input_ids)
        self.input_ids, self._attention_mask = self.input_ids[index], self._attention_mask[index]
        if self._encoder_states is not None:
            self._encoder_states = self._encoder_states[index.to(self._encoder_states.device)]
        if _is_full_attention_cache(self._cache) and len(rows) <= row_count:
            targets = index.new_tensor([target for target, source in enumerate(rows) if source != target])
            for layer in self._cache.layers:
                layer.move_rows(index[targets], targets, len(rows))
        elif self._cache is not None:
            self._cache.reorder_cache(index)

    def _truncate_rows(self, drop_counts: torch.Tensor) -> None:
        """Remove `drop_counts` tokens from the end of each row, and right-align the rows again."""
        if self._encoder_states is not None:
            self.input_ids, self._cache = self.input_ids[:, : -int(drop_counts[0])], None
            return
        width = self.input_ids.shape[1]
        new_width = int((self._attention_mask.sum(-1) - drop_counts).max())
        source_columns = (
            torch.arange(width - new_width, width, device=drop_counts.device) - drop_counts[:, None]
        )
        is_in_bounds, source_columns = source_columns >= 0, source_columns.clamp(min=0)
        self.input_ids = self.input_ids.gather(1, source_columns)
        self._attention_mask = self._attention_mask.gather(1, source_columns) * is_in_bounds
        if not _is_full_attention_cache(self._cache):
            # This cache type cannot be rolled back, so the next step recomputes it.
            self._cache = None
            return
        self._gather_cache(source_columns[:, :-1])

    def _gather_cache(self, positions: torch.Tensor) -> None:
        """Rebuild the cache so that column j of row i is that row's former column `positions[i, j]`."""
        # One layer at a time, so that the whole cache is never in memory twice.
        for layer, (keys, values, *_) in zip(self._cache.layers, self._cache, strict=True):
            layer.reset()
            layer.update(_gather_positions(keys, positions), _gather_positions(values, positions))


def _gather_positions(states: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    _, head_count, _, head_dim = states.shape
    return states.gather(
        2, positions.to(states.device)[:, None, :, None].expand(-1, head_count, -1, head_dim)
    )
