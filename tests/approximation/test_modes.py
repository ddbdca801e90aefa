"""Finding the mode: hard starts, hard scales, many parameters, and densities that have none."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.scipy import stats
from scipy import linalg, special

import jaxint
from jaxint.approximation.mode import find_mode
from tests.support import IS_DOUBLE, assert_holds, fails, in_double

# Each is a log density of b, and the size of its mode or the words that refuse it.
SHAPES = {
    "saddle": (lambda b: -9 * ((b - 1) ** 2 - 4) ** 2, 3),
    "nan at the start": (lambda b: 5 * jnp.log(b - 1) - b, 6),
    "no curvature at the start": (lambda b: -jnp.logaddexp(b - 4e3, 4e3 - b), 4e3),
    "a kink away from the mode": (lambda b: -abs(b) - (b - 3) ** 2, 2.5),
    "a faint prior": (lambda b: 7 * jax.nn.log_sigmoid(b) - b * b / 2e6, 13.182),
    "flat": (lambda b: 0 * b, "does not fall away along b"),
    "plateau": (jax.nn.log_sigmoid, "does not fall away along b"),
    "unbounded": (lambda b: b, "still rising along b"),
    "quartic": (lambda b: -(b**4), "no curvature along b"),
    "kink": (lambda b: -3 * abs(b - 0.3) - b * b, "kink or a jump along b"),
    "a kink at the start": (lambda b: -jax.nn.relu(b - 1) - (b - 1) ** 2, "kink or a jump along b"),
    "half normal": (lambda b: jnp.where(b >= 0, -b * b, -jnp.inf), "boundary along b"),
    "nan beyond": (lambda b: -b * b - b**2.5, "boundary along b"),
    "nan": (lambda b: b * jnp.nan, "nan or infinite at the start"),
}


def any_shape(p, number):
    """One program for them all, as compiling is slow."""
    return lax.switch(number, [shape for shape, _ in SHAPES.values()], p["b"]) - p["a"] ** 2


@in_double
@pytest.mark.parametrize("name", SHAPES)
def test_a_mode_is_found_or_the_parameter_is_named(name):
    def run():
        return jaxint.laplace(any_shape, {"a": 1, "b": 1}, args=(np.int32([*SHAPES].index(name)),))

    expected = SHAPES[name][1]
    if isinstance(expected, str):
        with fails(expected):
            run()
    else:
        assert run().mode["b"] in (pytest.approx(expected, rel=1e-3), pytest.approx(-1))


def test_smooth_densities_without_a_mode_fail_in_their_own_lanes():
    def fit(weights):
        def density(x):
            a, b = x
            terms = [-(a**2) - (b - 2) ** 2, jax.nn.log_sigmoid(30 * b) - a**2, -((a + b) ** 2)]
            valley = -100 * (b - a**2) ** 2 - (1 - a) ** 2
            return weights @ jnp.stack([*terms, -(a**2) - b**4, valley, a * b - a**4 - b**4])

        return jaxint.laplace(density, [0, 1], throw=False)

    fits = jax.vmap(fit)(jnp.eye(6))
    assert list(fits.status == jaxint.Status.NO_MODE) == [False, True, True, True, False, False]
    modes = [[0, 2], *[[np.nan] * 2] * 3, [1, 1], [0.5, 0.5]]
    np.testing.assert_allclose(np.abs(fits.mode), modes, atol=1e-3)


def test_the_trust_region_settles_every_one_of_many_rugged_densities():
    designs = np.random.default_rng(0).normal(size=(300, 20, 6))

    def is_found(x):
        def density(b):
            return -jnp.sum(jnp.log1p((x @ b - 3) ** 2)) - b @ b / 2

        return find_mode(density, jnp.zeros(6), 20, max_steps=60)[0].is_peak

    assert jax.jit(jax.vmap(is_found))(designs).all()


@given(st.lists(st.tuples(st.floats(-6, 6), st.floats(-300, 300)), min_size=3, max_size=3))
def test_the_mode_is_found_at_any_scale(axes):
    powers, distances = np.array(axes).T
    scales = 10**powers

    def density(x):
        return -3 * jnp.sum(jnp.log1p(((x - distances * scales) / scales) ** 2))

    fit = jaxint.laplace(density, np.zeros(3))
    np.testing.assert_allclose(fit.mode / scales, distances, atol=1e-3)
    np.testing.assert_allclose(np.diag(fit.covariance) / scales**2, 1 / 6, rtol=1e-3)


@in_double
def test_a_rotated_condition_number_of_1e12():
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(12, 12)))[0]
    precision, mode = axes * np.logspace(-6, 6, 12) @ axes.T, np.arange(12.0)
    top = mode @ precision @ mode / 2
    fit = jaxint.laplace(lambda x: x @ (precision @ mode) - x @ precision @ x / 2 - top, [0] * 12)
    assert_holds(fit.log_evidence, 6 * np.log(2 * np.pi), at_most=1e-3)


def test_an_optax_optimizer_runs_first():
    counts = np.linspace(2, 50, 3)
    fit = jaxint.laplace(
        lambda x: jnp.sum(counts * x - jnp.exp(x)), np.zeros(3), optimizer=optax.adam(0.1)
    )
    np.testing.assert_allclose(fit.mode, np.log(counts), atol=1e-8 if IS_DOUBLE else 1e-3)


def textbook_evidence(kernel, y):
    """Newton's method for a Gaussian process classifier, through I + sqrt(W) K sqrt(W)."""
    f = np.zeros(len(y))
    for _ in range(12):
        p = special.expit(f)
        root = np.sqrt(p * (1 - p))
        lower = linalg.cholesky(np.eye(len(y)) + np.outer(root, root) * kernel, lower=True)
        b = root**2 * f + (y + 1) / 2 - p
        a = b - root * linalg.cho_solve((lower, True), root * (kernel @ b))
        f = kernel @ a
    return -a @ f / 2 - np.logaddexp(0, -y * f).sum() - np.log(np.diag(lower)).sum()


@in_double
def test_a_gaussian_process_classifier_and_the_gradient_of_its_evidence():
    x = np.linspace(0, 10, 300)
    y = np.sign(3 * np.sin(x) + np.random.default_rng(0).logistic(size=len(x)))

    def kernel(length, xp=np):
        return 4 * xp.exp(-((np.subtract.outer(x, x) / length) ** 2) / 2) + 1e-6 * np.eye(len(x))

    def evidence(length):
        def log_joint(f):
            prior = stats.multivariate_normal.logpdf(f, 0 * x, kernel(length, jnp))
            return prior + jax.nn.log_sigmoid(y * f).sum()

        return jaxint.laplace(log_joint, 0 * x).log_evidence.value

    value, slope = jax.value_and_grad(evidence)(1.2)
    below, truth, above = (textbook_evidence(kernel(1.2 + h), y) for h in (-1e-4, 0, 1e-4))
    assert value == pytest.approx(truth, abs=1e-6)
    assert slope == pytest.approx((above - below) / 2e-4, rel=1e-5)
