"""Running a `JobRequest` in a child process, which isolates Ray, signals and the environment."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

from trainables.errors import UserError
from tuner import logs
from tuner.commands import training
from tuner.execution import signals
from tuner.jobs.request import JobRequest
from tuner.system_errors import translate_system_errors


def run_in_subprocess(request: JobRequest) -> Path:
    """Run `request`, print its output, and return its output directory.

    Bad input raises `UserError`, and an internal error raises `RuntimeError` with its traceback.
    """
    import_paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {
        "PYTHONPATH": os.pathsep.join(import_paths),
        "PYTHONIOENCODING": "utf-8:backslashreplace",
    }
    with tempfile.TemporaryDirectory() as directory:  # only this user can write there
        request_path, result_path = Path(directory, "request"), Path(directory, "result")
        request_path.write_bytes(pickle.dumps(request))
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, request_path, result_path],
            stdout=subprocess.PIPE,
            encoding="utf-8",
            env=os.environ | variables,
        ) as process:
            _forward_output(process)
        if not result_path.exists():
            raise RuntimeError(f"The job's process died with exit code {process.returncode}.")
        result = pickle.loads(result_path.read_bytes())
    if isinstance(result, Exception):
        raise result
    return result


def _forward_output(process: subprocess.Popen[str]) -> None:
    assert process.stdout
    try:
        for line in process.stdout:  # a notebook shows only what Python prints
            print(line, end="", flush=True)
    except KeyboardInterrupt:
        with suppress(subprocess.TimeoutExpired):  # a terminal's Ctrl-C reaches the child too
            process.wait(1)
        process.send_signal(signal.SIGINT)
        print(process.stdout.read(), end="")
        raise


def _run_request(request: JobRequest) -> Path | Exception:
    logs.configure_console_logging()
    try:
        with (
            signals.handle_signals(signals.raise_stop_requested),
            translate_system_errors(request.out or request.study),
        ):
            return training.run_command(request)
    except signals.StopRequested:
        return UserError("the job was stopped before it finished. Repeat the call to resume it.")
    except UserError as error:
        return UserError(str(error))
    except Exception:
        return RuntimeError(f"The job failed with an internal error:\n{traceback.format_exc()}")


if __name__ == "__main__":
    outcome = _run_request(pickle.loads(Path(sys.argv[1]).read_bytes()))
    Path(sys.argv[2]).write_bytes(pickle.dumps(outcome))
