"""Synthetic images: a bar on a noisy background, whose orientation is the class."""

import zlib
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = ("across", "down", "schräg 斜")


def create_image(class_index, seed_key, resolution=24, shade=255):
    """Return a grayscale image, seeded by `str(seed_key)`, whose bar has the gray level `shade`."""
    rng = np.random.default_rng(zlib.crc32(str(seed_key).encode()))
    y, x = np.indices((resolution, resolution)) / resolution - rng.uniform(0.35, 0.65, (2, 1, 1))
    is_bar = np.abs([y, x, (x - y) / 1.4][class_index % 3]) < 0.12
    return Image.fromarray(np.where(is_bar, shade, rng.integers(60, size=x.shape)).astype(np.uint8))


def save_image(path, image=None, **save_options):
    """Write `image` to `path`, and return the path. The default image is unique to the path."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or create_image(0, path)).save(path, **save_options)
    return path


def create_domain(directory, images_per_class=10, classes=CLASSES, flat=False, **image_options):
    """Write images to `directory`, and return their (path, class name) pairs.

    With `flat`, there are no class directories. `image_options` are passed to `create_image`.
    """
    rows = []
    for name in classes:
        class_index = CLASSES.index(name) if name in CLASSES else classes.index(name)
        for index in range(images_per_class):
            path = Path(directory, f"{len(rows):03}.png" if flat else f"{name}/img {index}.png")
            save_image(path, create_image(class_index, path, **image_options))
            rows.append((str(path), name))
    return rows


GRAY = np.asarray(create_image(2, "key"))  # uint8 [24, 24]
RGB = np.stack([GRAY, GRAY.T[::-1], 255 - GRAY], 2)  # uint8 [24, 24, 3]
