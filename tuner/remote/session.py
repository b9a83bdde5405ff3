"""Attach to a job on a cluster, stream its output and fetch its results.

The head has the only authoritative study. This machine has a copy and a `RemoteJobRecord`. The
record is deleted only after the head has released the job, so that two machines never continue
the same study.
"""

import logging
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Self

from trainables.errors import UserError
from tuner import filesystem
from tuner.jobs.outputs import LiveReport
from tuner.remote import agent
from tuner.remote.client import ClusterUnreachableError, HeadClient
from tuner.reporting import formatting
from tuner.storage.remote_job import RECORD_FILE, ClusterEndpoint, RemoteJobRecord
from tuner.storage.run_store import RunStore
from tuner.storage.study_spec import SPEC_FILE, STUDY_DATABASE, StudySpec

logger = logging.getLogger(__name__)

SSH_POLL_SECONDS, JOBS_API_POLL_SECONDS = 1.5, 10  # Without SSH, each poll is a Ray job.
MIN_FETCH_INTERVAL_SECONDS, MAX_FETCH_TIME_FRACTION = 5, 0.1
# The limit is a count and not a duration, so that it does not expire while a laptop is suspended.
MAX_CONNECTION_ATTEMPTS, RETRY_DELAY_SECONDS = 24, 5
SENSITIVITY_INTERVAL_SECONDS = 60


