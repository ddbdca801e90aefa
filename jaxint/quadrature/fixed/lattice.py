"""Equal panels along each axis of a box, and the error of a rule on them.

The error has two parts. A smooth function's comes from the ends of the range, by the
Euler-Maclaurin series. Jumps, kinks, singular ends and waves that the nodes barely resolve show in
high-order differences, whose sizes are added so that nothing cancels. In a box, each axis is
judged by the function summed over the others.
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.distributions.supports import spacing
from jaxint.quadrature.fixed.grid import Block, Grid, Index, Layout, Nodes
from jaxint.quadrature.fixed.grid_sum import Integrand, Walk, along_rows, kept, spread
from jaxint.quadrature.fixed.stencils import Rule, difference, end_error, roughness_factor

ROUNDING = 8  # in epsilons of the sum of the terms' sizes
_END_FACTOR = 16  # enough for an end as singular as x ** -0.75


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lattice:
    """The nodes of ``panels`` equal panels from ``a`` to ``b``.

    Weights are in units of ``unit``, half-way to their true size, so that neither a sum of many
    large values overflows nor a small term underflows.
    """

    a: jax.Array
    b: jax.Array
    rule: Rule = field(metadata={"static": True})
    panels: int = field(metadata={"static": True})

    @property
    def size(self) -> int:
        """The number of nodes."""
        return self.rule.size(self.panels)

    @property
    def steps(self) -> int:
        """The number of spaces between nodes that the range holds."""
        return self.panels * self.rule.degree

    @property
    def period(self) -> int:
        """The number of nodes after which the weights repeat."""
        return self.rule.degree

    @property
    def scale(self) -> float:
        """The weight of one step."""
        return 0.5 ** (self.steps.bit_length() // 2)

    @property
    def unit(self) -> jax.Array:
        """What a weight of one stands for."""
        return (self.b - self.a) * (1 / (self.steps * self.scale))

    @property
    def order(self) -> int:
        """The order of the differences that judge the error."""
        return min(self.rule.order, self.size - 1)

    def heaviest(self) -> jax.Array:
        """Return a point of the range."""
        return self.a[None]

    def left_after(self, index: Index) -> jax.Array:
        """Count the nodes that follow each; it is exact wherever it is small."""
        dtype, (strips, rest) = self.a.dtype, divmod(self.size - 1, index.stride)
        whole = (np.uint32(strips) - index.strip).astype(np.int32).astype(dtype)
        return (whole * index.stride + rest) - index.offset.astype(dtype)

    def at(self, index: Index, inward: int = 0) -> Nodes:
        """Return nodes and their weights."""
        dtype, rule = self.a.dtype, self.rule
        passed = index.strip.astype(dtype) * index.stride, index.offset.astype(dtype)
        left, is_first = self.left_after(index), passed[0] + passed[1] == 0
        # A strip starts with a panel, so only an index with no offset needs its remainder taken.
        phase = index.offset if np.ndim(index.offset) else index.strip
        pattern = (rule.pattern * self.scale).astype(dtype)
        if rule.degree > 1:
            pattern = (np if isinstance(phase, np.ndarray) else jnp).take(
                pattern, phase % rule.degree
            )
        else:
            pattern = pattern[0]
        weights = jnp.clip(left + (0.5 if rule.is_closed else 1), 0, 1) * pattern
        if rule.is_closed:
            weights = jnp.where(is_first, weights / 2, weights)
        points = _between(
            self.steps, float(rule.offset or 0), rule.is_closed, self.a, self.b, *passed, left
        )
        return Nodes(points[None], weights)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _between(
    steps: int, offset: float, is_closed: bool, a: Any, b: Any, whole: Any, part: Any, left: Any
) -> jax.Array:
    """Place nodes so that an end that is a node is met exactly, and any other end never is."""
    step = (b - a) / float(steps)

    def inside(end: jax.Array, share: float, sign: int) -> jax.Array:
        if not share:
            return end
        return end + sign * jnp.sign(step) * jnp.maximum(share * abs(step), spacing(end))

    first, last = inside(a, offset, 1), inside(b, 0 if is_closed else 1 - offset, -1)
    x = a + (whole * step + (part + offset) * step)
    return jnp.where(
        left > 0, jnp.clip(x, jnp.minimum(first, last), jnp.maximum(first, last)), last
    )


@partial(_between.defjvp, symbolic_zeros=True)
def _between_jvp(steps: int, offset: float, is_closed: bool, primals: Any, tangents: Any) -> Any:
    whole, part, left = primals[2:]
    shares = jnp.maximum(left, 0) + (0 if is_closed else 1 - offset), whole + (part + offset)
    points = _between(steps, offset, is_closed, *primals)
    # A select, since f may have an infinite slope at the end that stays where it is.
    changes = [
        jnp.where(share > 0, tangent * (jnp.minimum(share, float(steps)) / float(steps)), 0)
        for share, tangent in zip(shares, tangents[:2], strict=True)
        if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
    ]
    return points, sum(changes, jnp.zeros_like(points))


def volume(grid: Grid) -> Any:
    """Return what a weight of one stands for in a grid of lattices."""
    return math.prod(axis.unit for axis in grid.axes)


class _Profile(NamedTuple):
    """What the error along an axis is judged by. Each end's values come nearest first."""

    roughness: jax.Array
    lower: jax.Array
    upper: jax.Array


