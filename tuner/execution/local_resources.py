"""Divide this machine's CPUs and memory among concurrent runs."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import joblib
import psutil

from trainables.errors import UserError

if TYPE_CHECKING:
    from trainables.training.profiling import ResourceEstimate


class LocalAllocation(NamedTuple):
    """The number of concurrent runs, the threads of each, and their speed if it was profiled."""

    slots: int
    threads: int
    seconds_per_step: float | None


def count_cpus() -> int:
    """Return the usable CPUs. Ray's own count respects container limits, but not CPU affinity."""
    return joblib.cpu_count()


def count_gpus() -> int:
    """Return the number of GPUs that torch can use."""
    from trainables.training.devices import find_usable_gpus

    return len(find_usable_gpus())


def get_available_memory() -> int:
    """Return the bytes of available host memory, capped at the container's limit."""
    available_bytes = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # There is no container, or it has no limit.
        available_bytes = min(available_bytes, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available_bytes


def allocate_local_resources(
    estimate: ResourceEstimate | None, workers: int | None, threads: int | None
) -> LocalAllocation:
    """Choose the concurrency. If memory fits fewer runs than there are CPUs, each gets more CPUs.

    Args:
        estimate: The profiled memory and speed of one run, if available.
        workers: The value of --workers, or None to choose it.
        threads: The value of --threads, or None to choose it.

    Raises:
        UserError: If `workers` runs, or by default one run, would not fit in memory.
    """
    available_bytes, run_bytes = get_available_memory(), estimate.memory_bytes if estimate else 1
    if (min_runs := workers or 1) * run_bytes > available_bytes:
        raise UserError(
            f"{f'{min_runs} runs need' if min_runs > 1 else 'a run needs'} about "
            f"{min_runs * run_bytes / 2**30:.1f} GiB of memory, but only "
            f"{available_bytes / 2**30:.1f} GiB is available. Lower batch_size or image_size with "
            f"--set{', or lower --workers' if min_runs > 1 else ''}."
        )
    slots = workers or max(
        1, min(count_cpus() // (threads or 1), int(available_bytes // run_bytes))
    )
    threads = threads or (1 if workers else count_cpus() // slots)
    if not estimate:
        return LocalAllocation(slots, threads, None)
    speedup = 1 if estimate.gpu_count else min(threads, count_cpus() / slots)
    return LocalAllocation(slots, threads, estimate.seconds_per_step / speedup)
