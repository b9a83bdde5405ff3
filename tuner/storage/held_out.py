"""Preventing leakage from a study's validation set into the test set of its final model."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from trainables.data.tasks import TASKS, DataPaths
from tuner.storage.fingerprints import parse_fingerprint
from tuner.storage.model_directory import METADATA_FILE, ModelMetadata
from tuner.storage.study_spec import SPEC_FILE, StudySpec

if TYPE_CHECKING:
    from trainables.data.splits import DataSplits

UNKNOWN_FINGERPRINT = "unknown"


def find_required_fingerprint(
    config_path: Path, task: str, stored_paths: DataPaths, data_paths: DataPaths
) -> str | None:
    """Return the fingerprint under which the test set is known to be held out from this config.

    Args:
        config_path: The config file.
        task: The config's task.
        stored_paths: The data paths in the config file.
        data_paths: The data paths that the command uses.

    Returns:
        A data fingerprint, None if no images can leak, or `UNKNOWN_FINGERPRINT` if no study or
        model next to the file records one.
    """
    has_own_test_set = data_paths.test or TASKS[task].collection in ("digits", "oracle241")
    is_split_stable = data_paths.val == stored_paths.val and (
        stored_paths.val or stored_paths.split_version > 1
    )
    if has_own_test_set or is_split_stable:
        return None
    directory = config_path.resolve().parent
    if (directory / METADATA_FILE).is_file():
        return parse_fingerprint(ModelMetadata.load(directory).fingerprint).data
    for study_directory in (directory, directory.parent):  # `export` writes to a subdirectory
        if (study_directory / SPEC_FILE).is_file():
            spec = StudySpec.load(study_directory)
            return None if spec.label_free else spec.data_fingerprint
    return UNKNOWN_FINGERPRINT


def drop_leaked_test_set(data: DataSplits, required_fingerprint: str | None) -> DataSplits:
    """Return `data`, without its test set if it does not match `required_fingerprint`."""
    if not data.test or required_fingerprint in (None, data.fingerprint):
        return data
    if required_fingerprint == UNKNOWN_FINGERPRINT:
        message = (
            "The test set cannot be verified: the config's directory has no study.yaml. If the "
            "images or --val have changed since the search, the test accuracy is inflated. Train "
            "from the config in the study's directory, or pass new images with --test."
        )
        return replace(data, messages=(*data.messages, message))
    message = (
        "No test accuracy: the images or --val have changed since this config was written, so its "
        "test set may contain validation images of the search. Pass new images with --test, or "
        "search again."
    )
    return replace(
        data,
        test=data.test[data.test.labels[:0]],
        fingerprint=f"{data.fingerprint}notest",
        messages=(*data.messages, message),
    )
