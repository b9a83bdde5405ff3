"""The planner of `sweep --tolerance`, which adds seeds and points until all are determined."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import cast

from search_spaces.space import Range
from trainables.config import RunOptions
from tuner.analysis import measurements
from tuner.analysis.conclusions import EQUIVALENT
from tuner.analysis.measurements import Measurement
from tuner.analysis.ranking import PlannedRun, TrialRanking
from tuner.scheduling.fixed_planner import FixedPlanner
from tuner.scheduling.measurement_points import create_sweep_point, iterate_labeled_runs
from tuner.scheduling.run_queue import RunQueue
from tuner.storage.run_store import MeasurementPoint, Run
from tuner.storage.study_spec import MEASUREMENT_SEEDS, StudySpec

MIN_BISECTED_SPACING = 0.15  # as a fraction of the range


class AdaptiveSweepPlanner(FixedPlanner):
    """Runs `points`, and extends each curve whenever all of its runs have ended.

    Args:
        spec: The study's specification, which has the tolerance.
        points: The stored points of the curves, all around one trial.
        run_options: What the workers evaluate and return.
        max_seed_count: The limit on the seeds of a point.
        adds_points: Whether to bisect the intervals in which equivalence ends.
    """

    def __init__(
        self,
        spec: StudySpec,
        points: Sequence[MeasurementPoint],
        run_options: RunOptions,
        max_seed_count: int,
        adds_points: bool,
    ) -> None:
        super().__init__(iterate_labeled_runs(points), spec.score_column, run_options)
        self.spec, self.max_seed_count, self.adds_points = spec, max_seed_count, adds_points
        self.points = {(point.group_name, point.name): point for point in points}
        self.has_new_results = True

    def handle_run_end(self, queue: RunQueue, run: Run) -> None:
        self.has_new_results = True

    def handle_resize(self, queue: RunQueue, slots: int) -> int:
        return slots

    def plan_next_run(self, queue: RunQueue) -> PlannedRun | None:
        while not self.unscheduled_runs and self.has_new_results:
            ranking = TrialRanking(self.spec, queue.runs)
            curves = measurements.group_curves(ranking, list(self.points.values()))
            points = [point for curve in curves.values() for point in self._extend_curve(curve)]
            queue.store.save_points(points)
            self.points |= {(point.group_name, point.name): point for point in points}
            self.add_runs(queue, iterate_labeled_runs(points))
            self.has_new_results = bool(points)  # their runs may be stored already
        return super().plan_next_run(queue)

    def _extend_curve(self, curve: Sequence[Measurement]) -> list[MeasurementPoint]:
        if any(len(item.runs) < item.point.seed_count for item in curve):
            return []
        compared, comparison = measurements.compare_points(self.spec, curve)
        if not comparison:
            return []
        seed_counts = comparison.plan_seed_counts(self.max_seed_count)
        points = [
            item.point._replace(seed_count=count)
            for item, count in zip(compared, seed_counts, strict=True)
            if count > item.point.seed_count
        ]
        return points or (list(self._bisect_intervals(curve)) if self.adds_points else [])

    def _bisect_intervals(self, curve: Sequence[Measurement]) -> Iterator[MeasurementPoint]:
        name, conclusions = curve[0].point.group_name, measurements.conclude_curve(self.spec, curve)
        if not isinstance(domain := self.spec.ranges.get(name), Range):
            return
        endpoints = [
            (domain.normalize_value(cast(float, value)), conclusion == EQUIVALENT)
            for item, conclusion in zip(curve, conclusions, strict=True)
            if (value := item.point.config.settings[name]) in domain
        ]
        for (left, is_left_equivalent), (right, is_right_equivalent) in pairwise(endpoints):
            if is_left_equivalent != is_right_equivalent and right - left > MIN_BISECTED_SPACING:
                changes = {name: domain.denormalize_value((left + right) / 2)}
                first = curve[0].point
                point = create_sweep_point(
                    self.spec, first.parent, first.config, changes, MEASUREMENT_SEEDS
                )
                if (name, point.name) not in self.points:  # an integer may round to a neighbor
                    yield point
