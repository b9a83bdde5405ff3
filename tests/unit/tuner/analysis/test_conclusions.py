"""The conclusions about the points of a curve."""

import numpy as np
import pytest

from tuner.analysis.conclusions import PairedComparison, conclude_from_posterior


def test_posterior_conclusions_follow_the_tolerance():
    noise = np.random.default_rng(0).normal(size=(2000, 4)) * [1e-4, 1e-4, 1e-4, 0.002]
    samples = np.array([0.9, 0.893, 0.88, 0.8925]) + noise
    expected = ["equivalent", "equivalent", "worse", "undetermined"]
    assert conclude_from_posterior(samples, 0.01) == expected


def test_shared_seed_effects_cancel():
    seed_effects = np.array([0.05, -0.03, 0.0])
    scores = [0.9 + seed_effects, 0.899 + seed_effects, 0.85 + seed_effects]
    assert PairedComparison(scores, 0.01, 0.001).conclusions == [
        "equivalent",
        "equivalent",
        "worse",
    ]


def test_identical_scores_on_a_small_validation_set_show_nothing():
    assert set(PairedComparison([np.full(3, 0.9)] * 3, 0.01, 1 / 20).conclusions) == {
        "undetermined"
    }


def test_only_undetermined_points_and_higher_ones_get_more_seeds():
    noise = np.array([0.006, -0.006, 0.0])
    comparison = PairedComparison([0.9 + noise, 0.895 - noise, 0.7 + noise], 0.01, 0.001)
    assert comparison.plan_seed_counts(24) == [6, 6, 3]
    assert comparison.plan_seed_counts(4) == [4, 4, 3]


@pytest.mark.parametrize(("loss", "wrong"), [(0.0101, "equivalent"), (0.0049, "worse")])
def test_error_rate_holds_at_the_boundary_under_adaptive_stopping(loss, wrong):
    rng, error_count, repeat_count = np.random.default_rng(0), 0, 300
    for _ in range(repeat_count):
        scores = np.array([[0.9], [0.9 - loss], [0.85]]) + rng.normal(0, 0.004, (3, 24))
        counts, next_counts = None, [3, 3, 3]
        while counts != next_counts:
            counts = next_counts
            rows = [row[:count] for row, count in zip(scores, counts, strict=True)]
            comparison = PairedComparison(rows, 0.01, 0.001)
            next_counts = comparison.plan_seed_counts(24)
        error_count += comparison.conclusions[1] == wrong
    assert 0 < error_count < 0.05 * repeat_count
