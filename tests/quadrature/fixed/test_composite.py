import math
from fractions import Fraction
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special

import jaxint
from jaxint import Status
from jaxint.quadrature.fixed.grid import Index
from jaxint.quadrature.fixed.lattice import Lattice
from jaxint.quadrature.fixed.stencils import Rule, newton_cotes_weights
from tests.support import EPS, compilations, fails

# Each rule, with the highest degree that it integrates exactly.
RULES = {
    "left": (partial(jaxint.riemann, rule="left"), 0),
    "right": (partial(jaxint.riemann, rule="right"), 0),
    "midpoint": (jaxint.riemann, 1),
    "trapezoid": (jaxint.trapezoid, 1),
    "simpson": (jaxint.simpson, 3),
    "three eighths": (partial(jaxint.newton_cotes, degree=3), 3),
    "boole": (partial(jaxint.newton_cotes, degree=4), 5),
}
C = np.random.default_rng(0).uniform(0.15, 0.85, 40).astype(np.float32)


def bank(x):
    """Three smooth families on (0, 1), then a kink, a jump, two jumps and two singular ends."""
    c = jnp.asarray(C, x.dtype)
    smooth = [jnp.exp(5 * c * x), 1 / (1 + (5 * c * x) ** 2), jnp.cos(10 * c * x)]
    rough = [abs(x - c), x > c, (x > c / 2) & (x < c), x**c, jnp.where(x > 0, x ** (-c / 2), 0)]
    return jnp.stack(smooth + rough)


def truths():
    c = C.astype(float)
    smooth = [np.expm1(5 * c) / (5 * c), np.arctan(5 * c) / (5 * c), np.sin(10 * c) / (10 * c)]
    return np.stack([*smooth, c * c - c + 0.5, 1 - c, c / 2, 1 / (1 + c), 1 / (1 - c / 2)])


def misses(estimate, truth):
    return abs(np.asarray(estimate.value, np.result_type(truth, float)) - truth)


def assert_covers(estimate, truth, at_most=math.inf):
    assert np.all(estimate.ok)
    assert np.all(misses(estimate, truth) <= estimate.error), (estimate, truth)
    assert np.all(estimate.error <= at_most), estimate


@pytest.mark.parametrize("name", RULES)
def test_degree_of_exactness_and_order_of_convergence(name):
    rule, degree = RULES[name]
    powers, n, rate = np.arange(degree + 2), 9 if degree < 3 else 4, degree + 1.0

    def f(x):
        return jnp.append(jnp.cumprod(jnp.where(powers > 0, x, 1)), jnp.exp(rate * x))

    whole, lower, upper = (rule(f, a, b, n) for a, b in [(-1, 1), (-1, 0), (0, 1)])
    truth = np.append((1 + (-1) ** powers) / (powers + 1), 2 * math.sinh(rate) / rate)
    assert_covers(whole, truth)
    coarse, fine = misses(whole, truth), abs(lower.value + upper.value - truth)
    assert np.all(coarse[:-2] < 4 * EPS)
    assert coarse[-2] > 20 * EPS
    assert whole.error[-2] < 3 * coarse[-2] + 100 * EPS
    assert math.log2(coarse[-1] / fine[-1]) == pytest.approx(degree + 1, abs=0.4)


def test_weights_are_the_textbook_ones():
    assert newton_cotes_weights(4) == tuple(Fraction(2 * w, 45) for w in (7, 32, 12, 32, 7))
    weights, _ = integrate.newton_cotes(13)
    np.testing.assert_allclose(np.array(newton_cotes_weights(13), float), weights, rtol=1e-13)


@pytest.mark.parametrize(
    ("name", "n"), [("midpoint", 1), ("left", 3), ("trapezoid", 33), ("simpson", 1025)]
)
def test_error_covers_smooth_and_rough_functions(name, n):
    est = RULES[name][0](bank, 0, 1, n)
    rows = slice(3) if n < 9 else slice(None)
    miss, error = misses(est, truths())[rows], np.asarray(est.error)[rows]
    assert np.all(miss <= error)
    assert np.all(np.median(error / np.maximum(miss, 4 * EPS), 1) < 120)


def test_error_includes_the_rounding_of_huge_weights():
    est = jaxint.newton_cotes(jnp.exp, 0, 1, 2, degree=20)
    assert_covers(est, math.e - 1)
    assert est.error > 500 * EPS


