"""The Ray job on the head. It supervises a driver or, with no argument, describes the cluster."""

import json
import multiprocessing
import os
import pickle
import platform
import signal
import sqlite3
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainables.data.tasks import get_cache_directory
from trainables.errors import UserError
from tuner import logs
from tuner.execution import signals
from tuner.execution.cluster import connect_to_cluster
from tuner.jobs.driver import run_job
from tuner.jobs.job import Job
from tuner.remote import agent

MAX_DRIVER_ATTEMPTS = 5
STABLE_SECONDS = 60  # a driver that runs this long resets the attempt count


def print_cluster_info() -> None:
    with connect_to_cluster(os.environ["RAY_ADDRESS"], in_job=True) as cluster:
        info = {
            "python": sys.executable,
            "cache": str(get_cache_directory()),
            "node": platform.node(),
            "is_waiting_for_workers": cluster.is_waiting_for_workers(),
            "has_gpus": cluster.get_state().has_gpus(),
        }
    print(agent.RESPONSE_PREFIX + json.dumps(info))


def _write_exit_status(
    job_directory: Path, code: int, error: str = "", is_internal: bool = False
) -> None:
    error = error[: agent.EXIT_STATUS_BYTES // 8]  # JSON escapes may lengthen it
    with (job_directory / agent.EXIT_STATUS_FILE).open("r+") as file:  # its space is preallocated
        file.write(json.dumps({"code": code, "error": error, "is_internal": is_internal}))


def _run_driver(job: Job, job_directory: Path, address: str) -> None:
    directory = job_directory / agent.OUTPUT_DIRECTORY
    logs.configure_console_logging()
    try:
        with (
            signals.handle_signals(signals.raise_stop_requested),
            signals.watch_stop_file(job_directory / agent.STOP_FILE),
            connect_to_cluster(address, in_job=True) as cluster,
        ):
            run_job(job.load_data(directory, cluster.has_gpus), directory, cluster)
    except signals.StopRequested as stop:
        _write_exit_status(job_directory, stop.exit_code)
    except (UserError, OSError, sqlite3.Error) as error:
        _write_exit_status(job_directory, 1, str(error))
    except Exception as error:
        traceback.print_exc(file=sys.stdout)
        _write_exit_status(job_directory, 1, f"{type(error).__name__}: {error}", is_internal=True)
    else:
        _write_exit_status(job_directory, 0)


def supervise_driver(job_directory: Path) -> None:
    """Run the driver as a child process, and restart it if it is killed."""
    job: Job = pickle.loads((job_directory / agent.JOB_FILE).read_bytes())  # from `submit_job`
    job = replace(
        job, deadline=time.monotonic() + job.deadline, checkpoint_root=str(agent.STATE_DIRECTORY)
    )
    output_path = job_directory / agent.OUTPUT_FILE
    print(f"The output is in {output_path}", flush=True)
    os.dup2(os.open(output_path, os.O_WRONLY | os.O_APPEND), sys.stdout.fileno())
    signal.signal(signal.SIGTERM, lambda *_: agent.request_stop(job_directory))
    attempt_count = 0
    while not (job_directory / agent.EXIT_STATUS_FILE).read_text().strip():
        if (job_directory / agent.STOP_FILE).exists():
            return _write_exit_status(job_directory, 128 + signal.SIGTERM)
        if attempt_count == MAX_DRIVER_ATTEMPTS:
            error = f"the driver died {attempt_count} times. Check that the head has enough memory."
            return _write_exit_status(job_directory, 1, error)
        start_time, arguments = time.monotonic(), (job, job_directory, os.environ["RAY_ADDRESS"])
        driver = multiprocessing.get_context("fork").Process(target=_run_driver, args=arguments)
        driver.start()
        driver.join()
        attempt_count = 0 if time.monotonic() - start_time > STABLE_SECONDS else attempt_count + 1


if __name__ == "__main__":
    if not sys.argv[1:]:
        print_cluster_info()
    else:  # the job's directory may have been released before this process started
        with suppress(FileNotFoundError), agent.lock_job_directory(Path(sys.argv[1]), wait=True):
            supervise_driver(Path(sys.argv[1]))
