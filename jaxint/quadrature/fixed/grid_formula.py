"""The weighted sum over a grid, as the formula that a fixed rule's derivatives are taken of."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.derivatives import perturbed, restrict
from jaxint.core.failure import refuse_nan
from jaxint.core.structure import uses
from jaxint.quadrature.fixed.grid import Block, Grid
from jaxint.quadrature.fixed.grid_sum import (
    Integrand,
    Walk,
    along_rows,
    for_all,
    kept,
    over_rows,
    spread,
    weighted,
)


class Excuses(NamedTuple):
    """What it takes to keep the points that do not count out of a derivative."""

    stand_in: jax.Array  # a point that counts
    negligible: Any  # in a tail, the size of a term that cannot matter


def weighted_sum(
    caller: str,
    throw: bool,
    integrand: Integrand,
    grid: Grid,
    excuses: Excuses | None = None,
    centre: list[jax.Array] | None = None,
) -> list[jax.Array]:
    """Return the weighted sum of the function less ``centre``, with flat memory under ``grad``.

    Without ``excuses`` every point counts.
    """
    on_nan = partial(refuse_nan, caller) if throw else None
    return Walk.of(integrand, grid).add(_block_total, grid, (integrand, excuses, centre), on_nan)


def _block_total(args: Any, block: Block) -> list[jax.Array]:
    integrand, excuses, centre = args
    if excuses is None:
        values = integrand.over(block.points, differentiable=True)
    else:
        values = _guarded(integrand, block.points, lax.stop_gradient((block, excuses)))
    if centre is not None:
        values = [y - c[..., None, None] for y, c in zip(values, centre, strict=True)]
    if block.dampers is not None:
        values = [lax.optimization_barrier(y * spread(block.dampers, y)) for y in values]
    terms = [y * spread(block.columns.weights, y) for y in values]
    return [over_rows(block, along_rows(each)) for each in terms]


@jax.custom_jvp
def _guarded(integrand: Integrand, points: jax.Array, context: Any) -> list[jax.Array]:
    """Return the values, with zero for any that is not finite.

    Zero times NaN is NaN, so derivatives are taken at the stand-in wherever a point that does not
    count has no finite value or no finite derivative.
    """
    return [jnp.where(jnp.isfinite(y), y, 0) for y in integrand.over(points)]


@partial(_guarded.defjvp, symbolic_zeros=True)
def _guarded_jvp(primals: Any, tangents: Any) -> tuple[list[jax.Array], list[jax.Array]]:
    integrand, points, (block, excuses) = primals
    moving = perturbed(tangents[:2])

    def evaluate(keep: Any, pair: Any) -> list[jax.Array]:
        safe = pair[1]
        if keep is not None:
            safe = jnp.where(keep[None], safe, excuses.stand_in[:, None, None])
        return pair[0].over(safe, differentiable=True)

    probe, free = restrict(partial(evaluate, None), lax.stop_gradient(primals[:2]), moving)
    if uses(integrand.f.program.jaxpr, "custom_vjp_call"):
        values = slopes = probe(free)
    else:
        values, slopes = jax.jvp(probe, (free,), ([jnp.ones_like(x) for x in free],))
    is_spare = ~block.has_weight
    if block.dampers is not None:
        terms = [abs(weighted(block, y) * spread(block.rows.weights, y)) for y in values]
        faded = [t <= n[..., None, None] for t, n in zip(terms, excuses.negligible, strict=True)]
        is_spare |= for_all(faded) & (block.dampers < np.finfo(points.dtype).eps ** 0.25)
    keep = for_all([jnp.isfinite(y) for y in values])
    keep &= ~is_spare | for_all([jnp.isfinite(slope) for slope in slopes])

    safely, free = restrict(partial(evaluate, keep), (integrand, points), moving)
    directions = [t for t, m in zip(jax.tree.leaves(tangents[:2]), moving, strict=True) if m]
    changes = jax.jvp(safely, (free,), (directions,))[1]
    return _guarded(*primals), [kept(keep, change) for change in changes]
