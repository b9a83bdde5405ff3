"""The command line in a subprocess: imports, encodings and operating system limits."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import RUN, run_program, start_cli, start_process, wait_for_exit
from support.images import create_domain, save_image
from support.simulation import create_spec, create_stored_study

TRAIN = ("train", "dann", "--source", "a", "--target", "t", "--steps", "1")


@pytest.fixture
def images():
    create_domain("a", 2), save_image("t/1.png")


@pytest.mark.parametrize(
    ("command", "exit_code"),
    [("--help", 0), ("htan --help", 0), ("uarn --set x=1", 1), ("status s", 0)],
)
def test_quick_commands_import_no_large_library(command, exit_code):
    create_stored_study("s", create_spec(trials=3), with_sensitivity=False)
    process = start_process([sys.executable, "-X", "importtime", *RUN[1:], *command.split()])
    _, stderr = wait_for_exit(process, exit_code)
    imported = {line.split("|")[-1].strip() for line in stderr.splitlines()}
    assert "tuner.cli" in imported
    assert not imported & {"torch", "ray", "optuna", "pandas", "sklearn"}


def test_train_prints_names_that_are_not_utf8_or_that_the_locale_cannot_encode(images):
    Path(os.fsdecode(b"a/down/caf\xe9.txt")).touch()
    stdout, _ = wait_for_exit(start_cli(*TRAIN, env={"PYTHONIOENCODING": "ascii"}))
    assert r"caf\xe9.txt" in stdout
    assert r"schr\xe4g" in stdout


@pytest.mark.parametrize("interface", ["cli", "api"])
def test_missing_fcntl_advises_linux_or_wsl(interface):
    _, stderr = run_program("without_fcntl.py", interface, code=1)
    assert stderr.strip().endswith("On Windows, use Linux or WSL.")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_standard_output_is_named(images, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with Path("/dev/full").open("w") as stdout:
        result = subprocess.run([*RUN, *TRAIN], stdout=stdout, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("error: cannot write to standard output: No space left")
