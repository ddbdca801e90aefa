"""What one careful pass amounts to: a value, an error, and what is wrong if anything is."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.core.status import Status
from jaxint.quadrature.adaptive.ends import RUNGS, End
from jaxint.quadrature.adaptive.pieces import Depths, Halves
from jaxint.quadrature.adaptive.problem import Outcome, Problem, statuses
from jaxint.quadrature.adaptive.sweep import Tally


class Findings(NamedTuple):
    """The grounds for another pass."""

    outcome: Outcome
    mass: jax.Array
    allowed: jax.Array
    is_met: jax.Array
    is_zero: jax.Array
    is_final: jax.Array  # a NaN or a divergence that no further pass would mend
    can_deepen: jax.Array  # by half: its end is not good enough, and its cut can move


def review(
    problem: Problem, halves: Halves, depth: jax.Array, floor: jax.Array, tally: Tally, end: End
) -> Findings:
    """Add the ends to the panels, and judge the sum. ``floor`` is a further absolute tolerance."""
    tolerance, watched, dtype = problem.tolerance, problem.f.watched, tally.value.dtype
    is_deepest = end.is_spent & ((halves.anchor == 0) | halves.is_far)
    is_deepest |= depth >= Depths.of(dtype).most
    end_errors = end.error + jnp.where(is_deepest[:, None], 0, end.surprise)
    value, mass = tally.value + end.value.sum(0), tally.mass + jnp.abs(end.value).sum(0)
    error = tally.bound + tally.noise + end_errors.sum(0) + 4 * tolerance.grain * mass
    allowed = jnp.maximum(tolerance.of(value, mass), floor)
    is_end_poor = watched[None] & ~(end_errors <= allowed[None] / 4)
    grows = end.grows & is_end_poor
    is_met = ~watched | ((error <= allowed) & ~grows.any(0))

    void_counts, void_place = _find_void(halves, tally)
    has_void = void_counts & (tally.voids > 0) | ~jnp.isfinite(mass)
    is_zero = (mass == 0) & (error == 0)
    status = statuses(
        is_met,
        (has_void, Status.NOT_FINITE),
        (grows.any(0), Status.DIVERGENT),
        (is_zero.all() & problem.needs_mass, Status.ALL_ZERO),
    )
    poorest = jnp.argmax(is_end_poor.any(1) + 2 * grows.any(1).astype(np.int32))
    tip = jnp.where(halves.is_far, halves.sign * jnp.inf, halves.anchor)[poorest]
    place = jnp.where(has_void.any(), void_place, jnp.where(is_end_poor.any(), tip, tally.place))
    evals = tally.evals + RUNGS * tally.is_open.sum().astype(dtype)
    is_final = has_void.any() | jnp.any(grows & (is_deepest | end.is_spent)[:, None])
    outcome = Outcome(value, error, status, tally.steepness, evals, place)
    can_deepen = is_end_poor.any(1) & ~is_deepest
    return Findings(outcome, mass, allowed, is_met, is_zero, is_final, can_deepen)


def _find_void(halves: Halves, tally: Tally) -> tuple[jax.Array, jax.Array]:
    """Say whether f is NaN or infinite on a stretch that counts, and where.

    A stretch does not count if f died away well before it, on the way out to a limit.
    """

    def span(extent: jax.Array) -> tuple[jax.Array, jax.Array]:
        near, far = (halves.anchor + halves.sign * extent[:, i] for i in (0, 1))
        return jnp.where(halves.sign > 0, near, far), jnp.where(halves.sign > 0, far, near)

    (starts, stops), (first, last) = span(tally.void), span(tally.live)
    first, last = first.min(), last.max()
    margin = jnp.minimum(last - first, jnp.maximum(jnp.abs(first), jnp.abs(last))) / 64
    is_outside = (stops < first - margin) | (starts > last + margin)
    is_outermost = (halves.anchor <= first) | (halves.anchor >= last)
    lives = jnp.isfinite(tally.live[:, 0])
    is_by_limit = lives & is_outermost & (1.25 * tally.void[:, 1] < tally.live[:, 0])
    counts = (starts <= stops) & ~((is_outside & (first <= last)) | is_by_limit)
    middle = jnp.where(
        jnp.isinf(stops), starts, jnp.where(jnp.isinf(starts), stops, starts / 2 + stops / 2)
    )
    return counts.any(), middle[jnp.argmax(counts)]
