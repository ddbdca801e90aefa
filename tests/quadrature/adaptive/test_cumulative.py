import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxint import cumulative_quad
from tests.support import IS_DOUBLE, RTOL, assert_covers, fails, in_double, in_single


def test_limits_in_any_shape_and_order_on_both_sides():
    xs = np.random.default_rng(0).uniform(-3, 9, (40, 50)).astype(np.float32)
    xs[0, :3] = 1, xs[1, 1], 9
    estimate = cumulative_quad(lambda x: jnp.array([jnp.cos(x), 1.0]), 1, xs)
    xs = xs.astype(float)
    assert_covers(
        estimate, np.stack([2 * np.cos((xs + 1) / 2) * np.sin((xs - 1) / 2), xs - 1], -1), mass=10
    )
    assert estimate.evals < (20 if IS_DOUBLE else 1000) * xs.size


@in_single
def test_a_singular_start_a_jump_on_a_limit_and_a_nan():
    def integrals(t, xs):
        return cumulative_quad(lambda x: jnp.where(x < t, 1, 2) / jnp.sqrt(x), 0, xs).value

    xs = np.array([0.16, 0.25, 1.0])
    by_jump, by_limits = jax.jacfwd(integrals, (0, 1))(0.25, xs)
    np.testing.assert_allclose(by_jump[::2], [0, -2], 10 * RTOL)
    np.testing.assert_allclose(by_limits[::2], [[2.5, 0, 0], [0, 0, 2]], 10 * RTOL)
    with fails("cumulative_quad got NaN"):
        jax.block_until_ready(jax.jacfwd(integrals, (0, 1))(0.25, xs - 0.2))


@in_double
def test_logs_span_more_than_floats_do():
    xs = np.array([-60.0, 0.0, 4.0])
    estimate = cumulative_quad(lambda x: -x * x / 2, -np.inf, xs, log=True)
    truth = special.log_ndtr(xs) + np.log(2 * np.pi) / 2
    np.testing.assert_allclose(estimate.value, truth, 10 * RTOL)
