"""One adaptive pass over the pieces of many ranges."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.core.arrays import stored
from jaxint.core.lanes import Lanes, pooled
from jaxint.core.sums import Compensated
from jaxint.quadrature.adaptive import pool
from jaxint.quadrature.adaptive.block import NODES, Block, look, work
from jaxint.quadrature.adaptive.pieces import LONG, Halves
from jaxint.quadrature.adaptive.pool import Aim, lookup
from jaxint.quadrature.adaptive.problem import Problem, Tolerance

_PADDING, _DONE, _SPLIT, _OPEN, _FAILED = range(5)


class Orders(NamedTuple):
    """What one lane's pass is to do."""

    problem: Problem
    halves: Halves
    aim: Aim
    scan: jax.Array  # if positive, panels are split until a half has about this many
    nudge: jax.Array  # how far from an anchor at zero its witness stands


class Tally(NamedTuple):
    """What a pass found. The first seven are by component."""

    value: jax.Array
    bound: jax.Array  # errors that add up
    noise: jax.Array  # errors that add in squares
    mass: jax.Array
    voids: jax.Array  # the number of panels that are NaN or infinite all over
    steepness: jax.Array
    crossings: jax.Array  # of zero
    panels: jax.Array
    evals: jax.Array
    stuck: jax.Array  # 1 if floats ran out around ``place``, and 2 if f is not finite there
    place: jax.Array  # of the worst panel that could not be split
    is_open: jax.Array  # by half: its end is left for extrapolation
    live: jax.Array  # by half: the least and the greatest distance at which f matters
    void: jax.Array  # the same for where it is not finite


class _State(NamedTuple):
    sums: Compensated
    largest: jax.Array
    marks: jax.Array
    worst: jax.Array


def sweep(orders: Orders) -> Tally:
    """Refine each panel until it meets the aim, and add them up."""
    vector, scalar = orders.problem.outcome.value, orders.problem.outcome.evals
    count = len(orders.halves.anchor)
    flags = jax.ShapeDtypeStruct((count,), bool)
    extent = jax.ShapeDtypeStruct((count, 2), vector.dtype)
    return pooled(
        _sweep, orders, Tally._make([*[vector] * 7, *[scalar] * 4, flags, extent, extent])
    )


def _sweep(lanes: Lanes) -> Tally:
    problem = lanes.first.problem
    dtype, size = problem.outcome.value.dtype, problem.f.size
    halves = lanes.select(lambda o: o.halves).map(
        lambda x: x, jnp.arange(lanes.count, dtype=np.int32)
    )
    count = halves.anchor.shape[1]
    kinds = 5 + problem.call.minds_jumps + problem.call.counts_waves
    state = _State(
        Compensated.zeros((lanes.count, kinds * size + 2), dtype),
        jnp.zeros((lanes.count, size), dtype),
        jnp.full((lanes.count * count, 5 + size), -jnp.inf, dtype),
        jnp.zeros((lanes.count, 3), dtype),
    )
    step = partial(_step, lanes, not problem.f.has_edges)
    problems = lanes.select(lambda o: o.problem)
    state = work(problems, halves, step, lambda state: state.sums.rounded[:, -1], state)

    sums, marks = state.sums.value, state.marks.reshape(lanes.count, count, -1)
    value, bound, noise, mass, voids, *extras = jnp.split(sums[:, :-2], kinds, 1)
    # The root of a sum of squares is at most this, which cannot overflow.
    noise = jnp.sqrt(noise) * jnp.sqrt(jnp.maximum(marks[..., 5:].max(1), 0))
    zeros = jnp.zeros_like(mass)
    steepness = jnp.where(mass > 0, extras[0] / mass, 0) if problem.call.minds_jumps else zeros
    crossings = extras[-1] if problem.call.counts_waves else zeros
    live, void = (jnp.stack([-marks[..., i], marks[..., i + 1]], -1) for i in (1, 3))
    trouble = state.worst[:, 2], state.worst[:, 1], marks[..., 0] > 0, live, void
    return lanes.shaped(
        Tally._make(
            [value, bound, noise, mass, voids, steepness, crossings, *sums[:, -2:].T, *trouble]
        )
    )


