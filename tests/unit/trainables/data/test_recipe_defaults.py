"""Default settings for a custom dataset."""

from functools import partial

import numpy as np
import pytest
from PIL import Image
from support.images import CLASSES, create_domain, save_image

from trainables.config import Config
from trainables.data import recipe_defaults
from trainables.data.files import file_sets
from trainables.data.tasks import CUSTOM_TASK, TASKS, DataPaths

DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"


@pytest.mark.parametrize(
    ("resolution", "is_color", "device", "overrides", "expected"),
    [
        (24, True, "cpu", {}, ("digits", "lenet", 28, False)),
        (300, True, "cpu", {}, ("frozen", DINOV2_SMALL, 224, False)),
        (60, True, "cpu", {"flip": False}, ("frozen", DINOV2_SMALL, 126, False)),
        (300, True, "cuda", {}, ("frozen", "vit_base_patch14_dinov2.lvd142m", 224, False)),
        (24, False, "cuda", {"recipe": "frozen"}, ("frozen", DINOV2_SMALL, 224, False)),
        (300, True, "cpu", {"flip": True}, ("photos", "resnet18", 112, True)),
        (300, True, "cpu", {"weights": "none"}, ("photos", "resnet18", 112, False)),
        (300, True, "cuda", {"backbone": "resnet50"}, ("photos", "resnet50", 224, False)),
        (300, False, "cuda", {}, ("characters", "resnet18", 224, False)),
        (300, True, "cpu", {"recipe": "photos"}, ("photos", "resnet50", 224, True)),
        (300, True, "cpu", {"backbone": "lenet"}, ("digits", "lenet", 32, False)),
        (24, False, "cpu", {"backbone": "resnet34"}, ("characters", "resnet34", 64, False)),
    ],
)
def test_defaults_depend_on_images_and_device(resolution, is_color, device, overrides, expected):
    noise = np.random.default_rng(0).integers(256, size=(resolution, resolution, 3), dtype=np.uint8)
    for name in (f"a/{CLASSES[0]}", f"a/{CLASSES[1]}", "b"):
        save_image(
            f"{name}/1.png",
            Image.fromarray(noise * np.uint8([1, 1, 0]) if is_color else noise[..., 0]),
        )
    sets = file_sets.collect_file_sets(TASKS[CUSTOM_TASK], DataPaths(source="a", target="b"))
    defaults = recipe_defaults.infer_recipe_defaults(sets, overrides, lambda: device == "cuda")
    flat_config = Config.parse(
        {"method": "uarn", "task": CUSTOM_TASK} | defaults | overrides
    ).to_flat_dict()
    assert (
        tuple(flat_config[name] for name in ("recipe", "backbone", "image_size", "flip"))
        == expected
    )


def test_defaults_account_for_backbone_choices():
    create_domain("a", 1, resolution=200)
    create_domain("b", 1, resolution=200)
    sets = file_sets.collect_file_sets(TASKS[CUSTOM_TASK], DataPaths(source="a", target="b"))
    infer_defaults = partial(recipe_defaults.infer_recipe_defaults, sets, {}, lambda: False)
    assert infer_defaults({"backbone": ("lenet", "lenet-bn")})["recipe"] == "digits"
    assert infer_defaults({"backbone": ("lenet", "resnet18")}) == infer_defaults()


@pytest.mark.parametrize(
    ("overrides", "varied"), [({"method": "lab.mine:Entropy"}, {}), ({}, {"erase": (0, 0.5)})]
)
def test_plugin_or_searched_augmentation_keeps_fine_tuning(overrides, varied):
    for name in (f"a/{CLASSES[0]}", f"a/{CLASSES[1]}", "b"):
        save_image(f"{name}/1.png", Image.new("RGB", (200, 200), "red"))
    sets = file_sets.collect_file_sets(TASKS[CUSTOM_TASK], DataPaths(source="a", target="b"))
    defaults = recipe_defaults.infer_recipe_defaults(sets, overrides, lambda: False, varied)
    assert (defaults["recipe"], defaults["backbone"]) == ("photos", "resnet18")
