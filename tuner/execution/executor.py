"""Executing a run queue: with Ray Tune on this machine or a cluster, or in this process."""

import math
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from trainables.config import CheckpointStore
from trainables.data.splits import DataSplits
from trainables.errors import UserError
from tuner.execution import local_resources, signals
from tuner.execution.cluster import Cluster
from tuner.execution.dispatcher import Dispatcher, log_run_failure
from tuner.execution.ray_runtime import start_local_ray
from tuner.execution.resources import ClusterState, ResourceAllocator, ResourceOptions, Resources
from tuner.scheduling.run_queue import RunQueue
from tuner.storage.file_store import FileStore

if TYPE_CHECKING:
    from trainables.training.profiling import ResourceEstimate

MAX_CUDA_GRAPH_SPEEDUP, MAX_ESTIMATE_ERROR = 15, 1.25


class Executor:
    """Runs a queue on `cluster`, or on this machine if that is None.

    The constructor raises `UserError` if no machine can meet `options` and `estimate`.
    """

    def __init__(
        self, cluster: Cluster | None, options: ResourceOptions, estimate: ResourceEstimate | None
    ) -> None:
        self.cluster, self.options = cluster, options
        if options.storage:
            FileStore(options.storage).check_writable()
        if cluster:
            self.threads, state = options.threads or 1, cluster.get_state()
            # The driver profiled on its CPU, which says nothing about a GPU's speed.
            self.seconds_per_step = (
                estimate.seconds_per_step / self.threads
                if estimate and not state.has_gpus()
                else None
            )
        else:
            slots, self.threads, self.seconds_per_step = local_resources.allocate_local_resources(
                estimate, options.workers, options.threads
            )
            gpu_count = (
                estimate.gpu_count
                if estimate
                else local_resources.count_gpus()
                if options.gpus_per_trial
                else 0
            )
            state = ClusterState({"local": Resources(slots * self.threads, gpu_count)})
        # On this machine, the slot count already allows for memory.
        memory = estimate.memory_bytes if estimate and cluster else 0
        self.allocator = ResourceAllocator(options, self.threads, memory, state)

    def count_slots(self) -> int | None:
        """Return the number of concurrent runs, or None until Ray has counted the GPUs."""
        return self.allocator.count_slots() if self.cluster or self.seconds_per_step else None

    def check_time_limit(self, steps: int, deadline: float) -> None:
        """Raise `UserError` if a run of `steps` steps cannot end before `deadline`."""
        # The estimate is of eager steps, on a machine that may have been busy.
        uses_gpu = self.allocator.get_required_resources().gpu
        speedup = MAX_CUDA_GRAPH_SPEEDUP if uses_gpu else MAX_ESTIMATE_ERROR
        seconds = steps * (self.seconds_per_step or 0)
        if seconds and time.monotonic() + seconds / speedup > deadline:
            raise UserError(
                f"--time is too short to complete one run of {steps:,} steps, which is estimated "
                f"at {math.ceil(seconds / 60):,} min. Raise --time, or search with fewer --steps."
            )

    def execute_runs(
        self, queue: RunQueue, data: DataSplits, on_tick: Callable[[], None], is_single_run: bool
    ) -> None:
        """Execute runs until none is left or the deadline passes. Interrupted runs stay stored.

        `on_tick` is called often. If `is_single_run`, this machine runs it without starting Ray.
        """
        if is_single_run and not self.cluster:
            return execute_runs_in_process(queue, data, on_tick)
        # Signals are deferred to the next tick: raised inside Ray, they could orphan a process.
        received_signals: list[int] = []

        def should_continue() -> bool:
            on_tick()
            return not received_signals and time.monotonic() < queue.deadline

        if not queue.has_work():
            return
        try:
            with closing(queue), signals.handle_signals(received_signals.append):
                if self.cluster:
                    self._execute_on_cluster(self.cluster, queue, data, should_continue)
                else:
                    self._execute_on_local_ray(
                        queue, data, should_continue, received_signals.append
                    )
        except SystemExit:  # from the SIGTERM handler that Ray installs while it starts
            received_signals.append(signal.SIGTERM)
        if received_signals:
            signals.raise_stop_requested(received_signals[0])

    def _execute_on_cluster(
        self,
        cluster: Cluster,
        queue: RunQueue,
        data: DataSplits,
        should_continue: Callable[[], bool],
    ) -> None:
        from tuner.execution import file_server
        from tuner.execution.tune_backend import run_tuner

        server = file_server.start_file_server()
        checkpoint_store: CheckpointStore | None = queue.checkpoint_store
        if queue.checkpoint_store and not self.options.storage:
            checkpoint_store = file_server.RemoteFileStore(server, queue.checkpoint_store)
        dispatcher = Dispatcher(queue, self.allocator, cluster.get_state, should_continue)
        load_data = file_server.create_data_loader(server, data)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temp_directory:
            run_tuner(dispatcher, load_data, checkpoint_store, Path(temp_directory))
        # The next queue may train a larger model, so its memory must be measured again.
        state = self.allocator.cluster_state
        self.allocator = ResourceAllocator(self.options, self.threads, self.allocator.memory, state)

    def _execute_on_local_ray(
        self,
        queue: RunQueue,
        data: DataSplits,
        should_continue: Callable[[], bool],
        on_signal: Callable[[int], None],
    ) -> None:
        (node,) = self.allocator.cluster_state.alive_nodes.values()
        # The handler is installed again, because Ray replaces it.
        with start_local_ray(int(node.cpu)) as temp_directory, signals.handle_signals(on_signal):
            import ray

            from tuner.execution.tune_backend import run_tuner

            gpu_count = 0.0
            with suppress(ImportError, OSError):  # the trials will report a broken torch
                detected = ray.cluster_resources().get("GPU", 0)
                # Ray also counts GPUs that this build of torch cannot use.
                gpu_count = detected and min(detected, local_resources.count_gpus())
            state = replace(
                self.allocator.cluster_state, alive_nodes={"local": node._replace(gpu=gpu_count)}
            )
            dispatcher = Dispatcher(queue, self.allocator, lambda: state, should_continue)
            run_tuner(dispatcher, lambda: data, queue.checkpoint_store, temp_directory)


def execute_runs_in_process(queue: RunQueue, data: DataSplits, on_tick: Callable[[], None]) -> None:
    """Execute the runs of `queue` one after another, calling `on_tick` before each evaluation."""
    from trainables.training.devices import release_free_memory
    from trainables.training.loop import train

    with closing(queue):
        while run := queue.dequeue_run():
            results = train(run.config, data, queue.get_run_options(run), queue.checkpoint_store)
            while run.state == "running":
                if time.monotonic() > queue.deadline:
                    return
                queue.store.flush()
                on_tick()
                try:
                    result = next(results)
                except Exception as error:
                    log_run_failure(run, traceback.format_exc())
                    queue.record_failure(run, f"{type(error).__name__}: {error}")
                else:
                    queue.record_result(run, result)
            del results  # it holds the model
    release_free_memory()
