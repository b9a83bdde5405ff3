"""Commands delete or replace only the files that they created."""

import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cli import start_cli, wait_for_exit
from support.images import create_domain
from support.jobs import read_tree
from support.simulation import create_search_queue, create_spec, create_stored_study, simulate_runs

import tuner
from tuner import filesystem
from tuner.storage.file_store import FileStore
from tuner.storage.run_store import check_store

SEARCH = ("uarn", "--steps", 9, "--first-rung", 2, "--out", "s")
TRAIN = ("train", "dann", "--steps", 2, "--out", "m")


@pytest.fixture
def study(demo):
    return create_stored_study("s", create_spec(trials=3, confirm=0, fingerprint=demo.fingerprint))


@pytest.fixture(scope="module")
def model_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained") / "m"
    wait_for_exit(start_cli(*TRAIN[:-1], directory))
    return directory


@pytest.fixture
def model(model_template):
    create_domain("images", 2, flat=True)
    return Path(shutil.copytree(model_template, "m"))


def test_search_deletes_only_its_own_checkpoints():
    Path("checkpoints/run1").mkdir(parents=True)
    for name in ("epoch3.pt", "0123456789abcdef", "run1/last.pt"):
        Path("checkpoints", name).write_text("user data")
    expected = read_tree("checkpoints")
    checkpoint_store = FileStore(str(Path("checkpoints").absolute()))
    queue = create_search_queue(create_spec(trials=2, confirm=0), checkpoint_store=checkpoint_store)
    name = simulate_runs(queue).runs[0].config.compute_digest()
    checkpoint_store.write(name, b"state")
    Path("checkpoints", f"{name}.{'a' * 32}.partial").write_text("interrupted write")
    queue.close()
    assert read_tree("checkpoints") == expected


def test_storage_check_keeps_existing_files(tmp_path):
    Path("probe").write_text("user data")
    FileStore(str(tmp_path)).check_writable()
    assert read_tree(".") == {Path("probe"): b"user data"}


@settings(max_examples=30)
@given(st.lists(st.sampled_from(["write", "rewrite", "edit", "remove"]), max_size=8))
def test_write_output_backs_up_exactly_the_edited_versions(tmp_path_factory, actions):
    path, edits = tmp_path_factory.mktemp("outputs") / "best.yaml", set()
    for index, action in enumerate(actions):
        if action == "edit":
            edits.discard(path.read_text() if path.exists() else "")
            path.write_text(f"edit {index}")
            edits.add(f"edit {index}")
        elif action == "remove":
            filesystem.remove_output(path)
            assert not path.exists()
        else:
            filesystem.write_output(path, content := f"output {index * (action == 'write')}")
            assert path.read_text() == content
    filesystem.remove_output(path)
    assert {backup.read_text() for backup in path.parent.iterdir()} == edits


def test_report_backs_up_edited_and_foreign_files(study, run_cli):
    run_cli("report", study)
    assert "backup" not in run_cli("report", study)
    names = ["best.yaml", "report.html", "optuna.db", "trials.parquet", "figures/progress.pdf"]
    expected = (study / "best.yaml").read_bytes()
    for name in [*names, "figures/ablation.png", "figures/mine.png"]:
        (study / name).write_text(f"edited {name}")
    assert "s/best.backup-1.yaml" in run_cli("report", study)
    for name in [*names, "figures/ablation.png"]:
        assert (study / name.replace(".", ".backup-1.")).read_text() == f"edited {name}"
    assert (study / "figures/mine.png").read_text() == "edited figures/mine.png"
    assert (study / "best.yaml").read_bytes() == expected


@pytest.mark.parametrize("size", [None, 0, 1, 50, 4096, 8192, -4096, -10])
def test_commands_reject_missing_or_truncated_database(study, run_cli_expecting_error, size):
    database = study / "study.db"
    database.unlink() if size is None else database.write_bytes(database.read_bytes()[:size])
    expected = read_tree(study)
    for command in ("report", "status", "sweep", "ablate", "export", None):
        message = run_cli_expecting_error(*((command, study) if command else SEARCH))
        assert "s/study.db" in message
        assert "Restore it from a backup" in message
    with pytest.raises(tuner.UserError, match=r"study\.db"):
        tuner.load(study)
    assert read_tree(study) == expected


