"""What a user asks for. The command line and the Python API both build a `JobRequest`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trainables.errors import UserError

EXCLUSIVE_OPTIONS = (
    ("cluster", "address", "local"),
    ("first_rung", "no_prune"),
    ("points", "values"),
    ("grid", "values"),
    ("grid", "tolerance"),
)


def format_option(name: str) -> str:
    """Return the command-line spelling of the `JobRequest` field `name`."""
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True, kw_only=True)
class JobRequest:
    """The parsed options of a command that trains. `tuner.commands.options` documents each one."""

    kind: Literal["search", "sweep", "ablate", "train"]
    command: str  # the equivalent command line, for messages that say how to resume

    method: str = ""  # of a search
    study: Path = Path()  # of a sweep or an ablation
    parameters: Sequence[str] = ()  # of a sweep
    config: str = ""  # of `train`

    out: Path | None = None
    time: float | None = None
    seed: int | None = None
    seeds: int | None = None

    space: Path | None = None
    trials: int | None = None
    confirm: int | None = None
    objective: str | None = None
    warm_start: Path | None = None
    first_rung: int | None = None
    no_prune: bool = False
    revise: bool = False

    points: int | None = None
    values: Sequence[str] = ()
    grid: bool = False
    tolerance: float | None = None

    task: str | None = None
    set: Sequence[str] = ()
    steps: int | None = None
    recipe: str | None = None
    data: Path | None = None
    source: Sequence[Path] = ()
    target: Path | None = None
    val: Path | None = None
    test: Path | None = None
    unlabelled: bool = False

    workers: int | None = None
    threads: int | None = None
    gpus_per_trial: float | None = None
    storage: str | None = None
    cluster: Path | None = None
    address: str | None = None
    local: bool = False

    def __post_init__(self) -> None:
        for names in EXCLUSIVE_OPTIONS:
            if len(options := [format_option(name) for name in names if getattr(self, name)]) > 1:
                raise UserError(f"{options[1]} is not allowed with {options[0]}.")
