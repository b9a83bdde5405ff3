"""The `compare` command."""

import io
from dataclasses import replace

import pandas as pd
import pytest
from support.simulation import create_spec, create_stored_study

from trainables.data.tasks import CUSTOM_TASK, DataPaths


@pytest.fixture
def studies():
    """Two methods on two tasks. The name of the second task has special characters."""
    directories = []
    for method, accuracies in (("dann", (0.8, 0.6)), ("uarn", (0.9, 0.6))):
        spec = create_spec(method, trials=2, confirm=1)
        custom = replace(
            spec,
            reference_config=replace(spec.reference_config, task=CUSTOM_TASK),
            data_paths=DataPaths(source="/=a_1|x/images", target="/50%"),
            fingerprint="g",
        )
        for task_spec, accuracy in zip((spec, custom), accuracies, strict=True):
            directory = f"study{len(directories)}"
            directories.append(create_stored_study(directory, task_spec, lambda *_, x=accuracy: x))
    return directories


def test_table_pairs_methods_within_each_task_and_escapes_names(run_cli, studies):
    header, _, dann, uarn, difference, *_ = run_cli("compare", *studies).splitlines()
    assert header == r"| Method | demo | =a\_1\|x-50% | Mean |"
    assert dann == "| dann | 80.0 [76.5, 83.5] | 60.0 [55.7, 64.3] | 70.0 |"
    assert uarn.endswith("| 75.0 |")
    assert difference == r"| difference | +10.0 [+7.4, +12.6]\* | +0.0 [-0.7, +0.7] |  |"

    latex = run_cli("compare", *studies, "--format", "LaTeX")
    assert r"Method & demo & =a\_1\textbar{}x-50\% & Mean \\" in latex

    table = pd.read_csv(io.StringIO(run_cli("compare", *studies, "--format", "csv")))
    assert table["reference"].tolist()[2:] == ["study0", "study1"]
    assert table["task_name"][1] == "'=a_1|x-50%"
    assert set(table["confidence_level"]) == {0.95}


def test_directory_that_is_no_study_is_rejected(run_cli_expecting_error):
    assert "missing is not a study" in run_cli_expecting_error("compare", "missing")
