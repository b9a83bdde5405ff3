"""`status` and `export`, and the checks that protect a user's files."""

import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from support.simulation import create_spec, create_stored_study

from tuner.reporting.resume_command import format_resume_command


@pytest.fixture
def study_directory():
    return create_stored_study("my study", create_spec(), with_sensitivity=False)


def test_status_rejects_a_study_in_a_newer_format(study_directory, run_cli_expecting_error):
    path = study_directory / "study.yaml"
    path.write_text(path.read_text().replace("format: 2", "format: 3"))
    assert "has format 3" in run_cli_expecting_error("status", study_directory)


def test_status_of_a_copy_prints_the_copys_path(run_cli):
    spec = create_spec(command="uda-tuner uarn --out original")
    original = create_stored_study("original", spec, evaluations=12)
    output = run_cli("status", shutil.copytree(original, "copy"))
    assert "original" not in output
    (line,) = [line for line in output.splitlines() if "--out" in line]
    assert shlex.split(line)[-3:] == ["uarn", "--out", "copy"]


@pytest.mark.parametrize("program", ["uda-tuner", "python /old/tuner/run.py"])
@pytest.mark.parametrize("out_option", ["", "--out s", "--out=s", "--ou 'my study'"])
def test_resume_command_replaces_the_stored_program_and_directory(program, out_option):
    command = format_resume_command(f"{program} uarn {out_option} --trials 9", Path("a copy"))
    assert command.endswith(" uarn --trials 9 --out 'a copy'")
    assert "/old" not in command


def test_search_and_train_do_not_overwrite_foreign_files(study_directory, run_cli_expecting_error):
    train = ("train", "uarn", "--out")
    Path("best.yaml").write_text("user data")
    assert "best.yaml would be overwritten" in run_cli_expecting_error("uarn", "--out", ".")
    assert "would be overwritten" in run_cli_expecting_error(*train, study_directory)
    Path("model.json").write_text("user data")
    assert "model.json would be overwritten" in run_cli_expecting_error(*train, ".")


def test_export_writes_the_ranking_and_keeps_an_edited_config(
    study_directory, run_cli, run_cli_expecting_error
):
    export = ("export", study_directory, "--top", 3, "--out", "out")
    run_cli(*export)
    paths = sorted(Path("out").iterdir())
    configs = [yaml.safe_load(path.read_text()) for path in paths]
    assert configs[0] == yaml.safe_load((study_directory / "best.yaml").read_text())
    assert len({config["settings"]["lr"] for config in configs}) == 3
    run_cli(*export)
    paths[1].write_text(paths[1].read_text().replace("steps: 9", "steps: 9000"))
    assert "contains a different config" in run_cli_expecting_error(*export)
    assert "steps: 9000" in paths[1].read_text()
    paths[1].rename("out/rank-2-trial-999.yaml")  # as if exported before the study was extended
    assert "rank-2-trial-999" in run_cli_expecting_error(*export)
