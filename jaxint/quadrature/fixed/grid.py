"""Tensor grids of weighted points, and the blocks in which they are streamed.

A block is laid out (coordinate, row, column). Only rows need their indices decoded, and a point is
the sum of a row's part and a column's, so the work for each point is an addition.
"""

import functools
import itertools
import math
import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

MAX_POINTS = 2**44
MAX_ROWS = 2**31
_COLUMNS, _FEWEST_COLUMNS, _OPEN_COLUMNS = 1024, 16, 64
_WIDEST_ROW = 2**22


class Index(NamedTuple):
    """The indices ``strip * stride + offset``, kept apart since their sum may pass 2**32."""

    strip: Any
    stride: int = 1
    offset: Any = np.uint32(0)

    @property
    def flat(self) -> Any:
        """The indices of a short axis."""
        return self.strip * np.uint32(self.stride) + self.offset


class Nodes(NamedTuple):
    """Points, coordinate first, whose weights are ``weights * dampers``.

    A damper is the square root of a tail's weight, or None where there is no tail. Applied in two
    halves, a weight cannot underflow while a finite value of the integrand could make it matter.
    """

    points: Any
    weights: Any
    dampers: Any = None


class Axis(Protocol):
    """A pytree that lists nodes."""

    @property
    def size(self) -> Any:
        """The number of nodes: an int, or for an open axis a uint32 known only when it runs."""

    def at(self, index: Index, inward: int = 0) -> Nodes:
        """Return nodes, each moved this many places in from a tail.

        Past the end there is a copy of some node, with no weight.
        """

    def heaviest(self) -> jax.Array:
        """Return the coordinates of a node that counts."""


def product(factors: Any) -> Any:
    """Multiply the factors that are not None, or return None if there are none."""
    present = [factor for factor in factors if factor is not None]
    return functools.reduce(operator.mul, present) if present else None


