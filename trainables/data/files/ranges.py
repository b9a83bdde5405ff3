"""The range of sample values that a set of 16-bit, 32-bit or float images maps to 0..255."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

OUTLIER_PIXEL_FRACTION = 0.001  # clipped at each end, to ignore hot and dead pixels
TYPICAL_IMAGE_FRACTION = 0.9
MAX_SPAN_RATIO = 4  # the largest ratio between two spans that count as the same scale


class PixelRange(NamedTuple):
    """The sample values that are mapped to 0 and 255."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:.10g} to {self.high:.10g}"

    @property
    def span(self) -> float:
        return self.high - self.low

    def is_clipped_by(self, other: "PixelRange") -> bool:
        """Return whether less than 1 / MAX_SPAN_RATIO of this range lies inside `other`."""
        overlap = min(self.high, other.high) - max(self.low, other.low)
        return MAX_SPAN_RATIO * overlap < self.span


# By sample type, "integer" or "float". Files with 8 bits per sample need no range.
PixelRanges = Mapping[str, PixelRange]


class Bounds(NamedTuple):
    """The lowest and highest sample of one image, without its outlier pixels."""

    sample_type: str
    low: float
    high: float


def measure_bounds(samples: np.ndarray) -> Bounds:
    """Return the bounds of `samples`, [H, W, C]. NaN and infinite values are ignored."""
    sample_type = "float" if samples.dtype.kind == "f" else "integer"
    values = samples[np.isfinite(samples)]
    if not values.size:
        return Bounds(sample_type, 0, 0)
    channel_count = samples.shape[2]
    outlier_count = channel_count * math.ceil(OUTLIER_PIXEL_FRACTION * values.size / channel_count)
    indices = [min(outlier_count, values.size - 1), max(values.size - 1 - outlier_count, 0)]
    values.partition(indices)
    low, high = values[indices]
    if low >= high:  # the image is constant except for its outliers
        low, high = values.min(), values.max()
    return Bounds(sample_type, float(low), float(high))


def choose_ranges(image_bounds: Iterable[Bounds]) -> dict[str, PixelRange]:
    """Return one range per sample type, from the `image_bounds` of a set's images."""
    bounds_by_type: dict[str, list[tuple[float, float]]] = {}
    for sample_type, low, high in image_bounds:
        bounds_by_type.setdefault(sample_type, []).append((low, high))
    return {name: _choose_range(np.array(bounds_by_type[name])) for name in sorted(bounds_by_type)}


def _choose_range(bounds: np.ndarray) -> PixelRange:
    """Return the range that covers `bounds`, [N, 2], except for outlier images."""
    if (has_contrast := bounds[:, 0] < bounds[:, 1]).any():
        bounds = bounds[has_contrast]
    lows, highs = bounds.T
    typical_low = np.quantile(lows, 1 - TYPICAL_IMAGE_FRACTION, method="higher")
    typical_high = np.quantile(highs, TYPICAL_IMAGE_FRACTION, method="lower")
    margin = (MAX_SPAN_RATIO - 1) * abs(typical_high - typical_low)
    low = float(lows[lows >= typical_low - margin].min())
    high = float(highs[highs <= typical_high + margin].max())
    if 0 < low < high / 2:
        low = 0.0  # zero stays black, unless that wastes over half of the gray levels
    if low >= high:  # every image is blank
        high = low + max(abs(low), 1)
    # Rounded outward, so that adding an image rarely changes the range and invalidates the cache.
    step = 2.0 ** (math.floor(math.log2(high - low)) - 4)
    return PixelRange(math.floor(low / step) * step, math.ceil(high / step) * step)


def describe_ranges(ranges: PixelRanges) -> str:
    """Return `ranges` as text, such as "0 to 4096 (integer)"."""
    return " and ".join(f"{pixel_range} ({name})" for name, pixel_range in ranges.items())
