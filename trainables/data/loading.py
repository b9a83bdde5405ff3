"""The entry point for loading any task's dataset."""

from trainables.data import digits
from trainables.data.files import file_sets, partitioning
from trainables.data.splits import DataSplits
from trainables.data.tasks import TASKS, DataPaths

DEFAULT_PATHS = DataPaths()


def load_splits(
    task_name: str,
    data_paths: DataPaths = DEFAULT_PATHS,
    resolution: int = 28,
    comparison_resolution: int | None = None,
) -> DataSplits:
    """Return the training, validation and test sets of a task.

    Args:
        task_name: A key of `TASKS`.
        data_paths: The locations of the task's files.
        resolution: The height and width to which image files are resized. The digit datasets keep
            their published resolution.
        comparison_resolution: The resolution at which near-duplicates are detected, if it is not
            `resolution`. A sweep passes that of its search, to keep the same evaluation sets.
    """
    task = TASKS[task_name]
    if task.collection == "digits":
        return digits.load_digit_splits(task, data_paths.get_data_directory())
    return partitioning.create_splits(
        file_sets.collect_file_sets(task, data_paths),
        resolution,
        comparison_resolution or resolution,
        task.max_validation_size,
        data_paths.split_version,
    )
