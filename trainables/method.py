"""The base class of domain adaptation methods, including plug-ins."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from trainables.models.network import Network
from trainables.settings import Settings


@dataclass(frozen=True)
class Batch:
    """The inputs of one training step.

    If `is_cached`, as in the frozen recipe, the inputs are feature maps instead of images. The
    network takes them in the same way.
    """

    source: Tensor  # [B, C, H, W] in [0, 1]
    labels: Tensor  # [B], of the source images
    target: Tensor  # [B, C, H, W] in [0, 1]
    ramp: Tensor  # [], increases from 0 to 1 during training
    is_cached: bool = False
    view: Tensor | None = None  # the cached `Settings.get_target_view` of each target image
    neighbors: Tensor | None = None  # a cached neighbor of each target image, if the loss is on


class Move(NamedTuple):
    """A scalar loss, and the modules to update with its gradient. Other modules are unchanged."""

    loss: Tensor
    modules: Sequence[nn.Module]


class Update(Protocol):
    def __call__(self, *moves: Move) -> None:
        """Apply all `moves` simultaneously, as one optimizer step."""


class Method[S: Settings](nn.Module):
    """A network, its auxiliary modules and a training step.

    For CUDA graph capture, `step` must use static shapes, never synchronize with the device, and
    accept float settings as either numbers or tensors.
    """

    def __init__(self, settings: S, network: Network) -> None:
        super().__init__()
        self.settings, self.network = settings, network

    def step(self, batch: Batch, update: Update) -> dict[str, Tensor]:
        """Train on `batch` by calling `update`, and return the unweighted loss terms by name."""
        raise NotImplementedError

    def features(self, images: Tensor) -> Tensor:
        """Return the classifier's input for inference. [B, C, H, W] -> [B, width]."""
        return self.network.features(images)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits. [B, C, H, W] -> [B, K]."""
        return self.network.classify(self.features(images))

    def pace(self, module: nn.Module) -> tuple[float, float]:
        """Return the `lr` and `weight_decay` multipliers for a child of the method or network."""
        return 1.0 if module is self.network.trunk else self.settings.head_lr, 1.0

    def explain(self, images: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
        """Return the attention figure's rows: {title: (images [B, C, H, W], maps [B, h, w])}."""
        return {}

    def diagnose(self, probabilities: Tensor, labels: Tensor | None) -> dict[str, Tensor]:
        """Return scalar metrics of target `probabilities` [N, K], with `labels` [N] if known."""
        return {}
