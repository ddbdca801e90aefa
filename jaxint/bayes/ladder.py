"""Going on from the cheap proposal to richer ones, for as long as the diagnostics ask."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.approximation.model import Model
from jaxint.bayes.adapt import MAX_ROUNDS, adapt
from jaxint.bayes.fence import find_fence
from jaxint.bayes.proposal import MAX_COMPONENTS, Student
from jaxint.bayes.search import Modes, find_modes
from jaxint.bayes.source import Settings, Source, Stage, blank, select
from jaxint.bayes.summary import Attempt, moments_problem, summarise
from jaxint.bayes.training import train
from jaxint.core.arrays import is_traced
from jaxint.core.batching import any_lane
from jaxint.core.compiling import Effort, compiled, pipelined
from jaxint.sampling.points import Plan
from jaxint.sampling.problem import Problem
from jaxint.sampling.stream import Totals, effort_to_stream, no_totals, stream


_MIXTURE_SIZE = 12  # with more parameters, a mixture at one mode does not succeed where a flow fails


class Rung(NamedTuple):
    """The best attempt so far, and what it came from."""

    source: Source
    totals: Totals
    attempt: Attempt


def climb(key: jax.Array, model: Model, start: jax.Array, settings: Settings) -> tuple[Modes, Rung]:
    """Return the modes, and the last rung that was needed. Nothing here has derivatives."""
    if settings.stages == (Stage.FLOW,):
        modes = find_modes(model, start)
        source = Source(key, model, None, modes.proposal, None, find_fence(model, modes.top), settings)
        return modes, _flow(start, modes, source)
    modes, rung = _first(key, model, start, settings)
    if is_traced(rung.attempt.wants_more):
        return modes, _escalate_traced(start, modes, rung)
    if not rung.attempt.wants_more:
        return modes, rung
    rung = _fenced(modes, rung)
    return modes, _turn(start, modes, 1, _turn(start, modes, 0, rung))


@pipelined
def _first(key: jax.Array, model: Model, start: jax.Array, settings: Settings) -> tuple[Modes, Rung]:
    modes = find_modes(model, start)
    single, whole, is_promising = _adapt_single(Stage.FLOW in settings.stages, key, model, modes)
    problem = moments_problem(model, single)
    totals = _stream_if(key, problem, settings.plan, is_promising)
    attempt = summarise(key, problem, settings.plan, totals, modes, settings.throw)
    source = Source(key, model, np.int32(Stage.SINGLE), whole, None, None, settings)
    return modes, Rung(source, totals, attempt)


@compiled(0, effort=Effort.SOME)
def _adapt_single(
    has_flow: bool, key: jax.Array, model: Model, modes: Modes
) -> tuple[Student, Student, jax.Array]:
    """Weighted moments mend a poor start in few dimensions, but in many a flow is quicker."""
    rounds = min(max(64 // model.space.size, 1), MAX_ROUNDS) if has_flow else MAX_ROUNDS
    single, is_promising = adapt(1, key, model, modes.proposal, jnp.where(modes.is_mixed, 0, rounds))
    return single, single.resized(MAX_COMPONENTS), is_promising


@compiled(effort=effort_to_stream)
def _stream_if(key: jax.Array, problem: Problem, plan: Plan, is_wanted: jax.Array) -> Totals:
    """Totals of no points make a poor attempt."""
    return lax.cond(
        any_lane(is_wanted), lambda: stream(key, problem, plan), lambda: no_totals(problem, plan)
    )


def _weighed(stage: Stage, modes: Modes, source: Source) -> Rung:
    key, (plan, throw) = source.key, (source.settings.plan, source.settings.throw)
    problem = moments_problem(source.target(stage), source.proposal(stage))
    totals = stream(key, problem, plan)
    attempt = summarise(key, problem, plan, totals, modes, throw)
    return Rung(source._replace(stage=np.int32(stage)), totals, attempt)


@pipelined
def _mixture(start: jax.Array, modes: Modes, source: Source) -> Rung:
    first = select(modes.is_mixed, modes.proposal, source.student)
    target = source.target(Stage.MIXTURE)
    student = adapt(MAX_COMPONENTS, source.key, target, first, np.int32(MAX_ROUNDS))[0]
    return _weighed(Stage.MIXTURE, modes, source._replace(student=student))


@pipelined
def _flow(start: jax.Array, modes: Modes, source: Source) -> Rung:
    bent = train(source.key, source.target(Stage.FLOW), start, modes.top)
    return _weighed(Stage.FLOW, modes, source._replace(bent=bent))


def _fenced(modes: Modes, rung: Rung) -> Rung:
    fence = find_fence(rung.source.model, modes.top)
    return rung._replace(source=rung.source._replace(fence=fence))


def _turn(start: jax.Array, modes: Modes, turn: Any, rung: Rung) -> Rung:
    """Several modes, or one parameter, call for the mixture first. All else tries the flow first."""
    source = rung.source
    has_flow = Stage.FLOW in source.settings.stages
    is_due = jnp.logical_or(modes.is_mixed, source.model.space.size == 1 or not has_flow)
    is_due = jnp.where(turn == 0, is_due, ~is_due & (source.model.space.size <= _MIXTURE_SIZE))
    rung = _try(is_due, partial(_mixture, start, modes), rung)
    return _try(turn == 0, partial(_flow, start, modes), rung) if has_flow else rung


def _try(is_due: Any, stage: Callable[[Source], Rung], old: Rung) -> Rung:
    is_wanted = is_due & old.attempt.wants_more

    def run() -> Rung:
        new = stage(old.source)
        return select(is_wanted & _is_better(new.attempt, old.attempt), new, old)

    if is_traced(is_wanted):
        return lax.cond(any_lane(is_wanted), run, lambda: old)
    return run() if is_wanted else old


@compiled(effort=Effort.LITTLE)
def _is_better(new: Attempt, old: Attempt) -> jax.Array:
    """A proposal that misses mass finds too little evidence, and its error does not show it."""
    ours, theirs = new.summary.log_evidence, old.summary.log_evidence
    is_short = ours.value < theirs.value - 4 * jnp.hypot(ours.error, theirs.error)
    is_long = ours.value > theirs.value + 4 * jnp.hypot(ours.error, theirs.error)
    is_looser = ours.error > 3 * theirs.error
    return old.is_poor | (~new.is_poor & ~is_short & (is_long | ~is_looser))


@jax.jit
def _escalate_traced(start: jax.Array, modes: Modes, rung: Rung) -> Rung:
    """Every branch must return the same structure, so what is not fitted yet starts as zeros."""
    source = rung.source._replace(fence=(modes.top.point, modes.top.point))
    if Stage.FLOW in source.settings.stages:
        shapes = jax.eval_shape(train, source.key, source.target(Stage.FLOW), start, modes.top)
        source = source._replace(bent=blank(shapes))

    def escalate(rung: Rung) -> Rung:
        return lax.fori_loop(0, 2, partial(_turn, start, modes), _fenced(modes, rung))

    is_wanted = any_lane(rung.attempt.wants_more)
    return lax.cond(is_wanted, escalate, lambda rung: rung, rung._replace(source=source))
