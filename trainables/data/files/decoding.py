"""Decoding and resizing of image files. Training and inference share this preprocessing."""

import hashlib
import io
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from trainables.data.files.ranges import Bounds, PixelRanges, measure_bounds
from trainables.data.files.samples import read_samples
from trainables.errors import UserError
from trainables.progress import report_progress

# An allowlist, because Pillow runs an external program for some formats, such as EPS.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
JPEG_DRAFT_SIZE = 512  # a JPEG of at least twice this size is decoded at a reduced scale
CHUNK_BYTES = 2**25
MAX_REPORTED_FAILURES = 200
THUMBNAIL_SIZE = 10
MIN_WRAP_ASPECT_RATIO = 8  # an image this elongated is wrapped into rows before it is resized


class DecodedImage(NamedTuple):
    """A resized image, and the properties of its file."""

    planes: np.ndarray  # uint8 [C, resolution, resolution]; C is 1 for grayscale, and otherwise 3
    pixel_digest: bytes  # of the pixels before resizing, so it is equal across lossless formats
    original_size: tuple[int, int]  # (width, height)
    thumbnail: bytes = bytes(THUMBNAIL_SIZE**2)  # grayscale, for near-duplicate detection
    bounds: Bounds | None = None  # None for a file with 8 bits per sample
    is_wrapped: bool = False
    is_animated: bool = False


def compute_digest(content: bytes) -> bytes:
    """Return the first 16 bytes of the SHA-256 digest of `content`."""
    return hashlib.sha256(content).digest()[:16]


