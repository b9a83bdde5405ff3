"""Building a search's specification from a request, as a new study or to resume a stored one."""

import math
import platform
import uuid
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from search_spaces.space import load_default_space, load_initial_configs
from trainables.config import EVALUATION_COUNT
from trainables.errors import UserError
from trainables.plugins.schema import serialize_settings_schema
from trainables.registry import METHODS, get_settings_class
from tuner.jobs.revision import apply_revisable_changes, plan_revision
from tuner.reporting.resume_command import format_resume_command
from tuner.scheduling.initial_configs import clip_to_space
from tuner.storage.study_spec import (
    DEFAULT_FINALISTS,
    FIRST_RUNG_EVALUATION,
    SPEC_FILE,
    VERSION,
    StudySpec,
    count_default_trials,
)

if TYPE_CHECKING:
    from tuner.jobs.search_job import SearchJob

RECORDED_PACKAGES = ("numpy", "optuna", "ray", "timm", "torch")


def load_stored_spec(directory: Path) -> StudySpec | None:
    return StudySpec.load(directory) if (directory / SPEC_FILE).exists() else None


def build_spec(job: SearchJob) -> StudySpec:
    """Return the study that `job` describes, without the fields that depend on the data."""
    request, reference = job.request, job.config
    if request.first_rung and request.first_rung >= reference.steps:
        raise UserError(
            f"--first-rung {request.first_rung} must be below the {reference.steps} steps of a run."
        )
    first_rung = request.first_rung or math.ceil(
        FIRST_RUNG_EVALUATION * reference.steps / EVALUATION_COUNT
    )
    method, recipe = reference.method, reference.recipe
    optimizer = reference.build_settings().get_builtin("optimizer")
    default_space = load_default_space(method, recipe, optimizer=optimizer)
    space = default_space.merge_overrides(job.user_space)
    initial_configs = [*job.warm_start_configs, *load_initial_configs(method, recipe)]
    is_plugin = method not in METHODS
    return StudySpec(
        reference_config=reference,
        space=space,
        default_space=default_space,
        plugin_schema=serialize_settings_schema(get_settings_class(method)) if is_plugin else None,
        initial_configs=clip_to_space(initial_configs, reference, space),
        objective=request.objective or "accuracy",
        first_rung=None if request.no_prune else first_rung,
        trials=request.trials or (None if request.time else count_default_trials(recipe)),
        auto_trial_count=not (request.trials or request.time),
        confirm=DEFAULT_FINALISTS if request.confirm is None else request.confirm,
        command=request.command,
        id=str(uuid.uuid4()),
        versions={},
        data_paths=job.data_paths,
        inferred_defaults=job.inferred_defaults or {},
        fingerprint="",
        sizes={},
    )


def get_package_versions() -> dict[str, str]:
    """Return the versions that a new study records, on the machine that runs it."""
    packages = (
        package for name in RECORDED_PACKAGES for package in metadata.distributions(name=name)
    )
    versions = {"uda-tuner": VERSION, "python": platform.python_version()}
    return versions | {package.name: package.version for package in packages}


def merge_stored_spec(job: SearchJob, spec: StudySpec, directory: Path) -> StudySpec:
    """Return `spec` as the continuation of the study in `directory`, if there is one.

    Raise `UserError` if a difference would make old and new trials incomparable.
    """
    if not (stored := load_stored_spec(directory)):
        return spec
    request = job.request
    spec = replace(
        spec,
        id=stored.id,
        versions=stored.versions,
        score_version=stored.score_version,
        reference_diversity=stored.reference_diversity,
        tolerance=stored.tolerance,
        fingerprint=spec.fingerprint or stored.fingerprint,
        sizes=spec.sizes or stored.sizes,
        objective=request.objective or stored.objective,
        confirm=stored.confirm if request.confirm is None else request.confirm,
    )
    if spec.reference_config.method == stored.reference_config.method:
        space = stored.default_space.merge_overrides(job.user_space)
        spec = replace(spec, default_space=stored.default_space, space=space)
    is_revised = any(stored.list_changes(spec))
    revisable = apply_revisable_changes(stored, spec)
    if is_revised and (not request.revise or any(revisable.list_changes(spec))):
        changes = "; ".join((revisable if request.revise else stored).list_changes(spec))
        remedy = ""
        if request.revise:
            remedy = "--revise can only change or add ranges and choices, and raise --steps. "
        elif not any(revisable.list_changes(spec)):
            remedy = "To continue it with this change and keep its runs, add --revise. "
        raise UserError(
            f"{job.output_directory} contains a different study: {changes}. {remedy}Choose another "
            "--out, or resume it with: "
            + format_resume_command(stored.command, job.output_directory)
        )
    has_budget = bool(request.trials or request.time)
    spec = replace(spec, initial_configs=stored.initial_configs)
    if is_revised:
        spec = plan_revision(directory, spec, has_budget)
    elif not has_budget and stored.trials:
        spec = replace(spec, trials=stored.trials, auto_trial_count=stored.auto_trial_count)
    initial_configs = [*spec.initial_configs, *job.warm_start_configs]
    return replace(
        spec, initial_configs=clip_to_space(initial_configs, spec.reference_config, spec.space)
    )
