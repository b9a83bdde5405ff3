"""A method of your own: DANN, plus entropy minimisation on the target (Grandvalet and Bengio).

In a checkout: python tuner/run.py examples.entropy:Entropy
"""

from typing import Annotated

import torch
import torch.nn.functional as F

from trainables.method import Method, Move
from trainables.models.discriminator import Discriminator, domain_loss
from trainables.models.layers import reverse_gradient
from trainables.settings import Rule, Settings


class EntropySettings(Settings):
    weight: Annotated[float, Rule(float, "weight of the target's entropy", least=0)] = 0.1

    ranges = {"weight": {"low": 0.01, "high": 1, "log": True}}  # noqa: RUF012


class Entropy(Method[EntropySettings]):
    def __init__(self, settings, network):
        super().__init__(settings, network)
        self.discriminator = Discriminator(network)

    def step(self, batch, update):
        features = self.network.features(torch.cat([batch.source, batch.target]))
        source, target = self.network.classify(features).chunk(2)
        cls = F.cross_entropy(source, batch.labels)
        adv = domain_loss(self.discriminator(reverse_gradient(features, batch.ramp)))
        entropy = -(target.softmax(1) * target.log_softmax(1)).sum(1).mean()
        total = cls + adv + self.settings.weight * batch.ramp * entropy
        update(Move(total, [self.network, self.discriminator]))
        return {"cls": cls, "adv": adv, "entropy": entropy}
