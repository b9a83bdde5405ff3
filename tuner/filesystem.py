"""Atomic writes, backups of edited output files, directory locks and full-disk errors."""

import errno
import hashlib
import logging
import os
import platform
import shutil
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from trainables.data.tasks import get_cache_directory
from trainables.errors import UserError, check_writable

LOCK_FILE = ".lock"
# Matched as text, because SQLite, safetensors and shutil report a full disk without an errno.
DISK_FULL_MESSAGES = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "or disk is full")
MIN_FREE_BYTES = 2**16

logger = logging.getLogger(__name__)


def write_atomically(path: Path, content: str | bytes | Iterable[bytes]) -> None:
    """Write `content` to `path`, so that a reader sees either the old file or the new one."""
    # The name includes the process ID because `report` writes without the directory lock.
    partial_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    content = content.encode() if isinstance(content, str) else content
    try:
        with partial_path.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def compute_digest(path: Path) -> str:
    """Return the first 32 hexadecimal digits of the SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _get_checksum_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.checksum")


def read_checksums(path: Path) -> list[str]:
    """Return the digests that `write_output` recorded for `path`, if it wrote that file."""
    try:
        return _get_checksum_path(path).read_text(errors="replace").split()
    except FileNotFoundError:
        return []


def is_user_file(path: Path) -> bool:
    """Return whether `path` exists with content that `write_output` did not write there."""
    return path.exists() and not (path.is_file() and compute_digest(path) in read_checksums(path))


def has_content(path: Path, content: bytes) -> bool:
    """Return whether `path` is a file that contains exactly `content`."""
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content


def _back_up_user_file(path: Path) -> None:
    if is_user_file(path):
        candidates = (path.with_stem(f"{path.stem}.backup-{index}") for index in count(1))
        backup = path.rename(next(name for name in candidates if not os.path.lexists(name)))
        logger.info("%s may contain your edits, so that version is kept as %s.", path, backup)


def write_output(path: Path, content: str | bytes) -> None:
    """Write a generated file. An edited or foreign file at `path` is first renamed to a backup."""
    content = content.encode() if isinstance(content, str) else content
    checksum = hashlib.sha256(content).hexdigest()[:32]
    if has_content(path, content):
        if checksum not in read_checksums(path):
            write_atomically(_get_checksum_path(path), checksum)
        return
    _back_up_user_file(path)
    # Both digests are recorded first, so the file matches one of them after a crash at any point.
    write_atomically(
        _get_checksum_path(path),
        f"{checksum} {compute_digest(path)}" if path.exists() else checksum,
    )
    write_atomically(path, content)


def remove_output(path: Path) -> None:
    """Delete a generated file that is out of date. An edited or foreign one becomes a backup."""
    _back_up_user_file(path)
    path.unlink(missing_ok=True)
    _get_checksum_path(path).unlink(missing_ok=True)


def _get_free_bytes(path: Path) -> int:
    existing_path = next(filter(os.path.exists, (path, *path.absolute().parents)))
    return shutil.disk_usage(existing_path).free


@contextmanager
def explain_full_disk(output_path: Path) -> Iterator[None]:
    """Raise `UserError` if a block that writes to `output_path` runs out of disk space or quota."""
    try:
        yield
    except Exception as error:
        is_reported = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or any(
            message in str(error) for message in DISK_FULL_MESSAGES
        )
        if isinstance(error, UserError) or not (is_reported or isinstance(error, sqlite3.Error)):
            raise
        # SQLite may report a full disk as an I/O error, or as a file that it cannot open.
        if _get_free_bytes(output_path) < MIN_FREE_BYTES:
            paths = [output_path]
        elif not is_reported:
            raise
        elif filename := getattr(error, "filename", None):
            paths = [Path(filename)]
        else:  # a failed write() has no filename, so list every location that a command writes to
            paths = [output_path, get_cache_directory(), Path(tempfile.gettempdir())]
        locations = (f"{path} ({_get_free_bytes(path) / 2**20:,.0f} MiB free)" for path in paths)
        raise UserError(
            f"the disk is full under {' or '.join(locations)} on {platform.node()}: "
            f"{getattr(error, 'strerror', None) or error}. Existing results are kept. "
            "Free some space, then run the same command."
        ) from None


def check_no_foreign_files(directory: Path, marker_name: str, output_names: Sequence[str]) -> None:
    """Raise `UserError` if `directory` is not writable, or if writing would replace foreign files.

    Args:
        directory: The output directory.
        marker_name: The file whose presence shows that this program created the directory.
        output_names: The files that the command will write.
    """
    check_writable(directory)
    for name in output_names:
        if (directory / name).exists() and not (directory / marker_name).exists():
            raise UserError(f"{directory / name} would be overwritten. Choose another --out.")


class DirectoryLockedError(UserError):
    """Another process holds the directory's lock."""


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold its exclusive write lock, or raise `DirectoryLockedError`.

    The operating system releases the lock however the process ends.
    """
    directory.mkdir(parents=True, exist_ok=True)
    try:
        # The timeout covers the moment for which `is_locked` holds the lock.
        lock = FileLock(directory / LOCK_FILE).acquire(timeout=0.5)
    except Timeout:
        raise DirectoryLockedError(
            f"another command is writing to {directory}. Wait for it to finish, or stop it."
        ) from None
    with lock, explain_full_disk(directory):
        yield


def is_locked(directory: Path) -> bool:
    """Return whether a command holds the write lock of `directory`."""
    if not (directory / LOCK_FILE).exists():  # FileLock would create the file
        return False
    try:
        with FileLock(directory / LOCK_FILE, timeout=0):
            return False
    except OSError as error:  # any OSError other than Timeout means a read-only directory
        return isinstance(error, Timeout)
