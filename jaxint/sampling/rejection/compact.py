"""Copying a block's accepted points to the end of the draws, in the order of their indices.

A column's 32 flags are the bits of one word, so the prefix sum is 32 times shorter than the block.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import PyTree
from jaxint.core.batching import any_lane
from jaxint.sampling.rejection.job import ROWS

_WIDE = 128  # the columns from which a second way to copy repays its compilation
_SPARSE = 10  # the most accepted points in a column for which that way is the faster
_UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def pack(flags: jax.Array, one: jax.Array) -> jax.Array:
    """Return a word for each column of (row, column) flags; see ``stored`` for ``one``."""
    marks = stored(flags.astype(np.float32), one)
    bits = [lax.select(marks[row] > 0, *_both(1 << row, marks[row])) for row in range(ROWS)]
    return stored(functools.reduce(lax.bitwise_or, bits), one)


def _both(bit: int, like: jax.Array) -> tuple[jax.Array, jax.Array]:
    return lax.full(like.shape, bit, np.uint32), lax.full(like.shape, 0, np.uint32)


def stored(x: jax.Array, one: jax.Array) -> jax.Array:
    """Make XLA compute an array once: it never repeats a division by a 1 that it cannot see."""
    return lax.div(x, jnp.broadcast_to(one.astype(x.dtype), x.shape))


def append(
    draws: PyTree, filled: jax.Array, words: jax.Array, block: PyTree, one: jax.Array
) -> tuple[PyTree, jax.Array]:
    """Write the flagged points after the first ``filled`` draws; also return how many there are.

    The block's leaves end in (row, column). The last draw is a bin for all that is not wanted.
    """
    width, bin_ = len(words), np.int32(len(jax.tree.leaves(draws)[0]) - 1)
    counts = lax.population_count(words).astype(np.int32)
    ends = lax.cumsum(counts)
    starts = ends - counts

    def write(draws: PyTree, ranks: jax.Array, is_wanted: jax.Array, points: PyTree) -> PyTree:
        places = jnp.where(is_wanted, jnp.minimum(filled + ranks, bin_), bin_)
        return jax.tree.map(
            lambda old, new: old.at[places].set(jnp.moveaxis(new, -1, 0), **_UNCHECKED),
            draws,
            points,
        )

    def flat() -> PyTree:
        return jax.tree.map(lambda x: x.reshape(*x.shape[:-2], ROWS * width), block)

    def all_at_once(draws: PyTree) -> PyTree:
        bit = np.uint32(1) << lax.iota(np.uint32, ROWS)[:, None]
        ranks = starts[None] + lax.population_count(words[None] & (bit - 1)).astype(np.int32)
        ranks = jnp.where(words[None] & bit, ranks, -1)
        # As floats, to be stored: a kernel that also flattened them would not vectorise.
        ranks = stored(ranks.astype(np.float32), one).ravel().astype(np.int32)
        return write(draws, ranks, ranks >= 0, flat())

    def lowest_bits(state: tuple[PyTree, jax.Array, jax.Array]) -> Any:
        draws, words, ranks = state
        rows = lax.population_count(~words & (words - 1)).astype(np.int32) & (ROWS - 1)
        index = rows * width + lax.iota(np.int32, width)
        points = jax.tree.map(lambda x: x.at[..., index].get(**_UNCHECKED), flat())
        return write(draws, ranks, words != 0, points), words & (words - 1), ranks + 1

    def bit_by_bit(draws: PyTree) -> PyTree:
        state = draws, words, starts
        return lax.while_loop(lambda state: any_lane(state[1].max() > 0), lowest_bits, state)[0]

    if width < _WIDE:
        return all_at_once(draws), ends[-1]
    return lax.cond(any_lane(counts.max() > _SPARSE), all_at_once, bit_by_bit, draws), ends[-1]
