"""The built-in methods, as import strings, so that looking one up does not import torch."""

import pkgutil

from trainables.errors import match_choice
from trainables.plugins import loader
from trainables.settings import Settings

METHODS = {
    "uarn": ("trainables.uarn.settings:UarnSettings", "trainables.uarn.method:Uarn"),
    "htan": ("trainables.htan.settings:HtanSettings", "trainables.htan.method:Htan"),
    "dann": ("trainables.baselines.settings:DannSettings", "trainables.baselines.methods:Dann"),
    "source-only": (
        "trainables.baselines.settings:SourceOnlySettings",
        "trainables.baselines.methods:SourceOnly",
    ),
}


def resolve_method_name(raw_name: object, description: str = "a method") -> str:
    """Return the canonical name of a built-in method or a plug-in, or raise `UserError`."""
    if isinstance(raw_name, str) and ":" in raw_name:
        return loader.validate_name(raw_name.strip())
    return match_choice(
        raw_name, METHODS, description, f"Use {', '.join(METHODS)}, or package.module:Class."
    )


def get_settings_class(method: str) -> type[Settings]:
    """Return the settings class of `method`. A plug-in is imported."""
    if method not in METHODS:
        return loader.get_plugin(method).settings
    return pkgutil.resolve_name(METHODS[method][0])


def get_base_method(method: str) -> str:
    """Return the built-in method whose settings `method` uses or extends."""
    settings_class = get_settings_class(method)
    return next(
        (name for name in METHODS if issubclass(settings_class, get_settings_class(name))),
        "source-only",
    )


def get_method_class(method: str) -> type:
    """Return the `Method` subclass of `method`, which imports torch."""
    if method not in METHODS:
        return loader.get_plugin(method).method
    return pkgutil.resolve_name(METHODS[method][1])
