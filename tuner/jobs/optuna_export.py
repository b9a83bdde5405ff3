"""`optuna.db`: the search trials, for optuna-dashboard.

This is the only module that depends on Optuna's internals: the schema and the engine of its SQL
storage. The public `add_trial` is too slow for large studies, because it commits every value.
"""

import json
import math
import sqlite3
import tempfile
from collections.abc import Sequence
from contextlib import closing
from datetime import datetime
from pathlib import Path

import optuna
from optuna.distributions import distribution_to_json

from tuner.analysis.ranking import TrialRanking
from tuner.scheduling.sampler import create_distributions
from tuner.storage.run_store import Evaluation, Run

STATES = {
    "complete": "COMPLETE",
    "pruned": "PRUNED",
    "running": "RUNNING",
    "interrupted": "WAITING",
}
COLUMNS = {
    "trials": "trial_id, number, study_id, state, datetime_start, datetime_complete",
    "trial_params": "trial_id, param_name, param_value, distribution_json",
    "trial_values": "trial_id, objective, value, value_type",
    "trial_intermediate_values": "trial_id, step, intermediate_value, intermediate_value_type",
    "trial_user_attributes": "trial_id, key, value_json",
}


def _format_timestamps(run: Run) -> tuple[str, str | None]:
    """Return the start and end times of `run`, as Optuna stores them."""
    end_time = run.ended_at or datetime.now().timestamp()
    start, end = (
        datetime.fromtimestamp(timestamp).isoformat(" ", "microseconds")
        for timestamp in (end_time - run.seconds, end_time)
    )
    return start, end if run.has_ended else None


def _build_rows(ranking: TrialRanking, evaluations: Sequence[Evaluation]) -> dict[str, list[tuple]]:
    """Return the rows of each table in `COLUMNS`."""
    space, distributions = ranking.spec.space, create_distributions(ranking.spec.space)
    serialized = {name: distribution_to_json(value) for name, value in distributions.items()}
    rows: dict[str, list[tuple]] = {table: [] for table in COLUMNS}
    for number, run in enumerate(ranking.search_runs):
        trial_id, settings = run.trial + 1, run.config.settings
        is_short = run.state == "complete" and not ranking.has_current_length(run)
        state = "pruned" if is_short else run.state
        rows["trials"].append(
            (trial_id, number, 1, STATES.get(state, "FAIL"), *_format_timestamps(run))
        )
        rows["trial_params"] += [
            (trial_id, name, distribution.to_internal_repr(settings[name]), serialized[name])
            for name, distribution in distributions.items()
            if settings[name] in space.varied[name]  # the reference trial may lie outside
        ]
        if state == "complete":  # a pruned trial has only intermediate values
            rows["trial_values"].append((trial_id, 0, run.objective, "FINITE"))
        attributes = {"trial": run.trial, "steps": run.steps, "error": run.error or None}
        rows["trial_user_attributes"] += [
            (trial_id, key, json.dumps(value))
            for key, value in attributes.items()
            if value is not None
        ]
    last_steps = {run.trial: run.steps for run in ranking.search_runs}
    rows["trial_intermediate_values"] = [
        (trial + 1, step, scores["objective"], "FINITE")
        for trial, step, scores in evaluations
        if step <= last_steps.get(trial, 0) and not math.isnan(scores["objective"])
    ]
    return rows


def export_optuna_database(ranking: TrialRanking, evaluations: Sequence[Evaluation]) -> bytes:
    """Return a SQLite file with the search trials of `ranking` and their `evaluations`."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    config = ranking.spec.reference_config
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "optuna.db")
        storage = optuna.storages.RDBStorage(f"sqlite:///{path}")
        study_name = f"{config.method} on {config.task}"
        optuna.create_study(storage=storage, study_name=study_name, direction="maximize")
        storage.engine.dispose()
        with closing(sqlite3.connect(path)) as connection, connection:
            for table, rows in _build_rows(ranking, evaluations).items():
                placeholders = ", ".join("?" for _ in COLUMNS[table].split())
                statement = f"INSERT INTO {table} ({COLUMNS[table]}) VALUES ({placeholders})"
                connection.executemany(statement, rows)
        return path.read_bytes()
