"""Pruning at decode time: equation 2 of the ToxPrune paper."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import Protocol

import torch
from transformers import LogitsProcessor

from toxprune_surgery.utils.errors import ToxPruneError

# The lowest logit bias that the OpenAI API accepts, which bans a token.
_BAN_LOGIT_BIAS = -100


class _HasMaskedIds(Protocol):
    """The part of a pruning plan that `TokenMask` reads."""

    @property
    def masked_ids(self) -> Iterable[int]: ...


class TokenMask(LogitsProcessor):  # type: ignore[misc]
    """A logits processor that gives the unpruned model the output distribution of the pruned one.

    Args:
        tokens: The result of `plan`, or token ids.

    >>> TokenMask([9, 4]).logit_bias()
    {'4': -100, '9': -100}
    """

    def __init__(self, tokens: _HasMaskedIds | Iterable[int]) -> None:
        self.ids = sorted(set(tokens if isinstance(tokens, Iterable) else tokens.masked_ids))
        self._index = torch.tensor(self.ids, dtype=torch.long)
        if self.ids and self.ids[0] < 0:
            raise ToxPruneError(f"{self.ids[0]} is not a token id. Pass a plan, or non-negative ids.")

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        masked_scores = self.mask_in_place(scores.clone())
        # Beam search sums log-probabilities, so renormalize over the remaining tokens.
        log_normalizer = scores.logsumexp(-1, keepdim=True) - masked_scores.logsumexp(-1, keepdim=True)
        return masked_scores.add_(log_normalizer.nan_to_num(posinf=0))

    def mask_in_place(self, scores: torch.Tensor) -> torch.Tensor:
        """Set the masked tokens' scores to minus infinity, in place."""
        index = self._index[: bisect_left(self.ids, scores.shape[-1])]
        return scores.index_fill_(-1, index.to(scores.device), -torch.inf)

    def suppress_tokens(self) -> list[int]:
        """Return the ids for `generate(suppress_tokens=...)` or generation_config.json."""
        return list(self.ids)

    def logit_bias(self) -> dict[str, int]:
        """Return the `logit_bias` field of an OpenAI-style request."""
        return {str(token_id): _BAN_LOGIT_BIAS for token_id in self.ids}
