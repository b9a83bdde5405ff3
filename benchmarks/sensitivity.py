"""Measure the accuracy of estimated sensitivity curves, for docs/sensitivity.md.

PYTHONPATH=tests python benchmarks/sensitivity.py synthetic [--repeats 50] [--trials 100] [--seed 0]
PYTHONPATH=tests python benchmarks/sensitivity.py adaptive [--repeats 50] [--seed 0]
PYTHONPATH=tests python benchmarks/sensitivity.py swept STUDY ...
"""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor
from sklearn.inspection import partial_dependence
from support.synthetic_objectives import FAMILIES, SPACE, SyntheticObjective, simulate_search

import tuner
from tuner.analysis import table_export
from tuner.analysis.conclusions import EQUIVALENT, UNDETERMINED, WORSE, PairedComparison
from tuner.analysis.intervals import BAND_CONFIDENCE_LEVEL, PooledVariance, estimate_over_seeds
from tuner.analysis.ranking import TrialRanking
from tuner.analysis.sensitivity import estimate_sensitivity
from tuner.storage.run_store import Run
from tuner.storage.study_spec import (
    DEFAULT_TOLERANCE,
    MAX_ADAPTIVE_SEEDS,
    MEASUREMENT_SEEDS,
    SWEEP_POINTS,
)

Curves = dict[str, np.ndarray]  # by hyperparameter


def encode_values(name: str, values: Iterable) -> np.ndarray:
    """Return the `values` of the hyperparameter `name` as choice indices, or scaled to [0, 1]."""
    domain = SPACE.varied[name]
    encode = domain.index if isinstance(domain, tuple) else domain.normalize_value
    return np.array(list(map(encode, values)), float)


def estimate_baseline_curves(trials: pd.DataFrame, grids: dict[str, list]) -> dict[str, Curves]:
    """Return group-by and random forest curves on `grids`, from all `trials` and completed ones."""
    estimates: dict[str, Curves] = defaultdict(dict)
    for subset, rows in (("all", trials), ("complete", trials[trials["state"] == "complete"])):
        inputs = pd.DataFrame({name: encode_values(name, rows[name]) for name in grids})
        scores = pd.Series(rows["objective"].to_numpy())
        forest = RandomForestRegressor(random_state=0).fit(inputs, scores)
        for name, grid in grids.items():
            x, values = encode_values(name, grid), inputs[name]
            bins = values if values.nunique() <= 8 else pd.cut(values, 6)
            means = (column.groupby(bins, observed=True).mean() for column in (values, scores))
            estimates[f"group-by, {subset}"][name] = np.interp(x, *means)
            dependence = partial_dependence(forest, inputs, [name], custom_values={name: x})
            estimates[f"forest, {subset}"][name] = dependence["average"][0]
    return estimates


def find_wrong_conclusions(conclusions: Iterable[str], true_scores: Iterable[float]) -> np.ndarray:
    """Return whether each conclusion about one curve contradicts its `true_scores`."""
    labels, scores = np.array(list(conclusions)), np.array(list(true_scores))
    losses = scores.max() - scores
    is_wrongly_equivalent = (labels == EQUIVALENT) & (losses >= DEFAULT_TOLERANCE)
    return is_wrongly_equivalent | ((labels == WORSE) & (losses <= DEFAULT_TOLERANCE / 2))


def simulate_sweeps(objective: SyntheticObjective) -> Iterator[dict[str, float]]:
    """Yield the counts of an adaptive sweep and a full grid for each curve of a good config."""
    configs = [
        {name: objective.rng.choice(create_grid(name, 9)).item() for name in SPACE.varied}
        for _ in range(100)
    ]
    center, trials = max(configs, key=objective.compute_true_score), count()
    for name in SPACE.varied:
        points = [center | {name: value} for value in create_grid(name, SWEEP_POINTS)]
        true_scores = np.array(list(map(objective.compute_true_score, points)))
        runs = (
            Run(next(trials), "sweep", SimpleNamespace(settings=point))
            for point in points
            for _ in range(MAX_ADAPTIVE_SEEDS)
        )
        scores = np.array([objective(run, 9) for run in runs]).reshape(len(points), -1)
        seed_counts, next_counts = [], [MEASUREMENT_SEEDS] * len(points)
        while seed_counts != next_counts:
            seed_counts = next_counts
            rows = [row[:length] for row, length in zip(scores, seed_counts, strict=True)]
            adaptive = PairedComparison(rows, DEFAULT_TOLERANCE, 1 / 2000)
            next_counts = adaptive.plan_seed_counts(MAX_ADAPTIVE_SEEDS)
        pooled = PooledVariance.from_samples(rows, len(rows))
        bands = np.array([estimate_over_seeds(row, BAND_CONFIDENCE_LEVEL, pooled) for row in rows])
        full = PairedComparison(scores, DEFAULT_TOLERANCE, 1 / 2000)
        yield {
            "points": len(points),
            "runs": sum(seed_counts) / MAX_ADAPTIVE_SEEDS,
            "determined": len(points) - adaptive.conclusions.count(UNDETERMINED),
            "determined by the full grid": len(points) - full.conclusions.count(UNDETERMINED),
            "wrong": find_wrong_conclusions(adaptive.conclusions, true_scores).sum(),
            "coverage": ((bands[:, 1] <= true_scores) & (true_scores <= bands[:, 2])).sum(),
        }


