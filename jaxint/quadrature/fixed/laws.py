"""A distribution as a grid: Gauss nodes for what is continuous, the support for what is not."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import working_dtype
from jaxint.distributions.base import Distribution
from jaxint.distributions.discrete import Bernoulli, Categorical, Poisson
from jaxint.distributions.joint import Joint
from jaxint.distributions.location_scale import Exponential, LogNormal, Normal, Uniform, between
from jaxint.distributions.mixture import Mixture
from jaxint.distributions.multivariate import MultivariateNormal
from jaxint.distributions.shaped import Beta, Gamma
from jaxint.quadrature.fixed.counts import Counts, window
from jaxint.quadrature.fixed.grid import Grid
from jaxint.quadrature.fixed.orthogonal import GaussRule, hermite, jacobi, laguerre
from jaxint.quadrature.fixed.tables import Table
from jaxint.quadrature.fixed.unions import Union, item, stacked_union

CONTINUOUS = Uniform, Normal, LogNormal, Exponential, Gamma, Beta, MultivariateNormal
FINITE = Bernoulli, Categorical


def parts_of(dist: Distribution) -> list[Distribution]:
    """List the distributions inside pytrees and mixtures."""
    if isinstance(dist, Joint):
        return [leaf for part in dist.parts for leaf in parts_of(part)]
    if isinstance(dist, Mixture):
        parts = dist.components if isinstance(dist.components, tuple) else [dist.components]
        return [leaf for part in parts for leaf in parts_of(part)]
    return [dist]


def count_points(dist: Any, n: int, axis: int = 0) -> Any:
    """Count the points of a grid, for each index of the first ``axis`` axes of the parameters.

    A traced Poisson rate is taken as zero, so the count is then the least it can be.
    """
    if isinstance(dist, Joint):
        return math.prod(count_points(part, n) for part in dist.parts)
    if isinstance(dist, Mixture):
        if isinstance(dist.components, tuple):
            return sum(count_points(part, n) for part in dist.components)
        return sum(count_points(dist.components, n, 1))
    if isinstance(dist, Poisson):
        is_known = not isinstance(dist.rate, jax.core.Tracer)
        rates = np.asarray(dist.rate) if is_known else np.zeros(dist.shape, working_dtype())
        first, last = window(np, rates.reshape(math.prod(dist.shape[:axis]), -1))
        counts = [math.prod(map(int, row)) for row in last - first + 1]
    else:
        each = dist.logits.shape[-1] if isinstance(dist, Categorical) else n
        each = 2 if isinstance(dist, Bernoulli) else each
        counts = [each ** math.prod(dist.shape[axis:])] * math.prod(dist.shape[:axis])
    return counts if axis else counts[0]


def grids_of(dist: Any, sizes: tuple[int, ...]) -> list[Grid]:
    """Return a grid for each size of the Gauss rules."""
    if isinstance(dist, Joint):
        return [
            _joined(*each) for each in zip(*(grids_of(p, sizes) for p in dist.parts), strict=True)
        ]
    if isinstance(dist, Mixture):
        return _mixed(dist, sizes)
    dist = dist.broadcast()
    if isinstance(dist, MultivariateNormal):
        return [_correlated(dist, n) for n in sizes]
    rank = len(dist.shape)
    flat = jax.tree.map(lambda leaf: leaf.reshape(dist.dimension, *leaf.shape[rank:]), dist)
    stacks = jax.vmap(partial(_axes, sizes))(flat) if dist.dimension > 1 else None
    if stacks is None:
        return [Grid((axis,), (0,), 1) for axis in _axes(sizes, item(flat, 0))]
    places = tuple(range(dist.dimension))
    return [Grid(tuple(item(stack, k) for k in places), places, len(places)) for stack in stacks]


def _joined(*grids: Grid) -> Grid:
    axes: list[Any] = []
    places: list[int] = []
    start = 0
    for grid in grids:
        axes.extend(grid.axes)
        places.extend(start + place for place in grid.places)
        start += grid.dimension
    return Grid(tuple(axes), tuple(places), start)


def _mixed(dist: Mixture, sizes: tuple[int, ...]) -> list[Grid]:
    shares = jax.nn.softmax(dist.logits)
    if isinstance(dist.components, tuple):
        options = list(zip(*(grids_of(part, sizes) for part in dist.components), strict=True))
        axes: list[Any] = [Union(grids, shares) for grids in options]
        dimension = options[0][0].dimension
    else:
        stacks = jax.vmap(lambda part: grids_of(part, sizes))(dist.components.broadcast())
        axes, dimension = [stacked_union(stack, shares) for stack in stacks], stacks[0].dimension
    return [Grid((axis,), (0,), dimension) for axis in axes]


def _table(points: Any, log_weights: Any) -> Table:
    """Return Gauss nodes, with each weight as a damper and what is left of it."""
    dtype = working_dtype()
    if isinstance(log_weights, np.ndarray):
        roots = np.exp(log_weights / 2).astype(dtype)
        roots[roots < np.finfo(dtype).tiny] = 0
        return Table(points, roots, roots)
    halves = lax.stop_gradient(log_weights) / 2
    weights = jnp.exp(log_weights - jnp.where(halves > -jnp.inf, halves, 0))
    return Table(points, weights, jnp.exp(halves))


def _cast(nodes: Any) -> Any:
    return nodes.astype(working_dtype())


def _axes(sizes: tuple[int, ...], dist: Any) -> list[Any]:
    """Return an axis of each size for one scalar component."""
    dtype = working_dtype()
    if isinstance(dist, Poisson):
        return [Counts.of(dist.rate)] * len(sizes)
    if isinstance(dist, FINITE):
        masses = (
            jnp.stack([1 - dist.p, dist.p])
            if isinstance(dist, Bernoulli)
            else jax.nn.softmax(dist.logits)
        )
        return [Table(jnp.arange(len(masses), dtype=dtype)[None], masses)] * len(sizes)

    def place(rule: GaussRule) -> jax.Array:
        nodes = rule.nodes
        if isinstance(dist, Uniform):
            return between(dist.low, dist.high, _cast(np.where(nodes > 0.5, nodes - 1, nodes)))
        if isinstance(dist, Normal | LogNormal):
            x = dist.loc + dist.scale * _cast(nodes)
            return x if isinstance(dist, Normal) else _exp(x)
        return nodes if isinstance(dist, Beta) else _cast(nodes) / dist.rate

    if isinstance(dist, Normal | LogNormal):
        rules = [hermite(n) for n in sizes]
    elif isinstance(dist, Exponential | Gamma):
        rules = laguerre(sizes, getattr(dist, "concentration", 1.0))
    else:
        rules = jacobi(sizes, getattr(dist, "a", 1.0), getattr(dist, "b", 1.0))
    return [_table(place(rule)[None], rule.log_weights) for rule in rules]


def _exp(x: jax.Array) -> jax.Array:
    """Return ``exp(x)``, whose derivative is zero, and not infinite, where it overflows."""
    overflows = jnp.isinf(jnp.exp(lax.stop_gradient(x)))
    return jnp.where(overflows, jnp.inf, jnp.exp(jnp.where(overflows, 0, x)))


def _correlated(dist: MultivariateNormal, n: int) -> Grid:
    """Give each column of the covariance's root an axis. The first also carries the mean."""
    size, rule = dist.shape[-1], hermite(n)
    roots = dist.prepared(1).table["root"].reshape(-1, size, size)  # type: ignore[attr-defined]
    axes, places = [], []
    for k, (mean, root) in enumerate(zip(dist.mean.reshape(-1, size), roots, strict=True)):
        for j in range(size):
            points = root[:, j, None] * _cast(rule.nodes)[None]
            axes.append(_table(points if j else mean[:, None] + points, rule.log_weights))
            places.append(k * size)
    return Grid(tuple(axes), tuple(places), dist.dimension)
