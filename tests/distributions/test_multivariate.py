"""The multivariate normal against SciPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jaxint.core.arrays import working_dtype
from jaxint.distributions.multivariate import MultivariateNormal

DTYPE = working_dtype()
EPS = float(np.finfo(DTYPE).eps)
MEAN = np.array([1.0, -2.0, 0.5])
COV = np.array([[4.0, 1.0, -0.5], [1.0, 2.0, 0.3], [-0.5, 0.3, 1.0]])


def covariance_of_draws(cov):
    """Return the covariance that the linear map from normal scores to draws implies."""
    dist = MultivariateNormal(np.zeros(len(cov)), cov).prepared(100)
    u = np.where(np.eye(len(cov)), special.ndtr(-1), 0.5)
    columns = jax.vmap(dist.from_uniform)(u)
    return jnp.matmul(columns.T, columns, precision="highest")


def kernel(length):
    x = np.linspace(0, 1, 100)
    return jnp.exp(-0.5 * (x[:, None] - x[None, :]) ** 2 / length**2)


@pytest.mark.parametrize("spread", [{"cov": COV.tolist()}, {"scale_tril": np.linalg.cholesky(COV)}])
def test_draws_and_density(spread):
    u, x = np.array([0.1, 0.7, 0.4]), np.array([0.0, 1.0, 2.0])

    @jax.jit
    def evaluate(dist):
        return [(d.from_uniform(u), d.log_prob(x)) for d in (dist, dist.prepared(100))]

    for draw, log_prob in evaluate(MultivariateNormal(MEAN, **spread)):
        expected = MEAN + np.linalg.cholesky(COV) @ special.ndtri(u)
        np.testing.assert_allclose(draw, expected, atol=50 * EPS)
        assert log_prob == pytest.approx(stats.multivariate_normal(MEAN, COV).logpdf(x), 20 * EPS)


def test_leading_axes_are_independent_components():
    dist, x = MultivariateNormal(MEAN, [COV, 2 * COV]), np.arange(6.0).reshape(2, 3)
    truth = sum(stats.multivariate_normal(MEAN, (k + 1) * COV).logpdf(x[k]) for k in range(2))
    assert dist.dimension == 6
    assert jax.jit(dist.log_prob)(x) == pytest.approx(truth, 20 * EPS)


def test_a_singular_kernel_is_drawn_and_differentiated_without_jitter():
    MultivariateNormal(np.zeros(100), kernel(0.3))
    found = jax.jit(lambda: jax.jvp(lambda s: covariance_of_draws(kernel(s)), (0.3,), (1.0,)))()
    truth = jax.jvp(kernel, (0.3,), (1.0,))
    np.testing.assert_allclose(found[0], truth[0], atol=300 * EPS)
    np.testing.assert_allclose(found[1], truth[1], atol=3e4 * EPS)


def test_derivatives_at_repeated_eigenvalues_with_a_singular_lane_alongside():
    def loss(t, base):
        return jnp.sum(covariance_of_draws(jnp.exp(t) * base + t**2 * base @ COV @ base) * COV)

    bases = np.stack([np.eye(3), np.diag([1.0, 1.0, 0.0]), np.ones((3, 3))])
    slopes = jax.vmap(lambda b: jax.jvp(lambda t: jax.grad(loss)(t, b), (0.0,), (1.0,)))
    first, second = jax.jit(slopes)(bases)
    np.testing.assert_allclose(first, (bases * COV).sum(axis=(1, 2)), rtol=100 * EPS)
    truth = ((bases + 2 * bases @ COV @ bases) * COV).sum(axis=(1, 2))
    np.testing.assert_allclose(second, truth, rtol=100 * EPS)


@pytest.mark.parametrize(
    ("spread", "words"),
    [
        ({"cov": [[1, 0.5], [0, 1]]}, "symmetric"),
        ({"cov": [[1, 2], [2, 1]]}, "semidefinite"),
        ({"cov": [[1e4, 0], [0, -1]]}, "semidefinite"),
        ({"cov": [[1, 0], [0, np.nan]]}, "finite"),
        ({"scale_tril": [[1, 1], [0, 1]]}, "lower triangular"),
    ],
)
def test_invalid_matrices_are_refused_and_flagged_when_traced(spread, words):
    with pytest.raises(ValueError, match=f"jaxint: .*{words}"):
        MultivariateNormal([0, 0], **spread)
    with pytest.raises(ValueError, match=f"jaxint: .*{words}"):
        jax.jit(lambda mean: MultivariateNormal(mean, **spread))(np.zeros(2))

    @jax.jit
    def holds(spread):
        rules = MultivariateNormal([0, 0], **spread).requirements()
        return [jnp.all(holds) for holds, rule in rules if words in rule]

    assert not all(holds(spread))


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match=r"jaxint: .*shape \(3,\)"):
        MultivariateNormal(MEAN, np.eye(2))
    with pytest.raises(TypeError, match=r"jaxint: .*either cov or scale_tril"):
        MultivariateNormal(MEAN)
    with pytest.raises(ValueError, match="jaxint: log_prob takes one draw"):
        MultivariateNormal(MEAN, COV).log_prob(np.zeros((5, 3)))
