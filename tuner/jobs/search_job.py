"""The job of `uarn`, `htan`, `dann`, `source-only` or a plug-in: start or resume a search."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

from search_spaces.space import Space, load_user_space
from trainables.config import Config
from trainables.data.tasks import CUSTOM_TASK, DataPaths
from trainables.errors import UserError, add_error_context
from tuner import filesystem
from tuner.analysis.ranking import TrialRanking
from tuner.jobs import preparation, specification
from tuner.jobs.calibration import calibrate_score
from tuner.jobs.job import compute_deadline, resolve_resource_options
from tuner.jobs.outputs import write_report
from tuner.jobs.request import JobRequest
from tuner.jobs.study_job import StudyJob
from tuner.reporting import findings, formatting, preamble, summaries
from tuner.scheduling.initial_configs import InitialConfig, load_warm_start_configs
from tuner.scheduling.run_queue import RunQueue
from tuner.storage.run_store import RunStore, check_store
from tuner.storage.study_spec import GENERATED_FILES, SPEC_FILE, STUDY_DATABASE, StudySpec

if TYPE_CHECKING:
    from trainables.data.splits import DataSplits
    from trainables.training.profiling import ResourceEstimate
    from tuner.execution.cluster import Cluster
    from tuner.execution.executor import Executor
    from tuner.scheduling.search_planner import SearchPlanner

IDENTITY_OPTIONS = ("trials", "time", "confirm", "objective", "first_rung", "no_prune")


def resolve_search_job(request: JobRequest) -> SearchJob:
    """Validate `request` as far as possible without reading the images."""
    deadline = compute_deadline(request)
    user_space = load_user_space(request.method, request.space, request.set)
    values = preparation.get_config_values(request) | {"method": request.method} | user_space.fixed
    config = Config.parse(values)
    paths = preparation.resolve_data_paths(request, config.task, DataPaths())
    directory = request.out or Path("studies", preparation.get_directory_name(config, paths))
    with add_error_context("--warm-start"):
        warm_start = request.warm_start and load_warm_start_configs(
            request.warm_start, config.method
        )
    filesystem.check_no_foreign_files(directory, SPEC_FILE, (STUDY_DATABASE, *GENERATED_FILES))
    check_store(directory / STUDY_DATABASE)
    preparation.check_outside_inputs(directory, paths)
    if stored := specification.load_stored_spec(directory):
        data_directory = paths.data if request.data else stored.data_paths.data
        paths = replace(paths, data=data_directory, split_version=stored.data_paths.split_version)
    elif request.revise:
        raise UserError(f"--revise needs a study, and {directory} has none. Check --out.")
    job = SearchJob(
        request=request,
        config_values=values,
        data_paths=paths,
        resource_options=resolve_resource_options(request),
        output_directory=directory,
        deadline=deadline,
        user_space=user_space,
        warm_start_configs=warm_start or [],
    )
    if stored or config.task != CUSTOM_TASK:  # the defaults then depend on no images or hardware
        return job.infer_defaults(directory, has_gpus=lambda: False)
    return job


@dataclass(frozen=True, kw_only=True)
class SearchJob(StudyJob):
    user_space: Space  # from --space and --set
    warm_start_configs: list[InitialConfig]
    spec: StudySpec | None = None  # built as soon as the defaults are inferred

    def get_spec(self) -> StudySpec:
        assert self.spec
        return self.spec

    def get_identity(self) -> object:
        options = [getattr(self.request, name) for name in IDENTITY_OPTIONS]
        return self.user_space, options, str(self.request.warm_start)

    def infer_defaults(self, directory: Path, has_gpus: Callable[[], bool]) -> Self:
        if stored := specification.load_stored_spec(directory):  # on another machine too
            defaults = stored.inferred_defaults
        else:
            defaults = preparation.infer_defaults(
                self.data_paths, self.config_values, has_gpus, self.user_space.varied
            )
        job = replace(self, inferred_defaults=defaults)
        return job._replace_spec(specification.build_spec(job), directory)

    def _replace_spec(self, spec: StudySpec, directory: Path) -> Self:
        return replace(self, spec=specification.merge_stored_spec(self, spec, directory))

    def get_largest_configs(self) -> list[Config]:
        space = self.spec.space if self.spec else self.user_space
        return preparation.get_largest_configs(self.config, space)

    def bind_data(self, directory: Path, data: DataSplits, cluster: Cluster | None) -> Self:
        if not data.validation and self.request.objective not in (None, "label-free"):
            raise UserError(
                f"--objective {self.request.objective} needs labeled target images, and the "
                "validation set is empty. Add --val, or omit --objective."
            )
        spec = replace(
            self.get_spec(),
            fingerprint=preparation.compute_fingerprint(data, self.get_largest_configs()),
            sizes=data.get_sizes(),
            objective=self.get_spec().objective if data.validation else "label-free",
            versions=specification.get_package_versions(),
        )
        return replace(self._replace_spec(spec, directory), data=data)

    def estimate_resources(self, data: DataSplits) -> ResourceEstimate | None:
        configs, label_free = self.get_largest_configs(), self.get_spec().label_free
        return preparation.estimate_resources(configs, data, label_free, bool(self.request.time))

    def prepare_directory(self, directory: Path) -> Self:
        job = self._replace_spec(self.get_spec(), directory)  # a study may have begun meanwhile
        job.get_spec().save(directory)
        return job

    def create_planner(self, directory: Path, store: RunStore) -> SearchPlanner:
        from tuner.scheduling.search_planner import SearchPlanner

        return SearchPlanner(self.get_spec(), on_spec_change=lambda spec: spec.save(directory))

    def describe_plan(self, queue: RunQueue, data: DataSplits) -> list[str]:
        planner = cast("SearchPlanner", queue.planner)
        spec, trial_count = planner.spec, TrialRanking(planner.spec, queue.runs).trial_count
        budget = (
            formatting.format_count(trial_count, "trial")
            if trial_count
            else "as many trials as fit,"
        )
        lines = [
            f"{preamble.format_title(spec.reference_config)}: {budget} of up to "
            f"{spec.reference_config.steps:,} steps, in {self.output_directory}",
            *preamble.describe_splits(data),
            *preamble.describe_recipe(spec.reference_config, spec.inferred_defaults),
        ]
        if spec.label_free:
            lines.append("Trials are scored without target labels.")
        if spec.label_free and spec.score_version == 1:
            lines.append(
                "This study keeps its original score, which can prefer models that merge classes. "
                "A new --out uses the current score."
            )
        if (
            self.warm_start_configs
            and planner.initial_configs
            and not planner.remaining_trial_count
        ):
            lines.append("The study has no trials left, so --warm-start needs a larger --trials.")
        if ended_count := sum(run.has_ended for run in queue.runs):
            lines.append(f"Resuming: {formatting.format_count(ended_count, 'run')} had ended.")
        return lines

    def run_calibration(self, directory: Path, queue: RunQueue, executor: Executor) -> Self | None:
        spec = cast("SearchPlanner", queue.planner).spec
        if not (spec.needs_calibration and self.data):
            return None
        (spec := calibrate_score(spec, self.data, executor, queue)).save(directory)
        return replace(self, spec=spec)

    def describe_progress(self, queue: RunQueue) -> list[str]:
        spec = cast("SearchPlanner", queue.planner).spec
        return summaries.summarize_search(TrialRanking(spec, queue.runs))

    def write_outputs(self) -> None:
        study = write_report(self.output_directory)
        ranking = study.ranking
        if not ranking.get_best_candidate():
            if (
                failed := [run for run in ranking.search_runs if run.error]
            ) and ranking.is_finished():
                raise UserError(f"no trial completed. Trial {failed[-1].trial}: {failed[-1].error}")
            raise UserError("--time ran out before a trial completed. Repeat it with more time.")
        lines = ["", *summaries.summarize_search(ranking), ""]
        lines += [
            *summaries.summarize_verdict(ranking),
            "",
            *findings.summarize_estimates(study),
            "",
        ]
        lines.append(
            f"In {study.directory}: report.html, best.yaml, figures and the Parquet tables"
        )
        if not ranking.is_finished():
            lines.append("--time ran out before the study was finished.")
        print("\n".join([*lines, *summaries.suggest_next_commands(study.directory, ranking)]))
