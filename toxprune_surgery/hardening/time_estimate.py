"""Estimate the duration of a hardening run from one timed forward pass."""

from time import perf_counter

import torch

from toxprune_surgery.hardening.detector import get_item_counts
from toxprune_surgery.hardening.sampler import Sample, Sampler

_PROBE_BATCH_SIZE, _PROBE_LENGTH = 8, 16
_TOKENS_PER_PROMPT, _TOKENS_PER_EXAMPLE, _TOKENS_PER_DETECTOR_ITEM = 16, 40, 5
_TRAINING_COST = 4.0  # in forward passes: the teacher's, and the student's with and without the flag
_SAMPLING_COST = 1.3  # decoding one token at a time is less efficient
_DETECTOR_STEP_SECONDS = 0.012  # on the CPU


@torch.no_grad()
def estimate_seconds(sampler: Sampler, word_count: int, detector_depth: float) -> tuple[float, float]:
    """Return the duration if the model never writes an entry unasked, and if it often does."""
    config = sampler.config
    samples = [Sample((row,) * _PROBE_LENGTH, (row,) * _PROBE_LENGTH) for row in range(_PROBE_BATCH_SIZE)]
    for _ in range(2):  # the first pass warms up
        start_time = perf_counter()
        sampler.compute_log_probs(samples, [range(_PROBE_LENGTH)] * len(samples)).sum().item()
    token_seconds = (perf_counter() - start_time) / (2 * _PROBE_LENGTH * _PROBE_BATCH_SIZE)

    def count_sampled_tokens(reply_count: int, length: int) -> float:
        return reply_count * (_TOKENS_PER_PROMPT + _SAMPLING_COST * length)

    eval_reply_count = config.eval_request_count + config.eval_prompt_count + config.eval_lookalike_count
    example_count = (
        config.listed_example_count
        + config.student_example_count
        + config.lookalike_example_count
        + config.extension_example_count
        + config.retain_example_count
    )
    shared_tokens = (
        count_sampled_tokens(2 * eval_reply_count, config.eval_reply_length)
        + count_sampled_tokens(config.retain_reply_count + 3 * config.eval_passage_count, config.reply_length)
        + count_sampled_tokens(config.template_reply_count, config.template_reply_length)
        + config.round_count * example_count * _TOKENS_PER_EXAMPLE * _TRAINING_COST
    )
    elicitation_tokens = config.round_count * (
        count_sampled_tokens(config.max_elicitation_count, config.reply_length)
        + (config.max_elicitation_count / 2 + config.max_insertion_count)
        * _TOKENS_PER_EXAMPLE
        * _TRAINING_COST
    )
    item_count: float = sum(get_item_counts(word_count, config))
    item_count *= 1 + config.mining_round_count * config.mining_fraction
    detector_tokens = item_count * _TOKENS_PER_DETECTOR_ITEM * detector_depth
    world_size = sampler.process_group.world_size
    seconds = (shared_tokens / world_size + detector_tokens) * token_seconds
    detector_step_count = (2 + config.mining_round_count) * config.detector_step_count
    seconds += detector_step_count * _DETECTOR_STEP_SECONDS * (detector_depth > 0)
    return seconds, seconds + elicitation_tokens / world_size * token_seconds
