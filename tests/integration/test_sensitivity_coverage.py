"""The calibration of estimated sensitivity curves, over several simulated searches."""

from itertools import product

import numpy as np
from support.synthetic_objectives import SyntheticObjective, simulate_search

from tuner.analysis import table_export
from tuner.analysis.ranking import TrialRanking


def test_intervals_cover_true_curves_and_inert_hyperparameter_is_unimportant():
    coverages, errors = [], []
    for family, seed in product(("plain", "interactions", "misleading"), range(3)):
        objective = SyntheticObjective(family, seed)
        queue = simulate_search(objective, trial_count=50)
        ranking = TrialRanking(queue.planner.spec, queue.runs)
        tables = table_export.build_tables(ranking, queue.store, with_sensitivity=True)
        table = tables["sensitivity"].query("parameter != 'games'")
        center = queue.runs[table["around"].iloc[0]].config.settings
        points = zip(table["parameter"], table["value"], strict=True)
        expected = np.array(
            [objective.compute_true_score(center | {name: value}) for name, value in points]
        )
        coverages.append(((table["low"] <= expected) & (expected <= table["high"])).mean())
        errors.append((table["mean"] - expected).abs().mean())
        importance = tables["importance"].set_index("parameter").drop("games")
        assert importance["importance"].between(importance["low"], importance["high"]).all()
        assert importance.index[0] != objective.inert_name
        assert importance["importance"][objective.inert_name] < 0.02
    assert 0.8 < np.mean(coverages) < 0.99
    assert np.mean(errors) < 0.015
