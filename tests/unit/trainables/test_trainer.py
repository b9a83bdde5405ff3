"""The trainer's random state and learning rates."""

import pytest
import torch
from support.training import CPU, clone_parameters, shrink_splits

from trainables.config import Config
from trainables.training.trainer import Trainer
from trainables.uarn.method import Uarn

STOCHASTIC = {"steps": 3, "batch_size": 8, "nu": 1, "distort": 1, "augment": 1, "tau": 0.05}


@pytest.fixture
def data(demo):
    return shrink_splits(demo)


def train_and_evaluate(trainer, step):
    losses = trainer.train_until(step)
    # As text, NaN equals NaN.
    return repr((losses, trainer.evaluate(include_label_free=True).scores))


def test_interleaved_trainers_match_sequential_trainers(data, monkeypatch):
    # Like a plug-in that draws from the default generator during evaluation.
    monkeypatch.setattr(Uarn, "diagnose", lambda *_: {"noise": torch.rand(())})
    configs = [
        Config.parse(STOCHASTIC | {"method": "uarn"}),
        Config.parse(STOCHASTIC | {"method": "htan", "seed": 1}),
    ]
    expected_results, expected_weights = {}, []
    for index, config in enumerate(configs):
        trainer = Trainer(config, data, CPU)
        expected_results |= {(index, step): train_and_evaluate(trainer, step) for step in (1, 2, 3)}
        expected_weights.append(trainer.model.serialize_weights())

    trainers = [Trainer(config, data, CPU) for config in configs]
    for step in (1, 2, 3):
        for index, trainer in enumerate(trainers):
            torch.rand(step)  # other code in the process
            assert train_and_evaluate(trainer, step) == expected_results[index, step]
    assert [trainer.model.serialize_weights() for trainer in trainers] == expected_weights


def test_trainer_preserves_the_default_generator_state(data):
    expected = torch.get_rng_state()
    trainer = Trainer(Config.parse(STOCHASTIC | {"method": "uarn"}), data, CPU)
    train_and_evaluate(trainer, 1)
    trainer.load_state_dict(trainer.state_dict())
    with pytest.raises(ZeroDivisionError):
        trainer.train_until(2, lambda: 1 / 0)
    assert torch.get_rng_state().equal(expected)


def test_head_lr_scales_the_updates_of_all_layers_except_the_backbone(data):
    def measure_update_norms(head_lr):
        backbone = {"recipe": "photos", "backbone": "test_resnet", "weights": "none"}
        settings = {"image_size": 64, "batch_size": 4, "head_lr": head_lr, "lr": 0.1}
        trainer = Trainer(Config.parse({"method": "dann"} | backbone | settings), data, CPU)
        initial = clone_parameters(trainer.method)
        trainer.train_until(1)
        return {
            name: (parameter - initial[name]).norm().item()
            for name, parameter in trainer.method.named_parameters()
        }

    unscaled = measure_update_norms(1)
    for name, norm in measure_update_norms(10).items():
        assert norm == pytest.approx(unscaled[name] * (1 if ".trunk." in name else 10), rel=0.01)


@pytest.mark.parametrize(("schedule", "expected_lr"), [("poly", 0.5**0.9), ("inverse", 2**-0.75)])
def test_learning_rate_follows_its_schedule(data, schedule, expected_lr):
    config = Config.parse({"method": "dann", "schedule": schedule, "steps": 2000, "lr": 1})
    trainer = Trainer(config, data, CPU)
    trainer.step = 1000
    trainer.train_until(1001)
    assert trainer.optimizer.lr == pytest.approx(expected_lr)