def _differences(values: jax.Array, order: int) -> Any:
    count = values.shape[-1] - order
    return abs(sum(float(c) * values[..., i : i + count] for i, c in enumerate(difference(order))))


def _profile_of(axis: Lattice, sums: jax.Array) -> _Profile:
    """Read the sums over every other axis."""
    reach = axis.order + 1
    roughness = _differences(sums, axis.order).sum(-1)
    return _Profile(roughness, sums[..., :reach], sums[..., : -reach - 1 : -1])


def _read_strips(layout: Layout, grid: Grid, block: Block, values: jax.Array) -> tuple[Any, Any]:
    """Return the sum along each row of a long axis, and the block's share of its profile."""
    axis, index = grid.axes[layout.inner[0]], block.indices[layout.inner[0]]
    last, reach = np.uint32(layout.strips(grid) - 1), axis.order + 1
    stop = axis.size - int(last) * layout.stride

    # Only the first and last strips have weights of their own, so no weight is computed per point.
    middle, final = (axis.at(index._replace(strip=s)).weights[0] for s in (np.uint32(1), last))
    middle = jnp.where(index.offset[0] < layout.stride, middle, 0)

    def in_strip(strip: Any, chosen: Any, other: Any) -> jax.Array:
        return jnp.where(spread(index.strip[:, 0] == strip, chosen), chosen, other)

    excess = float(axis.rule.is_closed * axis.rule.pattern[0] * axis.scale / 2) * values[..., 0]
    lines = in_strip(last, along_rows(values, final), along_rows(values, middle)) - in_strip(
        0, excess, 0
    )

    # The rounding joins the roughness, which saves a pass over the values.
    rounding = _rounding(axis) / roughness_factor(axis.rule, axis.order)
    sizes = _differences(values, axis.order) + rounding * abs(values[..., : layout.stride])
    sizes = kept(axis.left_after(index)[:, : layout.stride] >= axis.order, sizes)
    roughness = along_rows(lax.optimization_barrier(sizes))

    def end(strip: Any, nodes: jax.Array) -> jax.Array:
        return kept(index.strip == strip, nodes).sum(-2)

    lower, upper = end(0, values[..., :reach]), end(last, values[..., stop - reach : stop])
    return lines, _Profile(roughness.sum(-1), lower, upper[..., ::-1])


def _rounding(axis: Lattice) -> float:
    """Return the rounding that a value of one adds, in the weights of a step."""
    return float(ROUNDING * np.finfo(axis.a.dtype).eps * abs(axis.rule.pattern).mean())


