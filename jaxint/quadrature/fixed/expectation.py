"""The path that ``gauss`` and ``summation`` take: a weighted sum over a distribution's grid."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import working_dtype
from jaxint.core.closure import trace
from jaxint.core.compiling import compiled
from jaxint.core.derivatives import with_derivatives
from jaxint.core.estimate import Count, Estimate
from jaxint.core.failure import Verdict, invalid_parameter, settle, show
from jaxint.core.status import Status, flag, gravest
from jaxint.distributions.base import Distribution
from jaxint.distributions.discrete import Poisson
from jaxint.distributions.joint import draw_shape
from jaxint.distributions.mixture import Mixture
from jaxint.quadrature.fixed.counts import largest_rate
from jaxint.quadrature.fixed.grid import Block, Grid
from jaxint.quadrature.fixed.grid_faults import find_fault
from jaxint.quadrature.fixed.grid_formula import Excuses, weighted_sum
from jaxint.quadrature.fixed.grid_sum import (
    Integrand,
    Walk,
    abs_over_rows,
    along_rows,
    effort_for,
    for_all,
    over_rows,
    spread,
    weighted,
)
from jaxint.quadrature.fixed.lattice import ROUNDING
from jaxint.quadrature.fixed.laws import count_points, grids_of, parts_of

_MAX_POINTS, _MAX_FLAT_POINTS = 2**34, 2**27
_SAFETY = 3
_SLIGHT_LOSS = 1e-3


@jax.tree_util.register_static
class Sizes(tuple[int, ...]):
    """The nodes for each axis of a rule, and then of each rule that it is compared with."""


def expectation(
    caller: str, f: Any, dist: Distribution, sizes: Sizes, args: Any, throw: bool
) -> Estimate:
    """Sum a function over a distribution's grid, and return the ``Estimate`` or fail."""
    for part in parts_of(dist):
        if (
            isinstance(part, Poisson)
            and not isinstance(part.rate, jax.core.Tracer)
            and np.any(part.rate > largest_rate(working_dtype()))
        ):
            raise ValueError(f"jaxint: {caller} {_too_many()}")
    is_open = any(isinstance(part, Poisson) for part in parts_of(dist))
    # The points of a mixture, or of a grid with counts, are numbered by one 32-bit index.
    is_flat = is_open or any(isinstance(part, Mixture) for part in getattr(dist, "parts", [dist]))
    points, limit = count_points(dist, sizes[0]), _MAX_FLAT_POINTS if is_flat else _MAX_POINTS
    if points > limit:
        raise ValueError(
            f"jaxint: {caller} would need about 2**{points.bit_length() - 1} points, past the "
            f"limit of 2**{limit.bit_length() - 1}. Use fewer components, or monte_carlo."
        )
    point = draw_shape(dist)
    leaves, structure = jax.tree.flatten(point)
    integrand = Integrand(trace(f, point, args, "f"), structure, tuple(leaves))
    result, suspect, magnitudes = _run(integrand, dist, sizes, caller, throw)
    return settle(result, suspect, _EXAMINERS[caller], (integrand, dist, sizes, magnitudes), throw)


class _Sums(NamedTuple):
    """Sums of the finite terms, one for each leaf; and of the weights of the other points."""

    totals: list[jax.Array]
    roundings: list[jax.Array]  # the terms' sizes, each times the epsilons that it may be off by
    lost: jax.Array


def _read_block(rounding: int | None, integrand: Integrand, block: Block) -> _Sums:
    values = lax.optimization_barrier(integrand.over(block.points))
    is_finite = [jnp.isfinite(y) for y in values]
    terms = [weighted(block, jnp.where(ok, y, 0)) for y, ok in zip(values, is_finite, strict=True)]
    # Without the dampers, so that no fault is lost to underflow.
    lost = jnp.where(for_all(is_finite), 0, block.columns.weights)
    totals = [over_rows(block, along_rows(each)) for each in terms]
    if rounding is None:
        return _Sums(totals, [], over_rows(block, along_rows(lost)))
    # A weight far out in a tail, and a function that grows enough to match it, are exponentials
    # of large numbers, and so carry many roundings.
    depths = [
        4 * jnp.frexp(n.dampers)[1] for n in (block.rows, block.columns) if n.dampers is not None
    ]
    slack = jnp.asarray(rounding + sum(abs(depth) for depth in depths), lost.dtype)
    roundings = [abs_over_rows(block, along_rows(abs(t) * spread(slack, t))) for t in terms]
    return _Sums(totals, roundings, over_rows(block, along_rows(lost)))


def _survey(integrand: Integrand, grid: Grid, is_main: bool) -> _Sums:
    rounding = ROUNDING + grid.dimension if is_main else None
    return Walk.of(integrand, grid).survey(partial(_read_block, rounding), grid, integrand)


def _broken(integrand: Integrand, dist: Distribution, grid: Grid) -> dict[str, jax.Array]:
    broken = {
        invalid_parameter(rule): is_broken for rule, is_broken in dist.broken_requirements().items()
    }
    rates = [part.rate for part in parts_of(dist) if isinstance(part, Poisson)]
    excesses = [jnp.any(rate > largest_rate(rate.dtype)) for rate in rates]
    if excesses:
        broken[_too_many()] = jnp.any(jnp.stack(excesses)) | ~Walk.of(integrand, grid).fits(grid)
    return broken


