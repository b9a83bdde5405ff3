"""Measure the accuracy and speed of near-duplicate detection, for docs/images.md.

python benchmarks/near_duplicates.py --data DIR
"""

import argparse
import io
import time
from collections.abc import Iterable
from itertools import permutations
from pathlib import Path

import numpy as np
from PIL import Image

from trainables.data import digits
from trainables.data.files import file_sets
from trainables.data.files.decoding import THUMBNAIL_SIZE, decode_image
from trainables.data.files.near_duplicates import ImageSet, find_near_duplicates
from trainables.data.tasks import TASKS, DataPaths

# The scale, resampling filter and JPEG quality of each copy. A quality of None is lossless.
COPY_VARIANTS = {
    "JPEG quality 75": (1, None, 75),
    "JPEG quality 30": (1, None, 30),
    "2x, bicubic": (2, Image.Resampling.BICUBIC, None),
    "0.75x, bilinear": (0.75, Image.Resampling.BILINEAR, None),
    "0.5x, Lanczos": (0.5, Image.Resampling.LANCZOS, None),
    "0.5x, bicubic, JPEG quality 75": (0.5, Image.Resampling.BICUBIC, 75),
    "0.75x, nearest neighbor": (0.75, Image.Resampling.NEAREST, None),
}
COPY_COUNT = 500


def encode_image(image: Image.Image, scale=1.0, resampling=None, quality=None) -> bytes:
    image = image.resize([round(length * scale) for length in image.size], resampling)
    image.save(file := io.BytesIO(), "JPEG" if quality else "BMP", quality=quality)
    return file.getvalue()


def decode_images(images: Iterable[Image.Image], resolution: int, *copy_options) -> ImageSet:
    decoded = [decode_image(encode_image(image, *copy_options), resolution, {}) for image in images]
    shape = (max(len(image.planes) for image in decoded), resolution, resolution)
    thumbnails = np.frombuffer(b"".join(image.thumbnail for image in decoded), np.uint8)
    return ImageSet(
        np.stack([np.broadcast_to(image.planes, shape) for image in decoded]),
        thumbnails.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE),
    )


def measure_rates(title: str, domains: dict[str, list[Image.Image]], resolution: int) -> None:
    """Print the recall on copies of the first domain, and the false positives between domains."""
    decoded = {name: decode_images(images, resolution) for name, images in domains.items()}
    name, images = next(iter(domains.items()))
    originals = images[:: len(images) // COPY_COUNT][:COPY_COUNT]
    for variant, options in COPY_VARIANTS.items():
        is_duplicate = find_near_duplicates(
            decode_images(originals, resolution, *options), decoded[name]
        )
        print(f"{title}, {variant}: {is_duplicate.mean():.1%} detected", flush=True)
    for source, target in permutations(domains, 2):
        is_duplicate = find_near_duplicates(decoded[target], decoded[source])
        print(
            f"{title}, {target} in {source}: "
            f"{is_duplicate.sum()} false positives of {len(is_duplicate):,}"
        )


def measure_time(mnist: np.ndarray) -> None:
    """Print the CPU time on large synthetic sets, made of random blends of two digits."""
    rng = np.random.default_rng(0)
    thumbnails = decode_images(map(Image.fromarray, mnist), 28).thumbnails

    def generate_set(count: int) -> ImageSet:
        first, second = rng.integers(len(thumbnails), size=(2, count))
        blends = thumbnails[first] // 2 + thumbnails[second] // 2
        return ImageSet(blends[:, None], blends)

    for count in (10_000, 100_000, 1_000_000):
        queries, references = generate_set(count), generate_set(count)
        start = time.process_time()
        find_near_duplicates(queries, references)
        print(f"{count:,} against {count:,}: {time.process_time() - start:.1f} CPU s", flush=True)


def read_office31(data_directory: Path) -> dict[str, list[Image.Image]]:
    domains = {}
    for name, other in (("amazon", "dslr"), ("dslr", "amazon"), ("webcam", "amazon")):
        sets = file_sets.collect_file_sets(
            TASKS[f"office31:{name}-{other}"], DataPaths(str(data_directory))
        )
        domains[name] = [Image.open(path).convert("RGB") for path in sets.files["source"].paths]
    return domains


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--data", type=Path, required=True, help="the directory that contains MNIST and Office-31"
    )
    data_directory = parser.parse_args().data.absolute()
    mnist = {
        split: digits.read_dataset("mnist", split, data_directory).images[:, 0]
        for split in ("train", "test")
    }
    measure_rates("MNIST", {split: list(map(Image.fromarray, mnist[split])) for split in mnist}, 28)
    office31 = read_office31(data_directory)
    measure_rates("Office-31", office31, 112)
    downscaled = {name: [image.resize((32, 32)) for image in office31[name]] for name in office31}
    measure_rates("Office-31 at 32 pixels", downscaled, 32)
    measure_time(mnist["train"])
