"""The one loop that streams a grid through a function, for values and for derivatives."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import PyTree, dot, working_dtype
from jaxint.core.batching import any_lane, block_budget, in_chunks
from jaxint.core.block_sum import block_sum
from jaxint.core.closure import Closure
from jaxint.core.compiling import Effort
from jaxint.core.structure import footprint_of
from jaxint.core.sums import Compensated
from jaxint.core.vectorize import over_last_axes
from jaxint.quadrature.fixed.grid import MAX_ROWS, Block, Grid, Layout, lay_out

# An open grid is summed by nested loops of this length, which skip what lies past its end.
_FAN, _LEVELS, _OPEN_ROWS = 32, 3, 256
_SHORT_RUN, _SHORT_ROW = 2**16, 256


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Integrand:
    """A user's function, as a function of the flat coordinates of its point."""

    f: Closure
    structure: jax.tree_util.PyTreeDef = field(metadata={"static": True})
    leaves: tuple[Any, ...] = field(metadata={"static": True})  # their shapes and dtypes

    def point(self, coordinates: Any) -> PyTree:
        """Return the point as the user's function sees it."""
        parts, start = [], 0
        for leaf in self.leaves:
            stop = start + math.prod(leaf.shape)
            parts.append(coordinates[start:stop].reshape(leaf.shape).astype(leaf.dtype))
            start = stop
        return self.structure.unflatten(parts)

    def __call__(self, coordinates: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(self.f(self.point(coordinates)))

    def over(self, points: jax.Array, differentiable: bool = False) -> list[jax.Array]:
        """Evaluate at a block's points. Each leaf of the result ends in (row, column)."""
        return over_last_axes(self, [points], points.shape[1:], differentiable)

    def footprint(self) -> int:
        """Return the size of the widest array that one point needs."""
        dimension = sum(math.prod(leaf.shape) for leaf in self.leaves)
        widest = footprint_of(self, jax.ShapeDtypeStruct((dimension,), working_dtype()))
        return max(widest, *(math.prod(leaf.shape) for leaf in jax.tree.leaves(self.f.output)))

    def shaped(self, leaves: list[Any]) -> PyTree:
        """Return a list of leaves as the pytree that the user's function returns."""
        return self.f.program.outputs.unflatten(leaves)


def effort_for(points: float) -> Effort:
    """Return the effort of compilation that a sum over this many points repays."""
    return Effort.FULL if points > _SHORT_RUN else Effort.SOME


def along_rows(terms: jax.Array, weights: jax.Array | None = None) -> jax.Array:
    """Add up each row of a block, perhaps with a weight for each column."""
    weights = jnp.ones(terms.shape[-1], terms.dtype) if weights is None else weights
    # On a CPU, JAX 0.10 is much faster with a product, but it adds in sequence: rounding builds up.
    is_short = terms.shape[-1] <= _SHORT_ROW
    if is_short and jax.__version_info__ < (0, 11) and jax.default_backend() == "cpu":
        return dot(terms, weights.astype(terms.dtype))
    # Merged with a sum over the rows, the reduction would be eight times as slow.
    return lax.optimization_barrier(jnp.sum(terms * spread(weights, terms), -1))


def weighted(block: Block, values: jax.Array) -> jax.Array:
    """Return the values times their dampers and column weights."""
    if block.dampers is not None:
        # The select keeps XLA from multiplying the two halves of a weight together first.
        values = kept(block.has_weight, values * spread(block.dampers, values))
    return values * spread(block.columns.weights, values)


def over_rows(block: Block, sums: jax.Array) -> jax.Array:
    """Add up one number for each row, with the rows' weights."""
    return jnp.sum(sums * spread(block.rows.weights[:, 0], sums), -1)


def abs_over_rows(block: Block, sizes: jax.Array) -> jax.Array:
    """Add up one size for each row, with the sizes of the rows' weights."""
    return jnp.sum(sizes * spread(abs(block.rows.weights[:, 0]), sizes), -1)


def spread(array: Any, like: jax.Array) -> jax.Array:
    """Give an array leading axes of size one, up to the rank of ``like``."""
    return jnp.expand_dims(array, range(like.ndim - jnp.ndim(array)))


def kept(keep: Any, values: jax.Array) -> jax.Array:
    """Return the values, with zero for each point that is not to be kept."""
    return jnp.where(spread(keep, values), values, 0)


def for_all(conditions: list[jax.Array]) -> jax.Array:
    """Say, for each point, whether a condition holds for every number of every leaf."""
    each = [jnp.all(holds, range(holds.ndim - 2)) for holds in conditions]
    return functools.reduce(jnp.logical_and, each)


class Walk(NamedTuple):
    """The order in which the rows of a grid are visited."""

    layout: Layout
    footprint: int  # of a row

    @classmethod
    def of(cls, integrand: Integrand, grid: Grid, period: int = 1, overlap: int = 0) -> "Walk":
        """Plan the walk; ``period`` and ``overlap`` shape the strips of a long axis."""
        footprint = integrand.footprint()
        layout = lay_out(grid, footprint, period, overlap)
        return cls(layout, 2 * footprint * layout.columns)

    def width(self, grid: Grid) -> int:
        """Return how many rows make a block, unless ``block_sum`` is left to choose."""
        width, lines = max(block_budget() // self.footprint, 1), self.layout.lines(grid)
        if not self.layout.is_open:
            return min(width, self.length(grid))
        return min(width, _OPEN_ROWS, lines if isinstance(lines, int) else _OPEN_ROWS)

    def length(self, grid: Grid) -> Any:
        """Count the rows. An open grid's blocks each keep to one strip, and so have spare rows."""
        return self.layout.strips(grid) * self._rows_per_strip(grid)

    def _rows_per_strip(self, grid: Grid) -> Any:
        lines = self.layout.lines(grid)
        if not self.layout.is_open:
            return lines
        return (lines + (self.width(grid) - 1)) // self.width(grid) * self.width(grid)

    def fits(self, grid: Grid) -> Any:
        """Say whether the walk reaches the end of the grid."""
        if not self.layout.is_open:
            return True
        width = self.width(grid)
        return (grid.size < MAX_ROWS / 2) & (self.length(grid) // width <= _FAN**_LEVELS)

    def block(self, grid: Grid, start: Any, width: int, inward: int = 0) -> Block:
        """Return ``width`` rows from ``start`` on."""
        ahead = lax.broadcasted_iota(np.uint32, (width, 1), 0)
        lines, period = (
            jnp.asarray(n, np.uint32) for n in (self.layout.lines(grid), self._rows_per_strip(grid))
        )
        if self.layout.is_open:
            strip, line = jnp.reshape(start // period, (1, 1)), start % period + ahead
            inside, line = line < lines, jnp.minimum(line, lines - 1)
        else:
            last = np.uint32(self.length(grid) - 1)
            inside = start + ahead <= last
            strip, line = divmod(jnp.minimum(start + ahead, last), period)
        return self.layout.block(grid, strip, line, inside, inward)

    def add(
        self, term: Callable[[PyTree, Block], PyTree], grid: Grid, args: PyTree, on_nan: Any = None
    ) -> PyTree:
        """Add up ``term(args, block)`` over the grid. It must close over no tracer."""

        def one_block(packed: Any, start: Any, width: int) -> PyTree:
            return term(packed[1], self.block(packed[0], start, width))

        like = jax.eval_shape(lambda *packed: one_block(packed, np.uint32(0), 1), grid, args)
        if not self.layout.is_open:
            length = self.length(grid)
            return block_sum(one_block, (grid, args), like, length, self.footprint, on_nan)
        width = self.width(grid)

        def some(span: int, packed: Any, start: Any, on_nan: Any = None) -> PyTree:
            if span == width:
                # A sum of one block, or the skipped branch would fill in zeros for all that a
                # derivative stores.
                return block_sum(
                    lambda both, *_: one_block(both[0], both[1], width), (packed, start), like, 1, 1
                )
            return block_sum(
                partial(part, span // _FAN), (packed, start), like, _FAN, 2**62, on_nan
            )

        def part(span: int, operands: Any, index: Any, _: int) -> PyTree:
            packed, start = operands[0], operands[1] + index * np.uint32(span)
            return lax.cond(
                any_lane(self.fits(packed[0]) & (start < self.length(packed[0]))),
                lambda: some(span, packed, start),
                lambda: jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like),
            )

        return some(width * _FAN**_LEVELS, (grid, args), np.uint32(0), on_nan)

    def survey(self, term: Callable[[PyTree, Block], PyTree], grid: Grid, args: PyTree) -> PyTree:
        """Add up a term that needs no derivatives; ``vmap`` runs a few lanes at a time."""
        if not self.layout.is_open:
            return in_chunks(partial(self.add, term), self.footprint)(grid, args)
        width = self.width(grid)

        def run(grid: Grid, args: PyTree) -> PyTree:
            def one_block(number: Any) -> PyTree:
                return term(args, self.block(grid, number * np.uint32(width), width))

            def step(number: Any, sums: list[Compensated]) -> list[Compensated]:
                terms = jax.tree.leaves(one_block(number))
                return [total.plus(each) for total, each in zip(sums, terms, strict=True)]

            like, structure = jax.tree.flatten(jax.eval_shape(one_block, np.uint32(0)))
            blocks = jnp.where(self.fits(grid), self.length(grid) // width, 0)
            sums = [Compensated.zeros(each.shape, each.dtype) for each in like]
            sums = lax.fori_loop(np.uint32(0), blocks, step, sums)
            return jax.tree.unflatten(structure, [total.value for total in sums])

        return in_chunks(run, self.footprint * width)(grid, args)
