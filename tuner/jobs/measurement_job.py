"""The job of `sweep` or `ablate`: more runs around a study's best config."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

from search_spaces.decimal_commas import check_decimal_commas
from trainables.config import Config, RunOptions
from trainables.errors import UserError, add_error_context, check_writable
from tuner.analysis.ranking import TrialRanking
from tuner.jobs import preparation
from tuner.jobs.job import compute_deadline, resolve_resource_options
from tuner.jobs.outputs import write_report
from tuner.jobs.request import JobRequest
from tuner.jobs.study_job import StudyJob
from tuner.reporting import findings, preamble
from tuner.scheduling.fixed_planner import FixedPlanner
from tuner.scheduling.measurement_points import (
    create_ablation_points,
    create_sweep_points,
    iterate_labeled_runs,
)
from tuner.scheduling.run_queue import RunQueue
from tuner.storage.relocation import relocate_data_paths
from tuner.storage.run_store import MeasurementPoint, RunStore
from tuner.storage.study_spec import (
    MAX_ADAPTIVE_SEEDS,
    MEASUREMENT_SEEDS,
    SPEC_FILE,
    STUDY_DATABASE,
    StudySpec,
    describe_fingerprint_change,
)

if TYPE_CHECKING:
    from trainables.data.splits import DataSplits
    from trainables.training.profiling import ResourceEstimate
    from tuner.execution.cluster import Cluster

MAX_RUNS = 20_000

logger = logging.getLogger(__name__)


def resolve_measurement_job(request: JobRequest) -> MeasurementJob:
    """Validate `request`, and list the points to measure around the study's best config."""
    deadline, values = compute_deadline(request), request.values
    if len(values) == 1:  # with spaces between the values, a comma can only be a decimal comma
        with add_error_context("--values"):
            check_decimal_commas(values[0])
        values = values[0].split(",")
    values = [value.strip(", ") for value in values if value.strip(", ")]
    ranking, seed_count = TrialRanking.load(request.study), request.seeds or MEASUREMENT_SEEDS
    check_writable(request.study)
    spec, (best,) = ranking.spec, ranking.get_top_candidates(1, request.study)
    if request.tolerance:
        if seed_count < MEASUREMENT_SEEDS:
            raise UserError(f"--tolerance needs --seeds of at least {MEASUREMENT_SEEDS}.")
        seed_count = MEASUREMENT_SEEDS  # to begin with
    if request.kind == "ablate":
        points = create_ablation_points(spec, best, seed_count)
    else:
        points = create_sweep_points(
            spec, best, request.parameters, request.points, values, seed_count, request.grid
        )
    if (run_count := len(points) * seed_count) > MAX_RUNS:
        raise UserError(f"this needs {run_count:,} runs, and the limit is {MAX_RUNS:,}.")
    paths = spec.data_paths
    if request.data and spec.reference_config.task != "demo":
        paths = replace(paths, data=str(request.data.absolute()))
    with RunStore(request.study / STUDY_DATABASE) as store:
        stored_points = store.load_points() if request.tolerance else []
    return MeasurementJob(
        request=request,
        config_values=dict(spec.reference_config.to_flat_dict()),
        data_paths=paths,
        resource_options=resolve_resource_options(request),
        output_directory=request.study,
        deadline=deadline,
        inferred_defaults=spec.inferred_defaults,
        spec=spec,
        points=points,
        stored_points=stored_points,
    )