@pytest.mark.parametrize(("name", "panels"), [("midpoint", 7), ("simpson", 700)])
def test_any_partition(name, panels):
    est = RULES[name][0](bank, partition=np.linspace(0, 1, panels + 1) ** 1.5)
    assert_covers(est, truths())
    assert np.all(est.error[0] < 20 * misses(est, truths())[0] + 300 * EPS)


def test_partition_is_differentiable_in_its_edges_and_skips_empty_panels():
    def total(edges):
        return jaxint.riemann(jnp.log, partition=edges, rule="right").value

    value, slopes = jax.jit(jax.value_and_grad(total))(jnp.array([0.0, 0.0, 2.0, 3.0]))
    assert value == pytest.approx(2 * math.log(2) + math.log(3), rel=8 * EPS)
    expected = [0, -math.log(2), 1 + math.log(2 / 3), math.log(3) + 1 / 3]
    np.testing.assert_allclose(slopes, expected, atol=8 * EPS)


@pytest.mark.parametrize("n", [(9, 40, 30), (2100, 9)])
def test_boxes_match_the_product_of_their_axes(n):
    rates = np.arange(1.0, len(n) + 1)
    est = jaxint.trapezoid(lambda x: jnp.exp(jnp.sum(rates * x)), 0, [1] * len(n), n)
    axes = [np.linspace(0, 1, k + 1) for k in n]
    exact = math.prod(np.trapezoid(np.exp(r * x), x) for r, x in zip(rates, axes, strict=True))
    truth = np.prod(np.expm1(rates) / rates)
    assert est.value == pytest.approx(exact, rel=16 * EPS)
    assert_covers(est, truth, at_most=3 * abs(exact - truth))
    assert est.evals == math.prod(k + 1 for k in n)


def test_any_result_and_any_direction():
    def f(x):
        return {"wave": jnp.exp(1j * x), "flag": x > -9, "count": 3}

    for a, b in [(0, 2), (np.float64(2), 0.0), (1, 1)]:
        est = jaxint.simpson(f, a, b, 10)
        truth = {
            "wave": (np.exp(1j * b) - np.exp(1j * a)) / 1j,
            "flag": b - a,
            "count": 3 * (b - a),
        }
        for name, exact in truth.items():
            assert abs(est.value[name] - exact) <= est.error[name] <= 1e-4 * abs(b - a)
    assert (est.dof, est.replicates, est.method) == (None, None, "Simpson's rule, 21 points")


def test_plain_calls_reuse_their_program_and_are_never_stale():
    def run(t):
        return jaxint.riemann(lambda x, s: s * t * x, 0, t, 10, args=(t + 1,)).value

    run(1.5)
    with compilations() as seen:
        assert float(run(2.0)) == pytest.approx(12, rel=8 * EPS)
    assert not seen


def test_derivatives_are_those_of_the_formula():
    def ours(p):
        rule = partial(jaxint.newton_cotes, degree=3)
        return rule(lambda x, s: jnp.sin(s * x) * p[0], p[1], p[2], 700, args=(p[3],)).value

    def truth(p):
        return p[0] * (jnp.cos(p[3] * p[1]) - jnp.cos(p[3] * p[2])) / p[3]

    def slopes(f):
        p, way = jnp.array([1.5, 0.25, 2.0, 0.75]), jnp.array([1.0, -2.0, 3.0, 0.5])
        return jax.jit(lambda p: jax.jvp(jax.grad(f), (p,), (way,)))(p)

    np.testing.assert_allclose(slopes(ours), slopes(truth), atol=max(200 * EPS, 1e-11))


def test_gradient_at_an_empty_range_and_beside_an_infinite_slope():
    def total(p):
        return jaxint.trapezoid(lambda x: p[0] * jnp.sqrt(x) / p[1], 0, p[2], 8).value

    slopes = jax.jit(jax.vmap(jax.grad(total)))(jnp.array([[1.0, 1.0, 4.0], [1.0, 0.0, 0.0]]))
    value = np.trapezoid(np.sqrt(np.linspace(0, 4, 9)), dx=0.5)
    assert slopes[0, 2] == pytest.approx(1.5 * value / 4, rel=8 * EPS)
    assert np.all(slopes[1] == 0)


