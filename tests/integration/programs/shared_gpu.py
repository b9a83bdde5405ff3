"""Run a search whose fake trials share one logical GPU."""

import os
import sys
import time

os.environ["RAY_OVERRIDE_RESOURCES"] = '{"GPU": 1}'
from trainables.config import EvaluationResult
from tuner import cli
from tuner.execution import local_resources, ray_runtime

os.environ.update(ray_runtime.ENVIRONMENT)
import ray

from trainables.tune import RESULT_KEY
from tuner.execution import tune_backend


class FakeTrial(tune_backend.Trial):
    def _iterate_results(self, values):
        gpu_fraction = ray.util.get_current_placement_group().bundle_specs[0]["GPU"]
        if values["seed"] == 3 and gpu_fraction < 0.5:
            raise RuntimeError("CUDA out of memory.")
        time.sleep(0.5)
        scores = {"val_accuracy": 0.5, "gpu_fraction": gpu_fraction}
        result = EvaluationResult(
            9, scores, False, 1, "n", "cuda", "float32", 1, gpu_bytes=(2**28, 2**34)
        )
        yield {RESULT_KEY: result}


tune_backend.Trial, local_resources.count_gpus = FakeTrial, lambda: 1
options = ["--steps", "9", "--trials", "8", "--confirm", "0", "--workers", "4", "--out", "s"]
sys.exit(cli.main(["dann", *options]))
