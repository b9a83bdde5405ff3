"""Files stored by each release must open in this one. Add a directory for a new format; edit none.

A directory has a tiny study of `demo`, a model, its predictions for ten of that task's images, and
each method's defaults. To keep it small, the model's weights are rounded and its discriminator is
zero.

Its archives were written by the same release, and unpack into one project directory:

    images            generated images, on which all below but the last two were trained
    METHOD-checkpoint a `train` that was stopped at step 18, and the curves of its resumption
    NAME-model        an HTAN model and a timm model, with their predictions for images/new
    labelled-study    with the file names of its held-out images in split.json
    label-free-study
    plugin-study      of examples.entropy:Entropy on `demo`
    cluster           a detached study of `demo`, its route file, and its finished job on the head

Weights were rounded before the release computed the expected values. The pickled job, which only
that release reads, is empty. PROJECT_PLACEHOLDER stands for the project directory.
"""

import fcntl
import json
import os
import shlex
import shutil
import sys
import tarfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image
from support.cli import ROOT, start_cli, wait_for_exit
from support.simulation import create_search_queue, simulate_runs

import tuner
from trainables.config import Config
from trainables.data import loading
from trainables.registry import get_settings_class
from tuner.storage import config_file
from tuner.storage.run_store import RunStore
from tuner.storage.study_spec import StudySpec

PROJECT_PLACEHOLDER = "/PROJECT"
CUSTOM_IMAGE_STUDIES = ["labelled-study", "label-free-study"]


@pytest.fixture(params=sorted((ROOT / "tests/stored").iterdir()), ids=lambda path: path.name)
def release(request):
    shutil.copytree(request.param / "study", "study")
    return request.param


def test_stored_command_resumes_the_study_and_rebuilds_its_tables(release, run_cli):
    for table in Path("study").glob("*.parquet"):
        table.unlink()
    command = yaml.safe_load(Path("study/study.yaml").read_text())["command"]
    assert "9 of 9 ended" in run_cli(*shlex.split(command)[1:])
    for name in ("trials.parquet", "curves.parquet"):
        expected, actual = (pd.read_parquet(root / "study" / name) for root in (release, Path()))
        pd.testing.assert_frame_equal(actual[expected.columns], expected, check_dtype=False)
    assert tuner.load("study").curve("tau", "measured")["n"].tolist() == [2, 2]


def test_stored_study_can_be_extended(release):
    with RunStore(Path("study/study.db"), write=True) as store:
        spec = replace(StudySpec.load(Path("study")), trials=14)
        simulate_runs(create_search_queue(spec, store), lambda *_: 0.5)
    assert len(tuner.load("study").ranking.search_runs) == 14


def test_stored_config_keeps_its_meaning(release):
    path = release / "study/best.yaml"
    config = Config.parse(config_file.read_config(path)[0])
    assert read_yaml(path)["settings"].items() <= config.settings.items()
    assert config.to_flat_dict() == tuner.load("study").best


def test_stored_lenet_model_reproduces_its_predictions(release, demo):
    with tarfile.open(release / "model.tar.xz") as archive:
        archive.extractall(filter="data")
    for index, image in enumerate(demo.target[:10]):
        Image.fromarray(image[0]).save(f"{index}.png")
    actual = tuner.predict("model", [f"{index}.png" for index in range(10)])
    expected = pd.read_csv(release / "answers.csv", dtype={"label": str})
    assert actual["label"].tolist() == expected["label"].tolist()
    assert actual["confidence"].tolist() == pytest.approx(expected["confidence"].tolist(), abs=1e-3)
    with RunStore(Path("model/training.db")) as store:
        assert [run.state for run in store.load_runs()] == ["complete"]


def test_recipe_defaults_are_unchanged_and_enable_no_newer_setting(release):
    """A stored file gets these defaults for the settings that it lacks."""
    for name, stored_defaults in json.loads((release / "papers.json").read_text()).items():
        method, recipe = name.split()
        settings_class = get_settings_class(method)
        assert (
            settings_class.get_recipe_defaults(recipe) == vars(settings_class()) | stored_defaults
        )


