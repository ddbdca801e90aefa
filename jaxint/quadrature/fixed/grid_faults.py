"""Finding a point of a grid that counts and has no finite value."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import PyTree
from jaxint.core.batching import in_chunks
from jaxint.core.status import Status, flag, gravest
from jaxint.quadrature.fixed.grid import Block, Grid
from jaxint.quadrature.fixed.grid_sum import Integrand, Walk, for_all, spread, weighted

_TO_THE_MODE, _FARTHEST = 2**30, 2**16  # in steps
_TAIL, _REMOTE = 0.1, 1e-9  # the shares of the mode's weight below which a point is called so
_UNSEEN = -1.0


class Fault(NamedTuple):
    """A status, the point to blame, and whether the terms were still alive in a tail there."""

    status: jax.Array
    point: PyTree
    is_in_tail: jax.Array


def find_fault(integrand: Integrand, grid: Grid, sizes: list[jax.Array] | None = None) -> Fault:
    """Return a fault of the first block that has one: the first, or the nearest to the mode.

    A grid with tails needs ``sizes``, the sums of the sizes of its finite terms.
    """
    walk = Walk.of(integrand, grid)
    search = in_chunks(partial(_search, walk), walk.footprint * walk.width(grid))
    status, coordinates, is_in_tail = search(integrand, grid, sizes)
    return Fault(status, integrand.point(coordinates), is_in_tail)


def _search(walk: Walk, integrand: Integrand, grid: Grid, sizes: Any) -> Any:
    width = walk.width(grid)
    length = jnp.where(walk.fits(grid), jnp.asarray(walk.length(grid), np.uint32), 0)

    def step(state: Any) -> Any:
        start, block = state[0], walk.block(grid, state[0], width)
        values = integrand.over(block.points)
        counts = block.has_weight & ~for_all([jnp.isfinite(y) for y in values])
        is_in_tail = is_growing = jnp.zeros_like(counts)
        if block.dampers is not None:
            inward = partial(walk.block, grid, start, width)
            is_in_tail, has_died, is_growing = _read_tail(integrand, block, inward, counts, sizes)
            counts &= ~(is_in_tail & has_died)
            is_growing &= is_in_tail & for_all([~jnp.isnan(y) for y in values])
        weights = 1 if block.dampers is None else block.dampers
        worst = jnp.argmax(jnp.where(counts, weights, -1))
        status = gravest(
            flag(counts, Status.NOT_FINITE),
            flag((counts & is_growing).ravel()[worst], Status.DIVERGENT),
        )
        point = block.points.reshape(grid.dimension, -1)[:, worst]
        return start + np.uint32(width), status, point, is_in_tail.ravel()[worst]

    state = np.uint32(0), np.int32(Status.OK), grid.heaviest(), np.False_
    return lax.while_loop(lambda s: (s[0] < length) & (s[1] == Status.OK), step, state)[1:]


def _read_tail(
    integrand: Integrand, block: Block, inward: Any, faulty: jax.Array, sizes: list[jax.Array]
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Say whether each point is in a tail, and if the two terms before it have died or grow.

    Terms of zero are passed over, unless the weights themselves have died: a function that is cut
    off to zero has not faded. A term that is not finite excuses the point, as it is judged in its
    own turn.
    """
    eps, peak = np.finfo(block.points.dtype).eps, inward(_TO_THE_MODE).dampers ** 2
    share = jnp.broadcast_to(block.dampers**2 / peak, faulty.shape)
    is_in_tail, is_remote = share < _TAIL, share < _REMOTE

    def step(state: Any) -> Any:
        steps, _, nears, fars = state
        moved, found = inward(steps), []
        for y, near, far in zip(integrand.over(moved.points), nears, fars, strict=True):
            term = abs(weighted(moved, y) * spread(moved.rows.weights, y))
            term = jnp.where(jnp.isfinite(y), term, jnp.inf)
            first = jnp.where((term > 0) | spread(is_remote, term), term, _UNSEEN)
            far = jnp.where((near >= 0) & (far < 0), term, far)
            found.append((jnp.where(near < 0, first, near), far))
        nears, fars = map(list, zip(*found, strict=True))
        is_read = for_all([far >= 0 for far in fars]) | _excused(nears)
        is_open = faulty & is_in_tail & ~is_read & ((moved.dampers**2 < peak) | (steps == 1))
        return steps + 1, is_open.any(), nears, fars

    unseen = [jnp.full(size.shape + faulty.shape, _UNSEEN, size.dtype) for size in sizes]
    state = np.int32(1), jnp.any(faulty & is_in_tail), unseen, unseen
    nears, fars = lax.while_loop(lambda s: s[1] & (s[0] < _FARTHEST), step, state)[2:]
    faint, growing = [], []
    for near, far, size in zip(nears, fars, sizes, strict=True):
        scale = size[..., None, None] * spread(peak, near)
        faint.append((near <= 4 * eps * scale) & (far <= eps**0.5 * scale))
        growing.append((near > 0.9 * far) & (far > 0))
    has_died = for_all(faint) & _for_any([near >= 0 for near in nears]) | _excused(nears)
    return is_in_tail, has_died, _for_any(growing)


def _excused(nears: list[jax.Array]) -> jax.Array:
    return _for_any([near == jnp.inf for near in nears])


def _for_any(conditions: list[jax.Array]) -> jax.Array:
    return ~for_all([~holds for holds in conditions])
