"""Running the command line and helper programs in tests."""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RUN = [sys.executable, str(ROOT / "tuner" / "run.py")]
PROGRAM_DIRECTORY = ROOT / "tests/integration/programs"
PROCESS_TIMEOUT_SECONDS = 300


def get_exit_code(arguments):
    """Run the command line in this process, and return its exit code."""
    # Imported late, because test_acceleration.py also runs on a GPU machine's older Python.
    from tuner import cli

    return cli.main(list(map(str, arguments)))


def start_process(command, env=None):
    """Start `command` in a new process group, with `env` added to the environment."""
    return subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=os.environ | (env or {}),
    )


def start_cli(*arguments, env=None, before=()):
    """Start the command line in a subprocess. `before` is a wrapper command, such as `strace`."""
    return start_process([*before, *RUN, *arguments], env)


def wait_for_exit(process, code=0):
    """Assert that `process` exits with `code`, and return its stdout and stderr."""
    try:
        stdout, stderr = process.communicate(timeout=PROCESS_TIMEOUT_SECONDS)
    finally:
        process.kill()
    assert process.returncode == code, stdout + stderr
    return stdout, stderr


def run_program(name, *arguments, env=None, code=0):
    """Run the script `name` of `PROGRAM_DIRECTORY`, and return its stdout and stderr."""
    import_paths = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    command = [sys.executable, PROGRAM_DIRECTORY / name, *arguments]
    return wait_for_exit(start_process(command, {"PYTHONPATH": import_paths} | (env or {})), code)


def wait_until(condition, seconds=120):
    """Return the first true result of `condition()`, or fail after a timeout of `seconds`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {seconds} s"
        time.sleep(0.2)  # faster polling would take CPU time from the program under test
    return result
