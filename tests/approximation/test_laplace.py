"""``laplace``: the fit, the evidence, their derivatives and the input."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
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


def stirling(a):
    return jaxint.laplace(lambda x: (a - 1) * jnp.log(x) - x, 1, support=POSITIVE)


def test_stirlings_formula_its_error_and_its_derivatives():
    def formula(a):
        return (a - 0.5) * jnp.log(a) - a + math.log(2 * math.pi) / 2

    evidence = stirling(5.0).log_evidence
    assert evidence.value == pytest.approx(float(formula(5.0)), abs=1e-5)
    assert 1 < evidence.error / abs(math.lgamma(5) - evidence.value) < 6
    shapes = jnp.array([0.7, 5.0, 300.0])
    ours = jax.vmap(jax.grad(jax.grad(lambda a: stirling(a).log_evidence.value)))(shapes)
    np.testing.assert_allclose(ours, jax.vmap(jax.hessian(formula))(shapes), rtol=1e-3)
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


def test_a_fit_is_a_proposal():
    fit = stirling(50.0)
    result = jaxint.importance(KEY, lambda x: x, lambda x: 49 * jnp.log(x) - x, fit, 2**14)
    assert_holds(result, 50.0, at_most=0.2)


def test_a_model_with_a_custom_vjp_has_a_gradient():
    @jax.custom_vjp
    def opaque(x):
        return jnp.exp(x)

    opaque.defvjp(lambda x: (opaque(x),) * 2, lambda value, cotangent: (value * cotangent,))
    slope = jax.grad(lambda a: jaxint.laplace(lambda z: a * z - opaque(z), 0).log_evidence.value)
    assert slope(5.0) == pytest.approx(math.log(5) - 0.1, rel=1e-8 if IS_DOUBLE else 1e-4)


def test_a_nan_derivative_raises():
    with fails("nan derivative"):
        jax.grad(lambda a: jaxint.laplace(lambda x: jnp.sqrt(a * a) - x * x, 1).log_evidence.value)(
            0.0
        )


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
        ({"init": {"a": np.zeros(20)}, "nodes": 3}, "at most nodes=2"),
        ({"nodes": 0}, "positive int"),
    ],
)
def test_bad_input_is_refused_at_once(options, words):
    usual = {"log_density": lambda p: -jnp.sum(p["a"] ** 2), "init": {"a": np.ones(2)}}
    with pytest.raises((TypeError, ValueError), match=f"jaxint: .*{words}"):
        jaxint.laplace(**(usual | options))
