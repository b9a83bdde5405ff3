"""The request handler on the head. Each process handles one request to store or fetch files.

The client sends this source with every request, and it must work while Ray is down, so it imports
only the standard library. A request or response is a zip archive of a JSON header and any files.
"""

import base64
import fcntl
import io
import json
import os
import platform
import shutil
import sqlite3
import sys
import time
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

STATE_DIRECTORY = Path("~/.uda-tuner").expanduser()
# The entries of a job directory. Jobs that released versions submitted have the same names.
JOB_FILE, OUTPUT_FILE, OUTPUT_DIRECTORY = "order", "output", "out"
EXIT_STATUS_FILE, LOCK_FILE, STOP_FILE, STOP_PLACEHOLDER_FILE = "verdict", "running", "stop", "go"
EXIT_STATUS_BYTES = 4000  # They are allocated in advance, because the disk may fill.
# Databases are read first, because the files that they refer to are written before them.
SYNCED_FILES = (
    "study.db",
    "training.db",
    "study.yaml",
    "config.yaml",
    "model.json",
    "seeds/*.safetensors",
    "logs/*.log",
)
MAX_RESPONSE_BYTES = 2**27  # Files beyond this size are deferred to the next request.
HEADER_FILE, RESPONSE_PREFIX, REQUEST_JOB_PREFIX = "header.json", "response:", "uda-request-"

Header = dict[str, Any]
Files = dict[str, bytes]


def pack_message(header: Header, files: Files) -> bytes:
    """Return a zip archive of `header`, as JSON, and `files`."""
    with zipfile.ZipFile(
        buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1
    ) as archive:
        for name, content in ({HEADER_FILE: json.dumps(header).encode()} | files).items():
            archive.writestr(name, content)
    return buffer.getvalue()


