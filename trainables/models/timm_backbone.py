"""A timm model as a backbone, followed by global average pooling and a linear head."""

import math
from contextlib import suppress
from typing import Any, Self

import timm
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from trainables.errors import UserError, format_list, match_choice
from trainables.models.network import Network
from trainables.models.pretrained import PAPER_MODEL_NAMES, resolve_weights_file
from trainables.settings import ALL_BLOCKS, LENETS, Settings

MIN_TOKEN_COUNT = 4  # a model that returns fewer has dropped its patch tokens


def _create_trunk(backbone: str) -> tuple[Any, int | None]:
    """Return the timm model, and its input size if it accepts no other."""
    name = PAPER_MODEL_NAMES.get(backbone, backbone)
    if not timm.is_model(name):
        known_names = [*LENETS, *timm.list_models()]
        match_choice(
            name.partition(".")[0], known_names, "a backbone", "Use lenet, or a timm model's name."
        )
    try:
        config = timm.models.get_pretrained_cfg(name)
        # SwiftFormer is marked as fixed, but accepts any size.
        if not (config and config.fixed_input_size) or name.startswith("swiftformer"):
            return timm.create_model(name, num_classes=0), None
        with suppress(TypeError):  # only some architectures can resample their position embedding
            options: dict[str, Any] = {"dynamic_img_size": True, "dynamic_img_pad": True}
            trunk = timm.create_model(name, num_classes=0, **options)
            if getattr(trunk, "dynamic_img_size", False):
                return trunk, None
        return timm.create_model(name, num_classes=0), config.input_size[-1]
    except RuntimeError as error:
        raise UserError(f"backbone: {error}") from None


def _freeze_blocks(trunk: Any, trainable_count: int) -> None:
    """Freeze all but the last `trainable_count` blocks, as timm groups them. The stem is one."""
    # timm puts the layers after the last block in a group of their own. This one ensures that the
    # group exists, so that it can be merged with the last block.
    trunk.placeholder = nn.Parameter(torch.empty(0))
    *blocks, head = timm.models.group_parameters(trunk, trunk.group_matcher(), True).values()
    del trunk.placeholder
    blocks[-1] += head
    for block in blocks[: max(0, len(blocks) - trainable_count)]:
        for parameter in block:
            parameter.requires_grad_(False)


def _arrange_tokens(trunk: Any, tokens: Tensor) -> Tensor:
    """Return the grid of patch tokens, shifted so that its mean is the model's pooled output.

    That output is usually the class token, which classifies better than the mean patch token. The
    shift keeps class activation maps exact. [B, N, depth] -> [B, depth, h, w].
    """
    side = math.isqrt(tokens.shape[1] - getattr(trunk, "num_prefix_tokens", 0))
    patches = tokens[:, -(side**2) :]
    if hasattr(trunk, "reroll"):  # Hiera orders its tokens by window
        patches = trunk.reroll(patches, len(trunk.blocks) - 1).flatten(1, 2)
    patches = getattr(trunk, "fc_norm", nn.Identity())(patches)
    pooled = trunk.forward_head(tokens, pre_logits=True)
    if pooled.shape[1:] == patches.shape[2:]:
        patches = patches + (pooled - patches.mean(1))[:, None]
    return patches.unflatten(1, (side, side)).movedim(3, 1)


class TimmBackbone(Network):
    """The stages of a network up to its feature maps."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.backbone, self.weights = settings.backbone, settings.weights
        self.trunk, self.fixed_size = _create_trunk(settings.backbone)
        pretrained_config: dict = self.trunk.pretrained_cfg
        # Saved with the weights, so that a timm upgrade cannot change a model's preprocessing.
        self.register_buffer("mean", torch.tensor(pretrained_config["mean"])[:, None, None])
        self.register_buffer("deviation", torch.tensor(pretrained_config["std"])[:, None, None])
        self.depth = self.trunk.num_features
        self.frozen_modules: list[nn.Module] = []
        if (trainable_count := settings.get_builtin("trainable_blocks")) != ALL_BLOCKS:
            _freeze_blocks(self.trunk, trainable_count)
            self.frozen_modules = [
                module
                for module in self.trunk.modules()
                if {parameter.requires_grad for parameter in module.parameters()} == {False}
            ]

    def train(self, mode: bool = True) -> Self:
        """Keep frozen blocks in evaluation mode, which fixes their batch norm statistics."""
        super().train(mode)
        for module in self.frozen_modules:
            module.eval()
        return self

    def load_initial_weights(self, local_path: str | None = None) -> None:
        if self.weights == "none":
            return
        file = local_path or resolve_weights_file(self.backbone, self.weights)
        path = file if self.weights == "pretrained" else self.weights  # for messages
        try:
            state = load_file(file)
        except SafetensorError as error:
            raise UserError(f"weights: {path} is not a safetensors file: {error}") from None
        # timm's loader would silently leave missing tensors randomly initialized.
        shapes = {
            name: tensor.shape
            for name, tensor in self.trunk.state_dict().items()
            if tensor.is_floating_point()
        }
        if mismatched := [
            name
            for name, shape in shapes.items()
            if name not in state or state[name].shape != shape
        ]:
            raise UserError(
                f"{path} does not match {self.backbone}. These tensors are missing or have another "
                f"shape: {format_list(mismatched, 2)}."
            )
        self.trunk.load_state_dict({name: state[name] for name in shapes}, strict=False)

    def normalize_images(self, images: Tensor) -> Tensor:
        if self.normalise == "pretrained":
            return torch.addcmul(-self.mean / self.deviation, images, 1 / self.deviation)
        return super().normalize_images(images).expand(-1, 3, -1, -1)

    def compile_backbone(self) -> None:
        self.compiled_backbone = torch.compile(self.trunk.forward_features, dynamic=False)  # type: ignore[arg-type]

    def run_backbone(self, inputs: Tensor) -> Tensor:
        if self.fixed_size not in (None, inputs.shape[2]):
            inputs = F.interpolate(inputs, self.fixed_size, mode="bilinear")
        forward = (self.training and self.compiled_backbone) or self.trunk.forward_features
        outputs = forward(inputs)  # type: ignore[operator]
        shape = outputs.shape[1:] if isinstance(outputs, Tensor) else ()
        if len(shape) == 2 and shape[0] >= MIN_TOKEN_COUNT:
            return _arrange_tokens(self.trunk, outputs)
        if len(shape) != 3:
            raise UserError(
                f"backbone={self.backbone} does not return one feature map or one grid of tokens, "
                "which the methods need. Use another, such as --set backbone=resnet18."
            )
        return outputs if shape[0] == self.depth else outputs.movedim(3, 1)


class TimmNetwork(TimmBackbone):
    discriminator_width = 1024

    def __init__(self, settings: Settings, class_count: int) -> None:
        super().__init__(settings)
        self.width = settings.bottleneck or self.depth
        self.bottleneck = nn.Linear(self.depth, self.width) if settings.bottleneck else None
        self.classifier = nn.Linear(self.width, class_count)

    def embed(self, pooled: Tensor) -> Tensor:
        mean = pooled.mean((1, 2))
        return self.bottleneck(mean) if self.bottleneck else mean

    def channel_weights(self, maps: Tensor, embedded: Tensor) -> Tensor:
        """Return the CAM weights. The head is linear, so a map's mean is its logit minus bias."""
        weights = self.classifier.weight
        return weights @ self.bottleneck.weight if self.bottleneck else weights
