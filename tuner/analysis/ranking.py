"""Ranking a study's trials and listing the remaining confirmation runs. It reads no test score."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

from trainables.config import Config
from trainables.errors import UserError
from tuner.analysis.consensus import ConsensusScorer, compute_seed_agreement
from tuner.storage.run_store import (
    MEASUREMENT_PHASES,
    SEARCH_PHASES,
    MeasurementPoint,
    Phase,
    Run,
    RunStore,
)
from tuner.storage.study_spec import CONFIRM_SEEDS, STUDY_DATABASE, StudySpec


class PlannedRun(NamedTuple):
    phase: Phase
    config: Config
    parent: int | None = None  # the search trial that the run confirms, or is a variant of


@dataclass(frozen=True)
class Candidate:
    """A config that ran to full length."""

    trial: int
    config: Config
    score: float  # the mean over the confirmation seeds if confirmed, else the trial's own
    confirmed: bool = False
    failed_confirmation: bool = False  # it diverged or failed on a confirmation seed

    def describe(self, spec: StudySpec) -> str:
        basis = (
            "it failed on a new seed" if self.failed_confirmation else "not confirmed on new seeds"
        )
        if self.confirmed:
            basis = f"the mean of {CONFIRM_SEEDS} new seeds"
        score = f"{self.score:.1%} on the validation set"
        if spec.label_free:
            score = f"label-free merit {100 * self.score:.1f}"
        return f"Trial {self.trial}: {score} ({basis})."


def _get_sort_key(candidate: Candidate) -> tuple[float, int]:
    return -candidate.score, candidate.trial  # the reference trial wins a tie


def all_seeds_finished(runs: Sequence[Run]) -> bool:
    return len(runs) == CONFIRM_SEEDS and all(run.has_ended for run in runs)


def all_seeds_completed(runs: Sequence[Run]) -> bool:
    return all_seeds_finished(runs) and all(run.state == "complete" for run in runs)


class TrialRanking:
    """The ranking of `runs`, which are all the runs of the study that `spec` describes."""

    def __init__(self, spec: StudySpec, runs: Sequence[Run]) -> None:
        self.spec, self.runs = spec, runs
        self.search_runs = [run for run in runs if run.phase == "search"]
        self.trial_count = spec.trials and max(spec.trials, len(self.search_runs))
        self.children: dict[tuple[Phase, int | None], list[Run]] = defaultdict(list)
        for run in runs:
            self.children[run.phase, run.parent].append(run)
        # A revision may have lengthened the runs. Only those of the current length are ranked.
        self.current_runs = [run for run in self.search_runs if self.has_current_length(run)]
        # It has the paper's settings, and is the first run of each length.
        self.reference_trial = self.current_runs[0].trial if self.current_runs else len(runs)
        self.scorer = ConsensusScorer(self.current_runs, spec.score_version)

    def has_current_length(self, run: Run) -> bool:
        return run.config.steps == self.spec.reference_config.steps

    @classmethod
    def load(cls, study_directory: Path) -> Self:
        spec = StudySpec.load(study_directory)
        with RunStore(study_directory / STUDY_DATABASE) as store:
            return cls(spec, store.load_runs())

    def get_top_trials(self) -> list[Run]:
        """Return the first full-length trial of each distinct config, best first."""
        distinct: dict[tuple, Run] = {}
        for run in self.current_runs:
            # A revision may have narrowed the space.
            if run.state == "complete" and (
                run.trial == self.reference_trial
                or self.spec.space.contains_settings(run.config.settings)
            ):
                distinct.setdefault(tuple(run.config.settings.values()), run)
        return sorted(distinct.values(), key=lambda run: -self.scorer.compute_score(run))

    def rank_candidates(self) -> list[Candidate]:
        """Return confirmed configs by their mean, then unconfirmed ones, then those that failed."""
        trials = self.get_top_trials()
        finalist_runs = [
            self.children["confirm", r.trial] for r in trials if r.trial != self.reference_trial
        ]
        # A confirmed config ranks first only once there is a second one to compare it with.
        is_comparable = all_seeds_finished(self.children["confirm", self.reference_trial]) and (
            not finalist_runs or any(map(all_seeds_finished, finalist_runs))
        )
        confirmed, unconfirmed, failed = list[Candidate](), list[Candidate](), list[Candidate]()
        # The reference trial may have diverged on its own seed, but not on the confirmation seeds.
        for run in trials + [run for run in self.current_runs[:1] if run.state != "complete"]:
            seed_runs, is_complete = self.children["confirm", run.trial], run.state == "complete"
            if is_comparable and all_seeds_completed(seed_runs):
                config = (run if is_complete else seed_runs[0]).config
                confirmed.append(Candidate(run.trial, config, self._compute_mean(seed_runs), True))
            elif is_complete:
                has_failed = all_seeds_finished(seed_runs) and not all_seeds_completed(seed_runs)
                score = self.scorer.compute_score(run)
                candidate = Candidate(run.trial, run.config, score, failed_confirmation=has_failed)
                (failed if has_failed else unconfirmed).append(candidate)
        confirmed.sort(key=_get_sort_key)
        # The reference is always confirmed, so being confirmed is no evidence that it is good.
        if len(confirmed) > 1 and confirmed[-1].trial == self.reference_trial:
            unconfirmed.append(confirmed.pop())
        return [*confirmed, *sorted(unconfirmed, key=_get_sort_key), *failed]

    def _compute_mean(self, runs: Sequence[Run]) -> float:
        return fmean(map(self.scorer.compute_score, runs))

    def get_top_candidates(self, count: int, study_directory: Path) -> list[Candidate]:
        """Return up to `count` of the best candidates. Raise `UserError` if there is none."""
        if not (candidates := self.rank_candidates()):
            raise UserError(f"no trial of {study_directory} has run to full length yet.")
        return candidates[:count]

    def get_best_candidate(self) -> Candidate | None:
        """Return the best config of the searched method, around which sensitivity is measured."""
        return next(iter(self.rank_candidates()), None)

    def get_fallback(self) -> Candidate | None:
        """Return the source-only baseline, unless the best config beats it without labels.

        The best config needs both the higher merit and the higher agreement between its seeds. A
        model that assigns well-separated clusters to arbitrary classes has only the former.
        """
        can_fall_back = self.spec.label_free and self.spec.score_version > 1
        if not (can_fall_back and (best := self.get_best_candidate())):
            return None
        runs = self.children["baseline", best.trial]
        if not all_seeds_completed(runs):
            return None
        score, best_runs = self._compute_mean(runs), self.children["confirm", best.trial]
        if score > best.score or compute_seed_agreement(runs) > compute_seed_agreement(best_runs):
            return Candidate(runs[0].trial, runs[0].config, score, confirmed=True)
        return None

    def get_winner(self) -> Candidate | None:
        """Return the config for final training: the fallback, or else the best candidate."""
        return self.get_fallback() or self.get_best_candidate()

    def get_exported_candidates(self, count: int, study_directory: Path) -> list[Candidate]:
        """Return the `count` configs that are best for final training, the winner first."""
        candidates = self.get_top_candidates(count, study_directory)
        return [*filter(None, [self.get_fallback()]), *candidates][:count]

    def get_winner_runs(self) -> list[Run]:
        """Return the winner's runs on the confirmation seeds, or none if it is not confirmed."""
        if not ((best := self.get_best_candidate()) and best.confirmed):
            return []
        return self.children["baseline" if self.get_fallback() else "confirm", best.trial]

    def get_pending_confirmations(self, finalist_count: int) -> list[PlannedRun]:
        """Return the confirmation or baseline runs that can start, once no trial will be added."""
        trials, is_searching = self.get_top_trials(), not all(r.has_ended for r in self.search_runs)
        if not (finalist_count and self.current_runs and (trials or is_searching)):
            return []
        # The reference's seeds depend on no other run, so they fill slots while the search ends.
        pending = self._plan_seeds(
            "confirm", self.runs[self.reference_trial].config, self.reference_trial
        )
        if is_searching:
            return pending
        for run in [run for run in trials if run.trial != self.reference_trial][:finalist_count]:
            pending += self._plan_seeds("confirm", run.config, run.trial)
        if pending or not all(run.has_ended for run in self.runs if run.phase == "confirm"):
            return pending
        best = self.get_best_candidate()
        if not best or not best.confirmed or best.config.method == "source-only":
            return []
        # It has the best config's recipe, so adaptation is not credited with that recipe's gain.
        baseline = best.config.apply_overrides({}, "source-only", self.spec.settings_class)
        return self._plan_seeds("baseline", baseline, best.trial)

    def _plan_seeds(self, phase: Phase, config: Config, parent: int) -> list[PlannedRun]:
        seeds = self.spec.confirmation_seeds[len(self.children[phase, parent]) :]
        return [PlannedRun(phase, replace(config, seed=seed), parent) for seed in seeds]

    def count_measurement_runs(self, points: Sequence[MeasurementPoint]) -> tuple[int, int]:
        """Return how many of the runs of `points` have ended, and how many there are."""
        configs = {config for point in points for config in point.get_seeded_configs()}
        return len(configs & self.measurement_runs.keys()), len(configs)

    @cached_property
    def measurement_runs(self) -> dict[Config, Run]:
        """The ended runs of sweeps and ablations, by their config."""
        runs = (run for run in self.runs if run.phase in MEASUREMENT_PHASES and run.has_ended)
        return {run.config: run for run in runs}

    def is_finished(self) -> bool:
        # A study that only --time limits may have had time for just one finalist.
        finalist_count = self.spec.confirm if self.spec.trials else min(self.spec.confirm, 1)
        has_all_trials = bool(self.current_runs) and len(self.search_runs) >= (
            self.spec.trials or 1
        )
        all_ended = all(run.has_ended for run in self.runs if run.phase in SEARCH_PHASES)
        return has_all_trials and all_ended and not self.get_pending_confirmations(finalist_count)
