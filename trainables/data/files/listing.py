"""The image paths and raw labels of a directory, a list file or a single image."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

from trainables.data.files import discovery, manifests
from trainables.data.files.path_resolution import resolve_image_paths
from trainables.errors import UserError, add_error_context, format_list, format_value

MAX_IMAGES = 5_000_000
EMPTY_CELL_MARKERS = {"NaN", "N/A", "#N/A", "NULL"}  # how other programs write an empty cell
# In a target, these lowercased labels mark an unlabeled image, unless the source has such a class.
UNLABELED_MARKERS = {"", "-1", "-1.0", "unlabelled", "unlabeled", "unknown", "nan", "na", "none"}
# These are errors in a source. The match is case-sensitive, because 'na', 'Na' and 'none' are
# common class names.
MISSING_VALUE_MARKERS = {"-1", "-1.0", "NA", "<NA>", "n/a", "nan", "NAN", "None", "null", "\\N"}
MISSING_VALUE_MARKERS |= {"unlabelled", "unlabeled", "Unlabelled", "Unlabeled"}


@dataclass(frozen=True)
class Listing:
    """Image paths with labels that have not yet been matched to classes."""

    origin: Path  # the directory, list file or image that the user passed
    paths: list[str]
    labels: list[str]  # from the list, or the first directory below `origin`; "" if unlabeled
    is_directory: bool
    skipped_files: Sequence[str] = ()  # the files without an image extension

    def get_parent_names(self, level: int = 1) -> list[str]:
        """Return the name of the directory that is `level` levels above each image."""
        return [_clean_label(f"//{path}".rsplit("/", level + 1)[1]) for path in self.paths]

    @cached_property
    def name_by_number(self) -> dict[str, str]:
        """The directory name of each label, if a list has numeric labels and class directories."""
        numbers = {label for label in set(self.labels) if label.lower() not in UNLABELED_MARKERS}
        if self.is_directory or not all(
            discovery.normalize_name(number).isdigit() for number in numbers
        ):
            return {}
        for level in (1, 2):
            pairs = zip(self.labels, self.get_parent_names(level), strict=True)
            counts = Counter(pair for pair in pairs if pair[0] in numbers)
            names = {label: parent for (label, parent), _ in reversed(counts.most_common())}
            # Up to 10% of the images may have been relabeled without being moved.
            match_count = sum(counts[pair] for pair in names.items())
            if 1 < len(set(names.values())) == len(names) and match_count >= 0.9 * counts.total():
                return names
        return {}


def format_class_names(names: Iterable[str], max_count: int = 6) -> str:
    """Return at most `max_count` of `names`, quoted, for an error message."""
    return format_list(map(format_value, names), max_count)


def _clean_label(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()  # macOS stores names in NFD


def _check_missing_markers(rows: Sequence[manifests.Row]) -> None:
    """Reject a label such as `NA`, unless the image is in a directory of that name."""
    if {label.removesuffix(".0").lstrip("+") for _, label in rows} == {"-1", "1"}:
        return  # the usual encoding of two classes
    for path, label in rows:
        if label in MISSING_VALUE_MARKERS and label not in path.replace("\\", "/").split("/"):
            raise UserError(
                f"{path} has the label {format_value(label)}, which marks a missing value, "
                "but every source image needs a class. Label the image or remove its row. "
                f"If {format_value(label)} is a class, rename it."
            )


def _check_label_consistency(rows: Sequence[manifests.Row]) -> None:
    """Reject an image with two labels, and a label that is another one plus punctuation."""
    label_by_path: dict[str, str] = {}
    for path, label in rows:
        if label_by_path.setdefault(path, label) != label:
            raise UserError(
                f"{path} has two labels, {format_value(label_by_path[path])} and "
                f"{format_value(label)}. Remove one of them."
            )
    labels = set(label_by_path.values())
    for label in sorted(labels):
        if (stem := label.strip(".,;'\"")) not in ("", label) and stem in labels and len(stem) > 1:
            raise UserError(
                f"the labels {format_value(stem)} and {format_value(label)} would be two classes. "
                "Use one spelling per class, or give the two classes clearly different names."
            )


def read_listing(origin: Path, data_directory: Path | None, strict_labels: bool = False) -> Listing:
    """Return the image paths and raw labels of `origin`.

    Args:
        origin: A directory, a list file or an image file.
        data_directory: The directory in which to search for the images of a list file.
        strict_labels: Whether to reject ambiguous labels. Use it for a list that defines the
            classes, because nothing else validates its labels.
    """
    if not origin.exists():
        raise UserError(f"{origin} does not exist.")
    if discovery.is_image(origin.name) and not origin.is_dir():
        return Listing(origin, [str(origin)], [""], is_directory=False)
    skipped_files: list[str] = []
    if is_directory := origin.is_dir() and origin.suffix != ".parquet":
        names = list(islice(discovery.walk_files(origin), MAX_IMAGES + 1))
        skipped_files = [name for name in names if not discovery.is_image(name)]
        root = f"{origin}".rstrip("/")
        rows = [
            (f"{root}/{name}", name[: max(name.find("/"), 0)])
            for name in names
            if discovery.is_image(name)
        ]
    else:
        with add_error_context(origin):
            rows = manifests.read_manifest(origin, strict_labels)
            rows = [(path, "" if label in EMPTY_CELL_MARKERS else label) for path, label in rows]
            if strict_labels:
                _check_missing_markers(rows)
                _check_label_consistency(rows)
    if not rows:
        raise UserError(
            f"{origin} {'contains' if is_directory else 'lists'} no images. "
            "An image needs an extension such as .jpg, .png, .bmp, .tif or .webp."
        )
    if len(rows) + len(skipped_files) > MAX_IMAGES:
        raise UserError(f"{origin} exceeds the limit of {MAX_IMAGES:,} files.")
    paths = [path for path, _ in rows]
    if not is_directory:
        with add_error_context(origin):
            paths = resolve_image_paths(paths, origin, data_directory)
    return Listing(
        origin, paths, [_clean_label(label) for _, label in rows], is_directory, skipped_files
    )
