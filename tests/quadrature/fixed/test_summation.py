import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxint
from jaxint import Status
from tests.support import EPS, compilations, fails


def assert_exact(estimate, truth, epsilons=50):
    assert np.all(estimate.ok)
    assert np.all(abs(np.asarray(estimate.value, float) - truth) <= estimate.error), estimate
    assert np.all(estimate.error <= epsilons * EPS * np.abs(truth)), estimate


def test_products_of_finite_supports():
    p, logits = np.linspace(1, 12, 12) / 16, np.array([0, -np.inf, 1])
    dist = {"coins": jaxint.Bernoulli(p), "die": jaxint.Categorical(logits)}

    def f(k):
        return k["coins"].sum() ** 2 + jnp.array([2, jnp.nan, 5])[k["die"]]

    est = jaxint.summation(f, dist)
    assert_exact(est, p.sum() ** 2 + p @ (1 - p) + special.softmax(logits) @ [2, 0, 5])
    assert (est.evals, est.method) == (3 * 2**12, "exact sum, 12,288 points")


def test_gradients_where_a_probability_is_zero():
    def mean(p, logits, t):
        def f(k):
            return 3 * k[0] + jnp.sqrt(t * k[1]) + jnp.log(abs(k[1] - 3.0))

        return jaxint.summation(f, (jaxint.Bernoulli(p), jaxint.Categorical(logits))).value

    logits = jnp.array([-jnp.inf, 0, 0, -jnp.inf])
    slopes = jax.jit(jax.vmap(jax.grad(mean, (0, 1, 2)), (0, None, None)))
    of_p, of_logits, of_t = slopes(jnp.array([0, 0.5, 1]), logits, 1.0)
    step = (math.sqrt(2) - 1 - math.log(2)) / 4
    np.testing.assert_allclose(of_p, 3, rtol=8 * EPS)
    np.testing.assert_allclose(of_logits, [[0, -step, step, 0]] * 3, atol=8 * EPS)
    np.testing.assert_allclose(of_t, (1 + math.sqrt(2)) / 4, rtol=8 * EPS)


def test_poisson_at_any_rate_with_one_program():
    def run(rate):
        return jaxint.summation(
            lambda k: jnp.stack([k, (k - rate) ** 2, k % 2]), jaxint.Poisson(rate)
        )

    run(2.0)
    with compilations() as seen:
        rates = [0.0, 2.0**-60, 0.75, 1.0, 7.5, 39.5, 1e3, 1e6, 1.5e7]
        estimates = [run(rate) for rate in rates]
    assert not seen
    for rate, est in zip(rates, estimates, strict=True):
        assert_exact(est, [rate, rate, -math.expm1(-2 * rate) / 2])


def test_poisson_follows_the_mass_of_a_growing_function():
    est = jaxint.summation(lambda k: jnp.stack([jnp.exp(k), k**10, k > 30]), jaxint.Poisson(4))
    moment = sum(special.stirling2(10, j, exact=True) * 4**j for j in range(11))
    assert_exact(est, [math.exp(4 * math.expm1(1)), moment, stats.poisson.sf(30, 4)], 200)


def test_poisson_derivatives_and_bad_lanes():
    def run(rate):
        est = jaxint.summation(lambda k: k * k, jaxint.Poisson(rate), throw=False)
        return est.value, est.status

    rates = jnp.array([0, 1e-30, 0.5, 3, 1e4, -1, 1e12])
    both = jax.value_and_grad(jax.grad(run, has_aux=True), has_aux=True)
    (slopes, statuses), bends = jax.jit(jax.vmap(both))(rates)
    assert list(statuses) == [Status.OK] * 5 + [Status.INVALID_PARAMETER] * 2
    np.testing.assert_allclose(slopes[:5], 2 * rates[:5] + 1, rtol=20 * EPS)
    np.testing.assert_allclose(bends[:5], 2, rtol=1000 * EPS)
    assert np.isnan([slopes[5:], bends[5:]]).all()


def test_divergence_and_nan_raise():
    def run(power, low):
        def f(k):
            return jnp.exp(power * jax.lax.lgamma(k + 1)) / (k >= low)

        return jaxint.summation(f, jaxint.Poisson(1))

    truth = np.exp(-special.gammaln(np.arange(1, 99)) / 2).sum() / math.e
    assert_exact(run(0.5, 0.0), truth)
    with pytest.raises(jaxint.IntegrationError, match="diverges"):
        run(1.0, 0.0)
    with fails("nan or inf from f at 0"):
        run(0.0, 1.0)


def test_mixtures_and_products_with_counts():
    inflated = jaxint.Mixture(np.log([1, 3]), jaxint.Poisson([0, 8]))
    either = jaxint.Mixture([0, 0], [jaxint.Bernoulli(0.5), jaxint.Poisson(2.5)])
    assert_exact(jaxint.summation(lambda k: k[0] * k[1], (inflated, either)), 9)


@pytest.mark.parametrize(
    ("dist", "kind", "words"),
    [
        (jaxint.Normal(0, 1), TypeError, "Normal.*gauss"),
        (jaxint.Bernoulli(np.full(40, 0.5)), ValueError, r"2\*\*40.*monte_carlo"),
        (jaxint.Poisson(np.full(8, 3.0)), ValueError, "monte_carlo"),
        (jaxint.Poisson(1e12), ValueError, "rate"),
        ([0.5, 0.5], TypeError, "distribution"),
    ],
)
def test_bad_input_is_refused_at_once(dist, kind, words):
    with pytest.raises(kind, match=f"^jaxint: .*{words}"):
        jaxint.summation(jnp.sum, dist)
