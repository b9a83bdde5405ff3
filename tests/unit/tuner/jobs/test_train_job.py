"""Resolving the config of `train`, which must have the same meaning as in a search or a sweep."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.images import create_domain, save_image
from support.jobs import resolve_arguments
from support.simulation import create_spec, create_stored_study

import tuner
from search_spaces.space import Space
from trainables.config import Config
from trainables.data.tasks import DataPaths
from tuner.storage import config_file

DERIVED_PAIRS = {(False, "rotation"), (True, "flip")}


def get_flip_and_transform(config):
    return config.settings["flip"], config.settings["transform"]


def resolve_config(*arguments):
    return resolve_arguments("train", *arguments).infer_defaults(Path(), lambda: False).config


@pytest.mark.parametrize("method", ["uarn", "htan", "dann"])
@pytest.mark.parametrize("task", ["usps-mnist", "mnist-usps", "svhn-mnist"])
def test_train_resolves_tuned_configs_by_name(method, task):
    job = resolve_arguments("train", f"{method}-{task}")
    assert (job.config.method, job.config.task, job.data_paths) == (method, task, DataPaths())
    assert job.config.settings["augment"] > 0  # the papers' configs have no augmentation


def test_train_rejects_a_recipe_that_differs_from_the_configs(run_cli_expecting_error):
    create_stored_study("s", create_spec(trials=1, confirm=0))
    assert "--recipe would not change" in run_cli_expecting_error(
        "train", "s", "--recipe", "photos"
    )


@given(st.floats(1e-12, 1e3), st.integers(1, 32), st.text("a #:'\n", min_size=1))
def test_config_file_round_trip_is_exact(lr, order, name):
    config = Config.parse({"method": "htan", "lr": lr, "order": order, "task": "usps-mnist"})
    paths = DataPaths(str(Path(name).absolute()))
    Path("c.yaml").write_text(config_file.dump_config(config, paths, name))
    values, loaded_paths = config_file.read_config(Path("c.yaml"))
    assert (Config.parse(values), loaded_paths) == (config, paths)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", (False, "rotation")),
        ("--set backbone=resnet18", (False, "rotation")),
        ("--set flip=true", (True, "flip")),
        ("--set transform=flip", (False, "flip")),
        ("--recipe photos", (True, "flip")),
    ],
)
def test_train_derives_transform_from_the_inferred_flip(options, expected):
    create_domain("a", 2), create_domain("b", 2, flat=True)
    config = resolve_config("uarn", "--source", "a", "--target", "b", *options.split())
    assert get_flip_and_transform(config) == expected


@pytest.mark.parametrize(("stored", "expected"), [("rotation", "flip"), ("scale", "scale")])
def test_set_updates_only_derived_values_of_a_config_file(stored, expected):
    config = Config.parse({"method": "uarn", "transform": stored})
    Path("c.yaml").write_text(config_file.dump_config(config, DataPaths(), ""))
    assert get_flip_and_transform(resolve_config("c.yaml")) == (False, stored)
    assert get_flip_and_transform(resolve_config("c.yaml", "--set", "flip=true")) == (
        True,
        expected,
    )


@pytest.mark.parametrize(
    ("entries", "expected"),
    [({}, DERIVED_PAIRS), ({"transform": "rotation"}, {(False, "rotation"), (True, "rotation")})],
)
def test_search_and_sweep_derive_transform_unless_it_is_set(entries, expected):
    spec = create_spec(space=Space({"flip": (False, True), **entries}), trials=8, confirm=0)
    runs = tuner.load(create_stored_study("s", spec)).ranking.search_runs
    assert {get_flip_and_transform(run.config) for run in runs} == expected
    points = resolve_arguments("sweep", "s", "flip").points
    assert {get_flip_and_transform(point.config) for point in points} == expected


def test_searched_transform_is_independent_of_flip():
    spec = create_spec(space=Space({"flip": (False, True), "transform": ("rotation", "scale")}))
    config = spec.create_trial_config(1, {"flip": True, "transform": "rotation"})
    assert get_flip_and_transform(config) == (True, "rotation")


@pytest.mark.parametrize(
    ("options", "expected"), [("", 1), ("--set centering=0.5", 0.5), ("--recipe frozen", 0)]
)
def test_inferred_frozen_recipe_starts_from_the_initial_config(options, expected):
    for name in ("a/cat", "a/dog", "b"):
        save_image(f"{name}/1.png", Image.new("RGB", (200, 200), "red"))
    job = resolve_arguments(*f"train uarn --source a --target b {options}".split())
    config = job.infer_defaults(Path("model"), has_gpus=lambda: False).config
    assert (config.recipe, config.settings["centering"]) == ("frozen", expected)
