"""The feature extraction that precedes the runs of a job with the frozen recipe."""

import logging
import math
import time
from typing import TYPE_CHECKING

from trainables.features.extraction import ExtractionBackend, add_features
from tuner.execution import artifacts
from tuner.execution.local_resources import count_cpus
from tuner.jobs.job import Job
from tuner.reporting.formatting import format_duration

if TYPE_CHECKING:
    from trainables.data.splits import DataSplits
    from tuner.execution.cluster import Cluster

logger = logging.getLogger(__name__)


def _create_backend(job: Job, cluster: Cluster | None) -> ExtractionBackend:
    options = job.resource_options
    if not cluster:
        workers = job.request.workers  # `train` sets `options.workers` to its seed count
        return ExtractionBackend(workers * (options.threads or 1) if workers else count_cpus())
    from tuner.execution.cluster_extraction import ClusterExtractionBackend

    return ClusterExtractionBackend(
        cluster=cluster,
        use_gpu=cluster.get_state().has_gpus() and options.gpus_per_trial != 0,
        max_slot_count=job.request.workers or math.inf,
        deadline=job.deadline,
    )


def prepare_features(job: Job, data: DataSplits, cluster: Cluster | None) -> DataSplits:
    """Return `data` with the features of all configs of `job`, which any node can fetch."""
    start_time = time.monotonic()
    logger.info("Extracting the features that are not cached.")
    data = add_features(
        data, job.get_largest_configs(), _create_backend(job, cluster), job.deadline
    )
    logger.info(f"Features are ready, after {format_duration(time.monotonic() - start_time)}.")
    return artifacts.stage_features(data) if cluster else data
