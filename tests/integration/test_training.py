"""Runs that are long enough for each method to learn."""

from dataclasses import replace

import pytest
import torch
from support.training import CPU, run_training

from trainables.config import Config, RunOptions
from trainables.data import loading
from trainables.data.tasks import DataPaths
from trainables.registry import METHODS
from trainables.training.devices import resolve_precision, select_device
from trainables.training.trainer import Trainer


@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
@pytest.mark.parametrize("method", METHODS)
def test_method_learns_the_demo_task(demo, method, precision):
    if precision not in ("float32", resolve_precision("auto", select_device())):
        pytest.skip("emulated bfloat16 is up to ten times slower")
    settings = {"precision": precision, "steps": 120, "lr": 0.02, "batch_size": 16}
    last = run_training(demo, method=method, **settings)[-1]
    assert last.precision == precision
    assert last.scores["source_accuracy"] > 0.7
    assert last.scores["val_accuracy"] > 0.4


def test_sixth_order_attention_does_not_vanish_in_training(demo):
    config = Config.parse({"method": "htan", "lr": 0.03, "steps": 200, "batch_size": 32})
    trainer = Trainer(config, demo, CPU)
    trainer.train_until(200)
    network, attention = trainer.method.network, trainer.method.attention
    maps = network.pool(network.maps(trainer.target.get_augmented_batch()))
    weighted_terms = attention.compute_terms(maps) * attention.weigh.weight[0]
    std_by_order = weighted_terms.view(-1, 6, 16).sum(2).std(0)
    assert std_by_order[5] > std_by_order[0] / 50


@pytest.mark.parametrize(
    "overrides",
    [{"method": "htan"}, {"transform": "scale"}, {"backbone": "lenet", "image_size": 21}],
)
def test_color_source_trains_with_grayscale_target(digit_data_directory, overrides):
    data = loading.load_splits("svhn-mnist", DataPaths(digit_data_directory))
    data = replace(data, validation=data.test)
    last = run_training(data, task="svhn-mnist", steps=2, augment=1, **overrides)[-1]
    assert (last.step, last.diverged) == (2, False)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", METHODS)
def test_method_learns_on_a_gpu(demo, method):
    settings = {"steps": 200, "lr": 0.02, "augment": 0.3, "batch_size": 16}
    last = run_training(demo, RunOptions(evaluate_test=True), method=method, **settings)[-1]
    assert last.device == "cuda"
    assert last.scores["source_accuracy"] > 0.7
