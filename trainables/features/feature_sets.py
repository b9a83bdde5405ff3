"""The cached features of a task's sets, and the statistics that every run needs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from trainables.features.cache import READ_CHUNK_SIZE, CachedFeatures

NEIGHBOR_COUNT = 5
MAX_BLOCK_SIZE = 4096  # neighbors are searched within blocks, so that the time is linear


def _pool_features(features: CachedFeatures) -> np.ndarray:
    """Return the spatial means, as float32 [N, depth]."""
    chunks = np.split(
        np.arange(len(features)), range(READ_CHUNK_SIZE, len(features), READ_CHUNK_SIZE)
    )
    return np.concatenate(
        [np.asarray(features[chunk]).mean((2, 3), np.float32) for chunk in chunks]
    )


def _split_into_blocks(count: int) -> list[np.ndarray]:
    """Return a fixed random partition of the indices below `count`."""
    indices = np.random.RandomState(0).permutation(count)
    return np.array_split(indices, math.ceil(count / MAX_BLOCK_SIZE))


def _find_neighbors(vectors: np.ndarray) -> np.ndarray:
    """Return the nearest other rows by cosine similarity. [N, depth] -> [N, NEIGHBOR_COUNT]."""
    vectors = vectors - vectors.mean(0)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    count, neighbors = max(1, min(NEIGHBOR_COUNT, len(vectors) - 1)), []
    for start in range(0, len(vectors), READ_CHUNK_SIZE):
        distances = -vectors[start : start + READ_CHUNK_SIZE] @ vectors.T
        np.fill_diagonal(distances[:, start:], np.inf)
        neighbors.append(distances.argpartition(count - 1)[:, np.arange(NEIGHBOR_COUNT) % count])
    return np.concatenate(neighbors)


@dataclass(frozen=True)
class FeatureSets:
    """The features of one extractor."""

    sets: Mapping[str, CachedFeatures]  # by the names of `DataSplits.get_image_sets`
    target_views: Mapping[str, CachedFeatures]  # by transform
    source_mean: np.ndarray  # [depth]
    target_mean: np.ndarray  # [depth]
    deviation: float  # the root mean square of the centered source features
    class_means: np.ndarray  # [K, depth], of the centered source features
    neighbors: np.ndarray  # [N, NEIGHBOR_COUNT], the indices of each target image's neighbors

    @classmethod
    def create(
        cls,
        sets: Mapping[str, CachedFeatures],
        target_views: Mapping[str, CachedFeatures],
        source_labels: np.ndarray,
        class_count: int,
    ) -> Self:
        """Compute the statistics of the training sets, with one block at a time in memory."""
        source, target = sets["source"], sets["target"]
        class_sums, target_sum = np.zeros((class_count, source.depth)), np.zeros(source.depth)
        for block in _split_into_blocks(len(source)):
            np.add.at(class_sums, source_labels[block], _pool_features(source[block]))
        neighbors = np.empty((len(target), NEIGHBOR_COUNT), np.int64)
        for block in _split_into_blocks(len(target)):
            target_sum += (vectors := _pool_features(target[block])).sum(0)
            neighbors[block] = block[_find_neighbors(vectors)]
        source_mean = class_sums.sum(0) / len(source)
        class_sizes = np.bincount(source_labels, minlength=class_count).clip(1)
        return cls(
            sets,
            target_views,
            source_mean.astype(np.float32),
            (target_sum / len(target)).astype(np.float32),
            # Each image's features have a mean square of 1.
            math.sqrt(max(1 - np.square(source_mean).mean(), 1e-6)),
            (class_sums / class_sizes[:, None] - source_mean).astype(np.float32),
            neighbors,
        )

    def standardize(self, centering: float) -> Self:
        """Return the sets with their standardization.

        The source is centered on its mean. The target is centered on a point that `centering` moves
        from the source's mean to its own.
        """
        target_center = self.source_mean + centering * (self.target_mean - self.source_mean)

        def standardize_all(sets: Mapping[str, CachedFeatures]) -> dict[str, CachedFeatures]:
            return {
                name: replace(
                    features,
                    center=self.source_mean if name.startswith("source") else target_center,
                    deviation=self.deviation,
                )
                for name, features in sets.items()
            }

        return replace(
            self, sets=standardize_all(self.sets), target_views=standardize_all(self.target_views)
        )
