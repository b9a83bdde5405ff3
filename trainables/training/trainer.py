"""One run's model, optimizer and batch samplers: the training step, its state and evaluation."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainables.config import Config
from trainables.data.batches import (
    BatchSampler,
    ImageCache,
    IndexSampler,
    convert_channels,
    get_training_images,
    to_device,
)
from trainables.data.splits import DataSplits, LabeledImages
from trainables.features.batches import FeatureSampler
from trainables.features.extraction import load_run_features
from trainables.method import Batch
from trainables.models.predictor import Predictor
from trainables.training import devices, label_free
from trainables.training.optimizer import Optimizer
from trainables.training.random_state import RandomState

MAX_LOSS_TERMS = 32


class Evaluation(NamedTuple):
    scores: dict[str, float]
    correct_mask: Tensor | None = None  # bool [N], for the validation set
    predictions: Tensor | None = None  # int16 [N], for `DataSplits.sample_target_images`


class Trainer:
    """One training run. It owns its random state, so other trainers cannot affect its results.

    Args:
        config: The method, hyperparameters, step count and seed.
        data: The training, validation and test sets.
        device: Defaults to a GPU if there is a usable one.
        image_cache: Shares the uploaded training images with other trainers.

    Attributes:
        inputs: `data`, with cached features instead of the images in the frozen recipe.
    """

    def __init__(
        self,
        config: Config,
        data: DataSplits,
        device: torch.device | None = None,
        image_cache: ImageCache | None = None,
    ) -> None:
        self.config, self.data = config, data
        self.device = device = device or devices.select_device()
        self.image_cache = {} if image_cache is None else image_cache
        devices.disable_malloc_trim()
        model_seed, source_seed, target_seed = map(
            int, np.random.SeedSequence(config.seed).generate_state(3)
        )
        self.random_state = RandomState(model_seed, device)
        self.features = load_run_features(config, data)
        self.inputs = data.replace_images(self.features.sets) if self.features else data
        with self.random_state.activate():
            self.model = Predictor(
                config, data.channels, len(data.classes), device, data, self.features
            )
        self.method, self.settings = self.model.method, self.model.settings
        self.optimizer = Optimizer(self.method)
        labels = torch.tensor(data.source.labels)
        sample_weights = 1 / labels.bincount()[labels] if self.settings.balance else None
        sampler: Callable[..., IndexSampler] = FeatureSampler if self.features else BatchSampler
        source, target = get_training_images(device, self.inputs, self.image_cache)
        self.source = sampler(source, self.settings, source_seed, device, sample_weights)
        self.target = sampler(target, self.settings, target_seed, device, is_target=True)
        self.labels, self.ramp = labels.to(device), torch.zeros((), device=device)
        self.step = self.summed_steps = 0  # all completed steps, and those in `loss_sums`
        self.loss_sums, self.loss_names = torch.zeros(MAX_LOSS_TERMS, device=device), list[str]()
        self.warning: str | None = None  # why acceleration failed

    def get_generators(self) -> list[torch.Generator]:
        """Return the generators in checkpoint order, starting with the one for dropout."""
        return [
            self.random_state.generators[-1],
            *(self.source.shuffle_generator, self.source.augment_generator),
            *(self.target.shuffle_generator, self.target.augment_generator),
        ]

    def _get_learned_tensors(self) -> list[Tensor]:
        return [*self.method.state_dict().values(), *self.optimizer.get_state_tensors()]

    def state_dict(self) -> dict[str, Tensor]:
        """Return all that the next step depends on. The keys are the checkpoint format.

        The ramp and the learning rate are functions of `step`.
        """
        tensors, generators = enumerate(self._get_learned_tensors()), self.get_generators()
        return {
            **{f"learnt.{index}": tensor for index, tensor in tensors},
            **{f"random.{index}": rng.get_state() for index, rng in enumerate(generators)},
            "source": self.source.pending_indices,
            "target": self.target.pending_indices,
            "counts": torch.tensor([self.step, self.summed_steps]),
            "totals": self.loss_sums,
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Restore `state` in place, so that a captured CUDA graph remains valid."""
        for index, tensor in enumerate(self._get_learned_tensors()):
            tensor.copy_(state[f"learnt.{index}"])
        for index, generator in enumerate(self.get_generators()):
            generator.set_state(state[f"random.{index}"])
        for sampler, indices in ((self.source, state["source"]), (self.target, state["target"])):
            sampler.pending_indices = indices.to(sampler.pending_indices.device)
        self.step, self.summed_steps = state["counts"].tolist()
        self.loss_sums.copy_(state["totals"])

    def prepare_step(self, step: int) -> None:
        """Write the learning rate, the ramp and the batch indices of `step` into their tensors."""
        progress, is_poly = step / self.config.steps, self.settings.schedule == "poly"
        lr_factor = (1 - progress) ** 0.9 if is_poly else (1 + 0.001 * step) ** -0.75
        self.optimizer.lr.fill_(self.settings.lr * lr_factor)
        self.ramp.fill_(math.tanh(5 * progress))
        self.source.select_next_indices()
        self.target.select_next_indices()

    def get_batch(self) -> Batch:
        """Return the augmented batch that `prepare_step` selected."""
        source, target = self.source.get_augmented_batch(), self.target.get_augmented_batch()
        labels = self.labels[self.source.indices]
        if not (self.features and isinstance(self.target, FeatureSampler)):
            source, target = (convert_channels(x, self.model.channels) for x in (source, target))
            return Batch(source, labels, target, self.ramp)
        view = neighbors = None
        if transform := self.settings.get_target_view():
            view = self.target.load_batch(self.features.target_views[transform])
        if self.settings.get_builtin("neighbor_consistency"):
            neighbors = self.target.load_neighbors(self.features.neighbors)
        return Batch(source, labels, target, self.ramp, True, view, neighbors)

    def run_step(self) -> None:
        """Train on the prepared batch. The caller activates `random_state`.

        Every call uses the same input tensors, so a CUDA graph can replay it.
        """
        batch = self.get_batch()
        with devices.autocast(self.device, self.model.precision):
            losses = self.method.step(batch, self.optimizer)
        self.loss_names = list(losses)
        self.loss_sums[: len(losses)] += torch.stack(list(losses.values())).detach()

    def train_until(
        self, end_step: int, before_step: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        """Train until `end_step` steps are complete, calling `before_step` before each one.

        Returns the mean of each loss term since the previous call.
        """
        self.method.train()
        with self.random_state.activate():
            for step in range(self.step, end_step):
                before_step()
                self.prepare_step(step)
                self.run_step()
                self.step, self.summed_steps = step + 1, self.summed_steps + 1
        means, self.summed_steps = (self.loss_sums / self.summed_steps).tolist(), 0
        self.loss_sums.zero_()
        return dict(zip(self.loss_names, means, strict=False))

    def predict(self, split: LabeledImages) -> tuple[Tensor, Tensor]:
        """Return the class probabilities [N, K] and the true labels [N] of `split`."""
        with self.random_state.activate():
            return self.model.predict(split.images)[0], to_device(split.labels, self.device)

    def compute_correct_mask(self, split: LabeledImages) -> Tensor:
        """Return whether each image of `split` is classified correctly, as bool [N]."""
        probabilities, labels = self.predict(split)
        return probabilities.argmax(1) == labels

    def _compute_label_free_components(
        self, probabilities: Tensor, features: Tensor
    ) -> dict[str, Tensor]:
        if not self.features:
            return label_free.compute_components(probabilities, features)
        batches = self.model.iterate_input_batches(self.inputs.sample_target_images())
        frozen_features = torch.cat([maps.mean((2, 3)) for maps in batches])
        class_means = to_device(self.features.class_means, self.device)
        return label_free.compute_frozen_components(probabilities, frozen_features, class_means)

    def evaluate(self, include_label_free: bool) -> Evaluation:
        """Score the model on the validation sets. The scores are empty if it outputs NaN.

        Label-free scores are added if `include_label_free`, or if there is no validation set.
        """
        data, scores, correct_mask, predictions = self.inputs, dict[str, Tensor](), None, None
        with self.random_state.activate():  # a plug-in may sample in evaluation mode too
            if data.source_validation:
                scores["source_accuracy"] = (
                    self.compute_correct_mask(data.source_validation).double().mean()
                )
            if include_label_free or not data.validation:
                probabilities, features = self.model.predict(data.sample_target_images())
                if not probabilities.isfinite().all():
                    return Evaluation({})
                predictions = probabilities.argmax(1).short()
                scores |= self._compute_label_free_components(probabilities, features)
                scores |= self.method.diagnose(probabilities, None)
            if data.validation:
                probabilities, labels = self.predict(data.validation)
                if not probabilities.isfinite().all():
                    return Evaluation({})
                correct_mask = probabilities.argmax(1) == labels
                scores["val_accuracy"] = correct_mask.double().mean()
                scores["val_balanced_accuracy"] = compute_balanced_accuracy(
                    correct_mask, data.validation
                )
                scores |= self.method.diagnose(probabilities, labels)
        values = {name: score.item() for name, score in scores.items()}
        return Evaluation(values, correct_mask, predictions)


def compute_balanced_accuracy(correct_mask: Tensor, split: LabeledImages) -> Tensor:
    """Return the mean per-class accuracy over the classes that occur in `split`. [N] -> []."""
    labels = torch.tensor(split.labels)
    return (labels.bincount(correct_mask.double().cpu()) / labels.bincount()).nanmean()
