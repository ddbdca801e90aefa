"""A block of panels from any lanes: how it comes off the stack, and what the rule makes of it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import stored
from jaxint.core.batching import block_budget
from jaxint.core.lanes import Lanes
from jaxint.quadrature.adaptive import pool
from jaxint.quadrature.adaptive.integrands import evaluate
from jaxint.quadrature.adaptive.panel import Reading, gauss_rule, joined, read
from jaxint.quadrature.adaptive.pieces import LONG, Halves, place_nodes, seeds, split_point
from jaxint.quadrature.adaptive.problem import point_footprint

NODES = 24
_DEPTH = 96
_FASTEST = 2.0**-16  # pace


class Block(NamedTuple):
    """Arrays by panel."""

    half: jax.Array  # counted through all lanes
    low: jax.Array
    high: jax.Array
    pace: jax.Array
    anchor: jax.Array
    sign: jax.Array
    length: jax.Array
    cut: jax.Array
    spent: jax.Array  # by its lane; infinite if the panel is only padding

    @property
    def is_real(self) -> jax.Array:
        """Whether it is not padding."""
        return self.spent < jnp.inf

    @property
    def is_at_cut(self) -> jax.Array:
        """Whether it is at an end, and may close in no further."""
        is_near = (self.low == 0) & (self.high <= self.cut)
        return jnp.where(jnp.isinf(self.high), self.low >= self.cut, is_near)

    @property
    def narrowness(self) -> jax.Array:
        """The size of x over the panel's width."""
        first, last = (jnp.abs(self.anchor + self.sign * end) for end in (self.low, self.high))
        return jnp.where(jnp.isinf(self.high), 1, jnp.maximum(first, last) / (self.high - self.low))


def work(
    problems: Lanes, halves: Halves, step: Any, spent: Any, state: Any, is_sparse: bool = False
) -> Any:
    """Refine the halves, whose arrays are by lane and half, and return the last state.

    ``step(state, block, lane, has_room)`` returns the next state, which panels to split, and at
    what pace. ``spent(state)`` returns each lane's evaluations so far.
    """
    count, per_lane = halves.anchor.shape
    halves = jax.tree.map(jnp.ravel, halves)
    table = jnp.stack([halves.anchor, halves.sign, halves.length, halves.cut], -1)
    fitting = max(block_budget() // (8 * NODES * max(point_footprint(problems), 2)), 4)
    width = 1 << min(fitting, 16 * count).bit_length() - 1

    def lane_of(half: jax.Array) -> jax.Array:
        return lax.div(half.astype(np.int32), np.int32(per_lane))

    def fetch(state: Any, parents: jax.Array, is_real: jax.Array) -> Any:
        half, low, high, pace = parents
        about = pool.lookup(table, half.astype(np.int32))
        used = jnp.where(is_real, pool.lookup(spent(state), lane_of(half)), jnp.inf)
        middle, pace = split_point(low, high, pace, about[3]), jnp.maximum(pace * pace, _FASTEST)
        same = jnp.concatenate([half[None], pace[None], about, used[None]])
        return jnp.tile(same, 2), jnp.stack([low, middle, middle, high])

    def advance(state: Any, fields: Any, has_room: jax.Array) -> Any:
        (half, pace, *about), (low, high) = fields[0], fields[1].reshape(2, width)
        block = Block(half, low, high, pace, *about)
        state, splits, pace = step(state, block, lane_of(block.half), has_room)
        return state, splits, jnp.stack([*block[:3], pace])

    return pool.drain(fetch, advance, state, *seeds(halves, per_lane, is_sparse), width, _DEPTH)


class Look(NamedTuple):
    """A block's nodes, and what they tell."""

    distance: jax.Array
    values: jax.Array  # times the map's slope
    reading: Reading
    evals: jax.Array
    is_suspect: jax.Array  # it must be split, however small its error
    is_rising: jax.Array  # it reaches infinity, and its mass for each octave has yet to fall
    pace: jax.Array  # for its own split


def look(
    integrands: Lanes, lane: jax.Array, block: Block, nudge: Any, crowds: bool = False
) -> Look:
    """Evaluate the block. A witness at an anchor stands at least ``nudge`` inside.

    If ``crowds``, an end at zero that has resisted gets nodes down to 1e-40 of its width, or in
    float32 to 1e-20.
    """
    f, info = integrands.first, np.finfo(block.low.dtype)
    rule, watched = gauss_rule(NODES, info.dtype), f.watched[:, None]
    nudge = jnp.minimum(jnp.maximum(4 * info.eps * jnp.abs(block.anchor), nudge), block.high / 4)
    is_crowded = (block.low == 0) & (block.anchor == 0) & (block.pace <= _FASTEST) & crowds
    distance, slope = place_nodes(rule.nodes, block.low, block.high, nudge, is_crowded)
    heights = evaluate(integrands, lane, block.anchor[None] + block.sign[None] * distance)
    parts = [stored(part * slope[None]) for part in heights]
    values, reading = jnp.concatenate(parts), joined(list(map(read, parts)))

    before, last = (jnp.abs(values[:, i]) * (1 - rule.nodes[i]) for i in (-3, -2))
    is_rising = jnp.isinf(block.high) & jnp.any(watched & (last > 0.9 * before), 0)
    is_long = (block.low == 0) & (block.high > LONG)
    is_suspect = is_long | jnp.any(reading.has_spike & watched, 0)
    is_singular = (block.low == 0) & jnp.any(jnp.abs(values[:, 0]) > 1e4 * reading.mass, 0)
    pace = jnp.where(is_singular, jnp.minimum(block.pace, 2.0**-8), block.pace)
    return Look(distance, values, reading, f.evals(heights[0]), is_suspect, is_rising, pace)
