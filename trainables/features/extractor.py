"""The frozen backbone, which computes the feature maps of images."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainables.data.batches import convert_channels, preprocess_images, to_device
from trainables.data.splits import Images
from trainables.features.cache import GRID_SIZE
from trainables.features.spec import ORIGINAL_VIEW, ExtractorSpec
from trainables.models.timm_backbone import TimmBackbone
from trainables.training import devices
from trainables.training.random_state import RandomState
from trainables.uarn.views import create_fixed_view

# A CPU is fastest when a batch's activations fit in its cache.
BATCH_PIXELS = {"cpu": 4 * 224**2, "cuda": 64 * 224**2}


class FeatureExtractor(TimmBackbone):
    """A backbone that is never trained. Call `load_initial_weights` unless it is being restored."""

    def __init__(self, spec: ExtractorSpec) -> None:
        self.settings = spec.build_settings()
        # With `weights=none`, every process must get the same random weights.
        with RandomState(0, torch.device("cpu")).activate():
            super().__init__(self.settings)
        self.eval()

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        """Return pooled feature maps whose spatial mean has a root mean square of 1.

        [B, C, H, W] in [0, 1] -> [B, GRID_SIZE, GRID_SIZE, depth].
        """
        precision = devices.resolve_precision(self.settings.precision, images.device)
        with devices.autocast(images.device, precision):
            maps = self.maps(images).float()
        grid = F.adaptive_avg_pool2d(maps.movedim(3, 1), GRID_SIZE).movedim(1, 3)
        # Adaptive windows overlap if GRID_SIZE does not divide the size, which changes the mean.
        mean = maps.mean((1, 2), keepdim=True)
        grid = grid + (mean - grid.mean((1, 2), keepdim=True))
        return grid * (math.sqrt(self.depth) / mean.norm(dim=3, keepdim=True).clamp(min=1e-12))

    def extract_features(self, images: Images, view: str) -> np.ndarray:
        """Return the float16 features of the `view` of uint8 `images` [B, C, H, W]."""
        inputs = preprocess_images(to_device(images, self.mean.device), self.settings)
        inputs = convert_channels(inputs, 1 if self.settings.grey else inputs.shape[1])
        inputs = inputs if view == ORIGINAL_VIEW else create_fixed_view(view, inputs).images
        return self(inputs).half().cpu().numpy()


def extract_chunks(
    spec: ExtractorSpec,
    view: str,
    weights_path: str | None,
    chunks: Sequence[Images],
    thread_count: int,
) -> Iterator[np.ndarray]:
    """Yield the features of each of `chunks`, computed on a GPU or on `thread_count` CPUs."""
    device, extractor = devices.select_device(), FeatureExtractor(spec)
    extractor.load_initial_weights(weights_path)
    extractor.to(device).to(memory_format=torch.channels_last)
    batch_size = max(1, BATCH_PIXELS[device.type] // spec.image_size**2)
    batch_counts = [math.ceil(len(chunk) / batch_size) for chunk in chunks]
    batches = (
        chunk[start : start + batch_size]
        for chunk in chunks
        for start in range(0, len(chunk), batch_size)
    )
    devices.disable_malloc_trim()
    # One batch for each thread scales better than one batch on all threads. On a GPU, a second
    # thread reads the next batch.
    worker_count = thread_count if device.type == "cpu" else 2
    with ThreadPoolExecutor(worker_count, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        try:
            results = pool.map(lambda batch: extractor.extract_features(batch, view), batches)
            for batch_count in batch_counts:
                yield np.concatenate([next(results) for _ in range(batch_count)])
        finally:
            pool.shutdown(cancel_futures=True)
