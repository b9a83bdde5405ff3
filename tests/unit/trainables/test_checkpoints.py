"""An interrupted run resumes from its checkpoint with identical results."""

from dataclasses import replace
from itertools import islice

import pytest
from support.training import requires_determinism, shrink_splits

from trainables.config import Config, RunOptions
from trainables.training import checkpoints
from trainables.training.loop import train
from trainables.training.trainer import Trainer
from tuner.storage.file_store import FileStore

OPTIONS = RunOptions(evaluate_test=True, return_weights=True, label_free=True)
SMALL = {"steps": 18, "batch_size": 8, "image_size": 20, "augment": 1, "crop": 0.9}


@pytest.fixture(autouse=True)
def checkpoint_every_step(monkeypatch):
    monkeypatch.setattr(checkpoints, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "MAX_SAVE_TIME_FRACTION", float("inf"))


@pytest.fixture
def data(demo):
    """Both domains are so small that the resumed steps start new epochs."""
    return replace(shrink_splits(demo), source=demo.source[::100])


def format_without_timing(results):
    return [repr(vars(replace(result, seconds=0))) for result in results]  # as text, NaN equals NaN


@requires_determinism
@pytest.mark.parametrize(
    "overrides",
    [
        {"method": "uarn", "backbone": "lenet-bn", "balance": True},
        {"method": "htan", "games": "triple", "nesterov": True},
        {"method": "dann", "backbone": "test_resnet", "weights": "none"},
    ],
)
def test_resumed_run_matches_uninterrupted_run(overrides, data, tmp_path, monkeypatch):
    config, store = Config.parse(SMALL | overrides), FileStore((tmp_path / "a b").as_uri())
    expected = format_without_timing(train(config, data, OPTIONS))
    list(islice(train(config, data, OPTIONS, store), 4))  # the last checkpoint is at step 7
    trained_steps, prepare_step = [], Trainer.prepare_step

    def record_step(self, step):
        trained_steps.append(step)
        prepare_step(self, step)

    monkeypatch.setattr(Trainer, "prepare_step", record_step)
    assert format_without_timing(train(config, data, OPTIONS, store)) == expected
    assert trained_steps == list(range(7, 18))


def test_checkpoint_io_errors_do_not_fail_the_run(data, tmp_path):
    config = Config.parse({"method": "dann", "steps": 2, "batch_size": 4})
    FileStore(str(tmp_path)).write(config.compute_digest(), b"truncated")
    *_, last = train(config, data, RunOptions(), FileStore(str(tmp_path)))
    assert last.step == 2
    assert "cannot be read" in last.warning
    *_, last = train(config, data, RunOptions(), FileStore(str(tmp_path / config.compute_digest())))
    assert last.step == 2
    assert "cannot be saved" in last.warning
