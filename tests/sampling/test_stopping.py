"""Runs to a tolerance."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint
from jaxint import Normal, Status, Uniform
from tests.support import (
    KEY,
    assert_holds,
    compilations,
    coverage,
    fails,
    in_double,
    in_single,
    keys,
)

NORMAL = Normal(0, 1)


def growth(x, t):
    return jnp.exp(t * x)


def run(t=0.5, n=10**8, **options):
    return jaxint.monte_carlo(KEY, growth, NORMAL, n, args=(t,), **options)


def test_it_stops_soon_after_the_interval_is_within_the_tolerance():
    truth, sd = math.exp(0.125), math.sqrt(math.exp(0.5) - math.exp(0.25))
    for rtol, atol in ((1e-2, None), (None, 2e-3), (1e-3, 1e-6)):
        estimate = run(rtol=rtol, atol=atol, method="iid")
        wanted = max(atol or 0, (rtol or 0) * truth)
        assert_holds(estimate, truth)
        assert estimate.interval()[1] - estimate.value <= wanted * 1.01
        assert 0.8 < estimate.evals / (1.96 * sd / wanted) ** 2 < 1.6


def test_a_new_tolerance_compiles_nothing_and_a_spent_budget_raises():
    assert_holds(run(n=2**17, rtol=1e-2), math.exp(0.125))
    with compilations() as seen:
        tighter = run(n=2**17, rtol=5e-4)
    assert not seen
    assert tighter.evals <= 2**17
    with fails("spent its budget .* 95% interval is"):
        run(n=2**17, rtol=1e-7)
    with fails("spent its budget .* a few draws dominate"):
        run(t=6.0, n=2**17, rtol=1e-2)
    with fails("nan or inf from f"):
        run(t=math.nan, n=2**17, rtol=1e-2)


@in_single
def test_each_lane_stops_on_its_own_and_a_miss_keeps_its_value_and_gradient():
    def value(t, rtol):
        estimate = run(t, 10**6, rtol=rtol, throw=False)
        return estimate.value, estimate

    t, rtol = np.array([0.1, 0.5, 0.5]), np.array([1e-2, 1e-4, 1e-9])
    slopes, estimates = jax.jit(jax.vmap(jax.grad(value, has_aux=True)))(t, rtol)
    assert list(estimates.status) == [Status.OK, Status.OK, Status.TOLERANCE_NOT_MET]
    assert estimates.evals[0] < estimates.evals[1] < estimates.evals[2] <= 10**6
    assert np.all(np.abs(estimates.value - np.exp(t**2 / 2)) < 5 * estimates.error)
    np.testing.assert_allclose(slopes, t * np.exp(t**2 / 2), atol=3e-3)


@in_double
def test_a_huge_budget_costs_nothing_even_in_the_gradient():
    slope = jax.grad(lambda t: run(t, 2**40, rtol=1e-3, method="iid").value)(0.5)
    assert slope == pytest.approx(0.5 * math.exp(0.125), abs=5e-3)


@in_single
def test_importance_holds_the_normaliser_or_its_log_to_the_tolerance():
    estimate = jaxint.importance(
        KEY, None, lambda x: 5 - x * x / 2, jaxint.Cauchy(0, 1), 10**7, atol=0.05
    )
    assert_holds(estimate, math.exp(5) * math.sqrt(2 * math.pi), at_most=0.05 / 2)
    logs = jaxint.importance(
        KEY, lambda x: 900 + x, NORMAL, Normal(0.5, 1.5), 10**7, log=True, rtol=3e-3
    )
    assert_holds(logs, 900.5, at_most=3e-3 / 2)


@pytest.mark.parametrize(("method", "rtol"), [("iid", 2e-2), ("sobol", 4e-3)])
def test_intervals_keep_their_coverage(method, rtol):
    def f(x, kind):
        options = jnp.exp(x.sum()), 4 * x.prod() + jnp.cos(9 * x.sum()), x @ x < 1
        return jnp.select([kind == 0, kind == 1], options[:2], options[2])

    def one(key, kind, scale):
        return jaxint.monte_carlo(
            key, f, Uniform(np.zeros(3), 1), 2**19, args=(kind,), method=method, rtol=rtol * scale
        )

    kinds, scales = np.arange(900) % 3, np.geomspace(1, 2.5, 900)
    wave = math.cos(13.5) * (math.sin(4.5) / 4.5) ** 3
    truths = np.array([(math.e - 1) ** 3, 0.5 + wave, math.pi / 6])[kinds]
    assert coverage(jax.jit(jax.vmap(one))(keys(900), kinds, scales), truths).mean() > 0.93


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="rtol must be one number, zero or more"):
        run(rtol=-1)
    with pytest.raises(ValueError, match="keep=True needs"):
        jaxint.importance(KEY, None, NORMAL, NORMAL, 100, keep=True, rtol=0.1)
