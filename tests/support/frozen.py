"""A small dataset and config for the frozen recipe, whose backbone has fixed random weights."""

from support.custom_datasets import load_custom_splits
from support.images import create_domain
from trainables.config import Config

FROZEN_SETTINGS = {"backbone": "test_vit", "weights": "none", "image_size": 48, "batch_size": 8}
FROZEN_OPTIONS = ["--recipe=frozen", *(f"--set={k}={v}" for k, v in FROZEN_SETTINGS.items())]
EXTENSIONS = {
    **{"centering": 1, "class_confusion": 1, "marginal_entropy": 1, "neighbor_consistency": 1},
    **{"nu": 1, "distort": 1, "augment": 0.5, "tau": 0.3},
}


def create_frozen_config(method="uarn", **overrides):
    values = {"method": method, "recipe": "frozen", "steps": 9} | FROZEN_SETTINGS
    return Config.parse(values | overrides)


def create_splits(images_per_class=6):
    """Write the source `a` and the darker target `b`, and load them."""
    create_domain("a", images_per_class, resolution=48)
    create_domain("b", images_per_class, resolution=48, shade=160)
    return load_custom_splits(48)
