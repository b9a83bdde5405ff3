"""The classification network, split into stages: feature maps, pooled maps, features and logits.

Feature maps are [B, H, W, C], the memory layout of fast convolutions. As [B, C, H, W], every slice
would produce a gradient in the other layout, which costs 10% of a step's time.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainables.models.layers import Dropout
from trainables.settings import Settings


class Network(nn.Module):
    """A backbone and a linear classifier."""

    trunk: nn.Module  # the backbone
    classifier: nn.Linear
    depth: int  # channels of the feature maps
    width: int  # feature dimension
    discriminator_width: int  # hidden dimension of the domain discriminator
    is_launch_bound = False  # so small that kernel launches dominate its time on a GPU
    margin = 0  # pixels at each image border on which no feature map cell is centered
    compiled_backbone: Callable[[Tensor], Tensor] | None = None  # for training's static shapes

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.normalise = settings.normalise
        self.dropout = Dropout(settings.dropout)

    def load_initial_weights(self, local_path: str | None = None) -> None:
        """Load the pretrained weights, if any. `local_path` is a copy of them on this node."""

    def compile_backbone(self) -> None:
        """Set `compiled_backbone` with `torch.compile`."""
        raise NotImplementedError

    def normalize_images(self, images: Tensor) -> Tensor:
        """Normalize images in [0, 1] as the `normalise` setting specifies."""
        return F.instance_norm(images.contiguous()) if self.normalise == "image" else 2 * images - 1

    def run_backbone(self, inputs: Tensor) -> Tensor:
        """Apply the backbone to normalized images. [B, C, H, W] -> [B, depth, h, w]."""
        return self.trunk(inputs)

    def maps(self, images: Tensor) -> Tensor:
        """Return the backbone's feature maps. [B, C, H, W] in [0, 1] -> [B, H, W, depth]."""
        inputs = self.normalize_images(images).contiguous(memory_format=torch.channels_last)
        return self.run_backbone(inputs).movedim(1, 3)

    def pool(self, maps: Tensor) -> Tensor:
        """Return the pooled feature maps. [B, H, W, depth] -> [B, h, w, depth]."""
        return maps

    def embed(self, pooled: Tensor) -> Tensor:
        """Return the features before dropout. [B, h, w, depth] -> [B, width]."""
        raise NotImplementedError

    def features(self, images: Tensor) -> Tensor:
        """Return the features after dropout. [B, C, H, W] in [0, 1] -> [B, width]."""
        return self.dropout(self.embed(self.pool(self.maps(images))))

    def classify(self, features: Tensor) -> Tensor:
        """Return float32 logits. [B, width] -> [B, K]."""
        return self.classifier(features).float()

    def channel_weights(self, maps: Tensor, embedded: Tensor) -> Tensor:
        """Return each channel's weight for each class. -> [K, depth] or [B, K, depth]."""
        raise NotImplementedError

    def class_maps(self, maps: Tensor, embedded: Tensor) -> Tensor:
        """Return the rectified class activation maps (UARN eq. 5).

        [B, H, W, depth], [B, width] -> [B, K, H, W].
        """
        weighted = self.channel_weights(maps, embedded) @ maps.flatten(1, 2).mT
        return weighted.float().relu().unflatten(2, maps.shape[1:3])
