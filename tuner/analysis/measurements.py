"""Table rows for sweeps and ablations. They report the objective, and never use the test set."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, takewhile
from operator import or_
from typing import cast

import numpy as np

from tuner.analysis import intervals
from tuner.analysis.conclusions import MAX_POOLED_POINTS, UNDETERMINED, WORSE, PairedComparison
from tuner.analysis.intervals import BAND_CONFIDENCE_LEVEL, CONFIDENCE_LEVEL, PooledVariance
from tuner.analysis.ranking import TrialRanking
from tuner.analysis.tables import GAP_COLUMNS, Row, get_pair_columns, get_point_columns
from tuner.storage.run_store import Evaluation, MeasurementPoint, Phase, Run
from tuner.storage.study_spec import StudySpec

LABEL_FREE_RESOLUTION = 0.001


@dataclass(frozen=True)
class Measurement:
    """A point of a sweep or an ablation, with its ended runs and their scores in seed order."""

    point: MeasurementPoint
    runs: list[Run]
    scores: np.ndarray

    @property
    def failure_count(self) -> int:
        """The number of runs that diverged or failed."""
        return sum(run.state != "complete" for run in self.runs)

    def subtract_scores(self, other: Measurement) -> np.ndarray:
        """Return the paired differences from `other`, on the seeds that both have."""
        seed_count = min(len(self.runs), len(other.runs))
        return self.scores[:seed_count] - other.scores[:seed_count]


def _summarize_scores(group: Sequence[Measurement], scores: Sequence[np.ndarray]) -> list[Row]:
    """Return the seed counts, the mean and the confidence interval of each point in `group`."""
    pooled, rows = PooledVariance.from_samples(scores, len(group)), list[Row]()
    for measurement, point_scores in zip(group, scores, strict=True):
        row: Row = {
            "n": len(measurement.runs),
            "broken": measurement.failure_count,
            "around": measurement.point.parent,
        }
        # A mean over only the seeds that completed would have survivorship bias.
        if not measurement.failure_count:
            estimate = intervals.estimate_over_seeds(point_scores, BAND_CONFIDENCE_LEVEL, pooled)
            row["mean"], row["low"], row["high"] = np.clip(estimate, 0, 1)
        rows.append(row)
    return rows


def _create_difference_estimator(
    spec: StudySpec, group: Sequence[Measurement], level: float
) -> Callable[[Measurement, Measurement], intervals.Estimate | None]:
    """Return a function that compares two points, paired by seed, and by image for accuracy."""
    pairs = combinations(group[:: len(group) // MAX_POOLED_POINTS + 1], 2)
    differences = (left.subtract_scores(right) for left, right in pairs if left.runs != right.runs)
    pooled = PooledVariance.from_samples(differences, len(group) - 1)

    def estimate_difference(left: Measurement, right: Measurement) -> intervals.Estimate | None:
        if left.failure_count or right.failure_count:
            return None
        if spec.objective == "accuracy" and (seed_count := len(left.subtract_scores(right))) > 1:
            left_masks, right_masks = (
                intervals.stack_correct_masks(side.runs[:seed_count]) for side in (left, right)
            )
            return intervals.estimate_mean(left_masks - right_masks, level, pooled)
        return intervals.estimate_over_seeds(left.subtract_scores(right), level, pooled)

    return estimate_difference


def _collect_measurement(ranking: TrialRanking, point: MeasurementPoint) -> Measurement:
    configs = point.get_seeded_configs()
    runs = cast(list[Run], list(takewhile(bool, map(ranking.measurement_runs.get, configs))))
    scores = [
        ranking.scorer.compute_score(run) if run.state == "complete" else np.nan for run in runs
    ]
    return Measurement(point, runs, np.array(scores))


def _group_measurements(
    ranking: TrialRanking, points: Sequence[MeasurementPoint], phase: Phase
) -> dict[str, list[Measurement]]:
    """Return each curve or table by name, around the current winner or else its latest parent."""
    groups: dict[str, dict[int, list[Measurement]]] = defaultdict(lambda: defaultdict(list))
    for point in points:
        # A revision may have lengthened the runs since a point was measured.
        if point.phase == phase and point.config.steps == ranking.spec.reference_config.steps:
            groups[point.group_name][point.parent].append(_collect_measurement(ranking, point))
    best_trial = winner.trial if (winner := ranking.get_best_candidate()) else -1
    return {
        name: by_parent.get(best_trial) or list(by_parent.values())[-1]
        for name, by_parent in groups.items()
    }


def group_curves(
    ranking: TrialRanking, points: Sequence[MeasurementPoint]
) -> dict[str, list[Measurement]]:
    """Return the sweep of each single hyperparameter, in the order of its values."""
    return {
        name: sorted(group, key=lambda item: cast(float, item.point.config.settings[name]))
        for name, group in _group_measurements(ranking, points, "sweep").items()
        if " " not in name
    }


def compare_points(
    spec: StudySpec, curve: Sequence[Measurement]
) -> tuple[list[Measurement], PairedComparison | None]:
    """Return the points of `curve` that completed on several seeds, and their comparison."""
    compared = [item for item in curve if len(item.runs) > 1 and not item.failure_count]
    resolution = LABEL_FREE_RESOLUTION if spec.label_free else 1 / spec.sizes["validation"]
    scores = [item.scores for item in compared]
    return compared, PairedComparison(scores, spec.tolerance, resolution) if scores else None


def conclude_curve(spec: StudySpec, curve: Sequence[Measurement]) -> list[str]:
    """Return the conclusion of each point of `curve`. One that diverged on any seed is worse."""
    compared, comparison = compare_points(spec, curve)
    if not comparison:
        return [UNDETERMINED] * len(curve)
    conclusions = {
        item.point.name: text for item, text in zip(compared, comparison.conclusions, strict=True)
    }
    for item in curve:
        if any(run.state == "diverged" for run in item.runs):
            conclusions[item.point.name] = WORSE
    if len(conclusions) < len(curve):  # a point without scores may be the maximum
        conclusions = {name: text for name, text in conclusions.items() if text == WORSE}
    return [conclusions.get(item.point.name, UNDETERMINED) for item in curve]


def _find_best_point(curve: Sequence[Measurement]) -> Measurement | None:
    """Return the point with the best mean on the common seeds, or None for an unfinished sweep."""
    if any(len(measurement.runs) < measurement.point.seed_count for measurement in curve):
        return None
    complete = [measurement for measurement in curve if not measurement.failure_count]
    candidates = [measurement for measurement in complete if len(measurement.runs) > 1] or complete
    seed_count = min((len(candidate.runs) for candidate in candidates), default=0)
    return max(candidates, key=lambda candidate: candidate.scores[:seed_count].mean(), default=None)


def _get_gap_columns(gap: intervals.Estimate | None) -> Row:
    return dict(zip(GAP_COLUMNS, gap or (), strict=False))


def _compare_with_best(
    spec: StudySpec, curve: Sequence[Measurement], best: Measurement
) -> Iterator[Row]:
    # Any other point may have come first by chance, so the level has a Bonferroni correction.
    level = 1 - 2 * (1 - CONFIDENCE_LEVEL) / max(2, len(curve) - 1)
    estimate_difference = _create_difference_estimator(spec, curve, level)
    for measurement in curve:
        gap = estimate_difference(measurement, best)
        is_near_best = gap is not None and (None if np.isnan(gap.high) else gap.high >= 0)
        yield {"near_best": is_near_best} | _get_gap_columns(None if measurement is best else gap)


def build_sweep_rows(
    ranking: TrialRanking, points: Sequence[MeasurementPoint], evaluations: Sequence[Evaluation]
) -> list[Row]:
    """Return the measured rows of the sensitivity table.

    Args:
        ranking: The study's runs.
        points: The study's measurement points. Those of ablations are ignored.
        evaluations: The source of companion metrics, such as the mask rate for `tau`.
    """
    spec, rows = ranking.spec, []
    last_metrics = {trial: metrics for trial, _, metrics in evaluations}
    for name, group in group_curves(ranking, points).items():
        best = _find_best_point(group)
        pairs = zip(group, conclude_curve(spec, group), strict=True)
        conclusions = [{"conclusion": conclusion} for item, conclusion in pairs if item.runs]
        curve = [measurement for measurement in group if measurement.runs]
        scores_by_metric = {spec.metric: [measurement.scores for measurement in curve]} | {
            metric: [
                np.array([last_metrics.get(run.trial, {}).get(metric, np.nan) for run in item.runs])
                for item in curve
            ]
            for metric in spec.settings_class.companion_metrics.get(name, ())
        }
        for metric, scores in scores_by_metric.items():
            summaries = _summarize_scores(curve, scores)
            if metric == spec.metric:
                summaries = list(map(or_, summaries, conclusions, strict=True))
            if best and metric == spec.metric:
                summaries = list(
                    map(or_, summaries, _compare_with_best(spec, curve, best), strict=True)
                )
            rows += [
                get_point_columns(spec, name, measurement.point.config.settings[name])
                | {"kind": "measured", "metric": metric}
                | summary
                for measurement, summary in zip(curve, summaries, strict=True)
                if metric == spec.metric or not np.isnan(summary.get("mean", np.nan))
            ]
    return rows


def build_grid_rows(ranking: TrialRanking, points: Sequence[MeasurementPoint]) -> list[Row]:
    """Return the measured rows of the interactions table."""
    spec, rows = ranking.spec, []
    for group_name, group in _group_measurements(ranking, points, "sweep").items():
        if len(names := group_name.split()) == 2 and (
            grid := [item for item in group if item.runs]
        ):
            summaries = _summarize_scores(grid, [item.scores for item in grid])
            rows += [
                get_pair_columns(spec, {name: item.point.config.settings[name] for name in names})
                | {"kind": "measured", "metric": spec.metric}
                | summary
                for item, summary in zip(grid, summaries, strict=True)
            ]
    return rows


def build_ablation_rows(ranking: TrialRanking, points: Sequence[MeasurementPoint]) -> list[Row]:
    """Return a row for each ablation variant in `points` that has an ended run in `ranking`."""
    spec, groups = ranking.spec, _group_measurements(ranking, points, "ablation").values()
    variants = [variant for group in groups for variant in group if variant.runs]
    by_name = {(variant.point.group_name, variant.point.name): variant for variant in variants}
    rows = _summarize_scores(variants, [variant.scores for variant in variants])
    estimate_difference = _create_difference_estimator(spec, variants, CONFIDENCE_LEVEL)
    for variant, row in zip(variants, rows, strict=True):
        point = variant.point
        row |= {"table": point.group_name, "variant": point.name, "metric": spec.metric}
        if variant.failure_count:
            row["verdict"] = f"diverged or failed on {row['broken']} of {row['n']} seeds"
        if (reference := by_name.get((point.group_name, point.reference), variant)) is not variant:
            row["reference"] = point.reference
            if point.config == reference.point.config:
                row["verdict"] = "the same config"
            elif gap := estimate_difference(variant, reference):
                row |= _get_gap_columns(gap) | {
                    "verdict": gap.describe_difference("better", "worse")
                }
    return rows
