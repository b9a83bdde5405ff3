"""The covariance function of the Gaussian process that models scores.

An input row has one coordinate for each hyperparameter (in [0, 1], or far apart for categorical
choices), then the fraction of training that remains, the trial number (-1 for a query), and the
number of seeds whose mean is the score.
"""

import numpy as np
from sklearn.gaussian_process.kernels import Hyperparameter, Kernel

LENGTH_SCALE = 0.6  # as a fraction of a hyperparameter's range
BIAS_VARIANCE = 4  # of the mean score
TREND_VARIANCE = 16  # of the mean score's increase over training
# Log-normal priors, as (median, standard deviation of the logarithm).
VARIANCE_PRIORS = (
    (3, 1),  # the final score
    (1.2, 1.3),  # an early score's deviation from the final score
    (0.04, 1.3),  # the seed's effect, which all evaluations of a run share
    (0.04, 1.3),  # the noise of one evaluation
)
RELEVANCE_PRIOR = (0.15, 1.5)


def get_prior(inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the prior means and standard deviations of `theta` for `inputs`, [rows, columns]."""
    medians, log_stds = np.array([*VARIANCE_PRIORS, *[RELEVANCE_PRIOR] * (inputs.shape[1] - 3)]).T
    return np.log(medians), log_stds


class ScoreKernel(Kernel):
    """A kernel with a relevance weight for each hyperparameter, and a fixed length scale.

    Learned length scales would force a weak effect to be linear, although it may be curved.
    Small relevances make effects additive, and large ones let them interact.

    Args:
        weights: The four variances of `VARIANCE_PRIORS`, then one relevance per hyperparameter.
    """

    def __init__(self, weights: np.ndarray) -> None:
        self.weights = weights

    @property
    def hyperparameter_weights(self) -> Hyperparameter:
        return Hyperparameter("weights", "numeric", (1e-9, 1e9), len(self.weights))

    def __call__(
        self, X: np.ndarray, Y: np.ndarray | None = None, eval_gradient: bool = False
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Return the covariance, [N, M], and with `eval_gradient` its gradient, [N, N, weights]."""
        final_variance, early_variance, seed_variance, noise_variance = self.weights[:4]
        left, right = X.T[:-1, :, None], (X if Y is None else Y).T[:-1, None, :]
        distances = np.abs(left[:-2] - right[:-2]) * (3**0.5 / LENGTH_SCALE)
        # One minus the Matérn 3/2 correlation, weighted by relevance. [hyperparameters, N, M]
        dissimilarity = self.weights[4:, None, None] * (1 - (1 + distances) * np.exp(-distances))
        similarity, remaining = np.exp(-dissimilarity.sum(0)), left[-2] * right[-2]
        terms = [final_variance * similarity, early_variance * similarity * remaining]
        if Y is None:  # a query belongs to no trial, so it has no seed effect and no noise
            terms += [
                seed_variance * (left[-1] == right[-1]) * (left[-1] >= 0) / X[:, -1],
                noise_variance * np.diag((X[:, -2] >= 0) / X[:, -1]),
            ]
        covariance = BIAS_VARIANCE + TREND_VARIANCE * remaining + sum(terms)
        if not eval_gradient:
            return covariance
        gradient = np.concatenate([terms, -dissimilarity * (terms[0] + terms[1])])
        return covariance, np.moveaxis(gradient, 0, 2)

    def diag(self, X: np.ndarray) -> np.ndarray:
        return np.diag(self(X))

    def is_stationary(self) -> bool:
        return False