def _step(
    lanes: Lanes, is_continuous: bool, state: _State, block: Block, lane: jax.Array, has_room: Any
) -> tuple[_State, jax.Array, jax.Array]:
    problem, info, one = lanes.first.problem, np.finfo(block.low.dtype), jnp.abs(block.sign)
    watched, low, high = problem.f.watched[:, None], block.low, block.high
    settings = lanes.select(lambda o: (o.problem.tolerance, o.aim, o.scan, o.nudge))
    tolerance, aim, (scan,), (nudge,) = pool.by_region(settings, lane)
    seen = look(lanes.select(lambda o: o.problem.f), lane, block, nudge)
    values, (value, error, mass, _) = seen.values, seen.reading
    is_bad = ~jnp.isfinite(error + mass)
    value, error, mass = (jnp.where(is_bad, 0, each) for each in (value, error, mass))

    narrowness = block.narrowness
    floats = 1 / (info.eps * narrowness)
    # Only a singular point is followed so far, and it may hide beneath a large smooth part.
    is_rough = (floats < 256)[None] | ((narrowness > 1e4)[None] & (error > 1e-4 * mass))
    error = jnp.where(is_rough, 3 * error, error)
    is_resolved = block.is_real[None] & (error < 0.1 * jnp.abs(value))
    largest = pool.raised(state.largest, lane, jnp.where(is_resolved, jnp.abs(value), 0))
    size = aim.size(tolerance, lookup(largest, lane))
    is_met, is_noise = _judge(error, mass, size, tolerance, aim, narrowness[None])
    is_met = jnp.all((is_met | ~watched) & ~is_bad, 0) & ~seen.is_rising
    is_forced = seen.is_suspect | _is_coarse(block, scan)

    is_tiny = (floats <= 2) | (high < info.tiny * 2**20)
    is_blank = ~jnp.isfinite(values[:, 1 : NODES - 1 : NODES // 3 - 1]).any(1)
    can_split = has_room & (block.spent < aim.evals[0]) & ~is_tiny & ~block.is_at_cut
    fate = jnp.select(
        [
            ~block.is_real,
            is_blank.any(0),
            can_split & (~is_met | is_forced),
            is_met,
            block.is_at_cut,
        ],
        [_PADDING, _FAILED, _SPLIT, _DONE, _OPEN],
        _FAILED,
    )
    fate = stored(fate.astype(info.dtype))
    is_done = (fate == _DONE) | (fate == _FAILED)

    is_void = is_bad & (is_done & (floats > 64))[None]
    if is_continuous:
        # A cliff down to zero far out in a tail can then only be an overflow, as in x / (1 + x**8).
        is_far = is_done & jnp.isinf(block.length) & (low > LONG) & (high - low < 1e-4 * high)
        is_cliff = (values[:, -1] == 0) & (jnp.abs(values[:, 0]) * narrowness[None] > size)
        is_void |= is_far[None] & is_cliff
        # One near zero is a cancellation, as in 1 - cos(x), and what lay beneath it is lost.
        is_near = (narrowness * (high - low) < 1 / 64) & (high - low < 1e-2 * high)
        first, last = jnp.abs(values[:, 0]), jnp.abs(values[:, -1])
        lost = jnp.where(is_near[None] & ((first == 0) | (last == 0)), first + last, 0)
        error, is_noise = error + lost * narrowness[None], is_noise & (lost == 0)
        fate = jnp.where(is_done & jnp.any(lost > 0, 0), _DONE, fate)  # a breakpoint would hide it
    noise = jnp.where(is_noise & is_done[None], error, 0)
    parts = [value, jnp.where(is_noise, 0, error), noise, mass, is_void.astype(info.dtype)]
    if problem.call.minds_jumps:
        parts.append(error * jnp.where(floats < info.eps**-0.6, narrowness, 0)[None])
    if problem.call.counts_waves:
        parts.append(jnp.sum((values[:, 1:] < 0) != (values[:, :-1] < 0), 1, info.dtype))
    costs = jnp.where(block.is_real[None], jnp.stack([one, seen.evals]), 0)
    columns = jnp.concatenate([jnp.where(is_done[None], jnp.concatenate(parts), 0), costs])

    live = _live_extent(values, seen.distance, jnp.where(watched, info.eps**1.4 * size, jnp.inf))
    live = [jnp.where(is_done & ~is_bad.any(0), end, -jnp.inf) for end in live]
    void = [jnp.where(is_void.any(0), end, -jnp.inf) for end in (-low, high)]
    marks = jnp.concatenate([jnp.stack([(fate == _OPEN) * one, *live, *void]), noise])
    score = jnp.max(jnp.where(watched & (mass > 0), mass / size, 0) + is_bad * info.max / 2, 0)
    score = jnp.where((fate == _FAILED) & (is_tiny | ~is_bad.any(0)), score, 0)
    middle = jnp.where(jnp.isinf(high), low, low / 2 + high / 2)
    where = jnp.stack([block.anchor + block.sign * middle, is_tiny * (one + is_bad.any(0))])
    state = _State(
        pool.added(state.sums, lane, stored(columns)),
        largest,
        pool.raised(state.marks, block.half.astype(np.int32), stored(marks)),
        pool.worst(state.worst, lane, stored(score), where),
    )
    return state, fate == _SPLIT, seen.pace


def _judge(
    error: jax.Array, mass: jax.Array, size: Any, tolerance: Tolerance, aim: Aim, narrowness: Any
) -> tuple[jax.Array, jax.Array]:
    """Say whether an error is small enough, and whether rounding could explain it.

    Rounding shakes the nodes of a narrow panel. Splitting helps only by averaging, so it is not
    tried until a pass has failed for noise.
    """
    shake = 256 * tolerance.grain + 16 * np.finfo(error.dtype).eps * narrowness
    is_noise = error <= mass * jnp.minimum(shake, 0.01)
    share = jnp.where(is_noise, jnp.maximum(aim.share, aim.noise_share), aim.share)
    is_excused = is_noise & (narrowness > 1000) & (aim.known == 0)
    return is_excused | (error <= jnp.maximum(share * size, 4 * tolerance.grain * mass)), is_noise


def _live_extent(values: jax.Array, distance: jax.Array, least: jax.Array) -> list[jax.Array]:
    """Return minus the least, and the greatest, distance at which f may matter."""
    stops = 0, NODES // 3, NODES // 2, 2 * NODES // 3, NODES - 1
    lives = [jnp.any(jnp.abs(values[:, i]) > least, 0) for i in stops]
    near, far = [jnp.full(distance.shape[1:], -jnp.inf, distance.dtype)] * 2
    for i, j, is_live, is_next in zip(stops, stops[1:], lives, lives[1:], strict=False):
        near = jnp.where(is_live | is_next, jnp.maximum(near, -distance[i]), near)
        far = jnp.where(is_live | is_next, distance[j], far)
    return [near, far]


def _is_coarse(block: Block, scan: jax.Array) -> jax.Array:
    ratio = jnp.where(jnp.isinf(block.length), 1 + 32 / scan, 5)
    is_wide = ((block.high - block.low) * scan > block.length) | (block.high > ratio * block.low)
    return (scan > 0) & is_wide
