"""The log files of a job that runs in this process."""

import logging
from pathlib import Path

import pytest
from support.jobs import read_log

from tuner import logs

TRAIN = ("train", "dann", "--steps", 2, "--out", "m")


def raise_injected_error(*_):
    raise ValueError("injected error")


def test_console_shows_only_info_records_of_this_package(capsys):
    logs.configure_console_logging()
    with logs.log_to_directory(Path()):
        logging.getLogger("tuner.jobs").info("status message")
        logging.getLogger("tuner.jobs").debug("debug message")
        logging.getLogger("library").error("library message")
    logging.getLogger("tuner.jobs").debug("later message")
    assert capsys.readouterr() == ("status message\n", "")
    messages = [line.rpartition(": ")[2] for line in read_log(".", "driver").splitlines()]
    assert messages == ["status message", "debug message", "library message"]


def test_unwritable_log_directory_does_not_stop_the_job(capsys):
    Path("logs").write_text("user data")
    logs.configure_console_logging()
    with logs.log_to_directory(Path()):
        logs.logger.info("status message")
    assert capsys.readouterr() == ("status message\n", "")
    assert Path("logs").read_text() == "user data"


def test_train_logs_a_failed_runs_traceback_and_prints_one_line(
    run_cli_expecting_error, monkeypatch
):
    monkeypatch.setattr("trainables.training.trainer.Trainer.train_until", raise_injected_error)
    assert run_cli_expecting_error(*TRAIN) == "error: seed 0 failed: ValueError: injected error"
    trial_log, driver_log = read_log("m", "trial-0"), read_log("m", "driver")
    assert "Traceback (most recent call last):" in trial_log
    assert "loop.py" in trial_log
    assert "in raise_injected_error" in trial_log
    assert "train dann --steps 2 --out m" in driver_log
    assert "Trial 0 (final) is failed" in driver_log


def test_internal_error_is_raised_and_logged_with_its_traceback(run_cli, monkeypatch):
    monkeypatch.setattr("tuner.execution.executor.Executor.execute_runs", raise_injected_error)
    with pytest.raises(ValueError, match="injected error"):
        run_cli(*TRAIN)
    assert "in raise_injected_error" in read_log("m", "driver")
