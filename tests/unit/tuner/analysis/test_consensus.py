"""Ranking without labels: agreement between trials, and the source-only fallback."""

from dataclasses import replace

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import cohen_kappa_score
from support.simulation import create_spec

import tuner
from tuner.analysis import tables
from tuner.analysis.consensus import compute_kappa
from tuner.analysis.ranking import TrialRanking
from tuner.storage.run_store import Run, RunStore

LABELS = np.arange(500) % 10


def corrupt_labels(error_rate, seed):
    generator = np.random.default_rng(seed)
    return np.where(generator.random(500) < error_rate, generator.integers(10, size=500), LABELS)


def create_run(trial, phase, config, parent, score, predictions):
    return Run(
        trial,
        phase,
        config,
        parent,
        state="complete",
        steps=config.steps,
        objective=score,
        predictions=predictions.astype("<i2").tobytes(),
        test_correct_mask=None if phase == "search" else (predictions == LABELS).tobytes(),
    )


def create_ranking(*trials, **options):
    """Return the ranking of full-length trials, each given as its score and its predictions."""
    spec = create_spec(objective="label-free", trials=len(trials), confirm=1, **options)
    runs = [
        create_run(
            index, "search", spec.create_trial_config(index, {"mu": index + 1}), None, *trial
        )
        for index, trial in enumerate(trials)
    ]
    return TrialRanking(spec, runs)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4))))
def test_kappa_matches_scikit_learn(pairs):
    first, second = np.array([(0, 0), (1, 2), *pairs]).T
    assert compute_kappa(first, second) == pytest.approx(cohen_kappa_score(first, second))


def test_trial_that_others_contradict_loses():
    trials = [(0.95, corrupt_labels(0.3, 0)), (0.9, corrupt_labels(0.05, 1))]
    assert create_ranking(*trials).get_best_candidate().trial == 0  # too few for an ensemble
    ranking = create_ranking(*trials, *((0.9, corrupt_labels(0.2, seed)) for seed in (2, 3)))
    assert ranking.get_best_candidate().trial == 1
    assert tables.build_trials_table(ranking)["merit"].idxmax() == 1


def test_collapsed_trials_gain_nothing_from_agreeing():
    collapsed = [(0.7, np.zeros(500, int))] * 6
    diverse = [(0.6, corrupt_labels(0.5, seed)) for seed in (0, 1)]
    assert create_ranking(*collapsed, *diverse).get_best_candidate().trial >= 6


def test_version_1_keeps_the_released_merit():
    ranking = create_ranking(*[(0.6, LABELS)] * 10, score_version=1)
    assert ranking.get_best_candidate().score == pytest.approx(2 / 3 + 0.6 / 3)


def save_confirmed_study(directory, baseline_score, is_permuted=False, **options):
    """With `is_permuted`, each adapted seed assigns its clusters to other classes."""
    trials = [(score, corrupt_labels(0.3, seed)) for seed, score in enumerate((0.5, 0.7, 0.6))]
    ranking = create_ranking(*trials, **options)
    spec, runs = ranking.spec, list(ranking.runs)
    while pending := TrialRanking(spec, runs).get_pending_confirmations(1):
        phase, config, parent = pending[0]
        score = baseline_score if phase == "baseline" else runs[parent].objective
        predictions = corrupt_labels(0.35 if phase == "baseline" else 0.3, len(runs))
        if is_permuted and phase == "confirm":
            predictions = np.where(predictions < 3, (predictions + len(runs)) % 3, predictions)
        runs.append(create_run(len(runs), phase, config, parent, score, predictions))
    replace(spec, reference_diversity=1).save(directory)
    with RunStore(directory / "study.db", write=True) as store:
        for run in runs:
            store.save_run(run, {"objective": run.objective})


@pytest.mark.parametrize(
    ("baseline_score", "score_version", "expected_method"),
    [(0.9, 2, "source-only"), (0.5, 2, "uarn"), (0.9, 1, "uarn")],
)
def test_source_only_wins_if_it_has_the_highest_merit(
    tmp_path, run_cli, baseline_score, score_version, expected_method
):
    (directory := tmp_path / "study").mkdir()
    save_confirmed_study(directory, baseline_score, score_version=score_version)
    study = tuner.load(directory)
    assert study.best["method"] == expected_method
    winner = study.verdict.iloc[0]
    assert winner["config"] == ("tuned" if expected_method == "uarn" else "source-only")
    comparison = tuner.compare(study).iloc[0]
    assert comparison["mean"] == winner["mean"]
    assert comparison["source_only"] == study.verdict.set_index("config")["mean"]["source-only"]
    run_cli("export", directory, "--out", "configs")
    run_cli("export", directory, "--out", "configs", "--top", 2)
    assert len(list(tmp_path.glob("configs/*.yaml"))) == 2
    (path,) = tmp_path.glob("configs/rank-1-*.yaml")
    assert yaml.safe_load(path.read_text())["method"] == expected_method


def test_source_only_wins_if_the_seeds_of_the_best_config_disagree(tmp_path):
    save_confirmed_study(tmp_path, baseline_score=0.2, is_permuted=True)
    ranking = TrialRanking.load(tmp_path)
    assert ranking.get_fallback().score < ranking.get_best_candidate().score


def test_fallback_is_in_best_yaml_and_the_report(tmp_path, run_cli):
    (directory := tmp_path / "study").mkdir()
    save_confirmed_study(directory, baseline_score=0.9)
    run_cli("report", directory)
    assert yaml.safe_load((directory / "best.yaml").read_text())["method"] == "source-only"
    assert "Source-only training reaches" in (directory / "report.html").read_text()
    assert "best.yaml contains source-only" in run_cli("status", directory)
