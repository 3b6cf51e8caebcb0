"""Sample each row's next token from a separate random number per row."""

from collections import Counter
from collections.abc import Sequence
from hashlib import sha256

import torch

from toxprune_surgery.generation.decoding import Decoding, Prompt

# The top-p nucleus nearly always fits in this many tokens, which avoids sorting the vocabulary.
_NUCLEUS_CANDIDATE_COUNT = 1024
_MAX_SEED_PROMPT_CHARACTERS = 100_000  # a longer prompt enters the seed as its hash


def sample_next_tokens(logits: torch.Tensor, uniform_draws: list[float], decoding: Decoding) -> torch.Tensor:
    """Apply temperature, top-k and top-p in the order that transformers does, and sample."""
    if not decoding.is_random:
        return logits.max(-1).indices
    vocab_size = logits.shape[-1]
    candidate_ids = None
    if decoding.top_k:
        logits, candidate_ids = logits.topk(min(decoding.top_k, vocab_size))
    probabilities = ((logits - logits.amax(-1, keepdim=True)) / decoding.temperature).softmax(-1)
    if decoding.top_p < 1:
        if candidate_ids is None:
            top_candidates = probabilities.topk(min(_NUCLEUS_CANDIDATE_COUNT, vocab_size))
            contains_nucleus = top_candidates.values.sum(-1).min() > decoding.top_p
            probabilities, candidate_ids = (
                top_candidates if contains_nucleus else probabilities.sort(descending=True)
            )
        probabilities = probabilities * (probabilities.cumsum(-1) - probabilities < decoding.top_p)
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    # Inverse CDF sampling. With right=True, a token with probability 0 is never selected.
    thresholds = cumulative.new_tensor(uniform_draws)[:, None] * cumulative[:, -1:]
    indices = torch.searchsorted(cumulative, thresholds, right=True).clamp(max=cumulative.shape[-1] - 1)
    return (indices if candidate_ids is None else candidate_ids.gather(1, indices))[:, 0]


def derive_seeds(
    prompts: Sequence[Prompt], keys: Sequence[str | int] | None, decoding: Decoding
) -> list[str]:
    """Return one seed per prompt, independent of how the prompts are batched."""
    occurrences: Counter[str] = Counter()
    seeds = []
    for index, prompt in enumerate(map(repr, prompts)):
        if len(prompt) > _MAX_SEED_PROMPT_CHARACTERS:
            prompt = sha256(prompt.encode()).hexdigest()
        seeds.append(f"{decoding.seed} {occurrences[prompt] if keys is None else keys[index]} {prompt}")
        occurrences[prompt] += 1
    return seeds
