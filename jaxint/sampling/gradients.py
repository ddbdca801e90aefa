"""Pathwise derivatives of a sampled answer, by replaying its points."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.batching import any_lane
from jaxint.core.block_sum import block_sum
from jaxint.core.derivatives import inspected, with_derivatives
from jaxint.core.failure import refuse_nan
from jaxint.sampling import guard
from jaxint.sampling.jumps import Terrain
from jaxint.sampling.points import Block, Plan, Points, over_block
from jaxint.sampling.problem import Answer, Problem
from jaxint.sampling.stream import NOWHERE, Marks, block_footprint


class Run(NamedTuple):
    """All that it takes to replay a run. Only ``problem`` carries derivatives."""

    problem: Problem
    key: jax.Array
    plan: Plan
    answer: Answer
    scale: Answer
    marks: Marks


def differentiable(run: Run, throw: bool) -> Answer:
    """Return the run's answer, with its derivatives in the problem's parameters."""
    still = jax.tree.map(jnp.zeros_like, run.answer)
    change = with_derivatives(still, partial(_mean_influence, throw), run, _adapted)
    return run.problem.moved(run.answer, change)


def _adapted(run: Run, moving: list[bool]) -> Run:
    """Let the problem choose other points for these derivatives. Any of those may not count."""
    if run.problem.for_derivatives is None:
        return run
    marks = jax.tree.unflatten(jax.tree.structure(run), moving).problem
    problem = run.problem.for_derivatives(run.key, run.problem, marks)
    counted = _first_counted(run.key, lax.stop_gradient(problem), run.plan)
    # True, but not a constant: XLA would fuse the screening into each kernel that follows it.
    may_drop = jnp.any(counted != NOWHERE)
    return run._replace(problem=problem, marks=Marks(run.marks.faulty, counted, may_drop))


@jax.jit
def _first_counted(key: jax.Array, problem: Problem, plan: Plan) -> jax.Array:
    first = Points.of(key, plan, problem.dist.dimension).block(np.uint32(0), 1)
    counts = over_block(partial(_counts, problem.prepared(1)), first)[:, 0]
    return jnp.where(counts, np.uint32(0), NOWHERE)


def _counts(problem: Problem, tails: jax.Array, key: jax.Array) -> jax.Array:
    return problem.screen(problem.terms(tails, key))[1]


def _mean_influence(throw: bool, run: Run) -> Answer:
    problem, plan = run.problem.prepared(run.plan.draws), run.plan
    points = Points.of(run.key, plan, problem.dist.dimension)
    replicate = jnp.argmin(run.marks.counted)
    counted = points.at(jnp.where(run.marks.counted == NOWHERE, 0, run.marks.counted)[:, None])
    stand_in = Block(counted.tails[:, replicate], counted.keys[replicate])
    args = problem, points, run.answer, stand_in, run.marks.has_dropped
    footprint = block_footprint(problem.footprint(), plan)
    on_nan = partial(refuse_nan, problem.caller) if throw else None
    mean = block_sum(
        _block_influence, args, run.answer, plan.length, footprint, on_nan, plan.reached
    )
    return inspected(mean, partial(_inspect, throw), run) if problem.checks_gradient else mean


def _inspect(throw: bool, run: Run, moving: list[bool], order: int) -> jax.Array:
    own = jax.tree.leaves(jax.tree.unflatten(jax.tree.structure(run), moving).problem)
    terrain = Terrain(run.problem, own, order, run.answer, run.scale)
    return guard.inspect(terrain, run.key, run.plan.draws, throw)


def _block_influence(args: Any, start: Any, width: int) -> Answer:
    problem, points, answer, stand_in, has_dropped = args
    block, inside = points.block(start, width), points.inside(start, width)
    counts = partial(_counts, lax.stop_gradient(problem))

    # A NaN at a point that does not count would still reach the gradient, as zero times NaN.
    everywhere = jnp.ones(block.keys.shape, bool)
    used = lax.cond(any_lane(has_dropped), lambda: over_block(counts, block), lambda: everywhere)
    used &= everywhere if inside is None else inside
    safe = Block(
        jnp.where(used[None], block.tails, stand_in.tails[..., None]),
        jnp.where(used, block.keys, stand_in.keys[None]),
    )

    def influence(tails: jax.Array, key: jax.Array, used: jax.Array) -> Answer:
        own = problem.influence(problem.terms(tails, key), answer)
        return jax.tree.map(lambda leaf: jnp.where(used, leaf, 0), own)

    shares = over_block(influence, safe, used, differentiable=True)
    count = points.plan.taken * points.plan.copies
    return jax.tree.map(lambda leaf: leaf.sum((-2, -1)) / count, shares)
