"""Optuna's multivariate TPE, rebuilt in memory from the stored search trials."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from random import Random

import numpy as np
import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import TrialState

from search_spaces.space import Choices, Range, Space
from trainables.settings import Value
from tuner.storage.run_store import Run


def _create_distribution(entry: Range | Choices) -> BaseDistribution:
    if isinstance(entry, tuple):
        return CategoricalDistribution(entry)
    if entry.is_integer:
        return IntDistribution(int(entry.low), int(entry.high), log=entry.log)
    return FloatDistribution(entry.low, entry.high, log=entry.log)


def create_distributions(space: Space) -> dict[str, BaseDistribution]:
    return {name: _create_distribution(entry) for name, entry in space.varied.items()}


def _list_values(entry: Range | Choices) -> Sequence[Value]:
    """The values of a discrete hyperparameter. A continuous one has none to list."""
    if isinstance(entry, tuple):
        return entry
    return range(int(entry.low), int(entry.high) + 1) if entry.is_integer else ()


class Sampler:
    """Samples from `space`, and repeats no config until all of its configs have been tried."""

    def __init__(self, space: Space, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.space, self.seed = space, seed
        self.distributions = create_distributions(space)
        self.study = optuna.create_study(direction="maximize")
        self.open_trials: dict[int, optuna.Trial] = {}
        self.values = {name: _list_values(entry) for name, entry in space.varied.items()}
        self.config_count = math.prod(map(len, self.values.values())) or math.inf
        self.trial_counts: Counter[frozenset] = Counter()  # by sampled values

    def suggest_settings(self, trial: int) -> dict[str, Value]:
        """Return sampled values of the varied hyperparameters for trial number `trial`."""
        # A seed for each trial: one seeded sampler would repeat its first points after a resume.
        seed = int(np.random.SeedSequence([self.seed, trial]).generate_state(1)[0])
        self.study.sampler = optuna.samplers.TPESampler(multivariate=True, seed=seed)
        proposal, generator = self.study.ask(self.distributions), Random(seed)
        exhausted = len(self.trial_counts) == self.config_count
        min_count = min(self.trial_counts.values()) if exhausted else 0
        values = proposal.params
        while self.trial_counts[frozenset(values.items())] > min_count:
            if self.config_count == math.inf:  # as when a warm start came from the same seed
                self.study.tell(proposal, state=TrialState.FAIL)  # which TPE ignores
                proposal = self.study.ask(self.distributions)
                values = proposal.params
            else:  # TPE would propose it again, so walk at random to a nearby config
                name = generator.choice(list(values))
                values[name] = generator.choice(self.values[name])
        if values != proposal.params:
            self.study.tell(proposal, state=TrialState.FAIL)
            self.study.enqueue_trial(values)
            proposal = self.study.ask(self.distributions)
        self._register_proposal(trial, proposal)
        return values

    def _register_proposal(self, trial: int, proposal: optuna.Trial) -> None:
        self.open_trials[trial] = proposal
        self.trial_counts[frozenset(proposal.params.items())] += 1

    def register_trial(self, trial: int, settings: Mapping[str, Value]) -> None:
        """Add a trial that was not sampled here, if `settings` lie in the search space."""
        if self.space.contains_settings(settings):
            self.study.enqueue_trial({name: settings[name] for name in self.distributions})
            self._register_proposal(trial, self.study.ask(self.distributions))

    def report_result(self, run: Run) -> None:
        """Report the final state and score of `run` to Optuna."""
        if not (trial := self.open_trials.pop(run.trial, None)):
            return
        if run.state == "complete":
            self.study.tell(trial, run.objective)
        else:
            # TPE ranks pruned trials below complete ones, and those without a score last. It
            # ignores failed trials, so it would keep sampling where trials diverge.
            if run.objective is not None:
                trial.report(run.objective, run.steps)
            self.study.tell(trial, state=TrialState.PRUNED)
