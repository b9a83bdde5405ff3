"""Finding a study's images after the project directory that contains both has moved."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from trainables.data.tasks import PATH_FIELDS, DataPaths


def relocate_data_paths(data_paths: DataPaths, study_directory: Path) -> DataPaths:
    """Return `data_paths` with the missing paths moved under an ancestor of `study_directory`.

    The missing paths keep their relative positions. If no ancestor has them all, `data_paths` is
    returned unchanged. The caller must verify the result against the study's fingerprint.
    """
    paths = (path.resolve() for name in PATH_FIELDS for path in data_paths.get_paths(name))
    missing = [path for path in paths if not path.exists()]
    # A built-in task is not relocated, because it would download to a wrongly guessed path.
    if not (missing and data_paths.get_set_paths()):
        return data_paths
    study_directory = study_directory.resolve()
    # The shortest old root comes first, so the match shares as many path components as possible.
    for old_root in reversed(missing[0].parents):
        if all(path.is_relative_to(old_root) for path in missing):
            for new_root in (study_directory, *study_directory.parents):
                moved = {path: new_root / path.relative_to(old_root) for path in missing}
                if all(path.exists() for path in moved.values()):
                    return _replace_paths(data_paths, moved)
    return data_paths


def _replace_paths(data_paths: DataPaths, new_paths: dict[Path, Path]) -> DataPaths:
    changes: dict[str, Any] = {}
    for name in PATH_FIELDS:
        if paths := [str(new_paths.get(old.resolve(), old)) for old in data_paths.get_paths(name)]:
            changes[name] = paths if name == "source" else paths[0]
    return replace(data_paths, **changes)
