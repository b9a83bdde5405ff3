"""Resource allocation and failure handling, with synthetic nodes and the real queue."""

import errno
import logging
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.simulation import create_search_queue, create_spec, simulate_runs

from trainables.config import EvaluationResult
from trainables.errors import UserError
from tuner.execution.dispatcher import Dispatcher
from tuner.execution.resources import ClusterState, ResourceAllocator, ResourceOptions, Resources

GIB = 2**30
CPU_NODE, GPU_NODE = Resources(8, 0, 32 * GIB), Resources(16, 2, 64 * GIB)
GPU_MEMORY_ERROR = RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")


def create_state(*nodes, **fields):
    return ClusterState({str(index): node for index, node in enumerate(nodes)}, **fields)


class FakeBackend:
    """Calls a dispatcher as Tune does, on a cluster whose `state` a test can replace."""

    def __init__(self, state, memory=0, spec=None, **options):
        self.state, self.trial_ids = state, map(str, count())
        self.queue = create_search_queue(spec or create_spec(trials=500))
        threads = options.get("threads", 1)
        allocator = ResourceAllocator(ResourceOptions(**options), threads, memory, state)
        self.dispatcher = Dispatcher(self.queue, allocator, lambda: self.state, lambda: True)

    def fill_slots(self):
        """Start all runs that are admitted, and return the resources of the running runs."""
        self.dispatcher.last_poll_time = 0
        self.dispatcher.poll_cluster()
        while self.dispatcher.admit_next_run(trial_id := next(self.trial_ids)):
            self.dispatcher.record_start(trial_id)
        return [resources for _, resources in self.dispatcher.assignments.values()]

    def complete_runs(self, gpu_bytes=None):
        result = EvaluationResult(
            9, {"val_accuracy": 0.5}, False, 1, "n", "cuda", "float32", 1, gpu_bytes=gpu_bytes
        )
        for trial_id in list(self.dispatcher.assignments):
            self.dispatcher.record_result(trial_id, result)

    def fail_run(self, trial, error, is_run_error=True):
        """Return the resources of the retry of `trial`, or None if it is not retried."""
        assignments = self.dispatcher.assignments
        (trial_id,) = [key for key, (run, _) in assignments.items() if run.trial == trial]
        self.dispatcher.record_failure(trial_id, error, is_run_error)
        self.fill_slots()
        return {run.trial: resources for run, resources in assignments.values()}.get(trial)


@pytest.mark.parametrize(
    ("peak_gib", "capacity_gib", "runs_per_gpu"), [(0.3, 16, 4), (3, 16, 2), (3, 6, 1), (10, 80, 1)]
)
def test_runs_share_a_gpu_once_their_memory_is_measured(peak_gib, capacity_gib, runs_per_gpu):
    backend = FakeBackend(create_state(CPU_NODE, GPU_NODE))
    assert backend.fill_slots() == [Resources(1, 1)] * 2
    backend.complete_runs((peak_gib * GIB, capacity_gib * GIB))
    assert backend.fill_slots() == [Resources(1, 1 / runs_per_gpu)] * 2 * runs_per_gpu


@pytest.mark.parametrize(
    ("gpu_fraction", "run_count"), [(0.5, 4), (1 / 3, 6), (0.3, 6), (0.01, 16), (0, 24)]
)
def test_gpus_per_trial_overrides_the_measured_memory(gpu_fraction, run_count):
    backend = FakeBackend(create_state(CPU_NODE, GPU_NODE), gpus_per_trial=gpu_fraction)
    backend.fill_slots()
    backend.complete_runs((70 * GIB, 80 * GIB))
    assert len(backend.fill_slots()) == run_count


def test_late_gpus_take_the_runs_and_raise_the_default_trial_count():
    spec = create_spec(trials=24, auto_trial_count=True)
    backend = FakeBackend(create_state(Resources(2), pending_worker_count=5), spec=spec)
    assert backend.fill_slots() == [Resources(1)] * 2
    assert (backend.dispatcher.get_runs_to_migrate(), backend.queue.planner.spec.trials) == ([], 24)
    backend.state = create_state(Resources(2), *[GPU_NODE] * 5)
    assert backend.fill_slots().count(Resources(1, 1)) == 8
    assert len(backend.dispatcher.get_runs_to_migrate()) == 2
    assert backend.queue.planner.spec.trials == 40
    backend.queue.close()
    assert sum(run.phase == "search" for run in simulate_runs(backend.queue).runs) == 40


def test_explicit_or_exhausted_trial_count_does_not_grow():
    backend = FakeBackend(create_state(*[CPU_NODE] * 9), spec=create_spec(trials=24))
    assert backend.queue.planner.spec.trials == 24
    spec = create_spec(trials=5, auto_trial_count=True)
    queue = simulate_runs(FakeBackend(create_state(Resources(1)), spec=spec).queue)
    queue.set_slot_count(64)
    assert not queue.has_work()


def test_pending_runs_grow_an_autoscaling_cluster_up_to_its_limit():
    worker = Resources(8, 1, 32 * GIB)
    backend = FakeBackend(create_state(Resources(0), planned_nodes=[worker] * 20))
    assert backend.fill_slots() == [Resources(1, 1)] * 6
    backend.state = create_state(Resources(0), *[worker] * 6, planned_nodes=[worker] * 20)
    assert len(backend.fill_slots()) == 16
    backend.state = create_state(Resources(0), *[worker] * 16, planned_nodes=[worker] * 20)
    assert len(backend.fill_slots()) == 20


def test_two_studies_split_a_cluster_and_may_use_idle_resources():
    assert len(FakeBackend(create_state(CPU_NODE, study_count=2)).fill_slots()) == 4
    assert (
        len(
            FakeBackend(
                create_state(CPU_NODE, study_count=2, free_resources=Resources(1))
            ).fill_slots()
        )
        > 4
    )


