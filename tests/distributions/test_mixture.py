"""Mixtures, as lists of components and as stacks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jaxint.distributions.discrete import Bernoulli, Categorical, Poisson
from jaxint.distributions.location_scale import Normal, Uniform
from jaxint.distributions.mixture import Mixture
from jaxint.distributions.multivariate import MultivariateNormal
from jaxint.distributions.shaped import Gamma
from jaxint.distributions.supports import Integers, Interval

LOGITS = np.log([1.0, 3.0])
U = np.array([[0.2, 0.3, 0.9], [0.3, 0.6, 0.1]])  # the first row picks component 0
MEANS = np.array([[0.0, 1.0], [5.0, -1.0]])


@pytest.mark.parametrize(
    ("components", "truths", "x"),
    [
        ([Normal(-1, 2), Uniform(0, 4)], [stats.norm(-1, 2), stats.uniform(0, 4)], 1.0),
        (Gamma([2, 9], 1), [stats.gamma(2), stats.gamma(9)], 4.0),
        (Normal(MEANS, 2), [stats.norm(mean, 2) for mean in MEANS], np.ones(2)),
        (MultivariateNormal(MEANS, 4 * np.eye(2)), [stats.norm(m, 2) for m in MEANS], np.ones(2)),
    ],
    ids=["list", "stacked tables", "stacked vectors", "stacked multivariate"],
)
def test_draws_and_density(components, truths, x):
    dist = Mixture(LOGITS, components)
    u = U[:, : dist.dimension]
    assert dist.dimension == 1 + np.size(x)

    @jax.jit
    def evaluate(dist):
        ways = dist, dist.prepared(10**6)
        return [(jax.vmap(way.from_uniform)(u), way.log_prob(x)) for way in ways]

    expected = [
        truth.ppf(row[1:]).reshape(np.shape(x)) for truth, row in zip(truths, u, strict=True)
    ]
    density = np.dot([0.25, 0.75], [np.prod(truth.pdf(x)) for truth in truths])
    for draws, log_prob in evaluate(dist):
        np.testing.assert_allclose(draws, expected, rtol=1e-5)
        np.testing.assert_allclose(log_prob, np.log(density), rtol=1e-5)


def test_components_may_be_pytrees_and_mixtures():
    inner = Mixture(LOGITS, Normal([10, 20], 1))
    parts = [{"x": Normal(0, 1), "y": Bernoulli(0)}, {"x": inner, "y": Bernoulli(1)}]
    dist = Mixture(LOGITS, parts)
    assert dist.dimension == 4
    draw = jax.jit(dist.from_uniform)(np.array([0.9, 0.9, 0.5, 0.5]))
    assert (draw["x"], draw["y"]) == (pytest.approx(20), 1)
    np.testing.assert_allclose(
        jax.jit(dist.log_prob)(draw), np.log(0.75**2 * stats.norm.pdf(0)), 1e-5
    )
    names = {name for name, _ in dist.stepped_parameters()}
    assert names == {"Mixture's logits", "Bernoulli's p"}


def test_a_large_stack_draws_from_the_chosen_component():
    dist = Mixture(np.zeros(100), Categorical(np.where(np.eye(100)[::-1], 0, -np.inf)))
    assert jax.jit(lambda d: d.prepared(10**6).from_uniform([0.105, 0.3]))(dist) == 89


def test_the_support_is_the_hull():
    assert Mixture(LOGITS, [Uniform(0, 1), Uniform(3, 4)]).support == Interval(0, 4)
    assert Mixture(LOGITS, Uniform([0, -3], 4)).support == Interval(-3, 4)
    assert Mixture(LOGITS, [Bernoulli(0.5), Poisson(2)]).support == Integers(0, np.inf)


def test_gradients_are_finite_where_a_component_has_no_density():
    class Careless(Uniform):
        def log_density(self, x):
            return jnp.log(jnp.maximum(self.high - x, 0) * 2 / self.high**2)

    def log_prob(theta, x):
        logits = jnp.array([theta[0], 0, -jnp.inf])
        return Mixture(
            logits, [Careless(0, theta[1]), Uniform(0, theta[2]), Uniform(0, 9)]
        ).log_prob(x)

    evaluate = jax.jit(jax.vmap(jax.value_and_grad(log_prob), (None, 0)))
    values, gradients = evaluate(np.array([1.0, 1.0, 4.0]), np.array([2.0, 5.0]))
    np.testing.assert_allclose(values, [np.log(special.expit(-1) / 4), -np.inf], rtol=1e-5)
    np.testing.assert_allclose(gradients, [[-special.expit(1), 0, -0.25], [0, 0, 0]], rtol=1e-5)


def test_a_plain_gradient_in_a_python_float():
    slope = jax.grad(lambda loc: Mixture([0], [Normal(loc, 1)]).log_prob(3))(1.0)
    assert slope == pytest.approx(2)


def test_traced_parameters_are_covered_by_requirements():
    @jax.jit
    def holds(logit, rate):
        dist = Mixture([logit, 0], [Poisson(rate), Poisson(1)])
        return jnp.stack([jnp.all(holds) for holds, _ in dist.requirements()])

    assert holds(np.nan, -1.0).tolist() == [False, False, True]


def test_mistakes_are_refused():
    with pytest.raises(ValueError, match=r"jaxint: .*one logit for each"):
        Mixture([0, 0, 0], Poisson([1, 2]))
    with pytest.raises(ValueError, match="jaxint: Mixture's logits"):
        Mixture([0, np.inf], Poisson([1, 2]))
    with pytest.raises(ValueError, match=r"jaxint: .*same structure"):
        Mixture(LOGITS, [Normal(0, 1), Normal([0, 0], 1)])
    with pytest.raises(ValueError, match=r"jaxint: .*same structure"):
        Mixture(LOGITS, [{"a": Normal(0, 1)}, {"b": Normal(0, 1)}]).from_uniform([0.5, 0.5])
    with pytest.raises(TypeError, match=r"jaxint: .*list of distributions"):
        Mixture(LOGITS, {"a": Normal([0, 0], 1)})
    with pytest.raises(ValueError, match=r"jaxint: .*no density"):
        Mixture(LOGITS, [Bernoulli(0), Normal(0, 1)]).log_prob(0)
