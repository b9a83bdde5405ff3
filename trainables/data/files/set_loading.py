"""Loading of a task's file sets through the image cache, with one pixel range per set."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import cast

import numpy as np

from trainables.data.files.cache import CachedImages, load_images
from trainables.data.files.decoding import describe_conversions
from trainables.data.files.file_sets import FileSets
from trainables.data.files.near_duplicates import ImageSet
from trainables.data.files.ranges import Bounds, PixelRanges, choose_ranges, describe_ranges
from trainables.data.splits import LabeledImages


@dataclass(frozen=True)
class LoadedSets:
    """The decoded images of each file set, before they are split."""

    datasets: dict[str, LabeledImages]
    pixel_ranges: PixelRanges | None  # as in `DataSplits`
    messages: list[str]
    images: CachedImages  # of all files
    thumbnails: np.ndarray  # in the same order; empty for `split_version` 1

    @cached_property
    def _key_order(self) -> np.ndarray:
        return self.images.index["key"].argsort()

    def get_image_set(self, dataset: LabeledImages) -> ImageSet:
        """Return the files of `dataset` at this object's resolution, with their thumbnails."""
        keys = cast(CachedImages, dataset.images).index["key"]
        positions = self.images.index["key"].searchsorted(keys, sorter=self._key_order)
        indices = self._key_order[positions]
        return ImageSet(self.images[indices], self.thumbnails[indices])


def load_sets(file_sets: FileSets, resolution: int, split_version: int) -> LoadedSets:
    """Decode `file_sets` at `resolution`, with the preprocessing of `split_version`."""
    # One call for all sets, so that one error lists every unreadable file. It decodes the 8-bit
    # files, and only measures the others.
    paths = [path for files in file_sets.files.values() for path in files.paths]
    images, metadata = load_images(paths, resolution, None if split_version == 1 else {})
    offsets = accumulate((len(files.paths) for files in file_sets.files.values()), initial=0)
    slices = {
        name: slice(*ends) for name, ends in zip(file_sets.files, pairwise(offsets), strict=True)
    }
    bounds = {name: _get_bounds(metadata[set_slice]) for name, set_slice in slices.items()}
    ranges = _choose_set_ranges(bounds)

    messages = []
    for name, set_slice in slices.items():
        origin = file_sets.files[name].origin
        if ranges[name]:
            indices = set_slice.start + np.flatnonzero(metadata["bounds"]["sample_type"][set_slice])
            scaled, metadata[indices] = load_images(
                [paths[index] for index in indices], resolution, ranges[name]
            )
            images.index[indices] = scaled.index
            images = replace(images, plane_count=max(images.plane_count, scaled.plane_count))
            messages.append(_describe_scaling(origin, ranges[name], bounds[name]))
        counts = (int(metadata[flag][set_slice].sum()) for flag in ("is_wrapped", "is_animated"))
        messages += describe_conversions(origin, *counts)

    datasets = {}
    for name, set_slice in slices.items():
        subset = replace(
            images[set_slice], channels=int(images.index["plane_count"][set_slice].max())
        )
        labels = np.array(file_sets.files[name].labels, np.int64)
        # Sorting by key makes the split independent of file names, list order and list format.
        datasets[name] = LabeledImages(subset, labels)[np.lexsort((labels, subset.index["key"]))]
    model_ranges = {
        sample_type: pixel_range
        for name in ("source", "test", "val", "target")  # later sets take precedence
        for sample_type, pixel_range in ranges.get(name, {}).items()
    }
    return LoadedSets(
        datasets,
        None if split_version == 1 else model_ranges,
        messages,
        replace(images, channels=int(images.index["plane_count"].max())),
        metadata["thumbnail"],
    )


def _get_bounds(metadata: np.ndarray) -> list[Bounds]:
    records = metadata["bounds"][metadata["bounds"]["sample_type"] != b""]
    return [Bounds(sample_type.decode(), low, high) for sample_type, low, high in records.tolist()]


def _choose_set_ranges(bounds: dict[str, list[Bounds]]) -> dict[str, PixelRanges]:
    """Return each set's ranges. `val` and `test` use the target's, unless their scale differs."""
    ranges = {name: choose_ranges(image_bounds) for name, image_bounds in bounds.items()}
    for name in ranges.keys() & {"val", "test"}:
        for sample_type, set_range in ranges[name].items():
            target_range = ranges["target"].get(sample_type, set_range)
            if not (set_range.is_clipped_by(target_range) or target_range.is_clipped_by(set_range)):
                ranges[name][sample_type] = target_range
    return dict(ranges)


def _describe_scaling(origin: object, ranges: PixelRanges, bounds: list[Bounds]) -> str:
    clipped_count = sum(
        low < ranges[sample_type].low or high > ranges[sample_type].high
        for sample_type, low, high in bounds
    )
    clipped = f" Clipped images: {clipped_count:,}." if clipped_count else ""
    return f"Pixel range of {origin}: {describe_ranges(ranges)}.{clipped}"
