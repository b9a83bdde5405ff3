"""UARN: adversarial adaptation with pseudo-labels, attention consistency and separability."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from trainables.method import Batch, Method, Move, Update
from trainables.models.discriminator import Discriminator, domain_loss
from trainables.models.layers import reverse_gradient
from trainables.models.network import Network
from trainables.self_training import (
    add_regularizers,
    compute_prediction_consistency,
    compute_pseudo_label_loss,
    list_regularizers,
)
from trainables.uarn import losses
from trainables.uarn.settings import UarnSettings
from trainables.uarn.views import VIEWS, CachedView, DistortedView, View


class Uarn(Method[UarnSettings]):
    def __init__(self, settings: UarnSettings, network: Network) -> None:
        super().__init__(settings, network)
        self.discriminator = Discriminator(network)
        # In a CUDA graph the settings are tensors, on which a step cannot branch.
        self.distorts_view, self.uses_self_training = bool(settings.distort), bool(settings.nu)
        self._regularizers = list_regularizers(settings)

    def _create_view(self, batch: Batch) -> View:
        settings = self.settings
        if batch.view is not None:
            return CachedView(settings.transform, batch.view, settings.distort)
        view = VIEWS[settings.transform](batch.target)
        if self.distorts_view:
            return DistortedView(view, settings.distort, self.network.margin)
        return view

    def _compute_maps(self, batch: Batch, view: Tensor) -> Sequence[Tensor]:
        """Return the feature maps of both domains [2B, H, W, C] and of `view` [B, H, W, C]."""
        domains = [batch.source, batch.target]
        if view.shape == batch.target.shape:
            return self.network.maps(torch.cat([*domains, view])).split(2 * len(view))
        maps, view_maps = (
            self.network.maps(torch.cat(domains)),
            self.network.maps(view).movedim(3, 1),
        )
        return maps, F.interpolate(view_maps, maps.shape[1:3], mode="bilinear").movedim(1, 3)

    def step(self, batch: Batch, update: Update) -> dict[str, Tensor]:
        """Minimize eq. 10 plus the losses of self_training.py that are not in the paper."""
        settings, network, batch_size = self.settings, self.network, len(batch.source)
        view = self._create_view(batch)
        maps, view_maps = self._compute_maps(batch, view.images)
        embedded = network.embed(network.pool(maps))
        # Without L_pc, the view's features only indicate the active ReLU units to Grad-CAM.
        with torch.set_grad_enabled(self.uses_self_training):
            view_embedded = network.embed(network.pool(view_maps))
        features = network.dropout(embedded)
        source_logits, logits = network.classify(features).chunk(2)

        probabilities = logits.detach().softmax(1)
        confidence, top_two = probabilities.topk(2)  # eq. 2
        confident = (confidence[:, 0] > settings.tau).float()
        attention, view_attention = network.class_maps(
            torch.cat([maps[batch_size:], view_maps]),
            torch.cat([embedded[batch_size:].detach(), view_embedded]),
        ).chunk(2)
        top1_map, top2_map = attention.take_along_dim(top_two[:, :, None, None], 1).unbind(1)
        overlaps = losses.compute_attention_overlap(
            top1_map, top2_map, settings.alpha, settings.beta
        )
        weights = losses.compute_entropy_weight(probabilities) if settings.weigh_entropy else 1.0
        consistency_mask = confident if settings.threshold_ac else torch.ones_like(confident)
        separability_mask = confident if settings.threshold_as else torch.ones_like(confident)

        reversal = settings.get_builtin("reversal") * batch.ramp
        terms = {
            "cls": F.cross_entropy(source_logits, batch.labels),  # eq. 1
            "p": compute_pseudo_label_loss(logits, top_two[:, 0], confident),  # eq. 3
            "adv": domain_loss(self.discriminator(reverse_gradient(features, reversal))),
            "ac": losses.compute_consistency_loss(
                view.transform_maps(attention), view_attention, consistency_mask
            ),
            "as": losses.compute_separability_loss(overlaps, weights, separability_mask),
        }
        total = terms["cls"] + terms["p"] + terms["adv"]
        total = total + settings.mu * terms["ac"] + settings.lam * terms["as"]
        if self.uses_self_training:
            view_features = network.dropout(view_embedded)
            terms["pc"] = compute_prediction_consistency(
                network, embedded[batch_size:], view_features, settings.tau
            )
            total = total + settings.nu * terms["pc"]
        total = add_regularizers(
            total, terms, self, self._regularizers, batch, features[batch_size:]
        )
        update(Move(total, [network, self.discriminator]))
        return terms

    def explain(self, images: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """Return the class activation maps of the paper's figures 13 and 14."""
        network = self.network
        top_two = self(images).topk(2).indices[:, :, None, None]

        def compute_attention(inputs: Tensor, rank: int) -> tuple[Tensor, Tensor]:
            maps = network.maps(inputs)
            class_maps = network.class_maps(maps, network.embed(network.pool(maps)))
            return inputs, class_maps.take_along_dim(top_two, 1)[:, rank]

        rows = {
            "First class": compute_attention(images, 0),
            "Second class": compute_attention(images, 1),
        }
        rows["First class, flipped"] = compute_attention(images.flip(-1), 0)
        if self.settings.transform == "rotation":
            rows["First class, rotated"] = compute_attention(VIEWS["rotation"](images).images, 0)
        return rows

    def diagnose(self, probabilities: Tensor, labels: Tensor | None) -> dict[str, Tensor]:
        """Return the mask rate and purity (eq. 11-12). Purity is NaN if no image is confident."""
        confidence, predicted = probabilities.max(1)
        confident = confidence > self.settings.tau
        scores = {"mask_rate": confident.double().mean()}
        if labels is not None:
            scores["purity"] = (predicted == labels)[confident].double().mean()
        return scores
