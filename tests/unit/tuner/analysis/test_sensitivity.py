"""Estimated sensitivity curves and the Parquet tables, on simulated studies."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support.simulation import create_search_queue, create_spec, score_by_lr, simulate_runs

from search_spaces.space import Range, Space
from trainables.config import Config
from tuner.analysis import table_export


def simulate_tables(spec, compute_score=score_by_lr, **options):
    queue = simulate_runs(create_search_queue(spec), compute_score, **options)
    table_export.write_tables(Path(), spec, queue.store, with_sensitivity=True)
    return {
        name: pd.read_parquet(f"{name}.parquet") for name in ("trials", "curves", "sensitivity")
    }


def test_sensitivity_estimates_final_score_better_than_group_by():
    space = Space({"lr": Range(0.003, 0.1, True), "tau": Range(0.5, 0.99), "beta": Range(0.0, 1.0)})
    rng = np.random.default_rng(0)

    def compute_true_score(lr, tau):
        return 0.9 - 0.2 * np.log10(lr / 0.03) ** 2 - 0.8 * (tau - 0.7) ** 2

    def compute_score(run, step):
        lr, tau = (run.config.settings[name] for name in ("lr", "tau"))
        return compute_true_score(lr, tau) - 0.04 * (9 - step) + rng.normal(0, 0.005)

    tables = simulate_tables(create_spec(space=space, trials=60, confirm=0), compute_score)
    trials, table = tables["trials"], tables["sensitivity"]
    best_tau = trials["tau"][trials["objective"].idxmax()]
    curve = table[table["parameter"] == "lr"]
    expected = compute_true_score(curve["value"], best_tau)
    error = (curve["mean"] - expected).abs().mean()
    groups = trials.groupby(pd.qcut(trials["lr"], 6))[["lr", "objective"]].mean()
    group_by_error = (groups["objective"] - compute_true_score(groups["lr"], best_tau)).abs().mean()
    assert error < 0.02
    assert error < group_by_error / 4
    assert expected.between(curve["low"], curve["high"]).mean() > 0.8
    width = curve["high"] - curve["low"]
    assert width.iloc[0] > 2 * width.min()  # few trials are near the lower bound
    assert curve["n"].sum() == 60
    assert np.ptp(table[table["parameter"] == "beta"]["mean"]) < 0.02


def test_sensitivity_is_robust_to_one_collapsed_run():
    space = Space({name: Range(0.0, 0.9) for name in ("dropout", "augment", "tau", "beta")})
    spec, rng = create_spec(space=space, confirm=0, first_rung=None), np.random.default_rng(0)

    def compute_score(run, step):
        return 0.1 if run.trial == 3 else 0.9 + rng.normal(0, 0.01)

    table = simulate_tables(spec, compute_score)["sensitivity"]
    assert table["mean"].min() > 0.8
    assert ((table["low"] < 0.9) & (table["high"] > 0.9)).mean() > 0.8


def test_sensitivity_handles_integers_choices_and_diverged_trials():
    space = Space({"order": Range(1, 8), "games": ("triple", "joint"), "nesterov": (False, True)})

    def compute_score(run, step):
        return None if run.config.settings["games"] == "joint" else 0.5 + step / 30

    table = simulate_tables(create_spec("htan", space, confirm=0), compute_score)["sensitivity"]
    assert table[table["parameter"] == "order"]["value"].tolist() == list(range(1, 9))
    means = table.set_index("choice")["mean"]
    assert means["joint"] < means["triple"] - 0.1
    assert means["true"] == pytest.approx(means["false"], abs=0.03)


@pytest.mark.parametrize("score", [0.0, 0.5, 1.0])
def test_sensitivity_is_flat_for_constant_scores(score):
    table = simulate_tables(create_spec(trials=10, confirm=0), lambda *_: score)["sensitivity"]
    assert (table["mean"] - score).abs().max() < 0.01


def test_tables_of_unfinished_study_have_final_columns_and_dtypes():
    final = simulate_tables(create_spec("htan"))
    assert Config.parse({"method": "htan"}).settings.keys() <= set(final["trials"].columns)
    assert pd.api.types.is_integer_dtype(final["trials"]["order"])
    for evaluation_count in (0, 1, 20):
        partial = simulate_tables(create_spec("htan"), evaluations=evaluation_count)
        assert partial["sensitivity"].empty
        assert partial["trials"].columns.equals(final["trials"].columns)
        for name, table in partial.items():
            assert table.dtypes.equals(final[name].dtypes[table.columns])
