"""Batch sampling. Images are stored as uint8, on the GPU if they fit, and augmented per batch."""

import math
import warnings
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainables.data import augment
from trainables.data.splits import DataSplits, Images
from trainables.features.cache import CachedFeatures
from trainables.settings import Settings

MAX_GPU_MEMORY_FRACTION = 0.2  # for the training images
UPLOAD_CHUNK_SIZE = 1024  # images
LUMA_WEIGHTS = (0.299, 0.587, 0.114)
ImageCache = dict[tuple[str, int], list[Tensor]]  # by the data's fingerprint and size


def _as_tensor(array: Images) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # Ray's arrays are read-only; nothing writes
        return torch.from_numpy(np.asarray(array))


def to_device(array: Images, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`. A copy to a GPU is asynchronous."""
    tensor = _as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _resize_images(images: Tensor, settings: Settings) -> Tensor:
    """Resize to `resize_size` as floats in [0, 1]. Images of that size are returned as uint8."""
    size = (settings.resize_size, settings.resize_size)
    if images.shape[2:] == size:
        return images
    is_downscaling = images.shape[2] > settings.resize_size
    return F.interpolate(images / 255, size, mode="bilinear", antialias=is_downscaling)


def _to_float(images: Tensor) -> Tensor:
    return images if images.is_floating_point() else images / 255


def preprocess_images(images: Tensor, settings: Settings) -> Tensor:
    """Resize and center-crop for inference. uint8 [B, C, H, W] -> [B, C, size, size] in [0, 1]."""
    start = (settings.resize_size - settings.image_size) // 2
    center = slice(start, start + settings.image_size)
    return _to_float(_resize_images(images, settings)[:, :, center, center])


@cache  # a CUDA graph cannot capture a copy from the host
def _get_luma_weights(device: torch.device) -> Tensor:
    return torch.tensor(LUMA_WEIGHTS, device=device)


def convert_channels(images: Tensor, channels: int) -> Tensor:
    """Convert [B, C, H, W] to `channels` channels: grayscale or RGB."""
    if images.shape[1] > channels:
        return torch.einsum("bchw,c->bhw", images, _get_luma_weights(images.device))[:, None]
    return images.expand(-1, channels, -1, -1)


def get_training_images(
    device: torch.device, data: DataSplits, cache: ImageCache
) -> Sequence[Images | Tensor]:
    """Return the source and target images. If they fit on the GPU, upload them through `cache`."""
    domains = data.source.images, data.target
    size = sum(math.prod(images.shape) for images in domains)
    if device.type != "cuda" or isinstance(data.target, CachedFeatures):
        return domains
    if size > MAX_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[1]:
        return domains
    if (key := (data.fingerprint, size)) not in cache:
        cache.clear()
        cache[key] = [upload_images(images, device) for images in domains]
    return cache[key]


def upload_images(images: Images, device: torch.device) -> Tensor:
    """Copy `images` to `device` in chunks, because they may not fit in host memory at once."""
    uploaded = torch.empty(images.shape, dtype=torch.uint8, device=device)
    for start in range(0, len(images), UPLOAD_CHUNK_SIZE):
        chunk = slice(start, start + UPLOAD_CHUNK_SIZE)
        uploaded[chunk] = _as_tensor(images[chunk])
    return uploaded


class IndexSampler:
    """Samples the indices of one domain's batches. Batches span epochs, so every batch is full.

    Args:
        image_count: The size of the domain.
        batch_size: The length of `indices`.
        seed: Seeds shuffling and augmentation.
        device: The device of the batches.
        weights: Sampling weights [N], for sampling with replacement. None shuffles each epoch.
    """

    def __init__(
        self,
        image_count: int,
        batch_size: int,
        seed: int,
        device: torch.device,
        weights: Tensor | None,
    ) -> None:
        self.image_count, self.weights = image_count, weights
        # Dedicated generators, so that configs with the same seed get the same batches.
        self.shuffle_generator = torch.Generator().manual_seed(seed)
        self.augment_generator = torch.Generator(device).manual_seed(seed + 1)
        self.pending_indices = torch.empty(0, dtype=torch.int64)
        self.indices = torch.empty(batch_size, dtype=torch.int64, device=device)
        self.strengths: dict[str, float | Tensor] = {}  # that a CUDA graph replaces with tensors

    def _sample_epoch(self) -> Tensor:
        if self.weights is None:
            return torch.randperm(self.image_count, generator=self.shuffle_generator)
        return torch.multinomial(
            self.weights, self.image_count, replacement=True, generator=self.shuffle_generator
        )

    def _pop_indices(self) -> Tensor:
        batch_size = len(self.indices)
        while len(self.pending_indices) < batch_size:
            self.pending_indices = torch.cat(
                [self.pending_indices, self._sample_epoch().to(self.pending_indices.device)]
            )
        indices = self.pending_indices[:batch_size]
        self.pending_indices = self.pending_indices[batch_size:]
        return indices

    def select_next_indices(self) -> None:
        """Write the next batch to `indices`."""
        self.indices.copy_(self._pop_indices())

    def get_augmented_batch(self) -> Tensor:
        """Return the inputs at `indices`, augmented."""
        raise NotImplementedError


class BatchSampler(IndexSampler):
    """Samples augmented batches of one domain's images. See `IndexSampler` for other arguments.

    Args:
        images: uint8 [N, C, H, W], as an array on the host or a tensor on `device`.
        settings: The batch size, image size and augmentation strengths.
        is_target: Applies `augment_target`, and disables `invert`.
    """

    def __init__(
        self,
        images: Images | Tensor,
        settings: Settings,
        seed: int,
        device: torch.device,
        weights: Tensor | None = None,
        is_target: bool = False,
    ) -> None:
        super().__init__(len(images), settings.batch_size, seed, device, weights)
        self.images, self.settings = images, settings
        # The settings whose product is the strength of the affine augmentation.
        self.affine_factors = ("augment", "augment_target") if is_target else ("augment",)
        names = (
            (*self.affine_factors, "erase")
            if is_target
            else (*self.affine_factors, "erase", "invert")
        )
        self.strengths = {name: value for name in names if (value := getattr(settings, name))}
        if isinstance(images, Tensor):
            self.pending_indices = self.pending_indices.to(device)
        self.image_buffer = self.indices.new_empty(
            (len(self.indices), *images.shape[1:]), dtype=torch.uint8
        )

    def select_next_indices(self) -> None:
        """Write the next batch to `indices`, and copy its images if they are on the host."""
        indices = self._pop_indices()
        if not isinstance(self.images, Tensor):
            # Before `indices` is copied, so that gathering overlaps with the previous step.
            self.image_buffer.copy_(_as_tensor(self.images[indices.numpy()]))
        self.indices.copy_(indices)

    def get_augmented_batch(self) -> Tensor:
        """Return the images at `indices`, augmented. -> [B, C, size, size] in [0, 1]."""
        settings, generator = self.settings, self.augment_generator
        images = self.images[self.indices] if isinstance(self.images, Tensor) else self.image_buffer
        images = _resize_images(images, settings)
        if settings.resize_size > settings.image_size:
            images = augment.crop_images(images, settings.image_size, generator)
        if settings.flip:
            images = augment.flip_images(images, generator)
        images = _to_float(images)
        if all(name in self.strengths for name in self.affine_factors):
            strength = math.prod(self.strengths[name] for name in self.affine_factors)
            images = augment.apply_affine(
                images, augment.sample_affine_matrices(images, strength, generator)
            )
        if "invert" in self.strengths:
            images = augment.invert_images(images, self.strengths["invert"], generator)
        if "erase" in self.strengths:
            images = augment.erase_images(images, self.strengths["erase"], generator)
        return images
