"""Layers, the batch-last LeNet and input normalization."""

import pytest
import torch
from support.training import CPU

from trainables.config import Config
from trainables.models import lenet_batch_last
from trainables.models.layers import Dropout, MaxPool
from trainables.models.lenet import LeNet
from trainables.models.predictor import Predictor
from trainables.settings import Settings


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize("size", [2, 7, 8])
def test_max_pool_without_gradients_matches_torch(size):
    maps = torch.randn(3, 5, size, size + 1)
    assert MaxPool()(maps).equal(torch.nn.functional.max_pool2d(maps, 2))


@pytest.mark.parametrize("rate", [0, 0.1, 0.5, 0.9])
def test_dropout_zeroes_its_rate_and_preserves_the_mean(rate):
    output = Dropout(rate)(torch.ones(999, 501))
    for lane in range(4):  # the 16-bit lanes of a 64-bit sample
        zero_fraction = (output.flatten()[lane::4] == 0).float().mean().item()
        assert zero_fraction == pytest.approx(rate, abs=0.005)
    assert output.mean().item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("channels", "size"), [(1, 28), (3, 21), (1, 24)])
def test_batch_last_lenet_matches_standard_outputs_and_gradients(channels, size):
    backbone = LeNet(Settings(image_size=size), channels, 10).trunk.double()
    backbone.to(memory_format=torch.channels_last)  # as in `Predictor`
    images = torch.randn(5, channels, size, size).double()
    images[:, :, :12] = -1  # a uniform background, where all four inputs of a pooling cell tie
    results = [
        (maps, torch.autograd.grad(maps.sin().sum(), list(backbone.parameters())))
        for maps in (
            backbone(images),
            lenet_batch_last.run_backbone(images, backbone[0], backbone[3]),
        )
    ]
    torch.testing.assert_close(*results)


def test_svhn_recipe_is_invariant_to_brightness_and_contrast():
    config = Config.parse({"method": "dann", "task": "svhn-mnist"})
    model = Predictor(config, 3, 10, CPU).method.eval()
    images = torch.rand(4, 3, 32, 32)
    torch.testing.assert_close(model(0.4 + images / 3), model(images), atol=1e-4, rtol=0)
