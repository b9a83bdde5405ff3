"""The entry point of every command that trains: from a `JobRequest` to its output directory."""

from pathlib import Path

from tuner.commands.status import fetch_remote_state
from tuner.jobs.job import Job
from tuner.jobs.measurement_job import resolve_measurement_job
from tuner.jobs.request import JobRequest
from tuner.jobs.search_job import resolve_search_job
from tuner.jobs.train_job import TrainJob, resolve_train_job
from tuner.remote.runners import open_runner
from tuner.storage.remote_job import RemoteJobRecord


def resolve_job(request: JobRequest) -> Job:
    """Validate `request` as far as possible without reading the images, and return its job."""
    if request.kind == "search":
        return resolve_search_job(request)
    if request.kind == "train":
        return resolve_train_job(request)
    if record := RemoteJobRecord.load(request.study):  # the local copy may lack the best config
        fetch_remote_state(request.study, record)
    return resolve_measurement_job(request)


def run_command(request: JobRequest) -> Path:
    """Run `request` on this machine or on a cluster, and return its output directory."""
    job = resolve_job(request)
    with open_runner(request) as runner:
        if isinstance(job, TrainJob) and not request.out:  # the default name hashes the data
            job = runner.load_data(job).with_output_directory()
        runner.run(job)
    job.write_outputs()
    return job.output_directory
