"""The run store: the SQLite database from which every result table is derived."""

import json
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from trainables.config import CONFIG_FIELDS, Config
from trainables.errors import UserError
from trainables.registry import METHODS, get_settings_class
from trainables.serialization import StoredKeys, to_stored
from trainables.settings import Settings, Value

SEARCH_PHASES, MEASUREMENT_PHASES = ("search", "confirm", "baseline"), ("sweep", "ablation")
Phase = Literal["search", "confirm", "baseline", "sweep", "ablation", "final"]
State = Literal["running", "interrupted", "complete", "pruned", "diverged", "failed"]
Evaluation = tuple[int, int, dict[str, float]]  # trial, step, metrics

COMMIT_INTERVAL_SECONDS = 0.5
# For each database, the sibling files that exist, or have rows, only after it has stored a run.
DERIVED_FILES = {
    "study.db": ("best.yaml", "trials.parquet", "curves.parquet"),
    "training.db": ("model.safetensors",),
}
SCHEMA = """
CREATE TABLE IF NOT EXISTS runs (
    trial INTEGER PRIMARY KEY, phase TEXT, config TEXT, parent INTEGER, state TEXT, steps INTEGER,
    objective REAL, val_accuracy REAL, val_balanced_accuracy REAL, val_hits BLOB, test_hits BLOB,
    test_balanced_accuracy REAL, seconds REAL, node TEXT, device TEXT, dtype TEXT, threads INTEGER,
    error TEXT, answers BLOB, ended_at REAL
);
CREATE TABLE IF NOT EXISTS evaluations (
    trial INTEGER, step INTEGER, scores TEXT, PRIMARY KEY (trial, step)
);
CREATE TABLE IF NOT EXISTS points (
    phase TEXT, parent INTEGER, topic TEXT, name TEXT, config TEXT, seeds INTEGER, reference TEXT,
    PRIMARY KEY (phase, parent, topic, name)
);
"""


@dataclass
class Run:
    """One training run of one config with one seed. It is a row of the `runs` table."""

    trial: int
    phase: Phase
    config: Config
    parent: int | None = None  # the search trial that this run confirms, or is a variant of
    state: State = "running"
    steps: int = 0  # trained so far
    objective: float | None = None  # at the last evaluation, not the best one
    val_accuracy: float | None = None
    val_balanced_accuracy: float | None = None
    val_correct_mask: bytes | None = None  # 0 or 1 per image. Search trials have no masks.
    test_correct_mask: bytes | None = None
    test_balanced_accuracy: float | None = None
    seconds: float = 0.0
    node: str | None = None
    device: str | None = None
    dtype: str | None = None
    threads: int | None = None
    error: str | None = None
    predictions: bytes | None = None  # of a sample of target images, in a label-free study
    ended_at: float | None = field(default=None, compare=False)  # Unix time

    @property
    def has_ended(self) -> bool:
        """Whether the run is in a terminal state."""
        return self.state not in ("running", "interrupted")

    @property
    def test_accuracy(self) -> float | None:
        """The accuracy on the test set, or None if the run was not evaluated on it."""
        return mask.count(1) / len(mask) if (mask := self.test_correct_mask) else None


RUN_KEYS = {
    "trial": "trial",
    "phase": "phase",
    "config": "config",
    "parent": "parent",
    "state": "state",
    "steps": "steps",
    "objective": "objective",
    "val_accuracy": "val_accuracy",
    "val_balanced_accuracy": "val_balanced_accuracy",
    "val_hits": "val_correct_mask",
    "test_hits": "test_correct_mask",
    "test_balanced_accuracy": "test_balanced_accuracy",
    "seconds": "seconds",
    "node": "node",
    "device": "device",
    "dtype": "dtype",
    "threads": "threads",
    "error": "error",
    "answers": "predictions",
    "ended_at": "ended_at",
}
POINT_KEYS = {
    "phase": "phase",
    "parent": "parent",
    "topic": "group_name",
    "name": "name",
    "config": "config",
    "seeds": "seed_count",
    "reference": "reference",
}


class MeasurementPoint(NamedTuple):
    """A config that a sweep or an ablation evaluates. Points with equal configs share runs."""

    phase: Phase
    parent: int  # the search trial that it is a variant of
    group_name: str  # the swept hyperparameters, separated by a space, or the ablation table
    name: str
    config: Config  # with the first of its consecutive seeds
    seed_count: int  # the number of seeds
    reference: str = ""  # in an ablation, the name of the point that it is compared with

    def get_seeded_configs(self) -> list[Config]:
        """Return a copy of `config` for each seed."""
        return [
            replace(self.config, seed=self.config.seed + index) for index in range(self.seed_count)
        ]


@cache
def _get_default_settings(method: str) -> dict[str, Value]:
    return asdict(get_settings_class(method)() if method in METHODS else Settings())


def _parse_config(stored: str) -> Config:
    values = json.loads(stored)
    # A setting that is newer than the row gets its default, which must not change training.
    return Config(
        **values | {"settings": _get_default_settings(values["method"]) | values["settings"]}
    )


def _to_row(record: Run | MeasurementPoint, keys: StoredKeys) -> dict[str, Any]:
    config = {name: getattr(record.config, name) for name in (*CONFIG_FIELDS, "settings")}
    return to_stored(record, keys) | {"config": json.dumps(config)}


