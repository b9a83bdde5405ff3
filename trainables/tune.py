"""The training loop as a Ray Tune `Trainable`, for uda-tuner's executor or a custom `Tuner`."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ray import tune

from trainables.config import CheckpointStore, Config, RunOptions
from trainables.data.splits import DataSplits
from trainables.data.tasks import CUSTOM_TASK, DataPaths
from trainables.training.context import WorkerContext

# Also in `RESERVED_NAMES`, so that no plug-in's hyperparameter can have these config keys.
RUN_OPTIONS_KEY, RESOURCES_KEY = "_run_options", "_resources"
RESULT_KEY = "evaluation_result"


class Trial(tune.Trainable):
    """One iteration trains until the next evaluation.

    The config is flat: `method`, and optionally `task`, `recipe`, `steps`, `seed`, the fields of
    `DataPaths` and the method's hyperparameters. `source` is a path, or a list of paths to combine.

    uda-tuner's executor adds `RunOptions` under `RUN_OPTIONS_KEY` and the resource request under
    `RESOURCES_KEY`, and receives each `EvaluationResult` under `RESULT_KEY`.
    """

    def setup(
        self,
        config: dict[str, Any],
        data: Callable[[], DataSplits] | None = None,
        checkpoint_store: CheckpointStore | None = None,
    ) -> None:
        """`data` replaces loading from the config's paths. `checkpoint_store` enables resuming."""
        self.load_data, self.checkpoint_store = data, checkpoint_store
        self.context = WorkerContext()
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Start a run of `new_config` in this actor, discarding the previous run."""
        self.weights: bytes | None = None
        # A generator, so that all work is done and all errors are raised in `step`.
        self.results = self._iterate_results(dict(new_config))
        return True

    def step(self) -> dict[str, Any]:
        """Train until the next evaluation, and return its metrics."""
        return next(self.results)

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Save a finished run's weights. Tune cannot pause and restore a run."""
        if self.weights:
            Path(checkpoint_dir, "model.safetensors").write_bytes(self.weights)

    def _iterate_results(self, values: dict[str, Any]) -> Iterator[dict[str, Any]]:
        from trainables.training.loop import train  # only workers need to import torch

        executor_options, _ = values.pop(RUN_OPTIONS_KEY, None), values.pop(RESOURCES_KEY, None)
        paths = DataPaths(
            **{name: values.pop(name) for name in vars(DataPaths()) if name in values}
        )
        config = Config.parse(({"task": CUSTOM_TASK} if paths.source else {}) | values)
        data = (
            self.load_data()
            if self.load_data
            else self.context.load_splits(config.task, paths, config.build_settings().resize_size)
        )
        options = executor_options or RunOptions(return_weights=True)
        for result in train(config, data, options, self.checkpoint_store, self.context):
            self.weights = result.weights
            yield {
                # Tune requires its metric in every result, even from a diverged run.
                **dict.fromkeys(("val_accuracy", "label_free"), math.nan),
                **result.scores,
                "step": result.step,
                "done": result.diverged or result.step == config.steps,
                **({RESULT_KEY: result} if executor_options else {}),
            }
