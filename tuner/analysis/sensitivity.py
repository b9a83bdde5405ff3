"""Estimated sensitivity curves, surfaces and hyperparameter importance, around the best config.

The surrogate models the score as a function of the hyperparameters and the training step, so a
pruned trial is an observation at its own step and is never mistaken for a completed trial.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd

from search_spaces.space import Choices, Range
from trainables.settings import Value
from tuner.analysis.conclusions import conclude_from_posterior
from tuner.analysis.intervals import BAND_CONFIDENCE_LEVEL, CONFIDENCE_LEVEL
from tuner.analysis.ranking import Candidate, TrialRanking
from tuner.analysis.tables import (
    GAP_COLUMNS,
    INTERVAL_COLUMNS,
    Row,
    get_pair_columns,
    get_point_columns,
)
from tuner.storage.run_store import Run
from tuner.storage.study_spec import MIN_SENSITIVITY_TRIALS, StudySpec

GRID_POINTS = 25
MAX_FITTED_TRIALS = 200  # the cost of a fit is cubic in the number of trials
MAX_FITTED_POINTS = 150  # of sweeps
SURFACE_GRID_POINTS, SURFACE_PARAMETER_COUNT, SURFACE_COUNT = 7, 4, 3
MAX_SURFACE_CHOICES = 12
CHOICE_SPACING = 10  # so large that the kernel treats any two choices as unrelated

# Returns posterior samples [samples, queries] of the best config with each of several changes.
ScoreSampler = Callable[[Sequence[Mapping[str, Value]]], np.ndarray]


def _encode_values(domain: Range | Choices, values: Sequence[Any]) -> np.ndarray:
    if isinstance(domain, tuple):
        return np.array([CHOICE_SPACING * domain.index(value) for value in values])
    return np.array([domain.normalize_value(value) for value in values])


def _can_encode(domain: Range | Choices, value: Any) -> bool:
    return value in domain if isinstance(domain, tuple) else value > 0 or not domain.log


def _encode_inputs(spec: StudySpec, rows: pd.DataFrame) -> np.ndarray:
    """Return `rows` in the input layout of `ScoreKernel`."""
    columns = [
        _encode_values(domain, list(rows[name])) for name, domain in spec.space.varied.items()
    ]
    remaining_fraction = 1 - rows["step"].to_numpy(float) / spec.reference_config.steps
    return np.column_stack([*columns, remaining_fraction, rows["trial"], rows["seed_count"]])


def _select_observations(
    spec: StudySpec, trials: pd.DataFrame, curves: pd.DataFrame
) -> pd.DataFrame:
    """Return each trial's scores at the last two rungs and at its last step.

    The pruner decided on these scores, so conditioning on them avoids selection bias.
    """
    if len(trials) > MAX_FITTED_TRIALS:  # the best trials are the nearest to the curves
        half = MAX_FITTED_TRIALS // 2
        best = trials.nlargest(half, ["steps", "objective"])
        trials = pd.concat([best, trials.drop(best.index).sample(half, random_state=0)])
    settings = trials[["trial", *spec.space.varied]]
    at_rungs = curves[curves["step"].isin([*spec.rungs[-2:], spec.reference_config.steps])]
    last = trials[["trial", "steps", "objective"]].rename(columns={"steps": "step"})
    last["objective"] = trials["merit"].fillna(trials["objective"])  # they differ without labels
    scores = pd.concat([last, at_rungs[last.columns]]).drop_duplicates(["trial", "step"]).dropna()
    rows = settings.merge(scores, on="trial")
    # A diverged trial has no score, so it is imputed with the lowest observed one.
    diverged = settings[trials["state"] == "diverged"].assign(
        step=spec.reference_config.steps, objective=rows["objective"].min()
    )
    return pd.concat([rows, diverged]).dropna().assign(seed_count=1)


def _average_sweep_runs(spec: StudySpec, runs: pd.DataFrame, min_score: float) -> pd.DataFrame:
    """Return one observation for each config of the sweep `runs`. Diverged ones get `min_score`."""
    points = (
        runs.assign(merit=runs["merit"].fillna(min_score))
        .groupby(list(spec.space.varied), as_index=False)
        .agg(trial=("trial", "min"), objective=("merit", "mean"), seed_count=("trial", "size"))
    )
    return points.nlargest(MAX_FITTED_POINTS, "seed_count").assign(step=spec.reference_config.steps)


def _find_nearest_points(
    domain: Range | Choices, grid: Sequence[Value], trial_values: pd.Series
) -> np.ndarray:
    offsets = _encode_values(domain, list(trial_values))[:, None] - _encode_values(domain, grid)
    return np.abs(offsets).argmin(1)


def _compute_quantiles(samples: np.ndarray, level: float = BAND_CONFIDENCE_LEVEL) -> np.ndarray:
    """Return the median, the lower bound and the upper bound. [samples, ...] -> [3, ...]."""
    return np.quantile(samples, [0.5, (1 - level) / 2, (1 + level) / 2], axis=0)


def _summarize_curve(samples: np.ndarray, tolerance: float) -> list[Row]:
    """Return a row for each point of `samples`, [samples, points]."""
    band = _compute_quantiles(samples)
    gaps = _compute_quantiles(samples - samples[:, [band[0].argmax()]], CONFIDENCE_LEVEL)
    names = (*INTERVAL_COLUMNS, *GAP_COLUMNS, "near_best", "conclusion")
    conclusions = conclude_from_posterior(samples, tolerance)
    return [
        dict(zip(names, (*values, values[-1] >= 0, conclusion), strict=True))
        for values, conclusion in zip(np.concatenate([band, gaps]).T, conclusions, strict=True)
    ]


def _estimate_importance(samples: np.ndarray) -> Row:
    """Return a curve's maximum minus its mean, with an interval, from [samples, points].

    Every sampled curve has a maximum, so uncertainty alone would look like an effect. Only the
    upper bound therefore uses each sample's own maximum.
    """
    centered = samples - samples.mean(1, keepdims=True)
    median, low, _ = _compute_quantiles(centered[:, np.median(centered, 0).argmax()]).clip(0)
    return {"importance": median, "low": low, "high": _compute_quantiles(centered.max(1))[2]}


def _build_importance_rows(curve_samples: dict[str, np.ndarray]) -> list[Row]:
    rows: list[Row] = [
        {"parameter": name} | _estimate_importance(samples)
        for name, samples in curve_samples.items()
    ]
    total = sum(row["importance"] for row in rows) or 1
    rows.sort(key=lambda row: -row["importance"])
    return [row | {"share": row["importance"] / total} for row in rows]


def _find_center(ranking: TrialRanking) -> Candidate | None:
    """Return the best candidate in the search space. The reference config may lie outside it."""
    space, candidates = ranking.spec.space, ranking.rank_candidates()
    return next(
        (item for item in candidates if space.contains_settings(item.config.settings)), None
    )


def _create_grid(domain: Range | Choices, count: int) -> Sequence[Value]:
    return sorted(domain) if isinstance(domain, tuple) else domain.create_grid(count)


def _estimate_surfaces(
    spec: StudySpec, names: Sequence[str], sample_scores: ScoreSampler, trials: pd.DataFrame
) -> list[Row]:
    """Return the interaction rows of the pairs of `names` whose effects are the least additive."""
    domains = spec.space.varied
    grids = {name: _create_grid(domains[name], SURFACE_GRID_POINTS) for name in names}
    names = [name for name in names if len(grids[name]) <= MAX_SURFACE_CHOICES]
    surfaces = []
    for pair in combinations(names[:SURFACE_PARAMETER_COUNT], 2):
        cells = [
            dict(zip(pair, values, strict=True))
            for values in product(*map(grids.__getitem__, pair))
        ]
        band = _compute_quantiles(sample_scores(cells))
        median = band[0].reshape(len(grids[pair[0]]), -1)
        strength = (median - median.mean(0) - median.mean(1, keepdims=True)).std()
        nearest = [_find_nearest_points(domains[name], grids[name], trials[name]) for name in pair]
        counts = np.bincount(np.ravel_multi_index(nearest, median.shape), minlength=median.size)
        rows = [
            get_pair_columns(spec, cell)
            | {"n": count}
            | dict(zip(INTERVAL_COLUMNS, values, strict=True))
            for cell, count, values in zip(cells, counts, band.T, strict=True)
        ]
        surfaces.append((strength, rows))
    surfaces.sort(key=lambda surface: -surface[0])
    return [row for _, rows in surfaces[:SURFACE_COUNT] for row in rows]


def _is_usable(ranking: TrialRanking, run: Run) -> bool:
    """Return whether `run` has a score, and the surrogate's inputs describe its config."""
    spec, settings, varied = ranking.spec, run.config.settings, ranking.spec.space.varied
    if run.state not in ("complete", "pruned", "diverged"):
        return False
    if run.phase == "search" and settings != spec.reference_config.settings:
        # It stays an observation after a revision has narrowed a range to exclude it.
        return all(_can_encode(domain, settings[name]) for name, domain in varied.items())
    is_current_sweep = run.phase == "sweep" and ranking.has_current_length(run)
    if not (is_current_sweep or run.phase in ("search", "confirm")):
        return False
    # A sweep may also change a hyperparameter that the search fixed.
    parent = ranking.runs[run.trial if run.parent is None else run.parent].config
    return spec.space.contains_settings(settings) and all(
        name in varied or settings.get(name) == value for name, value in parent.settings.items()
    )


