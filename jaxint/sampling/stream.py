"""The one loop that streams points through a problem, block by block."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import working_dtype
from jaxint.core.batching import in_chunks
from jaxint.core.block_sum import block_width, fold_blocks
from jaxint.core.compiling import Effort, compiled
from jaxint.sampling import pareto
from jaxint.sampling.points import Plan, Points, indices, over_block
from jaxint.sampling.problem import Problem
from jaxint.sampling.tally import LogMoments, Moments

NOWHERE = np.uint32(2**32 - 1)
_SHORT_RUN = 2**16  # up to here, a faster loop would not repay its compilation
_CPU_WIDTH = 8  # a CPU block is sized as if a point were this wide at least, to stay in cache


class Totals(NamedTuple):
    """Everything that is kept of the points."""

    values: list[Any]  # Moments, or LogMoments, for each leaf of f's result
    weights: LogMoments | None
    slots: jax.Array | None
    first_faulty: jax.Array  # an index in each replicate, or NOWHERE
    first_counted: jax.Array
    has_dropped: jax.Array  # whether any point did not count


def block_footprint(problem_footprint: int, replicates: int) -> int:
    """Return the numbers that a block holds for each index."""
    return replicates * max(problem_footprint, _CPU_WIDTH)


def stream(key: jax.Array, problem: Problem, plan: Plan) -> Totals:
    """Evaluate the problem at all the points. The totals carry no derivatives."""
    return (_long if plan.draws > _SHORT_RUN else _short)(key, problem, plan)


def _totals(key: jax.Array, problem: Problem, plan: Plan) -> Totals:
    problem = lax.stop_gradient(problem).prepared(plan.draws)
    footprint = block_footprint(problem.footprint(), plan.replicates)
    width = block_width(plan.length, footprint)
    return in_chunks(partial(_stream, width), footprint * width)(key, problem, plan)


_short, _long = (compiled(effort=effort)(_totals) for effort in (Effort.SOME, Effort.FULL))


def _stream(width: int, key: jax.Array, problem: Problem, plan: Plan) -> Totals:
    points = Points.of(key, plan, problem.dist.dimension)

    # XLA repeats cheap work for each of its uses, but never a division. This one is by 1, in a form
    # that XLA cannot see through, so the user's function runs once for each point.
    one = (points.key_seeds[0][0] | 1).clip(0, 1).astype(working_dtype())

    def evaluate(tails: jax.Array, key: jax.Array, inside: jax.Array) -> Any:
        terms, counts, faulty = problem.screen(
            jax.tree.map(lambda y: y / one, problem.terms(tails, key))
        )
        terms = problem.silenced(terms, inside)
        return terms.log_weight, problem.summands(terms), counts & inside, faulty & inside

    def step(totals: Totals, start: Any) -> Totals:
        block, inside = points.block(start, width), points.inside(start, width)
        mask = jnp.broadcast_to(True if inside is None else inside, block.keys.shape)
        log_weights, values, counts, faulty = over_block(evaluate, block, mask)
        pairs = zip(totals.values, jax.tree.leaves(values), strict=True)
        weights, slots = totals.weights, totals.slots
        if weights is not None and problem.is_ratio:
            _, scaled, factor = weights.rescale(log_weights)
            is_first = factor < np.finfo(factor.dtype).eps ** 2
            tallies = [old.weights_scaled(factor).add(new, scaled, is_first) for old, new in pairs]
        else:
            tallies = [old.add(new, inside, start == 0) for old, new in pairs]
        if weights is not None and slots is not None:
            weights = weights.add(log_weights, inside, start == 0)
            slots = pareto.fill_slots(slots, log_weights, start)

        def first(earlier: jax.Array, where: jax.Array) -> jax.Array:
            return jnp.minimum(earlier, jnp.where(where, indices(start, width), NOWHERE).min(1))

        firsts = first(totals.first_faulty, faulty), first(totals.first_counted, counts)
        return Totals(tallies, weights, slots, *firsts, totals.has_dropped | (mask & ~counts).any())

    kind = LogMoments if problem.log else Moments
    shapes = jax.tree.leaves(problem.output())
    is_weighted = problem.target is not None
    nowhere = jnp.full(plan.replicates, NOWHERE)
    empty = Totals(
        [kind.empty(leaf.shape, leaf.dtype, plan.replicates) for leaf in shapes],
        LogMoments.empty((), working_dtype(), plan.replicates) if is_weighted else None,
        pareto.empty_slots(plan, working_dtype()) if is_weighted else None,
        nowhere,
        nowhere,
        jnp.bool_(False),
    )
    return fold_blocks(step, empty, plan.length, width)
