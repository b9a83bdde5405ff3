"""The options of the commands that train. The command line and the Python API share this table."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from trainables.config import EVALUATION_COUNT, SEED_RULE, STEPS_RULE
from trainables.data.tasks import TASK_NAMES_HELP, resolve_task_name
from trainables.errors import UserError, match_choice
from trainables.settings import RECIPES, Rule
from tuner.storage.study_spec import (
    CONFIRM_SEEDS,
    DEFAULT_FINALISTS,
    DEFAULT_TRIALS,
    FIRST_RUNG_EVALUATION,
    FROZEN_TRIALS,
    MAX_ADAPTIVE_SEEDS,
    MAX_SEED,
    MAX_TRIALS,
    MEASUREMENT_SEEDS,
    OBJECTIVES,
    SWEEP_POINTS,
    TRIALS_PER_SLOT,
)

MIN_GPU_FRACTION, MAX_TOLERANCE = 0.01, 0.5
UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
DURATION = (
    r"(\d+(?:\.\d+)?)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?)\s*"
)

Parser = Callable[[str], object]


class Option(NamedTuple):
    name: str  # a field of `JobRequest`
    metavar: str
    parse: Parser | None  # None for a flag
    help: str
    is_repeatable: bool = False


def create_integer_parser(minimum: int, maximum: int) -> Parser:
    return Rule(int, "", least=minimum, most=maximum).parse


def parse_text(text: str) -> str:
    if not text.strip():
        raise UserError("the value is empty.")
    return text


def parse_path(text: str) -> Path:
    return Path(parse_text(text)).expanduser()


def parse_gpu_fraction(text: str) -> float:
    fraction = float(Rule(float, "", least=0).parse(text))
    if fraction > 1 or 0 < fraction < MIN_GPU_FRACTION:
        raise UserError(
            f"give 0, or a fraction from {MIN_GPU_FRACTION} to 1. A run uses one GPU at most."
        )
    return fraction


def parse_tolerance(text: str) -> float:
    if (tolerance := float(Rule(float, "", above=0).parse(text))) >= MAX_TOLERANCE:
        raise UserError(f"give a fraction below {MAX_TOLERANCE}. One percentage point is 0.01.")
    return tolerance


def parse_duration(text: str) -> float:
    """Return the seconds of a duration such as '1h30m'."""
    is_valid = re.fullmatch(f"({DURATION})+", text.lower())
    terms = re.findall(DURATION, text.lower()) if is_valid else []
    if not (seconds := sum(float(number) * UNIT_SECONDS[unit[0]] for number, unit in terms)):
        raise UserError(f"{text!r} is not a duration, such as 90s, 20m or 1h30m.")
    return seconds


# fmt: off
TIME = Option("time", "DURATION", parse_duration, "time limit for the whole command, such as 2h")
DATA = Option("data", "DIR", parse_path, "directory with a task's dataset or a manifest's images")
SEARCH = [
    Option("out", "DIR", parse_path, "study directory (default: studies/METHOD-TASK)"),
    Option("space", "FILE", parse_path, "YAML search space that overrides the built-in ranges"),
    Option("trials", "N", create_integer_parser(1, MAX_TRIALS),
           f"number of search trials (default: {TRIALS_PER_SLOT} per concurrent run and at least "
           f"{DEFAULT_TRIALS}, at least {FROZEN_TRIALS} in the frozen recipe, "
           "or as many as --time allows)"),
    TIME,
    Option("confirm", "K", create_integer_parser(0, 100),
           f"number of top configs to retrain on {CONFIRM_SEEDS} new seeds; 0 also skips the "
           f"baselines (default: {DEFAULT_FINALISTS})"),
    Option("objective", "NAME", lambda text: match_choice(text, OBJECTIVES, "an objective"),
           f"{', '.join(OBJECTIVES)} (default: accuracy, if there is a validation set)"),
    Option("warm_start", "STUDY", parse_path, "try that study's best configs first"),
    Option("seed", "N", create_integer_parser(0, MAX_SEED), "the study's random seed (default: 0)"),
    Option("first_rung", "STEPS", STEPS_RULE.parse,
           "first step at which ASHA may prune "
           f"(default: {FIRST_RUNG_EVALUATION}/{EVALUATION_COUNT} of --steps)"),
    Option("no_prune", "", None, "disable early stopping, and train every trial to full length"),
    Option("revise", "", None, "continue a study with other ranges or more --steps"),
]
TRAIN = [
    Option("out", "DIR", parse_path, "model directory (default: models/METHOD-TASK-HASH)"),
    Option("seeds", "N", create_integer_parser(1, 1000), "number of seeds to train (default: 1)"),
    Option("seed", "N", SEED_RULE.parse, "first random seed (default: the config's)"),
]
ABLATE = [
    Option("seeds", "N", create_integer_parser(1, 1000),
           f"number of seeds at each point (default: {MEASUREMENT_SEEDS})"),
    TIME,
    DATA,
]
SWEEP = [
    *ABLATE,
    Option("points", "N", create_integer_parser(2, 1000),
           f"number of points in each range, including the best value (default: {SWEEP_POINTS})"),
    Option("values", "VALUE", str, "values of one PARAM to measure beside its best value", True),
    Option("grid", "", None, "measure every combination of the values of two PARAMs"),
    Option("tolerance", "LOSS", parse_tolerance,
           "add seeds and points until each value is shown to lose less than LOSS (such as 0.01) "
           f"or more than half of it; --seeds is then the limit (default: {MAX_ADAPTIVE_SEEDS})"),
]
TRAINING = [
    Option("task", "NAME", resolve_task_name, f"{TASK_NAMES_HELP} (default: demo, or a config's)"),
    DATA,
    Option("set", "NAME=VALUE", str, "fix a hyperparameter; can be repeated", True),
    Option("steps", "N", STEPS_RULE.parse, "training steps in one full run"),
    Option("recipe", "NAME", lambda text: match_choice(text, RECIPES, "a recipe"),
           f"{', '.join(RECIPES)} (default: the task's, or inferred from images and hardware)"),
]
CUSTOM_IMAGES = [
    Option("source", "PATH", parse_path,
           "labeled source images; repeat it for the union of several sets", True),
    Option("target", "PATH", parse_path, "target images to adapt to, labeled or not"),
    Option("val", "PATH", parse_path, "validation set: labeled target images that select configs"),
    Option("test", "PATH", parse_path, "test set: labeled target images that are only reported"),
    Option("unlabelled", "", None, "ignore any labels in --target"),
]
RESOURCES = [
    Option("workers", "N", create_integer_parser(1, 1024),
           "maximum number of concurrent runs (default: all that fit)"),
    Option("threads", "N", create_integer_parser(1, 1024), "CPU threads for each run"),
    Option("gpus_per_trial", "X", parse_gpu_fraction,
           "fraction of a GPU for each run, or 0 for CPUs only (default: by measured memory)"),
    Option("storage", "URI", parse_text, "shared directory or bucket for checkpoints"),
]
LOCATION = [
    Option("cluster", "FILE", parse_path, "on the cluster that `ray up FILE` started"),
    Option("address", "URL", parse_text,
           "on a Ray cluster: HOST:PORT or auto from one of its nodes, or its Jobs API's URL"),
    Option("local", "", None, "on this machine"),
]
# fmt: on

TRAINING_GROUPS = {
    "training": TRAINING,
    "your own images, instead of --task (directories, lists, CSV or Parquet)": CUSTOM_IMAGES,
}
MACHINE_GROUPS = {
    "resources": RESOURCES,
    "where to run (default: RAY_ADDRESS, a filled-in cluster.yaml, or this machine)": LOCATION,
}
# For each kind of request, its options under their headings in --help.
OPTION_GROUPS: dict[str, dict[str, list[Option]]] = {
    "search": {"search": SEARCH, **TRAINING_GROUPS, **MACHINE_GROUPS},
    "train": {"model": TRAIN, **TRAINING_GROUPS, **MACHINE_GROUPS},
    "sweep": {"sweep": SWEEP, **MACHINE_GROUPS},
    "ablate": {"ablation": ABLATE, **MACHINE_GROUPS},
}