def _too_many() -> str:
    return (
        f"has too many Poisson counts to add up: a rate may be up to "
        f"{largest_rate(working_dtype()):.2g}, and a product of several far less. Use monte_carlo."
    )


def _effort(integrand: Integrand, dist: Distribution, sizes: Sizes, *_: Any) -> Any:
    is_open = any(isinstance(part, Poisson) for part in parts_of(dist))
    return effort_for(0 if is_open else count_points(dist, sizes[0]))


@compiled(3, 4, effort=_effort)
def _run(
    integrand: Integrand, dist: Distribution, sizes: Sizes, caller: str, throw: bool
) -> tuple[Estimate, jax.Array, Any]:
    still, frozen = lax.stop_gradient((integrand, dist))
    grids, eps = grids_of(frozen, sizes), np.finfo(working_dtype()).eps
    main, *others = (_survey(still, grid, k == 0) for k, grid in enumerate(grids))
    errors = [eps * rounding for rounding in main.roundings]
    for k, gap in enumerate(_gaps(main, others)):
        errors[k] += _SAFETY * gap
    is_blind = caller == "gauss" and not others and count_points(dist, 2) > count_points(dist, 1)
    errors = [jnp.full_like(error, jnp.inf) for error in errors] if is_blind else errors

    sizes_of_terms = [rounding / ROUNDING for rounding in main.roundings]
    replay = integrand, dist, main.totals, sizes_of_terms
    values = with_derivatives(main.totals, partial(_formula, sizes[0], caller, throw), replay)
    points = [grid.size for grid in grids]
    evals: Any
    if isinstance(points[0], int):
        evals, where = Count(sum(points)), f"{points[0]:,} point{'s' * (points[0] > 1)}"
    else:
        evals, where = jnp.asarray(sum(points), np.int32), "every count that matters"
    result = Estimate(
        integrand.shaped(values), integrand.shaped(errors), evals,
        flag(is_blind, Status.TOO_FEW_DRAWS), None, None, "mean",
        f"{'Gauss rule' if caller == 'gauss' else 'exact sum'}, {where}",
    )  # fmt: skip
    signs = [main.lost != 0, _overflows(main.totals), *_broken(still, frozen, grids[0]).values()]
    return result, jnp.any(jnp.stack(signs)), (main.totals, sizes_of_terms)


def _overflows(totals: list[jax.Array]) -> jax.Array:
    return ~jnp.all(jnp.stack([jnp.isfinite(total).all() for total in totals]))


def _gaps(main: _Sums, others: list[_Sums]) -> list[jax.Array]:
    """Return the largest difference from the other rules, but not from one that met a pole."""
    if not others:
        return []
    lost = jnp.stack([other.lost for other in others])
    is_fair = lost <= jnp.maximum(lost.min(), _SLIGHT_LOSS)
    gaps = []
    for total, *rivals in zip(main.totals, *(other.totals for other in others), strict=True):
        differences = abs(jnp.stack(rivals, -1) - total[..., None])
        gaps.append(jnp.where(spread(is_fair, differences), differences, 0).max(-1))
    return gaps


def _formula(n: int, caller: str, throw: bool, replay: Any) -> list[jax.Array]:
    """Return the sum about its own value, so that the weights' derivatives have less to cancel."""
    integrand, dist, totals, sizes = replay
    (grid,), eps = grids_of(dist, (n,)), np.finfo(working_dtype()).eps
    excuses = Excuses(lax.stop_gradient(grid).heaviest(), [eps * size for size in sizes])
    return weighted_sum(caller, throw, integrand, grid, excuses, totals)


@compiled(0, effort=lambda caller, *rest: _effort(*rest))
def _examine(
    caller: str, integrand: Integrand, dist: Distribution, sizes: Sizes, sums: Any
) -> Verdict:
    (grid,) = grids_of(dist, sizes[:1])
    broken, fault = _broken(integrand, dist, grid), find_fault(integrand, grid, sums[1])
    is_invalid = jnp.any(jnp.stack(list(broken.values())))
    status = gravest(fault.status, flag(_overflows(sums[0]), Status.NOT_FINITE))
    status = jnp.where(is_invalid, np.int32(Status.INVALID_PARAMETER), status)
    return Verdict(status, {"broken": broken, "fault": fault}, caller, _explain)


_EXAMINERS = {name: partial(_examine, name) for name in ("gauss", "summation")}


def _explain(status: Status, facts: dict[str, Any]) -> str:
    if status == Status.INVALID_PARAMETER:
        return next(complaint for complaint, is_broken in facts["broken"].items() if is_broken)
    fault = facts["fault"]
    if not fault.status:
        return (
            "got nodes, weights or a sum that are not finite. Scale f or the distribution down, or "
            "use float64."
        )
    if status == Status.DIVERGENT:
        return (
            f"found the terms still growing where f overflows, at {show(fault.point)}, so the mean "
            "diverges or is beyond this precision. Check that it exists; if so, scale f down or "
            "use float64."
        )
    hint = " before the terms had died away" if fault.is_in_tail else ""
    return (
        f"got nan or inf from f at {show(fault.point)}{hint}. Make f return 0 where it does not "
        "apply. If f overflows, scale it down or use float64."
    )
