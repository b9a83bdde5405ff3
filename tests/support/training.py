"""Helpers for tests that train in this process."""

from dataclasses import replace

import pytest
import torch

from trainables.config import Config, RunOptions
from trainables.training.loop import train

CPU = torch.device("cpu")
requires_determinism = pytest.mark.skipif(
    torch.cuda.is_available(), reason="only CPU runs are bitwise reproducible"
)


def shrink_splits(data):
    """Return `data` with every 50th target and evaluation image, so that evaluation is fast."""
    return replace(
        data,
        target=data.target[::50],
        source_validation=data.source_validation[::50],
        validation=data.validation[::50],
        test=data.test[::50],
    )


def run_training(data, options=None, **overrides):
    """Train a short UARN run, or the run that `overrides` specify, and return all its results."""
    config = Config.parse({"method": "uarn", "steps": 9, "batch_size": 8} | overrides)
    return list(train(config, data, options or RunOptions(return_weights=True)))


def clone_parameters(module):
    return {name: parameter.detach().clone() for name, parameter in module.named_parameters()}
