"""``laplace_integral`` and ``laplace_expectation``: their orders, and their errors' honesty."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxint
from tests.support import EPS, IS_DOUBLE, assert_holds, fails, in_double


def assert_indicates(estimate, truth, most=4):
    """The error is at least the miss, and not many times more. Returns the miss."""
    miss = abs(float(estimate.value) - truth)
    assert miss < estimate.error < most * miss, (estimate, truth)
    return miss


def factorial(n, **options):
    """``n!`` is ``n**(n + 1)`` times this."""
    return jaxint.laplace_integral(lambda x: x - jnp.log(x), 2, n, **options)


def test_the_integral_is_stirlings_formula_and_is_off_by_one_over_12_n():
    for n in (5, 20, 80):
        estimate = factorial(n, log=True)
        assert estimate.value == pytest.approx(math.log(2 * math.pi / n) / 2 - n, rel=10 * EPS)
        miss = assert_indicates(estimate, math.lgamma(n + 1) - (n + 1) * math.log(n))
        assert miss == pytest.approx(1 / (12 * n), rel=0.02)
    assert_indicates(factorial(10), math.factorial(10) / 1e11)
    assert jax.grad(lambda n: factorial(n, log=True).value)(10.0) == pytest.approx(-1.05)


def test_a_quadratic_is_exact_and_its_log_does_not_overflow():
    def integral(depth, **options):
        def f(p):
            return p["a"] ** 2 + p["a"] * p["b"] + p["b"] ** 2 - depth

        return jaxint.laplace_integral(f, {"a": 1, "b": 2}, 100, **options)

    volume = 2 * math.pi / 100 / math.sqrt(3)
    assert_holds(integral(0.0), volume, at_most=100 * EPS)
    assert_holds(integral(10.0, log=True), 1000 + math.log(volume), at_most=1e5 * EPS)
    assert integral(10.0).status == jaxint.Status.OVERFLOW
    with pytest.raises(ValueError, match="jaxint: n must be one positive number"):
        factorial(0)


def gamma_means(n):
    """The means of a positive and of a signed function, under Gamma(n + 1, n)."""
    return jaxint.laplace_expectation(
        lambda x: {"x": x, "log": jnp.log(x)}, lambda x: n * (jnp.log(x) - x), 2
    )


@in_double
def test_both_formulas_are_off_by_order_one_over_n_squared():
    for n in (30.0, 300.0, 3000.0):
        estimate = gamma_means(n)
        ratio = math.exp((n + 1.5) * math.log1p(1 / n) - 1)
        assert estimate.value["x"] == pytest.approx(ratio, rel=1e-10)
        for name, truth in {"x": 1 + 1 / n, "log": special.digamma(n + 1) - math.log(n)}.items():
            miss = abs(estimate.value[name] - truth)
            assert miss * n**2 == pytest.approx(1 / 12, rel=0.05)
            assert miss < estimate.error[name] < 4 * miss


def test_a_mean_has_the_derivative_of_its_formula():
    slopes = jax.jacfwd(lambda n: gamma_means(n).value)(30.0)
    ratio = jax.grad(lambda n: jnp.exp((n + 1.5) * jnp.log1p(1 / n) - 1))(30.0)
    truth = {"x": ratio, "log": -0.5 / 30**2}
    for name in truth:
        assert slopes[name] == pytest.approx(float(truth[name]), rel=1e-7 if IS_DOUBLE else 1e-2)


@in_double
def test_errors_in_several_dimensions():
    counts = 20 * np.linspace(1, 2, 7)

    def log_joint(z):
        return counts @ jax.nn.log_softmax(jnp.append(z, 0))

    evidence = jaxint.laplace(log_joint, np.zeros(6)).log_evidence
    assert_indicates(evidence, special.gammaln(counts).sum() - special.gammaln(counts.sum()), 6)
    odds = jaxint.laplace_expectation(lambda z: jnp.exp(z[0]), log_joint, np.zeros(6))
    assert_indicates(odds, counts[0] / (counts[-1] - 1), 15)


def test_functions_near_zero_and_steps_give_no_confident_wrong_number():
    def means(centre):
        def f(x):
            return [x, x * x, jnp.exp(x), (x + 1) * (x > 0), jnp.exp(0.3j * x)]

        return jaxint.laplace_expectation(f, lambda x: -((x - centre) ** 2) / 2, 0)

    for m in (0.1, 1.0, 2.0, 3.0, 5.0):
        cut = (m + 1) * stats.norm.cdf(m) + stats.norm.pdf(m)
        estimate = means(m)
        assert_holds(estimate, [m, m * m + 1, math.exp(m + 0.5), cut, np.exp(0.3j * m - 0.045)])
        assert estimate.error[1] < 0.02 * estimate.value[1]
    with fails("flat at the mode.*step"):
        means(-5.0)


def test_a_function_that_is_nan_near_the_mode_raises():
    with fails("nan or inf from f"):
        jaxint.laplace_expectation(jnp.log, lambda x: -((x - 1) ** 2), 1)
