"""A Gaussian process surrogate for scores, averaged over output transforms and kernel weights."""

from itertools import product

import numpy as np
from scipy.optimize import minimize
from scipy.special import boxcox, inv_boxcox, softmax
from sklearn.gaussian_process import GaussianProcessRegressor
from threadpoolctl import threadpool_limits

from tuner.analysis.kernel import ScoreKernel, get_prior

BOX_COX_POWERS = (1, 0.5, 0)  # of the error rate: 1 for additive effects, 0 for multiplicative
TAIL_WIDTHS = (100, 4, 1)  # robust standard deviations, beyond which low scores are compressed
KERNEL_SAMPLES, SAMPLES_PER_KERNEL = 20, 60
SCORE_CEILING = 1.005  # above 1, so that every error rate is positive
JITTER = 1e-6


class _OutputTransform:
    """Warps scores so that effects are additive and a collapsed run has limited influence."""

    def __init__(self, scores: np.ndarray, power: float, tail_width: float) -> None:
        errors = SCORE_CEILING - scores
        self.power, warped = power, -boxcox(errors, power)
        self.median = np.median(warped)
        min_std = 0.005 * np.median(errors) ** (power - 1)
        self.scale = tail_width * max(1.48 * np.median(np.abs(warped - self.median)), min_std)
        deviations = (warped - self.median) / self.scale
        compressed = np.where(deviations < 0, np.arcsinh(deviations), deviations)
        self.mean, self.std = compressed.mean(), max(compressed.std(), min_std / self.scale)
        self.targets = (compressed - self.mean) / self.std
        # The Jacobian makes likelihoods under different transforms comparable.
        slopes = errors ** (power - 1) / np.hypot(1, deviations.clip(max=0)) / self.scale / self.std
        self.log_jacobian = np.log(slopes).sum()

    def inverse_transform(self, targets: np.ndarray) -> np.ndarray:
        compressed = self.mean + self.std * targets
        deviations = np.where(compressed < 0, np.sinh(compressed.clip(-5, 0)), compressed)
        errors = inv_boxcox(-(self.median + self.scale * deviations).clip(-50), self.power)
        return (SCORE_CEILING - np.nan_to_num(errors)).clip(0, 1)


def _fit_regressor(
    inputs: np.ndarray, transform: _OutputTransform, theta: np.ndarray
) -> GaussianProcessRegressor:
    regressor = GaussianProcessRegressor(ScoreKernel(np.exp(theta)), alpha=JITTER, optimizer=None)
    return regressor.fit(inputs, transform.targets)


def _maximize_posterior(
    inputs: np.ndarray, transform: _OutputTransform, initial_theta: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the MAP estimate of the kernel's `theta`, and the log evidence for `transform`."""
    regressor = _fit_regressor(inputs, transform, initial_theta)
    prior_mean, prior_std = get_prior(inputs)

    def compute_negative_log_posterior(theta: np.ndarray) -> tuple[float, np.ndarray]:
        log_likelihood, gradient = regressor.log_marginal_likelihood(
            theta, eval_gradient=True, clone_kernel=False
        )
        z_scores = (theta - prior_mean) / prior_std
        return z_scores @ z_scores / 2 - log_likelihood, z_scores / prior_std - gradient

    result = minimize(
        compute_negative_log_posterior,
        initial_theta,
        jac=True,
        bounds=np.column_stack([prior_mean - 6 * prior_std, prior_mean + 6 * prior_std]),
        options={"gtol": 0.5, "maxfun": 15},
    )
    return result.x, transform.log_jacobian - result.fun


def _compute_laplace_covariance(inputs: np.ndarray, theta: np.ndarray) -> np.ndarray:
    """Return the posterior covariance of `theta`, from the Fisher information and the prior."""
    covariance, gradient = ScoreKernel(np.exp(theta))(inputs, eval_gradient=True)
    scaled = np.linalg.inv(covariance + JITTER * np.eye(len(inputs))) @ np.moveaxis(gradient, 2, 0)
    information = np.tensordot(scaled, scaled, ([1, 2], [2, 1])) / 2
    return np.linalg.inv(information + np.diag(get_prior(inputs)[1] ** -2))


class Surrogate:
    """An ensemble of several transforms and kernels.

    The single best fit to a few trials is overconfident about which hyperparameters matter.

    Args:
        inputs: Observed rows in the layout of `ScoreKernel`, [observations, columns].
        scores: Their scores in [0, 1], [observations].
    """

    @threadpool_limits.wrap(1)  # running trials use the other cores
    def __init__(self, inputs: np.ndarray, scores: np.ndarray) -> None:
        theta, fits, log_evidences = get_prior(inputs)[0], [], []
        for power, tail_width in product(BOX_COX_POWERS, TAIL_WIDTHS):
            transform = _OutputTransform(scores, power, tail_width)
            theta, log_evidence = _maximize_posterior(inputs, transform, theta)
            fits.append((transform, theta))
            log_evidences.append(log_evidence)
        # Systematic resampling gives each fit a number of kernels in proportion to its evidence.
        quantiles = (np.arange(KERNEL_SAMPLES) + 0.5) / KERNEL_SAMPLES
        fit_indices = np.searchsorted(softmax(log_evidences).cumsum(), quantiles)
        self.rng, self.members = np.random.default_rng(0), []
        for index, count in zip(*np.unique(fit_indices, return_counts=True), strict=True):
            transform, mode = fits[index]
            covariance = _compute_laplace_covariance(inputs, mode)
            for theta in self.rng.multivariate_normal(mode, covariance, count):
                self.members.append((transform, _fit_regressor(inputs, transform, theta)))

    @threadpool_limits.wrap(1)
    def sample_posterior(self, queries: np.ndarray) -> np.ndarray:
        """Sample the score without seed noise. [queries, columns] -> [samples, queries]."""
        samples = []
        for transform, regressor in self.members:
            mean, covariance = regressor.predict(queries, return_cov=True)
            covariance += 1e-7 * np.eye(len(queries))
            targets = self.rng.multivariate_normal(
                mean, covariance, SAMPLES_PER_KERNEL, method="cholesky"
            )
            samples.append(transform.inverse_transform(targets))
        return np.concatenate(samples)
