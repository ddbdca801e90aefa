"""``posterior`` on real data, on conjugate models and on models that it must refuse."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from jax.scipy import stats as jstats
from scipy import integrate, special, stats

import jaxint
from benchmarks.models import MODELS
from tests.support import (
    KEY,
    assert_holds,
    assert_solves,
    compilations,
    coverage,
    fails,
    in_double,
    keys,
)

POSITIVE = (0, math.inf)


@pytest.mark.parametrize("name", MODELS)
def test_real_models(name):
    assert_solves(MODELS[name]())


def counts_model(rate, total, exposure):
    return jstats.gamma.logpdf(rate, 2.0) + total * jnp.log(rate) - exposure * rate


def fit_counts(key, total, exposure, **options):
    return jaxint.posterior(
        key, counts_model, 1, args=(total, exposure), support=POSITIVE, **options
    )


def test_intervals_cover_over_a_batch_of_conjugate_models():
    generator = np.random.default_rng(0)
    exposure = generator.uniform(0.5, 50, 400)
    total = generator.poisson(generator.gamma(2, size=400) * exposure).astype(float)
    posts = jax.vmap(lambda *args: fit_counts(*args, n=4096))(keys(400), total, exposure)
    shape, rate = 2 + total, 1 + exposure
    evidence = special.gammaln(shape) - shape * np.log(rate)
    assert coverage(posts.log_evidence, evidence).mean() > 0.92
    assert coverage(posts.mean, shape / rate).mean() > 0.92
    assert coverage(posts.expect(jnp.log), special.digamma(shape) - np.log(rate)).mean() > 0.92
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(posts)) < 400 * 2000


def test_the_result_has_every_summary():
    post, exact = fit_counts(KEY, 3.0, 1.0), stats.gamma(5, scale=0.5)
    levels = [0.01, 0.5, 0.9]
    np.testing.assert_allclose(post.quantile(levels), exact.ppf(levels), rtol=0.005)
    assert_holds(post.expect(lambda x, c: x > c, args=(3,)), exact.sf(3), at_most=1e-3)
    assert stats.kstest(post.draws(KEY, 5000), exact.cdf).pvalue > 1e-3
    assert post.laplace.mode == pytest.approx(2.5, rel=1e-4)
    assert post.ok
    assert post.ess > 20_000
    assert post.pareto_k < 0.5
    assert "2.500" in repr(post) or "2.499" in repr(post)
    with compilations() as seen:
        assert_holds(fit_counts(KEY, 8.0, 4.0).mean, 2.0)
    assert not seen


def test_evidence_and_expectations_are_differentiable():
    def ours(p):
        post = jaxint.posterior(
            KEY,
            lambda t, y: jstats.norm.logpdf(t, 0, p[0]) + jstats.norm.logpdf(y, t),
            0.0,
            args=(p[1],),
        )
        tail = post.expect(lambda t: t > 0).value
        return jnp.stack([post.log_evidence.value, post.mean.value, post.sd, tail])

    def exact(p):
        share = p[0] ** 2 / (1 + p[0] ** 2)
        evidence = jstats.norm.logpdf(p[1], 0, jnp.hypot(p[0], 1))
        return jnp.stack([evidence, share * p[1], share**0.5, jstats.norm.cdf(share**0.5 * p[1])])

    p = jnp.array([1.5, 0.8])
    np.testing.assert_allclose(jax.jacrev(ours)(p), jax.jacrev(exact)(p), atol=2e-3)
    _, slope = jaxint.value_and_grad(lambda total: fit_counts(KEY, total, 1.0).log_evidence)(3.0)
    assert_holds(slope, special.digamma(5) - math.log(2), at_most=1e-3)
    with fails("quantiles and draws"):
        jax.grad(lambda total: fit_counts(KEY, total, 1.0).quantile(0.5))(3.0)


@pytest.mark.parametrize(
    ("density", "evidence"),
    [
        (lambda x: -jnp.abs(x - 0.3), math.log(2)),
        (lambda x: -(x**4), math.log(2 * math.gamma(1.25))),
        (lambda x: jnp.where(x > -1, -x, -jnp.inf), 1.0),
    ],
    ids=["kink", "no curvature", "wall"],
)
def test_a_smooth_peak_is_not_needed(density, evidence):
    assert_holds(jaxint.posterior(KEY, density, 0).log_evidence, evidence, at_most=0.01)


def test_a_mean_that_does_not_exist_has_an_infinite_error():
    post = jaxint.posterior(
        KEY, lambda x: jstats.cauchy.logpdf(x[0]) + jstats.norm.logpdf(x[1]), [0, 0]
    )
    assert_holds(post.log_evidence, 0.0)
    assert post.mean.error[0] == post.sd[0] == np.inf
    assert abs(post.mean.value[1]) < 5 * post.mean.error[1] < 0.05


@pytest.mark.parametrize(
    ("density", "words"),
    [
        (jax.nn.log_sigmoid, "improper"),
        (lambda x: jnp.logaddexp(-(x**2), -10.0), "improper"),
        (lambda x: jnp.log(x) - x, "nan from the log density at -"),
    ],
)
def test_no_answer_raises(density, words):
    with fails(words):
        jaxint.posterior(KEY, density, 1.0)


def test_without_throw_a_failure_is_nan_throughout():
    post = jaxint.posterior(KEY, jax.nn.log_sigmoid, 1.0, throw=False)
    assert post.status == post.mean.status == jaxint.Status.POOR_PROPOSAL
    assert np.isnan([post.log_evidence.value, post.mean.value, post.expect(jnp.sin).value]).all()
    assert "not ok" in repr(post)


def test_mass_against_a_bound_is_in_the_error():
    def run(a):
        return jaxint.posterior(
            KEY, lambda p: jstats.beta.logpdf(p, a, a) + 200 * jnp.log(p), 0.5, support=(0, 1)
        )

    truth = special.betaln(200.5, 0.5) - special.betaln(0.5, 0.5)
    assert_holds(run(0.5).log_evidence, truth, at_most=0.02)
    with fails("closer to a bound than floats can resolve"):
        run(0.05)
    with fails("closer to a bound than floats can resolve"):
        jaxint.posterior(KEY, lambda x: jstats.gamma.logpdf(x, 0.002), 1, support=POSITIVE)


def test_a_model_may_solve_an_ode_and_its_data_may_change_afterwards():
    data = np.array([0.4])

    def log_joint(rate):
        path = odeint(lambda y, t, rate: -rate * y, 1.0, jnp.array([0.0, 1.0]), rate, mxstep=200)
        return jstats.norm.logpdf(data, path[1], 0.05).sum()

    post = jaxint.posterior(KEY, log_joint, 1.0, support=(0, 3), n=1024)
    mass = integrate.quad(lambda rate: stats.norm.pdf(0.4, math.exp(-rate), 0.05), 0, 3)[0]
    assert_holds(post.log_evidence, math.log(mass), at_most=0.01)
    data += 1
    assert post.expect(lambda rate: rate).value == pytest.approx(float(post.mean.value), rel=1e-4)


@in_double
def test_structured_supports_have_their_normalisers_and_means():
    counts, scale = np.array([4.0, 6, 9]), np.array([[2, 0.5], [0.5, 1]])

    def log_joint(p):
        wishart = 9 * jnp.log(jnp.linalg.det(p["cov"])) - jnp.sum(np.linalg.inv(scale) * p["cov"])
        return (
            wishart / 2 + (counts - 1) @ jnp.log(p["shares"]) - jnp.sum((p["x"] - apart) ** 2) / 2
        )

    apart = np.array([0.0, 4])
    init = {"cov": np.eye(2), "shares": [0.2, 0.3, 0.5], "x": [0, 1]}
    support = {"cov": "covariance", "shares": "simplex", "x": "ordered"}
    post = jaxint.posterior(KEY, log_joint, init, support=support, proposal="student")
    evidence = 12 * math.log(2) + 6 * math.log(1.75) + special.multigammaln(6, 2)
    evidence += special.gammaln(counts).sum() - special.gammaln(19)
    evidence += math.log(2 * math.pi * stats.norm.cdf(8**0.5))
    assert_holds(post.log_evidence, evidence, at_most=0.005)
    shift = stats.norm.pdf(8**0.5) / stats.norm.cdf(8**0.5) / 2**0.5
    means = {"cov": 12 * scale, "shares": counts / 19, "x": apart + np.array([-shift, shift])}
    assert_holds(post.mean, means, at_most=0.05)
