"""Scores that need no target labels."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from trainables.config import Config, LabelFreeScoring, RunOptions
from trainables.training import label_free
from trainables.training.loop import train

CLASS_COUNT = 10
BALANCED = torch.arange(500) % CLASS_COUNT
LONG_TAILED = torch.arange(CLASS_COUNT).repeat_interleave(torch.logspace(2.3, 0.8, 10).long())


def compute_components(predictions, clusters, confidences=8):
    """Return the components of a model whose features form `clusters`."""
    noise = torch.randn(len(clusters), CLASS_COUNT, generator=torch.Generator().manual_seed(0))
    probabilities = (confidences * F.one_hot(predictions, CLASS_COUNT).float()).softmax(1)
    components = label_free.compute_components(
        probabilities, F.one_hot(clusters, CLASS_COUNT) + noise / 8
    )
    return {name: value.item() for name, value in components.items()} | {"source_accuracy": 0.98}


def compute_score(predictions, clusters, labels):
    """Return the score under a calibration that found the class frequencies of `labels`."""
    scoring = LabelFreeScoring(reference_diversity=compute_components(labels, labels)["diversity"])
    return label_free.compute_score(compute_components(predictions, clusters), CLASS_COUNT, scoring)


def test_single_predicted_class_scores_zero():
    assert compute_score(0 * BALANCED, 0 * BALANCED, BALANCED) == 0


@pytest.mark.parametrize("merged_fraction", [0.4, 0.8])
def test_merged_classes_lose_to_a_noisier_model_that_keeps_them(merged_fraction):
    """Self-training pulls the merged images into clean clusters, so neighbors always agree."""
    indices = torch.arange(len(BALANCED))
    merged = torch.where(indices < merged_fraction * len(BALANCED), 3, BALANCED)
    noisy = torch.where(indices % 11 == 0, BALANCED.roll(1), BALANCED)
    assert compute_components(merged, merged)["neighbour_agreement"] > 0.98
    assert compute_score(merged, merged, BALANCED) < compute_score(noisy, BALANCED, BALANCED)


@pytest.mark.parametrize("labels", [BALANCED % 2, BALANCED % 3, LONG_TAILED, BALANCED])
def test_correct_model_has_full_score_for_any_class_distribution(labels):
    assert compute_score(labels, labels, labels) == pytest.approx(0.98, abs=0.04)


def test_uniform_predictions_on_a_long_tailed_target_score_lower():
    uniform = torch.arange(len(LONG_TAILED)) * CLASS_COUNT // len(LONG_TAILED)
    assert compute_score(uniform, LONG_TAILED, LONG_TAILED) < 0.7


@pytest.mark.parametrize("class_count", [2, 10])
def test_neighbor_kappa_is_near_zero_for_unrelated_predictions(class_count):
    predictions = torch.randint(class_count, (500,), generator=torch.Generator().manual_seed(0))
    components = compute_components(predictions, BALANCED)
    assert components["neighbour_agreement"] == pytest.approx(1 / class_count, abs=0.03)
    assert components["neighbour_kappa"] < 0.1


def test_confident_diversity_ignores_the_uncertain_half():
    is_confident = torch.arange(500) < 300
    predictions = torch.where(is_confident, BALANCED % 2, BALANCED)
    components = compute_components(predictions, BALANCED, (1 + 7 * is_confident)[:, None])
    assert CLASS_COUNT ** components["confident_diversity"] == pytest.approx(2)


@pytest.mark.parametrize(("size", "expected_score"), [(3, 0.98), (50, 0.98), (100, 0.99)])
def test_one_source_error_costs_at_most_2_percent(size, expected_score):
    components = {"diversity": 1, "neighbour_kappa": 1, "source_accuracy": 1 - 1 / size}
    score = label_free.compute_score(components, CLASS_COUNT, LabelFreeScoring(), size)
    assert score == pytest.approx(expected_score)


def test_version_1_keeps_the_released_formula():
    components = {"diversity": 0.4, "source_accuracy": 0.9, "neighbour_agreement": 0.7}
    score = label_free.compute_score(components, CLASS_COUNT, LabelFreeScoring(version=1))
    assert score == pytest.approx(0.8 * 0.8)


@given(st.integers(1, 30), st.integers(2, 12), st.sampled_from([0, 1, 100]), st.integers(0, 99))
def test_every_score_lies_between_0_and_1(image_count, class_count, scale, seed):
    torch.manual_seed(seed)
    probabilities = (scale * torch.randn(image_count, class_count)).softmax(1)
    tensors = label_free.compute_components(probabilities, scale * torch.randn(image_count, 5))
    components = {name: value.item() for name, value in tensors.items()}
    score = label_free.compute_score(components, class_count, LabelFreeScoring(2, seed / 99))
    assert all(-1e-6 <= value <= 1 + 1e-6 for value in (*components.values(), score))


@pytest.mark.skipif(torch.cuda.is_available(), reason="only a CPU is deterministic")
def test_score_does_not_depend_on_target_labels(demo):
    def compute_curve(data):
        config = Config.parse({"method": "uarn", "steps": 3, "batch_size": 16, "image_size": 20})
        return [
            result.scores["label_free"]
            for result in train(config, data, RunOptions(label_free=True))
        ]

    empty = demo.test[np.zeros(0, int)]
    assert compute_curve(demo) == compute_curve(replace(demo, validation=empty, test=empty))


def test_frozen_score_prefers_clusters_that_get_the_nearest_source_class():
    class_means, labels = torch.eye(4) - 0.25, torch.arange(60) % 4
    noise = 0.05 * torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
    features = class_means[labels] + noise + 3  # a domain shift
    scores = []
    for predicted in (labels, torch.tensor([1, 0, 2, 3])[labels]):
        components = label_free.compute_frozen_components(
            torch.eye(4)[predicted], features, class_means
        )
        values = {name: value.item() for name, value in components.items()}
        assert values["neighbour_kappa"] == pytest.approx(1)
        scores.append(label_free.compute_score(values, 4, LabelFreeScoring()))
    assert scores == pytest.approx([1, (1 / 3) ** 0.5], abs=0.02)
