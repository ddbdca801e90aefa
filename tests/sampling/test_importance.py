"""``importance`` in both forms, and its diagnostics."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxint
from jaxint import Status
from tests.support import KEY, assert_holds, coverage, fails, keys

N = 2**15
NORMAL = jaxint.Normal(0, 1)
LOG_ROOT = math.log(2 * math.pi) / 2


def bell(x):
    return -(x**2) / 2


def identity(x):
    return x


def test_a_rare_event_needs_only_its_own_terms_to_be_healthy():
    result = jaxint.importance(KEY, lambda x: x > 5, NORMAL, jaxint.Normal(5, 1), N)
    assert_holds(result, stats.norm.sf(5), at_most=1e-3 * stats.norm.sf(5))
    assert not result.log_normalizer.ok


@pytest.mark.parametrize("n", [N, 2**19])
def test_a_constant_in_the_log_target_moves_only_the_normaliser(n):
    for constant in (0.0, -300.0, 300.0):
        result = jaxint.importance(
            KEY,
            lambda x, c: x**2,
            lambda x, c: bell(x) + c,
            jaxint.Normal(1, 2),
            n,
            args=(constant,),
        )
        assert_holds(result, 1.0, at_most=1e-3)
        assert_holds(result.log_normalizer, LOG_ROOT + constant, at_most=1e-3)


def test_streamed_statistics_equal_those_of_the_kept_draws():
    result = jaxint.importance(
        KEY, identity, bell, jaxint.Normal(1, 2), 300_007, method="iid", keep=True
    )
    x, logs = np.asarray(result.points, float), np.asarray(result.log_weights, float)
    np.testing.assert_allclose(logs, bell(x) - stats.norm.logpdf(x, 1, 2), atol=1e-4)
    weights = special.softmax(logs)
    mean = weights @ x
    assert result.value == pytest.approx(mean, abs=1e-6)
    assert result.error == pytest.approx(np.linalg.norm(weights * (x - mean)), rel=1e-3)
    assert result.ess == pytest.approx(1 / (weights @ weights), rel=1e-4)
    assert result.log_normalizer.value == pytest.approx(
        special.logsumexp(logs, b=1 / len(x)), abs=1e-5
    )


@pytest.mark.parametrize("method", ["sobol", "iid"])
def test_intervals_cover(method):
    def run(key):
        return jaxint.importance(key, identity, bell, jaxint.Cauchy(1, 1), 2048, method=method)

    results = jax.vmap(run)(keys(1500))
    for share in (coverage(results, 0.0).mean(), coverage(results.log_normalizer, LOG_ROOT).mean()):
        assert 0.93 < share < (0.97 if method == "iid" else 1.01)


@pytest.mark.parametrize("method", ["sobol", "iid"])
def test_pareto_k_is_the_weights_tail_index(method):
    def k(key, rate):
        target = jaxint.Exponential(rate)
        return jaxint.importance(
            key, None, target, jaxint.Exponential(1), N, method=method
        ).pareto_k

    rates = jnp.array([0.7, 0.4, 0.1])
    estimates = jax.vmap(jax.vmap(k, (0, None)), (None, 0))(keys(20), rates)
    np.testing.assert_allclose(estimates.mean(1), 1 - rates, atol=0.08)


def test_equal_weights_and_zero_variance_are_fine():
    result = jaxint.importance(KEY, jnp.square, bell, NORMAL, N)
    assert_holds(result.log_normalizer, LOG_ROOT, at_most=1e-4)
    assert result.pareto_k == 0
    assert result.ess == pytest.approx(N)
    tilted = jaxint.importance(KEY, jnp.exp, NORMAL, jaxint.Normal(1, 1), N)
    assert_holds(tilted, math.exp(0.5), at_most=1e-4)


@pytest.mark.parametrize(
    ("target", "proposal"),
    [
        (bell, jaxint.Normal(4, 1)),
        (bell, jaxint.Normal(0, 0.3)),
        (lambda x: jnp.where(x > 30, -x, -jnp.inf), NORMAL),
    ],
)
def test_collapsed_weights_void_the_error(target, proposal):
    result = jaxint.importance(KEY, identity, target, proposal, N)
    assert result.status == result.log_normalizer.status == Status.COLLAPSED_WEIGHTS
    assert result.error == np.inf


def test_a_tail_that_the_proposal_never_reaches_is_noticed():
    def run(key):
        return jaxint.importance(
            key, jnp.square, lambda x: -3 * jnp.log1p(x**2 / 5), jaxint.Normal(0, 3), N
        )

    results = jax.vmap(run)(keys(50))
    assert np.all(np.abs(results.value - 5 / 3) < 4 * results.error)


def test_f_may_be_nan_where_the_weight_is_zero():
    def target(x):
        return jnp.where(x > 0, 4 * jnp.log(x) - x, -jnp.inf)

    result = jaxint.importance(KEY, jnp.log, target, jaxint.Cauchy(4, 3), N)
    assert_holds(result, special.digamma(5), at_most=1e-3)
    with fails("nan from the log density at -"):
        jaxint.importance(KEY, identity, lambda x: jnp.log(x) - x, jaxint.Cauchy(2, 2), N)


@pytest.mark.parametrize(
    ("target", "proposal"),
    [
        (bell, jaxint.Exponential(1)),
        (NORMAL, jaxint.Uniform(-2, 2)),
        (lambda x: bell(x[0]) + bell(x[1]).sum(), (NORMAL, jaxint.Uniform([-9, -1], 9))),
        (jaxint.Poisson(2), jaxint.Categorical(np.zeros(4))),
    ],
)
def test_missed_support_raises(target, proposal):
    with fails("outside the proposal's support"):
        jaxint.importance(KEY, identity, target, proposal, N)


def test_support_need_cover_only_where_f_is_not_zero():
    result = jaxint.importance(KEY, lambda x: (x > 1) & (x < 2), NORMAL, jaxint.Uniform(1, 2), N)
    assert_holds(result, stats.norm.sf(1) - stats.norm.sf(2), at_most=1e-4)
    assert result.log_normalizer.status == Status.PARTIAL_COVER


def test_the_normaliser_alone_and_logs():
    wide = jaxint.Normal(0, 2)
    assert_holds(jaxint.importance(KEY, None, bell, wide, N), math.exp(LOG_ROOT), at_most=1e-3)
    for target in (bell, NORMAL):
        assert_holds(
            jaxint.importance(KEY, lambda x: x + 500, target, wide, N, log=True), 500.5, 2e-3
        )


def test_a_wide_integrand_takes_narrow_blocks_and_gives_the_same_answer():
    def run(t, size):
        def target(x):
            return jnp.mean(bell(x - t) * jnp.ones(size))

        result = jaxint.importance(KEY, identity, target, jaxint.Cauchy(0, 1), 2100, method="iid")
        return result.value, (result.error, result.pareto_k, result.log_normalizer.value)

    narrow, wide = (jax.value_and_grad(run, has_aux=True)(0.5, size) for size in (1, 2**14))
    np.testing.assert_allclose(jax.tree.leaves(wide), jax.tree.leaves(narrow), rtol=0.01)


def test_a_discrete_proposal_cannot_serve_a_continuous_target():
    with pytest.raises(ValueError, match="discrete and the other continuous"):
        jaxint.importance(KEY, None, jaxint.Normal(3, 1), jaxint.Poisson(3), 100)


def test_a_normaliser_that_overflows_is_not_ok_but_its_log_is():
    estimate = jaxint.importance(KEY, None, lambda x: 900 - x * x / 2, jaxint.Normal(0, 2), 500)
    assert estimate.status == jaxint.Status.OVERFLOW
    assert_holds(estimate.log_normalizer, 900 + np.log(2 * np.pi) / 2)