@pytest.fixture
def extract_archives(release, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    def extract(*names):
        for name in names:
            shutil.unpack_archive(release / f"{name}.tar.xz", filter="data")
        for path in [*Path().rglob("*.yaml"), *Path().rglob("*.json")]:
            path.write_text(path.read_text().replace(PROJECT_PLACEHOLDER, str(tmp_path)))

    return extract


def read_yaml(path):
    return yaml.safe_load(Path(path).read_text())


def split_arguments(command):
    return shlex.split(command)[1:]


def assert_study_resumes_unchanged(study_directory, run_command):
    """Repeat the stored command, which must rebuild the tables and best.yaml from study.db."""
    spec, best = (read_yaml(study_directory / name) for name in ("study.yaml", "best.yaml"))
    expected_tables = {path: pd.read_parquet(path) for path in study_directory.glob("*.parquet")}
    for path in [*expected_tables, study_directory / "best.yaml"]:
        path.unlink()
    run_command(*split_arguments(spec["command"]))
    resumed_spec = read_yaml(study_directory / "study.yaml")
    for key in ("id", "fingerprint", "sizes"):
        assert resumed_spec[key] == spec[key]
    assert {path.stem for path in expected_tables} == {"trials", "curves", "verdict"}
    for path, expected in expected_tables.items():
        actual = pd.read_parquet(path)[expected.columns]
        pd.testing.assert_frame_equal(actual, expected, check_dtype=False)
    assert best["settings"].items() <= read_yaml(study_directory / "best.yaml")["settings"].items()


@pytest.mark.parametrize("name", CUSTOM_IMAGE_STUDIES)
def test_study_on_custom_images_resumes_with_its_scores_and_ranking(
    name, extract_archives, run_cli
):
    extract_archives("images", name)
    assert_study_resumes_unchanged(Path(name), run_cli)


def test_study_on_custom_images_and_its_config_keep_their_split(extract_archives, run_cli):
    extract_archives("images", "labelled-study")
    study_directory = Path("labelled-study")
    stored_paths = config_file.read_config(study_directory / "best.yaml")[1]
    run_cli(*split_arguments(read_yaml(study_directory / "study.yaml")["command"]))
    rewritten_paths = config_file.read_config(study_directory / "best.yaml")[1]
    for paths in (stored_paths, rewritten_paths, StudySpec.load(study_directory).data_paths):
        data = loading.load_splits("own-images", paths)
        for name, file_names in json.loads(Path("split.json").read_text()).items():
            expected = np.stack([Image.open(file_name) for file_name in file_names])
            np.testing.assert_array_equal(np.asarray(getattr(data, name).images)[:, 0], expected)


def test_plugin_study_resumes(extract_archives):
    extract_archives("plugin-study")
    # In a new process, because the digest covers each module that was imported from the checkout.
    environment = {"PYTHONPATH": str(ROOT)}
    assert_study_resumes_unchanged(
        Path("plugin-study"),
        lambda *arguments: wait_for_exit(start_cli(*arguments, env=environment)),
    )


@pytest.mark.parametrize("name", ["htan", "timm"])
def test_stored_model_reproduces_its_predictions(name, extract_archives):
    extract_archives("images", f"{name}-model")
    expected = pd.read_csv(f"{name}-predictions.csv")
    actual = tuner.predict(f"{name}-model", expected["path"].tolist())
    assert actual["label"].tolist() == expected["label"].tolist()
    np.testing.assert_allclose(actual["confidence"], expected["confidence"], atol=1e-3)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a CPU's checkpoint resumes only on a CPU")
@pytest.mark.parametrize("method", ["uarn", "htan"])
def test_checkpoint_resumes(method, extract_archives, run_cli):
    """A run that restarted at step 0 would lack the rounding, and so have other losses."""
    extract_archives("images", name := f"{method}-checkpoint")
    run_cli(*split_arguments(Path(f"{name}-command.txt").read_text()))
    expected = pd.read_csv(f"{name}-curves.csv")
    actual = pd.read_parquet(f"{name}/curves.parquet")[expected.columns]
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=0, atol=5e-4)


@pytest.fixture
def job_directory(extract_archives, tmp_path, monkeypatch):
    """The stored job's directory, behind an `ssh` that runs its command in the head's home."""
    extract_archives("cluster")
    (bin_directory := tmp_path / "head/.uda-tuner/venv/bin").mkdir(parents=True)
    (bin_directory / "python").symlink_to(sys.executable)
    (bin_directory / "ssh").write_text(
        f'#!/bin/sh\nfor command; do :; done\nHOME="{tmp_path}/head" exec sh -c "$command"\n'
    )
    (bin_directory / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{bin_directory}:{os.environ['PATH']}")
    (directory,) = Path("head/.uda-tuner/stays").iterdir()
    return directory


@pytest.mark.parametrize("command", ["status", "stop"])
def test_study_on_a_head_is_fetched(command, job_directory, run_cli):
    run_cli(command, "cluster-study")
    trials = tuner.load("cluster-study").trials
    assert trials["state"].tolist() == ["complete", "pruned", "pruned"]
    assert trials["val_accuracy"].tolist() == pytest.approx([0.1025, 0.1325, 0.105])
    assert Path("cluster-study/best.yaml").exists()
    assert not Path("cluster-study/cluster.json").exists()
    assert not job_directory.exists()


def test_stored_command_attaches_to_its_running_job(job_directory, run_cli, monkeypatch):
    Path("cluster.yaml").write_text(
        "{provider: {type: local, head_ip: head.invalid}, auth: {ssh_user: user}}"
    )
    command = json.loads(Path("cluster-study/cluster.json").read_text())["command"]
    with (job_directory / "running").open() as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        monkeypatch.setattr(time, "sleep", lambda _: lock_file.close())  # the job ends after a poll
        assert "3 of 3 ended" in run_cli(*split_arguments(command))
    assert not job_directory.exists()
