"""Synthetic objectives with known sensitivity curves. The seed sets their optima and weights."""

from dataclasses import replace

import numpy as np

from search_spaces.space import Range, Space
from support.simulation import create_search_queue, create_spec, simulate_runs
from tuner.storage.study_spec import FIRST_RUNG_EVALUATION

FAMILIES = ("plain", "noisy", "interactions", "misleading", "multiplicative")
SPACE = Space(
    {
        "lr": Range(0.001, 0.1, log=True),
        "augment": Range(0.0, 1.5),
        "dropout": Range(0.0, 0.6),
        "alpha": Range(0.1, 3.0, log=True),
        "order": Range(1, 8),
        "games": ("triple", "joint"),
    }
)


class SyntheticObjective:
    """A sum of penalties, one shape per hyperparameter. It is not drawn from a Gaussian process.

    Args:
        family: One of `FAMILIES`.
        seed: Selects the optima, the weights, the noise and the hyperparameter with no effect.
    """

    def __init__(self, family, seed):
        self.family, self.seed = family, seed
        self.rng = rng = np.random.default_rng([FAMILIES.index(family), seed])
        *self.active_names, self.inert_name = map(str, rng.permutation(list(SPACE.varied)[:5]))
        self.optima = rng.uniform(0.2, 0.8, 4)
        self.weights = np.array([0.2, 0.12, 0.08, 0.05]) * rng.uniform(0.8, 1.2, 4)
        self.worse_choice = rng.choice(SPACE.varied["games"])
        self.seed_effects = {}

    def _compute_offsets(self, settings):
        values = [SPACE.varied[name].normalize_value(settings[name]) for name in self.active_names]
        return np.array(values) - self.optima

    def compute_true_score(self, settings):
        """Return the noise-free final score of `settings`."""
        x0, x1, x2, x3 = self._compute_offsets(settings)
        has_worse_choice = settings["games"] == self.worse_choice
        if self.family == "interactions":  # x1 interacts with x0, and x2 with the choice
            x1, x2 = x1 + 0.7 * x0, x2 * (1.5 if has_worse_choice else 1)
        terms = [3 * x0**2, 1 / (1 + np.exp(-10 * x1)), 2 * abs(x2), 1 - np.exp(-12 * x3**2)]
        penalty = self.weights @ terms + 0.025 * has_worse_choice
        return 1 - 0.04 * np.exp(6 * penalty) if self.family == "multiplicative" else 0.93 - penalty

    def __call__(self, run, step):
        """Return the score of `run` at `step`. Half of the noise variance is fixed per run."""
        if run.phase == "baseline":
            return 0.5
        remaining, noise_std = 1 - step / 9, 0.02 if self.family == "noisy" else 0.007
        true_score = self.compute_true_score(run.config.settings)
        score = true_score - 0.2 * remaining**2
        if self.family == "misleading":  # early scores favor configs with worse final scores
            x0, x1, _, _ = self._compute_offsets(run.config.settings)
            score += remaining * (0.2 * x0 + 0.3 * x1)
        seed_effect = self.seed_effects.setdefault(run.trial, self.rng.normal())
        noise = seed_effect + self.rng.normal()
        if self.family == "multiplicative":  # noise grows with the error, and a few runs collapse
            error = (1 - true_score) * (1 + 2 * remaining**2) * np.exp(0.07 * noise)
            return max(0.1, 1 - error) if seed_effect < 2 else 0.1
        return np.clip(score + noise_std * noise / 2**0.5, 0.01, 0.99)


def simulate_search(objective, trial_count):
    """Search `objective` with the real sampler and pruner on two slots, and return the queue."""
    spec = create_spec(
        "htan", SPACE, trials=trial_count, first_rung=FIRST_RUNG_EVALUATION, confirm=3
    )
    spec = replace(spec, reference_config=replace(spec.reference_config, seed=objective.seed))
    queue = create_search_queue(spec)
    queue.slot_count = 2
    return simulate_runs(queue, objective)
