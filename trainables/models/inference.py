"""Inference on image files with a saved model."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file

from trainables.data.files.decoding import (
    DecodedImage,
    decode_image,
    describe_conversions,
    map_image_files,
)
from trainables.data.files.ranges import PixelRanges, choose_ranges, describe_ranges
from trainables.data.files.samples import check_page_count
from trainables.errors import UserError
from trainables.models.predictor import Predictor


def load_weights(model: Predictor, path: Path) -> None:
    """Load the safetensors file at `path` into `model`, or raise `UserError`."""
    try:
        model.method.load_state_dict(load_file(path))
    except (SafetensorError, RuntimeError):
        raise UserError(
            f"{path} is damaged, or does not match the config in its directory."
        ) from None


def predict_files(
    model: Predictor, paths: Sequence[str], ranges: PixelRanges | None
) -> list[tuple[int, float]]:
    """Return the predicted class index and its probability for each of `paths`.

    `ranges` are the pixel ranges of the training data, as `decode_image` takes them.
    """
    results: dict[str, tuple[int, float]] = {}
    bounds, wrapped_count, animated_count = [], 0, 0
    for path, image, result in _classify_files(model, paths, ranges):
        bounds += [image.bounds] if image.bounds else []
        if result:
            results[path] = result
            wrapped_count += image.is_wrapped
            animated_count += image.is_animated
    measured = choose_ranges(bounds)
    # Blank images carry no information about the sample range.
    informative = choose_ranges(bound for bound in bounds if bound.low < bound.high)
    messages = list(_check_ranges(informative, ranges or {}))
    if remaining := [path for path in paths if path not in results]:
        for path, image, result in _classify_files(model, remaining, measured):
            assert result
            results[path] = result
            wrapped_count += image.is_wrapped
    for message in [*messages, *describe_conversions("the images", wrapped_count, animated_count)]:
        print(message, file=sys.stderr)
    return [results[path] for path in paths]


def _check_ranges(measured: PixelRanges, stored: PixelRanges) -> Iterator[str]:
    """Yield a message for each range in use. Raise `UserError` if `stored` clips the images."""
    for sample_type, image_range in measured.items():
        if not (model_range := stored.get(sample_type)):
            description = describe_ranges({sample_type: image_range})
            yield f"Pixel range: {description}, from these images: the model has none for the type."
            continue
        if image_range.is_clipped_by(model_range):
            raise UserError(
                f"the {sample_type} samples of these images range from {image_range}, and the "
                f"model's pixel range is {model_range}. Convert them to that range, or train with "
                "them as --target."
            )
        suffix = (
            f" These images span only {image_range}."
            if model_range.is_clipped_by(image_range)
            else ""
        )
        yield f"Pixel range: {describe_ranges({sample_type: model_range})}, as in training.{suffix}"


def _classify_files(
    model: Predictor, paths: Sequence[str], ranges: PixelRanges | None
) -> Iterator[tuple[str, DecodedImage, tuple[int, float] | None]]:
    """Yield (path, image, prediction), uncached. The prediction is None if `ranges` lacks one."""
    size, all_readable = model.settings.resize_size, True

    def decode_file(content: bytes) -> DecodedImage:
        if ranges is None:  # otherwise `decode_image` checks it
            check_page_count(content)
        return decode_image(content, size, ranges)

    expected_paths = iter(paths)
    for chunk in map_image_files(decode_file, paths, size, "Predicting"):
        # After an unreadable image, the others are decoded only to report all errors at once.
        all_readable = (
            all_readable and bool(chunk) and all(path == next(expected_paths) for path, _ in chunk)
        )
        if not all_readable:
            continue
        yield from ((path, image, None) for path, image in chunk if not len(image.planes))
        if decoded := [(path, image) for path, image in chunk if len(image.planes)]:
            shape = (max(len(image.planes) for _, image in decoded), size, size)
            images = np.stack([np.broadcast_to(image.planes, shape) for _, image in decoded])
            confidences, labels = model.predict(images)[0].max(1)
            results = zip(labels.tolist(), confidences.tolist(), strict=True)
            yield from ((*item, result) for item, result in zip(decoded, results, strict=True))