def estimate_sensitivity(
    ranking: TrialRanking, trials: pd.DataFrame, curves: pd.DataFrame
) -> dict[str, list[Row]]:
    """Fit the surrogate to a study's search, confirmation and sweep runs.

    Args:
        ranking: The study's runs.
        trials: The study's trials table.
        curves: The study's learning curves table.

    Returns:
        The estimated rows of the tables `sensitivity`, `importance` and `interactions`. There are
        none with fewer than `MIN_SENSITIVITY_TRIALS` search trials.
    """
    spec, domains = ranking.spec, ranking.spec.space.varied
    runs = trials.loc[[run.trial for run in ranking.runs if _is_usable(ranking, run)]]
    search_trials, is_sweep = runs[runs["phase"] == "search"], runs["phase"] == "sweep"
    if (
        len(search_trials) < MIN_SENSITIVITY_TRIALS
        or not domains
        or not (center := _find_center(ranking))
    ):
        return {"sensitivity": [], "importance": [], "interactions": []}
    from tuner.analysis.surrogate import Surrogate  # scikit-learn takes a second to import

    observations = _select_observations(spec, runs[~is_sweep], curves)
    if is_sweep.any():
        points = _average_sweep_runs(spec, runs[is_sweep], observations["objective"].min())
        observations = pd.concat([observations, points])
    surrogate = Surrogate(
        _encode_inputs(spec, observations), observations["objective"].to_numpy(float)
    )
    query = center.config.settings | {"step": center.config.steps, "trial": -1, "seed_count": 1}

    def sample_scores(changes: Sequence[Mapping[str, Value]]) -> np.ndarray:
        queries = pd.DataFrame([{**query, **values} for values in changes])
        return surrogate.sample_posterior(_encode_inputs(spec, queries))

    constants = {"kind": "estimated", "metric": spec.metric, "around": center.trial}
    curve_samples, rows = {}, []
    for name, domain in domains.items():
        grid = _create_grid(domain, GRID_POINTS)
        curve_samples[name] = samples = sample_scores([{name: value} for value in grid])
        counts = np.bincount(
            _find_nearest_points(domain, grid, search_trials[name]), minlength=len(grid)
        )
        for value, count, row in zip(
            grid, counts, _summarize_curve(samples, spec.tolerance), strict=True
        ):
            rows.append(get_point_columns(spec, name, value) | constants | row | {"n": count})
    importance = _build_importance_rows(curve_samples)
    names = [row["parameter"] for row in importance]
    return {
        "sensitivity": rows,
        "importance": importance,
        "interactions": [
            row | constants for row in _estimate_surfaces(spec, names, sample_scores, search_trials)
        ],
    }
