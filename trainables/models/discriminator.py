"""The domain discriminator and its loss."""

import torch.nn.functional as F
from torch import Tensor, nn

from trainables.models.layers import Dropout
from trainables.models.network import Network


class Discriminator(nn.Module):
    """Predicts the logit that features come from the source domain. [B, width] -> [B]."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        width, hidden = network.width, network.discriminator_width
        self.layers = nn.Sequential(
            *(nn.Linear(width, hidden), nn.ReLU(inplace=True), Dropout(0.5)),
            *(nn.Linear(hidden, hidden), nn.ReLU(inplace=True), Dropout(0.5)),
            nn.Linear(hidden, 1),
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features).squeeze(1).float()


def compute_source_domain_loss(logits: Tensor) -> Tensor:
    """Return the binary cross-entropy for the label 'source'. [B] -> []."""
    return -F.logsigmoid(logits).mean()


def compute_target_domain_loss(logits: Tensor) -> Tensor:
    """Return the binary cross-entropy for the label 'target'. [B] -> []."""
    return -F.logsigmoid(-logits).mean()


def domain_loss(logits: Tensor) -> Tensor:
    """Return the domain loss (UARN eq. 4 negated, HTAN L_d). [2B], source first -> []."""
    source, target = logits.chunk(2)
    return compute_source_domain_loss(source) + compute_target_domain_loss(target)
