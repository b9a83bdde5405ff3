"""Default settings for a custom dataset: this project's heuristics, not those of a paper."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType
from typing import Any

import joblib
import numpy as np

from trainables.data.files.decoding import decode_image
from trainables.data.files.file_sets import FileSets
from trainables.data.files.ranges import choose_ranges
from trainables.features.spec import FINE_TUNING_SETTINGS
from trainables.settings import FROZEN_RECIPE, FROZEN_STEPS, LENETS, PRETRAINED_RECIPES, Value

SAMPLE_SIZE = 32
MAX_LENET_RESOLUTION = 48
GPU_FROZEN_BACKBONE = "vit_base_patch14_dinov2.lvd142m"
MAX_IMAGES_PER_CPU = 10_000  # about half an hour of extraction at full size
REDUCED_IMAGE_SIZE = 126  # 9x9 patches, at a third of the cost
MAX_GRAY_CHROMA = 8  # out of 255; compression and scanners add this much color to a gray image


def _inspect_domain(paths: Sequence[str]) -> tuple[float, bool]:
    """Return the median resolution of a sample of `paths`, and whether the sample is grayscale."""
    resolutions, chromas = [], []
    for path in paths[:: math.ceil(len(paths) / SAMPLE_SIZE)]:
        with suppress(Exception):  # `load_splits` reports all unreadable files in one error
            content = Path(path).read_bytes()
            if (image := decode_image(content, 16, {})).bounds:
                image = decode_image(content, 16, choose_ranges([image.bounds]))
            resolutions.append(math.sqrt(math.prod(image.original_size)))
            chromas.append(np.ptp(image.planes, axis=0).max())
    return (
        float(np.median(resolutions or [MAX_LENET_RESOLUTION])),
        bool(np.median(chromas or [0]) <= MAX_GRAY_CHROMA),
    )


def _requires_fine_tuning(values: Mapping[str, object]) -> bool:
    """Return whether the user chose a recipe, a plug-in, or something that needs fine-tuning."""
    names = {"recipe", "backbone", "weights", "crop", "head_lr", "nesterov", *FINE_TUNING_SETTINGS}
    if values.get("flip") is False:  # the frozen recipe never flips
        names.remove("flip")
    return ":" in str(values.get("method")) or not names.isdisjoint(values)


def _select_extractor(resolution: float, image_count: int, uses_gpu: bool) -> dict[str, Value]:
    """Return the frozen backbone and image size: the most accurate that is fast enough."""
    if uses_gpu:
        return {"backbone": GPU_FROZEN_BACKBONE}
    is_reduced = (
        resolution <= REDUCED_IMAGE_SIZE / 2
        or image_count > MAX_IMAGES_PER_CPU * joblib.cpu_count()
    )
    return {"image_size": REDUCED_IMAGE_SIZE} if is_reduced else {}


def infer_recipe_defaults(
    file_sets: FileSets,
    overrides: Mapping[str, object],
    has_gpus: Callable[[], bool],
    varied: Mapping[str, Any] = MappingProxyType({}),
) -> dict[str, Value]:
    """Infer a recipe, settings and a step count from the images and the hardware.

    Args:
        file_sets: The dataset's files.
        overrides: The values that the user set. If they include a recipe, only the step count is
            inferred.
        has_gpus: Returns whether training will use a GPU. It is not called for LeNet.
        varied: The ranges and choices of the user's search space, if any.

    Returns:
        The inferred values that are not in `overrides`.
    """
    (source_resolution, is_source_gray), (target_resolution, is_target_gray) = (
        _inspect_domain(file_sets.files[domain].paths) for domain in ("source", "target")
    )
    resolution = min(source_resolution, target_resolution)
    source_size = len(file_sets.files["source"].paths)
    defaults: dict[str, Value]
    if candidates := [overrides["backbone"]] if "backbone" in overrides else varied.get("backbone"):
        uses_lenet = all(backbone in LENETS for backbone in candidates)
    elif "recipe" in overrides:
        uses_lenet = overrides["recipe"] not in PRETRAINED_RECIPES
    else:
        uses_lenet = resolution <= MAX_LENET_RESOLUTION
    is_gray = is_source_gray and is_target_gray
    if overrides.get("recipe") == FROZEN_RECIPE or not (
        uses_lenet or is_gray or _requires_fine_tuning({**overrides, **varied})
    ):
        image_count = source_size + len(file_sets.files["target"].paths)
        defaults = {"recipe": FROZEN_RECIPE} | _select_extractor(
            resolution, image_count, has_gpus()
        )
        steps = int(np.clip(9 * (source_size // 200), FROZEN_STEPS, 10 * FROZEN_STEPS))
    elif uses_lenet:
        defaults = {"recipe": "digits", "image_size": 28 if resolution <= 28 else 32}
        steps = 900 if source_size <= 10_000 else 2700
    else:
        uses_gpu = has_gpus()
        defaults = {
            "recipe": "characters" if is_gray else "photos",
            # Horizontal flips corrupt text, and images of text cannot be detected reliably.
            "flip": False,
            "image_size": int(
                np.clip(32 * math.ceil(resolution / 16), 64, 224 if uses_gpu else 112)
            ),
        }
        defaults |= {} if uses_gpu else {"backbone": "resnet18", "batch_size": 32}
        steps = 9 * int(np.clip(source_size // 150, 20, 100)) * (5 if uses_gpu else 1)
    defaults = ({} if "recipe" in overrides else defaults) | {"steps": steps}
    return {name: value for name, value in defaults.items() if name not in overrides}
