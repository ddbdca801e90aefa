"""``laplace``: the mode, the evidence, their derivatives and the refusals."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy import stats as jstats

import jaxint
from tests.support import EPS, IS_DOUBLE, KEY, assert_holds, fails

POSITIVE = (0, math.inf)


def test_a_normal_density_is_fitted_exactly():
    mean, cov = np.array([3.0, -2.0, 40.0]), np.array([[2.0, 1, 0], [1, 1, 0.5], [0, 0.5, 9]])

    def density(p):
        return 7 + jstats.multivariate_normal.logpdf(jnp.append(p["a"], p["b"]), mean, cov)

    fit = jaxint.laplace(density, {"a": 0, "b": [0, 0]})
    np.testing.assert_allclose(np.append(fit.mode["a"], fit.mode["b"]), mean, rtol=100 * EPS)
    np.testing.assert_allclose(fit.covariance, cov, atol=1000 * EPS)
    assert_holds(fit.log_evidence, 7.0, at_most=2000 * EPS)


@given(st.lists(st.tuples(st.floats(-6, 6), st.floats(-300, 300)), min_size=3, max_size=3))
def test_the_mode_is_found_at_any_scale(axes):
    powers, distances = np.array(axes).T
    scales = 10**powers

    def density(x):
        return -3 * jnp.sum(jnp.log1p(((x - distances * scales) / scales) ** 2))

    fit = jaxint.laplace(density, np.zeros(3))
    np.testing.assert_allclose(fit.mode / scales, distances, atol=1e-3)
    np.testing.assert_allclose(np.diag(fit.covariance) / scales**2, 1 / 6, rtol=1e-3)


def stirling(a):
    return jaxint.laplace(lambda x: (a - 1) * jnp.log(x) - x, 1, support=POSITIVE)


def test_stirlings_formula_its_error_and_its_derivatives():
    def formula(a):
        return (a - 0.5) * jnp.log(a) - a + math.log(2 * math.pi) / 2

    evidence = stirling(5.0).log_evidence
    assert evidence.value == pytest.approx(float(formula(5.0)), abs=1e-5)
    assert 1 < evidence.error / abs(math.lgamma(5) - evidence.value) < 6
    shapes = jnp.array([0.7, 5.0, 300.0])
    for transform in (jax.grad, jax.hessian):
        ours = jax.vmap(transform(lambda a: stirling(a).log_evidence.value))(shapes)
        np.testing.assert_allclose(ours, jax.vmap(transform(formula))(shapes), rtol=1e-3)
    slopes = jax.jacfwd(lambda a: (stirling(a).mode, stirling(a).covariance[0, 0]))(5.0)
    np.testing.assert_allclose(slopes, (1, -1 / 25), rtol=1e-4)


def test_every_kind_of_bound_has_its_jacobian():
    def density(p):
        return (
            3 * jnp.log(p["u"] - 2)
            + jnp.log(6 - p["u"])
            + jnp.sum(4 * jnp.log(abs(p["h"])) - abs(p["h"]))
        )

    support = {"u": jaxint.Interval(2, 6), "h": ([0, -math.inf], [math.inf, 0])}
    fit = jaxint.laplace(density, {"u": 2, "h": [1, -1]}, support=support)
    assert fit.mode["u"] == pytest.approx(2 + 4 * 4 / 6, rel=1e-4)
    np.testing.assert_allclose(fit.mode["h"], [5, -5], rtol=1e-4)


@pytest.mark.parametrize(
    ("density", "init", "mode"),
    [
        (lambda x: -9 * (x[0] ** 2 - 1) ** 2 - (x[1] - 1) ** 2, [0, 1], [1, 1]),
        (lambda x: -100 * (x[1] - x[0] ** 2) ** 2 - (1 - x[0]) ** 2, [-1.2, 1], [1, 1]),
        (lambda x: 5 * jnp.log(x) - x, 0, 5),
        (lambda x: -jnp.logaddexp(x - 4e3, 4e3 - x), 0, 4e3),
    ],
    ids=["saddle", "valley", "nan at the start", "no curvature at the start"],
)
def test_hard_starts(density, init, mode):
    np.testing.assert_allclose(np.abs(jaxint.laplace(density, init).mode), mode, rtol=1e-3)


@pytest.mark.parametrize(("size", "optimizer"), [(300, None), (3, optax.adam(0.1))])
def test_optax_brings_large_problems_close(size, optimizer):
    counts = np.linspace(2, 50, size)
    fit = jaxint.laplace(
        lambda x: jnp.sum(counts * x - jnp.exp(x)), np.zeros(size), optimizer=optimizer
    )
    np.testing.assert_allclose(fit.mode, np.log(counts), atol=1e-8 if IS_DOUBLE else 1e-3)


def test_a_fit_is_a_proposal():
    fit = stirling(50.0)
    result = jaxint.importance(KEY, lambda x: x, lambda x: 49 * jnp.log(x) - x, fit, 2**14)
    assert_holds(result, 50.0, at_most=0.2)


@pytest.mark.parametrize(
    ("density", "words"),
    [
        (lambda p: -(p["a"] ** 2), "does not fall away along b"),
        (lambda p: -((p["a"] + p["b"]) ** 2), "does not fall away"),
        (lambda p: p["b"] - p["a"] ** 2, "along b"),
        (lambda p: jax.nn.log_sigmoid(p["a"]) - p["b"] ** 2, "does not fall away along a"),
        (lambda p: -(p["a"] ** 4) - p["b"] ** 2, "no curvature along a"),
        (lambda p: -3 * jnp.abs(p["a"] - 0.3) - p["a"] ** 2 - p["b"] ** 2, "kink"),
        (lambda p: p["a"] * jnp.nan, "nan or infinite at the start"),
    ],
)
def test_no_mode_raises_and_names_the_parameter(density, words):
    with fails(words):
        jaxint.laplace(density, {"a": 1.0, "b": 1.0})


def test_a_lane_without_a_mode_is_nan():
    fits = jax.vmap(lambda c: jaxint.laplace(lambda x: x - c * x**2, 0.0, throw=False))(
        jnp.array([0.5, 0])
    )
    assert list(fits.status) == [jaxint.Status.OK, jaxint.Status.NO_MODE]
    np.testing.assert_allclose(fits.mode, [1, np.nan], rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"log_density": lambda p: -(p["a"] ** 2)}, "one real number"),
        ({"support": {"c": POSITIVE}}, "support names 'c'"),
        ({"support": {"a": (2, 3)}}, r"a\[0\] starts outside"),
        ({"support": (1, 0)}, "low must be below high"),
        ({"support": "positive"}, "must be a pair"),
        ({"optimizer": "adam"}, "optax"),
        ({"init": {"a": np.zeros(10**5)}}, "limit"),
    ],
)
def test_bad_input_is_refused_at_once(options, words):
    usual = {"log_density": lambda p: -jnp.sum(p["a"] ** 2), "init": {"a": np.ones(2)}}
    with pytest.raises((TypeError, ValueError), match=f"jaxint: .*{words}"):
        jaxint.laplace(**(usual | options))
