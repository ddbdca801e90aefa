"""Adaptive Gauss-Hermite quadrature, and mixed models by ``vmap``."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from scipy import special

import jaxint
from tests.support import IS_DOUBLE, assert_holds, fails, in_double

TIMES = np.linspace(-1, 1, 7)
THETA = np.array([-1.6, -0.8, math.log(4)])


def outcomes(groups):
    """Binary outcomes with large random intercepts, so that many groups are all zeros."""
    generator = np.random.default_rng(0)
    logits = THETA[0] + THETA[1] * TIMES + 4 * generator.normal(size=(groups, 1))
    return generator.binomial(1, special.expit(logits))


def by_trapezoids(theta, y):
    u = np.linspace(-48, 48, 961)
    logits = (theta[0] + theta[1] * TIMES)[:, None] + u
    logs = y @ logits - np.logaddexp(0, logits).sum(0) - u**2 / 2 * math.exp(-2 * theta[2])
    return special.logsumexp(logs, 1) + math.log(0.1 / math.sqrt(2 * math.pi)) - theta[2]


def evidences(theta, y, nodes):
    def log_joint(u, y):
        logits = theta[0] + theta[1] * TIMES + u
        prior = stats.norm.logpdf(u, 0, jnp.exp(theta[2]))
        return prior + jnp.sum(y * logits - jax.nn.softplus(logits))

    return jax.vmap(lambda y: jaxint.laplace(log_joint, 0, args=(y,), nodes=nodes).log_evidence)(y)


def differences(function, x, step):
    return np.array(
        [(function(x + h) - function(x - h)) / (2 * step) for h in step * np.eye(len(x))]
    )


def test_a_logistic_mixed_model_and_its_gradient():
    y = outcomes(300)

    def total(theta):
        each = evidences(theta, y, 60)
        return each.value.sum(), each

    slopes, each = jax.grad(total, has_aux=True)(THETA)
    assert_holds(each, by_trapezoids(THETA, y), at_most=1e-6 if IS_DOUBLE else 1e-5)
    truth = differences(lambda theta: by_trapezoids(theta, y).sum(), THETA, 1e-5)
    np.testing.assert_allclose(slopes, truth, atol=1e-3 if IS_DOUBLE else 1e-2)


@in_double
def test_vector_effects_have_the_first_and_second_derivatives_of_the_formula():
    counts = np.random.default_rng(0).poisson(2, (3, 7)) * np.array([[0], [1], [3]])

    def total(theta):
        def log_joint(u, y):
            logs = theta[0] + u[0] + (u[1] + theta[1] * u[0]) * TIMES
            return jnp.sum(y * logs - jnp.exp(logs)) - u @ u / 2

        fit = jax.vmap(lambda y: jaxint.laplace(log_joint, [0, 0], args=(y,), nodes=2))(counts)
        return fit.log_evidence.value.sum()

    theta = np.array([0.3, 0.5])
    np.testing.assert_allclose(jax.grad(total)(theta), differences(total, theta, 1e-5), rtol=1e-7)
    bends = differences(jax.grad(total), theta, 1e-5)
    np.testing.assert_allclose(jax.hessian(total)(theta), bends, rtol=1e-6)


def test_a_large_grid_is_streamed():
    shapes = np.array([3.0, 5, 8, 20])

    def density(x):
        z = jnp.cumsum(x)
        return jnp.sum(shapes * z - jnp.exp(z))

    evidence = jaxint.laplace(density, np.zeros(4), nodes=24).log_evidence
    assert_holds(evidence, special.gammaln(shapes).sum(), at_most=1e-4)


def test_a_nan_counts_unless_the_density_has_died_away():
    def evidence(a, edge):
        def density(x):
            return a * jnp.log(x) - x + 0 * jnp.sqrt(edge - x)

        return jaxint.laplace(density, 1, nodes=30).log_evidence

    assert_holds(evidence(9.0, 1e3), math.lgamma(10), at_most=1e-3)
    slope = jax.grad(lambda a: evidence(a, 1e3).value)(9.0)
    assert slope == pytest.approx(special.digamma(10), abs=1e-3)
    with fails("nan or inf from the log density at the node 1[5-7]"):
        evidence(9.0, 15.0)
