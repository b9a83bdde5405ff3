"""Model construction, preprocessing and batched inference."""

from collections.abc import Iterator

import torch
from safetensors.torch import save
from torch import Tensor, nn

from trainables.config import Config
from trainables.data.batches import convert_channels, preprocess_images, to_device
from trainables.data.splits import DataSplits, Images
from trainables.features.batches import load_features
from trainables.features.cache import CachedFeatures
from trainables.features.feature_sets import FeatureSets
from trainables.features.spec import check_recipe
from trainables.method import Method
from trainables.models.adapter import AdapterNetwork
from trainables.models.lenet import LeNet
from trainables.models.network import Network
from trainables.registry import get_method_class
from trainables.settings import FROZEN_RECIPE, LENETS
from trainables.training import devices

FEATURE_BATCH_SIZE = 128


class Predictor:
    """The method and network of a config, with their preprocessing.

    Args:
        config: Selects the method, the backbone and the preprocessing.
        channels: The channel count of the training images.
        class_count: The number of classes.
        device: The device of the model.
        data: The training data. If it is None, no pretrained weights are loaded.
        features: The standardized training features, in the frozen recipe.
    """

    def __init__(
        self,
        config: Config,
        channels: int,
        class_count: int,
        device: torch.device,
        data: DataSplits | None = None,
        features: FeatureSets | None = None,
    ) -> None:
        self.settings = settings = config.build_settings()
        self.channels, self.device = 1 if settings.grey else channels, device
        self.precision = devices.resolve_precision(settings.precision, device)
        check_recipe(config.recipe, type(settings), lambda name: [getattr(settings, name)])
        network: Network
        if config.recipe == FROZEN_RECIPE:
            # Mixed precision slows down matrices this small. The backbone has its own precision.
            network, self.precision = AdapterNetwork(settings, class_count, features), "float32"
        elif settings.backbone in LENETS:
            network = LeNet(settings, self.channels, class_count)
        else:
            from trainables.models.timm_backbone import TimmNetwork  # timm takes a second to import

            network = TimmNetwork(settings, class_count)
        if data:  # before the method is built, because it may copy the network
            network.load_initial_weights(data.get_weights_path(config.settings))
        self.method: Method = get_method_class(config.method)(settings, network)
        self.method.to(device, memory_format=torch.channels_last)

    def load_frozen_backbone(self, data: DataSplits) -> None:
        """Let a model that trained on cached features take images, and save the backbone."""
        network = self.method.network
        if isinstance(network, AdapterNetwork) and isinstance(network.trunk, nn.Identity):
            weights_path = data.get_weights_path(network.spec._asdict())
            network.attach_backbone().load_initial_weights(weights_path)
            network.to(self.device).to(memory_format=torch.channels_last)

    def iterate_input_batches(self, images: Images) -> Iterator[Tensor]:
        """Yield uint8 `images` [N, C, H, W], or their features, as inputs on the device."""
        if isinstance(images, CachedFeatures):
            for start in range(0, len(images), FEATURE_BATCH_SIZE):
                yield load_features(images[start : start + FEATURE_BATCH_SIZE], self.device)
            return
        # A CPU is fastest when a batch's feature maps fit in its cache.
        max_pixels, max_batch_size = (2**17, 128) if self.device.type == "cpu" else (2**23, 1024)
        batch_size = min(max_batch_size, max(8, max_pixels // self.settings.image_size**2))
        for start in range(0, len(images), batch_size):
            batch = to_device(images[start : start + batch_size], self.device)
            yield convert_channels(preprocess_images(batch, self.settings), self.channels)

    @torch.no_grad()
    def predict(self, images: Images) -> tuple[Tensor, Tensor]:
        """Return the class probabilities [N, K] and features [N, width] of uint8 `images`."""
        self.method.eval()
        features, logits = [], []
        for inputs in self.iterate_input_batches(images):
            with devices.autocast(self.device, self.precision):
                features.append(self.method.features(inputs))
                logits.append(self.method.network.classify(features[-1]))
        return torch.cat(logits).softmax(1), torch.cat(features).float()

    def serialize_weights(self) -> bytes:
        """Return the method's state dict in safetensors format."""
        state = self.method.state_dict()
        return save({name: tensor.cpu().contiguous() for name, tensor in state.items()})
