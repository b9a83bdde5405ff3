"""Recipe defaults and derived defaults."""

import pytest

from search_spaces.space import load_default_space
from trainables.config import Config
from trainables.settings import ADDED_DEFAULTS


@pytest.mark.parametrize(
    ("raw_values", "expected"),
    [
        (
            {"method": "uarn", "task": "oracle241"},
            "backbone=resnet18 image_size=224 batch_size=36 steps=100000 lr=0.001 mu=0.1 lam=0.2 "
            "tau=0.85 transform=flip erase=0.5 bottleneck=0 normalise=fixed schedule=poly",
        ),
        (
            {"method": "htan", "task": "office-home:art-clipart"},
            "backbone=resnet50 bottleneck=256 batch_size=64 lr=0.001 order=6 crop=0.875 flip=True",
        ),
        ({"method": "uarn", "recipe": "photos", "flip": "no"}, "transform=rotation"),
    ],
)
def test_recipe_defaults_match_the_papers(raw_values, expected):
    values = Config.parse(raw_values).to_flat_dict()
    assert set(expected.split()) <= {f"{name}={value}" for name, value in values.items()}


@pytest.mark.parametrize(
    ("changes", "explicit", "expected_additions"),
    [
        ({"flip": True}, (), {"transform": "flip"}),
        ({"flip": True}, ("transform",), {}),
        ({"flip": True, "transform": "rotation"}, (), {}),
        ({"lr": 0.1}, (), {}),
    ],
)
def test_add_derived_defaults_adds_only_altered_values(changes, explicit, expected_additions):
    config = Config.parse({"method": "uarn", "transform": "scale"})
    assert config.add_derived_defaults(changes, explicit) == changes | expected_additions


def test_digest_omits_newer_settings_at_their_defaults():
    config = Config.parse({"method": "uarn", "batch_size": 4, "trainable_blocks": "all"})
    assert config.compute_digest() == "73aea13b4eab89c5"  # as in release 0.1.0
    changed = config.apply_overrides({"optimizer": "adamw"})
    assert changed.compute_digest() != config.compute_digest()
    assert len({config, changed, changed.apply_overrides({"optimizer": "sgd"})}) == 2
    assert ADDED_DEFAULTS.items() <= config.settings.items()


@pytest.mark.parametrize(
    ("recipe", "expected_lr"), [("digits", 1e-3), ("photos", 3e-5), ("frozen", 1e-3)]
)
def test_adamw_has_its_own_learning_rate_inside_its_own_range(recipe, expected_lr):
    config = Config.parse({"method": "uarn", "recipe": recipe, "optimizer": "adamw"})
    assert config.settings["lr"] == expected_lr
    assert expected_lr in load_default_space("uarn", recipe, optimizer="adamw").entries["lr"]
