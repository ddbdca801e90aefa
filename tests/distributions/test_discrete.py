"""Bernoulli, Categorical and Poisson against SciPy, mpmath and closed forms."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import special, stats

from jaxint.core.arrays import working_dtype
from jaxint.distributions.discrete import Bernoulli, Categorical, Poisson

DTYPE = working_dtype()
EPS = np.finfo(DTYPE).eps
DOUBLE = np.float64 == DTYPE
SIZES = np.concatenate(
    [2.0 ** -np.linspace(2, 65 if DOUBLE else 33, 300), np.linspace(0.2501, 0.4999, 200)]
)
TAILS = np.concatenate([SIZES, -SIZES]).astype(DTYPE)


@jax.jit
def draws(dist, tails):
    """Return the draws at each tail, unprepared and prepared."""
    tails = jnp.broadcast_to(tails[:, None], (len(tails), dist.dimension))
    ways = dist, dist.prepared(10**6)
    return jnp.stack([jax.vmap(way.transform, (0, None))(tails, None) for way in ways])


def test_bernoulli_resolves_rare_outcomes():
    p = np.array([0, 1e-8, 0.3, 1 - 1e-7, 1], DTYPE)
    found = draws(Bernoulli(p), TAILS)[0]
    tails, p = TAILS.astype(float)[:, None], p.astype(float)
    assert found.dtype == np.int32
    np.testing.assert_array_equal(found, np.where(tails > 0, tails > 1 - p, -tails < p))


def test_categorical_is_the_quantile_of_each_component():
    logits = np.random.default_rng(0).normal(size=(3, 7)).astype(DTYPE)
    edges = np.cumsum(special.softmax(logits.astype(float), axis=1), axis=1)[:, :-1]
    u = TAILS.astype(float) + (TAILS < 0)
    for found in draws(Categorical(logits), TAILS):
        assert found.dtype == np.int32
        np.testing.assert_array_equal(found, (u[:, None, None] > edges).sum(axis=2))


def test_a_rare_category_keeps_its_probability_at_any_position():
    rare = 1e-17 if DOUBLE else 1e-9
    logits = np.stack([np.roll([np.log(2 * rare), 0, -np.inf, 0, -np.inf], k) for k in range(5)])
    tails = np.concatenate([[0.999 * rare, 0.0, 1.001 * rare, -0.0], TAILS]).astype(DTYPE)
    for found in draws(Categorical(logits), tails):
        category = (np.asarray(found) - np.arange(5)) % 5
        is_rare = ~np.signbit(tails) & (tails < rare)
        assert np.all(category[is_rare] == 0)
        assert set(category[~is_rare].ravel()) == {1, 3}


def test_thousands_of_categories_get_their_shares():
    logits, n = 3 * np.random.default_rng(1).normal(size=3001), 2**18
    found = draws(Categorical(logits), ((np.arange(n) + 0.5) / n - 0.5).astype(DTYPE))[1]
    counts = np.bincount(found, minlength=len(logits))
    assert np.abs(counts - n * special.softmax(logits)).max() < 1.1


def test_poisson_is_the_quantile():
    rates = np.array([0, 1e-30, 1e-8, 0.01, 1, 7.5, 90, 999, 1001, 7999, 8001, 1e5], DTYPE)
    truth, tails = stats.poisson(rates.astype(float)), TAILS.astype(float)[:, None]
    allowed = (1e-10 if DOUBLE else 4e-6) * (1 - np.log(2 * abs(tails))) ** 2
    for found in draws(Poisson(rates), TAILS):
        assert found.dtype == DTYPE
        k = np.asarray(found, float)
        least = np.where(tails > 0, truth.cdf(k - 1), truth.sf(k))
        most = np.where(tails > 0, truth.cdf(k), truth.sf(k - 1))
        assert np.all(least <= abs(tails) * (1 + allowed))
        assert np.all(most >= abs(tails) * (1 - allowed))


def test_poisson_at_huge_rates_is_right_to_rounding():
    rates = np.geomspace(1e7, 1e15, 12).astype(DTYPE).astype(float)
    z = (-np.sign(TAILS) * stats.norm.isf(abs(TAILS).astype(float)))[:, None]
    truth = rates + np.sqrt(rates) * z + (z**2 - 1) / 6  # Cornish and Fisher
    for found in draws(Poisson(rates), TAILS):
        assert np.all(abs(np.asarray(found, float) - truth) <= 0.51 + 2 * EPS * rates)


def test_poisson_mass_loses_no_digits_at_large_rates():
    rates = np.array([1e-8, 0.3, 4, 50, 1e4, 1e8, 1e15], DTYPE)
    counts = np.ceil(rates + np.sqrt(rates))
    found = jax.jit(jax.vmap(Poisson.log_prob))(Poisson(rates), counts)
    with mpmath.workdps(40):
        pairs = zip(map(mpmath.mpf, counts.tolist()), rates.tolist(), strict=True)
        truth = [float(k * mpmath.log(r) - r - mpmath.loggamma(k + 1)) for k, r in pairs]
    np.testing.assert_allclose(found, truth, rtol=30 * EPS)


@pytest.mark.parametrize(
    ("dist", "masses"),
    [
        (Bernoulli(0.25), [0.75, 0.25, 0]),
        (Bernoulli(1), [0, 1, 0]),
        (Categorical([0, -np.inf, np.log(3)]), [0.25, 0, 0.75]),
        (Poisson(2), stats.poisson.pmf([0, 1, 2], 2)),
        (Poisson(0), [1, 0, 0]),
    ],
    ids=repr,
)
def test_masses_and_their_gradients_inside_and_outside(dist, masses):
    log_prob = jax.value_and_grad(lambda dist, x: dist.log_prob(x))
    x = np.array([0, 1, 2, -1, 0.5, np.inf], DTYPE)
    found, gradient = jax.jit(jax.vmap(log_prob, (None, 0)))(dist, x)
    np.testing.assert_allclose(np.exp(found), [*masses, 0, 0, 0], rtol=1e-5)
    assert np.isfinite(jax.tree.leaves(gradient)).all()
    [(name, value)] = dist.prepared(10**6).stepped_parameters()
    assert name.startswith(type(dist).__name__)
    assert value is jax.tree.leaves(dist)[0]


def test_the_score_of_a_poisson_count():
    def draw_and_score(rate):
        dist = Poisson(rate)
        return dist.log_prob(dist.from_uniform(0.9))

    assert jax.jit(jax.grad(draw_and_score))(4.5) == pytest.approx(7 / 4.5 - 1, rel=1e-5)


@pytest.mark.parametrize(
    ("make", "parameter"),
    [
        (Bernoulli, 1.5),
        (Categorical, 1.0),
        (Categorical, [-np.inf, -np.inf]),
        (Categorical, [0, np.nan]),
        (Poisson, -1),
    ],
)
def test_invalid_parameters_are_refused(make, parameter):
    with pytest.raises(ValueError, match=f"jaxint: {make.__name__}'s"):
        make(parameter)
