"""`--revise`, on simulated studies."""

import shutil
from pathlib import Path

import pytest
from support.jobs import read_tree, resolve_arguments
from support.simulation import create_spec, create_stored_study, score_by_lr, simulate_runs

import tuner
from search_spaces.space import Range, Space
from tuner.jobs.outputs import write_report
from tuner.scheduling.run_queue import RunQueue
from tuner.storage.run_store import RunStore

SPACE = Space({"lr": Range(0.001, 0.01, True), "mu": Range(0.1, 1.0)})


@pytest.fixture(autouse=True)
def old_runs():
    spec = create_spec(space=SPACE, default_space=SPACE, trials=12, confirm=1, first_rung=3)
    return tuner.load(create_stored_study("s", spec)).ranking.runs


def resolve_search(space="", options="--revise", steps=9):
    Path("space.yaml").write_text(space or "mu: {low: 0.1, high: 1}")
    return resolve_arguments(*f"uarn --out s --space space.yaml --steps {steps} {options}".split())


def simulate_search(job, score=score_by_lr, **options):
    directory = job.output_directory
    job = job.prepare_directory(directory)
    with RunStore(directory / "study.db", write=True) as store:
        store.connection.execute("PRAGMA synchronous = OFF")
        simulate_runs(
            RunQueue(store, job.create_planner(directory, store)), score, **options
        ).close()
        job.write_tables(directory, store, with_sensitivity=True)
    return tuner.load(directory)


def test_widened_range_keeps_the_runs_and_finds_the_optimum_in_three_trials(old_runs):
    space = "lr: {low: 0.001, high: 0.3, log: true}"
    with pytest.raises(tuner.UserError, match=r"lr was 0\.001 to 0\.01.*add --revise"):
        resolve_search(space, "")
    study = simulate_search(resolve_search(space, "--revise --trials 15"))
    assert study.ranking.runs[: len(old_runs)] == old_runs
    assert study.best["lr"] == pytest.approx(0.03, rel=0.1)
    assert study.curve("lr")["n"].sum() == 15
    assert study.ranking.is_finished()


def test_repeating_a_revision_adds_the_default_trials_once():
    space = "nesterov: [false, true]"
    assert resolve_search(space).prepare_directory(Path("s")).spec.trials == 12 + 24
    assert resolve_search(space).spec.trials == resolve_search(space, "").spec.trials == 12 + 24


def test_narrowed_range_has_its_winner_inside_and_keeps_the_other_runs_as_evidence():
    job = resolve_search("mu: {low: 0.9, high: 1}", "--revise --trials 16")
    study = simulate_search(job)
    finalists = [x for x in study.ranking.rank_candidates() if x.trial != 0]
    assert finalists
    assert all(candidate.config.settings["mu"] >= 0.9 for candidate in finalists)
    assert study.curve("lr")["n"].sum() == 15  # all but the reference trial


def test_longer_runs_are_never_ranked_with_shorter_ones(old_runs):
    def score(run, step):  # the longer runs score lower
        return score_by_lr(run, 9) - 0.3

    job = resolve_search(options="--revise --trials 18", steps=18)
    assert simulate_search(job, score, evaluations=0).ranking.get_best_candidate() is None
    assert not tuner.load("s").ranking.is_finished()
    study = simulate_search(resolve_search(options="", steps=18), score)
    new_runs = study.ranking.runs[len(old_runs) :]
    assert {run.config.steps for run in new_runs} == {18}
    assert new_runs[0].config.settings == old_runs[0].config.settings
    assert {candidate.config.steps for candidate in study.ranking.rank_candidates()} == {18}
    assert study.verdict["trial"].min() == len(old_runs)
    assert study.verdict["mean"].max() < 0.61
    assert study.trials["merit"][: len(old_runs)].isna().all()
    assert "shorter" in (write_report(Path("s")).directory / "report.html").read_text()


def test_crash_while_a_revision_is_saved_leaves_the_study_as_it_was(monkeypatch):
    def fail(*_):
        raise KeyboardInterrupt

    expected, job = read_tree("s"), resolve_search(steps=18)
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(KeyboardInterrupt):
        job.prepare_directory(Path("s"))
    assert read_tree("s") == expected


@pytest.mark.parametrize(
    ("options", "steps", "message"),
    [
        ("--seed 1", 18, "seed was 0, now 1"),
        ("--set mu=0.5", 9, "mu was 0.1 to 1"),
        ("", 6, "steps was 9"),
    ],
)
def test_other_changes_are_rejected(options, steps, message):
    with pytest.raises(tuner.UserError, match=f"{message}.* --revise can only"):
        resolve_search(options=f"--revise {options}", steps=steps)


def test_revision_needs_a_study():
    shutil.rmtree("s")
    with pytest.raises(tuner.UserError, match="--revise needs a study, and s has none"):
        resolve_search()


def test_revision_without_new_trials_is_rejected():
    with pytest.raises(tuner.UserError, match="--trials 12 leaves none for the revision"):
        resolve_search(options="--revise --trials 12", steps=18)


def test_revision_with_a_time_limit_samples_although_the_finalist_is_excluded():
    best_mu = tuner.load("s").ranking.get_top_trials()[0].config.settings["mu"]
    space = "mu: {low: 0.1, high: 0.3}" if best_mu > 0.3 else "mu: {low: 0.31, high: 1}"
    job = resolve_search(space, "--revise --time 1h").prepare_directory(Path("s"))
    with RunStore(Path("s/study.db")) as store:
        assert RunQueue(store, job.create_planner(Path("s"), store)).planner.remaining_trial_count


def test_report_of_a_lengthened_study_omits_its_shorter_sweeps():
    sweep = resolve_arguments("sweep", "s", "lr", "--points", 2)
    with RunStore(Path("s/study.db"), write=True) as store:
        simulate_runs(RunQueue(store, sweep.create_planner(Path("s"), store))).close()
    simulate_search(resolve_search(steps=18), evaluations=1)
    assert write_report(Path("s")).sensitivity.empty
