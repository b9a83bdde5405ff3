"""Column types of the result tables, and the trials and learning curves tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from trainables.serialization import to_stored
from trainables.settings import Value
from tuner.analysis.intervals import BAND_CONFIDENCE_LEVEL, CONFIDENCE_LEVEL
from tuner.analysis.ranking import TrialRanking
from tuner.storage.run_store import RUN_KEYS, Evaluation, Run
from tuner.storage.study_spec import StudySpec

Row = dict[str, Any]
RUN_COLUMNS = {
    "trial": "int64",
    "method": "string",
    "phase": "string",
    "state": "string",
    "parent": "Int64",
    "seed": "int64",
    "steps": "int64",
    "objective": "float64",
    "merit": "float64",
    "val_accuracy": "float64",
    "val_balanced_accuracy": "float64",
    "test_accuracy": "float64",
    "test_balanced_accuracy": "float64",
    "seconds": "float64",
    "node": "string",
    "device": "string",
    "dtype": "string",
    "threads": "Int64",
    "error": "string",
    "ended_at": "float64",
}
INTERVAL_COLUMNS = dict.fromkeys(("mean", "low", "high"), "float64")
LEVEL_COLUMN = {"confidence_level": "float64"}  # of `low` and `high`
GAP_COLUMNS = dict.fromkeys(("gap", "gap_low", "gap_high"), "float64")
COUNT_COLUMNS = {"n": "int64", "broken": "Int64", "around": "int64"}
TABLE_COLUMNS = {
    "verdict": {
        **{"config": "string", "trial": "int64", "metric": "string"},
        **INTERVAL_COLUMNS,
        **dict.fromkeys(("lead", "lead_low", "lead_high"), "float64"),
        "verdict": "string",
        **LEVEL_COLUMN,
    },
    "sensitivity": {
        **{"parameter": "string", "value": "float64"},
        **dict.fromkeys(("choice", "kind", "metric"), "string"),
        **INTERVAL_COLUMNS | COUNT_COLUMNS | GAP_COLUMNS,
        **{"near_best": "boolean", "conclusion": "string"} | LEVEL_COLUMN,
    },
    "importance": {
        "parameter": "string",
        **dict.fromkeys(("importance", "low", "high", "share"), "float64") | LEVEL_COLUMN,
    },
    "interactions": {
        **dict.fromkeys(("parameter_a", "parameter_b"), "string"),
        **dict.fromkeys(("value_a", "value_b"), "float64"),
        **dict.fromkeys(("choice_a", "choice_b", "kind", "metric"), "string"),
        **INTERVAL_COLUMNS | {"n": "int64", "around": "int64"} | LEVEL_COLUMN,
    },
    "ablation": {
        **dict.fromkeys(("table", "variant", "metric"), "string"),
        **INTERVAL_COLUMNS | COUNT_COLUMNS | {"reference": "string"} | GAP_COLUMNS,
        "verdict": "string",
        **LEVEL_COLUMN,
    },
}
SETTING_DTYPES = {float: "float64", int: "Int64", bool: "boolean", str: "string"}


def create_typed_table(name: str, rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Return `rows` with the columns and dtypes of the table `name`, even if there are none."""
    table = pd.DataFrame(rows, columns=list(TABLE_COLUMNS[name])).astype(TABLE_COLUMNS[name])
    level = CONFIDENCE_LEVEL if name == "verdict" else BAND_CONFIDENCE_LEVEL
    return table.assign(confidence_level=level)


def get_point_columns(spec: StudySpec, name: str, value: Value) -> Row:
    """Return the sensitivity columns that identify `value` of the hyperparameter `name`."""
    number = None if isinstance(value, str | bool) else value
    is_categorical = number is None or isinstance(spec.space.varied.get(name), tuple)
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return {"parameter": name, "value": number, "choice": text if is_categorical else None}


def get_pair_columns(spec: StudySpec, values: Mapping[str, Value]) -> Row:
    """Return the interaction columns that identify the `values` of two hyperparameters."""
    return {
        f"{column}_{side}": cell
        for side, (name, value) in zip("ab", values.items(), strict=True)
        for column, cell in get_point_columns(spec, name, value).items()
    }


def build_trials_table(ranking: TrialRanking) -> pd.DataFrame:
    """Return the table of trials.parquet, with one row for each run of `ranking`."""
    rules = ranking.spec.settings_class.get_rules()
    dtypes = RUN_COLUMNS | {name: SETTING_DTYPES[rule.value_type] for name, rule in rules.items()}
    rows = [
        {
            **run.config.to_flat_dict(),
            **to_stored(run, RUN_KEYS),
            "test_accuracy": run.test_accuracy,
            "merit": ranking.scorer.compute_score(run)
            if run.state == "complete" and ranking.has_current_length(run)
            else None,
        }
        for run in ranking.runs
    ]
    table = pd.DataFrame(rows, columns=list(dtypes)).astype(dtypes)
    ended_at = pd.to_datetime(table["ended_at"], unit="s", utc=True).dt.as_unit("ms")
    return table.assign(ended_at=ended_at)


def build_curves_table(runs: Sequence[Run], evaluations: Sequence[Evaluation]) -> pd.DataFrame:
    """Return the table of curves.parquet, with one row for each of the `evaluations` of `runs`."""
    rows = [
        {"trial": trial, "step": step, **metrics}
        for trial, step, metrics in evaluations
        # A later evaluation belongs to an interrupted attempt, or is newer than `runs`.
        if trial < len(runs) and step <= runs[trial].steps
    ]
    dtypes = {"trial": "int64", "step": "int64", "objective": "float64"}
    table = pd.DataFrame(rows)
    return table.reindex(columns=list(dict.fromkeys([*dtypes, *table.columns]))).astype(dtypes)
