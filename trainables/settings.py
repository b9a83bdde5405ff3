"""The hyperparameters that all methods share, their validation rules, and the recipes."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, get_type_hints

from trainables.errors import UserError, add_error_context, format_value, match_choice
from trainables.variants import Variant, against_tuned, chain_variants

Value = bool | int | float | str

LENETS = ("lenet", "lenet-bn")
ALL_BLOCKS = -1
# Settings that are newer than the plug-in API, whose names a plug-in may use for its own settings.
# At these defaults they do not change training, and a config's digest omits them.
ADDED_DEFAULTS: dict[str, Value] = {
    "trainable_blocks": ALL_BLOCKS,
    "optimizer": "sgd",
    "temperature": 0.06,
    "centering": 0.0,
    "class_confusion": 0.0,
    "marginal_entropy": 0.0,
    "neighbor_consistency": 0.0,
    "reversal": 1.0,
}
TARGET_EXTENSIONS = ("centering", "class_confusion", "marginal_entropy", "neighbor_consistency")
FROZEN_RECIPE, FROZEN_STEPS = "frozen", 135
BOOLEAN_STRINGS = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}


@dataclass(frozen=True)
class Rule:
    """A setting's type, description and valid values.

    `least` and `most` are inclusive bounds, and `above` and `below` are exclusive bounds.
    """

    value_type: type[Value]
    description: str
    least: float = -math.inf
    most: float = 1e6
    above: float = -math.inf
    below: float = math.inf
    choices: tuple[str, ...] = ()
    parse_text: Callable[[str], str] | None = None  # validates a string without `choices`
    aliases: tuple[tuple[str, Value], ...] = ()  # (word, value) pairs

    def parse(self, raw_value: object) -> Value:
        """Convert and validate a Python value or text such as '1e-3', or raise `UserError`."""
        if raw_value == "" or raw_value is None:
            raise UserError("the value is missing.")
        if isinstance(raw_value, dict | list):
            raise UserError(f"expected one value, not {format_value(raw_value)}.")
        if (word := str(raw_value).strip().lower()) in dict(self.aliases):
            return dict(self.aliases)[word]
        if self.value_type is bool:
            return BOOLEAN_STRINGS[match_choice(str(raw_value), BOOLEAN_STRINGS, "true or false")]
        if self.parse_text:
            return self.parse_text(str(raw_value).strip())
        if self.value_type is str:
            return match_choice(raw_value, self.choices, "a choice")
        try:
            number = float(str(raw_value))
        except ValueError:
            has_comma = re.fullmatch(r"[\d.]*,[\d,.]*", str(raw_value))
            hint = " Write decimals with a point, and no separators." if has_comma else ""
            raise UserError(f"{format_value(raw_value)} is not a number.{hint}") from None
        if not math.isfinite(number):
            raise UserError(f"{raw_value} is not a finite number.")
        if self.value_type is int and not number.is_integer():
            raise UserError(f"{raw_value} is not an integer.")
        for is_satisfied, relation, limit in (
            (number >= self.least, "at least", self.least),
            (number > self.above, "above", self.above),
            (number < self.below, "below", self.below),
            (number <= self.most, "at most", self.most),
        ):
            if not is_satisfied:
                raise UserError(f"must be {relation} {limit:.12g}, not {raw_value}.")
        return int(number) if self.value_type is int else number


def _parse_backbone(text: str) -> str:
    """Normalize a backbone name. It is looked up later, because importing timm is slow."""
    name = re.sub(r"^(hf[-_]hub:)?timm/", "", text.lower())
    name = re.sub(r"^resnet[-_](?=\d)", "resnet", name.replace("lenet_bn", "lenet-bn"))
    if not re.fullmatch(r"[\w.-]+", name) or name.endswith((".safetensors", ".pt", ".pth", ".bin")):
        raise UserError(
            f"{format_value(text)} is not a model name. "
            "For a local file, set both backbone=NAME and weights=FILE."
        )
    return name


def _parse_weights(text: str) -> str:
    if text.lower().endswith(".safetensors"):
        return str(Path(text).expanduser().absolute())
    hint = (
        "Use pretrained, none or a .safetensors file. Other formats are pickles, which can run "
        "code: save the state dict with safetensors.torch.save_file."
    )
    return match_choice(text, ("pretrained", "none"), "a choice", hint)


LearningRate = Annotated[float, Rule(float, "initial learning rate", above=0)]


@dataclass(frozen=True)
class Settings:
    """The base hyperparameters. A subclass adds a method's own, with its paper's defaults."""

    title: ClassVar[str] = "every method"
    # Where the paper's values differ from the `digits` recipe: {recipe: {setting: value}}.
    recipe_overrides: ClassVar[Mapping[str, Mapping[str, Value]]] = {}
    has_paper: ClassVar[bool] = True
    # The method's metrics to plot in a sweep of a setting: {setting: metric names}.
    companion_metrics: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    # A plug-in's search space, in the format of a space file. Built-in ones are in search_spaces/.
    ranges: ClassVar[Mapping[str, object]] = {}
    # The names in `ADDED_DEFAULTS` that a plug-in declares as its own settings.
    shadowed_names: ClassVar[frozenset[str]] = frozenset()

    lr: LearningRate = 0.01
    augment: Annotated[
        float, Rule(float, "strength of random rotation, zoom and shift", least=0, most=3)
    ] = 0.0
    augment_target: Annotated[
        float, Rule(float, "factor on augment for target images", least=0, most=1)
    ] = 1.0
    dropout: Annotated[float, Rule(float, "dropout probability", least=0, below=1)] = 0.5
    weight_decay: Annotated[float, Rule(float, "weight decay", least=0)] = 5e-4
    nesterov: Annotated[bool, Rule(bool, "Nesterov momentum, for SGD")] = False
    batch_size: Annotated[int, Rule(int, "batch size per domain", least=2, most=4096)] = 64
    balance: Annotated[bool, Rule(bool, "class-balanced sampling of the source")] = False
    flip: Annotated[bool, Rule(bool, "random horizontal flip; not for digits or text")] = False
    crop: Annotated[
        float, Rule(float, "fraction of each side that a random crop keeps", least=0.5, most=1)
    ] = 1.0
    erase: Annotated[float, Rule(float, "probability of random erasing", least=0, most=1)] = 0.0
    invert: Annotated[
        float, Rule(float, "probability of inverting a source image", least=0, most=1)
    ] = 0.0
    grey: Annotated[bool, Rule(bool, "convert images to grayscale")] = False
    normalise: Annotated[
        str, Rule(str, "input normalization", choices=("fixed", "image", "pretrained"))
    ] = "fixed"
    backbone: Annotated[
        str,
        Rule(
            str, "lenet, lenet-bn, resnet18, resnet50 or a timm model", parse_text=_parse_backbone
        ),
    ] = "lenet"
    weights: Annotated[
        str,
        Rule(str, "initial timm weights: pretrained, none or a file", parse_text=_parse_weights),
    ] = "pretrained"
    bottleneck: Annotated[
        int, Rule(int, "dimension of a timm bottleneck or adapter; 0 for none", least=0, most=8192)
    ] = 0
    image_size: Annotated[
        int, Rule(int, "input height and width in pixels", least=20, most=1024)
    ] = 28
    head_lr: Annotated[
        float, Rule(float, "lr multiplier for the layers after the backbone", above=0)
    ] = 1.0
    schedule: Annotated[str, Rule(str, "learning rate schedule", choices=("poly", "inverse"))] = (
        "poly"
    )
    precision: Annotated[
        str, Rule(str, "compute precision", choices=("auto", "bfloat16", "float32"))
    ] = "auto"
    engine: Annotated[
        str,
        Rule(str, "CUDA graphs and torch.compile on a GPU, or neither", choices=("auto", "eager")),
    ] = "auto"
    trainable_blocks: Annotated[
        int,
        Rule(
            int,
            "how many of a timm model's last blocks are fine-tuned; -1 for all",
            least=ALL_BLOCKS,
            aliases=(("all", ALL_BLOCKS),),
        ),
    ] = ALL_BLOCKS
    optimizer: Annotated[str, Rule(str, "optimizer", choices=("sgd", "adamw"))] = "sgd"
    temperature: Annotated[
        float, Rule(float, "temperature of the frozen recipe's cosine classifier", above=0)
    ] = 0.06

    def get_builtin(self, name: str) -> Any:
        """Return a setting of `ADDED_DEFAULTS`, or its default if it is absent or shadowed."""
        default = ADDED_DEFAULTS[name]
        return default if name in self.shadowed_names else getattr(self, name, default)

    def get_target_view(self) -> str | None:
        """Return the transform of the target whose features the frozen recipe must also cache."""
        return None

    @property
    def resize_size(self) -> int:
        """The height and width to which an image is resized before cropping."""
        return round(self.image_size / self.crop)

    @classmethod
    def get_derived_defaults(cls, settings: Mapping[str, Value]) -> dict[str, Value]:
        """Return the defaults that depend on the values in `settings`."""
        if settings.get("optimizer") != "adamw" or settings.get("trainable_blocks") == 0:
            return {}
        # The recipes' learning rates are for SGD. With AdamW they would erase pretrained weights.
        return {"lr": 1e-3 if settings["backbone"] in LENETS else 3e-5}

    @classmethod
    def apply_derived_defaults(
        cls, defaults: Mapping[str, Value], overrides: Mapping[str, Value]
    ) -> dict[str, Value]:
        """Merge `defaults`, the derived defaults and `overrides`, in increasing priority."""
        return {**defaults, **cls.get_derived_defaults({**defaults, **overrides}), **overrides}

    @classmethod
    def get_recipe_defaults(cls, recipe: str) -> dict[str, Value]:
        """Return the default of every setting for `recipe`: the paper's, if there is one."""
        defaults = {**asdict(cls()), **RECIPES[recipe], **cls.recipe_overrides.get(recipe, {})}
        return cls.apply_derived_defaults(defaults, {})

    def ablations(self) -> list[Variant]:
        """Return the rows of the ablation tables, as changes to these settings."""
        return chain_variants(
            "Adaptation", ("source-only", {}, "source-only"), (self.title, {}, "")
        )

    @classmethod
    @cache
    def get_rules(cls) -> dict[str, Rule]:
        """Return the rule of each setting, by name."""
        hints = get_type_hints(cls, include_extras=True)
        return {field.name: hints[field.name].__metadata__[0] for field in fields(cls)}

    @classmethod
    def resolve_name(cls, name: object) -> str:
        """Return the canonical spelling of the setting `name`, or raise `UserError`."""
        return match_choice(name, cls.get_rules(), f"a setting of {cls.title}")

    @classmethod
    def parse(cls, raw_values: Mapping[str, object]) -> dict[str, Value]:
        """Return the validated `raw_values` under their canonical names."""
        values = {}
        for raw_name, value in raw_values.items():
            name = cls.resolve_name(raw_name)
            with add_error_context(name):
                values[name] = cls.get_rules()[name].parse(value)
        return values


