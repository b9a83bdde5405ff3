"""The training steps of the baselines."""

import torch.nn.functional as F
from torch import Tensor

from trainables.baselines.settings import DannSettings, SourceOnlySettings
from trainables.method import Batch, Method, Move, Update
from trainables.models.discriminator import Discriminator, domain_loss
from trainables.models.layers import reverse_gradient
from trainables.models.network import Network
from trainables.self_training import (
    add_regularizers,
    compute_prediction_consistency,
    concatenate_domains,
    list_regularizers,
)


class SourceOnly(Method[SourceOnlySettings]):
    """Supervised training on the source domain, without adaptation."""

    def step(self, batch: Batch, update: Update) -> dict[str, Tensor]:
        loss = F.cross_entropy(self(batch.source), batch.labels)
        update(Move(loss, [self.network]))
        return {"cls": loss}


class Dann(Method[DannSettings]):
    """Domain-adversarial training with gradient reversal, and optional self-training."""

    def __init__(self, settings: DannSettings, network: Network) -> None:
        super().__init__(settings, network)
        self.discriminator = Discriminator(network)
        # A CUDA graph's step cannot branch on a setting.
        self.uses_self_training = bool(settings.nu)
        self._regularizers = list_regularizers(settings)

    def step(self, batch: Batch, update: Update) -> dict[str, Tensor]:
        settings, network, batch_size = self.settings, self.network, len(batch.source)
        images = concatenate_domains(batch, settings.distort if self.uses_self_training else None)
        embedded = network.embed(network.pool(network.maps(images)))
        features = network.dropout(embedded)
        reversed_features = reverse_gradient(
            features[: 2 * batch_size], settings.alpha * batch.ramp
        )
        terms = {
            "cls": F.cross_entropy(network.classify(features[:batch_size]), batch.labels),
            "adv": domain_loss(self.discriminator(reversed_features)),
        }
        total = terms["cls"] + terms["adv"]
        if self.uses_self_training:
            terms["pc"] = compute_prediction_consistency(
                network,
                embedded[batch_size : 2 * batch_size],
                features[2 * batch_size :],
                settings.tau,
            )
            total = total + settings.nu * terms["pc"]
        target_features = features[batch_size : 2 * batch_size]
        total = add_regularizers(total, terms, self, self._regularizers, batch, target_features)
        update(Move(total, [network, self.discriminator]))
        return terms
