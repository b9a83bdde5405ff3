"""Unoptimized training steps: one pass per domain, Grad-CAM by autograd, and `torch.optim.SGD`.

They copy a method's layers, and share no computation with it except the random affine warp.
"""

import copy
import math

import torch
import torch.nn.functional as F
from torchvision.transforms.functional import InterpolationMode, rotate

from trainables.data.augment import apply_affine, sample_affine_matrices


def compute_bce(logits, label):
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))


class ReferenceMethod:
    def __init__(self, method):
        self.method, self.settings = copy.deepcopy(method), method.settings
        self.network = self.method.network
        self.optimizers = {}
        for name, module in self.method.named_children():
            lr_multiplier, weight_decay = (
                (10, 0) if name == "attention" else (1, self.settings.weight_decay)
            )
            self.optimizers[name] = torch.optim.SGD(
                module.parameters(),
                self.settings.lr * lr_multiplier,
                momentum=0.9,
                weight_decay=weight_decay,
                nesterov=self.settings.nesterov,
            )

    def update_modules(self, **losses):
        """Compute each named module's gradient from its own loss, then update all of them."""
        for name, loss in losses.items():
            weights = list(getattr(self.method, name).parameters())
            gradients = torch.autograd.grad(loss, weights, retain_graph=True, allow_unused=True)
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.grad = gradient
        for name in losses:
            self.optimizers[name].step()

    def compute_maps(self, images):
        return self.network.trunk((images - 0.5) / 0.5)

    def embed(self, pooled):
        return F.relu(self.network.hidden(pooled.permute(0, 2, 3, 1).flatten(1)))

    def compute_features(self, images):
        return self.embed(self.network.pooling(self.compute_maps(images)))

    def compute_domain_loss(self, source, target):
        discriminator = self.method.discriminator.layers
        return compute_bce(discriminator(source), 1) + compute_bce(discriminator(target), 0)

    def compute_grad_cam(self, maps):
        leaf = maps.detach().requires_grad_()
        logits = self.network.classifier(self.embed(self.network.pooling(leaf)))
        cams = []
        for score in logits.sum(0):
            (gradient,) = torch.autograd.grad(score, leaf, retain_graph=True)
            cams.append((gradient.mean((2, 3), keepdim=True) * maps).sum(1).relu())
        return torch.stack(cams, 1)

    def step_source_only(self, batch):
        logits = self.network.classifier(self.compute_features(batch.source))
        self.update_modules(network=F.cross_entropy(logits, batch.labels))

    def compute_self_training_loss(self, target, compute_features):
        if not self.settings.nu:
            return 0
        view = apply_affine(target, sample_affine_matrices(target, self.settings.distort, None))
        confidence, labels = self.network.classifier(compute_features(target)).softmax(1).max(1)
        confident = confidence > self.settings.tau
        self.confident_count = confident.sum()
        logits = self.network.classifier(compute_features(view[confident]))
        return (
            self.settings.nu
            * F.cross_entropy(logits, labels[confident], reduction="sum")
            / len(target)
        )

    def step_dann(self, batch):
        # First, to draw random numbers in the same order as the method.
        consistency = self.compute_self_training_loss(batch.target, self.compute_features)
        source = self.compute_features(batch.source)
        domain_loss = self.compute_domain_loss(source, self.compute_features(batch.target))
        loss = F.cross_entropy(self.network.classifier(source), batch.labels) + consistency
        self.update_modules(
            network=loss - self.settings.alpha * batch.ramp * domain_loss, discriminator=domain_loss
        )

    def _compute_attention_pair(self, target, cams):
        if self.settings.transform == "flip":
            return cams.flip(3), self.compute_grad_cam(self.compute_maps(target.flip(3)))
        if self.settings.transform == "scale":
            small = self.compute_maps(F.interpolate(target, size=24, mode="bilinear"))
            return cams, self.compute_grad_cam(F.interpolate(small, size=8, mode="bilinear"))

        def rotate_batch(images):
            pairs = zip(images, angles.tolist(), strict=True)
            bilinear = InterpolationMode.BILINEAR
            return torch.stack([rotate(x, math.degrees(angle), bilinear) for x, angle in pairs])

        angles = torch.empty(len(target)).uniform_(-math.radians(10), math.radians(10))
        padded = F.pad(cams, (2, 2, 2, 2), mode="replicate")
        return rotate_batch(padded)[:, :, 2:-2, 2:-2], self.compute_grad_cam(
            self.compute_maps(rotate_batch(target))
        )

    def step_uarn(self, batch):
        settings, batch_size = self.settings, len(batch.target)
        source, target = self.compute_features(batch.source), self.compute_features(batch.target)
        logits, cams = (
            self.network.classifier(target),
            self.compute_grad_cam(self.compute_maps(batch.target)),
        )
        transformed_cams, view_cams = self._compute_attention_pair(batch.target, cams)
        loss = F.cross_entropy(self.network.classifier(source), batch.labels)
        self.confident_count = 0
        for i, p in enumerate(logits.detach().softmax(1)):
            top1, top2 = p.argsort(descending=True)[:2]
            if confident := p.max() > settings.tau:
                self.confident_count += 1
                loss = loss - logits[i].log_softmax(0)[top1] / batch_size
            if confident or not settings.threshold_as:
                a, b = cams[i, top1], cams[i, top2]
                mask = torch.sigmoid(settings.alpha * (a - settings.beta * a.max()))
                overlap = 2 * (torch.min(a, b) * mask).sum() / ((a + b).sum() + 1e-6)
                weight = 1 + (p * p.log()).sum().exp() if settings.weigh_entropy else 1
                loss = loss + settings.lam * weight * overlap / batch_size
            if confident or not settings.threshold_ac:
                distance = sum(
                    difference.norm() for difference in transformed_cams[i] - view_cams[i]
                )
                loss = loss + settings.mu * distance / cams.numel()
            if settings.nu and confident:
                flipped = self.network.classifier(
                    self.compute_features(batch.target[i, None].flip(3))
                )
                loss = loss - settings.nu * flipped[0].log_softmax(0)[top1] / batch_size
        domain_loss = self.compute_domain_loss(source, target)
        self.update_modules(network=loss - batch.ramp * domain_loss, discriminator=domain_loss)

    def apply_attention(self, maps):
        attention, rank = self.method.attention, self.settings.rank
        if self.settings.order == 0:
            mask = attention.bias.sigmoid()[:, None, None]
            return 2 * maps * mask, 2 * maps * (1 - mask)
        pooled = F.adaptive_avg_pool2d(maps, 1) + F.adaptive_max_pool2d(maps, 1)
        x = maps * attention.channel(pooled.flatten(1)).sigmoid()[:, :, None, None]
        x = x / (x.square().mean(1, keepdim=True) + 1e-6).sqrt()
        z, m = 1, attention.weigh.bias
        for r in range(self.settings.order):
            rows = slice(r * rank, (r + 1) * rank)
            u, b = attention.project.weight[rows, :, None, None], attention.project.bias[rows]
            z = z * F.conv2d(x, u, b).tanh()
            m = m + F.conv2d(z, attention.weigh.weight[:, rows, None, None])
        return 2 * maps * m.sigmoid(), 2 * maps * (1 - m.sigmoid())

    def step_htan(self, batch):
        settings, ramp, discriminator = self.settings, batch.ramp, self.method.discriminator.layers
        maps = [
            self.network.pooling(self.compute_maps(images))
            for images in (batch.source, batch.target)
        ]

        def embed_foreground(images):
            return self.embed(
                self.apply_attention(self.network.pooling(self.compute_maps(images)))[0]
            )

        consistency = self.compute_self_training_loss(batch.target, embed_foreground)

        def compute_foreground_losses():
            source, target = (self.embed(self.apply_attention(m)[0]) for m in maps)
            task_loss = F.cross_entropy(self.network.classifier(source), batch.labels)
            return task_loss + consistency, self.compute_domain_loss(source, target)

        def compute_background_loss(label):
            return settings.beta * compute_bce(
                discriminator(self.embed(self.apply_attention(maps[1])[1])), label
            )

        def compute_orthogonal_loss():
            foreground, background = (output.flatten(1) for output in self.apply_attention(maps[1]))
            return (
                settings.orth
                * (
                    (foreground * background).sum(1)
                    / foreground.norm(dim=1)
                    / background.norm(dim=1)
                ).mean()
            )

        if settings.games == "joint":
            task_loss, domain_loss = compute_foreground_losses()
            loss = task_loss + ramp * (
                compute_background_loss(0)
                + compute_orthogonal_loss()
                - settings.alpha * domain_loss
            )
            self.update_modules(
                discriminator=domain_loss + compute_background_loss(1), network=loss, attention=loss
            )
            return
        self.update_modules(discriminator=compute_foreground_losses()[1])
        task_loss, domain_loss = compute_foreground_losses()
        loss = task_loss - settings.alpha * ramp * domain_loss
        self.update_modules(network=loss, attention=loss)
        maps[1] = maps[1].detach()
        self.update_modules(discriminator=compute_background_loss(1))
        self.update_modules(attention=ramp * compute_background_loss(0))
        self.update_modules(attention=ramp * compute_orthogonal_loss())
