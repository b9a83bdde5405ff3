"""What is known about each point of a sensitivity curve, relative to the curve's maximum.

A point is `equivalent` if it is shown to lose less than the tolerance, and otherwise `worse` if it
is shown to lose more than half of it. The overlap lets enough runs determine any point.
"""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy.special import stdtrit

from tuner.analysis.intervals import CONFIDENCE_LEVEL, PooledVariance

EQUIVALENT, WORSE, UNDETERMINED = "equivalent", "worse", "undetermined"
MAX_POOLED_POINTS = 30  # the number of pairs is quadratic in the number of points
MIN_INTERIM_TEST_COUNT = 4  # at 3, 6, 12 and 24 seeds


def _select_conclusions(is_equivalent: np.ndarray, is_worse: np.ndarray) -> list[str]:
    return np.select([is_equivalent, is_worse], [EQUIVALENT, WORSE], UNDETERMINED).tolist()


def conclude_from_posterior(samples: np.ndarray, tolerance: float) -> list[str]:
    """Return the conclusion for each point of sampled curves, [samples, points]."""
    losses = samples.max(1, keepdims=True) - samples
    low, high = np.quantile(losses, [1 - CONFIDENCE_LEVEL, CONFIDENCE_LEVEL], axis=0)
    return _select_conclusions(high < tolerance, low > tolerance / 2)


class PairedComparison:
    """One-sided t tests between all points of a measured curve, paired by seed.

    A sweep may double a point's seeds until it is determined. The error rate is therefore divided
    among the seed counts at which it tests, which keeps the tests valid under that stopping rule.

    Args:
        scores: Each point's scores, in the order of the shared seeds. Each has at least two.
        tolerance: The loss that is acceptable.
        resolution: The smallest possible difference between two scores.
    """

    def __init__(self, scores: Sequence[np.ndarray], tolerance: float, resolution: float) -> None:
        self.seed_counts = counts = np.array(list(map(len, scores)))
        padded = np.full((len(scores), counts.max()), np.nan)
        padded[np.arange(counts.max()) < counts[:, None]] = np.concatenate(scores)
        differences = padded[None] - padded[:, None]  # [i, j, seed] is how much i loses against j
        indices = range(0, len(scores), len(scores) // MAX_POOLED_POINTS + 1)
        self.pair_counts = np.minimum.outer(counts, counts)
        pooled = PooledVariance.from_samples(
            (differences[i, j, : self.pair_counts[i, j]] for i, j in combinations(indices, 2)),
            len(scores) - 1,
        )
        degrees = self.pair_counts - 1 + pooled.degrees_of_freedom
        squares = np.nanvar(differences, 2) * self.pair_counts
        variances = (squares + pooled.variance * pooled.degrees_of_freedom) / degrees
        # Discrete scores can agree on a few seeds by chance.
        errors = np.sqrt(variances.clip(resolution**2) / self.pair_counts)
        interim_test_count = max(MIN_INTERIM_TEST_COUNT, int(np.log2(counts.max())))
        error_rate = (1 - CONFIDENCE_LEVEL) / interim_test_count
        self.losses = np.nanmean(differences, 2)
        # One significant loss suffices, so it has a Bonferroni correction. Equivalence needs all
        # of its tests to pass, and so has none.
        lows = self.losses - errors * stdtrit(degrees, 1 - error_rate / max(1, len(scores) - 1))
        self.is_worse = (lows > tolerance / 2).any(1)
        self.highs = self.losses + errors * stdtrit(degrees, 1 - error_rate)
        self.highs[:, self.is_worse] = -np.inf  # a worse point is not the maximum
        np.fill_diagonal(self.highs, -np.inf)
        self.conclusions = _select_conclusions(self.highs.max(1) < tolerance, self.is_worse)

    def plan_seed_counts(self, max_seed_count: int) -> list[int]:
        """Return the next seed counts: doubled for undetermined points and those above them."""
        counts = self.seed_counts.copy()
        for index in np.flatnonzero(np.array(self.conclusions) == UNDETERMINED):
            losses = np.where(np.isfinite(self.highs[index]), self.losses[index], -np.inf)
            for other in (self.highs[index].argmax(), losses.argmax()):
                count = min(2 * self.pair_counts[index, other], max_seed_count)
                counts[[index, other]] = counts[[index, other]].clip(count)
        return counts.tolist()
