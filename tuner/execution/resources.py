"""Allocate CPUs, GPUs and memory to runs, and limit their concurrency. It does not import Ray."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trainables.errors import UserError

RUNS_PER_GPU_CHOICES = (4, 2, 1)  # Any mix of these fractions can fill a GPU exactly.
CUDA_CONTEXT_BYTES = 0.6 * 2**30  # Each process has a context, which torch does not count.
USABLE_GPU_MEMORY_FRACTION = 0.85
MAX_SHARED_RUN_BYTES = 4 * 2**30  # A larger run saturates a GPU by itself.
INITIAL_NODE_REQUEST = 4  # An autoscaler starts this many nodes, and then doubles the cluster.
# Ray retries pending requests at intervals, so a new request can overtake another study's. Free
# resources therefore count as idle only after this many consecutive polls of the cluster.
IDLE_POLL_COUNT = 4


class Resources(NamedTuple):
    """The CPUs, GPUs and bytes of host memory that a node has, or that a run requires."""

    cpu: float
    gpu: float = 0
    memory: float = 0

    def count_fitting_runs(self, required: Resources) -> int:
        """Return how many runs with the `required` resources fit. No run spans two GPUs."""
        counts = [self.cpu // required.cpu]
        counts += [round(self.gpu) * int(1 / required.gpu + 1e-6)] if required.gpu else []
        counts += [self.memory / required.memory] if required.memory else []
        return int(min(counts))


@dataclass(frozen=True)
class ClusterState:
    """A snapshot of a cluster's nodes.

    Attributes:
        alive_nodes: The total resources of each running node, by node id.
        planned_nodes: The resources of every worker that an autoscaler may start or has started.
        pending_worker_count: How many listed workers, of unknown size, have not joined.
        free_resources: The unallocated resources of all nodes together.
        study_count: How many studies share the cluster.
    """

    alive_nodes: Mapping[str, Resources]
    planned_nodes: Sequence[Resources] = ()
    pending_worker_count: int = 0
    free_resources: Resources = field(default=Resources(0))
    study_count: int = 1

    def get_candidate_nodes(self) -> list[Resources]:
        """Return the resources of the running nodes and of those that an autoscaler may start."""
        return [*self.alive_nodes.values(), *self.planned_nodes]

    def has_gpus(self) -> bool:
        """Return whether any running or planned node has a GPU."""
        return any(node.gpu for node in self.get_candidate_nodes())


@dataclass(frozen=True)
class ResourceOptions:
    """The values of --workers, --threads, --gpus-per-trial and --storage. None is the default."""

    workers: int | None = None
    threads: int | None = None
    gpus_per_trial: float | None = None
    storage: str | None = None


def _count_capacity(nodes: Iterable[Resources], required: Resources) -> int:
    return sum(node.count_fitting_runs(required) for node in nodes)


class ResourceAllocator:
    """Decides which resources each run requests, and whether another run may start.

    After any node has had a GPU, every run requests one, because a run on a CPU would delay the
    whole study.

    Args:
        options: The user's resource options.
        threads: The CPUs of each run.
        memory: The bytes of host memory that a run on a CPU reserves.
        cluster_state: The initial state of the cluster.
    """

    def __init__(
        self, options: ResourceOptions, threads: int, memory: float, cluster_state: ClusterState
    ) -> None:
        self.options, self.threads, self.memory = options, threads, memory
        self.allocation_overrides: dict[int | None, Resources] = {}  # The key is a trial number.
        self._known_nodes: set[Resources] = set()  # A lost node stays, because it may rejoin.
        self._max_run_bytes, self._min_gpu_bytes = 0, math.inf
        self._recent_free: deque[Resources] = deque(maxlen=IDLE_POLL_COUNT)
        self.update_cluster_state(cluster_state)

    def update_cluster_state(self, cluster_state: ClusterState) -> None:
        """Store `cluster_state`. Raise `UserError` if all nodes are known and none fits a run."""
        self.cluster_state = cluster_state
        self._recent_free.append(
            cluster_state.free_resources._replace(gpu=int(cluster_state.free_resources.gpu))
        )
        self._known_nodes |= {node for node in cluster_state.get_candidate_nodes() if node.cpu}
        if (
            self._known_nodes
            and not cluster_state.pending_worker_count
            and not _count_capacity(self._known_nodes, required := self.get_required_resources())
        ):
            raise UserError(self._describe_infeasible_request(required))

    def record_gpu_memory(self, peak_bytes: int, total_bytes: int) -> None:
        """Record that a run used `peak_bytes` of a GPU that has `total_bytes`."""
        self._max_run_bytes = max(self._max_run_bytes, peak_bytes)
        self._min_gpu_bytes = min(self._min_gpu_bytes, total_bytes)

    def _compute_gpu_fraction(self) -> float:
        if self.options.gpus_per_trial is not None:
            return self.options.gpus_per_trial
        if not any(node.gpu for node in self._known_nodes):
            return 0
        if not 0 < self._max_run_bytes <= MAX_SHARED_RUN_BYTES:  # It is 0 until a run is measured.
            return 1
        max_runs = (
            USABLE_GPU_MEMORY_FRACTION
            * self._min_gpu_bytes
            / (self._max_run_bytes + CUDA_CONTEXT_BYTES)
        )
        return 1 / next((count for count in RUNS_PER_GPU_CHOICES if count <= max_runs), 1)

    def get_required_resources(self, trial: int | None = None) -> Resources:
        """Return the resources to request for `trial`, or by default for a new run."""
        # Ray represents resources in units of 1/10,000.
        gpu_fraction = math.floor(self._compute_gpu_fraction() * 10_000) / 10_000
        default = Resources(self.threads, gpu_fraction, 0 if gpu_fraction else self.memory)
        override = self.allocation_overrides.get(trial, default)
        return override if bool(override.gpu) == bool(gpu_fraction) else default

    def increase_allocation(self, trial: int, current: Resources, gpu_only: bool) -> bool:
        """Double the resources of a run that ran out of memory, up to one GPU and one node.

        Args:
            trial: The run's trial number.
            current: The resources that it failed with.
            gpu_only: Whether it ran out of GPU memory, so that only its GPU fraction grows.

        Returns:
            Whether the allocation grew.
        """
        nodes = self.cluster_state.get_candidate_nodes()
        limit = max(
            (node for node in nodes if node.count_fitting_runs(current)),
            key=lambda node: (node.memory, node.cpu),
            default=current,
        )._replace(gpu=1)
        doubled = Resources(*map(min, (2 * amount for amount in current), limit, strict=True))
        self.allocation_overrides[trial] = (
            current._replace(gpu=doubled.gpu) if gpu_only else doubled
        )
        return self.allocation_overrides[trial] != current

    def count_slots(self) -> int:
        """Return how many default-sized runs fit in this study's fair share of the cluster."""
        capacity = _count_capacity(
            self.cluster_state.alive_nodes.values(), self.get_required_resources()
        )
        fair_share = math.ceil(capacity / self.cluster_state.study_count)
        return max(1, min(fair_share, self.options.workers or fair_share))

    def can_admit_run(self, allocations: Sequence[Resources]) -> bool:
        """Return whether to start a run in addition to those that have `allocations`.

        A run's hyperparameters are sampled on admission, so it should not wait long for resources.
        """
        if not allocations or len(allocations) >= (self.options.workers or math.inf):
            return not allocations
        state, default = self.cluster_state, self.get_required_resources()
        capacity, limit = _count_capacity(state.alive_nodes.values(), default), self.count_slots()
        # Pending runs are the demand that makes an autoscaler add nodes.
        if (max_capacity := _count_capacity(state.planned_nodes, default)) > capacity:
            runs_per_node = max(node.count_fitting_runs(default) for node in state.planned_nodes)
            limit = min(max_capacity, 2 * limit + INITIAL_NODE_REQUEST * runs_per_node)
        # A run with an increased allocation occupies several default-sized slots.
        used_slots = sum(
            count
            * max(
                1, capacity / (_count_capacity(state.alive_nodes.values(), size) or capacity or 1)
            )
            for size, count in Counter(allocations).items()
        )
        # A study may exceed its fair share by using resources that other studies leave idle.
        idle_slots = min(free.count_fitting_runs(default) for free in self._recent_free)
        return used_slots + 1 <= limit + 1e-6 or (
            state.study_count > 1 and used_slots + 1 <= min(capacity, used_slots + idle_slots)
        )

    def _describe_infeasible_request(self, required: Resources) -> str:
        nodes = [node for node in self._known_nodes if node.gpu or not required.gpu]
        if not nodes:
            fraction = self.options.gpus_per_trial
            return f"--gpus-per-trial {fraction:g} needs a GPU, but none is available."
        if (max_cpus := max(node.cpu for node in nodes)) < required.cpu:
            return (
                f"--threads {required.cpu:g} is too large: no node "
                f"{'with a GPU ' if required.gpu else ''}has more than {max_cpus:g} CPUs."
            )
        return (
            f"a run needs about {required.memory / 2**30:.1f} GiB of memory, which no node has. "
            "Lower batch_size or image_size with --set."
        )
