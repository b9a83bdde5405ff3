"""The split of image files into training, validation and test sets, without data leakage."""

import hashlib
from typing import cast

import numpy as np

from trainables.data.files.cache import CachedImages
from trainables.data.files.class_labels import NO_LABEL_INDEX
from trainables.data.files.file_sets import FileSets
from trainables.data.files.near_duplicates import find_near_duplicates
from trainables.data.files.set_loading import load_sets
from trainables.data.splits import SOURCE_VALIDATION_SIZE, DataSplits, LabeledImages
from trainables.errors import UserError

MAX_TEST_SIZE = 10_000  # when drawn from the target; enough to measure accuracy to one point
SOURCE_VALIDATION_FRACTION = 0.1
SOURCE_HASH_HALF, TARGET_HASH_HALF = 0, 1  # the half of the pixel digest that each split uses


def _get_digests(dataset: LabeledImages, field: str = "pixel_digest") -> np.ndarray:
    """Return each image's pixel digest, or its cache key if `field` is "key"."""
    return cast(CachedImages, dataset.images).index[field]


def _exclude_images(dataset: LabeledImages, *others: LabeledImages) -> LabeledImages:
    """Return the images of `dataset` whose pixels occur in none of `others`."""
    other_digests = np.concatenate([_get_digests(other) for other in others])
    return dataset[~np.isin(_get_digests(dataset), other_digests)]


def _drop_duplicates(dataset: LabeledImages) -> LabeledImages:
    return dataset[np.sort(np.unique(_get_digests(dataset), return_index=True)[1])]


def _compute_hashes(dataset: LabeledImages, half: int) -> np.ndarray:
    """Return a number in [0, 1) for each image, which depends only on its pixels."""
    return (np.frombuffer(_get_digests(dataset).tobytes(), ">u8")[half::2] >> 11) / 2**53


def _select_lowest_hashes(dataset: LabeledImages, half: int, max_count: int) -> LabeledImages:
    return dataset[np.sort(np.argsort(_compute_hashes(dataset, half), kind="stable")[:max_count])]


def _select_source_validation_by_hash(source: LabeledImages) -> LabeledImages:
    """Select about 10% of `source`, but never the image with the highest hash in its class."""
    hashes = _compute_hashes(source, SOURCE_HASH_HALF)
    class_maxima = np.zeros(source.labels.max() + 1)
    np.maximum.at(class_maxima, source.labels, hashes)
    eligible = source[hashes < np.minimum(SOURCE_VALIDATION_FRACTION, class_maxima[source.labels])]
    return _select_lowest_hashes(eligible, SOURCE_HASH_HALF, SOURCE_VALIDATION_SIZE)


