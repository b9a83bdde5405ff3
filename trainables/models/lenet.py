"""The two LeNet backbones for digits, which are trained from scratch."""

import torch
from torch import Tensor, nn

from trainables.errors import UserError
from trainables.models import lenet_batch_last
from trainables.models.layers import MaxPool
from trainables.models.network import Network
from trainables.settings import ALL_BLOCKS, Settings

MAX_IMAGE_SIZE = 256  # the hidden layer grows with the image area
MAX_BATCH_LAST_IMAGE_SIZE = 40  # for larger images, channels-last is as fast


def _create_lenet(channels: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(channels, 20, 5), MaxPool(), nn.ReLU()),
        *(nn.Conv2d(20, 50, 5), nn.ReLU(inplace=True)),
    )


def _create_lenet_bn(channels: int) -> nn.Module:
    layers: list[nn.Module] = []
    for in_channels, out_channels in ((channels, 64), (64, 128), (128, 256)):
        layers += [nn.Conv2d(in_channels, out_channels, 5, stride=2, padding=2, bias=False)]
        layers += [nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class LeNet(Network):
    discriminator_width = 500
    is_launch_bound = True

    def __init__(self, settings: Settings, channels: int, class_count: int) -> None:
        super().__init__(settings)
        if settings.image_size > MAX_IMAGE_SIZE:
            raise UserError(
                f"{settings.backbone} requires an image_size of at most {MAX_IMAGE_SIZE}, "
                f"not {settings.image_size}."
            )
        if settings.get_builtin("trainable_blocks") != ALL_BLOCKS:
            raise UserError(f"trainable_blocks needs a timm backbone, not {settings.backbone}.")
        self.pooling: nn.Module
        if settings.backbone == "lenet":
            self.trunk, self.pooling = _create_lenet(channels), MaxPool()
            self.depth, self.width, self.margin = 50, 500, 6
            pooled_size = ((settings.image_size - 4) // 2 - 4) // 2
        else:
            self.trunk, self.pooling = _create_lenet_bn(channels), nn.Identity()
            self.depth, self.width = 256, 512
            pooled_size = (settings.image_size + 7) // 8
        self.hidden = nn.Linear(pooled_size * pooled_size * self.depth, self.width)
        self.classifier = nn.Linear(self.width, class_count)

    def run_backbone(self, inputs: Tensor) -> Tensor:
        supports_batch_last = self.depth == 50 and inputs.shape[2] <= MAX_BATCH_LAST_IMAGE_SIZE
        if supports_batch_last and torch.is_autocast_enabled("cpu"):
            first, second = (layer for layer in self.trunk.children() if type(layer) is nn.Conv2d)
            return lenet_batch_last.run_backbone(inputs.bfloat16(), first, second)
        return super().run_backbone(inputs)

    def pool(self, maps: Tensor) -> Tensor:
        return self.pooling(maps.movedim(3, 1)).movedim(1, 3)

    def embed(self, pooled: Tensor) -> Tensor:
        return self.hidden(pooled.flatten(1)).relu_()

    @torch.no_grad()
    def channel_weights(self, maps: Tensor, embedded: Tensor) -> Tensor:
        """Return the Grad-CAM weights: each logit's gradient, averaged over the feature map.

        In closed form this is a sum over the active ReLU units. Max pooling only selects the
        position of each term, so it does not change the average.
        """
        batch_size, height, width, depth = maps.shape
        hidden_weights = self.hidden.weight.view(self.width, -1, depth).sum(1) / (height * width)
        class_weights = self.classifier.weight.T.contiguous().to(embedded.dtype)
        # [width, K, depth]
        products = class_weights[:, :, None] * hidden_weights.to(embedded.dtype)[:, None]
        return (embedded.sign() @ products.flatten(1)).view(batch_size, -1, depth)
