"""The inputs and outputs of a training run."""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Protocol, Self, cast

from trainables.data.tasks import TASKS, resolve_task_name
from trainables.errors import add_error_context, match_choice
from trainables.registry import get_settings_class, resolve_method_name
from trainables.settings import (
    ADDED_DEFAULTS,
    FROZEN_RECIPE,
    FROZEN_STEPS,
    RECIPES,
    Rule,
    Settings,
    Value,
)

EVALUATION_COUNT = 9
CHECKPOINT_SECONDS = 30  # the minimum interval; a shorter run restarts from step 0
CONFIG_FIELDS = ("method", "task", "recipe", "steps", "seed")  # all fields except `settings`
STEPS_RULE = Rule(int, "training steps in a full run", least=1, most=10**7)
SEED_RULE = Rule(int, "seed for initial weights, batches and dropout", least=0, most=2**32 - 1)

# Returns the settings that determine the time and memory of a step.
get_model_size = itemgetter("backbone", "batch_size", "image_size")


@dataclass(frozen=True, eq=False)
class Config:
    """Everything except the data that determines a run's result. Field names are public keys."""

    method: str
    task: str
    recipe: str  # selects the default settings
    steps: int
    seed: int
    settings: dict[str, Value]

    @classmethod
    def parse(
        cls, raw_values: Mapping[str, object], settings_class: type[Settings] | None = None
    ) -> Self:
        """Validate a flat mapping of fields and settings. Omitted ones get the paper's values.

        `settings_class` replaces the method's own, so that a plug-in need not be imported.
        """
        remaining = dict(raw_values)
        method = resolve_method_name(remaining.pop("method", ""))
        task_name = resolve_task_name(remaining.pop("task", "demo"))
        task, settings_class = TASKS[task_name], settings_class or get_settings_class(method)
        recipe = match_choice(remaining.pop("recipe", task.recipe), RECIPES, "a recipe")
        default_steps = FROZEN_STEPS if recipe == FROZEN_RECIPE else task.steps
        with add_error_context("steps"):
            steps = cast(int, STEPS_RULE.parse(remaining.pop("steps", default_steps)))
        with add_error_context("seed"):
            seed = cast(int, SEED_RULE.parse(remaining.pop("seed", 0)))
        settings = settings_class.apply_derived_defaults(
            settings_class.get_recipe_defaults(recipe), settings_class.parse(remaining)
        )
        return cls(method, task_name, recipe, steps, seed, settings)

    def build_settings(self) -> Settings:
        """Return `settings` as an instance of the method's settings class."""
        return get_settings_class(self.method)(**self.settings)  # type: ignore[arg-type]

    def apply_overrides(
        self,
        changes: Mapping[str, Value],
        method: str = "",
        settings_class: type[Settings] | None = None,
    ) -> Self:
        """Return a copy with `changes` applied to its settings.

        A different `method` keeps the base settings, and uses its own defaults for the others.
        `settings_class` replaces that of this config's method, as in `parse`.
        """
        if method in ("", self.method):
            return replace(self, settings={**self.settings, **changes})
        values = self.to_flat_dict()
        shadowed = (settings_class or get_settings_class(self.method)).shadowed_names
        names = [name for name in Settings.get_rules() if name not in shadowed]
        shared = {name: values[name] for name in (*CONFIG_FIELDS, *names)}
        return self.parse({**shared, **changes, "method": method})

    def add_derived_defaults(
        self, changes: Mapping[str, Value], explicit: Collection[str] = ()
    ) -> dict[str, Value]:
        """Return `changes` and the derived defaults that they alter, except those in `explicit`."""
        apply_defaults = get_settings_class(self.method).apply_derived_defaults
        before, after = apply_defaults(self.settings, {}), apply_defaults(self.settings, changes)
        return {
            name: value
            for name, value in after.items()
            if value != before.get(name) and name not in explicit and name not in changes
        } | dict(changes)

    def to_flat_dict(self) -> dict[str, Value]:
        """Return the mapping that `parse` converts back to this config."""
        return {name: getattr(self, name) for name in CONFIG_FIELDS} | self.settings

    def _drop_added_defaults(self, keep: Collection[str] = ()) -> dict[str, Value]:
        return {
            name: value
            for name, value in self.to_flat_dict().items()
            if name in keep or ADDED_DEFAULTS.get(name) != value
        }

    def __eq__(self, other: object) -> bool:
        """A stored config equals one that also has the defaults of later settings."""
        return (
            isinstance(other, Config)
            and self._drop_added_defaults() == other._drop_added_defaults()
        )

    def __hash__(self) -> int:
        return hash(frozenset(self._drop_added_defaults().items()))

    def to_stable_dict(self) -> dict[str, Value]:
        """Return the values that stored names hash, in any release. A plug-in is imported."""
        return self._drop_added_defaults(keep=get_settings_class(self.method).shadowed_names)

    def compute_digest(self) -> str:
        """Return the hash of `to_stable_dict`, as 16 hexadecimal digits."""
        serialized = json.dumps(self.to_stable_dict(), sort_keys=True)
        return hashlib.sha256(serialized.encode()).hexdigest()[:16]


class CheckpointStore(Protocol):
    """Storage for the checkpoints of runs on the same data, each named by its config's digest."""

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, content: bytes) -> None: ...


@dataclass(frozen=True)
class LabelFreeScoring:
    """The definition of the `label_free` score, which a study keeps from its start."""

    version: int = 2
    reference_diversity: float = 0  # a source-only model's `confident_diversity`; 0 if unknown


@dataclass(frozen=True)
class RunOptions:
    """A run's resources, additional evaluations and outputs. Outputs are in the last result."""

    rungs: tuple[int, ...] = ()  # additional steps at which to evaluate
    label_free: bool = False  # compute label-free scores at every evaluation, not only the last
    label_free_scoring: LabelFreeScoring = field(default_factory=LabelFreeScoring)
    return_val_mask: bool = False  # return which validation images are classified correctly
    evaluate_test: bool = False  # return that mask for both the validation and the test set
    return_weights: bool = False
    return_visualization_data: bool = False
    threads: int = 1  # changes the order of summation, and therefore the exact result
    use_gpu: bool = True  # if one is usable


@dataclass(frozen=True)
class EvaluationResult:
    """The metrics of one evaluation, and the outputs that `RunOptions` requested."""

    step: int
    scores: dict[str, float]
    diverged: bool
    seconds: float
    node: str
    device: str
    precision: str
    threads: int
    test_correct_mask: bytes | None = field(default=None, repr=False)  # 0 or 1 for each test image
    test_balanced_accuracy: float | None = None
    val_correct_mask: bytes | None = field(default=None, repr=False)
    predictions: bytes | None = field(default=None, repr=False)  # int16, for the target sample
    weights: bytes | None = field(default=None, repr=False)  # in safetensors format
    visualization_data: bytes | None = field(default=None, repr=False)  # in safetensors format
    gpu_bytes: tuple[int, int] | None = None  # peak reserved memory, and the GPU's total memory
    warning: str | None = None  # a non-fatal problem to show to the user
