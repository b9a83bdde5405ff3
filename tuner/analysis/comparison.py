"""The table of `compare`, which has the result of each of several studies or trained models."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from trainables.config import Config
from trainables.data.tasks import DataPaths
from trainables.errors import UserError
from tuner.analysis import intervals, verdict
from tuner.analysis.ranking import TrialRanking
from tuner.analysis.tables import Row
from tuner.storage import config_file
from tuner.storage.fingerprints import parse_fingerprint
from tuner.storage.model_directory import (
    CONFIG_FILE,
    METADATA_FILE,
    TRAINING_DATABASE,
    ModelMetadata,
)
from tuner.storage.run_store import SEARCH_PHASES, Run, RunStore

LEAD_COLUMNS = ("lead", "lead_low", "lead_high")
COLUMN_TYPES = {
    **dict.fromkeys(("study", "method", "task"), "string"),
    **dict.fromkeys(("trials", "steps"), "int64"),
    "hours": "float64",
    "metric": "string",
    **dict.fromkeys(("mean", "low", "high", "paper", "source_only", *LEAD_COLUMNS), "float64"),
    **dict.fromkeys(("verdict", "reference", "task_name"), "string"),
    "confidence_level": "float64",
}


class _Result(NamedTuple):
    row: Row
    runs: list[Run]  # the seeds of the winner, or of the model
    fingerprint: str  # of the images


def _describe_config(config: Config, paths: DataPaths, runs: Sequence[Run]) -> Row:
    return {
        **{"method": config.method, "task": config.task, "steps": config.steps},
        "task_name": paths.get_task_name(config.task),
        "hours": sum(run.seconds for run in runs) / 3600,
    }


def _load_study(directory: Path) -> _Result:
    spec = (ranking := TrialRanking.load(directory)).spec
    runs = [run for run in ranking.runs if run.phase in SEARCH_PHASES]
    row = _describe_config(spec.reference_config, spec.data_paths, runs)
    row["trials"] = len(ranking.search_runs)
    if verdict_rows := verdict.build_verdict_rows(ranking):
        row |= {name: getattr(verdict_rows[0], name) for name in ("metric", "mean", "low", "high")}
        means = {entry.config: entry.mean for entry in verdict_rows}
        row["paper"] = means[spec.reference_name]
        row["source_only"] = means.get("source-only", row["mean"])
    else:
        row["verdict"] = "not confirmed"
    return _Result(row, ranking.get_winner_runs(), spec.data_fingerprint)


def _load_model(directory: Path) -> _Result:
    fingerprint = parse_fingerprint(ModelMetadata.load(directory).fingerprint).data
    with RunStore(directory / TRAINING_DATABASE) as store:
        runs = store.load_runs()
    if not runs:
        raise UserError(f"{directory} has no trained seed. Run its `train` command again.")
    _, paths = config_file.read_config(directory / CONFIG_FILE)
    row = _describe_config(runs[0].config, paths, runs) | {"trials": 0}
    if any(run.state != "complete" for run in runs):  # the others would have survivorship bias
        return _Result(row | {"verdict": "not all seeds completed"}, [], fingerprint)
    if intervals.stack_correct_masks(runs).size:
        row["metric"] = "test_accuracy" if runs[0].test_correct_mask else "val_accuracy"
        row |= intervals.estimate_accuracy(runs)._asdict()
    return _Result(row, runs, fingerprint)


def _compare_results(result: _Result, reference: _Result) -> Row:
    masks, reference_masks = (intervals.stack_correct_masks(x.runs) for x in (result, reference))
    if not (masks.size and reference_masks.size):
        return {"verdict": "no accuracies to compare"}
    if len(masks) != len(reference_masks):  # the seeds cannot be paired, so one side is averaged
        reference_masks, masks = (
            (reference_masks.mean(0), masks)
            if len(masks) > len(reference_masks)
            else (reference_masks, masks.mean(0))
        )
    difference = intervals.estimate_mean(masks - reference_masks)
    return dict(zip(LEAD_COLUMNS, difference, strict=True)) | {
        "verdict": difference.describe_difference("better than the first", "worse than the first"),
        "reference": reference.row["study"],
    }


def compare_results(directories: Sequence[Path]) -> pd.DataFrame:
    """Return a row for each study or model, paired with the first one on the same images."""
    references: dict[str, _Result] = {}
    rows: list[Row] = []
    for directory in directories:
        result = (_load_model if (directory / METADATA_FILE).is_file() else _load_study)(directory)
        result.row["study"] = os.fspath(directory)
        if "verdict" in result.row:  # it has no result, and so is no reference either
            comparison = {}
        elif (reference := references.setdefault(result.fingerprint, result)) is not result:
            comparison = _compare_results(result, reference)
        else:
            comparison = {"verdict": "other images than the first"} if len(references) > 1 else {}
        rows.append(result.row | comparison)
    table = pd.DataFrame(rows, columns=list(COLUMN_TYPES)).astype(COLUMN_TYPES)
    return table.assign(confidence_level=intervals.CONFIDENCE_LEVEL)