@dataclass(frozen=True, kw_only=True)
class MeasurementJob(StudyJob):
    spec: StudySpec
    points: list[MeasurementPoint]
    stored_points: list[MeasurementPoint]  # which `--tolerance` may add seeds to

    def get_spec(self) -> StudySpec:
        return self.spec

    def get_identity(self) -> object:
        request = self.request
        return [self.points, request.tolerance, request.seeds] if request.tolerance else self.points

    def load_data(self, directory: Path, has_gpus: Callable[[], bool]) -> Self:
        """Also find the images of a project that has moved."""
        if self.data is not None:
            return self
        paths, spec_path = (
            relocate_data_paths(self.data_paths, directory),
            self.output_directory / SPEC_FILE,
        )
        if self.request.data:
            paths = replace(paths, data=self.data_paths.data)
        for name, path in paths.get_set_paths().items():
            if not path.exists():
                raise UserError(
                    f"the study's {name} images, {path}, do not exist. If they have moved, put "
                    f"their absolute path after '{name}:' under 'places:' in {spec_path}, then "
                    "run the same command."
                )
        for name, new_path in paths.to_dict().items():
            if new_path != (old_path := getattr(self.data_paths, name)):
                logger.info(
                    f"{old_path} does not exist, so {name} is taken to be {new_path}. "
                    f"To use another path, edit 'places' in {spec_path}."
                )
        return StudyJob.load_data(replace(self, data_paths=paths), directory, has_gpus)

    def get_largest_configs(self) -> list[Config]:
        points = [*self.points, *self._select_job_points(self.stored_points)]
        configs = [point.config for point in points]
        return preparation.get_largest_configs(self.config, self.spec.space, configs)

    def get_fingerprint_configs(self) -> list[Config]:
        return preparation.get_largest_configs(self.config, self.spec.space)

    def bind_data(self, directory: Path, data: DataSplits, cluster: Cluster | None) -> Self:
        fingerprint = preparation.compute_fingerprint(data, self.get_fingerprint_configs())
        if fingerprint != self.spec.fingerprint:
            raise UserError(
                f"{describe_fingerprint_change(self.spec.fingerprint, fingerprint)} since "
                f"{self.output_directory} began. Undo that change, or start a new study."
            )
        return replace(self, data=data)

    def estimate_resources(self, data: DataSplits) -> ResourceEstimate | None:
        configs = self.get_largest_configs()
        return preparation.estimate_resources(configs, data, self.spec.label_free, is_required=True)

    def has_started(self, directory: Path) -> bool:
        with RunStore(directory / self.database_name) as store:
            stored = {(point.group_name, point.name) for point in store.load_points()}
        return all((point.group_name, point.name) in stored for point in self.points)

    def prepare_directory(self, directory: Path) -> Self:
        stored = StudySpec.load(directory)
        tolerance = self.request.tolerance or stored.tolerance
        if (spec := replace(stored, data_paths=self.data_paths, tolerance=tolerance)) != stored:
            spec.save(directory)
        return replace(self, spec=spec)

    def create_planner(self, directory: Path, store: RunStore) -> FixedPlanner:
        store.save_points(self.points)
        options = RunOptions(
            label_free=self.spec.label_free,
            label_free_scoring=self.spec.label_free_scoring,
            return_val_mask=True,
        )
        if not (request := self.request).tolerance:
            return FixedPlanner(iterate_labeled_runs(self.points), self.spec.score_column, options)
        from tuner.scheduling.adaptive_sweep import AdaptiveSweepPlanner  # it imports scipy

        return AdaptiveSweepPlanner(
            self.spec,
            self._select_job_points(store.load_points()),
            options,
            request.seeds or MAX_ADAPTIVE_SEEDS,
            adds_points=not (request.values or request.points),
        )

    def _select_job_points(self, stored: list[MeasurementPoint]) -> list[MeasurementPoint]:
        """Return the points that this job runs. With `--tolerance`, those are whole curves."""
        curves = {(point.phase, point.parent, point.group_name) for point in self.points}
        own = [point for point in stored if (point.phase, point.parent, point.group_name) in curves]
        return own if self.request.tolerance else self.points

    def describe_plan(self, queue: RunQueue, data: DataSplits) -> list[str]:
        planner = cast(FixedPlanner, queue.planner)
        lines = preamble.describe_measurements(
            self.spec, self.points, len(planner.labeled_runs), planner.count_remaining_runs(queue)
        )
        if self.request.tolerance:
            limit = self.request.seeds or MAX_ADAPTIVE_SEEDS
            lines.append(
                f"Points whose conclusion is undetermined then get more seeds, up to {limit}."
            )
        if not TrialRanking(self.spec, queue.runs).is_finished():
            lines.append("The search is not finished, so its best config may still change.")
        return lines

    def describe_progress(self, queue: RunQueue) -> list[str]:
        return [f"{cast(FixedPlanner, queue.planner).count_remaining_runs(queue)} runs remaining"]

    def write_outputs(self) -> None:
        from tuner.reporting import conclusion_text  # it imports scipy

        study = write_report(self.output_directory)
        if self.request.grid:
            names = self.points[0].group_name.split()
            table_name, lines = "interactions", findings.summarize_grid(study, names)
        elif self.request.kind == "sweep":
            parameters = list(dict.fromkeys(point.group_name for point in self.points))
            table_name, lines = "sensitivity", findings.summarize_sweeps(study, parameters)
            lines = [*conclusion_text.summarize_conclusions(study), "", *lines]
        else:
            table_name, lines = "ablation", findings.summarize_ablations(study)
        lines += ["", f"In {study.directory}: report.html, figures, {table_name}.parquet"]
        runs = [
            study.ranking.measurement_runs.get(config)
            for point in self._select_job_points(study.points)
            for config in point.get_seeded_configs()
        ]
        if not all(runs):
            lines.append(f"--time ran out before all runs ended. To resume: {self.request.command}")
        print("\n".join(["", *lines]))
        if failed := [run for run in runs if run and run.state == "failed"]:
            raise UserError(f"trial {failed[-1].trial} failed: {failed[-1].error}")
