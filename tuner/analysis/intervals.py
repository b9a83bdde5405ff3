"""Confidence intervals that account for the variance over seeds and over evaluation images."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.special import chdtri, stdtrit

from tuner.storage.run_store import Run

CONFIDENCE_LEVEL = 0.95  # for final accuracies and for differences
BAND_CONFIDENCE_LEVEL = 0.9  # for sensitivity curves and importance
MAX_POOLED_DEGREES_OF_FREEDOM = 4  # contributed by the other points of a curve or an ablation


class Estimate(NamedTuple):
    """A mean and the bounds of its confidence interval. The bounds are NaN if it has none."""

    mean: float
    low: float
    high: float

    def describe_difference(self, positive_label: str, negative_label: str) -> str:
        """Return the `verdict` cell of a difference: the label of its sign, if significant."""
        if np.isnan(self.low):
            return "one seed cannot tell"
        return (
            positive_label
            if self.low > 0
            else negative_label
            if self.high < 0
            else "not distinguishable"
        )


class PooledVariance(NamedTuple):
    """The typical variance between seeds, and its weight in degrees of freedom."""

    variance: float = 0
    degrees_of_freedom: int = 0

    @classmethod
    def from_samples(cls, samples: Iterable[np.ndarray], point_count: int) -> Self:
        """Pool the variances of `samples`, which come from `point_count` independent points.

        The median keeps one point that collapsed on a seed from widening every other interval.
        """
        # The chi-squared median makes each sample variance median-unbiased.
        variances = [
            sample.var(ddof=1) * (len(sample) - 1) / chdtri(len(sample) - 1, 0.5)
            for sample in samples
            if len(sample) > 1 and np.isfinite(sample).all()
        ]
        weight = min(point_count - 1, MAX_POOLED_DEGREES_OF_FREEDOM)
        return cls(float(np.median(variances)), weight) if variances else cls()

    def compute_variance_of_mean(self, values: np.ndarray) -> tuple[float, int]:
        """Return the variance of the mean of `values`, and its degrees of freedom.

        The sample variance is shrunk toward the pooled one, because three seeds alone give
        intervals that are very wide, or very narrow by chance.
        """
        degrees_of_freedom = len(values) - 1 + self.degrees_of_freedom
        sum_of_squares = values.var() * len(values) + self.variance * self.degrees_of_freedom
        return sum_of_squares / degrees_of_freedom / len(values), degrees_of_freedom


NO_POOLING = PooledVariance()


def _compute_half_width(variance: float, degrees_of_freedom: float, level: float) -> float:
    return float(stdtrit(degrees_of_freedom, (1 + level) / 2) * variance**0.5)


def estimate_over_seeds(values: np.ndarray, level: float, pooled: PooledVariance) -> Estimate:
    """Return the mean of `values`, [seeds], with Student's t interval at confidence `level`.

    `pooled` stabilizes the variance. With one seed, the bounds are NaN.
    """
    mean, half_width = float(values.mean()), np.nan
    if len(values) > 1:
        half_width = _compute_half_width(*pooled.compute_variance_of_mean(values), level)
    return Estimate(mean, mean - half_width, mean + half_width)


def stack_correct_masks(runs: Sequence[Run]) -> np.ndarray:
    """Return [seeds, images], sorted by seed, with 1 where a run classified an image correctly.

    The images are the test set, or else the validation set. Without labels, the result is empty.
    """
    sorted_runs = sorted(runs, key=lambda run: run.config.seed)
    masks = [run.test_correct_mask or run.val_correct_mask or b"" for run in sorted_runs]
    return np.array([np.frombuffer(mask, np.uint8) for mask in masks], float)


def estimate_mean(
    values: np.ndarray, level: float = CONFIDENCE_LEVEL, pooled: PooledVariance = NO_POOLING
) -> Estimate:
    """Return the mean of `values`, with a confidence interval over both seeds and images.

    The variances of the two marginal means are added, with Satterthwaite's degrees of freedom.
    With one seed, the interval accounts for the images only.

    Args:
        values: Correct masks, [seeds, images], or a difference of two for a paired comparison.
        level: The confidence level.
        pooled: The pooled variance between seeds.
    """
    marginals = ((pooled, values.mean(1)), (NO_POOLING, values.mean(0)))
    components = [
        prior.compute_variance_of_mean(means) for prior, means in marginals if len(means) > 1
    ]
    variances, component_degrees = np.array(components).reshape(-1, 2).T
    mean, half_width = float(values.mean()), 0.0
    if variances.any():
        degrees_of_freedom = variances.sum() ** 2 / (variances**2 / component_degrees).sum()
        half_width = _compute_half_width(variances.sum(), degrees_of_freedom, level)
    # Identical outcomes have zero variance, so the Clopper-Pearson bound for no errors is a floor.
    half_width = max(half_width, 1 - ((1 - CONFIDENCE_LEVEL) / 2) ** (1 / values.shape[1]))
    return Estimate(mean, mean - half_width, mean + half_width)


def estimate_accuracy(runs: Sequence[Run]) -> Estimate:
    """Return the mean accuracy of `runs`, with its confidence interval clipped to [0, 1]."""
    mean, low, high = estimate_mean(stack_correct_masks(runs))
    return Estimate(mean, max(low, 0.0), min(high, 1.0))
