"""Run a search on a node that gains a GPU once the first trial has started."""

import os
import time
from pathlib import Path

os.environ["RAY_OVERRIDE_RESOURCES"] = '{"GPU": 1}'
from support.simulation import create_search_queue, create_spec

from trainables.config import EvaluationResult
from tuner.execution.dispatcher import Dispatcher
from tuner.execution.ray_runtime import start_local_ray
from tuner.execution.resources import ClusterState, ResourceAllocator, ResourceOptions, Resources
from tuner.storage.run_store import RunStore

MARKER_PATH = Path("started_on_cpu").absolute()


def get_cluster_state():
    return ClusterState({"node": Resources(1, int(MARKER_PATH.exists()))})


with start_local_ray(1) as temp_directory:
    from trainables.tune import RESULT_KEY, RUN_OPTIONS_KEY
    from tuner.execution import tune_backend

    class FakeTrial(tune_backend.Trial):
        def _iterate_results(self, values):
            if not values[RUN_OPTIONS_KEY].use_gpu:
                MARKER_PATH.touch()
                time.sleep(1000)
            scores = {"val_accuracy": 0.5}
            yield {RESULT_KEY: EvaluationResult(9, scores, False, 1, "n", "cuda", "float32", 1)}

    tune_backend.Trial = FakeTrial
    queue = create_search_queue(create_spec(trials=2, confirm=0), RunStore(Path("study.db"), True))
    allocator = ResourceAllocator(ResourceOptions(), 1, 0, get_cluster_state())
    dispatcher = Dispatcher(queue, allocator, get_cluster_state, lambda: True)
    tune_backend.run_tuner(dispatcher, lambda: None, None, temp_directory)
