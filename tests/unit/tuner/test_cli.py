"""Argument parsing, and the messages for bad input and operating system errors."""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.cli import ROOT

from tuner import cli
from tuner.commands import report
from tuner.commands.options import parse_duration


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("uarn --set tua=0.9", "--set: 'tua' is not a setting of UARN. Did you mean 'tau'?"),
        ("uarn --set tau=2", "tau: must be at most 1"),
        ("uarn --set tau", "expected one NAME=VALUE"),
        ("uarn --lr 0.1", "needs its own --set"),
        ("uarn --trails 5", "Did you mean --trials?"),
        ("htan --set order=-1", "order: must be at least 0"),
        ("uarn --task usps-minst", "Did you mean 'usps-mnist'?"),
        ("uarn --objective test-accuracy", "is not an objective"),
        ("uarn --space nowhere.yaml", "nowhere.yaml: No such file"),
        ("uarn --trials 0", "--trials: must be at least 1"),
        ("uarn --time 20", "such as 90s"),
        ("uarn --first-rung 900", "must be below the 900 steps"),
        ("uarn --first-rung 9 --no-prune", "not allowed with"),
        ("uarn --out file/study", "cannot write to file/study"),
        ("uarn --task usps-mnist --data file/data", "usps.bz2 is missing"),
        ("urn", "invalid choice"),
        ("status .", "is not a study"),
        ("export nowhere", "is not a study"),
        ("train urn", "Did you mean 'uarn'?"),
        ("train best.yaml", "best.yaml: No such file"),
        ("train file", "names no method"),
        ("train dann --set mu=1", "'mu' is not a setting of DANN"),
    ],
)
def test_bad_input_is_a_one_line_error_and_writes_nothing(
    run_cli_expecting_error, arguments, message
):
    Path("file").write_text("lr: 0.1")
    assert message in run_cli_expecting_error(*arguments.split())
    assert list(Path().iterdir()) == [Path("file")]


@pytest.mark.parametrize(
    "command",
    [
        "uarn --source a --target b --target c",
        "uarn --space a.yaml --space b.yaml",
        "uarn --trials 5 --tri 6",
        "train uarn --seeds 1 --seeds 2",
        "sweep study --cluster a.yaml --cluster b.yaml",
        "predict model images --out a.csv --out b.csv",
    ],
)
def test_option_rejects_a_second_value(run_cli_expecting_error, command):
    arguments = command.split()
    assert f"{arguments[-4]}: it takes one value" in run_cli_expecting_error(*arguments)


def test_option_accepts_a_repeat_of_the_same_value():
    assert cli.parse_arguments(["train", "uarn", "--seeds", "2", "--seeds", "2"]).seeds == 2


@given(st.integers(0, 99), st.integers(0, 59), st.integers(1, 59))
def test_parse_duration_sums_its_terms(hours, minutes, seconds):
    expected = 3600 * hours + 60 * minutes + seconds
    assert parse_duration(f"{hours}h{minutes}m{seconds}s") == expected
    assert parse_duration(f"{hours} Hours {minutes}.0 min {seconds} sec") == expected


def test_no_module_beside_run_py_shadows_a_library():
    module_names = {path.stem for path in (ROOT / "tuner").glob("[a-z]*")}
    assert "cli" in module_names
    assert not module_names & {*sys.stdlib_module_names, "optuna", "ray", "torch"}


def write_to_full_device(args):
    Path("/dev/full").write_text("text")


def write_to_full_database(args):
    with closing(sqlite3.connect("full.db")) as connection:
        connection.executescript("PRAGMA max_page_count = 1; CREATE TABLE runs (id)")


needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


@pytest.mark.parametrize(
    "write", [pytest.param(write_to_full_device, marks=needs_full_device), write_to_full_database]
)
def test_full_disk_error_names_the_cause_and_the_path(run_cli_expecting_error, monkeypatch, write):
    monkeypatch.setattr(report, "run_command", write)
    message = run_cli_expecting_error("report", "my/study")
    assert message.startswith("error: the disk is full")
    assert "under my/study (" in message
