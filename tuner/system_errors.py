"""Translating operating system and SQLite errors into messages with a cause and a remedy."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainables.errors import UserError
from tuner.filesystem import explain_full_disk

POSIX_MODULES = ("fcntl", "resource")


@contextmanager
def require_posix() -> Iterator[None]:
    """Raise `UserError` if the block imports a module that only POSIX systems have."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in POSIX_MODULES:
            raise
        raise UserError(
            f"this command needs Python's {error.name} module, which this operating system lacks. "
            "On Windows, use Linux or WSL."
        ) from None


@contextmanager
def translate_system_errors(output_path: Path) -> Iterator[None]:
    """Raise `UserError` for I/O errors of a command that writes to `output_path`."""
    try:
        with explain_full_disk(output_path):
            yield
    except BrokenPipeError:
        raise
    except sqlite3.Error as error:
        raise UserError(f"cannot use the SQLite database in {output_path}: {error}.") from None
    except OSError as error:
        raise UserError(
            f"{error.filename}: {error.strerror}." if error.filename else str(error)
        ) from None
