"""The requests that the Python API builds from its keywords."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml

import tuner
from tuner import api, cli
from tuner.storage.remote_job import split_arguments


@pytest.fixture(autouse=True)
def return_requests(monkeypatch):
    """Make each API function return its request instead of running it."""
    monkeypatch.setattr(api, "_run_request", lambda request: request)


def test_search_repeats_the_option_for_a_list():
    request = tuner.search("uarn", source=["a", Path("b,c")], target="t")
    assert (request.source, request.target) == ([Path("a"), Path("b,c")], Path("t"))


def test_search_omits_none_and_false_but_keeps_zero():
    request = tuner.search("uarn", trials=None, no_prune=False, confirm=0, gpus_per_trial=0)
    assert (request.trials, request.no_prune) == (None, False)
    assert (request.confirm, request.gpus_per_trial) == (0, 0)


def test_search_saves_a_space_mapping_to_a_file():
    request = tuner.search("uarn", space={"lr": np.array([0.01, 0.1]), "batch_size": range(2, 4)})
    assert yaml.safe_load(request.space.read_text()) == {"lr": [0.01, 0.1], "batch_size": [2, 3]}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"method": "urn"}, "Did you mean 'uarn'?"),
        ({"trails": 5}, "'trails' is not an option of search. Did you mean 'trials'?"),
        ({"points": 3}, "'points' is not an option of search."),
        ({"trials": 0}, "--trials: must be at least 1"),
        ({"time": 20}, "--time: '20' is not a duration"),
        ({"target": ["t", "u"]}, "--target: it takes one value, not 2."),
        ({"no_prune": "yes"}, "--no-prune: it takes True or False, not 'yes'."),
        ({"out": True}, "--out: it takes a value, not True."),
        ({"no_prune": True, "first_rung": 2}, "--no-prune is not allowed with --first-rung."),
        ({"space": {"tua": [0.5, 0.9]}}, "Did you mean 'tau'?"),
        ({"set": "lr=0.1"}, "set must map hyperparameters to values"),
    ],
)
def test_search_raises_user_error_for_bad_input(keywords, message):
    with pytest.raises(tuner.UserError, match=re.escape(message)):
        tuner.search(**{"method": "uarn"} | keywords)


@pytest.mark.parametrize(
    "create_request",
    [
        lambda: tuner.search("UARN", set={"flip": True}, space={"lr": [0.1, 1]}, out="a 'b' $c"),
        lambda: tuner.search("dann", source=["a", "-b"], target="t", no_prune=True, time="1h30m"),
        lambda: tuner.sweep("my study", "tau", values=[0.5, 0.9], seeds=5, local=True),
        lambda: tuner.ablate(Path("-study"), workers=2),
    ],
    ids=["space", "images", "sweep", "ablate"],
)
def test_recorded_command_parses_to_the_same_request(create_request):
    def normalize(request):
        sequences = ("parameters", "values", "set", "source")
        return replace(request, **{name: list(getattr(request, name)) for name in sequences})

    request = create_request()
    assert normalize(cli.parse_arguments(split_arguments(request.command))) == normalize(request)
