"""``vegas`` and its map."""

import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import jaxint
from benchmarks.peaks import PEAKS
from tests.support import KEY, assert_holds, coverage, fails, in_double, in_single, keys

INF = math.inf


def bumps(x, centres, widths, masses):
    """A sum of normal densities."""
    densities = jax.vmap(lambda c, w: jax.scipy.stats.norm.pdf(x, c, w).prod())(centres, widths)
    return jnp.sum(masses * densities)


def over_cube(key, centres, widths, masses):
    args = tuple(np.array(each, float) for each in (centres, widths, masses))
    estimate = jaxint.vegas(key, bumps, np.zeros(5), 1, 2**17, args=args)
    inside = stats.norm.cdf(1, *args[:2]) - stats.norm.cdf(0, *args[:2])
    return estimate, np.sum(args[2] * inside**5)


def test_a_narrow_peak_is_found_and_integrated_closely():
    estimate, truth = over_cube(KEY, [0.4, 0.4], [0.03, 0.03], [1, 1])
    assert_holds(estimate, truth, at_most=4e-4)
    assert 2**17 <= estimate.evals < 1.07 * 2**17
    assert re.match("integral .*VEGAS", repr(estimate))


@pytest.mark.parametrize(("width", "mass"), [(0.1, 1), (0.05, 0.1), (0.04, 1), (0.05, 1e-3)])
def test_a_second_peak_is_not_lost(width, mass):
    for key in keys(6):
        assert_holds(*over_cube(key, [0.3, 0.75], [0.1, width], [1, mass]), at_most=0.02)


@in_single
def test_intervals_cover_and_estimates_are_unbiased():
    built = [PEAKS[name][0](np.random.default_rng(0), 3) for name in PEAKS]

    def one(key, which):
        def f(x):
            return jnp.stack([g(jnp, x) / truth for g, truth in built])[which]

        return jaxint.vegas(key, f, np.zeros(3), 1, 2**14)

    estimates = jax.jit(jax.vmap(one))(keys(600), np.arange(600) % len(built))
    assert coverage(estimates, 1).mean() > 0.92
    values = np.reshape(estimates.value, (100, -1)).astype(float)
    assert np.all(np.abs(values.mean(0) - 1) < 4 * values.std(0) / 10)


def gaussian(x, scale):
    z = x / scale
    return {"moments": jnp.exp(-z @ z) * jnp.array([1, 1e-9 * z[1] ** 2]), "wave": _wave(z)}


def _wave(z):
    return jnp.exp(1j * z[1] - z @ z)


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e4])
def test_infinite_and_reversed_axes_with_several_outputs(scale):
    estimate = jaxint.vegas(KEY, gaussian, [0, -INF, scale], [INF, INF, 0], 50_000, args=(scale,))
    mass = -(scale**3) * math.pi**1.5 / 4 * math.erf(1)
    truth = {"moments": mass * np.array([1, 0.5e-9]), "wave": mass * math.exp(-0.25)}
    assert_holds(estimate, truth)
    assert np.all(estimate.error["moments"] < 2e-3 * np.abs(truth["moments"]))


def test_the_map_is_a_distribution_that_serves_as_a_proposal():
    estimate = jaxint.vegas(KEY, gaussian, [0, -INF, 1], [INF, INF, 0], 50_000, args=(1.0,))
    proposal = estimate.proposal
    # Its density is that of its draws if the mean of p / q is one, for a p with long tails.
    target = jaxint.Exponential(1), jaxint.Cauchy(0, 1), jaxint.Uniform(0, 1)

    def ratio(x):
        logs = [p.log_prob(y) for p, y in zip(target, x, strict=True)]
        return jnp.exp(sum(logs) - proposal.log_prob(x))

    x = jaxint.sample(KEY, proposal, 2**16)
    assert jax.jit(jax.vmap(ratio))(x).mean() == pytest.approx(1, abs=0.05)
    assert jax.jit(proposal.log_prob)(np.array([-1.0, 0, 0.5])) == -INF

    def log_target(x):
        return jnp.where((x[0] > 0) & (x[2] > 0) & (x[2] < 1), -x @ x, -jnp.inf)

    reused = jaxint.importance(KEY, None, log_target, proposal, 2**12)
    assert_holds(reused, math.pi**1.5 / 4 * math.erf(1), at_most=5e-3)


