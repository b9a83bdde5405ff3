"""Inference on image files with a model that `train` saved."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from trainables.errors import UserError
from tuner.storage import model_directory, plugin_check

if TYPE_CHECKING:
    import pandas as pd

PathLike = str | os.PathLike[str]


def predict(
    model: PathLike, images: PathLike | Iterable[PathLike], data: PathLike | None = None
) -> "pd.DataFrame":
    """Classify image files with a trained model.

    Args:
        model: The model directory that `train` wrote.
        images: A directory, a list file or an image file, or an iterable of these.
        data: The directory in which to search for the images of a list file.

    Returns:
        One row per image, with the columns `path`, `label` and `confidence`.

    Raises:
        UserError: If the model or the images are missing or invalid.
    """
    from trainables.data.files.listing import read_listing

    directory = Path(model).expanduser()
    config, metadata = model_directory.read_model_directory(directory)
    data_directory = Path(data).expanduser() if data else None
    paths = [
        path
        for origin in ([images] if isinstance(images, str | os.PathLike) else images)
        for path in read_listing(Path(origin).expanduser(), data_directory).paths
    ]
    if not paths:
        raise UserError("images is empty. Pass at least one directory, list file or image file.")

    plugin_check.check_code(config.method, metadata.fingerprint, directory)

    import pandas as pd

    from trainables.models import inference
    from trainables.models.predictor import Predictor
    from trainables.training import devices

    predictor = Predictor(config, metadata.channels, len(metadata.classes), devices.select_device())
    inference.load_weights(predictor, directory / model_directory.WEIGHTS_FILE)
    labels, confidences = zip(
        *inference.predict_files(predictor, paths, metadata.pixel_ranges), strict=True
    )
    return pd.DataFrame(
        {
            # CSV and Parquet files cannot store a path that is not valid UTF-8.
            "path": [os.fsencode(path).decode(errors="backslashreplace") for path in paths],
            "label": [metadata.classes[label] for label in labels],
            "confidence": confidences,
        }
    )
