"""The optimizer, against those of torch."""

from functools import partial

import pytest
import torch
from support.training import CPU, clone_parameters

from trainables.config import Config
from trainables.method import Move
from trainables.models.predictor import Predictor
from trainables.training.optimizer import Optimizer


def create_method(**overrides):
    torch.manual_seed(0)
    config = Config.parse({"method": "dann", "dropout": 0, "weight_decay": 0.1} | overrides)
    return Predictor(config, 1, 3, CPU).method


@pytest.mark.parametrize(
    ("name", "optimizer_class"),
    [("adamw", torch.optim.AdamW), ("sgd", partial(torch.optim.SGD, momentum=0.9))],
)
def test_updates_equal_those_of_torch(name, optimizer_class):
    actual, expected = (create_method(optimizer=name, lr=1e-3) for _ in range(2))
    update, images = Optimizer(actual), torch.rand(4, 1, 28, 28)
    reference = optimizer_class(expected.network.parameters(), lr=1e-3, weight_decay=0.1)
    for _ in range(3):
        update(Move(actual(images).square().sum(), [actual.network]))
        reference.zero_grad()
        expected(images).square().sum().backward()
        reference.step()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=1e-4, rtol=0)


def test_frozen_parameters_are_skipped():
    method = create_method()
    method.network.trunk.requires_grad_(False)
    method.discriminator.requires_grad_(False)
    initial, loss = clone_parameters(method), method(torch.rand(4, 1, 28, 28)).sum()
    Optimizer(method)(Move(loss, [method.discriminator]), Move(loss, [method.network]))
    updated = {
        name.split(".")[1]
        for name, value in method.named_parameters()
        if not value.equal(initial[name])
    }
    assert updated == {"hidden", "classifier"}
