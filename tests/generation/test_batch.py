from functools import cache
from random import Random

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from toxprune_surgery.generation.batch import DecodingBatch
from toxprune_surgery.generation.kv_cache import order_kept_rows
from toxprune_surgery.generation.prefix_tree import PrefixTree


@pytest.mark.parametrize(
    "model_settings",
    [
        *({"model_type": name} for name in ("llama", "gpt2", "opt")),
        {"model_type": "gptj", "rotary_dim": 4},
        {"model_type": "falcon", "alibi": True},
        {"model_type": "mistral", "sliding_window": 6},
    ],
)
@torch.inference_mode()
def test_shared_prefix_logits_match_unbatched_logits(model_settings):
    model = tiny.build_model(tiny.build_tokenizer(), **model_settings)
    prefix = list(range(40, 52))
    prompts = [[*prefix, 5, 6, 7, 8, 9], [*prefix, 9, 9], [*prefix, 3, 4, 5], [*prefix, 9, 9]]
    batch = DecodingBatch(model, prompts)
    for token in (20, 21):
        expected = torch.stack([model(torch.tensor([prompt])).logits[0, -1] for prompt in prompts])
        torch.testing.assert_close(batch.compute_next_logits(), expected, atol=1e-4, rtol=1e-4)
        batch.advance([0, 1, 2, 3], [token] * 4, [1] * 4)
        prompts = [[*prompt, token] for prompt in prompts]


@cache
def get_model():
    return tiny.build_model(tiny.build_tokenizer(), num_key_value_heads=1)


@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(40, 42), min_size=1, max_size=8), min_size=1, max_size=8))
def test_prefix_tree_computes_each_prefix_once_and_matches_unbatched_logits(prompts):
    prefixes = {tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))}
    assert len(PrefixTree(list(map(tuple, prompts))).token_ids) == len(prefixes)
    with pytest.MonkeyPatch.context() as patch, torch.inference_mode():
        patch.setattr("toxprune_surgery.generation.prefix_tree._CPU_CHUNK_LENGTH", 3)
        expected = torch.stack([get_model()(torch.tensor([prompt])).logits[0, -1] for prompt in prompts])
        logits = DecodingBatch(get_model(), prompts).compute_next_logits()
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@torch.inference_mode()
def test_prefill_reads_no_padding_and_no_repeated_prefix():
    prompts, token_counts = [[1, 2, 3, 4, 5, 9], [1, 2, 3, 6, 9], [7, 8, 9], [7, 8, 8, 9]], []
    with (
        get_model()
        .get_input_embeddings()
        .register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].numel()))
    ):
        DecodingBatch(get_model(), prompts).compute_next_logits()
    assert token_counts == [9, 4]


@given(st.sets(st.integers(0, 20)))
def test_order_kept_rows_moves_only_the_last_rows(rows):
    ordered_rows = order_kept_rows(sorted(rows))
    assert sorted(ordered_rows) == sorted(rows)
    assert all(ordered_rows[row] == row for row in rows if row < len(rows))


@pytest.mark.parametrize("order_rows", [order_kept_rows, list])
@torch.inference_mode()
def test_buffered_cache_matches_uncached_logits_as_rows_finish_and_backtrack(order_rows):
    model, rng = tiny.build_model(tiny.build_tokenizer(), num_key_value_heads=1), Random(0)
    prompts = [[40 + row % 5] * (1 + row % 5) for row in range(7)]
    batch = DecodingBatch(model, prompts)
    for step in range(30):
        expected = torch.stack([model(torch.tensor([prompt])).logits[0, -1] for prompt in prompts])
        torch.testing.assert_close(batch.compute_next_logits(), expected, atol=1e-4, rtol=1e-4)
        finished_row = rng.randrange(len(prompts)) if step in (0, 1, 5, 22, 26) else None
        rows = order_rows([row for row in range(len(prompts)) if row != finished_row])
        tokens = [rng.randrange(200) for _ in prompts]
        changes = [-2 if step == 25 and row == 0 else 1 for row in rows]
        batch.advance(rows, tokens, changes)
        prompts = [
            [*prompts[row], tokens[row]] if change == 1 else prompts[row][:change]
            for row, change in zip(rows, changes, strict=True)
        ]
