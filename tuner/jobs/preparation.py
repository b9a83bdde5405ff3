"""What several kinds of job do before training: resolve options, and fingerprint and profile."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from search_spaces.space import Range, Space
from trainables.config import Config
from trainables.data.tasks import CUSTOM_TASK, PATH_FIELDS, SET_NAMES, TASKS, DataPaths
from trainables.errors import UserError
from trainables.features.spec import ExtractorSpec, check_recipe
from trainables.plugins.loader import get_plugin
from trainables.registry import METHODS, get_settings_class
from trainables.settings import FROZEN_RECIPE, LENETS, Value
from tuner import filesystem
from tuner.jobs.request import JobRequest

if TYPE_CHECKING:
    from trainables.data.splits import DataSplits
    from trainables.training.profiling import ResourceEstimate

MAX_UNPROFILED_IMAGE_SIZE = 64


def get_config_values(request: JobRequest) -> dict[str, object]:
    """Return the config fields that `request` sets."""
    options = [f"--{name}" for name in (*SET_NAMES, "unlabelled") if getattr(request, name)]
    if options and request.task not in (None, CUSTOM_TASK):
        raise UserError(f"{options[0]} is for your own images, and is not allowed with --task.")
    values = {name: getattr(request, name) for name in ("task", "recipe", "steps", "seed")}
    values |= {"task": CUSTOM_TASK} if options else {}
    return {name: value for name, value in values.items() if value is not None}


def resolve_data_paths(request: JobRequest, task: str, stored: DataPaths) -> DataPaths:
    """Return the `stored` paths of a config, overridden by the absolute paths of `request`."""
    overrides: dict[str, Any] = {
        name: [str(path.absolute()) for path in value]
        if name == "source"
        else str(value.absolute())
        for name in PATH_FIELDS
        if (value := getattr(request, name))
    }
    paths = replace(stored, **overrides, unlabelled=request.unlabelled or stored.unlabelled)
    if task != CUSTOM_TASK:
        return DataPaths(None if task == "demo" else paths.data, split_version=paths.split_version)
    if not (paths.source and paths.target):
        raise UserError("your own images need both --source and --target.")
    return paths


def get_directory_name(config: Config, paths: DataPaths) -> str:
    """Return the default name of an output directory: METHOD-TASK or METHOD-SOURCE-TARGET."""
    task_name = paths.get_task_name(config.task)
    return re.sub(r"[^\w.]+", "-", f"{config.method.rpartition(':')[2].lower()}-{task_name}")


def check_outside_inputs(output_directory: Path, paths: DataPaths) -> None:
    """Raise `UserError` if `output_directory` lies inside one of the image directories."""
    for name, path in paths.get_set_paths().items():
        if output_directory.resolve().is_relative_to(path.resolve()):
            raise UserError(
                f"{output_directory} would lie among the images of --{name}. Choose another --out."
            )


def infer_defaults(
    paths: DataPaths,
    config_values: Mapping[str, object],
    has_gpus: Callable[[], bool],
    varied: Mapping[str, object] | None = None,
) -> dict[str, Value]:
    """Return defaults for what `config_values` leaves open, which a study then stores.

    For a named task that is only `steps`, whose default may change between releases. `varied` has
    the ranges and choices that the user gave a search.
    """
    if config_values.get("task") != CUSTOM_TASK:
        return {} if "steps" in config_values else {"steps": Config.parse(config_values).steps}
    from trainables.data.files.file_sets import collect_file_sets
    from trainables.data.recipe_defaults import infer_recipe_defaults

    file_sets = collect_file_sets(TASKS[CUSTOM_TASK], paths)
    return infer_recipe_defaults(file_sets, config_values, has_gpus, varied or {})


def get_largest_configs(
    reference: Config, space: Space, other_configs: Sequence[Config] = ()
) -> list[Config]:
    """Return the most expensive config in `space` or `other_configs`, for each backbone.

    In the frozen recipe there is one for each kind of cached features, with the largest images
    first. Raise `UserError` if the recipe does not support a value.
    """

    def list_values(name: str) -> list[Value]:
        others = (config.settings[name] for config in other_configs if name in config.settings)
        return list(dict.fromkeys([*space.list_values(name, reference.settings[name]), *others]))

    check_recipe(reference.recipe, get_settings_class(reference.method), list_values)
    values = {name: list_values(name) for name in ("backbone", "weights")}
    values |= {name: [max(list_values(name))] for name in ("image_size", "batch_size")}
    values["crop"] = [min(list_values("crop"))]
    if reference.recipe == FROZEN_RECIPE:
        for name in filter(reference.settings.__contains__, (*ExtractorSpec._fields, "transform")):
            if isinstance(space.varied.get(name), Range):
                raise UserError(
                    f"the frozen recipe extracts features for each value of {name}. "
                    "Give a list of choices instead of a range."
                )
            values[name] = list_values(name)
    configs = [
        reference.apply_overrides(dict(zip(values, combination, strict=True)))
        for combination in product(*values.values())
    ]
    return sorted(configs, key=lambda config: -config.build_settings().resize_size)


def compute_fingerprint(data: DataSplits, configs: Sequence[Config]) -> str:
    """Return a digest of the user's files: images, weights and plug-in code."""
    digests = [data.fingerprint]
    for weights in sorted({str(config.settings["weights"]) for config in configs}):
        if weights in data.weight_artifacts:  # a copy, named by its digest
            digests.append(Path(data.weight_artifacts[weights]).name[:8])
        elif Path(weights).is_absolute() and Path(weights).is_file():
            digests.append(filesystem.compute_digest(Path(weights))[:8])
    method = configs[0].method
    return "-".join(digests) + ("" if method in METHODS else f"+{get_plugin(method).digest}")


def estimate_resources(
    configs: Sequence[Config], data: DataSplits, label_free: bool, is_required: bool = False
) -> ResourceEstimate | None:
    """Profile `configs` and return their highest cost.

    Built-in methods with LeNet on a digit task are known to work and to be small, so they return
    None unless `is_required`.
    """
    is_built_in = configs[0].method in METHODS and TASKS[configs[0].task].collection == "digits"
    is_small = all(
        config.settings["backbone"] in LENETS
        and int(config.settings["image_size"]) <= MAX_UNPROFILED_IMAGE_SIZE
        for config in configs
    )
    if is_built_in and is_small and not is_required:
        return None
    from trainables.training.profiling import ResourceEstimate, profile_training

    estimates = [profile_training(config, data, label_free) for config in configs]
    return ResourceEstimate._make(map(max, zip(*estimates, strict=True)))
