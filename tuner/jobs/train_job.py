"""The job of `train`: the final model, on one or more seeds."""

import hashlib
import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from search_spaces.space import Space, load_initial_configs
from trainables.config import Config, EvaluationResult, LabelFreeScoring, RunOptions
from trainables.errors import UserError
from trainables.registry import METHODS, get_settings_class
from trainables.settings import FROZEN_RECIPE, LENETS, Value
from tuner import filesystem
from tuner.analysis.ranking import PlannedRun
from tuner.jobs import outputs, preparation
from tuner.jobs.job import CHECKPOINT_DIRECTORY, Job, resolve_resource_options
from tuner.jobs.request import JobRequest
from tuner.jobs.train_config import resolve_train_config
from tuner.reporting import formatting, preamble
from tuner.scheduling.fixed_planner import FixedPlanner
from tuner.scheduling.run_queue import RunQueue
from tuner.storage import config_file, held_out
from tuner.storage.model_directory import (
    CONFIG_FILE,
    METADATA_FILE,
    SEEDS_DIRECTORY,
    TRAINING_DATABASE,
    WEIGHTS_FILE,
    ModelMetadata,
)
from tuner.storage.run_store import Run, RunStore, check_store
from tuner.storage.study_spec import describe_fingerprint_change

if TYPE_CHECKING:
    from trainables.data.splits import DataSplits
    from trainables.training.profiling import ResourceEstimate
    from tuner.execution.cluster import Cluster

MAX_LENET_THREADS = 4  # it gains nothing from more
MODEL_FILES = (
    CONFIG_FILE,
    METADATA_FILE,
    SEEDS_DIRECTORY,
    CHECKPOINT_DIRECTORY,
    *outputs.MODEL_RESULTS,
)

logger = logging.getLogger(__name__)


def resolve_train_job(request: JobRequest) -> TrainJob:
    """Validate `request`. Without `--out`, call `with_output_directory` once the data is loaded."""
    values, paths, required_fingerprint = resolve_train_config(request)
    job = TrainJob(
        request=request,
        config_values=values,
        data_paths=paths,
        resource_options=resolve_resource_options(request),
        output_directory=Path("models"),
        seed_count=request.seeds or 1,
        required_fingerprint=required_fingerprint,
    )
    return job.with_output_directory() if request.out else job


