"""A job: a validated request that can run on this machine or be sent to a cluster."""

import hashlib
import json
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from trainables.config import Config
from trainables.data.tasks import TASKS, DataPaths
from trainables.errors import UserError
from trainables.settings import Value
from tuner import filesystem
from tuner.execution import signals
from tuner.execution.resources import ResourceOptions
from tuner.jobs.request import JobRequest
from tuner.scheduling.planner import Planner
from tuner.scheduling.run_queue import RunQueue
from tuner.storage.remote_job import RemoteJobRecord, split_arguments
from tuner.storage.run_store import RunStore

if TYPE_CHECKING:
    from trainables.data.splits import DataSplits
    from trainables.training.profiling import ResourceEstimate
    from tuner.execution.cluster import Cluster
    from tuner.execution.executor import Executor

STOP_FILE, CHECKPOINT_DIRECTORY = ".stop", "checkpoints"
DIGEST_PREFIX = "v3-"  # a record without it has a digest that this version cannot recompute
SHUTDOWN_SECONDS = 8  # reserved from --time, to stop Ray and write the tables and the report


@contextmanager
def lock_output_directory(directory: Path, is_remote: bool = False) -> Iterator[None]:
    """Hold the write lock on `directory`, and end the block if the `stop` command requests it.

    `is_remote` says whether the caller expects a cluster to be running the directory's job.
    """
    with filesystem.lock_directory(directory):
        if bool(RemoteJobRecord.load(directory)) != is_remote:
            raise UserError(f"another command has just moved {directory}. Repeat this command.")
        (directory / STOP_FILE).unlink(missing_ok=True)
        with signals.watch_stop_file(directory / STOP_FILE):
            yield


def compute_deadline(request: JobRequest) -> float:
    """Return when training must end to meet `--time`, on `time.monotonic`."""
    return time.monotonic() + (request.time or math.inf) - SHUTDOWN_SECONDS


def resolve_resource_options(request: JobRequest) -> ResourceOptions:
    storage = request.storage
    if storage and "://" not in storage:
        storage = str(Path(storage).expanduser().absolute())
    return ResourceOptions(request.workers, request.threads, request.gpus_per_trial, storage)


@dataclass(frozen=True, kw_only=True)
class Job(ABC):
    """Subclasses supply what differs between commands, and `driver.run_job` calls them in order.

    A method's `directory` is where the job writes on the machine that runs it. On a cluster's head
    that differs from `output_directory`, which is the path that the user knows.
    """

    database_name: ClassVar[str]

    request: JobRequest
    config_values: dict[str, object]  # as `Config.parse` takes them
    data_paths: DataPaths
    resource_options: ResourceOptions
    output_directory: Path
    deadline: float = math.inf  # on `time.monotonic`
    # These are filled in by the first machine that has the files.
    inferred_defaults: dict[str, Value] | None = None
    data: DataSplits | None = None
    weight_artifacts: Mapping[str, str] = field(default_factory=dict)  # as in `DataSplits`
    checkpoint_root: str | None = None  # set only on a head that the job was sent to

    @property
    def config(self) -> Config:
        """The reference config of a study, or the config of a final model."""
        return Config.parse((self.inferred_defaults or {}) | self.config_values)

    @property
    def is_single_run(self) -> bool:
        """Whether the job has one run, which this machine can execute without starting Ray."""
        return False

    def compute_digest(self) -> str:
        """Return the job's identity, which does not depend on the order of its options."""
        values = [self.config_values, self.data_paths, self.resource_options, self.get_identity()]
        text = json.dumps(values, default=vars, sort_keys=True)
        return DIGEST_PREFIX + hashlib.sha256(text.encode()).hexdigest()[:16]

    def matches_record(self, record: RemoteJobRecord) -> bool:
        """Return whether `record` belongs to a remote job that does the same work as this one."""
        if record.request_digest.startswith(DIGEST_PREFIX):
            return record.request_digest == self.compute_digest()
        return split_arguments(record.command) == split_arguments(self.request.command)

    def has_local_images(self) -> bool:
        """Return whether this machine has the images or can download them."""
        if paths := self.data_paths.get_set_paths():
            return any(path.exists() for path in paths.values())
        task = TASKS[self.config.task]
        if task.collection == "digits" and not self.data_paths.data:
            return True
        from trainables.data.files.file_sets import is_dataset_present

        return is_dataset_present(task, self.data_paths.get_data_directory())

    def load_data(self, directory: Path, has_gpus: Callable[[], bool]) -> Self:
        """Return the job with its inferred defaults and its data, if it lacks them."""
        job = self
        if job.inferred_defaults is None:
            job = job.infer_defaults(
                directory, lambda: job.resource_options.gpus_per_trial != 0 and has_gpus()
            )
        if job.data is None:
            from trainables.data.loading import load_splits

            resolutions = (
                configs[0].build_settings().resize_size
                for configs in (job.get_largest_configs(), job.get_fingerprint_configs())
            )
            job = replace(job, data=load_splits(job.config.task, job.data_paths, *resolutions))
        return job

    def get_fingerprint_configs(self) -> list[Config]:
        """Return the largest of the configs that define the evaluation sets and the fingerprint."""
        return self.get_largest_configs()

    @abstractmethod
    def get_identity(self) -> object:
        """Return the subclass's options that distinguish this job from another."""

    def infer_defaults(self, directory: Path, has_gpus: Callable[[], bool]) -> Self:
        """Return the job with `inferred_defaults` that suit the images and the hardware."""
        raise NotImplementedError

    @abstractmethod
    def get_largest_configs(self) -> list[Config]:
        """Return the most expensive config that may run, for each backbone that may run."""

    @abstractmethod
    def bind_data(self, directory: Path, data: DataSplits, cluster: Cluster | None) -> Self:
        """Return the job for training on `data`, which must match what `directory` stores."""

    @abstractmethod
    def estimate_resources(self, data: DataSplits) -> ResourceEstimate | None:
        """Return the measured time and memory of a run, or None if it is known to be small."""

    def has_started(self, directory: Path) -> bool:
        """Return whether an earlier command began this work, and so may have left checkpoints."""
        return (directory / self.database_name).exists()

    @abstractmethod
    def prepare_directory(self, directory: Path) -> Self:
        """Write the job's metadata to the locked `directory`."""

    @abstractmethod
    def get_checkpoint_name(self) -> str:
        """Return the name of the job's checkpoint directory in shared storage."""

    @abstractmethod
    def create_planner(self, directory: Path, store: RunStore) -> Planner: ...

    @abstractmethod
    def describe_plan(self, queue: RunQueue, data: DataSplits) -> list[str]:
        """Return the lines that are shown before training."""

    def run_calibration(self, directory: Path, queue: RunQueue, executor: Executor) -> Self | None:
        """Return an updated job if it needed a preliminary run before `queue` can start."""
        return None

    def describe_progress(self, queue: RunQueue) -> list[str]:
        """Return the lines that are shown below the running runs."""
        return []

    def write_tables(self, directory: Path, store: RunStore, with_sensitivity: bool) -> None:  # noqa: B027
        """Refresh the files that users read while the job runs."""

    @abstractmethod
    def write_outputs(self) -> None:
        """Write and print the results. It runs on the user's machine, from the directory alone."""
