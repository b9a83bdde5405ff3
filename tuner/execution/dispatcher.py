"""The decisions during one `Tuner.fit()`: when to start a run, and how to handle a failure."""

import errno
import logging
import re
import time
from collections.abc import Callable

from trainables.config import EvaluationResult, get_model_size
from trainables.errors import UserError
from trainables.gpu_requirements import GPU_REQUIREMENTS
from tuner.execution.resources import ClusterState, ResourceAllocator, Resources
from tuner.scheduling.run_queue import RunQueue
from tuner.storage.run_store import Run

POLL_SECONDS = 1
WAIT_NOTICE_DELAY_SECONDS, WAIT_NOTICE_INTERVAL_SECONDS = 15, 300
# The messages of CUDA, cuBLAS and cuDNN; and of numpy, Ray's monitor and torch's CPU allocator.
GPU_OUT_OF_MEMORY = re.compile(r"CUDA (error: )?out of memory|_STATUS_ALLOC_FAILED")
HOST_OUT_OF_MEMORY = re.compile(r"MemoryError|running low on memory|can't allocate memory")

logger = logging.getLogger(__name__)


def log_run_failure(run: Run, details: str) -> None:
    """Write `details`, such as a traceback, to the log file of `run`."""
    message = f"Trial {run.trial} failed, with config {run.config.to_flat_dict()}\n{details}"
    logger.debug(message, extra={"trial": run.trial})


class Dispatcher:
    """Assigns resources to runs, which it identifies by Tune's trial IDs.

    Args:
        queue: Supplies the runs and records their results.
        allocator: Decides how much of a node each run gets.
        get_cluster_state: Returns the current nodes.
        should_continue: Called often; returning False ends the execution.
    """

    def __init__(
        self,
        queue: RunQueue,
        allocator: ResourceAllocator,
        get_cluster_state: Callable[[], ClusterState],
        should_continue: Callable[[], bool],
    ) -> None:
        self.queue, self.allocator = queue, allocator
        self.get_cluster_state, self.should_continue = get_cluster_state, should_continue
        self.assignments: dict[str, tuple[Run, Resources]] = {}
        self.unstarted_ids: set[str] = set()
        self.last_poll_time = 0.0
        self.next_notice_time = time.monotonic() + WAIT_NOTICE_DELAY_SECONDS
        self.poll_cluster()

    def poll_cluster(self) -> None:
        """Update the slot count from the cluster's nodes, and report a long wait for one."""
        if (now := time.monotonic()) < self.last_poll_time + POLL_SECONDS:
            return
        self.queue.store.flush()
        self.last_poll_time, state = now, self.get_cluster_state()
        if self.allocator.cluster_state.alive_nodes.keys() - state.alive_nodes.keys():
            self.queue.reset_attempt_counts()  # a lost node is no run's fault
        self.allocator.update_cluster_state(state)
        self.queue.set_slot_count(self.allocator.count_slots())
        if self.assignments.keys() - self.unstarted_ids or not self.assignments:
            self.next_notice_time = now + WAIT_NOTICE_DELAY_SECONDS
        elif now > self.next_notice_time:
            self.next_notice_time = now + WAIT_NOTICE_INTERVAL_SECONDS
            logger.info(f"Waiting for {self._describe_awaited_resource(state)}.")

    def _describe_awaited_resource(self, state: ClusterState) -> str:
        required = self.allocator.get_required_resources()
        device = "a GPU" if required.gpu else "a CPU"
        if any(node.count_fitting_runs(required) for node in state.alive_nodes.values()):
            return f"{device} to be free, or for a worker process to start on it"
        if state.planned_nodes:
            return f"the autoscaler to start a node with {device}"
        return f"a node with {device} to join the cluster"

    def admit_next_run(self, trial_id: str) -> tuple[Run, Resources] | None:
        """Return a run for a free slot. Configs are sampled late, to use all results so far."""
        # A run with a larger allocation would starve if small runs refilled every free slot.
        nodes = self.allocator.cluster_state.get_candidate_nodes()
        is_large_run_waiting = any(
            run.trial in self.allocator.allocation_overrides
            and any(node.count_fitting_runs(resources) for node in nodes)
            for run, resources in map(self.assignments.__getitem__, self.unstarted_ids)
        )
        allocated = [resources for _, resources in self.assignments.values()]
        if is_large_run_waiting or not self.allocator.can_admit_run(allocated):
            return None
        if not (run := self.queue.dequeue_run()):
            return None
        self.assignments[trial_id] = run, self.allocator.get_required_resources(run.trial)
        self.unstarted_ids.add(trial_id)
        return self.assignments[trial_id]

    def record_start(self, trial_id: str) -> None:
        self.unstarted_ids.discard(trial_id)

    def get_runs_to_migrate(self) -> list[str]:
        """Return the IDs of runs that began on a CPU before the first GPU joined."""
        if not self.allocator.get_required_resources().gpu:
            return []
        return [key for key, (_, resources) in self.assignments.items() if not resources.gpu]

    def record_result(self, trial_id: str, result: EvaluationResult) -> bool:
        """Store an evaluation, and return whether the run has ended."""
        run, resources = self.assignments[trial_id]
        if result.gpu_bytes:
            self.allocator.record_gpu_memory(*result.gpu_bytes)
        elif resources.gpu:
            self.queue.log_once(
                f"torch cannot use a GPU of {result.node}, and trains on its CPU. "
                + GPU_REQUIREMENTS
            )
        self.queue.record_result(run, result)
        if run.has_ended:
            del self.assignments[trial_id]
        return run.has_ended

    def _is_gpu_occupied_externally(self, run: Run) -> bool:
        """Return whether a run of this size has trained, and another GPU still makes progress."""
        overrides = self.allocator.allocation_overrides
        if all(other.trial in overrides for other, _ in self.assignments.values()):
            return False
        size = get_model_size(run.config.settings)
        others = (other for other in self.queue.runs if other.steps and other is not run)
        return any(get_model_size(other.config.settings) == size for other in others)

    def record_failure(self, trial_id: str, error: BaseException | str, is_run_error: bool) -> None:
        """Retry or fail a run. `is_run_error` means that it raised, rather than lost its worker."""
        run, resources = self.assignments.pop(trial_id)
        self.unstarted_ids.discard(trial_id)
        message = (
            f"{type(error).__name__}: {error}" if is_run_error else f"its worker died: {error}"
        )
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise UserError(f"a worker's disk is full ({error}). Free some space, then resume.")
        is_gpu_error = bool(GPU_OUT_OF_MEMORY.search(message))
        if not (is_gpu_error or HOST_OUT_OF_MEMORY.search(message)):
            self.queue.record_failure(run, message, can_retry=not is_run_error)
        elif self.allocator.increase_allocation(run.trial, resources, is_gpu_error):
            self.queue.log_once("A run ran out of memory. Such runs restart with more memory.")
            self.queue.requeue_run(run)
        elif is_gpu_error and self._is_gpu_occupied_externally(run):
            # The run keeps retrying that GPU, which keeps other runs off it until another is free.
            self.queue.log_once(
                "A GPU seems to be filled by another program. Its runs are retried."
            )
            self.queue.requeue_run(run)
        else:  # another process may have had the memory
            limit = "a whole GPU" if is_gpu_error else "a whole node"
            advice = f"out of memory with {limit}; lower batch_size or image_size"
            self.queue.record_failure(run, f"{advice} ({message[:200]})", can_retry=True)
