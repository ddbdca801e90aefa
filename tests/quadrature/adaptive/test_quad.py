"""Compiling is the cost here, so a few integrands with many parameters stand for many families."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

import jaxint
from jaxint import Status, quad
from tests.support import (
    EPS,
    IS_DOUBLE,
    RTOL,
    assert_covers,
    compilations,
    fails,
    in_double,
    in_single,
)

INF, ROOT_PI = math.inf, math.sqrt(math.pi)


def terms(x, base, height, centre, width, scale, pole, power, step, edge):
    return (
        base
        + height * jnp.exp(-(((x - centre) / width) ** 2))
        + jnp.where(scale == 0, 0, scale * jnp.abs(x - pole) ** power)
        + jnp.where(x > edge, step, 0)
    )


def mixed(a, b, peak=(0, 0, 1), power=(0, 0, 1), step=(0, 0), base=0, **options):
    """Integrate a constant, a bell, a power of a distance and a step."""
    return quad(terms, a, b, args=tuple(map(float, (base, *peak, *power, *step))), **options)


def rounded(low, high):
    return st.floats(low, high).map(lambda x: float(np.float32(x)))


@pytest.mark.parametrize(
    ("a", "b", "parts", "truth"),
    [
        (-10, 10, {"base": 2}, 40),
        (3, 3, {"power": (1, 3, -0.5)}, 0),
        (INF, 0, {"peak": (1, 0, 1)}, -ROOT_PI / 2),
        (-INF, INF, {"peak": (1, 900, 1)}, ROOT_PI),
        (-1e6, 3e6, {"peak": (1, 7, 1), "base": 1e-9}, ROOT_PI + 4e-3),
        (0, INF, {"peak": (1e-15, 0, 1e-12)}, 1e-27 * ROOT_PI / 2),
        (4, 0, {"power": (1, 0, -0.5)}, -4),
        (0, 1, {"power": (1, 0, -0.95)}, 20),
        (0, 1, {"power": (1, 1, -0.75)}, 4),
        (0, 1, {"power": (1, 0.25, -0.5)}, 1 + math.sqrt(3)),
        (0, 1, {"power": (1, -1e-9, -0.5)}, 2 * (math.sqrt(1 + 1e-9) - math.sqrt(1e-9))),
        (1, INF, {"power": (1, 0, -1.125)}, 8),
        (0, 1, {"power": (1, 0.5 - 2**-10, 1)}, 0.25 + 2**-20),
        (0, 1, {"step": (1, 1 - 2**-12), "base": 1}, 1 + 2**-12),
        (0, 1, {"power": (1, 0, -0.5), "base": -2}, 0),
    ],
)
def test_hard_integrals_meet_the_tolerance(a, b, parts, truth):
    assert_covers(mixed(a, b, **parts), truth, mass=1)


@given(rounded(0, 1), rounded(-9 if IS_DOUBLE else -3.5, 0))
def test_a_peak_is_found_wherever_and_however_narrow(centre, digits):
    width = float(np.float32(10**digits))
    inside = special.erf((1 - centre) / width) + special.erf(centre / width)
    estimate = mixed(0, 1, peak=(1 / width, centre, width), base=1)
    assert_covers(estimate, 1 + ROOT_PI / 2 * inside)


@given(rounded(-3, 3), rounded(-2, 2), rounded(-0.7, 2))
def test_integrals_add_over_a_split_and_are_linear(split, weight, power):
    parts = {"peak": (1, 0.3, 0.1), "power": (weight, 0.5, power), "atol": 1e-30}
    whole, left, right = (mixed(*span, **parts) for span in ((-1, 2), (-1, split), (split, 2)))
    assert abs(left.value + right.value - whole.value) <= left.error + right.error + whole.error
    bell, pole = mixed(-1, 2, peak=parts["peak"]), mixed(-1, 2, power=(1, 0.5, power))
    slack = whole.error + bell.error + abs(weight) * pole.error
    assert abs(bell.value + weight * pole.value - whole.value) <= slack


@given(rounded(0.01, 100), rounded(-5, 5))
def test_a_change_of_variable_changes_nothing(stretch, shift):
    plain = mixed(0, INF, peak=(1, 2, 0.5))
    moved = mixed(shift * stretch, INF, peak=(1 / stretch, (2 + shift) * stretch, 0.5 * stretch))
    assert abs(plain.value - moved.value) <= plain.error + moved.error + 8 * EPS


@pytest.mark.parametrize(
    ("a", "b", "parts", "words"),
    [
        (0, 1, {"power": (1, 0, -1.5), "base": 1000}, "diverges at x = 0"),
        (0, 1, {"power": (1, 1, -1)}, "diverges at x = 1"),
        (0, 1, {"power": (1, 0.375, -1)}, "diverges at x = 0.375"),
        (1, INF, {"power": (1, 0, -1)}, "diverges at x = inf"),
        (0, INF, {"peak": (1, 0, 1), "base": 1e-15}, "diverges at x = inf"),
        (0, 1, {"step": (math.nan, 0.9)}, "NaN or infinity from f near x = 0.9"),
        (0, 1, {}, "zero at all"),
        (0, math.nan, {"base": 1}, "must not be NaN"),
        (0, 1, {"power": (1, 0.3, 0.5), "max_evals": 100}, "missed its tolerance.*max_evals"),
    ],
)
def test_no_answer_raises_with_the_place(a, b, parts, words):
    with pytest.raises(jaxint.IntegrationError, match=f"jaxint: quad .*{words}"):
        mixed(a, b, **parts)


def test_without_throwing_a_missed_tolerance_keeps_its_value():
    short = mixed(0, 1, power=(1, 0, 0.5), max_evals=100, rtol=0, throw=False)
    assert short.status == Status.TOLERANCE_NOT_MET
    assert abs(short.value - 2 / 3) <= short.error < 1e-2
    divergent = mixed(0, 1, power=(1, 0, -1), throw=False)
    assert divergent.status == Status.DIVERGENT
    assert np.isnan(divergent.value)
    assert mixed(0, 1, atol=1e-300).value == 0


def test_new_numbers_reuse_the_program_and_never_go_stale():
    def integral(rate, high):
        return quad(lambda x: jnp.exp(rate * x), 0, high).value

    integral(1.0, 1)
    with compilations() as seen:
        assert integral(2.0, np.float32(0.5)) == pytest.approx(math.expm1(1) / 2, RTOL)
    assert not seen


def unreadable(x, kind, c, a):
    """The barrier hides every landmark, so these rest on the nodes alone."""
    y = jax.lax.optimization_barrier(x) - c
    e = jnp.exp(-y)
    choices = jnp.abs(y) ** a, jnp.exp(-((y / a) ** 2)), jnp.floor(a * y), e / (1 + e) ** 2
    return jnp.choose(kind, [*choices, y**a, x**a / (jnp.exp(x) - 1)], mode="clip")


def test_lanes_of_every_difficulty_leave_each_other_alone():
    spots = np.random.default_rng(0).uniform(0.05, 0.95, 20).astype(np.float32).tolist()
    rows = [(0, 1, 0, c, -0.5, 2 * (c**0.5 + (1 - c) ** 0.5)) for c in spots]
    rows += [(0, 1, 0, c, 1, (c * c + (1 - c) ** 2) / 2) for c in spots]
    rows += [(0, 1, 1, c, 2e-3, 2e-3 * ROOT_PI) for c in spots]
    rows += [(-INF, INF, 1, 900 * c, 20 * c, 20 * c * ROOT_PI) for c in spots]
    rows += [(0, 1, 2, 0, 7.5, 24.5 / 7.5), (-INF, INF, 3, 0, 0, 1), (0, 1, 0, -1, 2, 7 / 3)]
    rows += [(0, INF, 5, 0, 0.5, special.gamma(1.5) * special.zeta(1.5))]
    rows += [(0, 1, 0, 0.3, -1, Status.DIVERGENT), (0, 1, 4, 0.3, 0.5, Status.NOT_FINITE)]
    *columns, truths = np.array(rows).T

    def one(a, b, kind, *args):
        return quad(unreadable, a, b, args=(kind.astype(int), *args), throw=False)

    lanes = jax.vmap(one)(*map(jnp.asarray, columns))
    assert_covers(jax.tree.map(lambda x: x[:-2], lanes), truths[:-2])
    assert lanes.status[-2:].tolist() == truths[-2:].tolist()
    assert lanes.evals[-4] < 40 < 1000 < lanes.evals.max()


@in_double
def test_oscillating_tails_converge_only_if_their_waves_shrink():
    def tail(rate, offset, power, **options):
        return quad(lambda x: (offset - jnp.cos(rate * x)) * x**power, 0, INF, **options)

    assert_covers(tail(3.0, 0.0, -0.5), -math.sqrt(math.pi / 6), mass=10)
    assert_covers(
        tail(0.02, 0.0, -0.25), -special.gamma(0.75) * math.sin(math.pi / 8) / 0.02**0.75, mass=100
    )
    for offset, power in ((0.0, 0.0), (1.0, -0.75)):
        with fails("diverges at x = inf"):
            tail(1.0, offset, power, max_evals=4 * 10**5)


@in_single
def test_a_staircase_that_starts_at_zero_is_not_taken_for_dead():
    estimate = quad(lambda x: jnp.floor(x) * jnp.exp(-x / 8), 0, INF, max_evals=10**6)
    assert_covers(estimate, 8 / math.expm1(1 / 8))


@in_single
def test_mass_lost_to_cancellation_is_in_the_error():
    estimate = quad(lambda x: (1 - jnp.cos(x)) / x**2, 0, 1, throw=False)
    assert estimate.status == Status.TOLERANCE_NOT_MET
    assert abs(estimate.value - (special.sici(1)[0] - 1 + math.cos(1))) <= estimate.error


def test_each_element_of_a_pytree_meets_its_own_tolerance():
    def f(x):
        return {"wave": jnp.exp(40j * x), "rest": (jnp.array([1e-20 * jnp.log(x), x]), x > 0.25)}

    estimate = quad(f, 0, 1, points=[0.5])
    truth = {"wave": (np.exp(40j) - 1) / 40j, "rest": (np.array([-1e-20, 0.5]), 0.75)}
    assert_covers(estimate, truth, mass=1)
    assert estimate.error["rest"][0][0] < 1e-20 * RTOL
    assert (
        estimate.interval()[1]["rest"][1] == estimate.value["rest"][1] + estimate.error["rest"][1]
    )


def test_logs_never_overflow():
    def log_gamma(shape):
        return quad(lambda x: (shape - 1) * jnp.log(x) - x, 0, INF, log=True)

    for shape in (2.5, 5000.0):
        estimate = log_gamma(shape)
        assert abs(estimate.value - special.gammaln(shape)) <= estimate.error + EPS * estimate.value
        assert estimate.error < RTOL + 16 * EPS * estimate.value


@in_double
def test_an_inner_integral_may_fail_at_a_point_that_does_not_count():
    def inner(x):
        return quad(lambda y: 1 / (x + y), 0, 1).value

    assert_covers(quad(inner, 0, 1), 2 * math.log(2))


@in_single
def test_memory_stays_small_under_vmap():
    def extra(lanes):
        batch = jax.jit(jax.vmap(lambda t: quad(lambda x: x**t, 0, 1, throw=False).value))
        return batch.lower(np.ones(lanes))

    lowered = extra(10**6)
    assert "callback" not in lowered.as_text()
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 200 * 10**6


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: quad(jnp.exp, [0, 0], 1), ValueError, "cubature"),
        (lambda: quad(jnp.exp, 0, 1j), TypeError, "real"),
        (lambda: quad(1.0, 0, 1), TypeError, "function"),
        (lambda: quad(jnp.exp, 0, 1, rtol=-1), ValueError, "rtol"),
        (lambda: quad(jnp.exp, 0, 1, max_evals=0), ValueError, "max_evals"),
        (lambda: quad(lambda x: 1j * x, 0, 1, log=True), TypeError, "complex"),
        (lambda: jaxint.cumulative_quad(jnp.exp, 0, []), ValueError, "empty"),
        (lambda: jaxint.cubature(jnp.sum, [0] * 9, 1), ValueError, "vegas or monte_carlo"),
        (lambda: jaxint.cubature(jnp.sum, [0, 0], [1, 1, 1]), ValueError, "one length"),
    ],
)
def test_bad_input_is_refused_at_once(call, error, words):
    with pytest.raises(error, match=f"jaxint: .*{words}"):
        call()
