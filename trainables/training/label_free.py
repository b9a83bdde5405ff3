"""Scores of a model on target images that need none of their labels. See docs/label-free.md."""

import math
from collections.abc import Mapping
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from trainables.config import LabelFreeScoring

NEIGHBOR_COUNT = 10
KMEANS_ITERATIONS = 5
CLASS_COUNT_TOLERANCE = 0.9  # the reference slightly overestimates an imbalanced target's classes
MIN_SOURCE_VALIDATION_SIZE = 50  # a smaller set is padded, so that no error costs more than 2%
VERSION_1_MIN_DIVERSITY = 0.5


def _compute_entropy(probabilities: Tensor) -> Tensor:
    """Return the entropy over ln K, which is 1 for a uniform distribution. [..., K] -> [...]."""
    # Not `entr`, whose CUDA kernel each process would have to compile.
    return -probabilities.xlogy(probabilities).sum(-1) / math.log(probabilities.shape[-1])


def _compute_cluster_agreement(labels: Tensor, features: Tensor, class_count: int) -> Tensor:
    """Return the fraction of images that keep their label when k-means starts from `labels`."""
    clusters = labels
    for _ in range(KMEANS_ITERATIONS):
        sums = features.new_zeros(class_count, features.shape[1]).index_add_(0, clusters, features)
        clusters = (features @ F.normalize(sums).T).argmax(1)
    return (clusters == labels).float().mean()


def _compute_neighbor_agreement(labels: Tensor, features: Tensor) -> Tensor:
    similarities = (features @ features.T).fill_diagonal_(-2)
    neighbors = similarities.topk(max(1, min(NEIGHBOR_COUNT, len(labels) - 1))).indices
    return (labels[neighbors] == labels[:, None]).float().mean()


def compute_components(probabilities: Tensor, features: Tensor) -> dict[str, Tensor]:
    """Return the label-free columns of curves.parquet, each in [0, 1]. [N, K], [N, width]."""
    image_count, class_count = probabilities.shape
    (confidences, labels), features = probabilities.max(1), F.normalize(features)
    frequencies = labels.bincount(minlength=class_count) / image_count
    confident_labels = labels[confidences >= confidences.median()]
    confident_frequencies = confident_labels.bincount(minlength=class_count) / len(confident_labels)
    uncertainty = _compute_entropy(probabilities).mean()
    agreement, chance = _compute_neighbor_agreement(labels, features), frequencies.square().sum()
    nuclear_norm = torch.linalg.svdvals(probabilities).sum()
    return {
        "certainty": 1 - uncertainty,
        "diversity": _compute_entropy(frequencies),
        "confident_diversity": _compute_entropy(confident_frequencies),
        "information": _compute_entropy(probabilities.mean(0)) - uncertainty,
        "nuclear_norm": nuclear_norm / math.sqrt(image_count * class_count),
        "cluster_agreement": _compute_cluster_agreement(labels, features, class_count),
        "neighbour_agreement": agreement,
        "neighbour_kappa": ((agreement - chance) / (1 - chance).clamp(min=1e-6)).clamp(min=0),
    }


def compute_frozen_components(
    probabilities: Tensor, frozen_features: Tensor, class_means: Tensor
) -> dict[str, Tensor]:
    """Return the components of a model on cached features, which its training cannot rearrange.

    [N, K], [N, depth], [K, depth] (the centered means of the source's classes).
    """
    features = F.normalize(frozen_features - frozen_features.mean(0))
    prototypes = F.normalize(class_means)[probabilities.argmax(1)]
    similarity = (features * prototypes).sum(1).mean().clamp(min=0)
    return compute_components(probabilities, features) | {"prototype_similarity": similarity}


def compute_class_count_penalty(diversity: float, reference: float, class_count: int) -> float:
    """Return a factor in (0, 1] for a model whose `diversity` may be below the `reference` one.

    Self-training raises neighbor agreement by merging classes. So the factor falls in proportion as
    the effective number of predicted classes, exp(entropy), falls below that of the reference.
    """
    return min(1, class_count ** (diversity - reference) / CLASS_COUNT_TOLERANCE)


def compute_score(
    components: Mapping[str, float],
    class_count: int,
    scoring: LabelFreeScoring,
    source_validation_size: int = MIN_SOURCE_VALIDATION_SIZE,
) -> float:
    """Return the `label_free` score, in [0, 1], from `compute_components` and `source_accuracy`."""
    if scoring.version == 1:
        names = components.keys() & {"source_accuracy", "neighbour_agreement"}
        penalty = min(1, components["diversity"] / VERSION_1_MIN_DIVERSITY)
        return penalty * fmean(components[name] for name in names)
    reference = scoring.reference_diversity
    penalty = compute_class_count_penalty(components["diversity"], reference, class_count)
    source_weight = min(1, source_validation_size / MIN_SOURCE_VALIDATION_SIZE)
    source_error = source_weight * (1 - components.get("source_accuracy", 1))
    similarity = math.sqrt(components.get("prototype_similarity", 1))
    return penalty * components["neighbour_kappa"] * (1 - source_error) * similarity
