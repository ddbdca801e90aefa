"""Plain Newton steps, which settle most problems for a fraction of a trust region's cost.

Nothing is refused on their word: whatever they leave unsettled goes to ``find_mode``.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.approximation.mode import LogDensity, blur_of, derivatives, has_arrived, spacing_of
from jaxint.core.arrays import dot
from jaxint.core.triangular import inverse_root

_MAX_STEPS = 40


class Summit(NamedTuple):
    """A log density near a point, with the Cholesky factor of its curvature."""

    point: jax.Array
    value: jax.Array
    factor: jax.Array  # upper triangular; times its transpose, the covariance
    step: jax.Array  # to the quadratic's peak
    decrement: jax.Array
    curvatures: jax.Array  # the negative Hessian's diagonal; NaN unless it is positive definite

    @property
    def spacing(self) -> jax.Array:
        """The squared distance to neighbouring floats, in standard deviations."""
        return spacing_of(self.point, lax.rsqrt(self.curvatures))

    @property
    def variances(self) -> jax.Array:
        """The diagonal of the covariance."""
        return jnp.sum(self.factor**2, 1)

    @property
    def condition(self) -> jax.Array:
        """The trace of the inverse of the negative Hessian, scaled to a unit diagonal."""
        return jnp.sum(self.curvatures * self.variances)


class _Search(NamedTuple):
    best: Summit
    share: jax.Array  # of the Newton step, to try next
    is_steady: jax.Array  # the last step was whole, and left the curvature as it was
    steps: jax.Array
    is_done: jax.Array


def _expand(density: LogDensity, z: jax.Array, footprint: int) -> Summit:
    value, gradient, hessian = derivatives(density, z, footprint)
    factor, pivots = inverse_root(-hessian)
    slopes = dot(gradient, factor)
    diagonal = -jnp.sum(jnp.where(np.eye(len(z), dtype=bool), hessian, 0), 0)
    curvatures = jnp.where(jnp.all(pivots > 0), diagonal, jnp.nan)
    return Summit(z, value, factor, dot(factor, slopes), jnp.sum(slopes**2), curvatures)


def shortcut(
    density: LogDensity, start: jax.Array, footprint: int
) -> tuple[Summit, jax.Array, jax.Array]:
    """Climb from ``start``, for as long as that is easy.

    Returns the end, whether the curvature had stopped changing there, and the steps.
    """
    eps = np.finfo(start.dtype).eps

    def step(search: _Search) -> _Search:
        best, share, _, steps, _ = search
        trial = _expand(density, best.point + share * best.step, footprint)
        gained, blur = trial.value - best.value, blur_of(best.value)
        is_near = best.decrement < blur
        refines = is_near & (trial.decrement < best.decrement / 4) & (gained > -blur)
        is_kept = refines | ((gained > 0) & (best.decrement > eps**0.6))
        is_kept &= jnp.isfinite(trial.value + trial.decrement)
        new = jax.tree.map(lambda a, b: jnp.where(is_kept, a, b), trial, best)
        changes = jnp.abs(trial.variances - best.variances)
        is_steady = jnp.all(changes < best.variances / 8) & (share == 1)
        longest = jnp.max(jnp.abs(trial.step) / (4 + 4 * jnp.abs(trial.point)))
        share = jnp.where(is_kept, 1 / jnp.maximum(longest, 1), share / 3)
        is_done = jnp.where(
            is_kept, has_arrived(trial.decrement) & (steps > 0), is_near | (steps == 0)
        )
        return _Search(new, share, is_steady, steps + 1, is_done | (steps + 1 >= _MAX_STEPS))

    zeros, far = jnp.zeros_like(start), jnp.array(jnp.inf, start.dtype)
    nowhere = Summit(start, -far, jnp.zeros(2 * start.shape, start.dtype), zeros, far, zeros)
    first = _Search(nowhere, jnp.ones_like(far), jnp.bool_(False), jnp.int32(0), jnp.bool_(False))
    last = lax.while_loop(lambda search: ~search.is_done, step, first)
    return last.best, last.is_steady, last.steps
