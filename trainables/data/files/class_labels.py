"""The classes that the source defines, and the matching of other sets' labels to them by name."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from pathlib import Path

from trainables.data.files.depth import get_nested_directories, select_example_directory
from trainables.data.files.discovery import escape_invalid_bytes, list_entries, normalize_name
from trainables.data.files.listing import UNLABELED_MARKERS, Listing, format_class_names
from trainables.errors import UserError, format_list, format_value

NO_LABEL_INDEX = -1  # the class index of an unlabeled image
MAX_CLASSES = 10_000


class ClassMapping:
    """The union of the classes of one or more sources.

    Attributes:
        origin: The paths of the sources, for messages.
        names: The sorted class names. A class index is a position in this tuple.
        source_labels: For each source, the class index of each of its images.
        name_by_number: The class name of each numeric label in the sources' list files.
    """

    def __init__(self, sources: Sequence[Listing]) -> None:
        for source in sources:
            _check_source(source)
        self.origin = " + ".join(str(source.origin) for source in sources)
        self.name_by_number = _merge_class_numbers(sources)
        class_names = _merge_class_names(sources, self.name_by_number)
        self.names = tuple(sorted({name for names in class_names for name in names.values()}))
        self._index_by_name = {name: index for index, name in enumerate(self.names)}
        self.source_labels = [
            [self._index_by_name[names[label]] for label in source.labels]
            for source, names in zip(sources, class_names, strict=True)
        ]
        self._names_by_key: dict[str, list[str]] = defaultdict(list)
        for name in self.names:
            self._names_by_key[normalize_name(name)].append(name)
        if len(self.names) == 1:
            raise UserError(
                f"{self.origin} has one class, {format_value(self.names[0])}. "
                "A source needs at least two."
            )
        if len(self.names) > MAX_CLASSES:
            raise UserError(
                f"{self.origin} has {len(self.names):,} classes, and the limit is {MAX_CLASSES:,}."
            )

    def _find_class(self, name: str) -> int | None:
        """Return the index of the only class that matches `name`, or None."""
        matches = (
            [name]
            if name in self._index_by_name
            else self._names_by_key.get(normalize_name(name), [])
        )
        return self._index_by_name[matches[0]] if len(matches) == 1 else None

    def _resolve_label(self, listing: Listing, label: str) -> int | None:
        """Return the class index of `label`, NO_LABEL_INDEX, or None if the class is unknown."""
        index = self._find_class(label)
        if not listing.is_directory and (name := self.name_by_number.get(normalize_name(label))):
            if index not in (None, self._index_by_name[name]):
                raise UserError(
                    f"{listing.origin}: the label {label} could be the source's directory "
                    f"{format_value(self.names[index])} or its number for {format_value(name)}. "
                    "Put these images in one directory per class."
                )
            return self._index_by_name[name]
        return NO_LABEL_INDEX if index is None and label.lower() in UNLABELED_MARKERS else index

    def match_labels(self, listing: Listing, allow_unlabeled: bool) -> list[int]:
        """Return the class index of each image of `listing`.

        With `allow_unlabeled`, as for the target, an unlabeled image gets NO_LABEL_INDEX.
        """
        # Numeric labels are resolved through their directory names, unless the source has no
        # class numbers and none of the directories is named after a class.
        index_by_label = {
            number: self._find_class(name) for number, name in listing.name_by_number.items()
        }
        if not self.name_by_number and set(index_by_label.values()) == {None}:
            index_by_label = {}
        index_by_label |= {
            label: self._resolve_label(listing, label)
            for label in dict.fromkeys(listing.labels)
            if label not in index_by_label
        }
        matched_classes = set(index_by_label.values()) - {None, NO_LABEL_INDEX}
        hint = " If these are not classes, add --unlabelled." if allow_unlabeled else ""
        if listing.is_directory and not matched_classes:
            self._check_depth(listing, hint)
            if allow_unlabeled and not _are_misspelled(list(index_by_label), self._names_by_key):
                return [NO_LABEL_INDEX] * len(listing.paths)
        if unknown_names := [
            listing.name_by_number.get(label, label)
            for label, index in index_by_label.items()
            if index is None
        ]:
            raise UserError(
                f"{listing.origin} has classes that are not in the source: "
                f"{format_class_names(unknown_names)}. "
                f"The source has {format_class_names(self.names)}.{hint}"
            )
        labels = [
            NO_LABEL_INDEX if (index := index_by_label[label]) is None else index
            for label in listing.labels
        ]
        if not allow_unlabeled and NO_LABEL_INDEX in labels:
            raise _create_missing_label_error(listing, labels.index(NO_LABEL_INDEX))
        if not listing.is_directory:
            self._check_class_numbers(listing, labels)
        if len(matched_classes) == 1:
            raise UserError(
                f"{listing.origin} has one class, {format_value(self.names[max(labels)])}, so a "
                f"model that always predicts it would have 100% accuracy.{hint}"
            )
        return labels

    def _check_class_numbers(self, listing: Listing, labels: list[int]) -> None:
        """Reject numeric labels if over 20% of them contradict their image's directory name."""
        counts = Counter(zip(listing.get_parent_names(), listing.labels, labels, strict=True))
        conflicts = Counter[tuple[str, str]]()
        for (directory, raw_label, index), count in counts.items():
            is_numeric = index != NO_LABEL_INDEX and normalize_name(raw_label).isdigit()
            if is_numeric and self._find_class(directory) not in (None, index):
                conflicts[directory, raw_label] += count
        if conflicts.total() > 0.2 * sum(index != NO_LABEL_INDEX for index in labels):
            directory, raw_label = conflicts.most_common(1)[0][0]
            raise UserError(
                f"{listing.origin} seems to number its classes differently from the source: images "
                f"in {format_value(directory)} have the label {raw_label}. "
                "Use class names as labels."
            )

    def _check_depth(self, listing: Listing, hint: str) -> None:
        """Reject a path above the class directories, which would be read as unlabeled images."""
        nested = [path for paths in get_nested_directories(listing).values() for path in paths]
        parents = [Path(parent) for parent in sorted(set(map(os.path.dirname, listing.paths)))]
        for directories in (nested, parents):
            matches = [path for path in directories if self._find_class(path.name) is not None]
            name_count = len({path.name for path in directories})
            if len({path.name for path in matches}) > max(1, name_count / 2):
                example = select_example_directory([path.parent for path in matches])
                raise UserError(
                    f"{listing.origin} has nested directories that are named after the source's "
                    f"classes. Pass their parent directory, such as {example}.{hint}"
                )


