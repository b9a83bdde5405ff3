"""The `train` command resumes from a checkpoint after `stop`."""

import json
from pathlib import Path

import pytest
from support.cli import ROOT, start_cli, wait_for_exit, wait_until

SITE_DIRECTORY = Path(__file__).parent / "programs" / "short_checkpoint_interval"


def find_checkpoints():
    return [path for path in Path().glob("*/*/" + "?" * 16) if path.is_file()]


@pytest.mark.parametrize("storage", [(), ("--storage", "shared")])
def test_train_resumes_after_stop_and_deletes_checkpoints(
    storage, run_cli, run_cli_expecting_error
):
    command = ("train", "dann", "--steps", 900, "--set", "batch_size=8", "--out", "m", *storage)
    environment = {"PYTHONPATH": f"{SITE_DIRECTORY}:{ROOT}"}
    process = start_cli(*command, env=environment)
    (checkpoint,) = wait_until(find_checkpoints)
    assert checkpoint.parts[0] == ("shared" if storage else "m")
    assert "Stopped" in run_cli("stop", "m")
    assert "train dann --steps 900" in wait_for_exit(process, 143)[0]  # the command to resume
    if not storage:
        assert "another config" in run_cli_expecting_error(*command, "--seed", 5)
    wait_for_exit(start_cli(*command, env=environment))
    assert json.loads(Path("m/metrics.json").read_text())["test_accuracy"] > 0.5
    assert not checkpoint.parent.exists()


@pytest.mark.parametrize("uri", ["/proc/none", "nfs://server/directory"])
def test_train_rejects_unwritable_storage_before_training(uri, run_cli_expecting_error):
    assert "--storage: cannot write" in run_cli_expecting_error("train", "dann", "--storage", uri)
    assert not Path("models").exists()
