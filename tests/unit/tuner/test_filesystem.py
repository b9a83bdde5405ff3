"""Backups of edited output files, and the translation of full-disk errors."""

import errno
import logging
import os
import sqlite3
from pathlib import Path

import pytest

from trainables.errors import UserError
from tuner import filesystem
from tuner.system_errors import translate_system_errors


def test_write_output_backs_up_edited_file_and_logs_it(caplog):
    caplog.set_level(logging.INFO, "tuner")
    path = Path("best.yaml")
    filesystem.write_output(path, "first")
    filesystem.write_output(path, "second")
    assert not caplog.records
    path.write_text("edited")
    filesystem.write_output(path, "third")
    assert (path.read_text(), Path("best.backup-1.yaml").read_text()) == ("third", "edited")
    message = "best.yaml may contain your edits, so that version is kept as best.backup-1.yaml."
    assert caplog.record_tuples == [("tuner.filesystem", logging.INFO, message)]


@pytest.mark.parametrize(
    ("error", "expected_path"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "study"),
        (OSError(errno.EDQUOT, os.strerror(errno.EDQUOT), "cache/images"), "cache/images"),
        (sqlite3.OperationalError("database or disk is full"), "study"),
        (RuntimeError(f"cannot serialize: {os.strerror(errno.ENOSPC)}"), "study"),
    ],
)
def test_full_disk_error_is_translated_once(error, expected_path):
    with (
        pytest.raises(UserError, match=rf"^the disk is full under {expected_path} \(") as raised,
        translate_system_errors(Path("outer")),
        filesystem.lock_directory(Path("study")),
    ):
        raise error
    assert "outer" not in str(raised.value)


@pytest.mark.parametrize(
    ("free_bytes", "message"), [(0, "the disk is full"), (2**30, "cannot use the SQLite database")]
)
def test_sqlite_io_error_means_full_disk_only_without_free_space(monkeypatch, free_bytes, message):
    monkeypatch.setattr(filesystem, "_get_free_bytes", lambda path: free_bytes)
    with pytest.raises(UserError, match=message), translate_system_errors(Path("study")):
        raise sqlite3.OperationalError("disk I/O error")
