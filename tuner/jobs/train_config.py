"""Resolving the argument of `train`: a config file, a study, a tuned config or a method."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from search_spaces.space import TUNED_CONFIG_DIRECTORY, parse_assignments
from trainables.config import CONFIG_FIELDS, SEED_RULE, Config
from trainables.data.tasks import DataPaths
from trainables.errors import UserError, add_error_context
from trainables.plugins import loader
from trainables.registry import METHODS, get_settings_class, resolve_method_name
from tuner.jobs import preparation
from tuner.jobs.request import JobRequest
from tuner.storage import config_file, held_out
from tuner.storage.model_directory import CONFIG_FILE, METADATA_FILE
from tuner.storage.study_spec import BEST_CONFIG_FILE


class TrainConfig(NamedTuple):
    values: dict[str, object]  # as `Config.parse` takes them
    data_paths: DataPaths
    required_fingerprint: str | None  # see `held_out.find_required_fingerprint`


def _find_config_file(name: str) -> Path | None:
    """Return the file that `name` refers to, or None if it is the name of a method."""
    path = Path(name).expanduser()
    if name in METHODS or (loader.NAME_PATTERN.fullmatch(name) and not path.exists()):
        return None
    if (path / BEST_CONFIG_FILE).exists():
        return path / BEST_CONFIG_FILE
    if not path.exists() and name in (file.stem for file in TUNED_CONFIG_DIRECTORY.glob("*.yaml")):
        return TUNED_CONFIG_DIRECTORY / f"{name}.yaml"
    return path if path.exists() or path.suffix or len(path.parts) > 1 else None


def _apply_assignments(values: dict[str, object], request: JobRequest) -> dict[str, object]:
    """Return `values` with `--set` applied, also to the derived defaults that a file spells out.

    Derived defaults that the file omits stay unset, because they may depend on defaults that are
    inferred later, from the images.
    """
    config = Config.parse(values)
    settings_class = get_settings_class(config.method)
    assignments = parse_assignments(settings_class, request.set)
    written = {settings_class.resolve_name(name) for name in values if name not in CONFIG_FIELDS}
    derived = settings_class.get_derived_defaults(config.settings)
    explicit = [name for name, value in derived.items() if config.settings[name] != value]
    changes = config.add_derived_defaults(assignments, explicit)
    updated = {name: value for name, value in changes.items() if name in written}
    with add_error_context("the last seed"):
        SEED_RULE.parse(config.seed + (request.seeds or 1) - 1)
    return values | updated | {"task": config.task} | assignments


def resolve_train_config(request: JobRequest) -> TrainConfig:
    """Return the config that `request` names, overridden by its options."""
    values: dict[str, object]
    if path := _find_config_file(request.config):
        values, stored_paths = config_file.read_config(path)
        if "recipe" in values and request.recipe not in (None, Config.parse(values).recipe):
            raise UserError(
                f"{path} has the settings of the recipe {values['recipe']}, and --recipe would not "
                "change them. Use --set, or search again with that recipe."
            )
    elif loader.NAME_PATTERN.fullmatch(request.config):
        values, stored_paths = {"method": loader.load_and_trust(request.config)}, DataPaths()
    else:
        method = resolve_method_name(request.config, "a method or a file")
        values, stored_paths = {"method": method}, DataPaths()
    values = _apply_assignments(values | preparation.get_config_values(request), request)
    task = str(values["task"])
    paths = preparation.resolve_data_paths(request, task, stored_paths)
    if path:
        fingerprint = held_out.find_required_fingerprint(path, task, stored_paths, paths)
        return TrainConfig(values, paths, fingerprint)
    if request.out and all((request.out / name).is_file() for name in (METADATA_FILE, CONFIG_FILE)):
        # A model keeps the split that it began with.
        _, model_paths = config_file.read_config(request.out / CONFIG_FILE)
        paths = replace(paths, split_version=model_paths.split_version)
    return TrainConfig(values, paths, None)