def _digits(number: Any, sizes: list[Any]) -> list[Any]:
    """Write a number in mixed radix. The first digit takes any excess."""
    digits = []
    for size in sizes[:0:-1]:
        number, digit = divmod(number, np.uint32(size) if isinstance(size, int) else size)
        digits.append(digit)
    return [number, *digits[::-1]][: len(sizes)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Grid:
    """A product of axes. Each adds to the coordinates of a point from its own place on."""

    axes: tuple[Any, ...]
    places: tuple[int, ...] = field(metadata={"static": True})
    dimension: int = field(metadata={"static": True})

    @property
    def size(self) -> Any:
        """The number of points. With an open axis it is a float, which cannot wrap round."""
        sizes = [axis.size for axis in self.axes]
        return math.prod(s if isinstance(s, int) else s.astype(float) for s in sizes)

    def at(self, index: Index, inward: int = 0) -> Nodes:
        """Return nodes by their positions in row-major order."""
        digits = _digits(index.flat, [axis.size for axis in self.axes])
        return self.combined({k: Index(digit) for k, digit in enumerate(digits)}, inward)

    def heaviest(self) -> jax.Array:
        """Return the coordinates of a point that counts."""
        parts = [self._placed(k, axis.heaviest()) for k, axis in enumerate(self.axes)]
        return functools.reduce(jnp.add, parts)

    def combined(self, indices: dict[int, Index], inward: int) -> Nodes:
        """Return the product of some of the axes."""
        parts = {k: self.axes[k].at(index, inward) for k, index in indices.items()}
        points = [self._placed(k, part.points) for k, part in parts.items()]
        weights = product(part.weights for part in parts.values())
        dampers = product(part.dampers for part in parts.values())
        return Nodes(functools.reduce(jnp.add, points), weights, dampers)

    def _placed(self, k: int, points: jax.Array) -> Any:
        before, after = self.places[k], self.dimension - self.places[k] - len(points)
        if not (before or after):
            return points
        if len(points) > 1:
            return jnp.pad(points, [(before, after)] + [(0, 0)] * (points.ndim - 1))
        shape = (self.dimension,) + (1,) * (points.ndim - 1)
        return jnp.where(lax.broadcasted_iota(np.int32, shape, 0) == before, points, 0)


class Block(NamedTuple):
    """Rows of points. ``rows`` and ``columns`` are the two factors of their weights."""

    points: jax.Array
    rows: Nodes
    columns: Nodes
    indices: dict[int, Index]  # for each axis

    @property
    def dampers(self) -> Any:
        """The damper of each point, or None."""
        return product([self.rows.dampers, self.columns.dampers])

    @property
    def has_weight(self) -> jax.Array:
        """Whether each point has any weight."""
        return self.rows.weights * self.columns.weights != 0


@dataclass(frozen=True)
class Layout:
    """Which axes run along a block's columns.

    Either they are short axes, whole, or one long axis cut into strips of ``stride`` nodes. A strip
    is followed by the first few nodes of the next, for rules that compare neighbours.
    """

    inner: tuple[int, ...]
    columns: int
    stride: int = 0
    is_open: bool = False

    def outer(self, grid: Grid) -> list[int]:
        """List the axes that run along the rows."""
        return [k for k in range(len(grid.axes)) if k not in self.inner]

    def lines(self, grid: Grid) -> Any:
        """Count the combinations of the outer axes."""
        sizes = [grid.axes[k].size for k in self.outer(grid)]
        return math.prod(sizes)

    def strips(self, grid: Grid) -> Any:
        """Count the strips of a line."""
        if not self.stride:
            return 1
        return (grid.axes[self.inner[0]].size - (self.columns - self.stride) - 1) // self.stride + 1

    def block(self, grid: Grid, strip: Any, line: Any, inside: Any, inward: int = 0) -> Block:
        """Return the rows with these strips and lines; only those ``inside`` have weight."""
        outer, offsets = self.outer(grid), np.arange(self.columns, dtype=np.uint32)[None]
        if self.stride:
            across = {self.inner[0]: Index(strip, self.stride, offsets)}
        else:
            digits = _digits(offsets, [grid.axes[k].size for k in self.inner])
            across = {k: Index(np.uint32(0), 1, d) for k, d in zip(self.inner, digits, strict=True)}
        columns = grid.combined(across, inward)
        if self.columns > self.stride > 0:
            # The nodes that two strips share belong to the later, if there is one.
            owns = (offsets < self.stride) | (strip == np.uint32(self.strips(grid) - 1))
            columns = columns._replace(weights=jnp.where(owns, columns.weights, 0))
        present = inside.astype(columns.weights.dtype)
        if not outer:
            points = jnp.broadcast_to(columns.points, (grid.dimension, len(inside), self.columns))
            return Block(points, Nodes(None, present), columns, across)
        digits = _digits(line, [grid.axes[k].size for k in outer])
        down = {k: Index(digit) for k, digit in zip(outer, digits, strict=True)}
        rows = grid.combined(down, inward)
        # XLA would otherwise repeat the decoding of a row for each of its points.
        rows = lax.optimization_barrier(rows._replace(weights=rows.weights * present))
        columns = columns if self.stride else lax.optimization_barrier(columns)
        return Block(rows.points + columns.points, rows, columns, across | down)


def lay_out(grid: Grid, footprint: int, period: int = 1, overlap: int = 0) -> Layout:
    """Choose a layout whose strips are multiples of ``period``, and of any that their axis has."""
    sizes = [axis.size for axis in grid.axes]
    room = min(max(_WIDEST_ROW // footprint, _FEWEST_COLUMNS), _COLUMNS)
    for k, size in enumerate(sizes):
        if not isinstance(size, int):
            return Layout((k,), min(room, _OPEN_COLUMNS), min(room, _OPEN_COLUMNS), True)
    order = sorted(range(len(sizes)), key=lambda k: -sizes[k])
    period = math.lcm(period, getattr(grid.axes[order[0]], "period", 1))
    stride = -(-max(room, overlap, 2 * grid.size // MAX_ROWS) // period) * period
    if sizes[order[0]] > 2 * stride:
        return Layout((order[0],), stride + overlap, stride)
    widths = list(itertools.accumulate((sizes[k] for k in order), operator.mul))
    enough = next((i for i, width in enumerate(widths) if width > stride // 2), len(widths) - 1)
    if widths[enough] > 4 * stride and grid.size // widths[enough - 1] < MAX_ROWS:
        enough -= 1
    return Layout(tuple(order[: enough + 1]), widths[enough])
