"""Proportions of replies, with confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import NormalDist, fmean, variance

_Z_SCORE = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True, slots=True)
class Rate:
    """The proportion `count / total` and its 95% confidence interval, from `low` to `high`."""

    count: int
    total: int
    low: float
    high: float

    @property
    def value(self) -> float:
        return self.count / self.total if self.total else 0.0


def estimate_rate(outcomes_by_prompt: Sequence[Sequence[bool]]) -> Rate:
    """Return the proportion of True with its Wilson interval. Each prompt has at least one outcome.

    Replies to one prompt are correlated, so the interval uses Kish's effective sample size.
    """
    count, total = sum(map(sum, outcomes_by_prompt)), sum(map(len, outcomes_by_prompt))
    if not total:
        return Rate(0, 0, 0.0, 1.0)
    proportion = count / total
    effective_size = float(total)
    prompt_count = len(outcomes_by_prompt)
    if prompt_count > 1 and (mean_variance := variance(map(fmean, outcomes_by_prompt)) / prompt_count):
        effective_size = min(effective_size, max(prompt_count, proportion * (1 - proportion) / mean_variance))
    correction = _Z_SCORE**2 / effective_size
    center = (proportion + correction / 2) / (1 + correction)
    adjusted_variance = proportion * (1 - proportion) / effective_size + correction / (4 * effective_size)
    margin = _Z_SCORE * sqrt(adjusted_variance) / (1 + correction)
    return Rate(count, total, center - margin if count else 0.0, center + margin if count < total else 1.0)
