"""The frozen recipe, from a search to predictions."""

from pathlib import Path

import pandas as pd
import pytest
from support.frozen import FROZEN_OPTIONS, create_splits
from support.jobs import resolve_arguments

import tuner
from tuner.jobs.features import prepare_features

DATA = ("--source=a", "--target=b", "--steps=9")


def list_cached_views():
    return sorted(path.name.split("-")[1] for path in Path("cache").glob("*/features-v1/*"))


@pytest.mark.ray
def test_search_ablation_training_and_prediction(run_cli):
    data = create_splits(10)
    options = ("--trials=3", "--confirm=0", "--workers=1", "--out=study")
    run_cli("uarn", *DATA, *FROZEN_OPTIONS, *options)
    assert list_cached_views() == ["original", "rotation"]
    assert tuner.load("study").trials["centering"].tolist()[:2] == [0, 1]

    ablation = resolve_arguments("ablate", "study")
    prepare_features(ablation, data, cluster=None)
    assert list_cached_views() == ["flip", "original", "rotation", "scale"]

    run_cli("train", "study", "--out=model")
    assert Path("model/figures/attention.png").exists()
    assert "| uarn (model) | " in run_cli("compare", "study", "model")
    run_cli("predict", "model", "b", "--out=labels.csv")
    table = pd.read_csv("labels.csv")
    assert (table["label"] == table["path"].map(lambda path: Path(path).parent.name)).mean() > 0.6


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("erase: [0, 0.5]", "erase=0.5 needs a backbone pass in each step"),
        ("crop: {low: 0.8, high: 1}", "Give a list of choices instead of a range"),
    ],
)
def test_search_rejects_a_space_that_cannot_be_cached(run_cli_expecting_error, space, message):
    create_splits(2)
    Path("space.yaml").write_text(space)
    assert message in run_cli_expecting_error("uarn", *DATA, *FROZEN_OPTIONS, "--space=space.yaml")
    assert not Path("studies").exists()