def test_run_out_of_gpu_memory_is_retried_with_more_and_not_reported_as_failed():
    backend = FakeBackend(create_state(GPU_NODE), gpus_per_trial=0.25, workers=1)
    backend.fill_slots()
    assert [backend.fail_run(0, GPU_MEMORY_ERROR).gpu for _ in range(2)] == [0.5, 1]
    backend.complete_runs()
    assert backend.queue.runs[0].state == "complete"
    assert [trial.state.name for trial in backend.queue.planner.sampler.study.trials] == [
        "COMPLETE"
    ]
    assert backend.fill_slots() == [Resources(1, 0.25)]


def test_run_too_large_for_any_gpu_fails_with_advice():
    backend = FakeBackend(create_state(GPU_NODE), workers=1)
    backend.fill_slots()
    assert [bool(backend.fail_run(0, GPU_MEMORY_ERROR)) for _ in range(3)] == [True, True, False]
    assert "a whole GPU; lower batch_size" in backend.queue.runs[0].error


def test_gpu_filled_by_another_program_fails_no_trial(caplog):
    backend = FakeBackend(create_state(GPU_NODE))
    backend.fill_slots()
    backend.complete_runs()
    backend.fill_slots()
    assert all(backend.fail_run(2, GPU_MEMORY_ERROR) for _ in range(20))
    assert caplog.text.count("another program") == 1
    # Once every GPU is full, the retries must end.
    assert not all(backend.fail_run(3, GPU_MEMORY_ERROR) for _ in range(3))


def test_allocation_never_grows_to_the_size_of_a_lost_node():
    backend = FakeBackend(create_state(Resources(2, 0, GIB), CPU_NODE), workers=1)
    backend.state = create_state(Resources(2, 0, GIB))
    backend.fill_slots()
    assert [backend.fail_run(0, MemoryError()).cpu for _ in range(2)] == [2, 2]


def test_run_killed_by_rays_memory_monitor_is_retried_with_more_memory():
    backend = FakeBackend(create_state(CPU_NODE), memory=6 * GIB, workers=1)
    backend.fill_slots()
    message = "1 worker(s) were killed due to the node running low on memory."
    assert [backend.fail_run(0, message, False).memory / GIB for _ in range(3)] == [12, 24, 32]


def test_worker_crash_counts_as_an_attempt_but_node_loss_does_not():
    backend = FakeBackend(create_state(Resources(1)))
    backend.fill_slots()
    for index in range(9):
        backend.state = ClusterState({f"replacement {index}": Resources(1)})
        assert backend.fail_run(0, "its node has died", False)
    assert not all(backend.fail_run(0, "segfault", False) for _ in range(3))


def test_full_worker_disk_stops_the_study_and_fails_no_run():
    backend = FakeBackend(create_state(Resources(1)))
    backend.fill_slots()
    with pytest.raises(UserError, match="disk is full"):
        backend.fail_run(0, OSError(errno.ENOSPC, "No space left on device"))
    backend.queue.close()
    assert backend.queue.runs[0].state == "interrupted"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpus_per_trial": 0.5}, "needs a GPU"),
        ({"threads": 9}, "more than 8 CPUs"),
        ({"memory": 40 * GIB}, "40.0 GiB"),
    ],
)
def test_infeasible_request_is_an_error_once_all_workers_have_joined(options, message):
    backend = FakeBackend(create_state(CPU_NODE, pending_worker_count=1), **options)
    backend.fill_slots()
    backend.state = create_state(CPU_NODE, CPU_NODE)
    with pytest.raises(UserError, match=message):
        backend.fill_slots()


def test_long_wait_for_a_node_is_reported(caplog):
    caplog.set_level(logging.INFO, "tuner")
    dispatcher = FakeBackend(create_state(Resources(0), planned_nodes=[GPU_NODE])).dispatcher
    dispatcher.admit_next_run("first")
    dispatcher.next_notice_time = dispatcher.last_poll_time = 0
    dispatcher.poll_cluster()
    assert caplog.messages == ["Waiting for the autoscaler to start a node with a GPU."]


def test_fallback_from_gpu_to_cpu_is_reported_once(caplog):
    backend = FakeBackend(create_state(GPU_NODE))
    backend.fill_slots()
    backend.complete_runs(gpu_bytes=None)
    assert caplog.text.count("a GPU of n, and trains on its CPU") == 1


NODES = st.builds(Resources, st.integers(1, 12), st.integers(0, 3), st.integers(2, 40))


@given(st.lists(NODES, min_size=1, max_size=4), st.sampled_from([0, 0.1, 0.25, 0.4, 1]))
def test_allocator_admits_as_many_runs_as_greedy_packing(nodes, gpu_fraction):
    nodes.append(Resources(1, 1, 2))
    allocator = ResourceAllocator(
        ResourceOptions(gpus_per_trial=gpu_fraction), 1, 2, create_state(*nodes)
    )
    packed_count = 0
    for cpu_count, gpu_count, memory in nodes:
        free_fractions = [1.0] * gpu_count
        while cpu_count and (
            max(free_fractions, default=0) > gpu_fraction - 1e-9 if gpu_fraction else memory >= 2
        ):
            free_fractions.sort()
            free_fractions[-1:] = [free - gpu_fraction for free in free_fractions[-1:]]
            cpu_count, memory, packed_count = cpu_count - 1, memory - 2, packed_count + 1
    required = allocator.get_required_resources()
    assert allocator.can_admit_run([required] * (packed_count - 1))
    assert not allocator.can_admit_run([required] * packed_count)