def _format_insert(table: str, keys: StoredKeys) -> str:
    return f"INTO {table} ({', '.join(keys)}) VALUES ({', '.join(f':{key}' for key in keys)})"


def _has_results(path: Path) -> bool:
    if path.suffix != ".parquet":
        return True
    from pyarrow import parquet

    try:
        return parquet.read_metadata(path).num_rows > 0
    except OSError, ValueError:
        return False


def _create_store_error(path: Path, problem: str) -> UserError:
    return UserError(
        f"{path} {problem}. Nothing was changed. Restore it from a backup, or start again with "
        "another --out. The Parquet tables and configs in its directory remain usable."
    )


def _count_runs(path: Path) -> int:
    """Return the number of stored runs. Raise `UserError` for a damaged or foreign database."""
    with closing(sqlite3.connect(path, timeout=30)) as db:
        try:
            (integrity,) = db.execute("PRAGMA quick_check(1)").fetchone()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname not in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
                raise
            integrity = str(error)
        # SQLite reads the missing end of a partial last page as zeros, without an error.
        if integrity != "ok" or path.stat().st_size % db.execute("PRAGMA page_size").fetchone()[0]:
            raise _create_store_error(path, "is truncated or damaged")
        if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
            return 0
        if not {"trial", "phase"} <= {row[1] for row in db.execute("PRAGMA table_info(runs)")}:
            raise UserError(f"{path} is another program's database. Choose another --out.")
        return db.execute("SELECT count(*) FROM runs").fetchone()[0]


def check_store(path: Path) -> int:
    """Return the run count. Raise `UserError` if the database is damaged, or has lost its runs."""
    run_count = _count_runs(path) if path.exists() else 0
    for pattern in () if run_count else DERIVED_FILES.get(path.name, ()):
        for derived_path in filter(_has_results, path.parent.glob(pattern)):
            state = "has no runs" if path.exists() else "is missing"
            raise _create_store_error(path, f"{state}, but {derived_path} has results from it")
    return run_count


class RunStore:
    """Reads and writes runs, evaluations and measurement points.

    It uses SQLite's default rollback journal, because WAL does not work on network file systems.

    Args:
        path: The database file.
        write: Whether to create the file and the schema if they are missing.
    """

    def __init__(self, path: Path, write: bool = False) -> None:
        run_count = check_store(path)
        # A reader must not create the file, nor the schema in an empty one.
        self.connection = sqlite3.connect(path if write or run_count else ":memory:", timeout=30)
        self.connection.executescript(SCHEMA)
        self.last_commit_time = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    def flush(self) -> None:
        """Commit the pending writes."""
        self.connection.commit()
        self.last_commit_time = time.monotonic()

    def save_run(self, run: Run, scores: dict[str, float] | None = None) -> None:
        """Store `run` and the `scores` of its latest evaluation in one transaction.

        Commits dominate the driver's time. The progress of a running run can be recomputed, so its
        commit may be deferred until a later save or `flush`.
        """
        try:
            self.connection.execute(
                f"REPLACE {_format_insert('runs', RUN_KEYS)}", _to_row(run, RUN_KEYS)
            )
            if scores is not None:
                self.connection.execute(
                    "INSERT OR REPLACE INTO evaluations VALUES (?, ?, ?)",
                    (run.trial, run.steps, json.dumps(scores)),
                )
            if (
                run.state != "running"
                or time.monotonic() > self.last_commit_time + COMMIT_INTERVAL_SECONDS
            ):
                self.flush()
        except BaseException:
            self.connection.rollback()
            raise

    def load_runs(self) -> list[Run]:
        """Return every run. A run's index in the list is its trial number."""
        return [Run(**fields) for fields in self._select_rows("runs", RUN_KEYS)]

    def save_points(self, points: Sequence[MeasurementPoint]) -> None:
        """Insert or update `points`. An existing point's seed count never decreases."""
        with self.connection:
            self.connection.executemany(
                f"INSERT {_format_insert('points', POINT_KEYS)} "
                "ON CONFLICT (phase, parent, topic, name) DO UPDATE "
                "SET seeds = max(seeds, excluded.seeds), config = excluded.config",
                [_to_row(point, POINT_KEYS) for point in points],
            )

    def load_points(self) -> list[MeasurementPoint]:
        """Return every measurement point, in insertion order."""
        return [MeasurementPoint(**fields) for fields in self._select_rows("points", POINT_KEYS)]

    def _select_rows(self, table: str, keys: StoredKeys) -> Iterator[dict[str, Any]]:
        for row in self.connection.execute(f"SELECT {', '.join(keys)} FROM {table} ORDER BY rowid"):
            fields = dict(zip(keys.values(), row, strict=True))
            yield fields | {"config": _parse_config(fields["config"])}

    def load_evaluations(self) -> list[Evaluation]:
        """Return every evaluation, by trial and step. A restarted run overwrites them in turn."""
        rows = self.connection.execute(
            "SELECT trial, step, scores FROM evaluations ORDER BY trial, step"
        )
        return [(trial, step, json.loads(scores)) for trial, step, scores in rows]
