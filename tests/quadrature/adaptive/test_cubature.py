import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxint import cubature
from tests.support import IS_DOUBLE, assert_covers, fails, in_single

RTOL, INF = 1e-6 if IS_DOUBLE else 1e-4, math.inf


def shapes(x, bell, centre, width, power, edge):
    peak = jnp.exp(-jnp.sum(((x - centre) / width) ** 2))
    return jnp.where(bell > 0, peak, jnp.sum(x) ** power * (x[0] > edge))


def integral(low, high, bell=0, centre=0, width=1, power=0, edge=-9):
    return cubature(shapes, low, high, args=tuple(map(float, (bell, centre, width, power, edge))))


@pytest.mark.parametrize(
    ("low", "high", "parts", "truth"),
    [
        ([0, 0, 0], [1, 1, -2], {}, -2),
        ([0, 0, 1], [1, 1, 1], {}, 0),
        ([0, 0, 0], 1, {"edge": 2**-10}, 1 - 2**-10),
        ([0, 0, 0], 1, {"power": -1}, 4.5 * math.log(3) - 6 * math.log(2)),
        ([0, 0, 0], 1, {"bell": 1, "centre": 0.3, "width": 2**-8}, math.pi**1.5 * 2**-24),
        ([-INF] * 3, INF, {"bell": 1, "centre": 60}, math.pi**1.5),
        ([-1e4] * 3, [0, INF, 1e5], {"bell": 1}, math.pi**1.5 / 2),
    ],
)
def test_boxes_meet_the_tolerance(low, high, parts, truth):
    assert_covers(integral(low, high, **parts), truth, rtol=RTOL)


@pytest.mark.parametrize(
    ("parts", "words"), [({"power": 0.5}, "NaN or infinity"), ({"edge": 2}, "zero at all")]
)
def test_no_answer_raises(parts, words):
    with fails(f"cubature .*{words}"):
        integral([-1, 0, 0], 1, **parts)


def test_six_dimensions():
    rates = np.arange(1, 7) / 2
    estimate = cubature(lambda x: jnp.cos(x @ rates), np.zeros(6), 1)
    truth = np.prod((np.exp(1j * rates) - 1) / (1j * rates)).real
    assert_covers(estimate, truth, rtol=RTOL)


def test_derivatives_in_parameters_and_faces():
    def volume(t):
        return cubature(lambda x: jnp.exp(t * x.sum()), [0, 0], t).value

    e = math.e
    assert jax.grad(volume)(1.0) == pytest.approx(2 * (e - 1) * (e + 1), RTOL)


@in_single
def test_moving_jumps_in_a_box():
    def f(x, t):
        return jnp.exp(x[2]) * (x[0] < t) * (x[1] > t * t) + (x[0] < 0.5)

    slope = jax.grad(lambda t: cubature(f, [0, 0, 0], 1, args=(t,)).value)(0.5)
    assert slope == pytest.approx((math.e - 1) / 4, 1e-3)


@in_single
def test_a_curved_edge_in_the_plane():
    disc = cubature(lambda x: (x[0] - 0.2) ** 2 + x[1] ** 2 <= 1, [-2, -2], [2, 2])
    assert_covers(disc, math.pi, rtol=RTOL)
