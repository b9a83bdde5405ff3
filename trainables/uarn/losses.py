"""UARN's losses on the target. `confident` is 1 where the top probability exceeds tau, else 0."""

import torch
from torch import Tensor

EPSILON = 1e-6


def compute_consistency_loss(
    transformed_maps: Tensor, view_maps: Tensor, confident: Tensor
) -> Tensor:
    """Return the attention consistency loss (eq. 6). [B, K, H, W], [B, K, H, W], [B] -> [].

    The norm is not squared, and its gradient at zero is zero.
    """
    difference = (transformed_maps - view_maps).flatten(2)
    return (
        confident[:, None] * torch.linalg.vector_norm(difference, dim=2)
    ).mean() / difference.shape[2]


def compute_attention_overlap(
    top1_map: Tensor, top2_map: Tensor, alpha: float | Tensor, beta: float | Tensor
) -> Tensor:
    """Return the foreground overlap of two class activation maps (eq. 7-8). [B, H, W] -> [B]."""
    foreground_mask = torch.sigmoid(alpha * (top1_map - beta * top1_map.amax((1, 2), keepdim=True)))
    intersection = (torch.minimum(top1_map, top2_map) * foreground_mask).sum((1, 2))
    return 2 * intersection / ((top1_map + top2_map).sum((1, 2)) + EPSILON)


def compute_entropy_weight(probabilities: Tensor) -> Tensor:
    """Return the entropy weight phi of eq. 9. [B, K] -> [B]."""
    return 1 + torch.exp(probabilities.xlogy(probabilities).sum(1))


def compute_separability_loss(
    overlaps: Tensor, weights: Tensor | float, confident: Tensor
) -> Tensor:
    """Return the attention separability loss (eq. 9). [B], [B], [B] -> []."""
    return (confident * weights * overlaps).mean()
