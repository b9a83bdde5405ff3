"""Running a job where the user asked: with this process as the driver, or on a cluster's head."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from trainables.errors import UserError
from tuner.execution.cluster import Cluster, connect_to_cluster, format_connection_advice
from tuner.execution.signals import StopRequested
from tuner.jobs.driver import run_job
from tuner.jobs.job import Job, lock_output_directory
from tuner.jobs.request import JobRequest
from tuner.remote import node, targets
from tuner.remote.client import ClusterUnreachableError, HeadClient
from tuner.remote.session import RemoteSession
from tuner.reporting.formatting import format_command
from tuner.storage.remote_job import ClusterEndpoint, RemoteJobRecord

REPLAYED_LINE_COUNT = 20  # of the output that was written while no command was attached
WORKER_POLL_SECONDS = 10

logger = logging.getLogger(__name__)


class LocalRunner:
    """This process is the driver, of a local Ray or of a `cluster` that it has joined."""

    def __init__(self, cluster: Cluster | None) -> None:
        self.cluster = cluster

    def has_gpus(self) -> bool:
        from tuner.execution.local_resources import count_gpus

        return self.cluster.has_gpus() if self.cluster else bool(count_gpus())

    def load_data[T: Job](self, job: T) -> T:
        return job.load_data(job.output_directory, self.has_gpus)

    def run(self, job: Job) -> None:
        if not _finish_remote_job(job, None):
            run_job(self.load_data(job), job.output_directory, self.cluster)


class RemoteRunner:
    """The cluster's head runs the driver, and this process streams its output and results."""

    def __init__(self, client: HeadClient) -> None:
        self.client = client

    def has_gpus(self) -> bool:
        if self.client.fetch_cluster_info()["is_waiting_for_workers"]:
            logger.info("Waiting for the workers to join, since the defaults depend on their GPUs.")
            while self.client.fetch_cluster_info(True)["is_waiting_for_workers"]:
                time.sleep(WORKER_POLL_SECONDS)
        return self.client.fetch_cluster_info()["has_gpus"]

    def load_data[T: Job](self, job: T) -> T:
        """Load the images if this machine has them. Otherwise the head loads them."""
        return job.load_data(job.output_directory, self.has_gpus) if job.has_local_images() else job

    def run(self, job: Job) -> None:
        if not _finish_remote_job(job, self.client):
            from tuner.remote import submission

            endpoint = self.client.endpoint
            login = f"{endpoint.ssh['ssh_user']}@{endpoint.host}, from " if endpoint.host else ""
            logger.info(f"Running on the cluster at {login}{endpoint.name}")
            self.client.fetch_cluster_info()  # fails early, since reading the images can be slow
            uploaded_job = submission.upload_artifacts(self.load_data(job), self.client)
            with lock_output_directory(job.output_directory):
                _stream_job(submission.submit_job(uploaded_job, job.compute_digest(), self.client))


@contextmanager
def open_runner(request: JobRequest) -> Iterator[LocalRunner | RemoteRunner]:
    """Yield the runner for the machine or cluster that `request` selects."""
    target = targets.select_target(
        local=request.local, cluster=request.cluster, address=request.address
    )
    if isinstance(target, ClusterEndpoint):
        try:
            with HeadClient(target) as client:
                yield RemoteRunner(client)
        except ClusterUnreachableError as error:
            advice = format_connection_advice(None if target.url else target.name)
            raise UserError(
                f"the cluster at {target.url or target.host} cannot be reached: "
                f"{str(error).rstrip('.')}. {advice}"
            ) from None
    elif target:
        logger.info(f"Running on the cluster at {target}")
        token_path = node.TOKEN_FILE if target == node.get_cluster_address() else None
        with connect_to_cluster(target, token=token_path) as cluster:
            yield LocalRunner(cluster)
    else:
        if request.gpus_per_trial == 0:
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        yield LocalRunner(None)


def _finish_remote_job(job: Job, client: HeadClient | None) -> bool:
    """Fetch or attach to a remote job of the output directory, if it has one.

    Return whether that was this same `job`, and it has succeeded.
    """
    if not (record := RemoteJobRecord.load(directory := job.output_directory)):
        return False
    is_same_job = job.matches_record(record)
    with (
        lock_output_directory(directory, is_remote=True),
        RemoteSession(directory, record) as session,
    ):
        try:
            output = session.poll_job()
        except ClusterUnreachableError as error:
            output = _poll_new_endpoint(session, client, error)
        if session.is_lost:
            logger.info(f"On the cluster, {session.failure_cause}.")
        if session.is_released:
            return (
                is_same_job and session.exit_status is not None and not session.exit_status["code"]
            )
        if not (is_same_job and client):
            raise UserError(
                f"{directory} is running on the cluster of {record.endpoint.name}. Attach with: "
                f"{record.command}  Or stop it with: {format_command('stop', directory)}"
            )
        heading = f"Attached to {directory}, on the cluster of {record.endpoint.name}"
        _stream_job(session, [heading, *output.splitlines()[-REPLAYED_LINE_COUNT:]])
    return True


def _poll_new_endpoint(
    session: RemoteSession, client: HeadClient | None, error: ClusterUnreachableError
) -> str:
    """Poll through `client`, since the head's address, key or port may have changed."""
    with suppress(ClusterUnreachableError):
        if client and client.fetch_cluster_info()["node"] == session.record.node:
            session.set_endpoint(client.endpoint)
            return session.poll_job()
    raise session.create_unreachable_error(error) from None


def _stream_job(session: RemoteSession, first_lines: Sequence[str] = ()) -> None:
    try:
        for line in first_lines:
            logger.info(line)
        session.stream_output()
    except StopRequested:
        logger.info(
            "\nDetached. The job keeps running on the cluster.\n"
            f"To attach again: {session.record.command}\n"
            f"To stop it: {format_command('stop', session.directory)}"
        )
        raise
    if not (status := session.exit_status):
        raise UserError(
            f"the job ended early: {session.failure_cause}. Finished runs are kept here. Use "
            f"`ray up` if Ray is down on the cluster, then resume with: {session.record.command}"
        )
    if status["error"]:
        error_class = RuntimeError if status.get("is_internal") else UserError
        raise error_class(f"on the cluster: {status['error']}")
    if status["code"]:
        raise StopRequested(status["code"] - 128)
