"""The parts of the Python API that start a subprocess, and the pandas example."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.cli import ROOT
from support.simulation import create_spec, create_stored_study
from support.studies import create_finished_study

import tuner


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    return create_finished_study(tmp_path_factory.mktemp("studies"))


def run_program(path, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.check_output([sys.executable, path, *arguments], text=True, env=environment)


def test_load_and_plots_import_no_training_libraries(study_directory):
    program = Path(__file__).parent / "programs" / "list_plot_imports.py"
    modules = set(run_program(program, study_directory).split())
    assert "matplotlib.figure" in modules
    assert not {"ray", "torch", "optuna", "sklearn", "matplotlib.pyplot"} & modules


def test_example_prints_best_config_importance_and_train_command(study_directory):
    output = run_program(ROOT / "examples" / "three_questions.py", study_directory)
    verdict, importance, command = output.split("\n\n")
    assert f"{round(tuner.load(study_directory).best['lr'], 4)}" in verdict
    assert "the winner is better" in verdict
    assert re.search(r"confidence_level\n0 +lr ", importance)
    assert "best.yaml" in command


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"lr": {"low": 1, "high": 1e-3}}}, "is above high"),
        ({"set": {"tua": 1}}, "Did you mean 'tau'"),
        ({"trails": 3}, "Did you mean 'trials'"),
        ({"task": "usps-mnist", "data": "/dev/null/x"}, "usps.bz2 is missing"),
    ],
)
def test_search_raises_user_error_for_invalid_options(options, message):
    with pytest.raises(tuner.UserError, match=message):
        tuner.search("uarn", **options)


def test_ablate_rejects_source_only_study():
    study_directory = create_stored_study("-s", create_spec("source-only", trials=1, confirm=0))
    with pytest.raises(tuner.UserError, match=r"^source-only has no "):
        tuner.ablate(study_directory, seeds=2)
