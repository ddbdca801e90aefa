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
from jaxint.quadrature.grid import Block, Grid
from jaxint.quadrature.grid_sum import Integrand, Walk, for_all, spread, weighted

_TO_THE_MODE = 2**30
_TAIL = 0.1  # the share of the mode's weight below which a point is in a tail


class Fault(NamedTuple):
    """A status, the point to blame, and whether the terms were still alive in a tail there."""

    status: jax.Array
    point: PyTree
    is_in_tail: jax.Array


def find_fault(integrand: Integrand, grid: Grid, sizes: list[jax.Array] | None = None) -> Fault:
    """Return the heaviest fault of the first block that has one.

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
            is_in_tail, has_died, is_growing = _read_tail(integrand, block, inward, sizes)
            counts &= ~(is_in_tail & has_died)
            is_growing &= is_in_tail & for_all([~jnp.isnan(y) for y in values])
        weights = abs(block.rows.weights * block.columns.weights)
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
    integrand: Integrand, block: Block, inward: Any, sizes: list[jax.Array]
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Say whether each point is in a tail, and if the two terms before it have died or grow.

    A neighbour that is not finite excuses the point, as it is judged in its own turn.
    """
    eps, peak = np.finfo(block.points.dtype).eps, inward(_TO_THE_MODE).dampers ** 2

    def terms(steps: jax.Array) -> list[jax.Array]:
        moved = inward(steps)
        values = [weighted(moved, y) for y in integrand.over(moved.points)]
        return [abs(y * spread(moved.rows.weights, y)) for y in values]

    died, growing = [], []
    for (near, far), size in zip(
        lax.map(terms, np.arange(1, 3, dtype=np.int32)), sizes, strict=True
    ):
        scale = size[..., None, None] * spread(peak, near)
        is_faint = (near <= 4 * eps * scale) & (far <= eps**0.5 * scale)
        died.append(is_faint | ~jnp.isfinite(near))
        growing.append((near > 0.9 * far) & (far > 0))
    is_in_tail = jnp.broadcast_to(block.dampers**2 < _TAIL * peak, block.points.shape[1:])
    return is_in_tail, for_all(died), ~for_all([~each for each in growing])
