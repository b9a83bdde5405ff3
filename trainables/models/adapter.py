"""The network of the frozen recipe: a linear residual adapter and a cosine classifier."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainables.features.feature_sets import FeatureSets
from trainables.features.spec import ExtractorSpec
from trainables.models.network import Network
from trainables.settings import Settings


class AdapterNetwork(Network):
    """Takes standardized features, or images once `attach_backbone` has been called.

    Args:
        settings: The method's settings. `bottleneck` is the rank of the adapter.
        class_count: The number of classes.
        features: The standardized training features. If None, the caller loads a state dict.
    """

    discriminator_width = 64
    center: Tensor
    deviation: Tensor

    def __init__(self, settings: Settings, class_count: int, features: FeatureSets | None) -> None:
        super().__init__(settings)
        self.spec, self.trunk = ExtractorSpec.from_settings(settings), nn.Identity()
        depth = len(features.source_mean) if features else self.attach_backbone().depth
        self.depth = self.width = depth
        self.logit_scale = 1 / (settings.get_builtin("temperature") * math.sqrt(depth))
        self.register_buffer("center", torch.zeros(depth))
        self.register_buffer("deviation", torch.ones(()))
        # The adapter starts as the identity, and the classifier as a nearest-class-mean classifier.
        down = torch.randn(settings.bottleneck, depth) / math.sqrt(3 * depth)
        self.adapter = nn.ParameterDict({"down": down, "up": torch.zeros(depth, len(down))})
        self.classifier = nn.Linear(depth, class_count, bias=False)
        if features:
            self.center.copy_(torch.tensor(features.sets["target"].center))
            self.deviation.fill_(features.deviation)
            self.classifier.weight.data = F.normalize(torch.tensor(features.class_means))

    def attach_backbone(self) -> Network:
        """Add the feature extractor without its weights. Training does not need it."""
        from trainables.features.extractor import FeatureExtractor  # timm takes a second to import

        self.trunk = extractor = FeatureExtractor(self.spec)
        return extractor

    def maps(self, images: Tensor) -> Tensor:
        if images.shape[1] == self.depth:
            return images.movedim(1, 3)
        return (self.trunk(images) - self.center) / self.deviation

    def embed(self, pooled: Tensor) -> Tensor:
        mean = pooled.mean((1, 2))
        adapted = torch.addmm(mean, mean @ self.adapter["down"].T, self.adapter["up"].T)
        return F.rms_norm(adapted, [self.depth], eps=1e-6)

    def _get_class_weights(self) -> Tensor:
        return F.normalize(self.classifier.weight) * self.logit_scale

    def classify(self, features: Tensor) -> Tensor:
        return (features @ self._get_class_weights().T).float()

    def channel_weights(self, maps: Tensor, embedded: Tensor) -> Tensor:
        """Return the CAM weights. A map's mean is its logit, up to one factor for each image."""
        weights = self._get_class_weights()
        return torch.addmm(weights, weights @ self.adapter["up"], self.adapter["down"])