def _select_source_validation_by_position(source: LabeledImages) -> LabeledImages:
    """Select 10% of `source` as `split_version` 1 does. Each class keeps at least one image."""
    is_eligible = np.ones(len(source), bool)
    is_eligible[np.unique(source.labels, return_index=True)[1]] = False
    count = min(SOURCE_VALIDATION_SIZE, -(-len(source) // 10), int(is_eligible.sum()))
    return source[is_eligible].hold_out(count)[1]


def _split_target_by_hash(
    pool: LabeledImages, explicit_sets: dict[str, LabeledImages], max_validation_size: int
) -> tuple[LabeledImages, LabeledImages]:
    """Return the validation and test sets. Images beyond a set's size limit are in neither."""
    threshold = 0 if "val" in explicit_sets else 1 if "test" in explicit_sets else 0.5
    is_validation = _compute_hashes(pool, TARGET_HASH_HALF) < threshold
    return (
        _select_lowest_hashes(pool[is_validation], TARGET_HASH_HALF, max_validation_size),
        _select_lowest_hashes(pool[~is_validation], TARGET_HASH_HALF, MAX_TEST_SIZE),
    )


def _split_target_by_position(
    pool: LabeledImages, explicit_sets: dict[str, LabeledImages], max_validation_size: int
) -> tuple[LabeledImages, LabeledImages]:
    """Return the validation and test sets of `split_version` 1."""
    half_size = -(-len(pool) // 2)
    count = 0 if "val" in explicit_sets else len(pool) if "test" in explicit_sets else half_size
    pool, validation = pool.hold_out(min(count, max_validation_size))
    return validation, pool.hold_out(min(len(pool), MAX_TEST_SIZE))[1]


def create_splits(
    file_sets: FileSets,
    resolution: int,
    comparison_resolution: int,
    max_validation_size: int,
    split_version: int,
) -> DataSplits:
    """Decode a task's image files, and split them into training, validation and test sets.

    Args:
        file_sets: The files and their labels.
        resolution: The height and width of the decoded images.
        comparison_resolution: The height and width at which near-duplicates are detected.
        max_validation_size: The maximum size of a validation set that is drawn from the target.
        split_version: 1 for the algorithm of release 0.1.0, or 2 to split by pixel hash.
    """
    loaded_sets = load_sets(file_sets, resolution, split_version)
    compared_sets = (
        loaded_sets
        if split_version == 1 or comparison_resolution == resolution  # version 1 compares nothing
        else load_sets(file_sets, comparison_resolution, split_version)
    )
    datasets = loaded_sets.datasets
    source, target = datasets["source"], datasets["target"]
    messages = [
        *(f"{name.capitalize()}: {files.description}" for name, files in file_sets.files.items()),
        *loaded_sets.messages,
    ]

    def report_exclusion(count: int, origin: object, reason: str) -> None:
        if count:
            messages.append(f"Excluded from evaluation: {count:,} of {origin}, {reason}.")

    def drop_near_duplicates(
        dataset: LabeledImages, other: LabeledImages, origin: object, other_origin: object
    ) -> LabeledImages:
        """Return `dataset` without resized or recompressed copies of the images of `other`."""
        if split_version == 1 or not len(dataset):
            return dataset
        is_duplicate = find_near_duplicates(
            *map(compared_sets.get_image_set, (dataset, _drop_duplicates(other)))
        )
        reason = f"resized or recompressed copies of images in {other_origin}"
        report_exclusion(int(is_duplicate.sum()), origin, reason)
        return dataset[~is_duplicate]

    def clean_evaluation_set(name: str, dataset: LabeledImages, *other_names: str) -> LabeledImages:
        """Return `dataset` without duplicates, label conflicts and images of the other sets."""
        cleaned, origin = _drop_duplicates(dataset), file_sets.files[name].origin
        if duplicate_count := len(dataset) - len(cleaned):
            messages.append(f"Evaluated only once: {duplicate_count:,} of {origin} are duplicates.")
        first_labels = dict(zip(_get_digests(cleaned), cleaned.labels, strict=True))
        conflicts = dataset[dataset.labels != [first_labels[key] for key in _get_digests(dataset)]]
        report_exclusion(len(conflicts), origin, "with two labels")
        cleaned = _exclude_images(cleaned, conflicts)
        for other_name in filter(datasets.__contains__, other_names):
            other, other_origin = datasets[other_name], file_sets.files[other_name].origin
            remaining = _exclude_images(cleaned, other)
            report_exclusion(len(cleaned) - len(remaining), origin, f"also in {other_origin}")
            remaining = drop_near_duplicates(remaining, other, origin, other_origin)
            if len(cleaned) and not len(remaining):
                raise UserError(
                    f"every labeled image of {origin} is also in {other_origin}, as an exact, "
                    "resized or recompressed copy, which would inflate the accuracy. "
                    f"Pass other images as --{name}{', or add --unlabelled' * (name == 'target')}."
                )
            cleaned = remaining
        return cleaned

    explicit_sets = {
        name: clean_evaluation_set(name, datasets[name], *other_names)
        for name, other_names in (("test", ["source"]), ("val", ["source", "test"]))
        if name in datasets
    }
    # The labeled target images supply the evaluation sets that the user did not pass.
    pool = target[(target.labels != NO_LABEL_INDEX) & (len(explicit_sets) < 2)]
    pool = clean_evaluation_set("target", pool, "source")
    pool = _exclude_images(pool, *explicit_sets.values()) if explicit_sets else pool
    split_target, select_source_validation = (
        (_split_target_by_position, _select_source_validation_by_position)
        if split_version == 1
        else (_split_target_by_hash, _select_source_validation_by_hash)
    )
    validation, test = split_target(pool, explicit_sets, max_validation_size)
    validation, test = explicit_sets.get("val", validation), explicit_sets.get("test", test)
    if "test" not in explicit_sets:
        test = drop_near_duplicates(test, validation, "the test set", "the validation set")
    elif "val" not in explicit_sets:
        validation = drop_near_duplicates(validation, test, "the validation set", "the test set")

    if overlap_count := sum(
        len(dataset) - len(_exclude_images(dataset, target)) for dataset in (validation, test)
    ):
        messages.append(
            f"Transductive: {overlap_count:,} of the {len(validation) + len(test):,} validation "
            "and test images are also used for training, without their labels."
        )
    digest = hashlib.sha256(
        repr(file_sets.classes).encode() + _get_digests(target, "key").tobytes()
    )
    for dataset in (source, validation, test):
        digest.update(b"|" + _get_digests(dataset, "key").tobytes() + dataset.labels.tobytes())
    source_validation = select_source_validation(_drop_duplicates(source))
    return DataSplits(
        classes=file_sets.classes,
        source=_exclude_images(source, source_validation),
        source_validation=source_validation,
        target=target.images,
        validation=validation,
        test=test,
        fingerprint=digest.hexdigest()[:16],
        messages=tuple(messages),
        pixel_ranges=loaded_sets.pixel_ranges,
    )
