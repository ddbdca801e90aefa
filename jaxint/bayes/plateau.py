"""Seeing that a density levels off for good, however far below its mode, and so is improper."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.approximation.mode import Quadratic

_DEEPEST = 1e5  # a floor this many nats down is a stand-in for zero


def far_points(top: Quadratic, is_free: jax.Array) -> jax.Array:
    """Return two places far out on each side of each coordinate."""
    size, dtype = len(top.point), top.point.dtype
    is_double = dtype == np.float64
    # A line through the mode itself may run down a funnel's neck, which holds no mass.
    noise = np.random.default_rng(0).uniform(0.3, 1, size).astype(dtype)
    base = top.point + noise * (jnp.minimum(top.units, 1) + 1e-5 * (1 + jnp.abs(top.point)))
    free = np.array([1e3, 1e12], dtype)[:, None] * (1 + jnp.abs(base))[None]
    bounded = np.array([25, 300] if is_double else [16, 60], dtype)[:, None]
    lengths = jnp.where(is_free[None], free, bounded)
    moves = jnp.stack([-lengths, lengths], 1)[..., None] * jnp.eye(size)[None, None]
    return base[None] + moves.reshape(-1, size)


def is_level(top: Quadratic, values: jax.Array) -> jax.Array:
    """Say for each coordinate whether the density is the same at its ``far_points``."""
    near, far = values.reshape(2, 2, -1)
    rounding = 8 * np.finfo(values.dtype).eps * jnp.abs(near)
    return jnp.any((jnp.abs(far - near) < 1e-3 + rounding) & (near > top.value - _DEEPEST), 0)
