"""Shutting out the places where a log density has died away and then turned to rounding noise.

A difference of huge ``gammaln`` values does that, and the noise can stand far above the mode.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.approximation.mode import Quadratic
from jaxint.approximation.model import Model
from jaxint.core.arrays import dot
from jaxint.core.batching import in_chunks, map_points
from jaxint.core.compiling import Effort, compiled
from jaxint.distributions.space import Space

_DISTANCES = np.geomspace(3, 1000, 40)  # in standard deviations
_DIED = 12.0
_MOST_LINES = 32


def values_and_noise(model: "Model | Fenced", points: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the log density, and whether it leaps about between points that all but coincide."""
    eps = np.finfo(points.dtype).eps
    nudges = np.random.default_rng(0).normal(size=(2, points.shape[1])) * 8 * eps
    nudges = np.concatenate([0 * nudges[:1], nudges, -nudges], dtype=points.dtype)
    near = points[None] * (1 + nudges[:, None])
    values = map_points(model, model.footprint(), near.reshape(-1, points.shape[1])).reshape(5, -1)
    bumps = jnp.abs(values[1:3] + values[3:] - 2 * values[:1]).max(0)
    return values[0], (bumps > 0.5 + 1e3 * eps * jnp.abs(values[0])) & (bumps < jnp.inf)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fenced:
    """A model whose density is zero outside a box."""

    model: Model
    low: jax.Array
    high: jax.Array

    @property
    def space(self) -> Space:
        """The model's space."""
        return self.model.space

    def footprint(self) -> int:
        """Return the model's footprint."""
        return self.model.footprint()

    def holds(self, z: jax.Array) -> jax.Array:
        """Say whether a point is inside the fence."""
        return jnp.all((self.low <= z) & (z <= self.high))

    def __call__(self, z: jax.Array) -> jax.Array:
        return jnp.where(self.holds(z), self.model(z), -jnp.inf)


@compiled(effort=Effort.LITTLE)
def find_fence(model: Model, top: Quadratic) -> tuple[jax.Array, jax.Array]:
    """Walk out from a peak along the widest coordinates, and return the corners of the box."""
    return in_chunks(_walk, model.footprint() * 400 * len(top.point))(model, top)


def _walk(model: Model, top: Quadratic) -> tuple[jax.Array, jax.Array]:
    size, covariance = len(top.point), dot(top.factor, top.factor.T)
    sd = jnp.sqrt(jnp.diagonal(covariance))
    lines = jnp.argsort(-sd)[:_MOST_LINES]
    steps = np.stack([-_DISTANCES, _DISTANCES]).astype(sd.dtype)
    moves = (covariance / sd[:, None])[lines][:, None, None] * steps[None, ..., None]
    walked = values_and_noise(model, top.point[None] + moves.reshape(-1, size))
    values, is_noisy = (x.reshape(moves.shape[:3]) for x in walked)
    is_past = jnp.cumsum(is_noisy, 2) > 0
    lowest = jnp.nanmin(jnp.where(is_past, jnp.inf, values), 2)
    has_risen = jnp.any(is_past & (values > lowest[..., None] + _DIED / 2), 2)
    reach = jnp.where(is_past, 0, jnp.abs(steps)[None]).max(2) * sd[lines, None]
    reach = jnp.where(top.is_peak & (lowest < top.value - _DIED) & has_risen, reach, jnp.inf)
    reach = jnp.full((size, 2), jnp.inf).at[lines].set(reach)
    return top.point - reach[:, 0], top.point + reach[:, 1]
