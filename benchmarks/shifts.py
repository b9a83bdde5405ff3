"""Digit tasks with hard domain shifts and imbalanced targets, for judging label-free selection."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np
from scipy import ndimage
from sklearn.datasets import load_sample_images

from trainables.data import digits
from trainables.data.splits import (
    TARGET_SAMPLE_SIZE_LIMITS,
    DataSplits,
    LabeledImages,
    sample_indices,
)

SOURCE_SIZE, TARGET_SIZE, TEST_SIZE = 8000, 6000, 2000
Transform = Callable[[LabeledImages, np.random.Generator], LabeledImages]


def sample_photo_patches(count, side, generator):
    """[count, 3, side, side] in [0, 1], from scikit-learn's two photos with permuted channels."""
    photos = [photo[::2, ::2] / 255 for photo in load_sample_images().images]
    patches = []
    for _ in range(count):
        photo = photos[generator.integers(len(photos))]
        y, x = (generator.integers(size - side) for size in photo.shape[:2])
        patches.append(photo[y : y + side, x : x + side, generator.permutation(3)])
    return np.array(patches).transpose(0, 3, 1, 2)


def transform_pixels(function):
    """Turn a function of float images in [0, 1] into a `Transform`."""

    def transform(dataset, generator):
        images = function(dataset.images / 255, generator).clip(0, 1)
        return LabeledImages(np.ascontiguousarray((255 * images).round(), np.uint8), dataset.labels)

    return transform


@transform_pixels
def subtract_from_photos(images, generator):
    """As MNIST-M is built."""
    return np.abs(sample_photo_patches(len(images), images.shape[2], generator) - images)


@transform_pixels
def paint_on_photos(images, generator):
    colors = generator.uniform(0.4, 1, (len(images), 3, 1, 1))
    patches = sample_photo_patches(len(images), images.shape[2], generator)
    return images * colors + (1 - images) * 0.7 * patches


@transform_pixels
def add_noise(images, generator):
    return 0.6 * images + generator.normal(0.2, 0.25, images.shape)


@transform_pixels
def add_clutter(images, generator):
    fragments = np.roll(images[generator.permutation(len(images))], (14, 12), (2, 3))
    return np.maximum(images, 0.8 * fragments)


@transform_pixels
def add_stripes(images, generator):
    phases = generator.uniform(0, 7, (len(images), 1, 1, 1))
    return np.maximum(images, 0.7 * (np.sin(np.arange(images.shape[2]) + phases) > 0.3))


@transform_pixels
def rotate_images(images, generator):
    return ndimage.rotate(images, 40, (2, 3), reshape=False, order=1)


@transform_pixels
def blur_images(images, generator):
    return 0.35 + 0.5 * ndimage.gaussian_filter(images, 1.6, axes=(2, 3))


@transform_pixels
def extract_outlines(images, generator):
    return ndimage.morphological_gradient(images, (1, 1, 3, 3))


def sample_long_tail(dataset, generator):
    """The most frequent class has 30 times the images of the least frequent one."""
    rates = np.geomspace(1, 1 / 30, 10)[np.random.RandomState(1).permutation(10)]
    return dataset[generator.random(len(dataset)) < rates[dataset.labels]]


def select_classes(classes, dataset, generator):
    return dataset[np.isin(dataset.labels, classes)]


# Name: source, target and the target's transforms. The score was designed on these.
DEVELOPMENT_SHIFTS: dict[str, tuple[str, str, list[Transform]]] = {
    "mnist-m": ("mnist", "mnist", [subtract_from_photos]),
    "photo backgrounds": ("mnist", "mnist", [paint_on_photos]),
    "noise": ("mnist", "mnist", [add_noise]),
    "clutter": ("mnist", "mnist", [add_clutter]),
    "rotation": ("mnist", "mnist", [rotate_images]),
    "blur": ("mnist", "mnist", [blur_images]),
    "usps-mnist": ("usps", "mnist", []),
    "mnist-usps": ("mnist", "usps", []),
    "usps-mnist, long tail": ("usps", "mnist", [sample_long_tail]),
    "usps-mnist, 3 classes": ("usps", "mnist", [partial(select_classes, (2, 4, 7))]),
    "mnist-usps, 5 classes": ("mnist", "usps", [partial(select_classes, range(5))]),
    "mnist-usps, 2 classes": ("mnist", "usps", [partial(select_classes, (3, 8))]),
    "mnist-m, long tail": ("mnist", "mnist", [sample_long_tail, subtract_from_photos]),
}
# These had no influence on the score. The last two had none on the fallback either.
HELD_OUT_SHIFTS: dict[str, tuple[str, str, list[Transform]]] = {
    "stripes": ("mnist", "mnist", [add_stripes]),
    "outlines": ("mnist", "mnist", [extract_outlines]),
    "usps to mnist-m": ("usps", "mnist", [subtract_from_photos]),
    "noise, long tail": ("mnist", "mnist", [sample_long_tail, add_noise]),
    "usps-mnist, 2 classes": ("usps", "mnist", [partial(select_classes, (4, 9))]),
    "mnist-usps, 3 classes": ("mnist", "usps", [partial(select_classes, (2, 5, 7))]),
}
SHIFTS = DEVELOPMENT_SHIFTS | HELD_OUT_SHIFTS
read_digits = cache(digits.read_dataset)


def build_shift(name: str, data_directory: Path) -> DataSplits:
    """The validation set is the label-free score's sample of the target, with its labels."""
    source_name, target_name, transforms = SHIFTS[name]
    generator = np.random.default_rng(0)

    def build_target(dataset, size):
        for transform in transforms:
            dataset = transform(dataset[: 5 * size], generator)
        return dataset[:size]

    source, source_validation = read_digits(source_name, "train", data_directory)[
        :SOURCE_SIZE
    ].hold_out(500)
    # From the end, so that a target made of MNIST shares no image with its source.
    target = build_target(read_digits(target_name, "train", data_directory)[::-1], TARGET_SIZE)
    target = LabeledImages(np.ascontiguousarray(target.images), target.labels.copy())
    test = build_target(read_digits(target_name, "test", data_directory), TEST_SIZE)
    validation = target[sample_indices(len(target), TARGET_SAMPLE_SIZE_LIMITS[0])]
    return DataSplits(
        digits.CLASSES, source, source_validation, target.images, validation, test, name
    )
