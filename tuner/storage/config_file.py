"""Config files: `best.yaml`, the output of `export` and the input of `train`."""

from pathlib import Path
from typing import Any

import yaml

from search_spaces.yaml_loader import load_yaml_mapping
from trainables.config import CONFIG_FIELDS, Config
from trainables.data.tasks import CUSTOM_TASK, PATH_FIELDS, SPLIT_VERSION, TASKS, DataPaths
from trainables.errors import UserError, add_error_context, format_value
from trainables.serialization import check_format
from trainables.settings import Rule, Settings

FORMAT = 2
CONFIG_FILE_KEYS = (
    "format",
    *CONFIG_FIELDS,
    *PATH_FIELDS,
    "unlabelled",
    "split_version",
    "settings",
)


def dump_config(config: Config, data_paths: DataPaths, comment: str) -> str:
    """Return the YAML text for `config` and `data_paths`, with `comment` as its header."""
    document = {
        "format": FORMAT,
        **{name: getattr(config, name) for name in CONFIG_FIELDS},
        **data_paths.to_dict(),
        "settings": config.settings,
    }
    header = "".join(f"# {line}\n" for line in comment.splitlines())
    return header + yaml.safe_dump(document, sort_keys=False, width=1000, allow_unicode=True)


def read_config(
    path: Path, settings_class: type[Settings] | None = None
) -> tuple[dict[str, object], DataPaths]:
    """Read and validate a config file.

    Args:
        path: The file. Paths in it are relative to its directory.
        settings_class: The class that validates the settings. The default is the method's own.

    Returns:
        The raw values, in the form that `Config.parse` takes, and the paths of the images.
    """
    with add_error_context(path):
        raw_values = load_yaml_mapping(path)
        if "method" not in raw_values:
            raise UserError("it names no method, so it is not a config. `export` writes configs.")
        for name in raw_values:
            if name not in CONFIG_FILE_KEYS:
                raise UserError(
                    f"{format_value(name)} is not one of {', '.join(CONFIG_FILE_KEYS)}. "
                    "A setting goes under 'settings:', indented."
                )
        format_version = check_format(raw_values.pop("format", FORMAT), FORMAT)
        raw_version = raw_values.pop("split_version", 1 if format_version == 1 else SPLIT_VERSION)
        with add_error_context("split_version"):
            split_version = int(Rule(int, "", least=1, most=SPLIT_VERSION).parse(raw_version))
        settings = raw_values.pop("settings", None) or {}
        if not isinstance(settings, dict):
            raise UserError("'settings' takes indented lines of 'name: value'.")
        if misplaced := settings.keys() & set(CONFIG_FILE_KEYS):
            raise UserError(f"'{misplaced.pop()}' does not belong under 'settings'. Unindent it.")
        source = raw_values.pop("source", "")
        paths: dict[str, Any] = {
            name: _resolve_path(path, name, raw_values.pop(name, "")) for name in PATH_FIELDS
        }
        sources = source if isinstance(source, list) else [source]
        paths["source"] = [_resolve_path(path, "source", item) for item in sources if item != ""]
        with add_error_context("unlabelled"):
            is_unlabeled = bool(Rule(bool, "").parse(raw_values.pop("unlabelled", False)))
        if str(settings.get("weights")).lower().endswith(".safetensors"):
            settings["weights"] = _resolve_path(path, "weights", settings["weights"])
        if paths["source"]:
            raw_values.setdefault("task", CUSTOM_TASK)
        if TASKS[Config.parse(raw_values | settings, settings_class).task].collection == "digits":
            split_version = SPLIT_VERSION  # every version splits the digit tasks in the same way
        return raw_values | settings, DataPaths(
            **paths, unlabelled=is_unlabeled, split_version=split_version
        )


def _resolve_path(config_path: Path, name: str, value: object) -> str | None:
    if not isinstance(value, str):
        raise UserError(f"'{name}' takes a path, not {format_value(value)}.")
    return str(config_path.absolute().parent / Path(value).expanduser()) if value else None


def contains_config(
    path: Path, config: Config, settings_class: type[Settings] | None = None
) -> bool:
    """Return whether the file at `path`, read with `settings_class`, parses to `config`."""
    try:
        return Config.parse(read_config(path, settings_class)[0], settings_class) == config
    except UserError:
        return False
