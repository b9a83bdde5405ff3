"""The transform T of eq. 6, which is applied to both the images and their attention maps."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from trainables.data.augment import (
    apply_affine,
    create_rotation_matrices,
    sample_affine_matrices,
    warp_images,
    warp_with_background_fill,
)
from trainables.features.batches import add_noise

MAX_ANGLE = math.radians(10)
SCALE = 6 / 7


class Flip:
    def __init__(self, images: Tensor) -> None:
        self.images = images.flip(-1)

    def transform_maps(self, maps: Tensor) -> Tensor:
        return maps.flip(-1)


class Rotation:
    def __init__(self, images: Tensor, angles: Tensor | None = None) -> None:
        if angles is None:
            angles = images.new_empty(len(images)).uniform_(-MAX_ANGLE, MAX_ANGLE)
        self.matrices = create_rotation_matrices(angles)
        self.images = warp_with_background_fill(images, self.matrices)

    def transform_maps(self, maps: Tensor) -> Tensor:
        # The maps are so coarse that zero padding would attenuate every border cell.
        return warp_images(maps, self.matrices, padding="border")


class Scale:
    def __init__(self, images: Tensor) -> None:
        size = round(images.shape[-1] * SCALE)
        self.images = F.interpolate(images, (size, size), mode="bilinear")

    def transform_maps(self, maps: Tensor) -> Tensor:
        """Return `maps` unchanged, because the view's maps are upsampled to their size."""
        return maps


class DistortedView:
    """A view followed by a random affine augmentation. It is not in the paper."""

    def __init__(
        self, view: Flip | Rotation | Scale, strength: float | Tensor, margin: int
    ) -> None:
        self.view, self.matrices = view, sample_affine_matrices(view.images, strength, None)
        self.images = apply_affine(view.images, self.matrices)
        # The fraction of the image's width that the feature maps span.
        self.coverage = 1 - 2 * margin / view.images.shape[-1]

    def transform_maps(self, maps: Tensor) -> Tensor:
        matrices = torch.cat([self.matrices[..., :2], self.matrices[..., 2:] / self.coverage], 2)
        return warp_images(self.view.transform_maps(maps), matrices, padding="border")


VIEWS: dict[str, type[Flip | Rotation | Scale]] = {
    "flip": Flip,
    "rotation": Rotation,
    "scale": Scale,
}


def create_fixed_view(transform: str, images: Tensor) -> Flip | Rotation | Scale:
    """Return a view without randomness, whose features can be cached: the largest rotation."""
    if transform == "rotation":
        return Rotation(images, images.new_full([len(images)], MAX_ANGLE))
    return VIEWS[transform](images)


class CachedView:
    """The cached `features` of a fixed view, with noise of strength `distort`."""

    def __init__(self, transform: str, features: Tensor, distort: float) -> None:
        self.images = add_noise(features, distort) if distort else features
        # Only the transform is needed, so it is created for a single channel.
        self.transform_maps = create_fixed_view(transform, features[:, :1]).transform_maps


View = Flip | Rotation | Scale | DistortedView | CachedView