def test_singular_ends_converge_and_divergent_ones_are_not_ok():
    def run(power):
        return jaxint.vegas(KEY, lambda x, p: x**-p, 0, 1, 50_000, args=(power,), throw=False)

    for power in (0.3, 0.5, 0.75):
        assert_holds(run(power), 1 / (1 - power), at_most=2e-3)
    assert not any(run(power).ok for power in (1.0, 1.5))


@in_double
def test_gradients_in_args_and_limits():
    def value(t, low, high):
        return jaxint.vegas(KEY, lambda x: jnp.exp(-t * x @ x), low, high, 2**15).value

    def exact(t, low, high):
        sides = jax.lax.erf(t**0.5 * high) - jax.lax.erf(t**0.5 * low)
        return jnp.prod(sides * jnp.sqrt(jnp.pi / t) / 2)

    ours = jax.jit(jax.value_and_grad(value, (0, 1, 2)))
    for low, high in (([0.2, -0.5], [1, INF]), ([1, -INF], [0.2, 0.3]), ([0.4, 0], [0.4, 1])):
        limits = np.array([low, high], float)
        wanted = jax.value_and_grad(exact, (0, 1, 2))(2.0, *np.clip(limits, -9, 9))
        for got, truth in zip(*map(jax.tree.leaves, (ours(2.0, *limits), wanted)), strict=True):
            np.testing.assert_allclose(got, truth, atol=2e-3)


@in_single
def test_a_derivative_may_have_its_mass_where_the_integrand_has_none():
    def value(masses):
        args = np.array([0.3, 0.75]), np.array([0.02, 0.05]), masses
        return jaxint.vegas(KEY, bumps, np.zeros(3), 1, 2**15, args=args).value

    np.testing.assert_allclose(jax.grad(value)(np.array([1.0, 0.0])), 1, atol=0.02)


@in_double
def test_a_core_and_a_halo_on_infinite_axes():
    args = np.zeros(2), np.array([1, 0.01]), np.ones(2)
    assert_holds(jaxint.vegas(KEY, bumps, np.full(3, -INF), INF, 2**16, args=args), 2, at_most=0.01)


@in_double
def test_it_runs_to_a_tolerance_and_raises_on_a_spent_budget_or_a_nan():
    def f(x, edge):
        return jnp.sqrt(x[0] - edge) * jnp.exp(-40 * (x[1:] - 0.5) @ (x[1:] - 0.5))

    run = partial(jaxint.vegas, KEY, f, np.zeros(4), 1, 10**6)
    side = integrate.quad(lambda x: math.exp(-40 * x * x), -0.5, 0.5)[0]
    estimate, truth = run(args=(0.0,), rtol=1e-3), 2 / 3 * side**3
    assert_holds(estimate, truth, at_most=1e-3 * truth / 2)
    assert estimate.evals < 3 * 10**5
    with fails("vegas spent its budget"):
        run(args=(0.0,), rtol=1e-8)
    with fails("vegas got nan or inf from f"):
        run(args=(0.05,), rtol=1e-3)


@in_single
def test_a_few_draws_skip_the_training():
    estimate = jaxint.vegas(KEY, jnp.cos, 0, 1, 200)
    assert (estimate.evals, estimate.proposal.sample(KEY).shape) == (200, ())
    assert_holds(estimate, math.sin(1))


@pytest.mark.parametrize(
    ("low", "high", "words"),
    [([0, 0], [1, 1, 1], "one length"), ([0, math.nan], 1, "must not be nan"), (INF, INF, "same")],
)
def test_bad_limits_are_named(low, high, words):
    with pytest.raises(ValueError, match=words):
        jaxint.vegas(KEY, jnp.sum, low, high, 1000)
