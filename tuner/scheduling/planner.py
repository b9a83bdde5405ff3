"""The scheduling policy of a job. `RunQueue` does the bookkeeping, and a planner decides."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from trainables.config import EvaluationResult, RunOptions
from tuner.analysis.ranking import PlannedRun
from tuner.storage.run_store import Run

if TYPE_CHECKING:
    from tuner.scheduling.run_queue import RunQueue


class Planner(ABC):
    """Methods that receive the queue read it, and never modify it."""

    score_column: str  # the metric that is stored as a run's objective

    @abstractmethod
    def owns_run(self, run: Run) -> bool:
        """Return whether this job should finish the stored `run`."""

    @abstractmethod
    def restore_state(self, queue: RunQueue) -> None:
        """Rebuild the planner's state from the stored runs, before anything is planned."""

    @abstractmethod
    def plan_next_run(self, queue: RunQueue) -> PlannedRun | None:
        """Return a run that can start now. It becomes trial number `len(queue.runs)`."""

    @abstractmethod
    def get_run_options(self, run: Run) -> RunOptions:
        """Return what the worker should evaluate and return for `run`."""

    @abstractmethod
    def estimate_remaining_steps(self, queue: RunQueue) -> float:
        """Return the expected training steps of all runs that have not ended."""

    @abstractmethod
    def handle_resize(self, queue: RunQueue, slots: int) -> int:
        """Return how many of `slots` concurrent runs the job can use."""

    @abstractmethod
    def handle_result(self, queue: RunQueue, run: Run, result: EvaluationResult) -> bool:
        """Process an evaluation before it is stored, and return whether to prune `run`."""

    def handle_run_end(self, queue: RunQueue, run: Run) -> None:  # noqa: B027
        """Process `run` after it has ended and is stored."""

    def get_timed_runs(self, queue: RunQueue) -> list[Run]:
        """Return the runs whose speed predicts that of the remaining runs."""
        return [run for run in queue.runs if run.phase != "baseline"]

    def get_label(self, run: Run) -> str:
        """Return the text that distinguishes `run` in the progress display."""
        return ""
