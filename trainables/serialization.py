"""Conversion between Python field names and the keys of stored files.

Each stored format lists its keys in a `StoredKeys` table, so renaming a field cannot change a file.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from trainables.errors import UserError, add_error_context, format_value

StoredKeys = Mapping[str, str]  # stored key -> Python field name


def to_stored(instance: object, keys: StoredKeys) -> dict[str, Any]:
    """Return the fields of `instance` under their stored keys."""
    return {key: getattr(instance, field_name) for key, field_name in keys.items()}


def from_stored(stored: Mapping[str, Any], keys: StoredKeys) -> dict[str, Any]:
    """Return constructor arguments for `stored`. An unknown key raises `KeyError`."""
    return {keys[key]: value for key, value in stored.items()}


def check_format(version: object, latest_version: int) -> int:
    """Return the format `version` as an integer. Raise `UserError` if it is not supported."""
    if str(version) not in map(str, range(1, latest_version + 1)):
        raise UserError(
            f"it has format {format_value(version)}, and this uda-tuner reads formats up to "
            f"{latest_version}. Upgrade uda-tuner."
        )
    return int(str(version))


@contextmanager
def translate_parse_errors(path: Path, remedy: str = "Restore it from a backup.") -> Iterator[None]:
    """Raise `UserError` if the block fails because the stored file at `path` is malformed."""
    try:
        with add_error_context(path):
            yield
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError):
        raise UserError(f"{path} is damaged, or belongs to another program. {remedy}") from None