def _scale_to_uint8(image: Image.Image) -> Image.Image:
    """Scale an image according to its own maximum, as `split_version` 1 does."""
    values = np.nan_to_num(np.asarray(image, np.float32)).clip(0)
    white_levels = (1, 255, 4095, 65535) if image.mode == "F" else (255, 4095, 65535)
    maximum = values.max()
    white_level = next((level for level in white_levels if maximum <= level), maximum)
    return Image.fromarray((values * (255 / white_level)).round().astype(np.uint8))


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Composite `image` on white, as a viewer does, or on black if its foreground is white."""
    image = image.convert("RGBA")
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if on_white.convert("L").getextrema()[0] < 240:  # type: ignore[operator]
        return on_white
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)


def _open_image(content: bytes, resolution: int) -> Image.Image:
    image = Image.open(io.BytesIO(content), formats=FORMATS)
    image.draft(None, (max(resolution, JPEG_DRAFT_SIZE),) * 2)
    return image


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = _scale_to_uint8(image)
    image = _remove_transparency(image) if image.has_transparency_data else image
    return image if image.mode == "RGB" else image.convert("RGB")  # `convert` always copies


def _wrap_into_rows(image: Image.Image) -> Image.Image:
    """Cut an elongated image into equal segments, and stack them into a roughly square image."""
    if image.height > image.width:
        return _wrap_into_rows(image.transpose(Image.Transpose.TRANSPOSE)).transpose(
            Image.Transpose.TRANSPOSE
        )
    row_count = round(math.sqrt(image.width / image.height))
    pixels = np.pad(np.asarray(image), ((0, 0), (0, -image.width % row_count), (0, 0)), "edge")
    return Image.fromarray(np.vstack(np.hsplit(pixels, row_count)))


def _split_planes(image: Image.Image) -> np.ndarray:
    """Return an RGB image as uint8 [3, H, W], or as [1, H, W] if its channels are equal."""
    planes = np.asarray(image).transpose(2, 0, 1).copy()  # contiguous planes compare faster
    return planes[:1].copy() if (planes[0] == planes[1:]).all() else planes


def decode_image(
    content: bytes, resolution: int, ranges: PixelRanges | None = None
) -> DecodedImage:
    """Decode an image file and resize it to a square.

    Args:
        content: The bytes of the file.
        resolution: The height and width of the result.
        ranges: The pixel range of each sample type, for files with over 8 bits per sample. None
            selects the preprocessing of `split_version` 1.

    Returns:
        The image. If its sample type is not in `ranges`, it has bounds but no planes.
    """
    size = (resolution, resolution)
    if ranges is None:
        image = _convert_to_rgb(_open_image(content, resolution))
        resized = image.resize(size, Image.Resampling.BILINEAR)
        return DecodedImage(_split_planes(resized), compute_digest(image.tobytes()), image.size)

    # `pixel_digest` determines the split, so it must not depend on `ranges` or `resolution`.
    bounds, is_animated = None, False
    if samples := read_samples(content):
        bounds, digest = measure_bounds(samples.values), compute_digest(samples.values.tobytes())
        if samples.alpha is not None and samples.alpha.min() < 255:
            digest = compute_digest(digest + samples.alpha.tobytes())
        if bounds.sample_type not in ranges:
            height, width, _ = samples.values.shape
            return DecodedImage(
                np.empty((0, *size), np.uint8), digest, (width, height), bounds=bounds
            )
        image = _convert_to_rgb(samples.to_image(ranges[bounds.sample_type]))
    else:
        file = _open_image(content, resolution)
        is_animated = file.format not in ("MPO", "TIFF") and getattr(file, "is_animated", False)
        canonical = image = _convert_to_rgb(file)
        if resolution > JPEG_DRAFT_SIZE and file.format in ("JPEG", "MPO"):
            canonical = _convert_to_rgb(_open_image(content, JPEG_DRAFT_SIZE))
        digest = compute_digest(canonical.tobytes())
    is_wrapped = max(image.size) >= MIN_WRAP_ASPECT_RATIO * min(image.size)
    resized = (_wrap_into_rows(image) if is_wrapped else image).resize(
        size, Image.Resampling.BILINEAR
    )
    thumbnail = resized.convert("L").resize((THUMBNAIL_SIZE,) * 2, Image.Resampling.BILINEAR)
    return DecodedImage(
        _split_planes(resized),
        digest,
        image.size,
        thumbnail.tobytes(),
        bounds,
        is_wrapped,
        is_animated,
    )


def describe_conversions(origin: object, wrapped_count: int, animated_count: int) -> Iterator[str]:
    """Yield a message for the wrapped images of `origin`, and one for its animations, if any."""
    if wrapped_count:
        yield (
            f"Wrapped into rows before resizing: {wrapped_count:,} of {origin}, "
            f"with an aspect ratio of {MIN_WRAP_ASPECT_RATIO}:1 or more."
        )
    if animated_count:
        yield f"Only the first frame is used: {animated_count:,} of {origin} are animations."


def map_image_files[T](
    function: Callable[[bytes], T], paths: Sequence[str], resolution: int, description: str
) -> Iterator[list[tuple[str, T]]]:
    """Apply `function` to the content of each file, in a thread pool.

    Args:
        function: Receives the bytes of one file.
        paths: The files to read.
        resolution: The size of the decoded images, which determines the length of a chunk.
        description: The label of the progress bar.

    Yields:
        Chunks of (path, result) pairs, in order, without the files that failed.

    Raises:
        UserError: After the last chunk, if any file failed. The message lists the files.
    """
    failures: list[str] = []

    def process_batch(batch: Sequence[str]) -> list[tuple[str, T]]:
        results = []
        for path in batch:
            try:
                results.append((path, function(Path(path).read_bytes())))
            except Image.UnidentifiedImageError:
                failures.append(f"{path} (empty, or in an unsupported format)")
            except Exception as error:  # each format's decoder raises its own types
                failures.append(f"{path} ({getattr(error, 'strerror', None) or error})")
        return results

    thread_count = min(os.cpu_count() or 1, 16)
    chunk_size = min(2048, max(thread_count, CHUNK_BYTES // (3 * resolution**2)))
    with (
        ThreadPoolExecutor(thread_count) as pool,
        report_progress(description, len(paths)) as advance_progress,
        warnings.catch_warnings(action="ignore"),
    ):
        for chunk in batched(paths, chunk_size):
            chunk_results = []
            for results in pool.map(process_batch, batched(chunk, 8)):
                chunk_results += results
                advance_progress(len(results))
            yield chunk_results
    if failures:
        omitted_count = len(failures) - MAX_REPORTED_FAILURES
        raise UserError(
            f"{len(failures):,} of the images cannot be read. Replace or remove: "
            + "; ".join(sorted(failures)[:MAX_REPORTED_FAILURES])
            + (f"; and {omitted_count:,} more" if omitted_count > 0 else "")
        )
