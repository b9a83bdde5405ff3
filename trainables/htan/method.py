"""HTAN: three adversarial games over the foreground and background of an attention module."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainables.htan.attention import Attention, NoAttention, compute_orthogonal_loss
from trainables.htan.settings import HtanSettings
from trainables.method import Batch, Method, Move, Update
from trainables.models.discriminator import (
    Discriminator,
    compute_source_domain_loss,
    compute_target_domain_loss,
    domain_loss,
)
from trainables.models.network import Network
from trainables.self_training import (
    add_regularizers,
    compute_prediction_consistency,
    concatenate_domains,
    list_regularizers,
)


class Htan(Method[HtanSettings]):
    def __init__(self, settings: HtanSettings, network: Network) -> None:
        super().__init__(settings, network)
        self.discriminator = Discriminator(network)
        depth, order = network.depth, settings.order
        self.attention = Attention(depth, order, settings.rank) if order else NoAttention(depth)
        # A CUDA graph's step cannot branch on a setting.
        self.uses_self_training = bool(settings.nu)
        self._regularizers = list_regularizers(settings)

    def pace(self, module: nn.Module) -> tuple[float, float]:
        # Weight decay would drive the high-order terms to zero.
        return (10.0, 0.0) if module is self.attention else super().pace(module)

    def _compute_maps(self, images: Tensor) -> Tensor:
        return self.network.pool(self.network.maps(images))

    def _compute_features(self, attended: Tensor) -> Tensor:
        return self.network.dropout(self.network.embed(attended))

    def features(self, images: Tensor) -> Tensor:
        foreground = self.attention.select_foreground(self._compute_maps(images))
        return self._compute_features(foreground)

    def explain(self, images: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        foreground, background = (
            maps.abs().mean(3) for maps in self.attention(self._compute_maps(images))
        )
        return {"Foreground": (images, foreground), "Background": (images, background)}

    def step(self, batch: Batch, update: Update) -> dict[str, Tensor]:
        maps = self._compute_maps(
            concatenate_domains(batch, self.settings.distort if self.uses_self_training else None)
        )
        run_updates = (
            self._run_alternating_updates
            if self.settings.games == "triple"
            else self._run_joint_update
        )
        return run_updates(maps, batch, update)

    def _compute_task_loss(
        self, embedded: Tensor, features: Tensor, batch: Batch
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return L_y plus our losses, and the terms, from source, target and view foregrounds."""
        settings, network, batch_size = self.settings, self.network, len(batch.source)
        terms = {"cls": F.cross_entropy(network.classify(features[:batch_size]), batch.labels)}
        total, target = terms["cls"], slice(batch_size, 2 * batch_size)
        if self.uses_self_training:
            terms["pc"] = compute_prediction_consistency(
                network, embedded[target], features[2 * batch_size : 3 * batch_size], settings.tau
            )
            total = total + settings.nu * terms["pc"]
        total = add_regularizers(total, terms, self, self._regularizers, batch, features[target])
        return total, terms

    def _run_alternating_updates(
        self, maps: Tensor, batch: Batch, update: Update
    ) -> dict[str, Tensor]:
        """Optimize the three games of eq. 12-13 in turn, with one backbone forward pass."""
        settings, ramp, batch_size = self.settings, batch.ramp, len(batch.source)
        network, attention, discriminator = self.network, self.attention, self.discriminator

        # Game 1: align the foregrounds of the two domains.
        embedded = network.embed(attention.select_foreground(maps))
        features = network.dropout(embedded)
        domains = features[: 2 * batch_size]
        update(Move(domain_loss(discriminator(domains.detach())), [discriminator]))
        task_loss, terms = self._compute_task_loss(embedded, features, batch)
        adversarial_loss = domain_loss(discriminator(domains))
        update(Move(task_loss - settings.alpha * ramp * adversarial_loss, [network, attention]))

        # Game 2: move target-specific information into the background. The discriminator maximizes
        # this term of eq. 12. Minimizing it with a flipped label is equivalent, and is bounded.
        target = maps[batch_size : 2 * batch_size].detach()
        features = self._compute_features(attention(target)[1])
        flipped_loss = compute_source_domain_loss(discriminator(features.detach()))
        update(Move(settings.beta * flipped_loss, [discriminator]))
        background_loss = compute_target_domain_loss(discriminator(features))
        update(Move(settings.beta * ramp * background_loss, [attention]))

        # Game 3: make the foreground and the background orthogonal.
        orthogonal_loss = compute_orthogonal_loss(*attention(target))
        update(Move(settings.orth * ramp * orthogonal_loss, [attention]))
        return terms | {"adv": adversarial_loss, "bg": background_loss, "orth": orthogonal_loss}

    def _run_joint_update(self, maps: Tensor, batch: Batch, update: Update) -> dict[str, Tensor]:
        """Optimize the same losses with one simultaneous update of both sides of eq. 13."""
        settings, batch_size = self.settings, len(batch.source)
        foreground, background = self.attention(maps)
        target = slice(batch_size, 2 * batch_size)
        embedded = self.network.embed(torch.cat([foreground, background[target]]))
        features = self.network.dropout(embedded)
        # Without the view.
        domains = torch.cat([features[: 2 * batch_size], features[-batch_size:]])
        foreground_logits, background_logits = self.discriminator(domains).split(
            [2 * batch_size, batch_size]
        )

        task_loss, terms = self._compute_task_loss(embedded, features, batch)
        adversarial_loss, background_loss = (
            domain_loss(foreground_logits),
            compute_target_domain_loss(background_logits),
        )
        orthogonal_loss = compute_orthogonal_loss(foreground[target], background[target])
        game_loss = (
            settings.beta * background_loss
            + settings.orth * orthogonal_loss
            - settings.alpha * adversarial_loss
        )
        update(
            Move(
                adversarial_loss + settings.beta * compute_source_domain_loss(background_logits),
                [self.discriminator],
            ),
            Move(task_loss + batch.ramp * game_loss, [self.network, self.attention]),
        )
        return terms | {"adv": adversarial_loss, "bg": background_loss, "orth": orthogonal_loss}
