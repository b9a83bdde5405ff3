"""The planner for a fixed list of runs: a sweep, an ablation, or the seeds of a final model."""

import platform
from collections import deque
from collections.abc import Callable, Iterable

from trainables.config import EvaluationResult, RunOptions, get_model_size
from tuner.analysis.ranking import PlannedRun
from tuner.scheduling.planner import Planner
from tuner.scheduling.run_queue import RunQueue
from tuner.storage.run_store import SEARCH_PHASES, Run


class FixedPlanner(Planner):
    """Runs each distinct config once, to full length. Configs that have already run are skipped.

    Args:
        labeled_runs: The runs, each with its label for the progress display.
        score_column: The metric that is stored as a run's objective.
        run_options: What the workers evaluate and return.
        on_result: Called with each evaluation, before it is stored.
    """

    def __init__(
        self,
        labeled_runs: Iterable[tuple[PlannedRun, str]],
        score_column: str,
        run_options: RunOptions,
        on_result: Callable[[Run, EvaluationResult], None] | None = None,
    ) -> None:
        self.score_column, self.run_options, self.on_result = score_column, run_options, on_result
        self.labeled_runs = {run.config: (run, text) for run, text in labeled_runs}
        self.unscheduled_runs: deque[PlannedRun] = deque()

    def owns_run(self, run: Run) -> bool:
        return run.phase not in SEARCH_PHASES and run.config in self.labeled_runs

    def restore_state(self, queue: RunQueue) -> None:
        stored = {run.config for run in queue.runs if self.owns_run(run)}
        self.unscheduled_runs.extend(
            run for config, (run, _) in self.labeled_runs.items() if config not in stored
        )

    def add_runs(self, queue: RunQueue, labeled_runs: Iterable[tuple[PlannedRun, str]]) -> None:
        """Schedule those of `labeled_runs` that are neither planned nor stored."""
        stored = {run.config for run in queue.runs if run.phase not in SEARCH_PHASES}
        for run, text in labeled_runs:
            if run.config not in self.labeled_runs and run.config not in stored:
                self.unscheduled_runs.append(run)
            self.labeled_runs.setdefault(run.config, (run, text))

    def plan_next_run(self, queue: RunQueue) -> PlannedRun | None:
        return self.unscheduled_runs.popleft() if self.unscheduled_runs else None

    def get_run_options(self, run: Run) -> RunOptions:
        return self.run_options

    def count_remaining_runs(self, queue: RunQueue) -> int:
        return len(self.unscheduled_runs) + len(queue.pending_trials) + len(queue.running_trials)

    def estimate_remaining_steps(self, queue: RunQueue) -> float:
        first_run, _ = next(iter(self.labeled_runs.values()))
        trained_steps = sum(queue.runs[trial].steps for trial in queue.running_trials)
        return self.count_remaining_runs(queue) * first_run.config.steps - trained_steps

    def handle_resize(self, queue: RunQueue, slots: int) -> int:
        return max(1, min(slots, self.count_remaining_runs(queue)))

    def handle_result(self, queue: RunQueue, run: Run, result: EvaluationResult) -> bool:
        if self.on_result:
            self.on_result(run, result)
        return False

    def get_timed_runs(self, queue: RunQueue) -> list[Run]:
        """Earlier jobs' timings hold only for the same model size on the same machine."""
        if queue.ended_runs or not queue.runs:
            return queue.ended_runs
        sizes = {get_model_size(run.config.settings) for run, _ in self.labeled_runs.values()}
        is_comparable = len(sizes) == 1 and queue.runs[-1].node == platform.node()
        if is_comparable or not queue.profiled_seconds_per_step:
            return super().get_timed_runs(queue)
        return []

    def get_label(self, run: Run) -> str:
        return self.labeled_runs[run.config][1]
