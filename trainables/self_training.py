"""Self-training losses. Except for UARN's pseudo-label loss, they are not in the papers.

L_pc trains on an augmented view with the original's pseudo-label.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from trainables.data.augment import apply_affine, sample_affine_matrices
from trainables.features.batches import add_noise
from trainables.method import Batch, Method
from trainables.models.network import Network
from trainables.settings import Settings
from trainables.uarn.losses import compute_entropy_weight

CONFUSION_TEMPERATURE = 2.5  # as in its paper
EPSILON = 1e-8
# The name of each regularizer's loss term, by the setting that weights it.
REGULARIZER_TERMS = {
    "class_confusion": "mcc",
    "marginal_entropy": "me",
    "neighbor_consistency": "nc",
}


def compute_pseudo_label_loss(logits: Tensor, pseudo_labels: Tensor, confident: Tensor) -> Tensor:
    """Return the confidence-masked cross-entropy (UARN eq. 3). [B, K], [B], [B] -> []."""
    return (confident * F.cross_entropy(logits, pseudo_labels, reduction="none")).mean()


def compute_prediction_consistency(
    network: Network, embedded: Tensor, view_features: Tensor, tau: float | Tensor
) -> Tensor:
    """Return the prediction consistency loss L_pc. [B, width], [B, width] -> [].

    As in FixMatch, the pseudo-labels come from `embedded`, the features without dropout.
    """
    confidence, labels = network.classify(embedded).detach().softmax(1).max(1)
    return compute_pseudo_label_loss(
        network.classify(view_features), labels, (confidence > tau).float()
    )


def concatenate_domains(batch: Batch, distort: float | Tensor | None) -> Tensor:
    """Concatenate the source, the target and, unless `distort` is None, an augmented target."""
    images = [batch.source, batch.target]
    if distort is not None and batch.is_cached:
        images.append(add_noise(batch.target, float(distort)))
    elif distort is not None:
        images.append(
            apply_affine(batch.target, sample_affine_matrices(batch.target, distort, None))
        )
    return torch.cat(images)


def compute_class_confusion(logits: Tensor) -> Tensor:
    """Return the minimum class confusion loss (Jin et al. 2020), in [0, 1]. [B, K] -> []."""
    probabilities = (logits / CONFUSION_TEMPERATURE).softmax(1)
    weighted = probabilities * compute_entropy_weight(probabilities.detach())[:, None]
    # The diagonal of the confusion matrix, divided by its row sums.
    return 1 - ((weighted * probabilities).sum(0) / (weighted.sum(0) + EPSILON)).mean()


def compute_marginal_divergence(logits: Tensor) -> Tensor:
    """Return ln K minus the entropy of the batch's mean prediction. [B, K] -> []."""
    marginal = logits.softmax(1).mean(0)
    return (marginal * (marginal * len(marginal) + EPSILON).log()).sum()


def compute_neighbor_disagreement(logits: Tensor, neighbor_logits: Tensor) -> Tensor:
    """Return the probability that an image and its neighbor differ in class. [B, K] twice -> []."""
    return 1 - (logits.softmax(1) * neighbor_logits.softmax(1)).sum(1).mean()


def list_regularizers(settings: Settings) -> list[str]:
    """Return the settings of the enabled regularizers, on which a step cannot branch."""
    return [name for name in REGULARIZER_TERMS if settings.get_builtin(name)]


def add_regularizers(
    total: Tensor,
    terms: dict[str, Tensor],
    method: Method,
    names: Sequence[str],
    batch: Batch,
    target_features: Tensor,
) -> Tensor:
    """Return `total` plus the weighted regularizers `names`, and add each one to `terms`."""
    if not names:
        return total
    logits = method.network.classify(target_features)
    for name in names:
        if name == "neighbor_consistency":
            with torch.no_grad():
                neighbor_logits = method(batch.neighbors)
            loss = compute_neighbor_disagreement(logits, neighbor_logits)
        elif name == "class_confusion":
            loss = compute_class_confusion(logits)
        else:
            loss = compute_marginal_divergence(logits)
        terms[REGULARIZER_TERMS[name]] = loss
        total = total + method.settings.get_builtin(name) * loss
    return total
