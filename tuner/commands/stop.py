"""`stop`: end a running study or training cleanly, on this machine or on a cluster."""

import time
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from trainables.errors import UserError
from tuner import filesystem
from tuner.jobs.job import STOP_FILE
from tuner.jobs.outputs import write_fetched_outputs
from tuner.remote.client import ClusterUnreachableError
from tuner.remote.session import RemoteSession
from tuner.storage.remote_job import RECORD_FILE, RemoteJobRecord
from tuner.storage.study_spec import SPEC_FILE

STOP_TIMEOUT_SECONDS, POLL_SECONDS = 180, 0.3


def run_command(args: Namespace) -> None:
    directory: Path = args.study
    if not any(
        (directory / name).exists() for name in (filesystem.LOCK_FILE, RECORD_FILE, SPEC_FILE)
    ):
        raise UserError(f"{directory} is not a study or a model.")
    deadline, was_remote = time.monotonic() + STOP_TIMEOUT_SECONDS, RemoteJobRecord.load(directory)
    if not (was_remote or filesystem.is_locked(directory)):
        return print(f"{directory} is not running.")
    try:
        while (record := RemoteJobRecord.load(directory)) or filesystem.is_locked(directory):
            if record:
                _stop_remote_job(directory, record, args.force, deadline)
            else:
                (directory / STOP_FILE).touch()
                _wait_for_next_poll(directory, deadline)
    finally:
        (directory / STOP_FILE).unlink(missing_ok=True)
    print(f"Stopped. Finished runs are in {directory}. To resume, repeat the original command.")
    if was_remote:
        write_fetched_outputs(directory)


def _wait_for_next_poll(directory: Path, deadline: float) -> None:
    if time.monotonic() > deadline:
        raise UserError(f"{directory} did not stop within {STOP_TIMEOUT_SECONDS} s. Try again.")
    time.sleep(POLL_SECONDS)


def _stop_remote_job(
    directory: Path, record: RemoteJobRecord, force: bool, deadline: float
) -> None:
    with RemoteSession(directory, record) as session:
        try:
            while RemoteJobRecord.load(directory) == record:
                session.request_stop()
                # If another command holds the lock, that command fetches the results.
                with (
                    suppress(filesystem.DirectoryLockedError),
                    filesystem.lock_directory(directory),
                ):
                    session.poll_job()
                _wait_for_next_poll(directory, deadline)
        except ClusterUnreachableError as error:
            if not force:
                raise session.create_unreachable_error(error) from None
            (directory / STOP_FILE).touch()  # for a command that is still trying to attach
            while filesystem.is_locked(directory):
                _wait_for_next_poll(directory, deadline)
            (directory / RECORD_FILE).unlink(missing_ok=True)
            print("The cluster cannot be reached. Its results since the last fetch are discarded.")
