import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

from jaxint import quad
from tests.support import RTOL, fails, in_double, in_single


def close(truth):
    return pytest.approx(truth, rel=10 * RTOL)


def test_limits_and_closures_to_second_order():
    def integral(p):
        return quad(lambda x: jnp.exp(p[0] * x), p[1], p[2]).value

    e = math.e
    hessian = jax.hessian(integral)(jnp.array([1.0, 0.0, 1.0]))
    np.testing.assert_allclose(hessian, [[e - 2, 0, e], [0, -1, 0], [e, 0, e]], atol=RTOL)


def test_a_limit_on_an_empty_range_or_a_removable_singularity():
    slope = jax.grad(lambda t: quad(lambda x: jnp.sin(x) / x, 0, t).value)
    assert slope(0.0) == close(1)
    assert slope(2.0) == close(math.sin(2) / 2)


def test_a_derivative_has_its_own_error_control():
    def slope(t, rate, power, **options):
        def integral(t):
            return quad(lambda x: 1000 + t * jnp.cos(rate * x) * x**power, 0, 1, **options).value

        return float(jax.grad(integral)(t))

    assert slope(1e-12, 30.0, 0.0) == close(math.sin(30) / 30)
    assert slope(0.0, 0.0, -0.75) == close(4)
    with fails("derivative .* diverges there"):
        slope(0.0, 0.0, -1.0)
    assert np.isnan(slope(0.0, 0.0, -1.0, throw=False))


def test_moving_jumps_under_jit_and_vmap():
    def integral(t, base, rate):
        def f(x):
            return base + jnp.where(jnp.sin(x) > t, x, 0) + jnp.floor(rate * t * x)

        return quad(f, 0, 3).value

    t, base, rate = np.array([[0.5, 0, 0], [0.5, 1e4, 0], [0.1, 0, 0], [2, 0, 1.25]]).T
    slopes = jax.jit(jax.vmap(jax.grad(integral)))(t, base, rate)
    band = -math.pi / math.sqrt(0.75)
    truths = [band, band, -math.asin(0.1) / math.sqrt(0.99), 28 / 5]
    np.testing.assert_allclose(slopes, truths, rtol=100 * RTOL)


@in_single
def test_an_options_gamma_is_the_density_at_its_strike():
    def price(strike):
        return quad(lambda x: jnp.maximum(x - strike, 0) * jnp.exp(-x), 0, jnp.inf).value

    assert jax.grad(jax.grad(price))(0.4) == close(math.exp(-0.4))


@in_double
def test_a_jump_that_cannot_be_followed_is_refused():
    def hidden(t, height):
        def f(x):
            return jax.lax.fori_loop(0, 1, lambda _, y: jnp.where(y > t, y, height * t), x)

        return quad(f, 0, 1).value

    assert jax.grad(hidden)(0.3, 1.0) == pytest.approx(0.3, 100 * RTOL)
    with fails("moving jump that cannot be followed"):
        float(jax.grad(hidden)(0.3, 2.0))


@in_double
def test_many_parameters_take_one_integral_in_either_mode():
    rates = np.linspace(0.5, 2, 300)

    def integrals(rates):
        return quad(lambda x: jnp.exp(-rates * x), 0, 1).value

    truth = -special.gammainc(2, rates) / rates**2
    np.testing.assert_allclose(jax.grad(lambda r: integrals(r).sum())(rates), truth, RTOL)
    np.testing.assert_allclose(jax.jvp(integrals, (rates,), (rates,))[1], rates * truth, RTOL)


def test_a_jump_at_the_same_place_as_another_switch():
    slope = jax.grad(lambda t: quad(lambda x: jnp.exp(-(x**2)) * (x > t), -1, 2).value)(0.0)
    assert slope == pytest.approx(-1, 10 * RTOL)
