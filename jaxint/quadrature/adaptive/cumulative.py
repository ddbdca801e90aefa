"""Integrals from one limit to many: each gap between neighbours is a lane, and they add up."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.batching import any_lane
from jaxint.core.compiling import Effort, compiled
from jaxint.core.status import Status
from jaxint.quadrature.adaptive.line import solve_line
from jaxint.quadrature.adaptive.problem import Outcome, Problem

_MANY = 64  # with this many gaps, they are a fine scan in themselves


def solve_cumulative(problem: Problem) -> Outcome:
    """Return an outcome whose first four parts have a leading axis of upper limits."""
    starts, stops, ranks = _gaps(problem.low, problem.high)
    is_many = len(starts) >= _MANY
    call = replace(problem.call, glance=12 if is_many else 32, scans=not is_many)

    def gap(start: jax.Array, stop: jax.Array) -> Outcome:
        return solve_line(replace(problem, low=start, high=stop, call=call))

    return _add_up(problem, jax.vmap(gap)(starts, stops), starts, stops, ranks)


@compiled(effort=Effort.SOME)
def _gaps(low: jax.Array, highs: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the gaps in order, each directed away from ``low``, and the gap of each limit."""
    index = jnp.arange(len(highs), dtype=np.int32)

    def flip(bits: jax.Array) -> jax.Array:
        return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)

    def sort() -> tuple[jax.Array, jax.Array]:
        """XLA sorts bare integers ten times as fast as floats, or as pairs."""
        keys = flip(lax.bitcast_convert_type(highs, f"int{8 * highs.dtype.itemsize}"))
        ordered = lax.sort(keys, is_stable=False)
        ranks = jnp.searchsorted(ordered, keys).astype(np.int32)
        return lax.bitcast_convert_type(flip(ordered), highs.dtype), ranks

    is_unsorted = ~jnp.all(highs[1:] >= highs[:-1])
    stops, ranks = lax.cond(any_lane(is_unsorted), sort, lambda: (highs, index))
    padded = jnp.concatenate([low[None], stops, low[None]])
    starts = jnp.where(stops >= low, jnp.maximum(padded[:-2], low), jnp.fmin(padded[2:], low))
    return starts, stops, ranks


@compiled(effort=Effort.SOME)
def _add_up(
    problem: Problem, gaps: Outcome, starts: jax.Array, stops: jax.Array, ranks: jax.Array
) -> Outcome:
    is_above, dtype = (stops >= problem.low)[:, None], gaps.value.dtype

    def outward(terms: jax.Array) -> jax.Array:
        above, below = jnp.where(is_above, terms, 0), jnp.where(is_above, 0, terms)
        return jnp.where(is_above, lax.cumsum(above), lax.cumsum(below, reverse=True))

    # A gap may miss its own tolerance, or be all zero, where that is lost in the sum.
    is_grave = (gaps.status > Status.TOLERANCE_NOT_MET) & (gaps.status != Status.ALL_ZERO)
    is_missed = gaps.status == Status.TOLERANCE_NOT_MET
    columns = gaps.value, jnp.abs(gaps.value), gaps.error, jnp.where(is_missed, gaps.error, 0)
    value, mass, error, excess = jnp.split(outward(jnp.concatenate(columns, 1)), 4, 1)
    is_short = ~(excess <= problem.tolerance.of(mass, mass))
    status = jnp.where(is_grave, gaps.status, is_short * np.int32(Status.TOLERANCE_NOT_MET))
    is_blank = jnp.all(gaps.error == 0) & jnp.any(starts != stops) & problem.needs_mass
    status = jnp.where(is_blank & ~is_grave, np.int32(Status.ALL_ZERO), status)
    error += 4 * np.finfo(dtype).eps * mass

    place = gaps.place[
        jnp.argmax(jnp.where(is_grave, jnp.inf, jnp.where(is_missed, gaps.error, 0)).max(1))
    ]
    return Outcome(value[ranks], error[ranks], status, gaps.steepness, gaps.evals.sum(), place)
