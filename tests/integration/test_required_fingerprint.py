"""`train` reports no test accuracy on images that may have been used to select its config."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from support.images import create_domain, save_image
from support.simulation import create_spec

from trainables.config import Config
from trainables.data import loading
from trainables.data.tasks import CUSTOM_TASK, DataPaths
from tuner.storage import config_file


@pytest.mark.parametrize(
    ("split_version", "change", "has_test_accuracy"),
    [(1, "", True), (1, "add", False), (2, "add", True), (2, "val", False), (1, "add test", True)],
)
def test_train_withholds_a_test_set_that_changed(run_cli, split_version, change, has_test_accuracy):
    create_domain("a")
    create_domain("b")
    create_domain("c", 2)
    source, target = (str(Path(name).absolute()) for name in "ab")
    data_paths = DataPaths(source=source, target=target, split_version=split_version)
    config = Config.parse({"method": "dann", "task": CUSTOM_TASK, "recipe": "digits", "steps": 1})
    Path("study").mkdir()
    spec = replace(
        create_spec(), fingerprint=loading.load_splits(CUSTOM_TASK, data_paths).fingerprint
    )
    Path("study/study.yaml").write_text(spec.dump())
    Path("study/best.yaml").write_text(config_file.dump_config(config, data_paths, ""))
    if "add" in change:
        save_image("b/down/new.png")
    options = [
        argument for name in ("val", "test") if name in change for argument in (f"--{name}", "c")
    ]
    output = run_cli("train", "study/best.yaml", "--out", "m", *options)
    accuracy = json.loads(Path("m/metrics.json").read_text())["test_accuracy"]
    assert (accuracy is not None) == ("No test accuracy" not in output) == has_test_accuracy
