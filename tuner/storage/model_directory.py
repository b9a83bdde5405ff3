"""The model directory that `train` writes and `predict` reads."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

from trainables.config import Config
from trainables.errors import UserError
from trainables.serialization import check_format, from_stored, to_stored, translate_parse_errors
from tuner.storage import config_file

if TYPE_CHECKING:
    from trainables.data.files.ranges import PixelRange, PixelRanges
    from trainables.data.splits import DataSplits

FORMAT = 2
CONFIG_FILE, METADATA_FILE = "config.yaml", "model.json"
TRAINING_DATABASE, SEEDS_DIRECTORY = "training.db", "seeds"
WEIGHTS_FILE, METRICS_FILE, CURVES_FILE = "model.safetensors", "metrics.json", "curves.parquet"
METADATA_KEYS = {
    "classes": "classes",
    "channels": "channels",
    "fingerprint": "fingerprint",
    "pixel_ranges": "pixel_ranges",
}


@dataclass(frozen=True)
class ModelMetadata:
    """The contents of model.json."""

    classes: list[str]
    channels: int
    fingerprint: str
    # None scales each image separately, as in format 1. The fingerprint covers the ranges.
    pixel_ranges: PixelRanges | None = field(default=None, compare=False)

    @classmethod
    def from_data(cls, data: DataSplits, fingerprint: str) -> Self:
        """Return the metadata of a model that is trained on `data` and has `fingerprint`."""
        return cls(list(data.classes), data.channels, fingerprint, data.pixel_ranges)

    def dump(self) -> str:
        """Return the text of model.json."""
        return json.dumps(
            {"format": FORMAT} | to_stored(self, METADATA_KEYS), indent=2, ensure_ascii=False
        )

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read model.json from `directory`."""
        with translate_parse_errors(directory / METADATA_FILE):
            stored = json.loads((directory / METADATA_FILE).read_bytes())
            version = check_format(stored.pop("format"), FORMAT)
            if version > 1 and (ranges := stored["pixel_ranges"]) is not None:
                stored["pixel_ranges"] = {name: _parse_range(*ranges[name]) for name in ranges}
            return cls(**from_stored(stored, METADATA_KEYS))


def _parse_range(low: float, high: float) -> PixelRange:
    from trainables.data.files.ranges import PixelRange  # it imports numpy

    if not -math.inf < low < high < math.inf:
        raise ValueError(f"low={low} must be finite and below high={high}")
    return PixelRange(low, high)


def read_model_directory(directory: Path) -> tuple[Config, ModelMetadata]:
    """Return the config and metadata in `directory`. Raise `UserError` if it has no model."""
    if (directory / "best.yaml").is_file() and not (directory / METADATA_FILE).is_file():
        raise UserError(
            f"{directory} is a study. Train a model first: train {directory / 'best.yaml'}"
        )
    for name in (METADATA_FILE, CONFIG_FILE, WEIGHTS_FILE):
        if not (directory / name).is_file():
            raise UserError(
                f"{directory} is not a model, or `train` has not finished: it has no {name}."
            )
    raw_values, _ = config_file.read_config(directory / CONFIG_FILE)
    return Config.parse(raw_values), ModelMetadata.load(directory)
