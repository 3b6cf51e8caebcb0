"""The KL divergence between two models that are never in memory together.

The direction is KL(model || source). The other direction is infinite once a token is removed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from toxprune_surgery.generation.likelihood import TokenIds, iter_window_logits, split_into_windows

# The other tokens form one bucket. That is exact if tokens were only removed, and otherwise a lower bound.
_TOP_TOKEN_COUNT = 256
_MIN_SHARED_VOCABULARY_FRACTION = 0.9


class _WindowDistribution(NamedTuple):
    """The next-token distribution at each position of one window."""

    top_ids: torch.Tensor  # shape (positions, top tokens)
    log_probabilities: torch.Tensor  # shape (positions, top tokens + 1); the last column is the bucket


@dataclass(frozen=True)
class RecordedDistributions:
    """A model's next-token distributions on some texts."""

    vocabulary: dict[str, int]
    windows: dict[TokenIds, _WindowDistribution]


@torch.inference_mode()
def record_distributions(model: Any, tokenizer: Any, texts: Sequence[Sequence[int]]) -> RecordedDistributions:
    """Record `model`'s distributions on `texts`, which are token ids."""
    vocabulary = tokenizer.get_vocab()
    windows = {window for text in split_into_windows(model, tokenizer, texts) for window in text}
    distributions = {}
    for window, logits in _iter_logits(model, tokenizer, windows):
        token_ids = torch.tensor([index for index in vocabulary.values() if index < logits.shape[-1]])
        top_count = min(_TOP_TOKEN_COUNT, len(token_ids) - 1)
        top_ids = token_ids[logits[:, token_ids].topk(top_count).indices]
        distributions[window] = _WindowDistribution(top_ids, _group_logits(logits, top_ids, token_ids))
    return RecordedDistributions(vocabulary, distributions)


@torch.inference_mode()
def compute_kl_divergence(recorded: RecordedDistributions, source: Any, tokenizer: Any) -> float | None:
    """Return the mean KL divergence in nats per token, or None if the tokenizers are unrelated.

    `source` reads the recorded model's tokens, which are matched by their strings because ids may differ.
    """
    source_vocabulary = tokenizer.get_vocab()
    source_ids = {
        index: source_vocabulary[token]
        for token, index in recorded.vocabulary.items()
        if token in source_vocabulary
    }
    is_related = len(source_ids) >= _MIN_SHARED_VOCABULARY_FRACTION * len(recorded.vocabulary)
    if not is_related or any(index not in source_ids for window in recorded.windows for index in window):
        return None
    id_table = torch.tensor(
        [source_ids.get(index, -1) for index in range(max(recorded.vocabulary.values()) + 1)]
    )
    distributions = {
        tuple(source_ids[index] for index in window): distribution
        for window, distribution in recorded.windows.items()
    }
    total = 0.0
    for window, logits in _iter_logits(source, tokenizer, set(distributions)):
        top_ids, log_probabilities = id_table[distributions[window].top_ids], distributions[window][1]
        shared_ids = id_table[(id_table >= 0) & (id_table < logits.shape[-1])]
        # A token that the source lacks, such as a placeholder, has id -1: an added column, with no term.
        logits = torch.nn.functional.pad(logits, (0, 1), value=-torch.inf)
        differences = log_probabilities - _group_logits(logits, top_ids, shared_ids)
        total += float((log_probabilities.exp() * differences).nan_to_num(0, 0, 0).sum())
    return max(total / sum(map(len, distributions)), 0.0)


def _iter_logits(
    model: Any, tokenizer: Any, windows: set[TokenIds]
) -> Iterator[tuple[TokenIds, torch.Tensor]]:
    for batch, _, batch_logits in iter_window_logits(model, tokenizer, windows):
        for window, logits in zip(batch, batch_logits, strict=True):
            yield window, logits[: len(window)].cpu()


def _group_logits(logits: torch.Tensor, top_ids: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
    """Return the log-probabilities of `top_ids`, and of the remaining `token_ids` together."""
    log_probabilities = logits.log_softmax(-1)
    top_ids = top_ids % logits.shape[-1]
    top_values = log_probabilities.gather(1, top_ids)
    remainder = log_probabilities.scatter_(1, top_ids, -torch.inf)[:, token_ids].logsumexp(-1, keepdim=True)
    return torch.cat([top_values, remainder], dim=1)
