"""Formatting numbers, hyperparameters and shell commands for display."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from trainables.settings import Value

if TYPE_CHECKING:
    import pandas as pd

FORMULA = re.compile(r"(?![-+]?[\d.]+$)[-+=@\t\r].")  # a cell that a spreadsheet would evaluate
METRIC_NAMES = {
    "val_accuracy": "validation accuracy",
    "val_balanced_accuracy": "balanced validation accuracy",
    "label_free": "label-free score",
    "merit": "label-free merit",
}


def get_metric_name(metric: str) -> str:
    """Return the display name of the column `metric`."""
    return METRIC_NAMES.get(metric, metric.replace("_", " "))


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage without the percent sign, or as "-" for None."""
    return "-" if fraction is None else f"{100 * fraction:.1f}"


def format_interval(
    mean: float | None, low: float | None = None, high: float | None = None, sign: str = ""
) -> str:
    """Format fractions as "mean [low, high]" in percentage points. Missing parts are omitted.

    Pass `sign="+"` for a difference.
    """
    parts = [f"{100 * value:{sign}.1f}" for value in (mean, low, high) if value is not None]
    return "{} [{}, {}]".format(*parts) if len(parts) == 3 else "".join(parts[:1])


def format_duration(seconds: float) -> str:
    """Format `seconds` as in "45s", "3m05s" or "2h10m"."""
    minutes, remainder = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{remainder:02}s" if minutes else f"{remainder}s"


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_setting(value: Value) -> str:
    """Format a hyperparameter `value`. A float below 1,000 has three significant digits."""
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 1000 else f"{value:.0f}"
    return str(value).lower() if isinstance(value, bool) else str(value)


def to_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return the rows of `table` as dictionaries, with None for missing values."""
    return cast(list, table.astype(object).where(table.notna(), None).to_dict("records"))


def format_point(point: dict[str, Any]) -> str:
    """Format the `value` or `choice` of a row of the sensitivity table."""
    return point["choice"] if point["value"] is None else format_setting(point["value"])


def escape_formulas(cells: pd.Series, prefix: str) -> pd.Series:
    """Put `prefix` before each of `cells` that a spreadsheet would run as a formula."""
    return cells.map(lambda cell: prefix * bool(FORMULA.match(cell)) + cell, na_action="ignore")


def format_assignments(settings: Mapping[str, Value]) -> str:
    """Format `settings` as space-separated "name=value" pairs."""
    return " ".join(f"{name}={format_setting(value)}" for name, value in settings.items())


def format_command(*arguments: object) -> str:
    """Return a shell-quoted command with `arguments` that starts this program as the user did."""
    program, script = sys.argv[0], Path(__file__).resolve().parents[1] / "run.py"
    if Path(program).name != "uda-tuner" and Path(program).resolve() != script:  # the Python API
        is_installed = "site-packages" in script.parts
        program = str(Path(sys.executable).with_name("uda-tuner") if is_installed else script)
    executable, *rest = (sys.executable, program) if program.endswith(".py") else (program,)
    return shlex.join([_shorten_executable(executable), *rest, *map(str, arguments)])


def _shorten_executable(executable: str) -> str:
    """Return its bare name if it is on PATH, or a relative path if it is in a subdirectory."""
    path = Path(executable)
    if shutil.which(path.name) == executable:
        return path.name
    is_under_cwd = path.is_absolute() and path.parent.is_relative_to(Path.cwd())
    return os.path.relpath(path) if is_under_cwd and path.parent != Path.cwd() else executable