@dataclass(frozen=True)
class SelfTrainingSettings(Settings):
    """The hyperparameters of self_training.py. It is not in the papers, so it is off by default."""

    tau: Annotated[
        float, Rule(float, "confidence threshold for pseudo-labels", least=0, most=1)
    ] = 0.95
    distort: Annotated[
        float,
        Rule(
            float, "augmentation strength of the target view (not in the papers)", least=0, most=3
        ),
    ] = 0.0
    nu: Annotated[
        float, Rule(float, "weight of the self-training loss (not in the papers)", least=0)
    ] = 0.0
    class_confusion: Annotated[
        float, Rule(float, "weight of minimum class confusion (not in the papers)", least=0)
    ] = 0.0
    marginal_entropy: Annotated[
        float, Rule(float, "weight of the mean prediction's entropy (not in the papers)", least=0)
    ] = 0.0
    neighbor_consistency: Annotated[
        float, Rule(float, "weight of agreement with target neighbors (not in the papers)", least=0)
    ] = 0.0
    centering: Annotated[
        float,
        Rule(
            float,
            "fraction of the domains' mean shift removed (not in the papers)",
            least=0,
            most=1,
        ),
    ] = 0.0

    def list_extension_ablations(self) -> list[Variant]:
        """Return a table that disables each of the extensions for frozen features that is used."""
        names = [name for name in TARGET_EXTENSIONS if self.get_builtin(name)]
        rows = {f"no {name}": {name: 0.0} for name in names}
        rows |= {"none of them": dict.fromkeys(names, 0.0)} if len(names) > 1 else {}
        return against_tuned("Extensions (ours)", rows) if rows else []


_FINE_TUNING: dict[str, Value] = {
    "lr": 0.001,
    "head_lr": 10.0,
    "dropout": 0.0,
    "image_size": 224,
    "batch_size": 36,
    "flip": True,
}
RECIPES: dict[str, dict[str, Value]] = {
    "digits": {},
    "svhn": {"backbone": "lenet-bn", "image_size": 32, "balance": True, "normalise": "image"},
    "characters": {**_FINE_TUNING, "backbone": "resnet18", "erase": 0.5},
    "photos": {
        **_FINE_TUNING,
        "backbone": "resnet50",
        "bottleneck": 256,
        "crop": 0.875,
        "normalise": "pretrained",
        "nesterov": True,
        "weight_decay": 1e-3,
        "schedule": "inverse",
    },
    FROZEN_RECIPE: {
        "backbone": "vit_small_patch14_dinov2.lvd142m",
        "image_size": 224,
        "normalise": "pretrained",
        "trainable_blocks": 0,
        "bottleneck": 64,
        "optimizer": "adamw",
        "lr": 0.001,
        "weight_decay": 0.01,
        "augment_target": 0.0,
        "dropout": 0.0,
    },
}
PRETRAINED_RECIPES = ("characters", "photos")