def unpack_message(message: bytes) -> tuple[Header, Files]:
    """Return the header and the files of a `message` from `pack_message`."""
    with zipfile.ZipFile(io.BytesIO(message)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    return json.loads(files.pop(HEADER_FILE)), files


def read_snapshot(path: Path) -> bytes:
    """Return the content of `path`. A database may be mid-transaction, so it is backed up."""
    if path.suffix != ".db":
        return path.read_bytes()
    with (
        closing(sqlite3.connect(path, timeout=30)) as database,
        closing(sqlite3.connect(":memory:")) as backup,
    ):
        database.backup(backup)
        return backup.serialize()


def _iterate_file_versions(job_directory: Path) -> Iterator[tuple[str, str]]:
    """Yield the relative path of each non-empty output file, and a string that changes with it."""
    directory = job_directory / OUTPUT_DIRECTORY
    for path in (path for pattern in SYNCED_FILES for path in directory.glob(pattern)):
        with path.open("rb") as file:  # SQLite's change counter is in bytes 24 to 27.
            stat, prefix = os.fstat(file.fileno()), file.read(28).hex()
        if stat.st_size:
            yield str(path.relative_to(directory)), f"{stat.st_mtime_ns} {stat.st_size} {prefix}"


@contextmanager
def lock_job_directory(job_directory: Path, wait: bool = False) -> Iterator[bool]:
    """Take the lock that a running job holds, blocking if `wait`. Yield whether it was acquired."""
    with (job_directory / LOCK_FILE).open("r+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            yield False
        else:
            yield True


def get_artifact_sizes(cache: str, names: list[str]) -> Header:
    """Return how many bytes of each artifact in `names` are in the directory `cache`."""

    def get_size(path: Path) -> int:
        with suppress(FileNotFoundError):
            return path.stat().st_size
        # A partial file is never reported as complete, because only a last chunk renames it.
        with suppress(FileNotFoundError):
            return max(0, path.with_suffix(".arriving").stat().st_size - 1)
        return 0

    return {name: get_size(Path(cache, name)) for name in names}


def _write_durably(path: Path, content: bytes, offset: int = 0) -> None:
    """Write `content` at `offset` without truncating. Only a write at 0 may create the file."""
    with os.fdopen(os.open(path, os.O_WRONLY | (0 if offset else os.O_CREAT), 0o666), "wb") as file:
        file.seek(offset)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_artifact_chunk(files: Files, cache: str, name: str, start: int, size: int) -> Header:
    """Write one chunk at offset `start` of the artifact `cache/name`, which has `size` bytes.

    Concurrent uploads of one artifact are safe, because they write the same bytes.
    """
    if not (path := Path(cache, name)).exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        partial_path, chunk = path.with_suffix(".arriving"), files["chunk"]
        _write_durably(partial_path, chunk, start)
        if start + len(chunk) == size:
            with suppress(FileNotFoundError):
                partial_path.replace(path)
    return {}


def create_job_directory(files: Files, job_directory: Path) -> Header:
    """Atomically create `job_directory` with `files` and the control files. Return its path."""
    job_directory.parent.mkdir(0o700, parents=True, exist_ok=True)
    (staging_directory := job_directory.with_suffix(".arriving")).mkdir()
    try:
        (staging_directory / OUTPUT_DIRECTORY).mkdir()
        control_files = {
            OUTPUT_FILE: b"",
            LOCK_FILE: b"",
            STOP_PLACEHOLDER_FILE: b" ",
            EXIT_STATUS_FILE: b" " * EXIT_STATUS_BYTES,
        }
        for name, content in (files | control_files).items():
            _write_durably(staging_directory / name, content)
        staging_directory.rename(job_directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
    return {"job_directory": str(job_directory)}


def poll_job(job_directory: Path, offset: int, client_versions: dict[str, str] | None) -> Header:
    """Return the job's state, its new output lines and its changed files.

    Args:
        job_directory: The job's directory on the head.
        offset: How many bytes of output the client has received.
        client_versions: The version of each file that the client has, or None to fetch no files.
    """
    if not job_directory.exists():
        return {"is_missing": True, "node": platform.node()}
    # The lock is tested first: if no job holds it, everything that is read afterwards is final.
    with lock_job_directory(job_directory) as is_idle:
        exit_status = (job_directory / EXIT_STATUS_FILE).read_text().strip()
    with (job_directory / OUTPUT_FILE).open("rb") as file:
        file.seek(offset)
        output = file.read()
    directory, files, versions, has_more = job_directory / OUTPUT_DIRECTORY, Files(), {}, False
    for name, version in () if client_versions is None else _iterate_file_versions(job_directory):
        if client_versions and client_versions.get(name) == version:
            continue
        # Top-level files are not counted, so that a large database cannot defer itself forever.
        if sum(len(content) for path, content in files.items() if "/" in path) > MAX_RESPONSE_BYTES:
            has_more = True
            break
        files[name], versions[name] = read_snapshot(directory / name), version
    # A database is sent only with or after the weights that it refers to.
    for name in [name for name in versions if has_more and name.endswith(".db")]:
        del files[name], versions[name]
    complete_lines = output[: output.rfind(b"\n") + 1]
    return {
        "is_running": not is_idle,
        "exit_status": json.loads(exit_status) if is_idle and exit_status else None,
        "output": complete_lines.decode(errors="replace"),
        "offset": offset + len(complete_lines),
        "versions": versions,
        "has_more": has_more,
        "files": files,
    }


def request_stop(job_directory: Path) -> Header:
    """Create the stop file in `job_directory` by a rename, which works on a full disk too."""
    with suppress(FileNotFoundError):
        (job_directory / STOP_PLACEHOLDER_FILE).rename(job_directory / STOP_FILE)
    return {}


def release_job(job_directory: Path, client_versions: dict[str, str]) -> Header:
    """Delete `job_directory` if no job is running there and all `client_versions` are current."""
    released_directory = job_directory.with_suffix(".released")
    with suppress(FileNotFoundError), lock_job_directory(job_directory) as is_idle:
        if not is_idle or set(_iterate_file_versions(job_directory)) - client_versions.items():
            return {"is_released": False}
        job_directory.rename(released_directory)  # A job that starts late then finds no directory.
    shutil.rmtree(released_directory, ignore_errors=True)
    return {"is_released": True}


ACTIONS = (
    get_artifact_sizes,
    write_artifact_chunk,
    create_job_directory,
    poll_job,
    request_stop,
    release_job,
)


def handle_request(request: bytes) -> bytes:
    """Call the action that `request` names with its header fields and files. Pack the result."""
    header, files = unpack_message(request)
    action: Any = {function.__name__: function for function in ACTIONS}[header.pop("action")]
    if job_id := header.pop("job_id", None):
        header["job_directory"] = STATE_DIRECTORY / "stays" / job_id
    try:
        response: Header = action(**header, **({"files": files} if files else {}))
    except (OSError, sqlite3.Error) as error:
        response = {"error": f"on {platform.node()}: {error}"}
    files = response.pop("files", {})
    return pack_message(response, files)


def _delete_old_request_logs() -> None:
    """Ray keeps the log of a deleted job, and that of a request contains a whole database."""
    with suppress(OSError):
        log_directory = Path("/proc/self/fd/1").readlink().parent
        # Private Ray API: the name of a job's log file.
        for path in log_directory.glob(f"job-driver-{REQUEST_JOB_PREFIX}*.log"):
            if path.stat().st_mtime < time.time() - 120:
                path.unlink()


if __name__ == "__main__":
    if sys.argv[1:]:  # The request is a Ray job, whose output must be text.
        _delete_old_request_logs()
        print(
            RESPONSE_PREFIX
            + base64.b64encode(handle_request(Path(sys.argv[1]).read_bytes())).decode()
        )
    else:
        sys.stdout.buffer.write(handle_request(sys.stdin.buffer.read()))
