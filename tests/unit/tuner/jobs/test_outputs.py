"""The selection of the final model among its seeds."""

import pandas as pd
import pytest

from trainables.config import Config
from tuner.jobs.outputs import select_best_seed
from tuner.storage.run_store import Run


@pytest.mark.parametrize(
    ("diversity", "val_accuracy", "expected_trial"), [(0.98, None, 1), (0.7, None, 0), (0.7, 1, 1)]
)
def test_seed_that_merged_classes_loses_without_labels(diversity, val_accuracy, expected_trial):
    config = Config.parse({"method": "uarn"})
    runs = [
        Run(trial, "final", config, None, objective=score, val_accuracy=val_accuracy)
        for trial, score in enumerate([0.8, 0.9])
    ]
    curves = pd.DataFrame({"trial": [0, 0, 1, 1], "diversity": [0.5, 1, 1, diversity]})
    assert select_best_seed(runs, curves, class_count=10).trial == expected_trial
