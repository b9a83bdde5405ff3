"""The LeNet backbone in a batch-last layout, which is faster on a CPU with bfloat16.

The feature maps are so small that torch's kernels spend most of their time on row boundaries.
With the batch as the innermost axis, every copy and comparison is fully vectorized.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _PairwiseMax(torch.autograd.Function):
    """[2, ...] -> [...]. The mask is not bool, because torch does not vectorize mixed dtypes."""

    @staticmethod
    def forward(ctx: Any, pair: Tensor) -> Tensor:
        first, second = pair
        if pair.requires_grad:
            ctx.save_for_backward(torch.ge(first, second, out=torch.empty_like(first)))
        return torch.maximum(first, second)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        pair = gradients[0].new_empty(2, *gradients[0].shape)
        torch.mul(gradients[0], ctx.saved_tensors[0], out=pair[0])
        torch.sub(gradients[0], pair[0], out=pair[1])
        return pair


class _UnfoldColumns(torch.autograd.Function):
    """Stacks five adjacent columns as channels. [C, H, W, B] -> [H, W - 4, B, 5 * C]."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor) -> Tensor:
        channels_last = maps.flatten(1).T.contiguous().view(*maps.shape[1:], -1)
        return torch.cat([channels_last[:, x : x + maps.shape[2] - 4] for x in range(5)], 3)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        height, width, batch_size, channels = gradients[0].shape
        channels_last = gradients[0].new_zeros(height, width + 4, batch_size, channels // 5)
        for x, gradient in enumerate(gradients[0].chunk(5, 3)):
            channels_last[:, x : x + width] += gradient.contiguous()
        return channels_last.flatten(0, 2).T.contiguous().view(-1, *channels_last.shape[:3])


def _run_first_block(inputs: Tensor, layer: nn.Conv2d) -> Tensor:
    """Convolution, pooling and ReLU. [B, C, H, W] -> [depth, h, w, B].

    The four 5x5 windows of a pooling cell lie in one 6x6 patch, so one matmul computes them all.
    """
    assert layer.bias is not None
    patches = inputs.movedim(0, 3).contiguous().unfold(1, 6, 2).unfold(2, 6, 2)
    shifted = [F.pad(layer.weight, (x, 1 - x, y, 1 - y)) for y in (0, 1) for x in (0, 1)]
    kernels = torch.cat(shifted).flatten(1)
    cells = kernels @ patches.permute(0, 4, 5, 1, 2, 3).reshape(kernels.shape[1], -1)
    pooled = _PairwiseMax.apply(_PairwiseMax.apply(cells.view(2, 2, layer.out_channels, -1)))
    maps = (pooled + layer.bias.to(pooled.dtype)[:, None]).relu_()
    return maps.view(-1, *patches.shape[1:4])


def run_backbone(inputs: Tensor, first: nn.Conv2d, second: nn.Conv2d) -> Tensor:
    """Apply LeNet's `first` and `second` convolution blocks. [B, C, H, W] -> [B, depth, h, w]."""
    # With the columns unfolded, the second convolution is one-dimensional.
    windows = _UnfoldColumns.apply(_run_first_block(inputs, first))
    map_size, rows = windows.shape[1], windows.flatten(1, 2)
    # Contiguous, or the backward pass fails on CPUs where oneDNN has no bfloat16.
    kernels = second.weight.movedim(3, 1).flatten(1, 2).contiguous()[..., None]
    maps = F.conv2d(rows[None].movedim(3, 1), kernels, second.bias).movedim(1, 3)
    return (
        maps.view(map_size, map_size, len(inputs), -1)
        .movedim(2, 0)
        .contiguous()
        .relu_()
        .movedim(3, 1)
    )
