"""Integrals over one range: a glance at the whole of it, and then the lanes that need more."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import is_traced, stored, total_size
from jaxint.core.batching import block_budget
from jaxint.core.compiling import Effort, compiled
from jaxint.core.lanes import Lanes, escalate, pooled
from jaxint.core.status import Status
from jaxint.quadrature.adaptive import pool
from jaxint.quadrature.adaptive.integrands import Derivative, evaluate
from jaxint.quadrature.adaptive.oscillation import may_oscillate, refine_waves
from jaxint.quadrature.adaptive.panel import gauss_rule, interpolate, joined, read
from jaxint.quadrature.adaptive.pieces import LONG
from jaxint.quadrature.adaptive.problem import Outcome, Problem, point_footprint, statuses
from jaxint.quadrature.adaptive.quick import try_quickly
from jaxint.quadrature.adaptive.rounds import refine


def solve_line(problem: Problem) -> Outcome:
    """Integrate between two limits, in either order."""
    return pooled(_solve, problem, problem.outcome, problem.call.is_nested and problem.f.has_edges)


def _solve(problems: Lanes) -> Outcome:
    # Each stage compiles an inner integral again, so such an integrand gets as few as will do.
    f = problems.structure.unflatten(problems.leaves).f
    outcome, is_hard = _untried(problems) if f.is_compound else _glance(problems)
    # The derivative of a curved edge is singular, and a quick pass would spend the budget on it.
    is_careful = is_traced(problems) or (isinstance(f, Derivative) and f.has_edges)
    for stage in (_quick_stage, _careful_stage)[f.is_compound and is_careful :]:
        outcome, is_hard = escalate(is_hard, stage, problems, (outcome, is_hard))
    return outcome


@compiled(effort=Effort.LITTLE)
def _untried(problems: Lanes) -> tuple[Outcome, jax.Array]:
    def one(problem: Problem) -> tuple[Outcome, jax.Array]:
        is_invalid = jnp.isnan(problem.low) | jnp.isnan(problem.high)
        return problem.unsolved(is_invalid), ~is_invalid & (problem.low != problem.high)

    return problems.each(partial(problems.map, one), problems.count)


def effort(problems: Lanes, *_: Any) -> Effort:
    """Return the optimisation that this much work repays."""
    first = problems.structure.unflatten(problems.leaves)
    if problems.count > 256:
        return Effort.FULL
    is_small = total_size(problems) < 64 and first.f.is_brief
    return Effort.LITTLE if is_small else Effort.SOME


@compiled(effort=effort)
def _glance(problems: Lanes) -> tuple[Outcome, jax.Array]:
    """Apply one rule to the whole range, and trust it only if nothing looks suspicious."""
    first = problems.first
    rule = gauss_rule(first.call.glance, first.outcome.value.dtype)
    watched = first.f.watched[:, None]

    def chunk(ids: jax.Array) -> tuple[Outcome, jax.Array]:
        low, high, centre, is_plain = problems.map(_survey, ids)
        length = high - low
        nodes = np.pad(rule.nodes, (0, 1), constant_values=np.nan)[:, None]
        x = jnp.where(
            nodes < 0.5, low[None] + length[None] * nodes, high[None] - length[None] * (1 - nodes)
        )
        x = jnp.where(np.isnan(nodes), centre[None], x)
        parts = list(map(stored, evaluate(problems.select(lambda p: p.f), ids, x)))
        value, error, mass, has_spike = joined([read(part[:, :-1]) for part in parts])
        # A witness that is NaN, or right on a node, tells nothing.
        miss = joined(
            [
                stored(part[:, -1] - interpolate(rule, part, (centre - low) / length))
                for part in parts
            ]
        )
        tolerance = pool.by_region(problems.select(lambda p: p.tolerance), ids)
        error += jnp.where(jnp.isnan(miss), 0, jnp.abs(miss) / 16) + 4 * tolerance.grain * mass
        value, error, mass = (
            length[None] * value,
            *(jnp.abs(length[None]) * x for x in (error, mass)),
        )

        is_met = ~watched | ((error <= tolerance.of(value, mass)) & ~has_spike)
        is_seen = jnp.any(mass > 0, 0) | (not first.call.scans)
        is_empty, is_invalid = low == high, jnp.isnan(low) | jnp.isnan(high)
        is_good = jnp.all(is_met & jnp.isfinite(mass), 0) & is_seen & is_plain
        value, error = (jnp.where(is_empty[None], 0, x).T for x in (value, error))
        status = statuses(
            jnp.ones(value.shape, bool), (is_invalid[:, None], Status.INVALID_PARAMETER)
        )
        evals = first.f.evals(parts[0])
        outcome = Outcome(value, error, status, jnp.zeros_like(value), evals, low)
        return outcome, ~(is_good | is_empty | is_invalid)

    width = block_budget() // (8 * len(rule.nodes) * point_footprint(problems))
    return problems.each(chunk, max(width, 1))


def _survey(problem: Problem) -> tuple[jax.Array, ...]:
    """Return the limits, a place for a witness, and whether one panel could do."""
    zero = np.zeros((), problem.outcome.value.dtype)
    low, high = jnp.asarray(problem.low), jnp.asarray(problem.high)
    left, right = jnp.minimum(low, high), jnp.maximum(low, high)
    marks = problem.f.landmarks(zero, zero + 1)
    smooth, sharp = marks.smooth, jnp.concatenate([marks.sharp, problem.points])
    is_inside = (smooth > left) & (smooth < right)
    first = jnp.min(smooth, where=is_inside, initial=np.inf)
    last = jnp.max(smooth, where=is_inside, initial=-np.inf)
    is_single = ~(last - first > 16 * np.finfo(zero.dtype).eps * jnp.abs(first))
    is_plain = is_single & ~jnp.any((sharp > left) & (sharp < right)) & (right - left <= LONG)
    return low, high, jnp.where(first <= last, first, low / 2 + high / 2), is_plain


@compiled(effort=effort)
def _quick_stage(problems: Lanes, sofar: tuple[Outcome, jax.Array]) -> tuple[Outcome, jax.Array]:
    def attempt(state: tuple[Outcome, jax.Array]) -> tuple[Outcome, jax.Array]:
        outcome = _redo(try_quickly, 128, problems, *state)
        return outcome, state[1] & (outcome.status.max(-1) == Status.TOLERANCE_NOT_MET)

    outcome, _ = lax.while_loop(lambda state: state[1].any(), attempt, sofar)
    return outcome, sofar[1] & (outcome.status.max(-1) > 0)


@compiled(effort=effort)
def _careful_stage(problems: Lanes, sofar: tuple[Outcome, jax.Array]) -> tuple[Outcome, jax.Array]:
    def attempt(problem: Problem, is_wanted: jax.Array, _: Outcome) -> Outcome:
        return refine_waves(problem, is_wanted) if has_waves else refine(problem, is_wanted)[0]

    has_waves = may_oscillate(problems.first)
    return _redo(attempt, 1024, problems, *sofar), sofar[1]


def _redo(
    attempt: Any, load: int, problems: Lanes, outcome: Outcome, is_hard: jax.Array
) -> Outcome:
    """Attempt the hard lanes with their limits in order. One takes ``load`` numbers or so."""

    def one(problem: Problem, is_wanted: jax.Array, earlier: Outcome) -> Outcome:
        left, right = jnp.minimum(problem.low, problem.high), jnp.maximum(problem.low, problem.high)
        found = attempt(replace(problem, low=left, high=right), is_wanted, earlier)
        value = jnp.where(problem.low > problem.high, -found.value, found.value)
        return found._replace(value=value, evals=found.evals + earlier.evals)

    first = problems.first
    load *= max(first.f.size, problems.own_size // 16, len(first.points) // 16, 1)
    return problems.redo(
        partial(problems.map, one), is_hard, outcome, max(block_budget() // load, 1)
    )
