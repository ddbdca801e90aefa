"""The tail index of importance weights, from a summary of fixed size.

Each replicate keeps its largest log weight for each index modulo 128. Almost all of the largest few
hundred weights land in different slots, and two summaries merge by an elementwise maximum.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.sampling.points import Plan
from jaxint.sampling.sobol import CYCLE_BITS

_SLOTS = 2**CYCLE_BITS
_TAIL = 192
_GRID = 32
_LIMIT = 0.7


def empty_slots(plan: Plan, dtype: np.dtype) -> jax.Array:
    """Return the summary of no weights."""
    return jnp.full((plan.replicates, min(plan.length, _SLOTS)), -jnp.inf, dtype)


def fill_slots(slots: jax.Array, log_weights: jax.Array, start: Any) -> jax.Array:
    """Take in a block."""
    (replicates, count), width = slots.shape, log_weights.shape[1]
    if width < count:
        slots = jnp.pad(slots, ((0, 0), (0, -count % width)), constant_values=-jnp.inf)
        offset = start % _SLOTS
        larger = jnp.maximum(lax.dynamic_slice_in_dim(slots, offset, width, 1), log_weights)
        return lax.dynamic_update_slice_in_dim(slots, larger, offset, 1)[:, :count]
    whole = jnp.pad(log_weights, ((0, 0), (0, -width % count)), constant_values=-jnp.inf)
    return jnp.maximum(slots, whole.reshape(replicates, -1, count).max(1))


def tail_index(slots: jax.Array, peak: jax.Array, draws: int) -> tuple[jax.Array, jax.Array]:
    """Return Pareto's k, and whether the tail is too heavy for an error bar.

    The fit is Zhang and Stephens' (2009), a likelihood-weighted average over a grid. Equal weights
    give 0, and too few give infinity.
    """
    size = min(draws // 5, math.isqrt(9 * draws), _TAIL)
    if size < 5:
        return jnp.full((), jnp.inf, slots.dtype), jnp.bool_(False)
    # XLA's fast top_k takes float32 alone.
    logs = (slots - peak).astype(np.float32).ravel()
    top = lax.optimization_barrier(lax.top_k(logs, size + 1)[0])
    excess = jnp.expm1(top[:-1]) - jnp.expm1(top[-1])
    is_flat = ~(excess[0] > 1e3 * np.finfo(slots.dtype).eps)
    excess = jnp.where(is_flat, 1, excess / excess[0])
    quartile = jnp.maximum(excess[size - 1 - size // 4], 1e-30)
    steps = 1 - np.sqrt(_GRID / (np.arange(_GRID, dtype=np.float32) + 0.5))
    rates = 1 + steps / (3 * quartile)
    shapes = jnp.log1p(-rates[:, None] * excess[None, :]).mean(1)
    log_likelihood = size * (jnp.log(-rates / shapes) - shapes)
    k = jnp.sum(shapes * jax.nn.softmax(jnp.where(shapes == 0, -jnp.inf, log_likelihood)))
    k = jnp.where(is_flat, 0, k).astype(slots.dtype)
    # Ties and near-ties can mimic a heavy tail, whose top weights are in truth far apart.
    return k, (k > _LIMIT) & (top[min(size, 20)] < -math.log(2))