def test_nested_in_a_scan():
    def inner(x, t):
        return jaxint.simpson(lambda y: t * x * y, 0, x, 4, throw=False).value

    def step(_, t):
        return None, jaxint.simpson(inner, 0, 2, 4, args=(t,), throw=False).value

    totals = jax.jit(lambda ts: jax.lax.scan(step, None, ts)[1])(jnp.array([1.0, 3.0]))
    np.testing.assert_allclose(totals, [2, 6], rtol=8 * EPS)


def test_a_nan_raises_with_its_place():
    with pytest.raises(jaxint.IntegrationError, match=r"trapezoid got nan .* x = 0\.75\. .*quad"):
        jaxint.trapezoid(lambda x: 1 / (x - 0.75), 0, 1, 8)
    total = jax.jit(jax.grad(lambda a: jaxint.trapezoid(jnp.log, a, 1, 8).value))
    with fails("got nan or inf from f at x = -1"):
        total(-1.0).block_until_ready()


def test_bad_lanes_leave_the_others_alone():
    def run(a):
        est = jaxint.riemann(jnp.log, a, 2, 10, throw=False)
        return est.value, est.status

    program = jax.jit(jax.vmap(jax.value_and_grad(run, has_aux=True)))
    limits = jnp.array([1, -1, -jnp.inf])
    (values, statuses), slopes = program(limits)
    assert list(statuses) == [Status.OK, Status.NOT_FINITE, Status.INVALID_PARAMETER]
    assert np.isnan([values, slopes]).tolist() == [[False, True, True]] * 2
    assert "callback" not in program.lower(limits).as_text()


def test_memory_is_flat_under_grad():
    def run(t):
        est = jaxint.riemann(lambda x: t * x[0] * x[1], [0, 0], t, (2**32 + 1, 9), throw=False)
        assert est.evals == 9 * (2**32 + 1)
        return est.value, est.error

    program = jax.jit(jax.value_and_grad(run, has_aux=True)).lower(1.0).compile()
    assert program.memory_analysis().temp_size_in_bytes < 30e6


def test_nodes_far_along_a_long_axis_are_in_place_and_off_the_ends():
    n = 2**33 + 3
    axis = Lattice(jnp.asarray(0.0), jnp.asarray(1.0), Rule("", offset=Fraction(1, 2)), n)
    strips, offsets = np.uint32([[0], [2**22 + 1], [2**23]]), np.uint32([[0, 2, 3]])
    nodes = jax.jit(lambda axis: axis.at(Index(strips, 1024, offsets)))(axis)
    index = strips * 1024.0 + offsets
    np.testing.assert_allclose(nodes.points[0], np.minimum(index + 0.5, n - 0.5) / n, rtol=2 * EPS)
    assert np.all(np.asarray(nodes.points) < 1)
    assert np.array_equal(nodes.weights > 0, index < n)


def test_a_long_sum_keeps_its_precision():
    est = jaxint.riemann(lambda x: jnp.exp(-x * x), 0, 1, 2**24 + 3)
    assert_covers(est, math.sqrt(math.pi) * special.erf(1) / 2, at_most=20 * EPS)


@pytest.mark.parametrize(
    ("arguments", "options", "kind", "words"),
    [
        ((0, math.inf, 4), {}, ValueError, "quad"),
        ((0, 1, 0), {}, ValueError, "positive int"),
        ((0, 1, 2.5), {}, ValueError, "positive int"),
        ((0, 1), {}, TypeError, "partition"),
        ((0, 1, 4), {"partition": [0, 1]}, TypeError, "partition"),
        (([0, 0], [1, 1, 1], 4), {}, ValueError, "one length"),
        (([0, 0], 1, (4, 4, 4)), {}, ValueError, "each axis"),
        (([0] * 9, 1, 1000), {}, ValueError, "monte_carlo"),
        (("0", 1, 4), {}, TypeError, "real number"),
        ((0, 1, 4), {"rule": "upper"}, ValueError, "one of"),
        ((), {"partition": [0, 2, 1]}, ValueError, "order"),
        ((), {"partition": [0]}, ValueError, "two or more"),
        ((0, 1, 4), {"degree": 21}, ValueError, "limit of 20"),
    ],
)
def test_bad_input_is_refused_at_once(arguments, options, kind, words):
    rule = jaxint.newton_cotes if "degree" in options else jaxint.riemann
    with pytest.raises(kind, match=f"^jaxint: .*{words}"):
        rule(jnp.sum, *arguments, **options)
