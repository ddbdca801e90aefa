import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.polynomial import hermite_e
from scipy import special, stats

import jaxint
from jaxint import Status
from jaxint.quadrature.fixed.orthogonal import hermite, jacobi, laguerre
from tests.support import EPS, compilations, fails

NORMAL = jaxint.Normal(0, 1)


def assert_covers(estimate, truth, at_most=math.inf):
    assert np.all(estimate.ok)
    assert np.all(abs(np.asarray(estimate.value, float) - truth) <= estimate.error), estimate
    assert np.all(estimate.error <= at_most * np.abs(truth)), estimate


@pytest.mark.parametrize(
    ("dist", "moment"),
    [
        (jaxint.Uniform(-1, 2), lambda k: (2 ** (k + 1) + (-1) ** k) / (3 * k + 3)),
        (
            jaxint.Normal(0.5, 2),
            lambda k: 2**k * np.abs(hermite_e.herme2poly([0] * k + [1])) @ 0.25 ** np.arange(k + 1),
        ),
        (jaxint.Exponential(2), lambda k: math.factorial(k) / 2**k),
        (jaxint.Gamma(0.25, 2), lambda k: special.poch(0.25, k) / 2**k),
        (jaxint.Beta(0.5, 3), lambda k: special.poch(0.5, k) / special.poch(3.5, k)),
    ],
)
def test_three_nodes_are_exact_to_degree_five_and_no_further(dist, moment):
    est = jaxint.gauss(lambda x: jnp.stack([x**k for k in range(7)]), dist, 3)
    moments = np.array([moment(k) for k in range(7)])
    np.testing.assert_allclose(est.value[:6], moments[:6], rtol=20 * EPS)
    assert 1e-3 * moments[6] < abs(est.value[6] - moments[6]) < est.error[6]


@pytest.mark.parametrize("n", [1, 2, 7, 100])
def test_hermite_rule_matches_scipy(n):
    nodes, weights = special.roots_hermitenorm(n)
    rule = hermite(n)
    np.testing.assert_allclose(rule.nodes.astype(float), nodes, atol=1e-13)
    np.testing.assert_allclose(
        np.exp(rule.log_weights).astype(float), weights / weights.sum(), 1e-11
    )


def test_traced_rules_keep_small_nodes_and_tiny_weights():
    shapes = [2.0**-20, 0.5, 3.0, 200.0]
    both = jax.jit(jax.vmap(lambda a: laguerre((60,), a) + jacobi((60,), a, jnp.asarray(0.25))))
    rules = both(jnp.array(shapes))
    for k, a in enumerate(shapes):
        for ours, exact in zip(rules, laguerre((60,), a) + jacobi((60,), a, 0.25), strict=True):
            nodes, logs = np.array(exact, float)
            seen = logs > -120
            np.testing.assert_allclose(ours.nodes[k][seen], nodes[seen], rtol=100 * EPS)
            np.testing.assert_allclose(ours.log_weights[k][seen], logs[seen], atol=1000 * EPS)
    np.testing.assert_allclose(
        rules[0].nodes[2][:40], special.roots_genlaguerre(60, 2)[0][:40], 1e-5
    )


def test_mass_far_out_in_a_tail():
    rates = np.array([1.0, 4.0, 6.0])
    est = jaxint.gauss(lambda z: jnp.exp(rates * z), NORMAL, 100)
    assert_covers(est, np.exp(rates**2 / 2), at_most=400 * EPS)
    assert (est.evals, est.method) == (201, "Gauss rule, 100 points")


@pytest.mark.parametrize("n", [1, 8, 41])
def test_error_covers_smooth_functions_kinks_and_jumps(n):
    c = np.linspace(-1.5, 1.5, 25)
    est = jaxint.gauss(lambda z: jnp.stack([jnp.cos(c * z), abs(z - c), z > c]), NORMAL, n)
    kink = 2 * stats.norm.pdf(c) + c * (2 * stats.norm.cdf(c) - 1)
    assert_covers(est, np.stack([np.exp(-c * c / 2), kink, stats.norm.sf(c)]))
    assert n < 41 or np.all(est.error[0] < 100 * EPS + 1e-14)


