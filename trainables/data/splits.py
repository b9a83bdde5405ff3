"""The training, validation and test sets of a task."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from trainables.data.files.cache import CachedImages
from trainables.data.files.ranges import PixelRanges
from trainables.data.tasks import get_cache_directory
from trainables.features.cache import CachedFeatures
from trainables.features.feature_sets import FeatureSets
from trainables.features.spec import ExtractorSpec
from trainables.settings import Value

# uint8 [N, C, H, W]. Both types support indexing along N, and `np.asarray` returns their pixels.
# Within a run of the frozen recipe, cached features replace them.
Images = np.ndarray | CachedImages | CachedFeatures
LABELED_SETS = ("source", "source_validation", "validation", "test")

SOURCE_VALIDATION_SIZE = 500
TARGET_SAMPLE_SIZE_LIMITS = (1000, 2000)  # the sample has ten images per class, clipped to these


@dataclass(frozen=True)
class LabeledImages:
    """A dataset of images and their class indices."""

    images: Images
    labels: np.ndarray  # int64 [N]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: np.ndarray) -> Self:
        return type(self)(self.images[indices], self.labels[indices])

    def hold_out(self, count: int) -> tuple[Self, Self]:
        """Return the remaining images, and a deterministic stratified sample of `count` images."""
        class_order = np.lexsort((_get_fixed_permutation(len(self)), self.labels))
        is_held_out = np.zeros(len(self), bool)
        is_held_out[class_order[np.arange(count) * len(self) // max(count, 1)]] = True
        return self[~is_held_out], self[is_held_out]


def get_weights_key(settings: Mapping[str, Value]) -> str:
    """Return the identifier of the initial weights: the backbone's name, or the file's path."""
    return str(settings["backbone" if settings["weights"] == "pretrained" else "weights"])


def _get_fixed_permutation(count: int) -> np.ndarray:
    # Unlike Generator, RandomState guarantees the same stream in every NumPy release.
    return np.random.RandomState(0).permutation(count)


def sample_indices(count: int, max_sample_size: int) -> np.ndarray:
    """Return a sorted, deterministic sample of at most `max_sample_size` indices below `count`."""
    return np.sort(_get_fixed_permutation(count)[:max_sample_size])


@dataclass(frozen=True)
class DataSplits:
    """A task's datasets. `source_validation`, `validation` and `test` may be empty."""

    classes: tuple[str, ...]
    source: LabeledImages
    source_validation: LabeledImages
    target: Images  # has no labels, so that they cannot leak into a loss
    validation: LabeledImages
    test: LabeledImages
    fingerprint: str
    messages: tuple[str, ...] = ()  # tell the user how the sets were built
    # On a cluster: the paths of initial weights in the cache directory, by `get_weights_key`.
    weight_artifacts: Mapping[str, str] = field(default_factory=dict)
    # The ranges for inference. None for `split_version` 1, which scales each image separately.
    pixel_ranges: PixelRanges | None = field(default_factory=dict)
    features: Mapping[ExtractorSpec, FeatureSets] = field(default_factory=dict)  # if frozen

    @property
    def channels(self) -> int:
        """The number of input channels: 3 if either domain has color images, and otherwise 1."""
        return max(self.source.images.shape[1], self.target.shape[1])

    def get_image_sets(self) -> dict[str, Images]:
        """Return the target images and those of `LABELED_SETS`, by field name."""
        return {"target": self.target} | {name: getattr(self, name).images for name in LABELED_SETS}

    def replace_images(self, image_sets: Mapping[str, Images]) -> Self:
        """Return a copy with the same labels, and `image_sets` as in `get_image_sets`."""
        labeled: dict = {
            name: LabeledImages(image_sets[name], getattr(self, name).labels)
            for name in LABELED_SETS
        }
        return replace(self, target=image_sets["target"], **labeled)

    def get_weights_path(self, settings: Mapping[str, Value]) -> str | None:
        """Return the local path of the weights artifact for `settings`, if there is one."""
        artifact_name = self.weight_artifacts.get(get_weights_key(settings))
        return artifact_name and str(get_cache_directory() / artifact_name)

    def sample_target_images(self) -> Images:
        """Return the fixed sample of target images on which label-free scores are computed."""
        sample_size = int(np.clip(10 * len(self.classes), *TARGET_SAMPLE_SIZE_LIMITS))
        return self.target[sample_indices(len(self.target), sample_size)]

    def get_sizes(self) -> dict[str, int]:
        """Return the image count of each set, by field name."""
        names = ("source", "source_validation", "target", "validation", "test")
        return {name: len(getattr(self, name)) for name in names}
