"""The configs that a sweep or an ablation measures around a study's best config."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from search_spaces.space import Choices, Range
from trainables.config import Config
from trainables.errors import UserError, add_error_context
from trainables.registry import get_settings_class
from trainables.settings import Value
from tuner.analysis.ranking import Candidate, PlannedRun
from tuner.storage.run_store import MeasurementPoint
from tuner.storage.study_spec import SWEEP_POINTS, StudySpec

MAX_GRID_POINTS = 2500
MAX_EXHAUSTIVE_INTEGERS = 8  # by default, an integer range up to this size is measured in full


def _create_grid(entry: Range | Choices, best: Value, count: int | None) -> Sequence[Value]:
    """Return the values to measure, without the interior point nearest to `best`."""
    if isinstance(entry, tuple):
        return entry
    if entry.is_integer and entry.high - entry.low < MAX_EXHAUSTIVE_INTEGERS and not count:
        return range(int(entry.low), int(entry.high) + 1)
    grid = entry.create_grid(count or SWEEP_POINTS)
    if best in entry and best not in grid and (interior := grid[1:-1]):
        position = entry.normalize_value(float(best))
        grid.remove(min(interior, key=lambda value: abs(entry.normalize_value(value) - position)))
    return grid


def _get_sweep_range(spec: StudySpec, name: str) -> Range | Choices:
    # The stored schema of a plug-in lacks the choices, so the rule comes from the method's code.
    rule = get_settings_class(spec.reference_config.method).get_rules()[name]
    choices = (False, True) if rule.value_type is bool else rule.choices
    if entry := spec.ranges.get(name) or choices:
        return entry
    raise UserError(f"{name} has no range in this study. Give its values with --values.")


def iterate_labeled_runs(points: Iterable[MeasurementPoint]) -> Iterator[tuple[PlannedRun, str]]:
    """Yield each run of `points`, with its label for the progress display."""
    for point in points:
        for config in point.get_seeded_configs():
            yield PlannedRun(point.phase, config, point.parent), f"{point.group_name}: {point.name}"


def create_sweep_point(
    spec: StudySpec, parent: int, center: Config, changes: Mapping[str, Value], seed_count: int
) -> MeasurementPoint:
    """Return the point that applies `changes` to `center`, the config of the trial `parent`."""
    config = center.apply_overrides(center.add_derived_defaults(changes, spec.space.entries))
    labels = (f"{x:.12g}" if isinstance(x, float) else str(x) for x in changes.values())
    return MeasurementPoint(
        "sweep", parent, " ".join(changes), " ".join(labels), config, seed_count
    )


def create_sweep_points(
    spec: StudySpec,
    best: Candidate,
    names: Sequence[str],
    point_count: int | None,
    values: Sequence[str],
    seed_count: int,
    is_grid: bool = False,
) -> list[MeasurementPoint]:
    """Return the points of one curve for each hyperparameter, including the `best` config.

    Args:
        spec: The study's specification.
        best: The config whose other hyperparameters stay fixed.
        names: The hyperparameters to sweep, or none for all that the search varied.
        point_count: The number of grid points in each range, or None for the default.
        values: Explicit values for a single hyperparameter, instead of a grid.
        seed_count: The number of seeds at each point.
        is_grid: Whether to combine the values of two hyperparameters instead.
    """
    settings_class = get_settings_class(spec.reference_config.method)
    center = replace(best.config, seed=spec.measurement_seed)
    names = list(dict.fromkeys(map(settings_class.resolve_name, names)))
    if values and len(names) != 1:
        raise UserError(
            "--values needs exactly one hyperparameter before it: sweep STUDY lr --values …"
        )
    if is_grid and len(names) != 2:
        raise UserError("--grid needs exactly two hyperparameters: sweep STUDY mu lam --grid")
    if not (names := names or list(spec.space.varied)):
        raise UserError("this study varied nothing. Name the hyperparameters to sweep.")
    curves: dict[str, list[Value]] = {}
    for name in names:
        with add_error_context(f"--values: {name}"):
            parsed_values = [settings_class.get_rules()[name].parse(value) for value in values]
        best_value = center.settings[name]
        grid = parsed_values or _create_grid(_get_sweep_range(spec, name), best_value, point_count)
        if len(curve_values := {best_value, *grid}) < 2:
            raise UserError(f"{name} is {best_value} in the best config. Give another value too.")
        curves[name] = sorted(curve_values)
    if is_grid:
        names = sorted(names)  # the order in which the user names them makes no second grid
        if (point_count := math.prod(map(len, curves.values()))) > MAX_GRID_POINTS:
            raise UserError(
                f"this grid has {point_count:,} points, and the limit is {MAX_GRID_POINTS:,}."
            )
        cells = product(*(curves[name] for name in names))
        changes = [dict(zip(names, cell, strict=True)) for cell in cells]
    else:
        changes = [{name: value} for name, curve in curves.items() for value in curve]
    return [create_sweep_point(spec, best.trial, center, item, seed_count) for item in changes]


def create_ablation_points(
    spec: StudySpec, best: Candidate, seed_count: int
) -> list[MeasurementPoint]:
    """Return a point with `seed_count` seeds for each ablation variant of the `best` config."""
    center = replace(best.config, seed=spec.measurement_seed)
    if not (variants := center.build_settings().ablations()):
        raise UserError(f"{center.build_settings().title} has no components to ablate.")
    points = []
    for table, name, changes, reference, method in variants:
        if method in ("", center.method):  # another method derives its own defaults
            changes = center.add_derived_defaults(changes, spec.space.entries)
        config = center.apply_overrides(changes, method)
        points.append(
            MeasurementPoint("ablation", best.trial, table, name, config, seed_count, reference)
        )
    return points
