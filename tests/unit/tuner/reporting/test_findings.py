"""Conclusions, and warnings about the bounds of the search space."""

import numpy as np
from support.simulation import create_spec, create_stored_study, score_by_lr

import tuner
from search_spaces.space import Range, Space
from tuner.reporting.conclusion_text import summarize_conclusions
from tuner.reporting.findings import describe_edge_values


def test_edge_warning_needs_a_curve_that_rises_at_a_movable_bound():
    def score(run, step):  # mu has no effect, and augment cannot be negative
        return score_by_lr(run, step) - 0.1 * run.config.settings["augment"]

    space = Space(
        {"lr": Range(0.003, 0.01, True), "augment": Range(0.0, 1.0), "mu": Range(0.3, 1.0)}
    )
    study = tuner.load(create_stored_study("s", create_spec(space=space, confirm=0), score))
    (line,) = describe_edge_values(study)
    assert "still rises at the upper bound of the range of lr" in line


def test_edge_warning_reports_winner_outside_search_space():
    spec = create_spec(space=Space({"lr": Range(0.2, 0.3)}), trials=2, confirm=0)
    (line,) = describe_edge_values(tuner.load(create_stored_study("s", spec)))
    assert "lr, 0.01, is outside the search space" in line


def test_noisy_study_is_undetermined_and_names_the_sweep_command():
    rng = np.random.default_rng(0)
    spec = create_spec(space=Space({"mu": Range(0.1, 1.0)}), trials=10, confirm=0)
    study = tuner.load(create_stored_study("s", spec, lambda *_: rng.normal(0.8, 0.05)))
    assert study.sensitivity["near_best"].mean() > 0.5
    assert "equivalent" not in set(study.sensitivity["conclusion"])
    _, conclusion, basis, command = summarize_conclusions(study)
    assert conclusion == "  mu is undetermined"
    assert "these 400 images, whose sampling error is ±3." in basis
    assert command.endswith("sweep s --tolerance 0.01")
