"""The closed-form distributions, and pytrees and samplers as distributions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxint
from jaxint.distributions.gaussian import normal_quantile
from tests.support import EPS, IS_DOUBLE, KEY, assert_holds

LAWS = [
    (jaxint.Uniform(-1, 3), stats.uniform(-1, 4)),
    (jaxint.Normal(1, 2), stats.norm(1, 2)),
    (jaxint.LogNormal(0.5, 0.7), stats.lognorm(0.7, scale=np.exp(0.5))),
    (jaxint.Cauchy(1, 2), stats.cauchy(1, 2)),
    (jaxint.Exponential(3), stats.expon(scale=1 / 3)),
]


def test_the_normal_quantile_is_right_to_the_smallest_float():
    tails = jnp.asarray(np.geomspace(1e-300 if IS_DOUBLE else 1e-37, 0.5, 5000))
    exact = stats.norm.ppf(np.asarray(tails, float))
    np.testing.assert_allclose(normal_quantile(tails), exact, rtol=8 * EPS)
    np.testing.assert_allclose(normal_quantile(-tails), -exact, rtol=8 * EPS)


@pytest.mark.parametrize(("dist", "law"), LAWS)
def test_both_tails_and_the_density_match_scipy(dist, law):
    small = jnp.asarray(np.geomspace(2.0**-33, 0.5, 60))
    draw = jax.jit(jax.vmap(lambda tail: dist.transform(tail[None], None)))
    for tails, exact in ((small, law.ppf), (-small, law.isf)):
        wanted = exact(np.asarray(small, float))
        np.testing.assert_allclose(
            draw(tails), wanted, rtol=40 * EPS, atol=8 * EPS * (wanted.min() < 0)
        )
    x = np.array([-2.0, 0.25, 2.5, 40.0])
    np.testing.assert_allclose(jax.vmap(dist.log_prob)(x), law.logpdf(x), rtol=20 * EPS)
    assert dist.from_uniform(0.75) == pytest.approx(law.ppf(0.75))


def test_a_uniform_draw_never_lands_on_an_end():
    dist = jaxint.Uniform(1000, 1001)
    ends = dist.from_uniform(1e-30), dist.transform(jnp.array([-1e-30]), None)
    assert 1000 < ends[0] < ends[1] < 1001


def test_bad_parameters_are_refused_at_once():
    with pytest.raises(ValueError, match="jaxint: Normal's scale must be positive"):
        jaxint.Normal(0, [1, -1])
    with pytest.raises(ValueError, match=r"jaxint: .*must broadcast"):
        jaxint.Normal([0, 0], [1, 1, 1])
    with pytest.raises(TypeError, match=r"jaxint: .*real number"):
        jaxint.Exponential("fast")


def test_a_pytree_is_a_joint_distribution_and_keys_drive_simulators():
    dist = {"x": jaxint.Normal([1, 2], 1), "noise": (jaxint.Key(), jaxint.Key())}

    def f(draw):
        first, second = (jax.random.normal(key) for key in draw["noise"])
        return draw["x"].prod(), first * second, first**2

    result = jaxint.monte_carlo(KEY, f, dist, 2**14)
    assert_holds(result, (2.0, 0.0, 1.0), at_most=0.03)
    assert "Sobol" in result.method


def test_samplers_and_objects_with_methods_work_as_they_are():
    class Doubled:
        dimension = 1

        def from_uniform(self, u):
            return 2 * u[0]

        def log_prob(self, x):
            return jnp.log(0.5)

    class Seeded:
        def sample(self, *, seed):
            return jax.random.exponential(seed)

    assert_holds(jaxint.monte_carlo(KEY, jnp.square, jax.random.normal, 4096), 1.0, 0.03)
    assert_holds(jaxint.monte_carlo(KEY, jnp.square, Seeded(), 2**14), 2.0, 0.1)
    assert_holds(
        jaxint.importance(KEY, lambda x: x, lambda x: jnp.log(x), Doubled(), 4096), 4 / 3, 0.002
    )
    with pytest.raises(TypeError, match="jaxint: a bare sampler has no density"):
        jaxint.importance(KEY, None, lambda x: -(x**2), jax.random.normal, 64)
