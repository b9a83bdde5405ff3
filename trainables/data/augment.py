"""Batched data augmentation, with independent random parameters for each image."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# The limits at strength 1.
MAX_ROTATION = math.radians(20)
MAX_LOG_ZOOM = 0.3
MAX_SHIFT = 2 / 7  # the image spans [-1, 1], so this is 4 pixels of 28

ERASED_AREA, ERASED_ASPECT = (0.02, 0.4), 0.3  # as in the UARN paper


def create_rotation_matrices(angle: Tensor) -> Tensor:
    """Return affine matrices that rotate about the center, in radians. [B] -> [B, 2, 3]."""
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    return torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)


def warp_images(images: Tensor, matrices: Tensor, padding: str) -> Tensor:
    """Apply one affine matrix to each image. [B, C, H, W], [B, 2, 3] -> [B, C, H, W]."""
    # Coordinates in bfloat16 would be off by a tenth of a pixel.
    with torch.autocast(images.device.type, enabled=False):
        # Transforming the identity grid by one matmul is 3x faster than a batched affine_grid.
        size = [1, *images.shape[1:]]
        centers = F.affine_grid(torch.eye(2, 3, device=images.device)[None], size, False)
        points = F.pad(centers.view(-1, 2), (0, 1), value=1.0)
        grid = (matrices.flatten(0, 1) @ points.T).view(-1, 2, *size[2:]).movedim(1, 3)
        return F.grid_sample(images, grid, padding_mode=padding, align_corners=False)


def warp_with_background_fill(images: Tensor, matrices: Tensor) -> Tensor:
    """`warp`, padded with the median corner color.

    Border padding would smear strokes, and zero padding would blacken a light background.
    """
    corners = torch.stack([images[..., y, x] for y in (0, -1) for x in (0, -1)])
    background = corners.sort(0).values[1, ..., None, None]
    return warp_images(images - background, matrices, padding="zeros").add_(background)


def _sample_uniform(images: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    return torch.rand(len(images), count, device=images.device, generator=generator)


def sample_affine_matrices(
    images: Tensor, strength: float | Tensor, generator: torch.Generator | None
) -> Tensor:
    """Sample a rotation, zoom and shift per image, scaled by `strength`. -> [B, 2, 3]."""
    samples = (2 * _sample_uniform(images, 4, generator) - 1) * strength
    matrices = (
        create_rotation_matrices(MAX_ROTATION * samples[:, 0])
        * (MAX_LOG_ZOOM * samples[:, 1, None, None]).exp()
    )
    matrices[:, :, 2] = MAX_SHIFT * samples[:, 2:]
    return matrices


def apply_affine(images: Tensor, matrices: Tensor) -> Tensor:
    """`warp`, with the padding that suits grayscale or color images."""
    if images.shape[1] == 1:
        return warp_with_background_fill(images, matrices)
    return warp_images(images, matrices, padding="border")  # a photo has no uniform background


def crop_images(images: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """Crop each image at a random position. [B, C, H, H] -> [B, C, size, size]."""
    windows = images.unfold(2, size, 1).unfold(3, size, 1)  # a view: [B, C, y, x, size, size]
    y, x = (_sample_uniform(images, 2, generator) * windows.shape[2]).long().unbind(1)
    return windows[torch.arange(len(images), device=images.device), :, y, x]


def flip_images(images: Tensor, generator: torch.Generator) -> Tensor:
    """Flip each image horizontally with probability 0.5."""
    is_selected = _sample_uniform(images, 1, generator)[:, :, None, None] < 0.5
    return torch.where(is_selected, images.flip(-1), images)


def invert_images(
    images: Tensor, probability: float | Tensor, generator: torch.Generator
) -> Tensor:
    """Invert each image, whose values are in [0, 1], with `probability`."""
    is_selected = _sample_uniform(images, 1, generator)[:, :, None, None] < probability
    return torch.where(is_selected, 1 - images, images)


def erase_images(images: Tensor, probability: float | Tensor, generator: torch.Generator) -> Tensor:
    """Apply random erasing (Zhong et al.) with mid-gray to each image with `probability`.

    A rectangle that is longer than the image is clipped.
    """
    samples = _sample_uniform(images, 5, generator)
    area = ERASED_AREA[0] + (ERASED_AREA[1] - ERASED_AREA[0]) * samples[:, 0]
    aspect = ERASED_ASPECT ** (2 * samples[:, 1] - 1)
    sides = torch.stack([area * aspect, area / aspect], 1).sqrt().clamp(max=1)
    sides = sides * (samples[:, 4:] < probability)
    starts = (1 - sides) * samples[:, 2:4]
    centers = (torch.arange(images.shape[2], device=images.device) + 0.5) / images.shape[2]
    # [B, 2, side]
    inside = (centers >= starts[..., None]) & (centers < (starts + sides)[..., None])
    return images.masked_fill(inside[:, 0, None, :, None] & inside[:, 1, None, None, :], 0.5)
