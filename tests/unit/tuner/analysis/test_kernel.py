"""The covariance function of the surrogate."""

import numpy as np

from tuner.analysis.kernel import ScoreKernel


def test_kernel_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    inputs = np.column_stack([rng.random((6, 3)), [0, 0, 1, 2, 2, 3], [1, 1, 6, 1, 1, 3]])
    kernel = ScoreKernel(rng.random(6))
    covariance, gradient = kernel(inputs, eval_gradient=True)
    for index, offset in enumerate(1e-6 * np.eye(6)):
        perturbed = kernel.clone_with_theta(kernel.theta + offset)(inputs)
        np.testing.assert_allclose((perturbed - covariance) / 1e-6, gradient[..., index], atol=1e-5)
