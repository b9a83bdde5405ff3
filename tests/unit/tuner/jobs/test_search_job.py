"""Resolving a search: resumption, warm starts, data paths and job identity."""

import shlex
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import pytest
import yaml
from support.jobs import read_tree, resolve_arguments
from support.simulation import create_spec, create_stored_study

import tuner
from search_spaces.space import Range, Space, load_default_space
from trainables.data.tasks import DataPaths
from tuner import filesystem
from tuner.storage import config_file
from tuner.storage.remote_job import ClusterEndpoint, RemoteJobRecord
from tuner.storage.study_spec import StudySpec

RESUME = ("uarn", "--steps", 9, "--out", "my study")


@pytest.fixture
def study_directory(demo):
    spec = create_spec(first_rung=3, fingerprint=demo.fingerprint)
    return create_stored_study("my study", spec, with_sensitivity=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--steps 18", "steps was 9, now 18"),
        ("--seed 1", "seed was 0, now 1"),
        ("--objective balanced-accuracy", "objective was accuracy, now balanced-accuracy"),
        ("--set batch_size=32", "batch_size was 64, now 32"),
        ("--set tau=0.95", "tau was 0.5 to 0.99, now 0.95"),
        ("--space wider.yaml", "tau was 0.5 to 0.99, now 0.1 to 0.99"),
        ("--no-prune", "first rung was 3, now none"),
        ("--task usps-mnist", "task was demo, now usps-mnist"),
    ],
)
def test_resume_rejects_and_names_a_changed_option(
    study_directory, run_cli_expecting_error, options, message
):
    Path("wider.yaml").write_text("tau: {low: 0.1, high: 0.99}")
    expected = read_tree(study_directory)
    arguments = (RESUME[0], *RESUME[3:]) if "--steps" in options else RESUME
    assert message in run_cli_expecting_error(*arguments, *options.split())
    assert read_tree(study_directory) == expected


def test_resume_rejects_a_different_method_or_dataset(study_directory, run_cli_expecting_error):
    assert "method was uarn, now htan" in run_cli_expecting_error("htan", *RESUME[1:])
    spec = create_spec(first_rung=3, fingerprint="other")
    (study_directory / "study.yaml").write_text(spec.dump())
    message = run_cli_expecting_error(*RESUME)
    assert "the images, their labels or the weights file have changed" in message


def test_resume_keeps_the_stored_default_space_and_steps(study_directory):
    space = Space(load_default_space("uarn").entries | {"lr": Range(0.02, 0.03)})
    stored = create_spec(
        space=space, default_space=space, first_rung=3, inferred_defaults={"steps": 9}
    )
    (study_directory / "study.yaml").write_text(stored.dump())
    spec = resolve_arguments("uarn", "--out", study_directory, "--trials", 30).spec
    assert (spec.space, spec.reference_config.steps, spec.trials) == (space, 9, 30)


def test_resuming_a_finished_study_only_reports_it(study_directory, run_cli):
    expected = (study_directory / "study.db").read_bytes()
    output = run_cli(*RESUME)  # --trials and --confirm are stored
    assert "20 of 20 ended" in output
    assert shlex.split(output.splitlines()[-1])[-2:] == ["train", "my study/best.yaml"]
    assert (study_directory / "study.db").read_bytes() == expected


def test_locked_study_rejects_a_second_writer(study_directory, run_cli, run_cli_expecting_error):
    with filesystem.lock_directory(study_directory):
        assert "another command is writing" in run_cli_expecting_error(*RESUME)
        assert "UARN on demo: running" in run_cli("status", study_directory)
    assert "UARN on demo: finished" in run_cli("status", study_directory)


def test_warm_start_clips_the_best_configs_to_the_space(study_directory, run_cli_expecting_error):
    def get_initial_configs(*arguments):
        return resolve_arguments(*arguments, "--warm-start", study_directory).spec.initial_configs

    best = tuner.load(study_directory).best
    *warm_start_configs, _ = get_initial_configs("uarn", "--task", "usps-mnist")
    assert len(warm_start_configs) == 3
    assert warm_start_configs[0].items() <= best.items()
    Path("space.yaml").write_text("lr: {low: 0.5, high: 0.6}")
    config = get_initial_configs("htan", "--space", "space.yaml")[0]
    assert (config["augment"], config["lr"], config["alpha"]) == (best["augment"], 0.5, 1)
    assert (config["tau"], config["nu"]) == (best["tau"], best["nu"])
    message = run_cli_expecting_error("uarn", "--warm-start", "nowhere")
    assert "--warm-start: nowhere is not a study" in message


def test_source_order_and_repeats_do_not_change_the_sources():
    def resolve_sources(*names):
        options = [f"--source={name}" for name in names]
        return resolve_arguments("uarn", *options, "--target=t").data_paths.source

    assert resolve_sources("a") == resolve_sources("a", "a") == str(Path.cwd() / "a")
    assert resolve_sources("b", "a") == (str(Path.cwd() / "a"), str(Path.cwd() / "b"))


def test_output_directory_inside_any_source_is_rejected(run_cli_expecting_error):
    options = ("--source", "a", "--source", "b", "--target", "t", "--out", "b/study")
    assert "among the images of --source" in run_cli_expecting_error("uarn", *options)


def test_study_and_config_files_store_one_source_as_text_and_several_as_a_list():
    sources = [str(Path.cwd() / name) for name in "ab"]
    for source, expected in ((sources[:1], sources[0]), (sources, sources)):
        paths = DataPaths(source=source, target=sources[0])
        spec = replace(create_spec(), data_paths=paths)
        Path("study.yaml").write_text(spec.dump())
        Path("config.yaml").write_text(config_file.dump_config(spec.reference_config, paths, ""))
        assert yaml.safe_load(spec.dump())["places"]["source"] == expected
        assert StudySpec.load(Path()).data_paths == paths
        assert config_file.read_config(Path("config.yaml"))[1] == paths


def resolve_search(*assignments):
    return resolve_arguments("uarn", *(f"--set={assignment}" for assignment in assignments))


def create_record(job, digest):
    return RemoteJobRecord("0" * 32, ClusterEndpoint("lab"), "head", job.request.command, digest)


def test_job_identity_ignores_option_order():
    jobs = [resolve_search(*order) for order in permutations(["lr=0.1", "mu=1", "flip=true"])]
    record = create_record(jobs[0], jobs[0].compute_digest())
    assert all(job.matches_record(record) for job in jobs)
    assert not resolve_search("lr=0.2", "mu=1", "flip=true").matches_record(record)


def test_job_identity_includes_the_warm_start():
    create_stored_study("earlier", create_spec(trials=3, confirm=0))
    record = create_record(job := resolve_search(), job.compute_digest())
    assert not resolve_arguments("uarn", "--warm-start", "earlier").matches_record(record)


def test_record_of_version_0_1_0_matches_by_its_command():
    record = create_record(job := resolve_search("lr=0.1"), "0123456789abcdef")
    assert job.matches_record(record)
    assert not resolve_search("lr=0.2").matches_record(record)
