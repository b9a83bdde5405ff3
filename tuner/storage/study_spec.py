"""A study's specification, stored as `study.yaml`."""

import difflib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import yaml

from search_spaces.space import Choices, Range, Space
from trainables.config import CONFIG_FIELDS, Config, LabelFreeScoring
from trainables.data.tasks import TASKS, DataPaths
from trainables.errors import UserError
from trainables.plugins.schema import deserialize_settings_schema
from trainables.registry import METHODS, get_settings_class, resolve_method_name
from trainables.serialization import check_format, from_stored, to_stored, translate_parse_errors
from trainables.settings import ADDED_DEFAULTS, FROZEN_RECIPE, Settings, Value
from tuner import filesystem
from tuner.storage.fingerprints import parse_fingerprint

VERSION = "0.1.0"  # of the package
FORMAT = 2
SPEC_FILE, STUDY_DATABASE, BEST_CONFIG_FILE = "study.yaml", "study.db", "best.yaml"
# Each is stored as NAME.parquet.
TABLES = ("trials", "curves", "verdict", "sensitivity", "importance", "interactions", "ablation")
REPORT_FILE, FIGURES_DIRECTORY, OPTUNA_DATABASE = "report.html", "figures", "optuna.db"
TENSORBOARD_DIRECTORY = "tensorboard"
GENERATED_FILES = (
    *(f"{name}.parquet" for name in TABLES),
    BEST_CONFIG_FILE,
    REPORT_FILE,
    FIGURES_DIRECTORY,
    OPTUNA_DATABASE,
)
SPEC_KEYS = {
    "paper": "reference_config",
    "space": "space",
    "objective": "objective",
    "first_rung": "first_rung",
    "trials": "trials",
    "confirm": "confirm",
    "command": "command",
    "id": "id",
    "versions": "versions",
    "places": "data_paths",
    "chosen": "inferred_defaults",
    "fingerprint": "fingerprint",
    "sizes": "sizes",
    "built_in": "default_space",
    "described": "plugin_schema",
    "elastic": "auto_trial_count",
    "starts": "initial_configs",
    "score_version": "score_version",
    "reference_diversity": "reference_diversity",
    "tolerance": "tolerance",
}

OBJECTIVES = {
    "accuracy": "val_accuracy",
    "balanced-accuracy": "val_balanced_accuracy",
    "label-free": "label_free",
}
DEFAULT_TRIALS, MAX_TRIALS = 24, 20_000
TRIALS_PER_SLOT = 4  # by default, since TPE learns only from trials that have ended
FROZEN_TRIALS, FROZEN_TRIALS_PER_SLOT, MAX_FROZEN_TRIALS = 120, 30, 480  # each takes seconds
MAX_SEED = 4000
# Each study seed owns a block of run seeds, so no two studies or phases share one.
SEEDS_PER_STUDY, CONFIRMATION_SEED_OFFSET, MEASUREMENT_SEED_OFFSET = 10**6, 900_000, 910_000
DEFAULT_FINALISTS, CONFIRM_SEEDS = 3, 3
SWEEP_POINTS, MEASUREMENT_SEEDS = 5, 3
DEFAULT_TOLERANCE, MAX_ADAPTIVE_SEEDS = 0.01, 24
MIN_SENSITIVITY_TRIALS = 8  # for estimated sensitivity curves
FIRST_RUNG_EVALUATION = 3  # the evaluation at which ASHA first prunes; see docs/search.md
REDUCTION_FACTOR = 3  # ASHA keeps a third of the trials at each rung


def count_default_trials(recipe: str, slot_count: int = 1) -> int:
    """Return the default number of search trials for `slot_count` concurrent runs."""
    trial_count = max(DEFAULT_TRIALS, TRIALS_PER_SLOT * slot_count)
    if recipe == FROZEN_RECIPE:
        frozen_count = min(FROZEN_TRIALS_PER_SLOT * slot_count, MAX_FROZEN_TRIALS)
        trial_count = max(trial_count, frozen_count, FROZEN_TRIALS)
    return min(trial_count, MAX_TRIALS)


