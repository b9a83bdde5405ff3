"""`tuner.search` with its real subprocess: errors, logs and the recorded command."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from support.cli import PROGRAM_DIRECTORY, start_process, wait_for_exit
from support.jobs import read_log

import tuner
from trainables.plugins import loader


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"set": {"tau": 2}}, "tau: must be at most 1"),
        ({"space": "nowhere.yaml"}, "nowhere.yaml: No such file"),
    ],
)
def test_search_raises_user_error_for_bad_input(capfd, keywords, message):
    with pytest.raises(tuner.UserError, match=message) as error:
        tuner.search("uarn", **keywords)
    assert "Traceback" not in str(error.value)
    assert capfd.readouterr() == ("", "")
    assert not list(Path().iterdir())


def test_search_raises_runtime_error_with_the_traceback_of_an_internal_error(capfd, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(PROGRAM_DIRECTORY / "broken_optuna"))
    with pytest.raises(RuntimeError) as error:
        tuner.search("dann", steps=9, out="s")
    for text in (str(error.value), read_log("s", "driver")):
        assert "Traceback (most recent call last):" in text
        assert "in create_planner" in text
        assert "AssertionError: injected error" in text
    assert capfd.readouterr().err == ""


@pytest.mark.ray
def test_search_logs_a_failed_trial_and_its_recorded_command_resumes(capfd, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))  # for the plug-in's trust record
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(loader, "loaded_plugins", {})
    shutil.copy(PROGRAM_DIRECTORY / "failing_method.py", ".")
    study = tuner.search(
        "failing_method:Failing",
        space={"lr": {"low": 0.02, "high": 0.03}},
        set={"batch_size": 16},
        steps=9,
        trials=2,
        confirm=0,
        workers=1,
        no_prune=True,
        out="my study",
    )
    stdout, stderr = capfd.readouterr()
    assert study.trials["state"].tolist() == ["complete", "failed"]
    assert stderr == ""
    assert "injected error" in stdout
    assert "Traceback" not in stdout
    trial_log, driver_log = read_log("my study", "trial-1"), read_log("my study", "driver")
    assert "loop.py" in trial_log
    assert 'failing_method.py", line' in trial_log
    assert "ValueError: injected error" in trial_log
    assert "Trial 0 (search) is complete" in driver_log
    assert "Trial 1 (search) is failed" in driver_log

    command = yaml.safe_load(Path("my study/study.yaml").read_text())["command"]
    assert command in driver_log
    stdout, stderr = wait_for_exit(start_process(shlex.split(command)))
    assert "Resuming: 1 run had ended." in stdout
    assert stderr == ""
    assert tuner.load("my study").trials["lr"].tolist() == study.trials["lr"].tolist()
    assert len(list(Path("my study/logs").glob("trial-1-*.log"))) == 2  # it was retried