def benchmark_adaptive_sweeps(args: argparse.Namespace) -> None:
    """Print fractions of the full grid's runs, of its points, and (wrong) of the conclusions."""
    table = pd.DataFrame(
        {"family": family} | counts
        for family in FAMILIES
        for seed in range(args.seed, args.seed + args.repeats)
        for counts in simulate_sweeps(SyntheticObjective(family, seed))
    )
    sums = table.groupby("family").sum()
    sums.loc["all"] = sums.sum()
    fractions = sums.div(sums["points"], axis=0).assign(wrong=sums["wrong"] / sums["determined"])
    print(fractions.drop(columns="points").T.round(3))


def create_grid(name: str, point_count: int) -> list:
    domain = SPACE.varied[name]
    return list(domain) if isinstance(domain, tuple) else domain.create_grid(point_count)


def evaluate_estimators(objective: SyntheticObjective, trial_count: int) -> dict[str, float]:
    """Search `objective`, and return each estimator's error and the coverage of the intervals."""
    queue = simulate_search(objective, trial_count)
    ranking = TrialRanking(queue.planner.spec, queue.runs)
    tables = table_export.build_tables(ranking, queue.store, with_sensitivity=True)
    center = queue.runs[tables["sensitivity"]["around"][0]].config.settings
    curves = dict(list(tables["sensitivity"].groupby("parameter", sort=False)))
    grids = {
        name: list(curve["value"] if curve["choice"].isna().all() else curve["choice"])
        for name, curve in curves.items()
    }
    true_curves = {
        name: pd.Series(
            [objective.compute_true_score(center | {name: value}) for value in grid],
            curves[name].index,
        )
        for name, grid in grids.items()
    }
    estimates = {"Gaussian process": {name: curves[name]["mean"].to_numpy() for name in curves}}
    estimates |= estimate_baseline_curves(tables["trials"].query("phase == 'search'"), grids)
    metrics = {}
    for estimator, estimated_curves in estimates.items():
        errors = [100 * (estimated_curves[name] - true_curves[name]) for name in grids]
        metrics[estimator] = np.mean([error.abs().mean() for error in errors])
        metrics[f"shape: {estimator}"] = np.mean(
            [(error - error.mean()).abs().mean() for error in errors]
        )
    coverage = [
        true_curves[name].between(curve["low"], curve["high"]).mean()
        for name, curve in curves.items()
    ]
    importance = tables["importance"].set_index("parameter")
    true_importance = pd.Series(
        {name: curve.max() - curve.mean() for name, curve in true_curves.items()}
    )
    is_covered = true_importance[importance.index].between(importance["low"], importance["high"])
    wrong = [
        find_wrong_conclusions(curves[name]["conclusion"], true_curves[name]) for name in curves
    ]
    return metrics | {
        "points with a conclusion": (tables["sensitivity"]["conclusion"] != UNDETERMINED).mean(),
        "points with a wrong one": np.concatenate(wrong).mean(),
        "curve coverage": np.mean(coverage),
        "importance coverage": is_covered.drop(objective.inert_name).mean(),
        "inert ranks last": float(importance.index[-1] == objective.inert_name),
    }


def benchmark_synthetic_objectives(args: argparse.Namespace) -> None:
    """Print the mean of each metric for each family of objectives."""
    table = pd.DataFrame(
        {"family": family} | evaluate_estimators(SyntheticObjective(family, seed), args.trials)
        for family in FAMILIES
        for seed in range(args.seed, args.seed + args.repeats)
    ).set_index("family")
    print(table.groupby("family").mean().T.assign(all=table.mean()).round(3))


def compare_with_sweeps(args: argparse.Namespace) -> None:
    """Print how each study's sweeps match the curves that are estimated without them."""
    for study_directory in args.studies:
        study, rows = tuner.load(study_directory), []
        runs = [
            replace(run, state="interrupted") if run.phase == "sweep" else run
            for run in study.ranking.runs
        ]
        tables = estimate_sensitivity(TrialRanking(study.spec, runs), study.trials, study.curves)
        estimates = pd.DataFrame(tables["sensitivity"])
        for name, domain in study.spec.space.varied.items():
            estimated, measured = (
                estimates[estimates["parameter"] == name],
                study.curve(name, "measured"),
            )
            for point in measured.dropna(subset="mean").itertuples():
                x = domain.normalize_value(point.value)
                grid = estimated["value"].map(domain.normalize_value)
                mean, low, high = (
                    np.interp(x, grid, estimated[column]) for column in ("mean", "low", "high")
                )
                rows.append(
                    {
                        "parameter": "best config" if point.value == study.best[name] else name,
                        "error": 100 * abs(mean - point.mean),
                        "band width": 100 * (high - low),
                        "mean in band": low <= point.mean <= high,
                        "intervals overlap": low <= point.high and point.low <= high,
                    }
                )
        table = pd.DataFrame(rows).set_index("parameter").astype(float)
        # Every curve has the same runs at the best config, so they count once.
        table = table[~(table.index.duplicated() & (table.index == "best config"))]
        summary = table.groupby("parameter", sort=False).mean().T.assign(all=table.mean()).T
        print(study_directory, f"{len(table)} points", summary.round(2), sep="\n")


if __name__ == "__main__":
    benchmarks = {
        "synthetic": benchmark_synthetic_objectives,
        "adaptive": benchmark_adaptive_sweeps,
        "swept": compare_with_sweeps,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("studies", nargs="*")
    for option, default in (("--repeats", 50), ("--trials", 100), ("--seed", 0)):
        parser.add_argument(option, type=int, default=default)
    args = parser.parse_args()
    pd.set_option("display.width", 200, "display.max_columns", 20)
    benchmarks[args.benchmark](args)
