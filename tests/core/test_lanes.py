import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxint.core.adjoint import linear_map
from jaxint.core.elementary import FLOAT64
from jaxint.core.lanes import pooled
from tests.support import IS_DOUBLE


def products(lanes):
    """Zero for each lane, redone as a product where its first number is positive."""
    needed = lanes.each(lambda ids: lanes.map(lambda pair: pair[0] > 0, ids), 4)

    def redo(ids, *_):
        return lanes.map(lambda pair: pair[0] * pair[1].sum(), ids)

    return lanes.redo(redo, needed, jnp.zeros(lanes.shape), 4)


def test_nested_vmaps_pool_their_lanes():
    def one(x, row):
        return pooled(products, (x, row), x)

    xs, rows = jnp.arange(-2.0, 3), jnp.arange(6.0).reshape(2, 3)
    grid = jax.vmap(jax.vmap(one, (0, None)), (None, 1))(xs, rows)
    np.testing.assert_array_equal(grid, np.outer(rows.sum(0), np.maximum(xs, 0)))


def test_a_linear_map_differentiates_as_its_formula():
    def by_rule(x):
        return linear_map(lambda v, m: m @ v, lambda c, m: c @ m, x**2, jnp.outer(x[:2], x), (2,))

    x = jnp.array([1.0, 2.0, 3.0])
    truth = jax.hessian(lambda x: jnp.outer(x[:2], x) @ x**2)(x)
    np.testing.assert_allclose(jax.jit(jax.hessian(by_rule))(x), truth)


@pytest.mark.skipif(not IS_DOUBLE, reason="they replace only float64 functions")
@pytest.mark.parametrize("name", FLOAT64)
def test_elementary_functions_agree_with_numpy(name):
    generator = np.random.default_rng(0)
    x = np.exp(generator.uniform(-30, 15, 10_000)) * generator.choice([-1, 1], 10_000)
    x[:7] = 0, 1, -1, np.inf, np.nan, np.pi, np.pi / 2
    args = (x, generator.integers(-6, 6, len(x)) / 2) if name == "pow" else (x,)
    with np.errstate(all="ignore"):
        truth = getattr(np, name)(*args)
    np.testing.assert_allclose(FLOAT64[name](*args), truth, 3e-14 if name == "pow" else 2e-15)


@pytest.mark.skipif(not IS_DOUBLE, reason="they replace only float64 functions")
def test_the_cosine_rounds_near_zero_as_the_true_one_does():
    x = np.append(0, np.geomspace(1e-10, 1e-3, 100))
    np.testing.assert_array_equal(FLOAT64["cos"](x), np.cos(x))