def test_pytrees_arrays_and_mixtures():
    dist = {
        "pair": jaxint.MultivariateNormal([1, 2], [[2, 0.5], [0.5, 1]]),
        "scales": jaxint.LogNormal([0, 1], 0.25),
        "either": jaxint.Mixture([0, 0], [jaxint.Uniform(0, 1), jaxint.Bernoulli(0.25)]),
        "modes": jaxint.Mixture(np.log([1, 3]), jaxint.Normal([0, 2], 1)),
    }

    def f(x):
        logs = jnp.log(x["scales"])
        return jnp.stack([x["pair"].prod(), logs @ logs, x["either"], x["modes"] ** 2])

    assert_covers(jaxint.gauss(f, dist, 4), [2.5, 1.125, 0.375, 4], at_most=200 * EPS)


def test_derivatives_in_shapes():
    def mean(a):
        return jaxint.gauss(lambda x: x**3, jaxint.Gamma(a, 2), 50, throw=False).value

    a = np.array([2.0**-10, 2.0, 1e7])
    slopes = jax.jit(jax.vmap(jax.grad(mean)))(a)
    np.testing.assert_allclose(slopes, (3 * a * a + 6 * a + 2) / 8, rtol=500 * EPS)


def test_a_tail_that_has_died_does_not_count_even_under_grad():
    def mean(loc):
        return jaxint.gauss(
            lambda x: jnp.exp(-x) / (1 + jnp.exp(-x)) ** 2, jaxint.Normal(loc, 20), 400
        ).value

    nodes, weights = special.roots_hermitenorm(400)
    p, weights = special.expit(1 + 20 * nodes), weights / weights.sum()
    exact = weights @ (p * (1 - p)), weights @ (p * (1 - p) * (1 - 2 * p))
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(mean))(1.0), exact, atol=100 * EPS)


def test_a_nan_that_counts_raises():
    def run(cut, growth):
        def f(z):
            return jnp.where(z > cut, jnp.nan, jnp.where(z < 0, jnp.exp(growth * z * z), 0))

        return jaxint.gauss(f, NORMAL, 400)

    assert run(12.0, 0.0).value == pytest.approx(0.5, rel=8 * EPS)
    with pytest.raises(jaxint.IntegrationError, match=r"nan or inf from f at 3\.0"):
        run(3.0, 0.0)
    with fails("diverges"):
        run(99.0, 1.0)


def test_bad_lanes_leave_the_others_alone():
    def run(p):
        est = jaxint.gauss(jnp.sqrt, jaxint.Normal(p[0], p[1]), 5, throw=False)
        return est.value, est.status

    program = jax.jit(jax.vmap(jax.value_and_grad(run, has_aux=True)))
    parameters = jnp.array([[9.0, 1.0], [0.0, 1.0], [9.0, -1.0]])
    (values, statuses), slopes = program(parameters)
    assert list(statuses) == [Status.OK, Status.NOT_FINITE, Status.INVALID_PARAMETER]
    assert np.isnan([values, *slopes.T]).tolist() == [[False, True, True]] * 3
    assert "callback" not in program.lower(parameters).as_text()


def test_a_pole_at_a_node_of_another_rule_is_harmless_and_programs_are_reused():
    def run(scale):
        return jaxint.gauss(lambda x: jnp.sin(x) / x, jaxint.Normal(0, scale), 20)

    run(0.5)
    with compilations() as seen:
        est = run(1)
    assert not seen
    assert_covers(est, math.sqrt(math.pi / 2) * math.erf(0.5**0.5), at_most=1e-5)


def test_memory_is_flat_under_grad():
    def mean(loc):
        return jaxint.gauss(jnp.sum, jaxint.Normal(loc, 1), 200, throw=False).value

    program = jax.jit(jax.grad(mean)).lower(jnp.zeros(4)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 30e6


@pytest.mark.parametrize(
    ("dist", "n", "kind", "words"),
    [
        (jaxint.Cauchy(0, 1), 5, TypeError, "Cauchy.*quad.*monte_carlo"),
        ((NORMAL, jaxint.StudentT(3)), 5, TypeError, "StudentT"),
        (jax.random.normal, 5, TypeError, "sampler"),
        (jaxint.Poisson(1), 5, TypeError, "summation"),
        (NORMAL, 1001, ValueError, "1,000"),
        (NORMAL, 0, ValueError, "positive int"),
        (jaxint.Normal(np.zeros(20), 1), 10, ValueError, "monte_carlo"),
        (jaxint.Normal(np.zeros(999), 1), 1, ValueError, "vmap"),
    ],
)
def test_bad_input_is_refused_at_once(dist, n, kind, words):
    with pytest.raises(kind, match=f"^jaxint: .*{words}"):
        jaxint.gauss(jnp.sum, dist, n)