def test_report_detects_a_lost_database_from_the_parquet_tables(study, run_cli_expecting_error):
    for name in ("study.db", "best.yaml"):
        (study / name).unlink()
    assert "trials.parquet has results" in run_cli_expecting_error("report", study)


def test_study_without_runs_needs_no_database(run_cli):
    (create_stored_study("s", create_spec(), evaluations=0) / "study.db").unlink()
    run_cli("report", "s")
    assert check_store(Path("s/study.db")) == 0
    assert not Path("s/study.db").exists()


def test_train_rejects_foreign_database(run_cli_expecting_error):
    Path("m").mkdir()
    with closing(sqlite3.connect("m/training.db")) as database:
        database.execute("CREATE TABLE notes (text)")
    expected = read_tree("m")
    assert "another program's database" in run_cli_expecting_error(*TRAIN)
    assert read_tree("m") == expected


def test_train_rejects_emptied_database(model, run_cli_expecting_error):
    (model / "training.db").write_bytes(b"")
    expected = read_tree(model)
    assert "m/training.db has no runs" in run_cli_expecting_error(*TRAIN)
    assert read_tree(model) == expected


def test_train_backs_up_edited_results(model, run_cli):
    names = ("metrics.json", "model.safetensors", "figures/tsne.pdf")
    for name in names:
        (model / name).write_text("edited")
    run_cli(*TRAIN)
    backups = {path.relative_to(model): path.read_text() for path in model.rglob("*backup*")}
    assert backups == {Path(name.replace(".", ".backup-1.")): "edited" for name in names}


def test_train_backs_up_edited_config_of_diverged_model(run_cli, run_cli_expecting_error):
    assert "diverged" in run_cli_expecting_error("train", "dann", "--set", "lr=1e6", "--out", "m")
    Path("m/config.yaml").write_text(edited := Path("m/config.yaml").read_text() + "# my notes\n")
    run_cli(*TRAIN)
    assert Path("m/config.backup-1.yaml").read_text() == edited


@pytest.mark.parametrize("has_checksum", [True, False])
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_predict_replaces_only_unedited_output(
    model, run_cli, run_cli_expecting_error, suffix, has_checksum
):
    path, read_table = Path(f"labels.{suffix}"), getattr(pd, f"read_{suffix}")
    checksum_path = Path(f".{path}.checksum")
    run_cli("predict", model, "images/000.png", "--out", path)
    run_cli("predict", model, "images", "--out", path)
    if not has_checksum:  # as version 0.1.0 left it
        checksum_path.unlink()
    run_cli("predict", model, "images", "--out", path)
    table = read_table(path)
    assert (list(table), len(table)) == (["path", "label", "confidence"], 6)
    getattr(table.assign(label="corrected"), f"to_{suffix}")(path, index=False)
    if not has_checksum:
        checksum_path.unlink()
    assert "would be overwritten" in run_cli_expecting_error(
        "predict", model, "images", "--out", path
    )
    assert set(read_table(path)["label"]) == {"corrected"}


@pytest.mark.parametrize(
    "arguments",
    [("export", "s", "--out", "disk/top"), ("predict", "m", "images", "--out", "disk/p.csv")],
)
def test_full_disk_error_names_the_directory(study, model, arguments):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs permission to mount a tmpfs")
    script = 'mkdir disk; mount -t tmpfs -o size=4k none disk; echo > disk/filler; exec "$@"'
    process = start_cli(*arguments, before=("unshare", "--mount", "sh", "-c", script, "-"))
    (line,) = wait_for_exit(process, 1)[1].splitlines()
    assert "the disk is full under disk" in line
