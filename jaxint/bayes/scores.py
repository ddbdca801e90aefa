"""Points of a flow, and the posterior's score at them.

Seen through the flow, the posterior should be a standard normal. What is left of its score, the
residual, is how far each point wants to move.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.bayes.flow import Flow
from jaxint.core.arrays import stored
from jaxint.core.vectorize import over_last_axes

_FAR = 2.0, 7.0  # the normal scores between which a head is placed, to learn its necks


class Scores(NamedTuple):
    """Points on the last axis. The first half follow the flow's law, and are the core.

    In each of the others one curved head is placed far out.
    """

    e: jax.Array
    is_placed: jax.Array
    log_weights: jax.Array  # up to a constant; -inf where the density or its slope is not finite
    residual: jax.Array
    points: jax.Array
    heads: jax.Array
    log_scale: jax.Array
    bend: jax.Array

    @property
    def core(self) -> int:
        """The number of points in the core."""
        return len(self.log_weights) // 2

    def mean(self, x: jax.Array) -> jax.Array:
        """Average each row over the core."""
        counts = self.log_weights[None, : self.core] > -jnp.inf
        return jnp.sum(x[:, : self.core] * counts, 1, keepdims=True) / counts.sum()

    @property
    def is_late(self) -> jax.Array:
        """Which rows come after the first, or after a point's placed one."""
        rows = jnp.arange(len(self.e))[:, None]
        return rows > jnp.sum(rows * self.is_placed, 0, keepdims=True)

    def misfit(self, residual: jax.Array) -> jax.Array:
        """Return each point's sum of squares over the late rows."""
        return jnp.sum(residual * residual * self.is_late, 0)

    def size_of(self, x: jax.Array) -> jax.Array:
        """Return each row's root mean square."""
        return jnp.sqrt(self.mean(x * x))

    def tame(self, residual: jax.Array) -> jax.Array:
        """Return Huber's weights, for a residual of any size."""
        usual = self.mean(jnp.sqrt(jnp.abs(residual))) ** 2
        return 1 / jnp.maximum(1, jnp.abs(residual) / (1 + 4 * usual))


def scores(density: Callable[[jax.Array], jax.Array], flow: Flow, normals: jax.Array) -> Scores:
    """Send (coordinate, point) normals through the flow, and take the density's slope there."""
    size, count = normals.shape
    index = np.arange(count)[None]
    is_placed = np.arange(size)[:, None] == index // 2 % jnp.maximum(flow.curved_heads, 1)
    is_placed &= index >= count // 2
    far = np.interp(index, [count // 2, count], _FAR) * (-1) ** index
    e = jnp.where(is_placed, far.astype(normals.dtype), normals)

    def log_weight(e: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        point, log_jacobian, *steps = flow(e)
        return density(point) + log_jacobian + jnp.sum(e * e) / 2, (point, *steps)

    weigh = jax.value_and_grad(log_weight, has_aux=True)
    (logs, steps), residual = over_last_axes(weigh, [e], (count,), inlines=True)
    logs, residual, steps = jax.tree.map(stored, (logs, residual, steps))
    counts = jnp.isfinite(logs + jnp.sum(residual * residual, 0))
    steps = [jnp.where(counts[None], x, x[:, jnp.argmax(counts), None]) for x in steps]
    logs, residual = jnp.where(counts, logs, -jnp.inf), jnp.where(counts[None], residual, 0)
    return Scores(e, is_placed, logs, residual, *steps)
