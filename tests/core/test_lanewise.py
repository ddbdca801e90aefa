"""``lanewise`` and its helpers agree with plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxint.core.lanewise import lanewise
from jaxint.core.logistic import logaddexp
from jaxint.core.triangular import inverse_root
from tests.support import EPS

GENERATOR = np.random.default_rng(0)


def plain(x, w):
    return jnp.sin(x.T @ x @ w).sum() + jnp.einsum("ij,ij->j", x, x) @ w


@pytest.mark.parametrize("lanes", [(3,), (2, 301), (20, 2)])
def test_values_and_gradients_under_nested_vmaps(lanes):
    x, w = GENERATOR.normal(size=(*lanes, 11, 2)) / 3, GENERATOR.normal(size=2)

    def run(function):
        for _ in lanes:
            function = jax.vmap(function, (0, None))
        return jax.jit(jax.value_and_grad(lambda *args: (function(*args) ** 2).mean(), (0, 1)))(
            x, w
        )

    ours = run(lambda x, w: lanewise(plain, (x, w), w[0]))
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(run(plain)), strict=True):
        np.testing.assert_allclose(a, b, atol=1000 * EPS)


def test_each_lane_leaves_a_loop_in_its_own_time():
    def doubled(x):
        return lax.while_loop(lambda x: x < 100, lambda x: 2 * x, x)

    x = jnp.arange(1.0, 41)
    ours = jax.vmap(lambda x: lanewise(doubled, (x,), x))(x)
    np.testing.assert_array_equal(ours, jax.vmap(doubled)(x))


def test_logaddexp_at_ties_tails_and_infinities():
    x = jnp.array([0, 3, -40, 40])
    bends = jax.jit(jax.vmap(jax.hessian(lambda x: logaddexp(x, jnp.zeros(())))))(1.0 * x)
    np.testing.assert_allclose(bends, 1 / (2 + 2 * np.cosh(np.float64(x))), rtol=10 * EPS)
    ends = jnp.array([-jnp.inf, jnp.inf, jnp.nan])
    np.testing.assert_array_equal(logaddexp(ends, ends), ends)


@pytest.mark.parametrize("size", [1, 4, 12])
def test_inverse_roots_are_never_batched_lapack_calls(size):
    roots = GENERATOR.normal(size=(5, size, 3 * size))
    matrices, each = roots @ roots.mT, jax.jit(jax.vmap(inverse_root))
    factors = np.linalg.inv(np.linalg.cholesky(matrices)).mT
    np.testing.assert_allclose(each(matrices)[0], factors, atol=100 * EPS)
    calls = [line for line in each.lower(matrices).as_text().splitlines() if "@lapack" in line]
    assert not any(f"5x{size}x{size}" in line for line in calls)
