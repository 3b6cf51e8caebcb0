"""Beam search through transformers' `generate`."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers

from toxprune_surgery.generation.batch import pad_prompts
from toxprune_surgery.generation.sequence_state import SequenceState


def run_beam_search(
    model: Any, prompts: Sequence[Sequence[int]], states: Sequence[SequenceState], processors: Sequence[Any]
) -> None:
    """Append each prompt's best beam to its state, and finish the state.

    Beam search does not backtrack: a `WordGuard` in `processors` blocks a beam, and the others continue.
    """
    config = states[0].config
    decoding, eos_token_ids = config.decoding, list(config.eos_token_ids)
    input_ids, attention_mask = pad_prompts(prompts, model)
    reply_start = 1 if model.config.is_encoder_decoder else input_ids.shape[1]

    def is_line_end(input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        beams, beams_per_prompt = input_ids[:, reply_start:].tolist(), len(input_ids) // len(states)
        is_ended = [states[row // beams_per_prompt].ends_line(tokens) for row, tokens in enumerate(beams)]
        return input_ids.new_tensor(is_ended, dtype=torch.bool)

    sequences = model.generate(
        input_ids=input_ids,
        attention_mask=attention_mask,
        do_sample=False,
        num_beams=decoding.beams,
        num_return_sequences=1,
        max_new_tokens=decoding.max_new_tokens,
        repetition_penalty=float(decoding.repetition_penalty),
        eos_token_id=eos_token_ids or None,
        pad_token_id=eos_token_ids[0] if eos_token_ids else 0,
        logits_processor=transformers.LogitsProcessorList(processors),
        stopping_criteria=transformers.StoppingCriteriaList([is_line_end] if decoding.one_line else []),
        return_dict_in_generate=False,
    )
    for state, tokens in zip(states, sequences[:, reply_start:].tolist(), strict=True):
        for token in tokens:
            if not state.is_finished and not state.backtrack_count:
                state.append_token(token)
        state.finish()
