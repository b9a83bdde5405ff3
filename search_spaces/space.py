"""Search spaces: a range, a list of choices or a fixed value for each hyperparameter."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self, cast

from search_spaces.yaml_loader import load_yaml_mapping
from trainables.errors import UserError, add_error_context, format_list, format_value, match_choice
from trainables.registry import get_base_method, get_settings_class
from trainables.settings import (
    FROZEN_RECIPE,
    PRETRAINED_RECIPES,
    Rule,
    SelfTrainingSettings,
    Settings,
    Value,
)

TUNED_CONFIG_DIRECTORY = Path(__file__).with_name("tuned")  # configs for `train`
LOG_RULE = Rule(bool, "sample on a logarithmic scale")


@dataclass(frozen=True)
class Range:
    """An interval with inclusive bounds. If they are of type int, so are its values."""

    low: float
    high: float
    log: bool = False

    @property
    def is_integer(self) -> bool:
        return isinstance(self.low, int)

    def __contains__(self, value: object) -> bool:
        return self.low <= cast(float, value) <= self.high

    def normalize_value(self, value: float) -> float:
        """Map `value` to the unit interval, on the range's linear or logarithmic scale."""
        low, high, value = map(math.log if self.log else float, (self.low, self.high, value))
        return (value - low) / (high - low)

    def denormalize_value(self, position: float) -> float:
        """Invert `normalize_value`, and round the result to about three significant digits."""
        low, high = self.low, self.high
        value = low * (high / low) ** position if self.log else low + position * (high - low)
        scale = min(value, high - low) if self.log else high - low
        return round(value, None if self.is_integer else 2 - math.floor(math.log10(scale)))

    def create_grid(self, count: int) -> list[float]:
        """Return up to `count` evenly spaced distinct values, including both bounds."""
        inner = [self.denormalize_value(index / (count - 1)) for index in range(1, count - 1)]
        return list(dict.fromkeys([self.low, *inner, self.high]))

    def __str__(self) -> str:
        return f"{self.low:.12g} to {self.high:.12g}" + (" (log)" if self.log else "")


Choices = tuple[Value, ...]
Entry = Range | Choices | Value


@dataclass(frozen=True)
class Space:
    """A search space, with one entry per hyperparameter."""

    entries: dict[str, Entry]

    @classmethod
    def parse(cls, settings_class: type[Settings], raw_entries: Mapping[str, object]) -> Self:
        """Validate `raw_entries`, in the format of a space file, against `settings_class`."""
        entries = {}
        for raw_name, entry in raw_entries.items():
            if (name := settings_class.resolve_name(raw_name)) in entries:
                raise UserError(f"{format_value(name)} is specified twice.")
            with add_error_context(name):
                entries[name] = _parse_entry(settings_class.get_rules()[name], entry)
        return cls(entries)

    @property
    def varied(self) -> dict[str, Range | Choices]:
        """The hyperparameters that are searched."""
        return {
            name: entry for name, entry in self.entries.items() if isinstance(entry, Range | tuple)
        }

    @property
    def fixed(self) -> dict[str, Value]:
        """The hyperparameters that have a single value."""
        return {
            name: entry
            for name, entry in self.entries.items()
            if not isinstance(entry, Range | tuple)
        }

    def merge_overrides(self, other: Space) -> Space:
        """Return a copy in which the entries of `other` replace those of the same name."""
        return Space(self.entries | other.entries)

    def contains_settings(self, settings: Mapping[str, Value]) -> bool:
        """Return whether every searched value of `settings` lies in this space."""
        return all(settings[name] in entry for name, entry in self.varied.items())

    def clip_settings(self, settings: Mapping[str, Value]) -> dict[str, Value]:
        """Return the searched `settings`, clipped to their range or set to their first choice."""

        def clip_value(value: Value, entry: Range | Choices) -> Value:
            if isinstance(entry, Range):
                return min(max(cast(float, value), entry.low), entry.high)
            return value if value in entry else entry[0]

        return {name: clip_value(settings[name], entry) for name, entry in self.varied.items()}

    def list_values(self, name: str, default: Value) -> Choices:
        """Return `default`, and the choices or the bounds of the hyperparameter `name`."""
        entry = self.varied.get(name, ())
        values = (entry.low, entry.high) if isinstance(entry, Range) else entry
        return tuple(dict.fromkeys((default, *values)))

    def to_dict(self) -> dict[str, object]:
        """Return the mapping that `parse` converts back to this space."""
        return {
            name: asdict(entry) if isinstance(entry, Range) else entry
            for name, entry in self.entries.items()
        }


def _parse_entry(rule: Rule, raw_entry: object) -> Entry:
    if isinstance(raw_entry, dict):
        return _parse_range(rule, raw_entry)
    if not isinstance(raw_entry, list):
        if (
            isinstance(raw_entry, str)
            and not rule.parse_text
            and re.search(r"\(|\.\.|\d (-|to) \d", raw_entry)
        ):
            raise UserError(
                f"write a range as {{low: 0.1, high: 1}}, not as {format_value(raw_entry)}."
            )
        return rule.parse(raw_entry)
    choices = tuple(dict.fromkeys(map(rule.parse, raw_entry)))
    if not choices:
        raise UserError("the list of choices is empty.")
    return choices if len(choices) > 1 else choices[0]