class RemoteSession:
    """A context manager that synchronizes a local output directory with its job on a cluster.

    Args:
        directory: The local study or model directory.
        record: The record of the job, which is stored in `directory`.
        client: An open client of the head. By default, entering the session opens one.

    Attributes:
        is_released: Whether the head has released the job, so that `directory` is authoritative.
        is_lost: Whether the job directory disappeared from the head before it was fetched.
        exit_status: The job's "code" and "error", or None if it is running or was killed.
        failure_cause: Why the job ended, if it left no exit status.
    """

    def __init__(
        self, directory: Path, record: RemoteJobRecord, client: HeadClient | None = None
    ) -> None:
        self.directory, self.record = directory, record
        self.client = client or HeadClient(record.endpoint)
        self.is_released = self.is_lost = False
        self.exit_status: dict | None = None
        self.failure_cause = "the job was killed, or the head restarted"
        self._file_versions: dict[str, str] = {}
        self._output_offset, self._report = 0, LiveReport(directory)
        self._next_sensitivity_time = time.monotonic() + SENSITIVITY_INTERVAL_SECONDS

    def __enter__(self) -> Self:
        self.client.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.client.__exit__()

    @property
    def submission_id(self) -> str:
        """The job's id in Ray's Jobs API."""
        return f"uda-tuner-{self.record.id}"

    def set_endpoint(self, endpoint: ClusterEndpoint) -> None:
        """Reach the head through `endpoint` from now on, and store it in the record."""
        self.client.endpoint, self.record = endpoint, replace(self.record, endpoint=endpoint)
        self.record.save(self.directory)

    def _send_request(self, action: str, **arguments: object) -> tuple[agent.Header, agent.Files]:
        return self.client.send_request(action, None, job_id=self.record.id, **arguments)

    def request_stop(self) -> None:
        """Ask the job to stop, without waiting for it."""
        self._send_request("request_stop")

    def poll_job(self, fetch_files: bool = True) -> str:
        """Return the job's new output. If the job has ended, fetch its results and release it.

        The caller must hold the lock of the local directory.

        Args:
            fetch_files: Whether to fetch changed files from a job that is still running.
        """
        output = ""
        # Another command may have released the job already.
        self.is_released = RemoteJobRecord.load(self.directory) != self.record
        while not self.is_released:
            state, files = self._send_request(
                "poll_job",
                offset=self._output_offset,
                client_versions=self._file_versions if fetch_files else None,
            )
            if state.get("is_missing"):
                if state["node"] != self.record.node:
                    raise ClusterUnreachableError(
                        f"its address now leads to {state['node']} instead of {self.record.node}"
                    )
                self.failure_cause = (
                    "the head no longer has the job; another copy of this directory may have "
                    "fetched it"
                )
                self.is_lost = True
                self._finish_sync()
                break
            self._write_fetched_files(files)
            self._file_versions |= state["versions"]
            self._output_offset, self.exit_status = state["offset"], state["exit_status"]
            output += state["output"]
            if state["has_more"]:
                continue
            if state["is_running"] or (not self.exit_status and self._is_pending()):
                if files:
                    self.write_tables(is_due := time.monotonic() > self._next_sensitivity_time)
                    self._report.refresh(with_figures=is_due)
                break
            if fetch_files:
                response, _ = self._send_request("release_job", client_versions=self._file_versions)
                if response["is_released"]:
                    self._finish_sync()
            fetch_files = True
        return output

    def _is_pending(self) -> bool:
        """Return whether a job that does not hold its lock has yet to start, or has died."""
        with suppress(ClusterUnreachableError), self.client.connect_jobs_api() as jobs:
            if not (job_info := jobs.get_job_info(self.submission_id)).status.is_terminal():
                return True
            self.failure_cause = (
                f"Ray reports {(job_info.message or job_info.status).splitlines()[-1][:300]!r}"
            )
        return False

    def _write_fetched_files(self, files: agent.Files) -> None:
        # Databases are written last, because they refer to the other files.
        for name in sorted(files, key=lambda name: name.endswith(".db")):
            path = PurePosixPath("/out", name)
            if ".." in path.parts or not any(
                path.match(f"/out/{pattern}") for pattern in agent.SYNCED_FILES
            ):
                raise UserError(f"the head sent {name!r}, which is not a file of a study or model.")
            (self.directory / name).parent.mkdir(exist_ok=True)
            # The head continued from the local copy of these files, so they need no backup.
            write_file = (
                filesystem.write_atomically
                if name == SPEC_FILE or name.endswith(".db")
                else filesystem.write_output
            )
            write_file(self.directory / name, files[name])

    def write_tables(self, with_sensitivity: bool) -> None:
        """Rebuild a study's Parquet tables, and if `with_sensitivity` its slow estimates too."""
        if (self.directory / SPEC_FILE).exists():
            from tuner.analysis import table_export

            with RunStore(self.directory / STUDY_DATABASE) as store:
                table_export.write_tables(
                    self.directory, StudySpec.load(self.directory), store, with_sensitivity
                )
        if with_sensitivity:
            self._next_sensitivity_time = time.monotonic() + SENSITIVITY_INTERVAL_SECONDS

    def _finish_sync(self) -> None:
        self.write_tables(with_sensitivity=True)
        (self.directory / RECORD_FILE).unlink()
        self.is_released = True

    def stream_output(self) -> None:
        """Print the job's output and fetch its files periodically, until the job is released."""
        next_fetch_time, failure_count = 0.0, 0
        while not self.is_released:
            start_time = time.monotonic()
            try:
                print(self.poll_job(fetch_files=start_time >= next_fetch_time), end="", flush=True)
            except ClusterUnreachableError as error:
                if (failure_count := failure_count + 1) == 1:
                    logger.info("Lost the connection to the cluster (%s). Retrying.", error)
                if failure_count == MAX_CONNECTION_ATTEMPTS:
                    raise self.create_unreachable_error(error) from None
                time.sleep(RETRY_DELAY_SECONDS)
                continue
            if failure_count:
                logger.info("Reconnected to the cluster.")
            failure_count = 0
            if start_time >= next_fetch_time:
                interval = (time.monotonic() - start_time) / MAX_FETCH_TIME_FRACTION
                next_fetch_time = start_time + max(MIN_FETCH_INTERVAL_SECONDS, interval)
            if not self.is_released:
                time.sleep(JOBS_API_POLL_SECONDS if self.record.endpoint.url else SSH_POLL_SECONDS)

    def create_unreachable_error(self, error: ClusterUnreachableError) -> UserError:
        """Return an error that reports the cause in `error` and tells the user how to recover."""
        return UserError(
            f"{self.directory} is on the cluster of {self.record.endpoint.name}, which cannot be "
            f"reached: {error}. The job may still be running. Try again later, after `ray up` if "
            "necessary. If the cluster is permanently gone, you can resume from the local copy, "
            "with or without --local, after: "
            f"{formatting.format_command('stop', self.directory, '--force')}"
        )
