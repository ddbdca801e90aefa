"""The generator, the sums, the batch-last evaluator and the printed estimate."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxint.core.batching import in_chunks
from jaxint.core.block_sum import block_sum
from jaxint.core.estimate import student_reach, with_error
from jaxint.core.splitmix import splitmix
from jaxint.core.sums import Compensated
from jaxint.core.vectorize import over_last_axes
from tests.support import EPS


def test_splitmix_matches_its_definition_bit_for_bit():
    def reference(seed, index):
        z = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    assert reference(1234567, 0) == 6457827717110365317  # the algorithm's usual test vector
    seed, counters = 0xFEDCBA9876543210, [0, 1, 2**31, 2**32 - 1]
    halves = np.uint32(seed >> 32), np.uint32(seed % 2**32)
    for run in (splitmix, jax.jit(jax.vmap(splitmix, (None, 0)))):
        words = zip(*run(halves, np.array(counters, np.uint32)), strict=True)
        assert [int(a) << 32 | int(b) for a, b in words] == [reference(seed, i) for i in counters]


def test_a_compensated_sum_keeps_terms_that_rounding_would_drop():
    start = Compensated.zeros((), np.float32).plus(jnp.float32(2**24))
    total = jax.lax.fori_loop(0, 10**6, lambda _, s: s.plus(jnp.float32(0.1)), start)
    assert float(total.value) == pytest.approx(2**24 + 1e5, abs=2)


def test_a_block_sum_has_the_derivatives_of_the_plain_sum():
    length = 5000

    def terms(theta, index):
        return jnp.where(
            index < length, jnp.sin(theta[0] * index / length) * theta[1] ** 2, 0
        ).sum()

    def streamed(theta):
        def block(theta, start, width):
            return terms(theta, start + jnp.arange(width, dtype=np.uint32))

        return block_sum(block, theta, theta[0], length, footprint=2**16)

    thetas = jnp.array([[0.3, 1.5], [2.0, -1.0]])
    for transform in (
        lambda f: f,
        jax.grad,
        jax.jacfwd,
        jax.hessian,
        lambda f: jax.jacrev(jax.grad(f)),
    ):
        expected = jax.vmap(transform(lambda theta: terms(theta, jnp.arange(length))))(thetas)
        np.testing.assert_allclose(
            jax.jit(jax.vmap(transform(streamed)))(thetas), expected, rtol=2e-5
        )


def test_chunked_lanes_agree_with_vmap():
    def f(x, y):
        return {"sum": x.sum() * y, "fixed": y}

    x, y = jnp.arange(42.0).reshape(7, 2, 3), jnp.array(2.0)
    nested = [jax.vmap(jax.vmap(g, (0, None)), (0, None))(x, y) for g in (f, in_chunks(f, 10**5))]
    jax.tree.map(np.testing.assert_array_equal, *nested)


MATRIX = np.arange(12.0).reshape(4, 3) / 10


@pytest.mark.parametrize("differentiable", [False, True])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: jnp.sum(x * np.arange(3.0)) + x.prod() - x.max() * x.min(),
        lambda x: jnp.outer(x, x).sum(0) + x[0] + jnp.outer(x, x**2).reshape(9)[3:6],
        lambda x: jax.nn.log_sigmoid(jnp.dot(MATRIX, x, precision="highest")),
        lambda x: jnp.concatenate([x, jnp.ones(2), jnp.cumsum(x)])[::-1],
        lambda x: jnp.where(x[0] > 0, x, 1.0) * (jnp.all(x > -1) | jnp.any(x > 1)),
        lambda x: jax.lax.scan(lambda c, v: (c * v + 1, c), 1.0, jnp.sort(x))[1][jnp.argmax(x)],
        lambda x: {"constant": 2.0, "turn": jnp.exp(1j * x), "empty": x[:0].sum()},
    ],
)
def test_the_batch_last_evaluator_agrees_with_vmap(f, differentiable):
    x = jax.random.normal(jax.random.key(0), (3, 4, 5))
    ours = jax.jit(lambda x: over_last_axes(f, [x], (4, 5), differentiable))(x)
    theirs = jax.jit(jax.vmap(jax.vmap(f, -1, -1), -1, -1))(x)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=100 * EPS), ours, theirs)


@pytest.mark.parametrize("dof", [1, 2, 15, 1000, 10**10, math.inf])
@pytest.mark.parametrize("level", [0.5, 0.95, 0.9999])
def test_intervals_use_students_quantile(dof, level):
    assert student_reach(level, dof) == pytest.approx(stats.t.ppf((1 + level) / 2, dof), rel=1e-6)


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (0.746824, 0.00031, "0.7468 ± 0.0003"),
        (-310.12829, 0.00014, "-310.12829 ± 0.00014"),
        (9.8659e-10, 3e-13, "9.866e-10 ± 3.0e-13"),
        (6.0, math.inf, "6 ± inf"),
        ([1.04, 2.0], [0.5, 0.05], "[1.0 ± 0.5, 2.00 ± 0.05]"),
    ],
)
def test_values_print_to_the_digits_that_matter(value, error, text):
    assert with_error(value, error) == text
