"""The settings that determine cached features, and those that each recipe does not support."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

from trainables.errors import UserError, format_value
from trainables.settings import ADDED_DEFAULTS, FROZEN_RECIPE, LENETS, RECIPES, Settings, Value

ORIGINAL_VIEW = "original"
# These need a backbone pass in each step, so the frozen recipe keeps its own value of each.
FINE_TUNING_SETTINGS = ("flip", "erase", "invert", "trainable_blocks")
FROZEN_SETTINGS = ("temperature", "centering", "neighbor_consistency")  # no other recipe has them


class ExtractorSpec(NamedTuple):
    """The settings on which an image's features depend."""

    backbone: str
    weights: str
    image_size: int
    crop: float
    normalise: str
    grey: bool
    precision: str

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls(*(getattr(settings, name) for name in cls._fields))

    def build_settings(self) -> Settings:
        return Settings(**self._asdict(), trainable_blocks=0)


def check_recipe(
    recipe: str, settings_class: type[Settings], list_values: Callable[[str], Sequence[Value]]
) -> None:
    """Raise `UserError` if `list_values(name)` has a value that `recipe` would ignore."""
    is_frozen = recipe == FROZEN_RECIPE
    defaults = settings_class.get_recipe_defaults(recipe) | (
        RECIPES[recipe] if is_frozen else ADDED_DEFAULTS
    )
    names = settings_class.get_rules().keys() - settings_class.shadowed_names
    for name in filter(names.__contains__, FINE_TUNING_SETTINGS if is_frozen else FROZEN_SETTINGS):
        for value in list_values(name):
            if value != defaults[name]:
                raise UserError(
                    f"{name}={str(value).lower()} needs a backbone pass in each step, and the "
                    "frozen recipe trains on cached features. Remove it, or add --recipe photos."
                    if is_frozen
                    else f"{name} applies to --recipe frozen, and not to the recipe {recipe}."
                )
    for backbone in list_values("backbone") if is_frozen else ():
        if backbone in LENETS:
            raise UserError(
                f"the frozen recipe needs a timm backbone, not {format_value(backbone)}."
            )
