"""Early stopping of trials with Optuna's implementation of ASHA."""

import optuna

from tuner.storage.study_spec import REDUCTION_FACTOR


class AshaPruner:
    """Prunes at the steps in `rungs`.

    It has its own Optuna study, because the reference trial competes even if it lies outside the
    sampler's search space.
    """

    def __init__(self, rungs: tuple[int, ...]) -> None:
        self.rungs = rungs
        pruner = optuna.pruners.SuccessiveHalvingPruner(min(rungs, default=1), REDUCTION_FACTOR)
        self.study = optuna.create_study(direction="maximize", pruner=pruner)
        self.trials: dict[int, optuna.Trial] = {}
        self.reported_rungs: set[tuple[int, int]] = set()

    def should_prune(self, trial: int, step: int, score: float) -> bool:
        """Report `score` at `step`. A restarted trial is not judged again at a rung it passed."""
        if step not in self.rungs or (trial, step) in self.reported_rungs:
            return False
        self.reported_rungs.add((trial, step))
        if trial not in self.trials:
            self.trials[trial] = self.study.ask()
        self.trials[trial].report(score, step)
        return self.trials[trial].should_prune()
