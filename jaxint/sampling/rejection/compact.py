"""Copying a block's accepted points to the end of the draws, in the order of their indices.

A column's 32 flags are the bits of one word, so the prefix sum is 32 times shorter than the block.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import PyTree, read, stored
from jaxint.core.batching import any_lane
from jaxint.sampling.rejection.job import ROWS

_WIDE = 128  # the columns from which a second way to copy repays its compilation
_SPARSE = 10  # the most accepted points in a column for which that way is the faster


def pack(flags: jax.Array) -> jax.Array:
    """Return a word for each column of (row, column) flags."""
    marks = stored(flags.astype(np.float32))
    bits = [lax.select(marks[row] > 0, *_both(1 << row, marks[row])) for row in range(ROWS)]
    return stored(functools.reduce(lax.bitwise_or, bits))


def _both(bit: int, like: jax.Array) -> tuple[jax.Array, jax.Array]:
    return lax.full(like.shape, bit, np.uint32), lax.full(like.shape, 0, np.uint32)


def append(
    draws: PyTree, filled: jax.Array, words: jax.Array, block: PyTree
) -> tuple[PyTree, jax.Array]:
    """Write the flagged points after the first ``filled`` draws; also return how many there are.

    The block's leaves end in (row, column). Points that are not wanted go to the place after the
    others, for the next block to overwrite: to skip them would be a branch that is hard to predict.
    """
    width, counts = len(words), lax.population_count(words).astype(np.int32)
    ends = filled + lax.cumsum(counts)
    starts, after, most = ends - counts, ends[-1], counts.max()
    bit = np.uint32(1) << lax.iota(np.uint32, ROWS)[:, None]
    places = starts[None] + lax.population_count(words[None] & (bit - 1)).astype(np.int32)
    places = jnp.where(words[None] & bit, places, after)

    def write(draws: PyTree, places: jax.Array, pick: Callable[[jax.Array], jax.Array]) -> PyTree:
        def scatter(old: jax.Array, new: jax.Array) -> jax.Array:
            rows = jnp.moveaxis(pick(new.reshape(*new.shape[:-2], ROWS * width)), -1, 0)
            return old.at[places].set(rows, mode="drop", wrap_negative_indices=False)

        return jax.tree.map(scatter, draws, block)

    def whole_block(state: tuple[PyTree, jax.Array]) -> tuple[PyTree, jax.Array]:
        return write(state[0], places.ravel(), lambda x: x), jnp.int32(ROWS)

    def lowest_bits(state: Any) -> Any:
        draws, turn, words = state
        rows = lax.population_count(~words & (words - 1)).astype(np.int32) & (ROWS - 1)
        index = rows * width + lax.iota(np.int32, width)
        own = jnp.where(words != 0, starts + turn, after)
        draws = write(draws, own, lambda x: read(x, (..., index)))
        return draws, turn + 1, words & (words - 1)

    # A loop of one turn or none. A `cond` may copy all the draws, and with neither, the places
    # would be computed in the kernel that flattens them, which does not vectorise.
    is_dense = any_lane(most > (_SPARSE if width >= _WIDE else 0))
    state: Any = draws, jnp.int32(0)
    state = lax.while_loop(lambda s: is_dense & (s[1] == 0), whole_block, state)
    if width >= _WIDE:
        state = lax.while_loop(lambda s: any_lane(s[1] < most), lowest_bits, (*state, words))
    return state[0], after - filled
