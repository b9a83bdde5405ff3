"""A plug-in's settings class: its validation, and the schema that a study stores."""

import inspect
from collections.abc import Mapping
from dataclasses import field, make_dataclass, replace
from typing import Annotated, Any, ClassVar, get_args, get_origin, get_type_hints

from trainables.errors import UserError, add_error_context
from trainables.settings import ADDED_DEFAULTS, RECIPES, Rule, Settings, Value

VALUE_TYPES: dict[str, type[Value]] = {cls.__name__: cls for cls in (bool, int, float, str)}
# A setting is also a key of a config, and a column of trials.parquet.
RESERVED_NAMES = {
    *("method", "task", "recipe", "steps", "seed", "format", "settings"),
    *("_run_options", "_resources"),  # of `trainables.tune`, which imports Ray
    *("data", "source", "target", "val", "test", "unlabelled", "trial", "phase", "state", "parent"),
    *("objective", "merit", "seconds", "node", "device", "dtype", "threads", "error", "ended_at"),
    *("val_accuracy", "val_balanced_accuracy", "test_accuracy", "test_balanced_accuracy"),
    *("config", "answers", "val_hits", "test_hits", "resize_size", "split_version"),
}


def _get_rule(hint: object) -> Rule:
    """Return the rule of `Annotated[float, Rule(...)]`, or a default one for a bare `float`."""
    value_type, *annotations = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    if value_type not in VALUE_TYPES.values():
        raise UserError("the type must be bool, int, float or str.")
    default = Rule(value_type, "", parse_text=str if value_type is str else None)
    return next((item for item in annotations if isinstance(item, Rule)), default)


def _create_settings_class(
    base: type, settings: dict[str, tuple[Rule, Value]], **attributes: object
) -> type[Settings]:
    fields = [
        (name, Annotated[rule.value_type, rule], field(default=value))
        for name, (rule, value) in settings.items()
    ]
    return make_dataclass(base.__name__, fields, bases=(base,), namespace=attributes, frozen=True)


def build_settings_class(settings_class: type[Settings], title: str) -> type[Settings]:
    """Return a plug-in's `settings_class` as a validated frozen dataclass.

    It does not inherit the title, `has_paper` or the ablations of a built-in method. `title` is
    used unless the class declares one. A name of `ADDED_DEFAULTS` with a type annotation is the
    plug-in's own setting, and one without sets the default of the built-in setting.
    """
    user_classes = [
        cls for cls in settings_class.__mro__[:-1] if not cls.__module__.startswith("trainables.")
    ]
    declared = {name: value for cls in reversed(user_classes) for name, value in vars(cls).items()}
    hints, settings = get_type_hints(settings_class, include_extras=True), {}
    annotated = {name for cls in user_classes for name in inspect.get_annotations(cls)}
    shadowed_names = frozenset(annotated & ADDED_DEFAULTS.keys())
    for name, value in declared.items():
        if name not in hints and name[0] != "_" and isinstance(value, Value):
            raise UserError(f"add a type annotation, as in {name}: {type(value).__name__} = …")
    class_attributes = get_type_hints(Settings).keys() - Settings.get_rules()  # such as `title`
    for name, hint in hints.items():
        if get_origin(hint) is ClassVar or name in class_attributes:
            continue
        with add_error_context(f"the setting {name}"):
            if name in RESERVED_NAMES or name != name.lower():
                raise UserError("must have a lowercase name that is not a config key or a column.")
            if not hasattr(settings_class, name):
                raise UserError("has no default.")
            base_rule = None if name in shadowed_names else Settings.get_rules().get(name)
            rule = base_rule or _get_rule(hint)
            settings[name] = rule, rule.parse(getattr(settings_class, name))
    # A CUDA graph would freeze any Python state of the step, and verification might miss that.
    settings["engine"] = Settings.get_rules()["engine"], declared.get("engine", "eager")
    user_defaults = {name: value for name, (_, value) in settings.items() if name in declared}

    def get_derived_defaults(values: Mapping[str, Value]) -> dict[str, Value]:
        builtin = {name: value for name, value in values.items() if name not in shadowed_names}
        derived = settings_class.get_derived_defaults(builtin)
        return {name: value for name, value in derived.items() if name not in user_defaults}

    return _create_settings_class(
        settings_class,
        settings,
        shadowed_names=shadowed_names,
        title=declared.get("title", title),
        has_paper=declared.get("has_paper", False),
        ablations=declared.get("ablations", Settings.ablations),
        # The plug-in's defaults apply to every recipe.
        recipe_overrides={
            recipe: {
                **settings_class.recipe_overrides.get(recipe, {}),
                **user_defaults,
                **declared.get("recipe_overrides", {}).get(recipe, {}),
            }
            for recipe in RECIPES
        },
        get_derived_defaults=declared.get("get_derived_defaults")
        or staticmethod(get_derived_defaults),
    )


def serialize_settings_schema(settings_class: type[Settings]) -> dict[str, Any]:
    """Return the schema that tables and reports need to open a study without the plug-in."""
    settings = {
        name: {"kind": rule.value_type.__name__, "default": getattr(settings_class, name)}
        | {"meaning": rule.description, "least": rule.least, "most": rule.most}
        for name, rule in settings_class.get_rules().items()
        if name not in Settings.get_rules() or name in settings_class.shadowed_names
    }
    companions = {name: list(metrics) for name, metrics in settings_class.companion_metrics.items()}
    schema = {
        "title": settings_class.title,
        "has_paper": settings_class.has_paper,
        "companions": companions,
    }
    return schema | {"settings": settings}


def deserialize_settings_schema(schema: dict[str, Any]) -> type[Settings]:
    """Return a settings class for a stored `schema`.

    String settings accept any value, because they were validated when the study was created.
    """
    settings = {}
    for name, entry in schema["settings"].items():
        rule = Rule(VALUE_TYPES[entry["kind"]], entry["meaning"], entry["least"], entry["most"])
        settings[name] = (
            replace(rule, parse_text=str) if rule.value_type is str else rule,
            entry["default"],
        )
    return _create_settings_class(
        Settings,
        settings,
        shadowed_names=frozenset(settings.keys() & Settings.get_rules().keys()),
        title=schema["title"],
        has_paper=schema["has_paper"],
        companion_metrics=schema["companions"],
    )
