"""Training and inference on custom image directories, without Ray."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file
from support.custom_datasets import TRAIN, write_tiff_set
from support.images import CLASSES, GRAY, create_domain, create_image, save_image

import tuner
from trainables.config import Config
from trainables.data import loading
from trainables.data.tasks import CUSTOM_TASK, DataPaths
from trainables.errors import UserError
from trainables.models.predictor import Predictor
from trainables.training.profiling import ResourceEstimate
from tuner.execution import local_resources
from tuner.storage import config_file
from tuner.storage.model_directory import ModelMetadata


def read_metrics():
    return json.loads(Path("m/metrics.json").read_text())


def test_predict_labels_unlabeled_target_with_source_class_names(run_cli):
    create_domain("a", 60)
    expected_labels = dict(create_domain("b", 4, flat=True, shade=180))  # smaller than a batch
    output = run_cli(*TRAIN, "--steps", 200, "--set", "alpha=0.1")
    assert "Target: 12 unlabeled training, 0 validation and 0 test images." in output
    assert "Estimated time" in output
    assert read_metrics()["test_accuracy"] is None
    shutil.rmtree("a")  # inference must not need the training data
    for name, read_table in (("p.csv", pd.read_csv), ("out/p.parquet", pd.read_parquet)):
        run_cli("predict", "m", "b", "--out", name)
        table = read_table(name)
        assert dict(zip(table["path"], table["label"], strict=True)) == expected_labels
        assert table["confidence"].between(1 / 3, 1).all()
    assert (
        tuner.predict("m", list(expected_labels)[::-1])["label"].tolist()
        == list(expected_labels.values())[::-1]
    )


def test_predict_matches_training_preprocessing(run_cli):
    for name in "ab":
        for path, _ in create_domain(name, 4, resolution=90):
            ImageOps.colorize(Image.open(path), "navy", "gold").crop((0, 0, 90, 70)).save(path)
    backbone_options = (
        "--recipe",
        "photos",
        "--set",
        "backbone=test_resnet",
        "--set",
        "weights=none",
    )
    run_cli(
        *TRAIN,
        "--steps",
        3,
        *backbone_options,
        "--set",
        "image_size=56",
        "--set",
        "precision=float32",
    )
    raw_config, data_paths = config_file.read_config(Path("m/config.yaml"))
    model = Predictor(Config.parse(raw_config), 3, 3, torch.device("cpu"))
    model.method.load_state_dict(load_file("m/model.safetensors"))
    expected = (
        model.predict(loading.load_splits(CUSTOM_TASK, data_paths, 64).target)[0].amax(1).tolist()
    )
    assert sorted(tuner.predict("m", "b")["confidence"]) == pytest.approx(
        sorted(expected), abs=1e-5
    )


def test_balanced_accuracy_averages_over_classes_in_test_set(run_cli):
    create_domain("a", 60)
    create_domain("b", flat=True)
    create_domain("t", 9, ("across",))
    save_image("t/down/mislabeled.png", create_image(0, "x"))
    run_cli(*TRAIN, "--steps", 120, "--test", "t")
    assert (read_metrics()["test_accuracy"], read_metrics()["test_balanced_accuracy"]) == (0.9, 0.5)


def test_train_reports_validation_accuracy_without_test_set(run_cli):
    create_domain("a")
    create_domain("b", flat=True)
    create_domain("v", 2)
    assert "Validation accuracy" in run_cli(*TRAIN, "--steps", 2, "--val", "v")
    assert read_metrics()["test_accuracy"] is read_metrics()["test_interval"] is None


@pytest.fixture
def trained_model(run_cli):
    create_domain("a", 2, ("=1+1", "@x", "+"))
    create_domain("b", 2, flat=True)
    run_cli(*TRAIN, "--steps", 120)


def test_predict_escapes_spreadsheet_formulas_in_csv(run_cli, trained_model):
    shutil.copytree("a", "=a")
    run_cli("predict", "m", "=a", "--out", "predictions.csv")
    table = pd.read_csv("predictions.csv")
    assert set(table["label"]) == {"'=1+1", "'@x", "+"}
    assert all(path.startswith("./=a/") and Path(path).exists() for path in table["path"])


def test_grayscale_model_accepts_color_images(trained_model):
    gray_image = Image.open("b/000.png")
    predictions = tuner.predict(
        "m", ["b/000.png", save_image("c.png", ImageOps.colorize(gray_image, "#000", "#ffe"))]
    )
    assert predictions["label"].nunique() == 1


def test_predict_rejects_invalid_input_and_overwrites_only_predictions(
    run_cli, run_cli_expecting_error, trained_model
):
    Path("user_labels.csv").write_text("path,label\nb/000.png,x\n")
    assert "would be overwritten" in run_cli_expecting_error(
        "predict", "m", "b", "--out", "user_labels.csv"
    )
    assert "must end in" in run_cli_expecting_error("predict", "m", "b", "--out", "p.xlsx")
    output_option = ("--out", "predictions.csv")
    assert "is not a model" in run_cli_expecting_error("predict", "a", "b", *output_option)
    run_cli("predict", "m", "user_labels.csv", *output_option)
    run_cli("predict", "m", "b", *output_option)
    for name in ("b/001.png", "b/004.png"):
        Path(name).write_text("")
    error_line = run_cli_expecting_error("predict", "m", "b", *output_option)
    assert "b/001.png" in error_line
    assert "b/004.png" in error_line
    assert len(pd.read_csv("predictions.csv")) == 6
    Path("m/model.safetensors").write_text("")
    assert "is damaged" in run_cli_expecting_error("predict", "m", "a", *output_option)


def test_predict_uses_the_stored_range_for_any_batch(run_cli, capsys):
    write_tiff_set("a", lambda x, index: x * 2 - 1, 20)
    paths = list(write_tiff_set("b", lambda x, index: (x * (4095 if index else 2000)).astype("u2")))
    assert "Pixel range of " in run_cli(*TRAIN, "--steps", 100)
    assert ModelMetadata.load(Path("m")).pixel_ranges == {"float": (-1, 1), "integer": (0, 4096)}
    table = tuner.predict("m", paths)
    assert "Pixel range: 0 to 4096 (integer)" in capsys.readouterr().err
    assert table["label"].tolist()[1:] == [name for name in CLASSES for _ in range(4)][1:]
    dim = np.round(tifffile.imread(paths[0]) / 4096 * 255).astype("u1")
    for image in (paths[0], save_image("dim.png", Image.fromarray(dim))):
        confidence = tuner.predict("m", image)["confidence"][0]
        assert confidence == pytest.approx(table["confidence"][0], abs=1e-5)

    write_tiff_set("c", lambda x, index: (x * 65535).astype("u2"))
    with pytest.raises(UserError, match="the model's pixel range is 0 to 4096"):
        tuner.predict("m", "c")
    stored = json.loads(Path("m/model.json").read_text())
    Path("m/model.json").write_text(json.dumps(stored | {"pixel_ranges": {"float": [1, 1]}}))
    with pytest.raises(UserError, match="is damaged"):
        tuner.predict("m", paths)


def test_predict_chooses_range_for_unseen_sample_type(run_cli):
    create_domain("a", 20)
    create_domain("b", 2)
    run_cli(*TRAIN, "--steps", 100)
    write_tiff_set("c", lambda x, index: x * 1.01 if index % 2 else (x * 255).astype("u1"))
    assert tuner.predict("m", "c")["label"].tolist() == [name for name in CLASSES for _ in range(4)]


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_multi_page_tiff_is_rejected_but_pyramid_is_accepted(
    run_cli, run_cli_expecting_error, dtype
):
    create_domain("a", 2)
    create_domain("b", 2)
    with tifffile.TiffWriter("b/down/pyramid.tif") as tiff:
        tiff.write(GRAY.astype(dtype))
        tiff.write(GRAY[::2, ::2].astype(dtype), subfiletype=1)
    run_cli(*TRAIN, "--steps", 1)
    tifffile.imwrite("b/down/stack.tif", np.stack([GRAY] * 5).astype(dtype))
    for command in (TRAIN, ("predict", "m", "b", "--out", "labels.csv")):
        assert "stack.tif (a TIFF with 5 pages; save each page" in run_cli_expecting_error(*command)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--source a", "need both --source and --target"),
        ("--source a --target b --out b/study", "among the images of --target"),
        ("--source . --target b --out ../study", "would be read as one of its classes"),
        ("--val a", "need both --source and --target"),
        ("--source a --target b --task demo", "is not allowed with --task"),
        ("--source a --target b --objective accuracy", "needs labeled target images"),
        ("--source a --target b --recipe photo", "Did you mean 'photos'?"),
    ],
)
def test_search_rejects_inconsistent_data_options(run_cli_expecting_error, arguments, message):
    create_domain("a", 2)
    create_domain("b", 2, flat=True)
    assert message in run_cli_expecting_error("uarn", *arguments.split())
    assert not Path("studies").exists()


def test_disabling_flip_resets_uarn_transform(run_cli):
    config = Config.parse({"method": "uarn", "flip": True, "steps": 1})
    Path("c.yaml").write_text(config_file.dump_config(config, DataPaths(), ""))
    run_cli("train", "c.yaml", "--set", "flip=false", "--out", "m")
    assert config.settings["transform"] == "flip"
    assert config_file.read_config(Path("m/config.yaml"))[0]["transform"] == "rotation"


def test_memory_limit_trades_concurrent_runs_for_threads(monkeypatch):
    monkeypatch.setattr(local_resources, "count_cpus", lambda: 16)
    monkeypatch.setattr(local_resources, "get_available_memory", lambda: 13)
    assert local_resources.allocate_local_resources(
        ResourceEstimate(seconds_per_step=8, memory_bytes=3, gpu_count=0), None, None
    ) == (4, 4, 2)
    assert local_resources.allocate_local_resources(None, None, 2) == (8, 2, None)
    with pytest.raises(tuner.UserError, match="5 runs need"):
        local_resources.allocate_local_resources(
            ResourceEstimate(seconds_per_step=8, memory_bytes=3, gpu_count=0), 5, None
        )
