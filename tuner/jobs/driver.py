"""The driver: the one pipeline that runs a search, a sweep, an ablation or final training."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trainables.settings import FROZEN_RECIPE
from tuner import logs
from tuner.execution.signals import StopRequested
from tuner.jobs.job import CHECKPOINT_DIRECTORY, Job, lock_output_directory
from tuner.jobs.outputs import LiveReport
from tuner.reporting import preamble
from tuner.scheduling.run_queue import RunQueue
from tuner.storage.file_store import FileStore
from tuner.storage.run_store import RunStore

if TYPE_CHECKING:
    from trainables.data.splits import DataSplits
    from tuner.execution.cluster import Cluster
    from tuner.execution.executor import Executor

TABLE_INTERVAL_SECONDS, REPORT_INTERVAL_SECONDS, SENSITIVITY_INTERVAL_SECONDS = 3, 20, 60
MAX_REFRESH_TIME_FRACTION = 0.02

logger = logging.getLogger(__name__)


def run_job(job: Job, directory: Path, cluster: Cluster | None) -> None:
    """Train all runs of `job`, whose data is loaded, and store them in `directory`.

    Runs execute on `cluster` if one is given, and otherwise on this machine. Every check that can
    reject the job comes before the first write to `directory`.
    """
    job = job.bind_data(directory, _stage_artifacts(job, cluster), cluster)
    assert job.data
    estimate = job.estimate_resources(data := job.data)

    from tuner.execution.executor import Executor

    options, is_frozen = job.resource_options, job.config.recipe == FROZEN_RECIPE
    if is_frozen and options.gpus_per_trial is None:
        options = replace(options, gpus_per_trial=0)  # only extraction is faster on a GPU
    executor = Executor(cluster, options, estimate)
    if not job.has_started(directory):
        executor.check_time_limit(job.config.steps, job.deadline)
    with lock_output_directory(directory):
        job = job.prepare_directory(directory)
        with (
            logs.log_to_directory(directory),
            RunStore(directory / job.database_name, write=True) as store,
        ):
            logger.debug(f"Command: {job.request.command}")
            queue = _create_queue(job, directory, store, executor)
            lines = job.describe_plan(queue, data)
            lines += preamble.describe_cluster(executor.allocator) if cluster else []
            logger.info("\n".join(lines))
            if is_frozen and queue.has_work():
                from tuner.jobs.features import prepare_features

                job = replace(job, data=(data := prepare_features(job, data, cluster)))
            if executor.count_slots():
                for line in preamble.describe_time_estimate(queue, job.config.steps):
                    logger.info(line)
            if calibrated_job := job.run_calibration(directory, queue, executor):
                job, queue = (
                    calibrated_job,
                    _create_queue(calibrated_job, directory, store, executor),
                )
            _execute_runs(job, directory, queue, data, executor)


def _stage_artifacts(job: Job, cluster: Cluster | None) -> DataSplits:
    """Return the job's data. On a cluster, it refers to files that any node can fetch."""
    assert job.data
    if not cluster:
        return job.data
    from tuner.execution import artifacts

    if job.resource_options.gpus_per_trial != 0:
        cluster.has_gpus(job.deadline)  # waits for workers that may have the only GPUs
    is_staged = artifacts.get_artifact_names(job.data)
    data, images = (job.data, []) if is_staged else artifacts.create_image_artifacts(job.data)
    weights = artifacts.create_weight_artifacts(job.get_largest_configs(), job.weight_artifacts)
    for artifact in [*images, *weights.values()]:
        artifacts.cache_artifact(artifact)
    names = {key: artifact.name for key, artifact in weights.items()}
    return replace(data, weight_artifacts={**job.weight_artifacts, **names})


def _create_queue(job: Job, directory: Path, store: RunStore, executor: Executor) -> RunQueue:
    queue = RunQueue(
        store,
        job.create_planner(directory, store),
        executor.threads,
        _create_checkpoint_store(job, directory),
        job.deadline,
        executor.seconds_per_step,
    )
    if slots := executor.count_slots():
        queue.set_slot_count(slots)
    return queue


def _create_checkpoint_store(job: Job, directory: Path) -> FileStore:
    if root := job.resource_options.storage or job.checkpoint_root:
        base, separator, query = root.partition("?") if "://" in root else (root, "", "")
        name = f"uda-tuner-{job.get_checkpoint_name()}"
        return FileStore(f"{base.rstrip('/')}/{name}{separator}{query}")
    return FileStore(str(directory.absolute() / CHECKPOINT_DIRECTORY))


class _PeriodicTask:
    """Calls `task` every `interval` seconds, or less often if it would take too much time."""

    def __init__(self, interval: float, task: Callable[[], None]) -> None:
        self.interval, self.task, self.due_time = interval, task, time.monotonic() + interval

    def run_if_due(self) -> None:
        if (start := time.monotonic()) >= self.due_time:
            self.task()
            duration = time.monotonic() - start
            self.due_time = start + max(self.interval, duration / MAX_REFRESH_TIME_FRACTION)


def _execute_runs(
    job: Job, directory: Path, queue: RunQueue, data: DataSplits, executor: Executor
) -> None:
    from tuner.reporting.progress import Progress

    report = LiveReport(directory)

    def write_tables(with_sensitivity: bool) -> None:
        if not job.checkpoint_root:  # for a remote job, the user's machine writes them
            job.write_tables(directory, queue.store, with_sensitivity)

    def write_report(with_estimates: bool) -> None:
        write_tables(with_estimates)
        if not job.checkpoint_root:
            report.refresh(with_figures=with_estimates)

    progress = Progress(queue, partial(job.describe_progress, queue))
    tables = _PeriodicTask(TABLE_INTERVAL_SECONDS, partial(write_tables, False))
    report_task = _PeriodicTask(REPORT_INTERVAL_SECONDS, partial(write_report, False))
    sensitivity = _PeriodicTask(SENSITIVITY_INTERVAL_SECONDS, partial(write_report, True))

    def refresh_outputs() -> None:
        progress.update()
        tables.run_if_due()
        sensitivity.run_if_due()
        report_task.run_if_due()

    try:
        with progress:
            executor.execute_runs(queue, data, refresh_outputs, job.is_single_run)
    except StopRequested:
        logger.info(f"\nStopped. Finished runs are kept. To resume: {job.request.command}")
        raise
    finally:
        write_tables(True)
        report.refresh(with_figures=False, is_running=False)
