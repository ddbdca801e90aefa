"""Antithetic pairs, control variates and defensive proposals."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxint
from jaxint import Normal, Status, Uniform
from tests.support import EPS, KEY, assert_holds, coverage, in_double, in_single, keys

UNIT, TRUTH = Uniform(0, 1), math.e - 1
# The variances of exp(U), of its average with exp(1 - U), and of what a line in U leaves of it.
PLAIN = (math.e**2 - 1) / 2 - TRUTH**2
PAIRED = (PLAIN + math.e - TRUTH**2) / 2
RESIDUAL = PLAIN - 12 * (1 - TRUTH / 2) ** 2


def many(runs, f, dist, n, **options):
    return jax.jit(jax.vmap(lambda k: jaxint.monte_carlo(k, f, dist, n, **options)))(keys(runs))


def test_pairs_have_the_variance_that_theory_gives():
    estimates = many(1000, jnp.exp, UNIT, 402, antithetic=True)
    assert estimates.evals == 402
    assert np.mean(estimates.error) == pytest.approx(math.sqrt(PAIRED / 201), rel=0.02)
    assert 0.93 < coverage(estimates, TRUTH).mean() < 0.97


def test_pairs_cancel_an_odd_function_and_its_gradient_noise():
    def mean(loc):
        estimate = jaxint.monte_carlo(KEY, lambda x: x * x, Normal(loc, 1), 2**17, antithetic=True)
        return estimate.value, estimate

    slope, estimate = jax.grad(mean, has_aux=True)(3.0)
    assert_holds(estimate, 10)
    assert slope == pytest.approx(6, rel=32 * EPS)


@in_single
@pytest.mark.parametrize("normalized", [True, False])
def test_pairs_of_weighted_draws(normalized):
    estimate = jaxint.importance(
        KEY, lambda x: x, lambda x: jnp.where(x > 0, -x, -jnp.inf), jaxint.Cauchy(0, 1), 1002,
        normalized=normalized, antithetic=True, keep=True,
    )  # fmt: skip
    assert_holds(estimate, 1, at_most=0.1)
    x, weights = np.array(estimate.points), np.exp(estimate.log_weights)
    np.testing.assert_allclose(x[::2], -x[1::2])
    total = 1002 if normalized else weights.sum()
    assert float(estimate.value) == pytest.approx(np.sum(weights * x) / total, rel=1e-5)


def test_a_control_leaves_the_residual_variance_and_intervals_cover():
    estimates = many(1000, jnp.exp, UNIT, 1000, control=(lambda x: x, 0.5))
    assert estimates.evals == 1000
    assert np.mean(estimates.error) == pytest.approx(math.sqrt(RESIDUAL / 1000), rel=0.08)
    assert 0.93 < coverage(estimates, TRUTH).mean() < 0.97


@in_single
def test_fitting_the_coefficient_adds_no_bias():
    """Fitting it on the same 16 draws would be off by 50 standard errors here."""
    values = many(20_000, jnp.square, jaxint.Exponential(1), 16, control=(lambda x: x, 1)).value
    assert abs(values.mean() - 2) < 4 * values.std() / math.sqrt(20_000)


@in_double
def test_several_controls_serve_each_output_and_idle_ones_do_no_harm():
    def f(x, t):
        return {"real": jnp.exp(t * x) * np.array([1.0, -2.0]), "complex": jnp.exp(1j * x)}

    control = [
        (lambda x, t: (x, x * x, 2 * x), [0.5, 1 / 3, 1]),
        (lambda x, t: {"cube": t * x**3, "constants": jnp.ones(2)}, {"cube": 0.25, "constants": 1}),
    ]
    estimate = jaxint.monte_carlo(KEY, f, UNIT, 4000, args=(1.0,), control=control, method="iid")
    truth = {"real": TRUTH * np.array([1, -2]), "complex": (np.exp(1j) - 1) / 1j}
    assert_holds(estimate, truth, at_most=2e-5)


@in_single
def test_controls_with_pairs_and_sobol_points_keep_their_coverage():
    def call(x):
        return jnp.maximum(jnp.exp(x.mean()) - 1, 0)

    control = (lambda x: jnp.exp(x.mean()), math.exp(1 / 8))
    estimates = many(600, call, Normal(np.zeros(4), 1), 4096, control=control, antithetic=True)
    assert 4096 <= estimates.evals < 1.07 * 4096
    assert coverage(estimates, math.exp(1 / 8) * stats.norm.cdf(0.5) - 0.5).mean() > 0.92


@in_double
def test_a_control_of_importance_has_its_mean_under_the_target():
    def run(**options):
        return jaxint.importance(
            KEY, jnp.exp, lambda x: -2 * (x - 1) ** 2, Normal(0.5, 1), 1000, **options
        )

    assert_holds(run(control=(lambda x: x, 1)), math.exp(1.125), at_most=run().error / 2)


def test_a_wrong_mean_is_noticed_and_never_enters_the_gradient():
    def run(loc):
        estimate = jaxint.monte_carlo(
            KEY, jnp.sin, Normal(loc, 0.3), 4096, control=(lambda x: x, 0)
        )
        return estimate.value, estimate

    slope, estimate = jax.jit(jax.vmap(jax.grad(run, has_aux=True)))(np.array([0, 0.02]))
    assert list(estimate.status) == [Status.OK, Status.WRONG_CONTROL]
    np.testing.assert_allclose(slope, math.exp(-0.045), atol=1e-3)


@in_single
def test_an_event_that_no_draw_met_is_allowed_for_where_the_rest_cancels():
    def capped(x):
        return jnp.minimum(1 + 50 * x, 170)

    truth = 1 - 50 * (stats.norm.pdf(3.38) - 3.38 * stats.norm.sf(3.38))
    for options in ({"antithetic": True}, {"control": (lambda x: x, 0)}):
        estimates = many(100, capped, Normal(0, 1), 1000, **options)
        assert np.all(np.abs(estimates.value - truth) < 4 * estimates.error)
    assert not many(100, lambda x: x, jaxint.Bernoulli(0.501), 1000, antithetic=True).ok.any()


@in_double
def test_a_control_of_a_rare_event_needs_no_weights_outside_it():
    control = (lambda x: x > 4, stats.norm.sf(4))
    estimate = jaxint.importance(
        KEY, lambda x: x * (x > 4), Normal(0, 1), Normal(4, 1), 1000, control=control
    )
    assert_holds(estimate, stats.norm.pdf(4), at_most=1e-6)


@in_single
def test_a_mixture_with_the_target_bounds_the_weights():
    target, narrow = Normal(0, 1), Normal(3, 0.6)
    defensive = jaxint.Mixture(np.log([0.5, 0.5]), [target, narrow])
    estimate = jaxint.importance(KEY, lambda x: x > 2.8, target, defensive, 2**14, keep=True)
    assert_holds(estimate, stats.norm.sf(2.8), at_most=2e-4)
    assert estimate.log_weights.max() <= math.log(2) + 1e-5


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"control": jnp.sin}, "must be a pair"),
        ({"control": (lambda x: jnp.ones(3) * x, [0, 0])}, "same structure and shapes"),
        ({"control": (lambda x: {"a": x}, 0.5)}, "same structure and shapes"),
        ({"control": (jnp.sin, math.nan)}, "must be finite"),
        ({"control": (lambda x: 1j * x, 0)}, "real numbers"),
        ({"control": (jnp.sin, 0), "log": True}, "cannot go with log=True"),
        ({"antithetic": True, "dist": jax.random.normal}, "no quantile function"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jaxint.monte_carlo(KEY, jnp.exp, n=100, **{"dist": UNIT} | options)
