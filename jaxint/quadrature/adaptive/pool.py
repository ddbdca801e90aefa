"""One stack of regions for all lanes, and the sums of the regions that are done.

Each step takes a full block off the stack, whichever lanes it belongs to, so no lane waits for
another. A region is either split or added to its lane's sums and forgotten. Taking the newest first
keeps the stack no larger than a block for each level of splitting.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import PyTree, read, stored
from jaxint.core.lanes import Lanes
from jaxint.core.sums import Compensated
from jaxint.quadrature.adaptive.problem import Problem, Tolerance


def drain(
    fetch: Callable[..., PyTree],
    step: Callable[..., tuple[PyTree, jax.Array, jax.Array]],
    state: PyTree,
    seeds: jax.Array,
    wanted: jax.Array,
    width: int,
    depth: int,
) -> PyTree:
    """Work until no region is left. The stack holds regions that are to be split, as rows.

    ``fetch(state, fields, is_real)`` splits ``width // 2`` of them into a block. Then
    ``step(state, block, has_room)`` returns the next state, which regions to split, and their
    fields. Fields are by field and region.
    """
    pairs, capacity = width // 2, len(seeds) + width * (depth // 2 + 2)

    # Fetching last lets XLA update the stack and the state in place.
    def exchange(stack: jax.Array, top: Any, state: PyTree, chosen: jax.Array, rows: Any) -> Any:
        ranks = top + jnp.cumsum(chosen, dtype=np.int32)
        places = jnp.where(chosen, ranks - 1, capacity)
        stack = stack.at[places].set(rows, mode="drop", wrap_negative_indices=False)
        start = jnp.maximum(ranks[-1] - pairs, 0)
        rows = lax.dynamic_slice_in_dim(stack, start, pairs, allow_negative_indices=False)
        is_real = np.arange(pairs, dtype=np.int32) < ranks[-1] - start
        fields = stored(jnp.where(is_real[None], rows.T, rows[0][:, None]))
        return stack, start, ranks[-1] > 0, state, fetch(state, fields, is_real)

    def body(carry: Any) -> Any:
        stack, top, _, state, block = carry
        state, splits, fields = step(state, block, top + width <= capacity)
        return exchange(stack, top, state, splits, fields.T)

    stack = jnp.zeros((capacity, seeds.shape[1]), seeds.dtype)
    return lax.while_loop(lambda carry: carry[2], body, exchange(stack, 0, state, wanted, seeds))[3]


def lookup(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Return rows of a table, along a last axis."""
    if len(table) == 1:
        return jnp.broadcast_to(table[0][..., None], (*table.shape[1:], len(ids)))
    rows = read(table, ids)
    return jnp.moveaxis(rows, 0, -1)


def by_region(settings: Lanes, ids: jax.Array) -> PyTree:
    """Return scalars and vectors of these lanes as matrices, by component and region."""
    rebuild, own = settings.take(ids)
    tree = rebuild(*(rows.reshape(len(ids), -1).T for rows in own))
    return jax.tree.map(lambda x: x if jnp.ndim(x) == 2 else jnp.reshape(x, (-1, 1)), tree)


def raised(table: jax.Array, ids: jax.Array, columns: jax.Array) -> jax.Array:
    """Raise each row of a table to the largest of the columns that belong to it."""
    if len(table) == 1:
        return jnp.maximum(table, columns.max(-1)[None])
    return table.at[ids].max(columns.T, mode="promise_in_bounds", wrap_negative_indices=False)


def summed(table: jax.Array, ids: jax.Array, columns: jax.Array) -> jax.Array:
    """Add to each row of a table the columns that belong to it."""
    if len(table) == 1:
        return table + columns.sum(-1)[None]
    return table.at[ids].add(columns.T, mode="promise_in_bounds", wrap_negative_indices=False)


def added(sums: Compensated, ids: jax.Array, columns: jax.Array) -> Compensated:
    """The same, for sums of very many terms."""
    return sums.plus(summed(jnp.zeros_like(sums.rounded), ids, columns))


def worst(record: jax.Array, ids: jax.Array, scores: jax.Array, places: jax.Array) -> jax.Array:
    """Update each lane's highest score, which is followed in its row by where it was met."""

    def update() -> jax.Array:
        is_best = (scores > 0) & (
            scores == lookup(raised(record[:, :1], ids, scores[None]), ids)[0]
        )
        rows = jnp.concatenate([scores[None], places]).T
        return record.at[jnp.where(is_best, ids, len(record))].set(rows, mode="drop")

    return lax.cond(jnp.any(scores > 0), update, lambda: record)


class Aim(NamedTuple):
    """When a region is good enough. It is revised if the errors add up to too much."""

    known: jax.Array  # each component's tolerance from an earlier pass, or zero
    share: jax.Array  # of the tolerance, for one region
    noise_share: jax.Array  # the same for rounding noise, which adds in squares
    evals: jax.Array

    @classmethod
    def first(cls, problem: Problem, share: float) -> "Aim":
        """Return the aim of a first pass."""
        like = problem.outcome.value
        zero = jnp.zeros((), like.dtype)
        return cls(jnp.zeros(like.shape, like.dtype), zero + share, zero + 0.25, zero)

    def size(self, tolerance: Tolerance, largest: jax.Array) -> jax.Array:
        """Return the tolerance as far as it is known, given the largest region's integral."""
        guess = jnp.maximum(tolerance.atol, tolerance.rtol * largest)
        return jnp.where(self.known > 0, self.known, guess)

    def tightened(self, allowed: jax.Array, bound: Any, noise: Any, regions: jax.Array) -> "Aim":
        """Return an aim that brings these sums of errors under ``allowed``."""
        excess = jnp.max(jnp.where(noise > 0, noise / allowed, 0))
        share = jnp.minimum(self.share / 4, 0.5 / regions)
        noise_share = jnp.minimum(self.noise_share / 2, 0.3 / (jnp.sqrt(regions) * excess))
        return self._replace(
            known=allowed,
            share=jnp.where(jnp.any(bound > 0.4 * allowed), share, self.share),
            noise_share=jnp.where(excess > 0.4, noise_share, self.noise_share),
        )
