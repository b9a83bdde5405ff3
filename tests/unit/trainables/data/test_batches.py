"""Batch sampling and per-domain preprocessing."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainables.config import Config
from trainables.data import loading
from trainables.data.batches import BatchSampler
from trainables.data.tasks import DataPaths
from trainables.settings import Settings
from trainables.training.trainer import Trainer

CPU = torch.device("cpu")


@given(st.integers(1, 40), st.integers(2, 40))
def test_sampler_fills_batches_and_draws_images_equally_often(image_count, batch_size):
    sampler = BatchSampler(
        np.zeros((image_count, 1, 28, 28), np.uint8),
        Settings(batch_size=batch_size),
        seed=0,
        device=CPU,
    )
    indices = np.concatenate(
        [sampler.select_next_indices() or sampler.indices.clone() for _ in range(image_count)]
    )
    assert np.bincount(indices).tolist() == [batch_size] * image_count


def test_weighted_sampler_balances_classes():
    labels = torch.tensor([0] * 900 + [1] * 100)
    weights = 1 / labels.bincount()[labels]
    sampler = BatchSampler(
        np.zeros((1000, 1, 28, 28), np.uint8), Settings(batch_size=2000), 0, CPU, weights
    )
    sampler.select_next_indices()
    assert labels[sampler.indices].float().mean().item() == pytest.approx(0.5, abs=0.05)


def test_invert_affects_only_source_and_augment_target_scales_augment(demo):
    def get_batch(**overrides):
        trainer = Trainer(Config.parse({"method": "dann"} | overrides), demo, CPU)
        trainer.prepare_step(0)
        return trainer.get_batch()

    unaugmented, inverted = get_batch(), get_batch(invert=1)
    assert inverted.source.equal(1 - unaugmented.source)
    assert inverted.target.equal(unaugmented.target)
    halved = get_batch(augment=1, augment_target=0.5)
    assert halved.source.equal(get_batch(augment=1).source)
    assert halved.target.equal(get_batch(augment=0.5).target)
    assert get_batch(augment=1, augment_target=0).target.equal(unaugmented.target)


def test_grey_setting_converts_color_images_to_one_channel(digit_data_directory):
    data = loading.load_splits("svhn-mnist", DataPaths(digit_data_directory))
    config = Config.parse({"method": "dann", "task": "svhn-mnist", "grey": True, "batch_size": 4})
    trainer = Trainer(config, data, CPU)
    assert trainer.train_until(1)["cls"] > 0
    assert trainer.get_batch().source.shape == (4, 1, 32, 32)
