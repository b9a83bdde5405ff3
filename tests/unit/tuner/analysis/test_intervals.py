"""Confidence intervals over seeds and images."""

import numpy as np
import pytest

from tuner.analysis import intervals


@pytest.mark.parametrize("seed_std", [0, 0.03])
def test_estimate_mean_has_nominal_coverage(seed_std):
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(1000):
        accuracies = rng.normal(0.8, seed_std, (3, 1))
        _, low, high = intervals.estimate_mean((rng.random(500) < accuracies).astype(float))
        is_covered.append(low <= 0.8 <= high)
    assert 0.92 < np.mean(is_covered) < 0.99


def test_estimate_mean_uses_clopper_pearson_bound_without_errors():
    assert intervals.estimate_mean(np.ones((3, 10))).low == pytest.approx(0.6915, abs=1e-4)


def test_estimate_mean_with_one_seed_covers_images_only():
    estimate = intervals.estimate_mean(np.array([[0.0, 1.0] * 100]))
    assert estimate == pytest.approx((0.5, 0.43, 0.57), abs=0.001)
