"""Batches of cached features. Gaussian noise replaces image augmentation."""

import numpy as np
import torch
from torch import Tensor

from trainables.data.batches import IndexSampler
from trainables.features.cache import CachedFeatures
from trainables.settings import Settings


def load_features(features: CachedFeatures, device: torch.device) -> Tensor:
    """Return `features`, standardized, as float32 [N, depth, h, w] in channels-last layout."""
    maps = torch.from_numpy(np.asarray(features)).to(device).float()
    center = torch.tensor(features.center, device=device)
    return maps.sub_(center.view(-1, 1, 1)).mul_(1 / features.deviation)


def add_noise(maps: Tensor, strength: float, generator: torch.Generator | None = None) -> Tensor:
    """Add one Gaussian vector to all positions of each feature map. [B, depth, h, w]."""
    noise = torch.randn((*maps.shape[:2], 1, 1), device=maps.device, generator=generator)
    return maps.add(noise, alpha=strength)


class FeatureSampler(IndexSampler):
    """Samples noisy batches of one domain's `features`. See `IndexSampler` for the arguments."""

    def __init__(
        self,
        features: CachedFeatures,
        settings: Settings,
        seed: int,
        device: torch.device,
        weights: Tensor | None = None,
        is_target: bool = False,
    ) -> None:
        super().__init__(len(features), settings.batch_size, seed, device, weights)
        self.features = features
        self.strength = settings.augment * (settings.augment_target if is_target else 1)

    def load_batch(self, features: CachedFeatures) -> Tensor:
        """Return the rows of `features` at `indices`."""
        return load_features(features[self.indices.cpu().numpy()], self.indices.device)

    def load_neighbors(self, neighbors: np.ndarray) -> Tensor:
        """Return the features of one of the `neighbors` [N, k] of each image at `indices`."""
        candidates = neighbors[self.indices.cpu().numpy()]
        columns = torch.randint(
            neighbors.shape[1],
            (len(candidates),),
            generator=self.augment_generator,
            device=self.indices.device,
        )
        indices = candidates[np.arange(len(candidates)), columns.cpu().numpy()]
        return load_features(self.features[indices], self.indices.device)

    def get_augmented_batch(self) -> Tensor:
        maps = self.load_batch(self.features)
        return add_noise(maps, self.strength, self.augment_generator) if self.strength else maps
