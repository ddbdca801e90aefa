"""How far a density is from its fitted normal, and so how far off the approximation may be."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.approximation.implicit import Frame
from jaxint.approximation.nodes import MAX_GRID, log_mass, probe, rule
from jaxint.core.arrays import dot
from jaxint.core.batching import map_points
from jaxint.core.structure import footprint_of

_NODES = 7  # the fewest whose rule is two orders better than Laplace's
_DIAGONALS = 8
_SMALL_GRID = 2500
MARGINS = np.array([2.0, 4.0, 1.0, 1.0, 1.5])  # what each departure adds to the error


@functools.lru_cache(16)
def _signs(size: int) -> np.ndarray:
    """Return opposite pairs of corners of a cube; in few dimensions, each equally often."""
    if size <= 4:
        corners = 1 - 2 * (np.arange(max(2 ** (size - 1), 2))[:, None] >> np.arange(size) & 1)
    else:
        corners = np.random.default_rng(0).choice([-1, 1], (_DIAGONALS, size))
    return np.concatenate([corners, -corners])


def probe_count(size: int) -> int:
    """Return how many evaluations ``departures`` makes."""
    return (_NODES - 1) * size + (len(_signs(size)) if size > 1 else 0)


def departures(density: Any, frame: Frame, top: jax.Array, is_moving: bool = False) -> jax.Array:
    """Return signed estimates of what Laplace's formula leaves out of the log of the integral.

    A Gauss rule along each axis gives the first, and the unevenness of its terms the second. What
    the axes do not explain at some corners gives the rest: two halves of its even part, which are
    kept apart lest they cancel by chance, and the square of its odd part. For ``n`` observations
    the second is of order ``1 / n**2`` and the others ``1 / n``. All are smooth in the density.
    """
    size, dtype = len(frame.point), frame.point.dtype
    points, log_weights = rule(_NODES)
    weights = np.exp(log_weights - points**2 / 2).astype(dtype)
    middle = _NODES // 2
    centre, near = weights[middle], points[middle + 1]
    points, weights = np.delete(points, middle).astype(dtype), np.delete(weights, middle)

    def along(axis: jax.Array) -> jax.Array:
        moves = points[:, None] * axis[None]
        return probe(density, frame.point, moves, points**2 / 2 - top, is_moving)[0]

    footprint = len(points) * footprint_of(density, frame.point)
    excess = map_points(along, footprint, frame.factor.T)
    roots = jnp.exp(jnp.minimum(excess, -math.log(np.finfo(dtype).eps)) / 2)
    mass, root_mass = (centre + jnp.sum(weights[None] * x, 1) for x in (roots**2, roots))
    axial = [jnp.log(mass).sum(), jnp.sum((1 - root_mass**2 / mass) ** 2)]
    if size == 1:
        return jnp.stack([*axial, *[jnp.zeros((), dtype)] * 3])

    signs = _signs(size)
    moves = dot((near * signs).astype(dtype), frame.factor.T)
    corners = probe(density, frame.point, moves, float(size * near**2 / 2) - top, is_moving)[0]
    ahead, behind = excess[:, middle], excess[:, middle - 1]
    rest = corners - jnp.sum(jnp.where(signs > 0, ahead[None], behind[None]), 1)
    there, back = (math.sqrt(size) * jnp.tanh(rest / math.sqrt(size))).reshape(2, -1)
    even, odd = (there + back) / float(2 * near**4), (there - back) / float(2 * near**3)
    halves = even.reshape(2, -1).mean(1) if size > 4 else [even.mean()] * 2
    return jnp.stack([*axial, *halves, jnp.mean(odd**2)])


def rivals(nodes: int, size: int) -> tuple[int, ...]:
    """Return the sizes of rules to judge this one by: finer ones if they are cheap enough.

    The order of the error changes only with every third node, so a neighbour is no judge.
    """
    if nodes == 1:
        return ()
    finer = nodes + max(nodes // 2, 3), 2 * nodes + 5
    if finer[1] ** size <= min(max(_SMALL_GRID, 16 * nodes**size), MAX_GRID):
        return finer
    return (nodes - 3,) if nodes > 3 else ()


def truncation(density: Any, frame: Frame, top: jax.Array, nodes: int, own: jax.Array) -> jax.Array:
    """Return an indication of the error in ``own``, the log mass by this many nodes."""
    sizes = rivals(nodes, len(frame.point))
    if not sizes:
        return dot(jnp.abs(departures(density, frame, top)), MARGINS.astype(top.dtype))
    *others, best = [log_mass(density, frame, top, size)[0] for size in sizes]
    return sum((3 * jnp.abs(other - best) for other in others), 2 * jnp.abs(own - best))
