"""Submitting a job to a head: first the artifacts that it lacks, then the directory and the job."""

import logging
import pickle
import shlex
import sys
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from rich.progress import DownloadColumn, Progress

from trainables.errors import UserError
from tuner.execution import artifacts
from tuner.execution.cluster import stage_source_code
from tuner.jobs.job import Job
from tuner.remote import agent
from tuner.remote.client import HeadClient
from tuner.remote.session import RemoteSession
from tuner.storage.remote_job import RemoteJobRecord

MAX_JOBS_API_UPLOAD_BYTES = 2**31  # Ray's head keeps uploads in memory for ten minutes

logger = logging.getLogger(__name__)


def upload_artifacts(job: Job, client: HeadClient) -> Job:
    """Upload the images and weights that this machine has, and return `job` referring to them."""
    images: list[artifacts.Artifact] = []
    if job.data:
        data, images = artifacts.create_image_artifacts(job.data)
        job = replace(job, data=data)
    weights: dict[str, artifacts.Artifact] = {}
    for config in job.get_largest_configs():
        # Until the defaults are inferred, the pretrained backbone is unknown.
        if job.inferred_defaults is not None or config.settings["weights"] != "pretrained":
            with suppress(UserError):  # the head may have the file, or be able to download it
                weights |= artifacts.create_weight_artifacts([config])
    _upload_missing_bytes(client, [*images, *weights.values()])
    return replace(job, weight_artifacts={key: file.name for key, file in weights.items()})


def _upload_missing_bytes(client: HeadClient, files: Iterable[artifacts.Artifact]) -> None:
    cache, by_name = client.fetch_cluster_info()["cache"], {file.name: file for file in files}
    if not by_name:
        return
    uploaded, _ = client.send_request("get_artifact_sizes", cache=cache, names=list(by_name))
    if not (byte_count := sum(file.size - uploaded[name] for name, file in by_name.items())):
        return
    if client.endpoint.url and byte_count > MAX_JOBS_API_UPLOAD_BYTES:
        raise UserError(
            f"the images and weights have {byte_count / 2**30:.1f} GiB, and the limit for a Jobs "
            f"API address is {MAX_JOBS_API_UPLOAD_BYTES // 2**30} GiB. Use --cluster, or copy them "
            "to the head and give their paths there."
        )
    logger.info(f"Sending {byte_count / 1e6:,.1f} MB of images and weights, once.")
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, transient=True, disable=not sys.stdout.isatty()) as progress:
        task = progress.add_task("Uploading", total=byte_count)
        for name, file in by_name.items():
            for start, chunk in file.iterate_chunks(uploaded[name]):
                header = {"cache": cache, "name": name, "start": start, "size": file.size}
                client.send_request("write_artifact_chunk", {"chunk": chunk}, **header)
                progress.advance(task, len(chunk))


def submit_job(job: Job, request_digest: str, client: HeadClient) -> RemoteSession:
    """Start `job` on the head, and return its session. The caller holds the directory's lock."""
    directory, node_name = job.output_directory, client.fetch_cluster_info()["node"]
    # The head needs no files from subdirectories, which are seeds and logs.
    paths = [directory / name for name in agent.SYNCED_FILES if "/" not in name]
    files = {
        f"{agent.OUTPUT_DIRECTORY}/{path.name}": agent.read_snapshot(path)
        for path in paths
        if path.exists() and path.stat().st_size
    }
    # The deadline travels as a duration, because the machines' clocks differ.
    files[agent.JOB_FILE] = pickle.dumps(replace(job, deadline=job.deadline - time.monotonic()), 5)
    command = job.request.command
    record = RemoteJobRecord(uuid.uuid4().hex, client.endpoint, node_name, command, request_digest)
    record.save(directory)  # first, so that no job can run without a local record
    session = RemoteSession(directory, record, client)
    job_directory = client.send_request("create_job_directory", files, job_id=record.id)[0][
        "job_directory"
    ]
    entrypoint = ["exec", client.endpoint.python, "-m", "tuner.remote.supervisor", job_directory]
    with client.connect_jobs_api() as jobs_api, stage_source_code() as source_directory:
        jobs_api.submit_job(
            entrypoint=shlex.join(entrypoint),
            submission_id=session.submission_id,
            runtime_env={"working_dir": source_directory},
            metadata={"command": command},
        )
    return session
