"""Writing and loading custom datasets. By default, the source is `a` and the target is `b`."""

import os
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from support.images import CLASSES, create_domain, save_image
from trainables.data import loading
from trainables.data.files import file_sets
from trainables.data.tasks import CUSTOM_TASK, TASKS, DataPaths

TRAIN = ("train", "dann", "--source", "a", "--target", "b", "--out", "m", "--set", "batch_size=16")


def load_custom_splits(resolution=24, **path_fields):
    data_paths = DataPaths(**{"source": "a", "target": "b"} | path_fields)
    return loading.load_splits(CUSTOM_TASK, data_paths, resolution)


def collect_labels(source="a", target="b", task=CUSTOM_TASK, **path_fields):
    """Return {set name: {relative path: class name, or None if the image is unlabeled}}."""
    custom_paths = {"source": source, "target": target} if task == CUSTOM_TASK else {}
    sets = file_sets.collect_file_sets(TASKS[task], DataPaths(**custom_paths, **path_fields))
    return {
        name: {
            os.path.relpath(path): sets.classes[label] if label >= 0 else None
            for path, label in zip(files.paths, files.labels, strict=True)
        }
        for name, files in sets.files.items()
    }


def write_list(list_path, rows, template, header=""):
    """Write `template` for each row. Its `{number}` numbers `CLASSES` in reverse order."""
    Path(list_path).parent.mkdir(parents=True, exist_ok=True)
    lines = (
        template.format(path=path, label=label, number=2 - CLASSES.index(label))
        for path, label in rows
    )
    Path(list_path).write_text(header + "".join(lines), newline="")


def write_flat_list(labels, separator=" ", name="l"):
    """Write an image for each of `labels`, and `name`.txt. Return each label by its path."""
    rows = {str(save_image(f"{name}/{index}.png")): label for index, label in enumerate(labels)}
    Path(f"{name}.txt").write_text("\n".join(map(separator.join, rows.items())))
    save_image("unlabelled/1.png")
    return rows


def write_tiff_set(directory, convert, images_per_class=4):
    """Write `convert(pixels in 0..1, index)` for each image, and return the 8-bit originals."""
    originals = {}
    for index, (path, _) in enumerate(create_domain(directory, images_per_class)):
        pixels = np.asarray(Image.open(path))
        Path(path).unlink()
        tiff_path = str(Path(path).with_suffix(".tif"))
        tifffile.imwrite(tiff_path, convert(pixels / 255, index))
        originals[tiff_path] = pixels
    return originals