def _parse_range(rule: Rule, raw_entry: dict[str, object]) -> Entry:
    if rule.parse_text:
        raise UserError("takes one name or a list of them, not a range.")
    if rule.value_type not in (int, float):
        example = ", ".join(rule.choices or ("true", "false"))
        raise UserError(f"takes choices, such as [{example}], not a range.")
    for key, value in raw_entry.items():
        if value == "":  # how YAML parses {low:1} and {low: 0,5}
            raise UserError(
                f"{format_value(key)} has no value. Put a space after each colon, "
                "and a point in decimals."
            )
        match_choice(key, ("low", "high", "log"), "a key of a range")
    with add_error_context("low"):
        low = cast(float, rule.parse(raw_entry.get("low")))
    with add_error_context("high"):
        high = cast(float, rule.parse(raw_entry.get("high")))
    with add_error_context("log"):
        log = bool(LOG_RULE.parse(raw_entry.get("log", False)))
    if low > high:
        raise UserError(f"low ({low:g}) is above high ({high:g}).")
    if log and low <= 0:
        raise UserError(f"a log range must start above 0, not at {low:g}.")
    return Range(low, high, log) if low < high else low


def parse_assignments(
    settings_class: type[Settings], assignments: Sequence[str]
) -> dict[str, Value]:
    """Parse `--set NAME=VALUE` options. A name may repeat only with the same value."""
    values: dict[str, Value] = {}
    with add_error_context("--set"):
        for item in assignments:
            if item.count("=") != 1:
                raise UserError(
                    f"expected one NAME=VALUE for each --set, not {format_value(item)}."
                )
            key, _, text = item.partition("=")
            ((name, value),) = settings_class.parse({key: text.strip()}).items()
            if values.setdefault(name, value) != value:
                raise UserError(
                    f"{name} is specified twice, as {values[name]} and as {value}. "
                    "Keep one, or list both as choices in a search's --space file."
                )
    return values


def _load_entries(method: str, path: Path) -> dict[str, Entry]:
    with add_error_context(path):
        return Space.parse(get_settings_class(method), load_yaml_mapping(path)).entries


def _select_values(method: str, by_method: Mapping[str, Any]) -> dict[str, object]:
    """Return the values under `all` and under the name of `method`, for its built-in settings."""
    base_method = get_base_method(method)
    raw_values = by_method["all"] | by_method.get(base_method, {})
    shadowed_names = get_settings_class(method).shadowed_names
    names = get_settings_class(base_method).get_rules().keys() - shadowed_names
    return {name: value for name, value in raw_values.items() if name in names}


def load_user_space(
    method: str, file: Path | None = None, assignments: Sequence[str] = ()
) -> Space:
    """Return the space in the `--space` `file`, overridden by the `--set` `assignments`."""
    return Space(
        (_load_entries(method, file) if file else {})
        | parse_assignments(get_settings_class(method), assignments)
    )


def _parse_plugin_ranges(settings_class: type[Settings]) -> Space:
    """Parse the `ranges` attribute of a plug-in's settings class."""
    for name, entry in settings_class.ranges.items():
        if not isinstance(entry, dict | list):
            raise UserError(f"{name} must be a dict of low and high, or a list of choices.")
    space = Space.parse(settings_class, settings_class.ranges)
    if space.fixed:
        raise UserError(f"{format_list(space.fixed)} has one value. Make that its default.")
    return space


def load_default_space(
    method: str, recipe: str = "digits", overrides: Space | None = None, optimizer: str = "sgd"
) -> Space:
    """Return the built-in space of `method` for `recipe` and `optimizer`, with `overrides`.

    A plug-in's `ranges` extend the space of the built-in method that it derives from.
    """
    layers = [get_base_method(method)]
    if issubclass(get_settings_class(layers[0]), SelfTrainingSettings):
        layers.append("self_training")
    if recipe in PRETRAINED_RECIPES:
        layers.append("pretrained")
    elif recipe == "svhn":
        layers.append("svhn")
    entries: dict[str, Entry] = {}
    for layer in layers:
        entries |= _load_entries(method, Path(__file__).with_name(f"{layer}.yaml"))
    if recipe == FROZEN_RECIPE:
        by_method = load_yaml_mapping(Path(__file__).with_name("frozen.yaml"))
        frozen = Space.parse(get_settings_class(method), _select_values(method, by_method))
        entries = dict(Space(entries | frozen.entries).varied)
    elif optimizer == "adamw":
        by_weights = load_yaml_mapping(Path(__file__).with_name("adamw.yaml"))
        raw_entries = by_weights["pretrained" if recipe in PRETRAINED_RECIPES else "scratch"]
        entries |= Space.parse(Settings, raw_entries).entries
    with add_error_context(f"{method}: ranges"):
        space = Space(entries).merge_overrides(_parse_plugin_ranges(get_settings_class(method)))
    return space.merge_overrides(overrides) if overrides else space


def load_initial_configs(method: str, recipe: str) -> list[dict[str, Value]]:
    """Return the settings that a search tries right after the paper's, if `recipe` has any."""
    by_recipe = load_yaml_mapping(Path(__file__).with_name("starts.yaml"))
    if recipe not in by_recipe:
        return []
    return [get_settings_class(method).parse(_select_values(method, by_recipe[recipe]))]
