"""Building a study's Parquet tables and best.yaml from its run store."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from tuner import filesystem
from tuner.analysis import measurements, sensitivity, tables, verdict
from tuner.analysis.ranking import TrialRanking
from tuner.analysis.tensorboard_export import write_event_files
from tuner.storage import config_file
from tuner.storage.run_store import Evaluation, MeasurementPoint, RunStore
from tuner.storage.study_spec import BEST_CONFIG_FILE, StudySpec


def build_tables(
    ranking: TrialRanking, store: RunStore, with_sensitivity: bool
) -> dict[str, pd.DataFrame]:
    """Return a study's tables by name.

    Args:
        ranking: The study's runs.
        store: The source of its evaluations and measurement points.
        with_sensitivity: Whether to include the tables of the surrogate, which takes seconds.
    """
    return _build_tables(ranking, store.load_points(), store.load_evaluations(), with_sensitivity)


def _build_tables(
    ranking: TrialRanking,
    points: Sequence[MeasurementPoint],
    evaluations: Sequence[Evaluation],
    with_sensitivity: bool,
) -> dict[str, pd.DataFrame]:
    trials = tables.build_trials_table(ranking)
    curves = tables.build_curves_table(ranking.runs, evaluations)
    rows = {
        "verdict": [row._asdict() for row in verdict.build_verdict_rows(ranking)],
        "ablation": measurements.build_ablation_rows(ranking, points),
    }
    if with_sensitivity:
        rows |= sensitivity.estimate_sensitivity(ranking, trials, curves)
        rows["sensitivity"] += measurements.build_sweep_rows(ranking, points, evaluations)
        rows["interactions"] += measurements.build_grid_rows(ranking, points)
    return {
        "trials": trials,
        "curves": curves,
        **{name: tables.create_typed_table(name, rows[name]) for name in rows},
    }


def write_tables(directory: Path, spec: StudySpec, store: RunStore, with_sensitivity: bool) -> None:
    """Write best.yaml, the event files and the tables for the runs in `store` to `directory`."""
    ranking = TrialRanking(spec, store.load_runs())
    if winner := ranking.get_winner():
        text = config_file.dump_config(winner.config, spec.data_paths, winner.describe(spec))
        filesystem.write_output(directory / BEST_CONFIG_FILE, text)
    points, evaluations = store.load_points(), store.load_evaluations()
    write_event_files(directory, ranking.runs, evaluations)
    for name, table in _build_tables(ranking, points, evaluations, with_sensitivity).items():
        filesystem.write_output(directory / f"{name}.parquet", table.to_parquet(index=False))
