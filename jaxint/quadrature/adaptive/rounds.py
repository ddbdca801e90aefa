"""Passes over one range, each mending what the last one found, until the tolerance is met."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.status import Status
from jaxint.quadrature.adaptive import ends
from jaxint.quadrature.adaptive.pieces import Depths, Halves, breakpoints, halve, with_cuts
from jaxint.quadrature.adaptive.pool import Aim
from jaxint.quadrature.adaptive.problem import ULPS, Outcome, Problem, statuses
from jaxint.quadrature.adaptive.sweep import Orders, Tally, sweep

FOUND_POINTS = 6  # singular points that can be located without help
_ROUNDS = 16
_SOME_SCAN, _FINE_SCAN = 16.0, 256.0


class _Plan(NamedTuple):
    aim: Aim
    found: jax.Array  # singular points, and then NaNs
    depth: jax.Array
    scan: jax.Array
    floor: jax.Array  # an absolute tolerance for components that are all rounding error
    rounds: jax.Array  # left


def refine(problem: Problem, is_wanted: jax.Array) -> tuple[Outcome, jax.Array]:
    """Return the outcome for limits that are in order, and the integral of ``|f|`` and its zeros."""
    dtype = problem.outcome.value.dtype
    zero, (points, nudge) = np.zeros((), dtype), breakpoints(problem.f, problem.points)

    def attempt(state: Any) -> Any:
        plan, best, _ = state
        left = problem.tolerance.evals - best.evals
        aim = plan.aim._replace(
            evals=jnp.where((plan.floor > 0) | (problem.f.size == 1), left, left / 2)
        )
        high = jnp.where(plan.rounds > 0, problem.high, problem.low)
        halves = with_cuts(halve(problem.low, high, jnp.append(points, plan.found)), plan.depth)
        tally = sweep(Orders(problem, halves, aim, plan.scan, nudge))
        end = ends.beyond_cuts(problem, halves, tally.is_open)
        outcome, mass, plan = _review(problem, plan._replace(aim=aim), halves, tally, end)
        return plan, best.or_better(outcome), mass

    depth = jnp.zeros(2 * (len(points) + FOUND_POINTS + 1), np.int32)
    found = jnp.full(FOUND_POINTS, np.nan, dtype)
    plan = _Plan(
        Aim.first(problem, 1 / 32), found, depth, zero, zero, is_wanted * np.int32(_ROUNDS)
    )
    best = problem.unsolved(np.False_)
    state = plan, best, jnp.stack([best.value] * 2)
    return lax.while_loop(lambda state: state[0].rounds > 0, attempt, state)[1:]


def _review(
    problem: Problem, plan: _Plan, halves: Halves, tally: Tally, end: ends.End
) -> tuple[Outcome, jax.Array, _Plan]:
    tolerance, watched, dtype = problem.tolerance, problem.f.watched, tally.value.dtype
    is_deepest = (plan.depth >= Depths.of(dtype).most) | (
        end.is_spent & ((halves.anchor == 0) | halves.is_far)
    )
    end_errors = end.error + jnp.where(is_deepest[:, None], 0, end.surprise)
    value, mass = tally.value + end.value.sum(0), tally.mass + jnp.abs(end.value).sum(0)
    error = tally.bound + tally.noise + end_errors.sum(0) + 4 * tolerance.grain * mass
    allowed = jnp.maximum(tolerance.of(value, mass), plan.floor)
    # The partial sum at a divergent end is large, and must not make room for its own error.
    is_end_poor = watched[None] & ~(end_errors <= allowed[None] / 4)
    grows = end.grows & is_end_poor
    is_met = ~watched | ((error <= allowed) & ~grows.any(0))

    is_fatal, void_place = _find_void(halves, tally)
    has_void = is_fatal & (tally.voids > 0) | ~jnp.isfinite(mass)
    is_final = is_deepest | end.is_spent
    diverges = jnp.any(grows & is_final[:, None], 0)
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
    evals = tally.evals + ends.RUNGS * tally.is_open.sum().astype(dtype)
    outcome = Outcome(value, error, status, tally.steepness, evals, place)

    fails = ~is_met.all() & ~has_void.any() & ~diverges.any()
    is_spent = tally.evals >= plan.aim.evals
    is_sweep_poor = fails & jnp.any(watched & (tally.bound + tally.noise > allowed / 2))
    free, close = jnp.isnan(plan.found), 16 * np.finfo(dtype).eps * jnp.abs(tally.place)
    is_new = free.any() & ~jnp.any(jnp.abs(halves.anchor - tally.place) <= close)
    is_hit = (tally.stuck == 2) & (tally.voids == 0).all() & ~diverges.any()
    adds_point = is_new & (is_hit | (is_sweep_poor & (tally.stuck > 0)))
    deepens = fails & ~adds_point & is_end_poor.any(1) & ~is_deepest
    floor = ULPS * tolerance.grain * mass.max()
    relents = fails & is_spent & (plan.floor == 0) & jnp.any(~is_met & (allowed < floor))
    aim = plan.aim.tightened(allowed, tally.bound * watched, tally.noise * watched, tally.panels)
    is_hopeless = is_spent | ((tally.stuck > 0) & (plan.aim.known > 0).any())
    tightens = is_sweep_poor & ~(adds_point | deepens.any() | is_hopeless)
    wanted = jnp.where(is_zero.all() & problem.needs_mass, _FINE_SCAN, _SOME_SCAN)
    scans = is_zero[: problem.f.primal_size].any() & (plan.scan < wanted) & problem.call.scans
    goes_on = adds_point | deepens.any() | relents | tightens | scans
    known = jnp.where(relents, jnp.maximum(allowed, floor), plan.aim.known)
    revised = _Plan(
        jax.tree.map(lambda x, y: jnp.where(tightens, x, y), aim, plan.aim._replace(known=known)),
        jnp.where(
            adds_point & (np.arange(FOUND_POINTS) == jnp.argmax(free)), tally.place, plan.found
        ),
        jnp.where(
            adds_point,
            0,
            plan.depth
            + deepens
            + np.int32(Depths.of(dtype).most // 2) * (scans & (wanted == _FINE_SCAN)),
        ),
        jnp.where(scans, wanted, plan.scan).astype(dtype),
        jnp.where(relents, floor, plan.floor),
        jnp.where(goes_on & (~is_spent | relents), plan.rounds - 1, 0),
    )
    return outcome, jnp.stack([mass, tally.crossings]), revised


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
