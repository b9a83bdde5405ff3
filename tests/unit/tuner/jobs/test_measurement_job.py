"""Simulated sweeps and ablations."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.images import create_domain
from support.jobs import resolve_arguments
from support.simulation import (
    create_search_queue,
    create_spec,
    create_stored_study,
    score_by_lr,
    simulate_runs,
)

import tuner
from search_spaces.space import Range, Space
from trainables.data.tasks import DataPaths
from tuner.analysis.measurements import build_sweep_rows
from tuner.analysis.ranking import TrialRanking
from tuner.reporting import conclusion_text, findings
from tuner.scheduling.run_queue import RunQueue
from tuner.storage import config_file
from tuner.storage.relocation import relocate_data_paths
from tuner.storage.run_store import Run, RunStore
from tuner.storage.study_spec import StudySpec

SPACE = Space({"lr": Range(0.001, 0.1, True), "tau": Range(0.5, 0.99), "mu": Range(0.1, 1.0)})


@pytest.fixture(scope="module")
def study_template(tmp_path_factory):
    spec = create_spec(space=SPACE, trials=7, confirm=1)
    return create_stored_study(tmp_path_factory.mktemp("template") / "s", spec)


@pytest.fixture(autouse=True)
def study_directory(study_template, isolate_directories):
    return Path(shutil.copytree(study_template, "s"))


def resolve_points(command):
    return resolve_arguments(*command.split()).points


def simulate_measurement(command, score=score_by_lr, **options):
    """Return the number of runs that `command` had left to do, and the updated study."""
    job = resolve_arguments(*command.split())
    directory = job.output_directory
    with RunStore(directory / "study.db", write=True) as store:
        store.connection.execute("PRAGMA synchronous = OFF")
        queue = RunQueue(store, planner := job.create_planner(directory, store))
        run_count = planner.count_remaining_runs(queue)
        simulate_runs(queue, score, **options).close()
        job.write_tables(directory, store, with_sensitivity=True)
    return run_count, tuner.load(directory)


def list_near_best_lr(study):
    return study.curve("lr", "measured").query("near_best == True")["value"].tolist()


def test_sweep_varies_one_hyperparameter_at_a_time_on_shared_new_seeds_without_pruning():
    run_count, study = simulate_measurement("sweep s")
    swept, others = (study.trials.query(f"phase {operator} 'sweep'") for operator in ("==", "!="))
    assert run_count == len(swept) == 3 * (1 + 3 * 4)
    assert set(swept["state"]) == {"complete"}
    assert swept["test_accuracy"].isna().all()
    change_counts = sum(swept[name] != study.best[name] for name in SPACE.varied)
    assert change_counts.value_counts().to_dict() == {1: 36, 0: 3}
    (seeds,) = set(swept.groupby(list(SPACE.varied))["seed"].agg(frozenset))
    assert not seeds & set(others["seed"])
    curve = study.curve("lr", "measured")
    assert curve["value"].iloc[[0, -1]].tolist() == [0.001, 0.1]
    assert curve["mean"].tolist() == pytest.approx(0.9 - 0.3 * np.log10(curve["value"] / 0.03) ** 2)
    assert study.ranking.is_finished()


def test_runs_are_reused_across_points_seeds_sweeps_and_ablations():
    assert simulate_measurement("sweep s lr --values 0.01 0.02")[0] == 9
    assert simulate_measurement("sweep s lr --values 0.01,0.02")[0] == 0
    assert simulate_measurement("sweep s --seeds 4 lr --values 0.01, 2e-2")[0] == 3
    run_count, study = simulate_measurement("sweep s lr --seeds 2 --values 0.01 0.05")
    assert run_count == 2
    assert study.curve("lr", "measured").set_index("value")["n"][[0.01, 0.05]].tolist() == [4, 2]
    assert simulate_measurement("ablate s")[0] == 3 * 10
    run_count, study = simulate_measurement("sweep s transform")
    assert run_count == 0
    assert study.curve("transform", "measured")["choice"].tolist() == ["flip", "rotation", "scale"]


def test_sweep_and_search_resume_only_their_own_runs():
    _, study = simulate_measurement("sweep s lr", evaluations=13)
    assert study.trials["state"].iloc[-1] == "interrupted"
    assert study.ranking.is_finished()
    with RunStore(Path("s/study.db"), write=True) as store:
        assert not create_search_queue(study.spec, store).has_work()
        extended_queue = create_search_queue(create_spec(space=SPACE, trials=8), store)
        simulate_runs(extended_queue, evaluations=1).close()
    run_count, study = simulate_measurement("sweep s lr")
    assert run_count == 15 - 1
    assert study.trials.query("state == 'interrupted'")["phase"].tolist() == ["search"]


def test_near_best_range_excludes_worse_and_diverged_points():
    def score(run, step):
        lr, noise = run.config.settings["lr"], (run.config.seed % 3 - 1) / 100
        if lr == 0.1:
            return None if noise > 0 else 0.99
        return 0.7 + noise if lr < 0.002 else 0.9 + noise * (-1 if lr == 0.004 else 1)

    _, study = simulate_measurement("sweep s lr --values 0.001 0.004 0.09 0.1", score)
    curve = study.curve("lr", "measured").set_index("value")
    assert list_near_best_lr(study)[:: len(list_near_best_lr(study)) - 1] == [0.004, 0.09]
    assert curve["conclusion"][[0.001, 0.004, 0.1]].tolist() == ["worse", "undetermined", "worse"]
    assert curve["gap"][0.001] == pytest.approx(-0.2, abs=0.003)
    assert 0.71 < curve["high"][0.001] < 0.72
    assert np.isnan(curve["mean"][0.1])  # the mean of its complete runs would be the highest
    summary = "\n".join(findings.summarize_sweeps(study, ["lr"]))
    assert "diverged or failed on 1 of 3 seeds" in summary


@pytest.mark.parametrize("deviations", [[1] * 5, [2, 1.5, 1, 1, 0.7]])
def test_confidence_intervals_and_near_best_have_nominal_coverage(study_directory, deviations):
    spec = replace(StudySpec.load(study_directory), objective="balanced-accuracy")
    points, rng, rows = resolve_points("sweep s lr"), np.random.default_rng(0), []
    for _ in range(200):
        runs = []
        for point, deviation in zip(points, deviations, strict=True):
            for config in point.get_seeded_configs():
                score = rng.normal(0.8, deviation / 100)
                runs.append(Run(len(runs), "sweep", config, state="complete", objective=score))
        rows += build_sweep_rows(TrialRanking(spec, runs), points, [])
    assert 0.86 < np.mean([row["low"] < 0.8 < row["high"] for row in rows]) < 0.95
    assert 0.93 < np.mean([row["near_best"] for row in rows]) < 0.99


def test_unfinished_sweep_is_reported_and_has_no_near_best_range(run_cli):
    _, study = simulate_measurement("sweep s lr", evaluations=6 * 9)
    assert list_near_best_lr(study) == []
    assert "equivalent" not in set(study.curve("lr", "measured")["conclusion"])
    assert "Sweep: 6 of 15 runs ended." in run_cli("status", "s")


def test_point_with_one_high_scoring_seed_does_not_change_the_near_best_range():
    def score(run, step):
        return score_by_lr(run, step) + 0.05 * (run.config.seed % 1000 == 0)

    expected = list_near_best_lr(simulate_measurement("sweep s lr", score)[1])
    _, study = simulate_measurement("sweep s lr --values 0.02 --seeds 1", score)
    assert list_near_best_lr(study) == expected != []


def test_ablation_marks_a_variant_that_equals_its_reference():
    space = Space({"lr": Range(0.01, 0.1), "mu": 0.0})
    create_stored_study("no-mu", create_spec(space=space, trials=2, confirm=0))
    rows = simulate_measurement("ablate no-mu --seeds 2")[1].ablation.set_index("variant")
    assert rows["verdict"]["+ L_ac"] == "the same config"


def test_one_seed_gives_no_confidence_interval():
    _, study = simulate_measurement("sweep s lr --seeds 1")
    assert study.curve("lr", "measured")["low"].isna().all()
    assert list_near_best_lr(study) == []
    _, study = simulate_measurement("ablate s --seeds 1")
    assert set(study.ablation["verdict"].dropna()) == {"one seed cannot tell"}


def test_curves_around_a_previous_best_config_are_reported_as_stale():
    _, original = simulate_measurement("sweep s lr --points 3")
    with RunStore(Path("s/study.db"), write=True) as store:
        spec = create_spec(space=SPACE, trials=8, confirm=1)
        queue = simulate_runs(create_search_queue(spec, store), lambda *_: 0.99)
        assert TrialRanking(spec, queue.runs).is_finished()
    _, extended = simulate_measurement("sweep s tau --points 3")
    assert extended.best != original.best
    previous_trial = original.ranking.get_best_candidate().trial
    assert set(extended.curve("lr", "measured")["around"]) == {previous_trial}
    messages = findings.describe_stale_measurements(extended, extended.sensitivity)
    assert f"around trial {previous_trial}" in messages[0]
    _, repeated = simulate_measurement("sweep s lr --points 3")
    assert not findings.describe_stale_measurements(repeated, repeated.sensitivity)


def test_uarn_ablation_adds_one_term_at_a_time_with_paired_differences():
    def score(run, step):
        term_count = {"source-only": 0, "dann": 1}.get(run.config.method, 2)
        term_count += bool(run.config.settings.get("mu"))
        return 0.5 + 0.1 * term_count + run.config.seed % 3 / 20

    _, study = simulate_measurement("ablate s", score)
    terms = study.ablation.query("table == 'Loss terms'")
    assert terms["mean"].tolist() == pytest.approx([0.55, 0.65, 0.75, 0.85, 0.85])
    # The seeds differ by more than the terms do, so only a paired test is significant.
    assert terms["verdict"].tolist()[1:] == [*["better"] * 3, "not distinguishable"]
    assert study.trials.query("phase == 'ablation'")["lr"].eq(study.best["lr"]).all()
    assert len(study.ablation) == 15


def test_htan_ablation_is_the_papers_grid_and_its_sweep_has_every_order():
    create_stored_study("h", create_spec("htan", trials=3, confirm=0))
    points = [point for point in resolve_points("ablate h") if point.group_name == "Grid"]
    grid = [point.config.settings for point in points[1:]]
    cells = {(cell["order"], cell["orth"] > 0, cell["beta"] > 0, cell["games"]) for cell in grid}
    columns = [(False, False, "joint"), (True, False, "joint"), (True, True, "triple")]
    assert cells == {(order, *column) for order in (0, 1, 6) for column in columns}
    orders = [point.config.settings["order"] for point in resolve_points("sweep h order")]
    assert orders == list(range(1, 9))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sweep s tua", "Did you mean 'tau'?"),
        ("sweep s --values 1", "--values needs exactly one hyperparameter"),
        ("sweep s tau --values 0.5 2", "tau: must be at most 1"),
        ("sweep s tau --values 0,5 0,9", "Write decimals with a point"),
        ("sweep s mu --values 0,5,1,5", "could be one number or two"),
        ("sweep s weight_decay", "Give its values with --values"),
        ("sweep s nesterov --values no", "Give another value too"),
        ("sweep s lr --points 3 --values 1", "not allowed with"),
        ("sweep s --points 1000 --seeds 1000", "the limit is 20,000"),
        ("sweep s lr", "have changed since s began"),
        ("ablate nowhere", "is not a study"),
    ],
)
def test_bad_input_is_a_one_line_error_and_changes_nothing(
    run_cli_expecting_error, study_directory, command, message
):
    expected = (study_directory / "study.db").read_bytes()
    assert message in run_cli_expecting_error(*command.split())
    assert (study_directory / "study.db").read_bytes() == expected


@settings(max_examples=200, suppress_health_check=["function_scoped_fixture"])
@given(st.floats(1e-8, 1e4), st.floats(1.001, 1e6), st.booleans(), st.integers(2, 12))
def test_grid_is_evenly_spaced_and_contained_in_a_finer_grid(low, ratio, log, point_count):
    value_range = Range(low, low * ratio, log)
    grid = value_range.create_grid(point_count)
    positions = list(map(value_range.normalize_value, grid))
    assert positions == pytest.approx(np.linspace(0, 1, point_count), abs=0.011)
    assert set(grid) <= set(value_range.create_grid(2 * point_count - 1))


def test_relocation_prefers_the_longest_matching_path(tmp_path):
    for name in ("new/data/a", "new/data/b", "new/studies/a", "new/studies/b", "elsewhere"):
        Path(name).mkdir(parents=True)
    source, target, val = (
        str(tmp_path / name) for name in ("old/data/a", "old/data/b", "elsewhere")
    )
    stored = DataPaths(source=source, target=target, val=val)
    assert relocate_data_paths(stored, Path("new/studies/s")) == DataPaths(
        source=str(tmp_path / "new/data/a"), target=str(tmp_path / "new/data/b"), val=val
    )


def test_sweep_finds_the_images_of_a_moved_project(run_cli, run_cli_expecting_error, monkeypatch):
    def execute_simulated_runs(self, queue, *_):
        simulate_runs(queue).close()

    monkeypatch.setattr("tuner.execution.executor.Executor.execute_runs", execute_simulated_runs)
    for job_class in ("search_job.SearchJob", "measurement_job.MeasurementJob"):
        monkeypatch.setattr(f"tuner.jobs.{job_class}.write_outputs", lambda _: None)  # it is slow
    create_domain("old/data/a", 4), create_domain("old/data/b", 40, shade=150)
    images = ("--source", "old/data/a", "--target", "old/data/b")
    run_cli("dann", *images, "--steps", 9, "--trials", 1, "--confirm", 0, "--out", "old/studies/s")
    Path("old").rename("new")
    directory, options = Path("new/studies/s"), ("lr", "--values", 0.02, "--seeds", 1)
    run_cli("sweep", directory, *options)
    _, data_paths = config_file.read_config(directory / "best.yaml")
    assert data_paths.source == str(Path("new/data/a").absolute())

    Path("new/data/a").rename("renamed")
    message = run_cli_expecting_error("ablate", directory)
    assert "'source:' under 'places:' in new/studies/s/study.yaml" in message
    text = (directory / "study.yaml").read_text()
    (directory / "study.yaml").write_text(text.replace("new/data/a", "renamed"))
    run_cli("sweep", directory, *options)

    create_domain("new/renamed", 5)  # different images, at the path that relocation tries
    shutil.rmtree("renamed")
    expected = StudySpec.load(directory).data_paths
    assert "have changed" in run_cli_expecting_error("sweep", directory, *options)
    assert StudySpec.load(directory).data_paths == expected


def score_with_noise(run, step):
    """Only lr has an effect. The noise of a run is fixed, and is large for a high tau."""
    deviation = 0.006 if run.config.settings["tau"] == 0.99 else 0.001
    rng = np.random.default_rng(int(run.config.compute_digest(), 16))
    return max(0.1, score_by_lr(run, step)) + rng.normal(0, deviation)


def test_tolerance_adds_seeds_and_points_only_where_they_are_undetermined():
    _, study = simulate_measurement("sweep s --tolerance 0.01", score_with_noise)
    lr, tau, mu = (study.curve(name, "measured").set_index("value") for name in SPACE.varied)
    assert "undetermined" not in {*lr["conclusion"], *tau["conclusion"], *mu["conclusion"]}
    assert (len(mu), mu["n"].median(), lr["n"][0.001]) == (5, 3, 3)
    assert len(lr) > 5
    assert tau["n"][0.99] > 3
    lines = conclusion_text.summarize_conclusions(study)
    assert lines[1].startswith("  lr matters: keep it within 0.0")
    assert "  mu is equivalent from 0.1 to 1" in lines
    assert "To determine" not in lines[-1]
    assert simulate_measurement("sweep s --tolerance 0.01")[1].trials.equals(study.trials)


def test_interrupted_adaptive_sweep_resumes_to_the_same_runs(study_template):
    command = "sweep {} lr tau --tolerance 0.01 --seeds 6"
    shutil.copytree(study_template, "other")
    _, expected = simulate_measurement(command.format("other"), score_with_noise)
    for evaluations in (9 * 27, 9 * 2 + 4, 10**6):
        _, study = simulate_measurement(
            command.format("s"), score_with_noise, evaluations=evaluations
        )
    assert study.ranking.measurement_runs.keys() == expected.ranking.measurement_runs.keys()
    assert max(point.seed_count for point in study.points) == 6


def test_tolerance_is_stored_with_the_study(study_directory):
    resolve_arguments("sweep", "s", "--tolerance", "0.05").prepare_directory(study_directory)
    resolve_arguments("sweep", "s").prepare_directory(study_directory)
    assert StudySpec.load(study_directory).tolerance == 0.05


def test_flat_sweep_removes_the_importance_of_a_hyperparameter():
    def score(run, step):  # the search sees an effect of mu, by chance
        return score_with_noise(run, step) - 0.1 * run.config.settings["mu"] * (
            run.phase == "search"
        )

    create_stored_study("flat", create_spec(space=SPACE, trials=12, confirm=0), score)
    before = tuner.load("flat").importance.set_index("parameter")["importance"]["mu"]
    _, study = simulate_measurement("sweep flat mu --seeds 12", score)
    assert study.importance.set_index("parameter")["importance"]["mu"] < 0.01 < 0.02 < before


def test_grid_measures_every_combination_and_shares_runs_with_the_curves():
    def score(run, step):
        return 0.5 + 0.4 * run.config.settings["mu"] * run.config.settings["tau"]

    simulate_measurement("sweep s mu --points 3", score)
    run_count, study = simulate_measurement("sweep s tau mu --grid --points 3", score)
    grid = study.interactions.query("kind == 'measured'")
    assert (len(grid), run_count) == (9, 3 * (9 - 3))
    assert set(zip(grid["parameter_a"], grid["parameter_b"], strict=True)) == {("mu", "tau")}
    assert grid["mean"].tolist() == pytest.approx(
        (0.5 + 0.4 * grid["value_a"] * grid["value_b"]).tolist()
    )
    assert len(findings.summarize_grid(study, ["mu", "tau"])) == 5
    axes = study.plot("interaction", "tau", "mu").axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("tau", "mu")
    assert axes.images[0].get_array()[0, 2] == pytest.approx(100 * (0.5 + 0.4 * 0.1 * 0.99))
    with pytest.raises(tuner.UserError, match="lr mu --grid"):
        study.plot("interaction", "lr", "mu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("lr --grid", "--grid needs exactly two hyperparameters"),
        ("lr mu --grid --tolerance 0.01", "--tolerance is not allowed with --grid"),
        ("lr mu --grid --points 200", "the limit is 2,500"),
        ("--tolerance 1", "One percentage point is 0.01"),
        ("--tolerance 0.01 --seeds 1", "needs --seeds of at least 3"),
    ],
)
def test_invalid_grid_or_tolerance_is_rejected(run_cli_expecting_error, options, message):
    assert message in run_cli_expecting_error("sweep", "s", *options.split())


def test_status_json_has_the_state_the_counts_and_the_winner(run_cli):
    _, study = simulate_measurement("sweep s lr", evaluations=2 * 9)
    status = json.loads(run_cli("status", "s", "--json"))
    assert (status["state"], status["measurement_runs_left"]) == ("finished", 13)
    assert sum(status["runs"]["search"].values()) == status["trials"] == 7
    assert status["best"]["config"] == study.best
    assert status["verdict"][0]["mean"] == study.verdict["mean"][0]
