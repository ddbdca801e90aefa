"""A rule on panels of any widths, and its error.

Each panel is also integrated by a closed rule on more nodes, among them its own. The sizes of the
differences are added, so that nothing cancels, and no panel's error depends on its neighbours.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.quadrature.fixed.grid import Block, Grid
from jaxint.quadrature.fixed.grid_sum import (
    Integrand,
    Walk,
    abs_over_rows,
    along_rows,
    kept,
    over_rows,
    spread,
    weighted,
)
from jaxint.quadrature.fixed.lattice import ROUNDING
from jaxint.quadrature.fixed.stencils import Rule, newton_cotes_weights
from jaxint.quadrature.fixed.tables import Table

_FEWEST_COPIES = 4  # of the closed rule, in the whole range
_SAFETY = 8


class Partition(NamedTuple):
    """Edges, with the weights that a rule gives to equally spaced nodes of each panel."""

    edges: jax.Array
    weights: np.ndarray  # for a panel of width one, from edge to edge

    @property
    def steps(self) -> int:
        """The number of spaces between the nodes of a panel."""
        return len(self.weights) - 1

    def grid(self) -> Grid:
        """List the nodes in order, each edge once."""
        edges, weights = self.edges, self.weights.astype(self.edges.dtype)
        low, high = edges[:-1, None], edges[1:, None]
        shares = (np.arange(1, self.steps) / self.steps).astype(edges.dtype)[None]
        points = jnp.hstack([low, low + (high - low) * shares])
        widths = jnp.pad(high - low, [(1, 1), (0, 0)])
        at_edges = widths[:-1] * weights[-1] + widths[1:] * weights[0]
        masses = jnp.hstack([at_edges[:-1], (high - low) * weights[None, 1:-1]])
        table = Table(jnp.append(points, edges[-1])[None], jnp.append(masses, at_edges[-1]))
        return Grid((table,), (0,), 1)


def _spaced(rule: Rule, steps: int) -> np.ndarray:
    """Return the rule's weights on ``steps + 1`` equally spaced nodes."""
    weights = np.zeros(steps + 1)
    for place, weight in rule.panel:
        weights[int(place * steps / rule.degree)] = weight / rule.degree
    return weights


def own_grid(edges: jax.Array, rule: Rule) -> Grid:
    """Return the nodes that the rule uses."""
    if rule.offset is None:
        return Partition(edges, _spaced(rule, rule.degree)).grid()
    low, high = edges[:-1], edges[1:]
    points = {0: low, 1: high}.get(rule.offset, low + (high - low) / 2)  # type: ignore[call-overload]
    return Grid((Table(points[None], high - low),), (0,), 1)


def steps_for(rule: Rule, panels: int) -> int:
    """Return the number of steps in each panel of the finer rule."""
    copies = -(-_FEWEST_COPIES // panels)
    return max(rule.degree, 2) * max(copies, 1 + (rule.degree > 1))


def integrate(
    integrand: Integrand, edges: jax.Array, rule: Rule
) -> tuple[list[jax.Array], list[jax.Array]]:
    """Return the integral and its error, with no derivatives."""
    steps, degree = steps_for(rule, len(edges) - 1), max(rule.degree, 2)
    own, finer = _spaced(rule, steps), np.zeros(steps + 1)
    for start in range(0, steps, degree):
        finer[start : start + degree + 1] += np.array(newton_cotes_weights(degree), float) / steps
    grid = Partition(edges, own).grid()
    walk = Walk.of(integrand, grid, steps, 1)
    sums = walk.survey(partial(_read_block, own - finer), grid, integrand)
    rounding = ROUNDING * np.finfo(edges.dtype).eps
    return [s[0] for s in sums], [rounding * size + _SAFETY * gap for _, size, gap in sums]


def _read_block(null: np.ndarray, integrand: Integrand, block: Block) -> list[Any]:
    steps = len(null) - 1
    widths = abs(jnp.diff(block.points[0, :, ::steps]))

    def read(values: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        terms = weighted(block, kept(block.has_weight, values))
        finite, count = jnp.where(jnp.isfinite(values), values, 0), widths.shape[-1]
        gaps: Any = sum(float(c) * finite[..., i::steps][..., :count] for i, c in enumerate(null))
        return (
            over_rows(block, along_rows(terms)),
            abs_over_rows(block, along_rows(abs(terms))),
            abs_over_rows(block, along_rows(abs(gaps) * spread(widths, gaps))),
        )

    return [read(values) for values in integrand.over(block.points)]
