"""The paths and class indices of a task's image files. This module decodes no images."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from trainables.data.files.class_labels import NO_LABEL_INDEX, ClassMapping
from trainables.data.files.depth import check_class_depth
from trainables.data.files.discovery import escape_invalid_bytes, find_by_name, get_common_directory
from trainables.data.files.listing import Listing, read_listing
from trainables.data.files.path_resolution import NoImagesFoundError
from trainables.data.tasks import CUSTOM_TASK, SET_NAMES, DataPaths, Task
from trainables.errors import UserError, format_list, format_value

# The instructions and the directory layout of each dataset that must be downloaded manually.
MANUAL_DOWNLOADS = {
    "office31": (
        "Download Office-31 from https://faculty.cc.gatech.edu/~judy/domainadapt/",
        "office31/amazon/images/CLASS/*.jpg, and likewise dslr and webcam",
    ),
    "office-home": (
        "Download Office-Home from https://www.hemanthdv.org/officeHomeDataset.html",
        "office-home/Art/CLASS/*.jpg, and likewise Clipart, Product and Real World",
    ),
    "oracle241": (
        "Request Oracle-241 from its authors (see https://github.com/wm-bupt/STSN)",
        "oracle241/data/, containing handprint/, scan/, handprint_train.txt, scan_train.txt and "
        "scan_test.txt",
    ),
}


class FileSet(NamedTuple):
    """The image files of one of the source, target, validation and test sets."""

    origin: Path | str  # a string for the union of several sources
    paths: list[str]
    labels: list[int]  # NO_LABEL_INDEX for an unlabeled image
    description: str  # tells the user where the images are and how they were labeled


@dataclass(frozen=True)
class FileSets:
    """The class names and the image files of a task."""

    classes: tuple[str, ...]
    files: dict[str, FileSet]  # "source" and "target", and optionally "val" and "test"


def _describe_listing(listing: Listing, labels: list[int], classes: ClassMapping) -> str:
    clauses = [str(listing.origin)]
    if not listing.is_directory:
        clauses.append(f"with images in {get_common_directory(listing.paths)}")
    if 0 < (class_count := len(set(labels) - {NO_LABEL_INDEX})) < len(classes.names):
        clauses.append(f"with labels for {class_count} of the {len(classes.names)} classes")
    if not class_count:
        label_source = (
            "directories named after the source's classes"
            if listing.is_directory
            else "a 'label' column"
        )
        clauses.append(f"unlabeled (labels are read from {label_source})")
    elif classes.name_by_number and not listing.is_directory and not listing.name_by_number:
        clauses.append("assumed to use the source's class numbers")
    if skipped_files := listing.skipped_files:
        clauses.append(
            f"skipping {len(skipped_files):,} files without an image extension: "
            f"{format_list(skipped_files, 2)}"
        )
    return escape_invalid_bytes(", ".join(clauses))


def collect_file_sets(task: Task, data_paths: DataPaths) -> FileSets:
    """List the image files of `task` at `data_paths`, and match their labels to the classes."""
    # Studies and configs with `split_version` 1 were not checked for ambiguity, and must resume.
    allow_ambiguous = data_paths.split_version == 1
    if task.collection == CUSTOM_TASK:
        sources, listings = _list_custom_dataset(data_paths, allow_ambiguous)
    else:
        listings = _list_benchmark_dataset(task, data_paths.get_data_directory())
        sources = [listings.pop("source")]
    labeled_listings = {
        name: listing
        for name, listing in listings.items()
        if name != "target" or not data_paths.unlabelled
    }
    for source in sources:
        others = [other for other in (*sources, *labeled_listings.values()) if other is not source]
        check_class_depth(source, others, allow_ambiguous)
    classes = ClassMapping(sources)
    files = {"source": _merge_sources(sources, classes)}
    for name, listing in listings.items():
        labels = (
            classes.match_labels(listing, allow_unlabeled=name == "target")
            if name in labeled_listings
            else [NO_LABEL_INDEX] * len(listing.paths)
        )
        files[name] = FileSet(
            listing.origin, listing.paths, labels, _describe_listing(listing, labels, classes)
        )
    return FileSets(classes.names, files)


def _merge_sources(sources: Sequence[Listing], classes: ClassMapping) -> FileSet:
    """Return the union of `sources`. A file that is in several of them is included once."""
    pairs = list(zip(sources, classes.source_labels, strict=True))
    description = "; ".join(_describe_listing(source, labels, classes) for source, labels in pairs)
    if len(sources) == 1:
        return FileSet(sources[0].origin, sources[0].paths, classes.source_labels[0], description)
    label_by_path: dict[str, int] = {}
    for source, labels in pairs:
        for path, label in zip(map(os.path.abspath, source.paths), labels, strict=True):
            if label_by_path.setdefault(path, label) != label:
                raise UserError(
                    f"--source {classes.origin} gives {path} two labels, "
                    f"{format_value(classes.names[label_by_path[path]])} and "
                    f"{format_value(classes.names[label])}. Remove one of them."
                )
    return FileSet(classes.origin, list(label_by_path), list(label_by_path.values()), description)


def _list_custom_dataset(
    data_paths: DataPaths, allow_ambiguous: bool
) -> tuple[list[Listing], dict[str, Listing]]:
    """Return the listings of the sources, and those of the other sets by name."""
    source_paths = data_paths.get_paths("source")
    origins = [(name, origin) for name in SET_NAMES for origin in data_paths.get_paths(name)]
    for name, origin in origins:
        if not origin.exists():
            raise UserError(f"{origin} does not exist. Pass the path of the images as --{name}.")
        for source_path in source_paths:
            if origin.is_dir() and source_path.resolve() in origin.resolve().parents:
                raise UserError(
                    f"--source {source_path} contains {origin}, which would be read as one of its "
                    "classes. Pass a directory that contains only class directories."
                )
    data_directory = Path(data_paths.data) if data_paths.data else None
    return (
        [read_listing(path, data_directory, not allow_ambiguous) for path in source_paths],
        {name: read_listing(path, data_directory) for name, path in origins if name != "source"},
    )


def is_dataset_present(task: Task, data_directory: Path) -> bool:
    """Return whether a named `task` has its files in `data_directory`, or can download them."""
    if task.collection == "digits":
        return data_directory.exists()
    return any(find_by_name(data_directory, task.source))


def _list_benchmark_dataset(task: Task, data_directory: Path) -> dict[str, Listing]:
    """Return the listings of a named task, by set name."""
    file_names = {"source": task.source, "target": task.target}
    if task.collection == "oracle241":
        file_names = {name: f"{domain}_train.txt" for name, domain in file_names.items()}
        file_names["test"] = f"{task.target}_test.txt"
    return {
        name: _find_domain_listing(task.collection, file_name, data_directory)
        for name, file_name in file_names.items()
    }


def _find_domain_listing(collection: str, file_name: str, data_directory: Path) -> Listing:
    for path in find_by_name(data_directory, file_name):
        # DomainNet and PACS have domain directories with the same names as Office-Home's.
        if collection != "office-home" or any(find_by_name(path.parent, "realworld")):
            with suppress(NoImagesFoundError):
                return read_listing(
                    path / "images" if (path / "images").is_dir() else path, data_directory
                )
    instructions, layout = MANUAL_DOWNLOADS[collection]
    raise UserError(
        f"{data_directory} does not contain the images of {collection}'s {file_name}. "
        f"{instructions} and extract it there as {layout}. "
        "Alternatively, set --data to a directory that contains it."
    )
