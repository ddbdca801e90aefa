"""Parting switches that flip at one place but move at different speeds.

``exp(-x**2) * (x > t)`` has two at ``t = 0``, and the fall across them belongs to the second alone.
The parameters are nudged by a few rounding errors, after which each switch has its own place.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.derivatives import restrict
from jaxint.quadrature.adaptive.integrands import Integrand
from jaxint.quadrature.adaptive.jumps import Jumps

_GOLDEN = (5**0.5 - 1) / 2


def nudged(f: Integrand, moving: tuple[bool, ...], size: Any) -> Integrand:
    """Move each moving number by its own multiple of ``size``."""
    rebuilt, free = restrict(lambda f: f, f, list(moving))
    moved, start = [], 0
    for leaf in map(jnp.asarray, free):
        places = np.arange(start, start := start + leaf.size).reshape(leaf.shape)
        factors = (1 + places * _GOLDEN % 1) * (-1.0) ** places
        moved.append(leaf + (size * factors).astype(leaf.dtype))
    return rebuilt(moved)


def flipped_speeds(f: Integrand, moving: tuple[bool, ...], left: Any, right: Any) -> jax.Array:
    """Return how fast a nudge moves each switch that flips between two places; NaN for the rest."""
    x, one = left / 2 + right / 2, jnp.ones_like(left)
    states = jax.vmap(lambda x: f.switches(x).states)(jnp.stack([left, right]))
    rises = jax.jvp(lambda size: nudged(f, moving, size).switches(x).levels, (0 * one,), (one,))[1]
    slopes = jax.jvp(lambda x: f.switches(x).levels, (x,), (one,))[1]
    return jnp.where((states[0] != states[1]) & (slopes != 0), -rises / slopes, jnp.nan)


def _parting(jumps: Jumps, speeds: jax.Array) -> jax.Array:
    """Return the nudge that parts all ties, given the speeds by (jump, switch)."""
    spread = jnp.nanmax(speeds, -1) - jnp.nanmin(speeds, -1)
    is_tied = jumps.is_real & (spread > 0.05 * jnp.nanmax(jnp.abs(speeds), -1))
    return jnp.where(is_tied, 8 * (jumps.right - jumps.left) / spread, 0).max()


def untied(
    f: Integrand, moving: tuple[bool, ...], find: Callable[[Integrand], tuple[Jumps, jax.Array]]
) -> tuple[Integrand, Jumps, jax.Array]:
    """Return ``f``, nudged if it has to be, and the jumps and speeds that ``find`` gives for it."""
    fixed = lax.stop_gradient(f)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(find, fixed))
    if blank[1].shape[-1] < 2:
        return f, *find(fixed)

    def attempt(state: Any) -> Any:
        turn, size, _ = state
        found = find(nudged(fixed, moving, size))
        return turn + 1, jnp.where(turn == 0, _parting(*found), size), found

    def goes_on(state: Any) -> jax.Array:
        return (state[0] == 0) | (state[0] == 1) & (state[1] > 0)

    first = np.int32(0), jnp.zeros((), blank[1].dtype), blank
    _, size, (jumps, speeds) = lax.while_loop(goes_on, attempt, first)
    return nudged(f, moving, size), jumps, speeds
