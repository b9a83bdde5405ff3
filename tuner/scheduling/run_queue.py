"""The run queue: run states, retries and storage, for every command that trains."""

import logging
import math
import time
from collections import Counter, deque
from dataclasses import replace

from trainables.config import CHECKPOINT_SECONDS, EvaluationResult, RunOptions
from trainables.errors import UserError
from tuner.scheduling.planner import Planner
from tuner.storage.file_store import FileStore
from tuner.storage.run_store import Run, RunStore

MAX_ATTEMPTS = 3  # for a run whose failure may not be its own fault
MAX_CONSECUTIVE_FAILURES = 5
TIMED_RUN_COUNT = 50

logger = logging.getLogger(__name__)


class RunQueue:
    """Dequeues runs and records their results. Interrupted and failed runs go first.

    Args:
        store: The database, in which each run is a row.
        planner: Decides which runs to add and which to prune.
        threads: CPU threads for each run.
        checkpoint_store: Where long runs save checkpoints, which are deleted when they end.
        deadline: When the job must stop, on `time.monotonic`.
        profiled_seconds_per_step: The time estimate until runs have been timed.
    """

    def __init__(
        self,
        store: RunStore,
        planner: Planner,
        threads: int = 1,
        checkpoint_store: FileStore | None = None,
        deadline: float = math.inf,
        profiled_seconds_per_step: float | None = None,
    ) -> None:
        self.store, self.planner, self.threads = store, planner, threads
        self.checkpoint_store, self.deadline = checkpoint_store, deadline
        self.profiled_seconds_per_step = profiled_seconds_per_step
        self.runs = store.load_runs()
        self.running_trials: set[int] = set()
        self.pending_trials: deque[int] = deque()
        self.ended_runs: list[Run] = []  # since this queue was created, in order
        self.slot_count = 1  # the number of concurrent runs
        self._attempt_counts: Counter[int] = Counter()
        self._logged_messages: set[str] = set()
        # If other runs completed, a run that fails again has a bad config, not a broken setup.
        any_complete = any(run.state == "complete" for run in self.runs)
        self._known_failures = {r.trial for r in self.runs if any_complete and r.state == "failed"}
        for run in self.runs:
            if (not run.has_ended or run.state == "failed") and planner.owns_run(run):
                self.requeue_run(run)
        planner.restore_state(self)

    def set_slot_count(self, slot_count: int) -> None:
        """Set the number of runs that can execute concurrently."""
        self.slot_count = self.planner.handle_resize(self, slot_count)

    def reset_attempt_counts(self) -> None:
        self._attempt_counts.clear()

    def log_once(self, message: str) -> None:
        """Show `message` to the user, unless this queue already has."""
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            logger.warning(message)

    def has_work(self) -> bool:
        """Return whether a run can start now."""
        if not self.pending_trials and (planned := self.planner.plan_next_run(self)):
            self.runs.append(Run(len(self.runs), *planned))
            self.requeue_run(self.runs[-1])
        return bool(self.pending_trials)

    def dequeue_run(self) -> Run | None:
        """Return the next run, stored as running, or None if none can start now."""
        if self.pending_trials:
            old = self.runs[self.pending_trials.popleft()]
            run = self.runs[old.trial] = Run(old.trial, old.phase, old.config, old.parent)
        elif planned := self.planner.plan_next_run(self):
            self.runs.append(run := Run(len(self.runs), *planned))
        else:
            return None
        self.store.save_run(run)
        self.running_trials.add(run.trial)
        return run

    def get_run_options(self, run: Run) -> RunOptions:
        return replace(self.planner.get_run_options(run), threads=self.threads)

    def record_result(self, run: Run, result: EvaluationResult) -> None:
        """Store an evaluation of `run`, with the state that follows from it."""
        run.steps, run.seconds, run.predictions = result.step, result.seconds, result.predictions
        run.val_correct_mask = result.val_correct_mask
        run.test_correct_mask = result.test_correct_mask
        run.test_balanced_accuracy = result.test_balanced_accuracy
        run.node, run.device = result.node, result.device
        run.dtype, run.threads = result.precision, result.threads
        run.objective = result.scores.get(self.planner.score_column)
        run.val_accuracy = result.scores.get("val_accuracy")
        run.val_balanced_accuracy = result.scores.get("val_balanced_accuracy")
        if result.diverged:
            run.state = "diverged"
            run.error = f"a loss or output was not finite by step {run.steps}"
        elif run.steps == run.config.steps:
            run.state = "complete"
        if result.warning:
            self.log_once(f"On {result.node}, {result.warning}")
        if self.planner.handle_result(self, run, result):
            run.state = "pruned"
        run.ended_at = time.time() if run.has_ended else None
        objective = math.nan if run.objective is None else run.objective
        self.store.save_run(run, {"objective": objective} | result.scores)
        if run.has_ended:
            if self.checkpoint_store and run.seconds >= CHECKPOINT_SECONDS:
                self.checkpoint_store.delete_file(run.config.compute_digest())
            self._end_run(run)

    def record_failure(self, run: Run, error: str, can_retry: bool = False) -> None:
        """Store `run` as failed with `error`, or requeue it if `can_retry` and attempts remain."""
        self._attempt_counts[run.trial] += 1
        if can_retry and self._attempt_counts[run.trial] < MAX_ATTEMPTS:
            self.requeue_run(run)
            return
        run.state, run.error, run.ended_at = "failed", error, time.time()
        run.objective = run.val_accuracy = run.val_balanced_accuracy = None
        self.store.save_run(run)
        self._end_run(run)
        # Counted in trial order, because fast failures end before slow successes.
        failure_count = 0
        for other in self.runs:
            is_new_failure = other.state == "failed" and other.trial not in self._known_failures
            failure_count = failure_count + 1 if is_new_failure else 0
            if failure_count == MAX_CONSECUTIVE_FAILURES:
                raise UserError(
                    f"{failure_count} consecutive runs failed. Their tracebacks are in the logs "
                    f"directory. Trial {run.trial}: {error}"
                )

    def requeue_run(self, run: Run) -> None:
        """Store `run` as interrupted, so that it starts again before any new run."""
        run.state, run.error = "interrupted", None
        self.store.save_run(run)
        self.running_trials.discard(run.trial)
        self.pending_trials.append(run.trial)

    def close(self) -> None:
        """Requeue the running runs for the next command, and delete obsolete checkpoints."""
        for trial in sorted(self.running_trials):
            self.requeue_run(self.runs[trial])
        if self.checkpoint_store and all(r.has_ended and r.state != "failed" for r in self.runs):
            self.checkpoint_store.delete_files({run.config.compute_digest() for run in self.runs})

    def estimate_seconds_per_step(self) -> float | None:
        runs = [run for run in self.planner.get_timed_runs(self) if run.steps][-TIMED_RUN_COUNT:]
        if not runs:
            return self.profiled_seconds_per_step
        return sum(run.seconds for run in runs) / sum(run.steps for run in runs)

    def estimate_remaining_seconds(self) -> float | None:
        if not (seconds_per_step := self.estimate_seconds_per_step()):
            return None
        seconds = self.planner.estimate_remaining_steps(self) * seconds_per_step / self.slot_count
        return max(0, min(seconds, self.deadline - time.monotonic()))

    def _end_run(self, run: Run) -> None:
        logger.debug(
            f"Trial {run.trial} ({run.phase}) is {run.state} at step {run.steps} on {run.node}, "
            f"with objective {run.objective}: {run.config.to_flat_dict()}"
        )
        self.running_trials.remove(run.trial)
        self.ended_runs.append(run)
        self.planner.handle_run_end(self, run)
