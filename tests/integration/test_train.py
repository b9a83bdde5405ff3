"""Training one run without Ray: the `train` command on one seed, and `Trial` alone."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file
from support.images import create_domain, save_image
from support.jobs import read_tree

import tuner
from trainables.config import Config
from trainables.data.tasks import DataPaths
from trainables.plugins.schema import RESERVED_NAMES
from trainables.tune import RESOURCES_KEY, RUN_OPTIONS_KEY, Trial
from tuner.reporting.plots import model_plots
from tuner.storage import config_file

DIGITS = "0123456789"


def read_test_accuracy(model_directory):
    return json.loads(Path(model_directory, "metrics.json").read_text())["test_accuracy"]


def test_saved_model_reproduces_the_reported_test_accuracy(run_cli, demo):
    run_cli("train", "htan", "--steps", 30, "--set", "lr=0.03", "--set", "precision=float32")
    (model_directory,) = Path("models").iterdir()
    for index, image in enumerate(demo.test.images):
        save_image(f"test/{index:03}.png", Image.fromarray(image[0]))
    predictions = tuner.predict(model_directory, "test")["label"].astype(int)
    accuracy = read_test_accuracy(model_directory)
    assert accuracy == pytest.approx((predictions == demo.test.labels).mean(), abs=0.003)
    assert accuracy > 0.3


@pytest.mark.parametrize(("method", "map_count"), [("uarn", 4), ("htan", 2)])
def test_figures_match_the_reported_test_accuracy(run_cli, method, map_count):
    run_cli("train", method, "--steps", 5, "--out", "m")
    assert {path.name for path in Path("m/figures").glob("[!.]*")} == {
        f"{name}.{suffix}"
        for name in ("confusion", "tsne", "attention")
        for suffix in ("png", "pdf")
    }
    arrays = load_file("m/seeds/0.exhibits.safetensors")
    matrix = model_plots.plot_confusion_matrix(arrays, DIGITS).axes[0].images[0].get_array()
    percent_correct = matrix.diagonal() @ np.bincount(arrays["test_labels"]) / 500
    assert percent_correct == pytest.approx(100 * read_test_accuracy("m"))
    assert len(model_plots.plot_attention(arrays, DIGITS).axes) == 8 * (1 + map_count) + 1


def test_train_neither_repeats_nor_overwrites_a_model(run_cli, run_cli_expecting_error):
    run_cli("train", "dann", "--steps", 3, "--out", "m")
    expected = read_tree("m")
    assert "Already trained" in run_cli("train", "m/config.yaml", "--out", "m")
    assert "another config" in run_cli_expecting_error("train", "dann", "--steps", 4, "--out", "m")
    assert read_tree("m") == expected


def test_diverged_model_is_an_error_and_is_not_saved(run_cli, run_cli_expecting_error):
    message = run_cli_expecting_error("train", "dann", "--set", "lr=1e6", "--out", "m")
    assert "seed 0 diverged" in message
    assert not Path("m/model.safetensors").exists()
    Path("m/seeds").mkdir()
    Path("m/seeds/0.safetensors").write_text("user data")
    assert "Test accuracy" in run_cli("train", "dann", "--steps", 3, "--out", "m")
    assert Path("m/seeds/0.backup-1.safetensors").read_text() == "user data"


def test_data_directory_is_relative_to_the_config_file(run_cli, digit_data_directory):
    config = Config.parse({"method": "dann", "task": "mnist-usps", "steps": 1})
    Path("project").mkdir()
    Path("project/digits").symlink_to(digit_data_directory)
    Path("project/c.yaml").write_text(config_file.dump_config(config, DataPaths("digits"), ""))
    assert "and 30 test images" in run_cli("train", "project/c.yaml")


def test_list_of_sources_is_relative_to_the_config_file(run_cli):
    create_domain("p/a", 4, ("across",))
    create_domain("p/b", 4, ("down",))
    save_image("p/t/1.png")
    Path("p/c.yaml").write_text("method: dann\nsteps: 1\nsource: [a, b]\ntarget: t")
    run_cli("train", "p/c.yaml", "--out", "model")
    assert json.loads(Path("model/model.json").read_text())["classes"] == ["across", "down"]


def test_plugins_cannot_use_the_executors_config_keys():
    assert {RUN_OPTIONS_KEY, RESOURCES_KEY} <= RESERVED_NAMES


def test_trial_trains_on_a_list_of_sources():
    for name, classes in {"a": ("across",), "b": ("down",), "t": ("across", "down")}.items():
        create_domain(name, 4, classes)
    config = {"method": "source-only", "recipe": "digits", "steps": 1, "target": "t"}
    trial = Trial.__new__(Trial)  # the constructor needs a running Ray
    trial.setup(config | {"source": ["a", "b"]})
    result = trial.step()
    assert (result["step"], result["done"]) == (1, True)
    assert 0 <= result["val_accuracy"] <= 1
