"""`get_generation_context` reads private stack frames of transformers. These tests fail if those change."""

import pytest
import torch
from speakers import build_markov_model, get_tokenizer
from transformers import LogitsProcessor

from toxprune_surgery.guard.generation_context import get_generation_context

PROMPT_IDS = [5, 6, 5]
MAX_NEW_TOKENS = 6
MODES = ["greedy", "sampled", "beams", "prompt lookup", "assisted"]


def record_contexts(mode, **options):
    """Return the context and the length of `input_ids` at each logits processor call of one generate()."""
    tokenizer, calls = get_tokenizer("byte-level"), []
    model = build_markov_model(tokenizer, {None: {"h": 1}})
    options |= {
        "greedy": {},
        "sampled": {"do_sample": True},
        "beams": {"num_beams": 2},
        "prompt lookup": {"prompt_lookup_num_tokens": 3},
        "assisted": {"assistant_model": model},
    }[mode]

    class RecordingProcessor(LogitsProcessor):
        def __call__(self, input_ids, scores):
            calls.append((get_generation_context(), input_ids.shape[1]))
            return scores

    model.generate(
        torch.tensor([PROMPT_IDS]),
        max_new_tokens=MAX_NEW_TOKENS,
        pad_token_id=tokenizer.pad_token_id,
        logits_processor=[RecordingProcessor()],
        **options,
    )
    contexts, input_lengths = zip(*calls, strict=True)
    assert None not in contexts, "transformers renamed a decoding loop or its local variables"
    return contexts, input_lengths


@pytest.mark.parametrize("mode", MODES)
def test_context_has_prompt_length_and_max_length(mode):
    contexts, _ = record_contexts(mode)
    assert contexts[0].sequence_length == len(PROMPT_IDS)
    assert {context.max_length for context in contexts} == {len(PROMPT_IDS) + MAX_NEW_TOKENS}


@pytest.mark.parametrize("mode", MODES)
def test_context_identity_is_unique_per_generate_call(mode):
    (first_contexts, _), (second_contexts, _) = record_contexts(mode), record_contexts(mode)
    assert all(context.call_identity is first_contexts[0].call_identity for context in first_contexts)
    assert second_contexts[0].call_identity is not first_contexts[0].call_identity


def test_context_length_excludes_draft_tokens():
    contexts, input_lengths = record_contexts("assisted")
    assert any(
        context.sequence_length < length for context, length in zip(contexts, input_lengths, strict=True)
    )


@pytest.mark.parametrize("mode", MODES)
def test_context_has_no_max_length_with_other_stopping_criteria(mode):
    contexts, _ = record_contexts(mode, max_time=3600)
    assert {context.max_length for context in contexts} == {None}


def test_context_is_none_outside_generate():
    assert get_generation_context() is None