@dataclass(frozen=True, kw_only=True)
class TrainJob(Job):
    database_name = TRAINING_DATABASE

    seed_count: int
    required_fingerprint: str | None  # see `held_out.find_required_fingerprint`
    metadata: ModelMetadata | None = None  # set by `bind_data`

    @property
    def is_single_run(self) -> bool:
        return self.seed_count == 1

    def with_output_directory(self) -> Self:
        """Return the job with `--out` or the default directory, which must be safe to write."""
        directory = self.request.out or Path("models", self.get_checkpoint_name())
        filesystem.check_no_foreign_files(directory, TRAINING_DATABASE, MODEL_FILES)
        check_store(directory / TRAINING_DATABASE)
        preparation.check_outside_inputs(directory, self.data_paths)
        return replace(self, output_directory=directory)

    def get_identity(self) -> object:
        return self.seed_count

    def get_checkpoint_name(self) -> str:
        """Return METHOD-TASK-HASH. Images that only a cluster has are hashed by their paths."""
        config, paths = self.config, self.data_paths
        images = (
            preparation.compute_fingerprint(self.data, [config]) if self.data else paths.to_dict()
        )
        text = json.dumps([config.to_stable_dict(), self.request.threads, images], sort_keys=True)
        digest = hashlib.sha256(text.encode()).hexdigest()
        return f"{preparation.get_directory_name(config, paths)}-{digest[:6]}"

    def infer_defaults(self, directory: Path, has_gpus: Callable[[], bool]) -> Self:
        defaults: dict[str, Value] = {}
        if not {"recipe", "steps"} <= self.config_values.keys():
            defaults = preparation.infer_defaults(self.data_paths, self.config_values, has_gpus)
        if defaults.get("recipe") == FROZEN_RECIPE and self.request.config in METHODS:
            # Without tuning, the papers' losses alone can collapse on frozen features.
            defaults |= load_initial_configs(self.request.config, FROZEN_RECIPE)[0]
        if all((directory / name).exists() for name in (METADATA_FILE, CONFIG_FILE)):
            defaults |= self._read_derived_settings(directory, defaults)
        return replace(self, inferred_defaults=defaults)

    def _read_derived_settings(
        self, directory: Path, defaults: dict[str, Value]
    ) -> dict[str, Value]:
        """Return the derived defaults of the model in `directory`, if it is this one."""
        config = Config.parse(defaults | self.config_values)
        stored = Config.parse(config_file.read_config(directory / CONFIG_FILE)[0])
        names = get_settings_class(config.method).get_derived_defaults(config.settings).keys()
        derived = {
            name: value
            for name, value in stored.settings.items()
            if name in names and name not in self.config_values
        }
        if config == stored or config.apply_overrides(derived) != stored:
            return {}
        assignments = formatting.format_assignments(derived)
        logger.info(f"{self.output_directory} began with {assignments}, and keeps that.")
        return derived

    def get_largest_configs(self) -> list[Config]:
        return preparation.get_largest_configs(self.config, Space({}))

    def bind_data(self, directory: Path, data: DataSplits, cluster: Cluster | None) -> Self:
        data = held_out.drop_leaked_test_set(data, self.required_fingerprint)
        metadata = ModelMetadata.from_data(
            data, preparation.compute_fingerprint(data, [self.config])
        )
        options = self.resource_options
        if self.is_single_run:
            threads = options.threads or _count_threads(self.config, cluster)
            options = replace(options, workers=1, threads=threads)
        elif options.workers:
            options = replace(options, workers=min(options.workers, self.seed_count))
        return replace(self, data=data, metadata=metadata, resource_options=options)

    def estimate_resources(self, data: DataSplits) -> ResourceEstimate | None:
        return preparation.estimate_resources([self.config], data, label_free=not data.validation)

    def prepare_directory(self, directory: Path) -> Self:
        """Start a model directory, or verify that the existing one has this config and data."""
        assert self.metadata
        with RunStore(directory / TRAINING_DATABASE) as store:
            has_trained_seed = any(run.state == "complete" for run in store.load_runs())
        has_checkpoint = any((directory / CHECKPOINT_DIRECTORY).glob("*"))
        if not (has_trained_seed or has_checkpoint or (directory / WEIGHTS_FILE).exists()):
            (directory / TRAINING_DATABASE).write_bytes(b"")
            filesystem.write_output(directory / METADATA_FILE, self.metadata.dump())
            text = config_file.dump_config(self.config, self.data_paths, "This model's config.")
            filesystem.write_output(directory / CONFIG_FILE, text)
        elif not config_file.contains_config(directory / CONFIG_FILE, self.config):
            raise UserError(
                f"{self.output_directory} contains the model of another config. "
                "Choose another --out."
            )
        elif (stored := ModelMetadata.load(directory)) != self.metadata:
            change = describe_fingerprint_change(stored.fingerprint, self.metadata.fingerprint)
            raise UserError(
                f"{self.output_directory} contains another model: {change}. Choose another --out."
            )
        return self

    def create_planner(self, directory: Path, store: RunStore) -> FixedPlanner:
        def save_seed_files(run: Run, result: EvaluationResult) -> None:
            contents = (result.weights, result.visualization_data)
            for path, content in zip(outputs.get_seed_paths(directory, run), contents, strict=True):
                if content:
                    path.parent.mkdir(exist_ok=True)
                    filesystem.write_output(path, content)

        config, seed_count = self.config, max(self.seed_count, len(store.load_runs()))
        seeds = range(config.seed, config.seed + seed_count)
        # A config with split version 1 also has score version 1, and seeds must not mix them.
        scoring = LabelFreeScoring(1) if self.data_paths.split_version == 1 else LabelFreeScoring()
        return FixedPlanner(
            [(PlannedRun("final", replace(config, seed=seed)), "") for seed in seeds],
            "val_accuracy" if self.data and self.data.validation else "label_free",
            RunOptions(
                evaluate_test=True,
                return_weights=True,
                return_visualization_data=True,
                label_free_scoring=scoring,
            ),
            on_result=save_seed_files,
        )

    def describe_plan(self, queue: RunQueue, data: DataSplits) -> list[str]:
        config = self.config
        seeds = formatting.format_count(max(self.seed_count, len(queue.runs)), "seed")
        title = preamble.format_title(config)
        lines = [f"{title}: {seeds} of {config.steps:,} steps, in {self.output_directory}"]
        if ended_count := sum(run.has_ended for run in queue.runs):
            lines.append(
                f"Already trained, and kept: {formatting.format_count(ended_count, 'seed')}."
            )
        recipe = preamble.describe_recipe(config, self.inferred_defaults or {})
        return [*lines, *preamble.describe_splits(data), *recipe]

    def write_outputs(self) -> None:
        outputs.write_model_outputs(self.output_directory, self.data_paths)


def _count_threads(config: Config, cluster: Cluster | None) -> int:
    """Return the thread count for a run that has a machine to itself."""
    if cluster:
        state = cluster.get_state()
        cpu_count = (
            1 if state.has_gpus() else int(max(node.cpu for node in state.alive_nodes.values()))
        )
    else:
        from tuner.execution.local_resources import count_cpus

        limit = os.environ.get("OMP_NUM_THREADS", "")
        cpu_count = min(count_cpus(), int(limit)) if limit.isdigit() else count_cpus()
    is_lenet = config.settings["backbone"] in LENETS
    return max(1, min(cpu_count, MAX_LENET_THREADS) if is_lenet else cpu_count)
