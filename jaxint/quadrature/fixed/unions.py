"""Axes for mixtures: the points of several grids, each with its share of the weight."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.quadrature.fixed.grid import MAX_ROWS, Grid, Index, Nodes
from jaxint.quadrature.fixed.tables import Table


def item(stack: Any, k: Any) -> Any:
    """Index the first axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[k], stack)


def _length(grid: Grid) -> Any:
    """Count a grid's points as an integer, which may wrap round."""
    return math.prod(axis.size for axis in grid.axes)


def _capped(length: Any, size: Any) -> Any:
    """Return a length, or one that is too long to walk if the size shows that it has wrapped."""
    return (
        length
        if isinstance(length, int)
        else jnp.where(size < MAX_ROWS / 2, length, np.uint32(MAX_ROWS))
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Union:
    """Grids of any kinds, one after another."""

    grids: tuple[Grid, ...]
    shares: jax.Array

    @property
    def size(self) -> Any:
        """The number of nodes."""
        return _capped(sum(map(_length, self.grids)), sum(grid.size for grid in self.grids))

    def heaviest(self) -> jax.Array:
        """Return a point of the heaviest grid."""
        return jnp.stack([grid.heaviest() for grid in self.grids])[jnp.argmax(self.shares)]

    def at(self, index: Index, inward: Any = 0) -> Nodes:
        """Return nodes and their weights."""
        flat, start, parts, starts = jnp.asarray(index.flat), np.uint32(0), [], []
        for k, grid in enumerate(self.grids):
            size = _length(grid)
            own = jnp.minimum(jnp.maximum(flat, start) - start, size - 1)
            nodes = grid.at(Index(own), inward)
            parts.append(nodes._replace(weights=nodes.weights * self.shares[k]))
            starts.append(start)
            start = start + size
        if any(part.dampers is not None for part in parts):
            ones = jnp.ones_like(parts[0].weights)
            parts = [p._replace(dampers=ones) if p.dampers is None else p for p in parts]
        nodes = parts[0]
        for first, part in zip(starts[1:], parts[1:], strict=True):
            nodes = jax.tree.map(partial(_where, flat >= first), part, nodes)
        return nodes._replace(weights=jnp.where(flat < start, nodes.weights, 0))


def _where(condition: jax.Array, chosen: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.where(jnp.broadcast_to(condition, chosen.shape), chosen, other)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Stack:
    """A union of stacked grids of Poisson counts. Each point looks up its own rates."""

    grids: Grid
    shares: jax.Array

    @property
    def size(self) -> jax.Array:
        return _capped(_length(self.grids).sum(dtype=np.uint32), self.grids.size.sum())

    def heaviest(self) -> jax.Array:
        return item(self.grids, jnp.argmax(self.shares)).heaviest()

    def at(self, index: Index, inward: Any = 0) -> Nodes:
        lengths = _length(self.grids)
        ends = jnp.cumsum(lengths, dtype=np.uint32)
        flat = jnp.minimum(index.flat, ends[-1] - 1)
        which = jnp.searchsorted(ends, flat, "right", method="scan_unrolled")
        nodes = item(self.grids, which).at(Index(flat - (ends - lengths)[which]), inward)
        weights = jnp.where(index.flat < ends[-1], nodes.weights * self.shares[which], 0)
        return nodes._replace(weights=weights)


def stacked_union(stack: Grid, shares: jax.Array) -> Any:
    """Return the union of grids that differ only in their numbers."""
    if not isinstance(stack.size, int):
        return _Stack(stack, shares)
    if len(stack.axes) > 1:
        return Union(tuple(item(stack, k) for k in range(len(shares))), shares)
    (table,) = stack.axes
    points = jnp.moveaxis(table.points, 0, 1).reshape(stack.dimension, -1)
    dampers = None if table.dampers is None else table.dampers.ravel()
    return Table(points, (table.weights * shares[:, None]).ravel(), dampers, len(shares))
