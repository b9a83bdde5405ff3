"""Dropout, max pooling and gradient reversal."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Dropout(nn.Module):
    """Dropout whose rate may be a tensor. On a CPU it is 5x faster than `nn.Dropout`."""

    def __init__(self, rate: float | Tensor) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        # Random number generation dominates, so each 64-bit sample is split among four units.
        random_bits = x.new_empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        noise = random_bits.view(torch.int16)[: x.numel()].view(x.shape).float()
        scaled_mask = noise.ge_((self.rate - 0.5) * 2**16).div_(1 - self.rate)
        return x * scaled_mask.to(x.dtype)


class MaxPool(nn.Module):
    """2x2 max pooling. Without gradients it skips the indices, saving 20% of an evaluation."""

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            return F.max_pool2d(x, 2)
        rows = torch.maximum(x[:, :, :-1:2], x[:, :, 1::2])
        return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


class _GradientReversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(scale)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] * -ctx.saved_tensors[0], None


def reverse_gradient(x: Tensor, scale: Tensor) -> Tensor:
    """Return `x`, and multiply its gradient by `-scale` in the backward pass."""
    return _GradientReversal.apply(x, scale)
