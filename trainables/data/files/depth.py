"""Detection of a source directory whose subdirectories are splits or domains, not classes."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from trainables.data.files.discovery import get_common_directory, normalize_name
from trainables.data.files.listing import Listing, format_class_names
from trainables.errors import UserError

SPLIT_NAME_PATTERN = re.compile(
    r"(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval)(set|data)?|images|imgs?|data"
)
CSV_HINT = "list the images in a CSV file with the columns 'path' and 'label'."


def get_nested_directories(listing: Listing) -> dict[str, list[Path]]:
    """Map each subdirectory of the origin to the directories at its first branching level.

    A directory with one child, such as `images` in `amazon/images/CLASS`, is skipped.
    """
    if not listing.is_directory:
        return {}
    parents: dict[str, set[str]] = defaultdict(set)
    for path, label in zip(listing.paths, listing.labels, strict=True):
        if label:
            parents[label].add(f"{os.path.dirname(path)}/")
    nested = {}
    for label, directories in parents.items():
        prefix = get_common_directory(list(directories))
        children = {directory[len(prefix) :].partition("/")[0] for directory in directories}
        nested[label] = [Path(prefix, child) for child in sorted(children - {""})]
    return nested


def select_example_directory(directories: Collection[Path]) -> Path:
    """Return the directory to suggest in an error: a training split, or else the most common."""
    counts = Counter(directories)
    return max(counts, key=lambda path: (str(path).lower().count("train"), counts[path]))


def _get_repeated_names(nested: dict[str, list[Path]]) -> set[str]:
    """Return the nested names that recur across subdirectories, if at least half have them."""
    groups = [{normalize_name(path.name) for path in paths} for paths in nested.values()]
    counts = Counter(name for group in groups for name in group)
    repeated = {name for name, count in counts.items() if count > 1}
    matching_count = sum(len(group & repeated) >= max(2, len(group) / 2) for group in groups)
    return repeated if matching_count >= len(groups) / 2 else set()


def check_class_depth(source: Listing, others: Sequence[Listing], allow_ambiguous: bool) -> None:
    """Raise UserError unless the first directory level of `source` names its classes.

    A tree `A/B/image` in which every A has the same B fits both `domain/class` and `class/view`.
    The labels of `others` decide. If they cannot, the tree is ambiguous, and `allow_ambiguous`
    accepts it as release 0.1.0 did.
    """
    nested = get_nested_directories(source)
    directories = [path for paths in nested.values() for path in paths]
    outer_names, inner_names = (
        set(map(normalize_name, nested)),
        {normalize_name(path.name) for path in directories},
    )
    # Flat splits, or a flat test split next to a labeled one, have no structure to detect.
    has_split_names = all(map(SPLIT_NAME_PATTERN.fullmatch, outer_names))
    prefix = (
        f"--source {source.origin} seems to be one level too high: the classes would be "
        f"{format_class_names(sorted(nested))}"
    )
    if len(directories) < 2:
        if has_split_names and len(nested) > 1 and not allow_ambiguous:
            raise UserError(f"{prefix}. Pass a directory of class directories, or {CSV_HINT}")
        return
    labels = {
        normalize_name(other.name_by_number.get(label, label))
        for other in others
        if inner_names.isdisjoint(_get_repeated_names(get_nested_directories(other)))
        for label in set(other.labels)
    }
    outer_count, inner_count = len(labels & outer_names), len(labels & inner_names)
    repeated = _get_repeated_names(nested)
    is_too_high = inner_count > max(1, outer_count) or (bool(repeated) and outer_count < 2)
    if allow_ambiguous:  # the threshold with which such studies and configs were created
        is_too_high = is_too_high and len(repeated) > 2 * len(nested)
    if is_too_high or has_split_names or len(nested) == 1:
        example = select_example_directory([path.parent for path in directories])
        example_names = format_class_names(sorted({path.name for path in directories}), 3)
        raise UserError(
            f"{prefix}, with subdirectories such as {example_names}. If those are the "
            f"classes, pass --source {example}, and repeat --source to add other domains. "
            f"Otherwise {CSV_HINT}"
        )