def describe_fingerprint_change(old: str, new: str) -> str:
    """Return which input differs between two fingerprints."""
    if parse_fingerprint(old)[:2] == parse_fingerprint(new)[:2]:
        return "the method's code has changed"
    return "the images, their labels or the weights file have changed"


@cache
def _load_settings_class(method: str, schema_json: str) -> type[Settings]:
    if method in METHODS:
        return get_settings_class(method)
    return deserialize_settings_schema(json.loads(schema_json))


@dataclass(frozen=True)
class StudySpec:
    """Everything that defines a study, apart from its runs."""

    reference_config: Config  # the paper's settings, with the fixed values and the study's seed
    space: Space
    objective: str
    first_rung: int | None  # None disables pruning
    trials: int | None  # None means as many as --time allows
    confirm: int  # the number of finalists
    command: str  # as typed, so that `status` can say how to resume
    id: str
    versions: dict[str, str]
    data_paths: DataPaths
    inferred_defaults: dict[str, Value]  # from the images and the hardware at the study's start
    fingerprint: str
    sizes: dict[str, int]  # the number of images in each split
    default_space: Space  # at the study's start, since a later release may change it
    plugin_schema: dict[str, Any] | None = None  # lets a study open without the plug-in's code
    auto_trial_count: bool = False  # the user did not set `trials`, so it grows with the slots
    initial_configs: list[dict[str, Value]] = field(default_factory=list)  # run before sampling
    score_version: int = LabelFreeScoring.version
    reference_diversity: float | None = None  # None until the label-free score is calibrated
    tolerance: float = DEFAULT_TOLERANCE  # the loss of score that conclusions call equivalent

    @property
    def settings_class(self) -> type[Settings]:
        return _load_settings_class(self.reference_config.method, json.dumps(self.plugin_schema))

    @property
    def data_fingerprint(self) -> str:
        """The digest of the images, without those of the weights and the plug-in's code."""
        return parse_fingerprint(self.fingerprint).data

    @property
    def ranges(self) -> dict[str, Range | Choices]:
        """The searched ranges, and the default ranges of hyperparameters that the study fixed."""
        return self.default_space.varied | self.space.varied

    @property
    def score_column(self) -> str:
        """The column of curves.parquet that is the objective."""
        return OBJECTIVES[self.objective]

    @property
    def metric(self) -> str:
        """The column by which full-length runs are ranked."""
        return "merit" if self.label_free else self.score_column

    @property
    def label_free(self) -> bool:
        return self.objective == "label-free"

    @property
    def label_free_scoring(self) -> LabelFreeScoring:
        return LabelFreeScoring(self.score_version, self.reference_diversity or 0)

    @property
    def needs_calibration(self) -> bool:
        return self.label_free and self.score_version > 1 and self.reference_diversity is None

    @property
    def reference_name(self) -> str:
        """The name of the reference trial in tables and messages."""
        return "paper's settings" if self.settings_class.has_paper else "default settings"

    @property
    def rungs(self) -> tuple[int, ...]:
        """The steps at which ASHA may prune a trial."""
        rungs, step = [], self.first_rung
        while step and step < self.reference_config.steps:
            rungs.append(step)
            step *= REDUCTION_FACTOR
        return tuple(rungs)

    def create_trial_config(self, trial: int, sampled: dict[str, Value]) -> Config:
        """Return the config of search trial number `trial`, with the `sampled` values."""
        changes = self.reference_config.add_derived_defaults(sampled, explicit=self.space.entries)
        return replace(self.reference_config.apply_overrides(changes), seed=self._get_seed(trial))

    def _get_seed(self, offset: int) -> int:
        return self.reference_config.seed * SEEDS_PER_STUDY + offset

    @property
    def confirmation_seeds(self) -> list[int]:
        return [self._get_seed(CONFIRMATION_SEED_OFFSET + index) for index in range(CONFIRM_SEEDS)]

    @property
    def measurement_seed(self) -> int:
        """The first seed of sweeps and ablations. The confirmation seeds would favor the winner."""
        return self._get_seed(MEASUREMENT_SEED_OFFSET)

    def list_changes(self, new: Self) -> Iterator[str]:
        """Yield each difference in `new` that would make old and new trials incomparable."""
        old_values, new_values = self._get_comparable_values(), new._get_comparable_values()
        old_values = {**ADDED_DEFAULTS, **old_values}  # which an old plug-in's schema lacks
        if self.reference_config.method != new.reference_config.method:
            new_values = {"method": new.reference_config.method}
        for name, value in new_values.items():
            if old_values.get(name, value) != value:  # a later release may add settings
                yield f"{name} was {old_values[name]}, now {value}"
        if self.fingerprint != new.fingerprint:
            yield describe_fingerprint_change(self.fingerprint, new.fingerprint)
            for split, size in new.sizes.items():
                if (old_size := self.sizes.get(split)) != size:
                    yield f"the {split.replace('_', ' ')} set had {old_size} images, now {size}"

    def _get_comparable_values(self) -> dict[str, object]:
        values = self.reference_config.to_flat_dict() | self.space.entries
        choices = {name: sorted(item) for name, item in values.items() if isinstance(item, tuple)}
        return {
            **values,
            **choices,
            "objective": self.objective,
            "first rung": self.first_rung or "none",
        }

    def dump(self) -> str:
        """Return the content of study.yaml."""
        stored = {
            "format": FORMAT,
            **{name: getattr(self.reference_config, name) for name in CONFIG_FIELDS},
            **to_stored(self, SPEC_KEYS),
            "paper": self.reference_config.settings,
            "space": self.space.to_dict(),
            "built_in": self.default_space.to_dict(),
            "places": self.data_paths.to_dict(),
        }
        return yaml.safe_dump(stored, sort_keys=False, width=1000, allow_unicode=True)

    def save(self, study_directory: Path) -> None:
        filesystem.write_atomically(study_directory / SPEC_FILE, self.dump())

    @classmethod
    def load(cls, study_directory: Path) -> Self:
        """Read study.yaml of any supported format. Raise `UserError` if that fails."""
        if not (path := study_directory / SPEC_FILE).is_file():
            hint = _suggest_study(study_directory)
            raise UserError(f"{study_directory} is not a study: it has no {SPEC_FILE}.{hint}")
        with translate_parse_errors(path):
            stored = yaml.safe_load(path.read_bytes())
            if check_format(stored.pop("format"), FORMAT) == 1:
                stored["score_version"] = 1
                if TASKS[stored["task"]].collection != "digits":
                    stored["places"]["split_version"] = 1
            values = {name: stored.pop(name) for name in CONFIG_FIELDS}
            method = resolve_method_name(values["method"])
            settings_class = _load_settings_class(method, json.dumps(stored["described"]))
            stored["paper"] = Config.parse(values | stored["paper"], settings_class)
            stored["places"] = DataPaths(**stored["places"])
            stored |= {
                key: Space.parse(settings_class, stored[key]) for key in ("space", "built_in")
            }
            return cls(**from_stored(stored, SPEC_KEYS))


def _suggest_study(directory: Path) -> str:
    """Return a hint that names a similar study among the parent, children and siblings."""
    paths = [
        *directory.parent.glob(SPEC_FILE),
        *directory.glob(f"*/{SPEC_FILE}"),
        *directory.parent.glob(f"*/{SPEC_FILE}"),
    ]
    matches = difflib.get_close_matches(
        str(directory), [str(path.parent) for path in paths], 1, 0.4
    )
    return f" Did you mean {matches[0]}?" if matches else ""