def _error(axis: Lattice, profile: _Profile) -> jax.Array:
    """Return the error that one axis causes, in the grid's units."""
    rule, order, (roughness, lower, upper) = axis.rule, axis.order, profile

    def apply(weights: np.ndarray, nodes: jax.Array) -> jax.Array:
        return jnp.sum(nodes * spread(weights.astype(roughness.dtype), nodes), -1)

    smooth = apply(end_error(rule, order, False), lower) + apply(
        end_error(rule, order, True), upper
    )
    eps, stencil = np.finfo(roughness.dtype).eps, difference(order)
    ends = sum(
        jnp.maximum(abs(apply(stencil, end)) - eps * apply(abs(stencil), abs(end)), 0)
        for end in (lower, upper)
    )
    # Rounding the step stretches the nodes, as if the upper end had moved.
    stretch = eps * float(axis.steps) * abs(upper[..., 0])
    return (
        2 * axis.scale * abs(smooth)
        + _END_FACTOR * rule.jump_error * 2**order * axis.scale * ends
        + roughness_factor(rule, order) * axis.scale * roughness
        + axis.scale * stretch
    )


class _Sums(NamedTuple):
    total: jax.Array
    size: Any  # of the terms, unless the profile of a long axis includes their rounding
    rows: dict[int, jax.Array]  # for each outer axis, the weighted sum at each of its nodes
    columns: Any  # the sum down each column, or the profile of a long axis


def _read_block(layout: Layout, forgives: bool, args: Any, block: Block) -> list[_Sums]:
    integrand, grid = args

    def read(values: jax.Array) -> _Sums:
        values = jnp.where(jnp.isfinite(values), values, 0) if forgives else values
        values = lax.optimization_barrier(values * spread(block.rows.weights, values))
        if layout.stride:
            (lines, profile), size = _read_strips(layout, grid, block, values), None
        else:
            weights = block.columns.weights[0]
            lines = along_rows(values, weights)
            profile = values.sum(-2)
            size = along_rows(abs(values), abs(weights)).sum(-1)
        rows = {
            k: jnp.zeros((*lines.shape[:-1], grid.axes[k].size), lines.dtype)
            .at[..., block.indices[k].strip[:, 0]]
            .add(lines)
            for k in layout.outer(grid)
        }
        return _Sums(lines.sum(-1), size, rows, profile)

    return [read(values) for values in integrand.over(block.points)]


def _profiles(layout: Layout, grid: Grid, sums: _Sums) -> dict[int, _Profile]:
    def weights(k: int) -> jax.Array:
        axis = grid.axes[k]
        return axis.at(Index(np.uint32(0), 1, np.arange(axis.size, dtype=np.uint32))).weights

    marginals = {k: total / spread(weights(k), total) for k, total in sums.rows.items()}
    if layout.stride:
        profiles = {layout.inner[0]: sums.columns}
    else:
        profiles, count = {}, len(layout.inner)
        table = sums.columns.reshape(*sums.total.shape, *(grid.axes[k].size for k in layout.inner))
        for place, k in enumerate(layout.inner):
            marginal = jnp.moveaxis(table, place - count, -count)
            for other in reversed(layout.inner):
                if other != k:
                    marginal = jnp.sum(marginal * spread(weights(other), marginal), -1)
            marginals[k] = marginal
    return profiles | {k: _profile_of(grid.axes[k], sums) for k, sums in marginals.items()}


def integrate(
    integrand: Integrand, grid: Grid, forgives: bool = False
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Return the integral and its error, with no derivatives. Each axis needs two nodes or more.

    If it ``forgives``, a value that is not finite is taken as zero.
    """
    longest = max(grid.axes, key=lambda axis: axis.size)
    walk = Walk.of(integrand, grid, overlap=longest.order)
    read = partial(_read_block, walk.layout, forgives)
    values, errors, unit = [], [], volume(grid)
    for sums in walk.survey(read, grid, (integrand, grid)):
        profiles, info = _profiles(walk.layout, grid, sums), np.finfo(unit.dtype)
        error = sum(_error(grid.axes[k], profile) for k, profile in profiles.items())
        values.append(sums.total * unit)
        rounding = 0 if sums.size is None else ROUNDING * info.eps * sums.size
        errors.append((error + rounding) * abs(unit))
    return values, errors
