"""Each loss is compared with a loop implementation of its equation."""

import itertools
import math

import pytest
import torch

from trainables import self_training
from trainables.htan.attention import Attention, compute_monomials, compute_orthogonal_loss
from trainables.models.discriminator import domain_loss
from trainables.self_training import compute_pseudo_label_loss
from trainables.uarn import losses

N, K, H, W = 6, 4, 3, 5
CELLS = list(itertools.product(range(H), range(W)))
CONFIDENT = torch.tensor([1.0, 0, 1, 1, 0, 1])


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def approximate(expected):
    return pytest.approx(float(expected), rel=1e-4)


def test_pseudo_label_loss_matches_equation_3():
    logits = torch.randn(N, K)
    expected = sum(-logits[i].softmax(0).max().log() for i in range(N) if CONFIDENT[i]) / N
    assert compute_pseudo_label_loss(logits, logits.argmax(1), CONFIDENT).item() == approximate(
        expected
    )


def test_domain_loss_matches_equation_4_negated():
    logits = torch.randn(2 * N)
    d = logits.sigmoid()
    expected = sum(d[i].log() for i in range(N)) / N + sum((1 - x).log() for x in d[N:]) / N
    assert domain_loss(logits).item() == approximate(-expected)


def test_consistency_matches_equation_6():
    a, b = torch.rand(2, N, K, H, W)
    expected = sum(
        math.sqrt(sum((a[i, k, h, w] - b[i, k, h, w]) ** 2 for h, w in CELLS))
        for i in range(N)
        for k in range(K)
        if CONFIDENT[i]
    ) / (N * K * H * W)
    assert losses.compute_consistency_loss(a, b, CONFIDENT).item() == approximate(expected)


def test_separability_matches_equations_7_to_9():
    top1_maps, top2_maps = torch.randn(2, N, H, W).relu()
    probabilities = torch.randn(N, K).softmax(1)
    expected = 0
    for i in filter(lambda i: CONFIDENT[i], range(N)):
        a, b = top1_maps[i], top2_maps[i]
        intersection = sum(
            min(a[c], b[c]) / (1 + math.exp(-7 * (a[c] - 0.4 * a.max()))) for c in CELLS
        )
        entropy = -sum(p * math.log(p) for p in probabilities[i])
        expected += (
            (1 + math.exp(-entropy)) * 2 * intersection / sum(a[c] + b[c] for c in CELLS) / N
        )
    overlaps = losses.compute_attention_overlap(top1_maps, top2_maps, alpha=7, beta=0.4)
    weights = losses.compute_entropy_weight(probabilities)
    assert losses.compute_separability_loss(overlaps, weights, CONFIDENT).item() == approximate(
        expected
    )


def test_empty_maps_and_certain_predictions_have_finite_gradients():
    maps = torch.zeros(N, K, H, W, requires_grad=True)
    overlaps = losses.compute_attention_overlap(maps[:, 0], maps[:, 1], 100, 0.55)
    loss = losses.compute_separability_loss(
        overlaps, losses.compute_entropy_weight(torch.eye(N)[:, :K]), CONFIDENT
    )
    loss = loss + losses.compute_consistency_loss(maps, torch.zeros_like(maps), CONFIDENT)
    loss.backward()
    assert loss == 0
    assert maps.grad.isfinite().all()


def test_orthogonal_loss_matches_equation_10_normalized():
    foreground, background = torch.rand(2, N, H, W, K)
    expected = sum(
        (f * b).sum() / (f.norm() * b.norm()) for f, b in zip(foreground, background, strict=True)
    )
    assert compute_orthogonal_loss(foreground, background).item() == approximate(expected / N)


def test_recurrence_matches_the_tensor_form_of_equation_3():
    order, rank, depth = 4, 2, 3
    f, u, a = torch.randn(depth), torch.randn(order, rank, depth), torch.randn(order, rank)
    expected = 0
    for r in range(order):
        for index in itertools.product(range(depth), repeat=r + 1):
            w = sum(a[r, d] * math.prod(u[s, d, c] for s, c in enumerate(index)) for d in (0, 1))
            expected += w * math.prod(f[c] for c in index)
    assert (compute_monomials(u @ f) @ a.flatten()).item() == approximate(expected)


@pytest.mark.parametrize("scale", [1e-2, 1, 1e4])
def test_high_orders_neither_vanish_nor_overflow_in_bfloat16(scale):
    maps = (scale * torch.randn(16, 4, 4, 50).relu()).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        terms = Attention(50, order=8, rank=16).compute_terms(maps)
    std_by_order = terms.float().view(-1, 8, 16).std((0, 2))
    assert std_by_order.max() <= 1
    assert std_by_order.min() > std_by_order[0] / 20


def test_class_confusion_matches_the_row_normalized_confusion_matrix():
    logits = 3 * torch.randn(N, K)
    probabilities = (logits / 2.5).softmax(1)
    weights = [1 + math.exp((row * row.log()).sum()) for row in probabilities]
    matrix = sum(weights[i] * probabilities[i].outer(probabilities[i]) for i in range(N))
    matrix = matrix / matrix.sum(1, keepdim=True)
    expected = (matrix.sum() - matrix.trace()) / K
    assert self_training.compute_class_confusion(logits).item() == approximate(expected)


def test_marginal_divergence_is_zero_for_balanced_and_ln_k_for_collapsed_predictions():
    logits = 200 * torch.eye(K)
    assert self_training.compute_marginal_divergence(logits).item() == pytest.approx(0, abs=1e-6)
    assert self_training.compute_marginal_divergence(logits[:1]).item() == approximate(math.log(K))


def test_neighbor_disagreement_counts_the_pairs_with_different_classes():
    logits = 200 * torch.eye(K)
    loss = self_training.compute_neighbor_disagreement(logits, logits[[0, 1, 2, 0]])
    assert loss.item() == approximate(1 / K)
