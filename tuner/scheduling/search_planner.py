"""The planner for a search: search trials, then the finalists on new seeds, then the baseline."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from trainables.config import EvaluationResult, RunOptions
from trainables.errors import UserError
from tuner.analysis.ranking import PlannedRun, TrialRanking
from tuner.scheduling.planner import Planner
from tuner.scheduling.pruner import AshaPruner
from tuner.scheduling.run_queue import RunQueue
from tuner.scheduling.sampler import Sampler
from tuner.storage.run_store import SEARCH_PHASES, Run
from tuner.storage.study_spec import (
    CONFIRM_SEEDS,
    MAX_TRIALS,
    REDUCTION_FACTOR,
    StudySpec,
    count_default_trials,
)

BASELINE_COST = 0.4  # of a source-only run, relative to a run that adapts
TIME_MARGIN, RESTART_SECONDS = 1.15, 5  # run times vary, and an idle worker may have to restart
MAX_INITIAL_DIVERGED_TRIALS = 12

logger = logging.getLogger(__name__)


class SearchPlanner(Planner):
    """Samples trials with Optuna's TPE, prunes them with ASHA, and confirms the best.

    Args:
        spec: The study's specification.
        on_spec_change: Called with the new specification when the trial count grows.
    """

    def __init__(
        self, spec: StudySpec, on_spec_change: Callable[[StudySpec], None] | None = None
    ) -> None:
        self.spec, self.score_column, self.on_spec_change = spec, spec.score_column, on_spec_change
        self.sampler = Sampler(spec.space, spec.reference_config.seed)
        self.pruner: AshaPruner | None = None  # built at first use: 10,000 trials take seconds
        self.start_time = time.monotonic()
        self.finalist_count = spec.confirm

    def owns_run(self, run: Run) -> bool:
        return run.phase in SEARCH_PHASES

    def restore_state(self, queue: RunQueue) -> None:
        spec, ranking = self.spec, TrialRanking(self.spec, queue.runs)
        self.remaining_trial_count = max(0, (spec.trials or MAX_TRIALS) - len(ranking.search_runs))
        self.reference_trial = ranking.reference_trial
        tried = [run.config.settings.items() for run in ranking.current_runs]
        self.initial_configs = [
            values
            for values in spec.initial_configs
            if not any(values.items() <= settings for settings in tried)
        ]
        was_confirming = any(run.phase == "confirm" for run in queue.runs[self.reference_trial :])
        is_interrupted = was_confirming and not (self.initial_configs or ranking.is_finished())
        if not spec.trials and is_interrupted:
            self.remaining_trial_count = 0  # finish the confirmation, and sample no more
        for run in ranking.search_runs:
            settings = run.config.settings
            # After a range is narrowed, a trial outside it is evidence about the nearest point.
            if self.sampler.config_count == math.inf and settings != spec.reference_config.settings:
                settings = spec.space.clip_settings(settings)
            self.sampler.register_trial(run.trial, settings)
            if run.has_ended:
                self._report_result(run)

    def _report_result(self, run: Run) -> None:
        """Tell the sampler. A run from before the runs were lengthened counts as pruned."""
        is_short = run.state == "complete" and run.trial < self.reference_trial
        self.sampler.report_result(replace(run, state="pruned") if is_short else run)

    def handle_resize(self, queue: RunQueue, slots: int) -> int:
        """Raise a trial count that the user did not set, unless the search has ended."""
        trial_count = count_default_trials(self.spec.reference_config.recipe, slots)
        if self.spec.auto_trial_count and trial_count > (self.spec.trials or trial_count):
            search_runs = [run for run in queue.runs if run.phase == "search"]
            if self.remaining_trial_count or not all(run.has_ended for run in search_runs):
                self.spec = replace(self.spec, trials=trial_count)
                self.remaining_trial_count = max(0, trial_count - len(search_runs))
                logger.info(f"With {slots} concurrent runs, the search has {trial_count} trials.")
                if self.on_spec_change:
                    self.on_spec_change(self.spec)
        return slots

    def plan_next_run(self, queue: RunQueue) -> PlannedRun | None:
        trial = len(queue.runs)
        if trial != self.reference_trial and not (
            self.remaining_trial_count and self._can_add_trial(queue)
        ):
            is_timed = any(run.steps for run in queue.runs)
            if self.remaining_trial_count and queue.running_trials and not is_timed:
                return None  # the profile is of eager steps, so wait for the first evaluation
            self.remaining_trial_count = 0
            return self._plan_confirmation(queue)
        if trial == self.reference_trial or self.initial_configs:
            values = {} if trial == self.reference_trial else self.initial_configs.pop(0)
            config = self.spec.create_trial_config(trial, values)
            self.sampler.register_trial(trial, config.settings)
        else:
            config = self.spec.create_trial_config(trial, self.sampler.suggest_settings(trial))
        self.remaining_trial_count = max(0, self.remaining_trial_count - 1)
        return PlannedRun("search", config)

    def _plan_confirmation(self, queue: RunQueue) -> PlannedRun | None:
        ranking = TrialRanking(self.spec, queue.runs)
        while pending := ranking.get_pending_confirmations(self.finalist_count):
            run = pending[0]
            is_first_seed = run.config.seed == self.spec.confirmation_seeds[0]
            can_drop = run.phase == "confirm" and is_first_seed and self.finalist_count > 1
            if not can_drop or _fits_deadline(
                queue, self._count_confirmation_steps(queue, len(pending))
            ):
                return run
            self.finalist_count -= 1  # fewer finalists are better than no baseline
        return None

    def _count_confirmation_steps(self, queue: RunQueue, run_count: int) -> float:
        """Return the steps that each slot trains for `run_count` confirmations and the baseline."""
        baseline_rounds = BASELINE_COST * math.ceil(CONFIRM_SEEDS / queue.slot_count)
        rounds = math.ceil(run_count / queue.slot_count) + baseline_rounds if run_count else 0
        return rounds * self.spec.reference_config.steps

    def _can_add_trial(self, queue: RunQueue) -> bool:
        """Reserve time to confirm all finalists, or only one during the first half of the time."""
        is_second_half = time.monotonic() > (self.start_time + queue.deadline) / 2
        finalist_count = self.finalist_count if is_second_half else min(self.finalist_count, 1)
        run_count = (finalist_count + 1) * CONFIRM_SEEDS if finalist_count else 0
        reserved_steps = self._count_confirmation_steps(queue, run_count)
        return _fits_deadline(queue, self.spec.reference_config.steps + reserved_steps)

    def get_run_options(self, run: Run) -> RunOptions:
        is_search = run.phase == "search"
        return RunOptions(
            rungs=self.spec.rungs if is_search else (),
            label_free=self.spec.label_free,
            label_free_scoring=self.spec.label_free_scoring,
            evaluate_test=not is_search,
        )

    def handle_result(self, queue: RunQueue, run: Run, result: EvaluationResult) -> bool:
        """Return whether ASHA prunes `run`. The reference trial competes, but is never pruned."""
        if run.phase != "search" or run.objective is None or run.trial < self.reference_trial:
            return False
        if not self.pruner:
            self.pruner = AshaPruner(self.spec.rungs)
            for trial, step, scores in queue.store.load_evaluations():
                is_current = trial >= self.reference_trial and queue.runs[trial].phase == "search"
                if is_current and not math.isnan(scores["objective"]):
                    self.pruner.should_prune(trial, step, scores["objective"])
        should_prune = self.pruner.should_prune(run.trial, run.steps, run.objective)
        return should_prune and run.trial != self.reference_trial

    def handle_run_end(self, queue: RunQueue, run: Run) -> None:
        self._report_result(run)
        states = [other.state for other in queue.runs[self.reference_trial + 1 :]]
        diverged_count = states[:MAX_INITIAL_DIVERGED_TRIALS].count("diverged")
        if diverged_count == MAX_INITIAL_DIVERGED_TRIALS and not {"complete", "pruned"} & {*states}:
            raise UserError(
                f"the first {diverged_count} sampled trials all diverged. Try a lower lr."
            )

    def estimate_remaining_steps(self, queue: RunQueue) -> float:
        full_steps = self.spec.reference_config.steps
        intervals = pairwise((0, *self.spec.rungs, full_steps))
        steps_per_trial = sum(
            (end - start) / REDUCTION_FACTOR**rung for rung, (start, end) in enumerate(intervals)
        )
        running_steps = sum(full_steps - queue.runs[trial].steps for trial in queue.running_trials)
        ranking = TrialRanking(self.spec, queue.runs)
        if self.remaining_trial_count or not all(run.has_ended for run in ranking.search_runs):
            confirmation_count = (self.finalist_count + 1) * CONFIRM_SEEDS
        else:
            pending = ranking.get_pending_confirmations(self.finalist_count)
            if queue.runs and queue.runs[-1].phase == "baseline":
                return (running_steps + len(pending) * full_steps) * BASELINE_COST
            confirmation_count = sum(run.phase == "confirm" for run in pending)
        later_runs = (
            confirmation_count + BASELINE_COST * CONFIRM_SEEDS if self.finalist_count else 0
        )
        trial_count = self.remaining_trial_count + len(queue.pending_trials)
        return running_steps + trial_count * steps_per_trial + later_runs * full_steps


def _fits_deadline(queue: RunQueue, steps: float) -> bool:
    seconds = steps * (queue.estimate_seconds_per_step() or 0)
    return time.monotonic() + TIME_MARGIN * seconds + RESTART_SECONDS < queue.deadline