def _create_missing_label_error(listing: Listing, image_index: int) -> UserError:
    if any(listing.labels):
        problem = "is outside the class directories" if listing.is_directory else "has no label"
        return UserError(
            f"{listing.origin}: {listing.paths[image_index]} {problem}. Label it or remove it."
        )
    requirement = "one directory per class" if listing.is_directory else "a column named 'label'"
    return UserError(f"{listing.origin} has no labels. It needs {requirement}.")


def _get_class_key(name: str) -> str:
    """Return a key that all spellings of a class share. 'a' and 'A' are different classes."""
    key = normalize_name(name)
    return key if len(key) > 1 or key.isdigit() else name


def _are_misspelled(names: Sequence[str], class_keys: Collection[str]) -> bool:
    """Return whether most `names` are similar to `class_keys`, as 'cats' is to 'cat'."""
    sample = [normalize_name(name) for name in names[:20] if not name.isdigit()]
    similar_count = sum(bool(get_close_matches(name, class_keys, 1, 0.8)) for name in sample)
    return similar_count > max(1, len(names[:20]) / 2)


def _merge_class_numbers(sources: Sequence[Listing]) -> dict[str, str]:
    """Return the class name of each numeric label. It is empty if the sources disagree."""
    name_by_number: dict[str, str] = {}
    for source in sources:
        for number, name in source.name_by_number.items():
            first_name = name_by_number.setdefault(normalize_name(number), name)
            if _get_class_key(first_name) != _get_class_key(name):
                return {}
    return name_by_number


def _merge_class_names(
    sources: Sequence[Listing], name_by_number: dict[str, str]
) -> list[dict[str, str]]:
    """Map each source's labels to class names, spelled as in the first source with the class."""
    name_by_key: dict[str, str] = {}
    mappings = []
    for source in sources:
        fallback = {} if source.is_directory or source.name_by_number else name_by_number
        names = {
            label: source.name_by_number.get(label) or fallback.get(normalize_name(label), label)
            for label in sorted(set(source.labels))
        }
        distinct_names = sorted(set(names.values()))
        _check_class_names(source.origin, distinct_names)
        new_names = [name for name in distinct_names if _get_class_key(name) not in name_by_key]
        if name_by_key and new_names == distinct_names:
            was_numeric = all(map(str.isdigit, name_by_key))
            is_numeric = all(normalize_name(name).isdigit() for name in new_names)
            if is_numeric != was_numeric or _are_misspelled(new_names, name_by_key):
                raise UserError(
                    f"--source {source.origin} has the classes {format_class_names(new_names)}, "
                    f"but --source {sources[0].origin} has "
                    f"{format_class_names(name_by_key.values())}. "
                    "Give a class the same name in every source."
                )
        name_by_key |= {_get_class_key(name): name for name in new_names}
        mappings.append({label: name_by_key[_get_class_key(name)] for label, name in names.items()})
    return mappings


def _check_class_names(origin: Path, names: Sequence[str]) -> None:
    name_by_key: dict[str, str] = {}
    for name in names:
        if (printable_name := escape_invalid_bytes(name)) != name:
            raise UserError(
                f"{origin}: the name of the class directory '{printable_name}' is not valid UTF-8. "
                "Rename the directory."
            )
        if (other_name := name_by_key.setdefault(_get_class_key(name), name)) != name:
            raise UserError(
                f"{origin} has the classes {format_value(other_name)} and {format_value(name)}. "
                "Use one spelling per class, or give the two classes clearly different names."
            )


def _check_source(source: Listing) -> None:
    """Reject a source with an unlabeled image or an empty class directory."""
    if "" in source.labels:
        raise _create_missing_label_error(source, source.labels.index(""))
    if source.is_directory:
        used_names = {path[len(str(source.origin)) :].split("/")[1] for path in source.paths}
        if empty_directories := [
            entry.path
            for entry in list_entries(source.origin)
            if entry.is_dir() and entry.name not in used_names
        ]:
            raise UserError(
                f"{format_list(empty_directories)}: a class directory must contain images. "
                "Add images or remove the directory."
            )
