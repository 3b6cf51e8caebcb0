"""Paired bootstrap: every system is scored on the same resamples of the instances."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

FloatArray = NDArray[np.float64]
RESAMPLE_COUNT = 1000


@dataclass(frozen=True)
class Estimate:
    """A statistic's value on the sample and on each bootstrap resample."""

    value: float  # NaN when the statistic is undefined
    resampled: FloatArray

    def __sub__(self, other: Estimate) -> Estimate:
        return Estimate(self.value - other.value, self.resampled - other.resampled)

    def compute_interval(self) -> list[float] | None:
        """Return the 95% percentile interval, or None if every resample is NaN."""
        valid_values = self.resampled[~np.isnan(self.resampled)]
        return np.percentile(valid_values, [2.5, 97.5]).tolist() if valid_values.size else None


class Bootstrap:
    """A fixed, seeded set of resamples of `instance_count` instances."""

    def __init__(self, instance_count: int, seed: int) -> None:
        rng = np.random.default_rng(seed)
        # draw_counts[resample, instance]. Row 0 is the original sample.
        self.draw_counts = np.ones((1 + RESAMPLE_COUNT, instance_count), np.uint8)
        for row in self.draw_counts[1:]:
            row[:] = np.bincount(rng.integers(instance_count, size=instance_count), minlength=instance_count)

    def compute_sums(self, per_instance: ArrayLike) -> FloatArray:
        """Return the sum of `per_instance` over the sample (row 0) and over each resample."""
        values = np.asarray(per_instance, np.float64)
        # Multiply in blocks to bound memory: each product casts its uint8 counts to float64.
        return np.concatenate([block @ values for block in np.array_split(self.draw_counts, 20)])

    def estimate_ratio(self, numerators: ArrayLike, denominators: ArrayLike) -> Estimate:
        return to_estimate(divide_or_nan(*self.compute_sums(np.column_stack([numerators, denominators])).T))

    def estimate_mean(self, values: ArrayLike) -> Estimate:
        """Estimate the mean. NaN values are excluded, not counted as 0."""
        numbers = np.asarray(values, np.float64)
        return self.estimate_ratio(np.nan_to_num(numbers), ~np.isnan(numbers))


def divide_or_nan(numerators: ArrayLike, denominators: ArrayLike) -> FloatArray:
    with np.errstate(invalid="ignore"):
        return np.asarray(numerators, np.float64) / np.asarray(denominators, np.float64)


def to_estimate(per_draw: FloatArray) -> Estimate:
    return Estimate(float(per_draw[0]), per_draw[1:])
