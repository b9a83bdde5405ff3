"""The training loop: reproducibility, evaluation steps and divergence."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.training import requires_determinism, run_training, shrink_splits

from trainables.config import Config, RunOptions
from trainables.registry import METHODS
from trainables.training.loop import train


@pytest.fixture
def data(demo):
    return shrink_splits(demo)


@requires_determinism
def test_weights_depend_on_the_seed_but_not_on_earlier_runs_or_evaluations(data):
    expected = run_training(data, augment=1, steps=11)[-1].weights
    assert run_training(data, augment=1, steps=11, seed=1)[-1].weights != expected
    options = RunOptions(rungs=(1, 6), evaluate_test=True, return_weights=True)
    assert run_training(data, options, augment=1, steps=11)[-1].weights == expected


@requires_determinism
def test_weights_do_not_depend_on_held_out_images_or_labels(data):
    blank = replace(data.test, images=0 * data.test.images, labels=np.roll(data.test.labels, 7))
    altered = replace(data, validation=blank, test=blank, source_validation=blank)
    assert run_training(altered, tau=0)[-1].weights == run_training(data, tau=0)[-1].weights


def test_thread_count_is_restored_after_each_result(data):
    config = Config.parse({"method": "source-only", "steps": 2, "batch_size": 2})
    results = train(config, data, RunOptions(threads=1))
    next(results)
    torch.set_num_threads(2)  # as an interleaved run would
    next(results)
    assert torch.get_num_threads() == 1


def test_test_set_is_evaluated_only_on_request_and_at_the_last_step(data):
    assert run_training(replace(data, test=None), steps=1)[-1].test_correct_mask is None
    *earlier, last = run_training(data, RunOptions(evaluate_test=True), steps=3)
    assert [result.test_correct_mask for result in earlier] == [None, None]
    assert len(last.test_correct_mask) == len(data.test)


def test_run_is_evaluated_nine_times_and_at_each_rung(data):
    results = run_training(data, RunOptions(rungs=(3,)), method="source-only", steps=18)
    assert [result.step for result in results] == [2, 3, *range(4, 19, 2)]
    assert [result.step for result in run_training(data, steps=2)] == [1, 2]


@pytest.mark.parametrize("method", METHODS)
def test_diverged_run_stops_early_without_scores(data, method):
    last = run_training(data, method=method, lr=1e6, steps=90)[-1]
    assert last.diverged
    assert last.step < 90
    assert "val_accuracy" not in last.scores
    assert last.weights is None
