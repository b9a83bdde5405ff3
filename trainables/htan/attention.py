"""Hybrid high-order attention, and the orthogonal loss between foreground and background."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def compute_monomials(factors: Tensor) -> Tensor:
    """Return z_r = z_(r-1) * factor_r (eq. 6). [..., order, rank] -> [..., order * rank]."""
    # The backward pass of cumprod would synchronize with the device to check for zeros.
    terms: list[Tensor] = []
    for factor in factors.unbind(-2):
        terms.append(terms[-1] * factor if terms else factor)
    return torch.cat(terms, -1)


class BaseAttention(nn.Module):
    """Splits feature maps into a foreground and a background."""

    def compute_mask(self, maps: Tensor) -> Tensor:
        """Return the mask M in [0, 1] (eq. 8-9), which broadcasts to `maps` [B, H, W, C]."""
        raise NotImplementedError

    def select_foreground(self, maps: Tensor) -> Tensor:
        """Return the first result of `forward`, without computing the second."""
        return maps * (2 * self.compute_mask(maps))

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Return foreground and background (eq. 10), doubled so that M = 1/2 keeps the scale."""
        mask = self.compute_mask(maps)
        return maps * (2 * mask), maps * (2 - 2 * mask)


class NoAttention(BaseAttention):
    """Order 0: a channel mask that is independent of the image, but still yields a background."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(depth))

    def compute_mask(self, maps: Tensor) -> Tensor:
        return self.bias.sigmoid().to(maps.dtype)


class Attention(BaseAttention):
    """Channel attention, then spatial attention by a low-rank polynomial of degree `order`."""

    def __init__(self, depth: int, order: int, rank: int) -> None:
        super().__init__()
        self.order, self.rank = order, rank
        self.channel = nn.Sequential(
            nn.Linear(depth, depth // 4), nn.ReLU(), nn.Linear(depth // 4, depth)
        )
        self.project = nn.Linear(depth, order * rank)  # every U_r and b_r
        self.weigh = nn.Linear(order * rank, 1)  # every A_r
        # Later factors start near tanh(1), so that a product of many does not vanish.
        with torch.no_grad():
            self.project.weight.normal_(std=depth**-0.5)[rank:] *= 0.5
            self.project.bias.fill_(1)[:rank] = 0

    def compute_terms(self, maps: Tensor) -> Tensor:
        """Return each z_r of the channel-gated maps (eq. 1-2). -> [B, H, W, order * rank]."""
        gate = self.channel(maps.mean((1, 2)) + maps.amax((1, 2))).sigmoid()
        gated = F.rms_norm(maps * gate[:, None, None], maps.shape[-1:], eps=1e-6)
        return compute_monomials(self.project(gated).tanh().unflatten(-1, (self.order, self.rank)))

    def compute_mask(self, maps: Tensor) -> Tensor:
        return self.weigh(self.compute_terms(maps)).sigmoid()


def compute_orthogonal_loss(foreground: Tensor, background: Tensor) -> Tensor:
    """Return the orthogonal loss (eq. 10) as a cosine similarity. [B, ...], [B, ...] -> [].

    The unnormalized inner product would be minimized by features that are all zero.
    """
    return F.cosine_similarity(foreground.float().flatten(1), background.float().flatten(1)).mean()
