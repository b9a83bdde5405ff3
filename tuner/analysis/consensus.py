"""Ranking without labels: a correct model tends to agree with other high-scoring models.

Self-training can inflate a model's own label-free score, but not its agreement with other models.
"""

from collections.abc import Sequence
from itertools import combinations
from statistics import fmean
from typing import TYPE_CHECKING, cast

from tuner.storage.run_store import Run

if TYPE_CHECKING:
    import numpy as np

MAX_MEMBERS, MIN_MEMBERS = 10, 3
WEIGHT_EXPONENT = 4  # a member with 84% of the best score has half its weight
VERSION_1_AGREEMENT_WEIGHT = 2 / 3


def _get_objective(run: Run) -> float:
    return cast(float, run.objective)


def _read_predictions(run: Run) -> np.ndarray:
    import numpy as np

    return np.frombuffer(run.predictions or b"", "<i2")


def compute_kappa(first: np.ndarray, second: np.ndarray) -> float:
    """Return Cohen's kappa of two label arrays, which is 0 if either has only one class."""
    import numpy as np

    class_count = max(first.max(), second.max()) + 1
    first_counts, second_counts = (np.bincount(x, minlength=class_count) for x in (first, second))
    chance = first_counts @ second_counts / len(first) ** 2
    return float(((first == second).mean() - chance) / (1 - chance)) if chance < 1 else 0


def compute_seed_agreement(runs: Sequence[Run]) -> float:
    """Return the mean kappa between the predictions of `runs`, which differ only in their seed."""
    predictions = [_read_predictions(run) for run in runs]
    return fmean(compute_kappa(*pair) for pair in combinations(predictions, 2))


class ConsensusScorer:
    """Computes `merit` from the agreement with an ensemble of the best full-length trials.

    Args:
        search_runs: The trials. Only full-length trials of a label-free study have predictions.
        version: The study's `score_version`.
    """

    def __init__(self, search_runs: Sequence[Run], version: int) -> None:
        self.version = version
        runs = sorted(
            (run for run in search_runs if run.predictions), key=_get_objective, reverse=True
        )
        min_score = _get_objective(runs[0]) / 2 if runs and version == 1 else 0
        members = [run for run in runs if _get_objective(run) > min_score][:MAX_MEMBERS]
        has_min_members = len(members) >= (MAX_MEMBERS if version == 1 else MIN_MEMBERS)
        self.members = members if has_min_members else []

    def compute_score(self, run: Run) -> float:
        """Return the merit of a complete `run`. With no ensemble, that is its objective."""
        if not (self.members and run.predictions):
            return _get_objective(run)
        predictions = _read_predictions(run)
        others = [member for member in self.members if member.trial not in (run.trial, run.parent)]
        if self.version == 1:
            agreement = fmean((_read_predictions(other) == predictions).mean() for other in others)
            weight = VERSION_1_AGREEMENT_WEIGHT
            return weight * agreement + (1 - weight) * _get_objective(run)
        agreement = fmean(
            [compute_kappa(_read_predictions(other), predictions) for other in others],
            [_get_objective(other) ** WEIGHT_EXPONENT for other in others],
        )
        return (max(agreement, 0) * _get_objective(run)) ** 0.5
