"""The derivatives of a mode and of the factor of its covariance, to every order.

Where the gradient ``g`` is zero and ``F F'`` is the inverse of the negative Hessian ``-H``, a
change in the density moves the mode by ``F F' dg``, and ``F`` by ``F`` times the upper half of
``F' dH F``. Neither takes a new factorisation.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.approximation.mode import derivatives, is_reverse_only
from jaxint.approximation.peak import Peak
from jaxint.core.arrays import dot
from jaxint.core.batching import map_points
from jaxint.core.derivatives import perturbed, restrict
from jaxint.core.structure import footprint_of


class Frame(NamedTuple):
    """Where the fitted normal lies: it is that of ``point + factor @ c``, for standard ``c``."""

    point: jax.Array
    factor: jax.Array
    log_volume: jax.Array  # of the integral of that normal, scaled to one at its peak


def frame_of(peak: Peak) -> Frame:
    """Return a peak's frame, with no derivatives."""
    size = len(peak.point)
    diagonal = jnp.sum(jnp.where(np.eye(size, dtype=bool), peak.factor, 0), 0)
    return Frame(peak.point, peak.factor, jnp.log(diagonal).sum() + size * np.log(2 * np.pi) / 2)


def _by_differences(density: Any, point: jax.Array, footprint: int, rows: jax.Array) -> jax.Array:
    """Return ``rows @ Hessian`` from four gradients a row, for rows one standard deviation long.

    Its derivative is then a second one. A ``custom_vjp`` need not have a third, and ``odeint``
    has none before JAX 0.12.
    """
    step = float(np.finfo(point.dtype).eps) ** 0.125
    places = jnp.array([2, 1, -1, -2], point.dtype) * step
    weights = np.array([-1, 8, -8, 1], point.dtype) / (12 * step)

    def along(row: jax.Array) -> jax.Array:
        return dot(weights, jax.vmap(jax.grad(density))(point[None] + jnp.outer(places, row)))

    return map_points(along, len(places) * footprint, rows)


@jax.custom_jvp
def following(density: Any, frame: Frame) -> Frame:
    """Return the frame at the density's mode, which follows any change in the density's leaves."""
    return frame


@partial(following.defjvp, symbolic_zeros=True)
def _following_jvp(primals: Any, tangents: Any) -> tuple[Frame, Frame]:
    density, moving = primals[0], perturbed(tangents[0])
    frame = point, factor, _ = following(*primals)
    rebuilt, free = restrict(lambda density: density, density, moving)
    ways = [t for t, moves in zip(jax.tree.leaves(tangents[0]), moving, strict=True) if moves]
    footprint, is_opaque = footprint_of(density, point), is_reverse_only(density, point)

    def bent(free: list[Any], point: jax.Array) -> jax.Array:
        if is_opaque:
            return _by_differences(rebuilt(free), point, footprint, factor.T)
        return derivatives(rebuilt(free), point, footprint, factor.T)[2]

    tilt = jax.jvp(lambda free: jax.grad(rebuilt(free))(point), (free,), (ways,))[1]
    shift = dot(factor, dot(tilt, factor))
    change = jax.jvp(bent, (free, point), (ways, shift))[1]
    half = (np.triu(np.ones(factor.shape)) - np.eye(len(point)) / 2).astype(point.dtype)
    turn = dot(factor, half * dot(change, factor))
    return frame, Frame(shift, turn, jnp.sum(change * factor.T) / 2)
