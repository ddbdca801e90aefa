"""The rule on one box: a Gauss product, checked against a Lobatto product.

The two err with opposite signs on a smooth integrand. Lobatto's nodes include the faces and the
corners, so no flat jump can cut a box unseen.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import legendre

from jaxint.core.arrays import dot
from jaxint.core.batching import block_budget
from jaxint.core.vectorize import over_last_axes
from jaxint.quadrature.adaptive.integrands import Integrand

NODES = {2: 12, 3: 8, 4: 7, 5: 6, 6: 6, 7: 5, 8: 5}  # on each axis, by dimension
_TESTS = 4  # polynomials that weigh f along each axis


class BoxReading(NamedTuple):
    """What the rule tells of each component."""

    value: jax.Array
    error: jax.Array
    mass: jax.Array
    holes: jax.Array  # the share of the Gauss weights at which f is not finite
    roughness: jax.Array  # by axis


def box_evals(dimension: int) -> int:
    """Return the number of nodes in a box."""
    return 2 * NODES[dimension] ** dimension


@functools.cache
def _rules(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return both rules' nodes on [0, 1], their weights, and the test polynomials there."""
    gauss, gauss_weights = legendre.leggauss(count)
    top = legendre.Legendre.basis(count - 1)
    lobatto = np.concatenate([[-1], np.sort(top.deriv().roots().real), [1]])
    x = np.stack([gauss, lobatto])
    weights = np.stack([gauss_weights, 2 / (count * (count - 1) * top(lobatto) ** 2)])
    tests = legendre.legvander(x, count - 1)[..., [0, 1, count - 2, count - 1]]
    return (x + 1) / 2, weights / 2, tests


def _axes(low: Any, high: Any, scale: Any, rtol: Any, ulps: int) -> tuple[jax.Array, jax.Array]:
    """Return coordinates and the map's slopes, by axis, rule and node.

    A side that reaches infinity is mapped by ``scale * u / (1 - u)``.
    """
    dtype, dimension = low.dtype, len(low)
    eps = np.finfo(dtype).eps
    # Axes differ by a few ulps, so that no node lies on a diagonal, where f may be 0 / 0.
    u = _rules(NODES[dimension])[0][None] * (1 - eps * np.arange(dimension))[:, None, None]
    is_face = np.isin(np.arange(NODES[dimension]), (0, NODES[dimension] - 1))
    inward = (np.sign(0.5 - u) * np.stack([0 * is_face, is_face])[None]).astype(dtype)
    low, high, scale = (x[:, None, None] for x in (low, high, scale))
    is_tail, falls = jnp.isinf(low) | jnp.isinf(high), jnp.isinf(low)
    start, length = jnp.where(falls, high, low), jnp.where(is_tail, scale, high - low)
    # A face is seen from just inside, which is the side that a jump on it belongs to.
    nudge = jnp.maximum(rtol / 8, ulps * eps * (jnp.abs(start) / length + 1))
    u = u.astype(dtype) + inward * jnp.minimum(nudge, 0.005)
    is_beyond = is_tail & (inward < 0)
    stretch = jnp.where(is_tail & ~is_beyond, 1 / (1 - u), 1)
    x = start + jnp.where(falls, -length, length) * u * stretch
    return x, jnp.where(is_beyond, 0, length * stretch * stretch)


def _product(count: int, axes: int, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid's digits, by axis and point; and its functionals, by rule, kind and point."""
    _, weights, tests = _rules(count)
    digits = np.indices((count,) * axes).reshape(axes, count**axes)
    weight = weights[:, digits].prod(1)[:, None]
    factors = np.moveaxis(tests[:, digits, 1:], -1, 2).reshape(2, axes * (_TESTS - 1), count**axes)
    return digits, np.concatenate([weight, weight * factors], 1).astype(dtype)


def read_box(
    f: Integrand,
    footprint: int,
    may_jump: bool,
    low: Any,
    high: Any,
    scale: jax.Array,
    rtol: jax.Array,
) -> BoxReading:
    """Apply the rule. The last axes form a block, and the others are walked in rows."""
    dimension, dtype = len(low), low.dtype
    count, room = NODES[dimension], block_budget() // (8 * footprint)
    inner = min(dimension, max(int(math.log(max(min(room, 4096), 1), count)), 2))
    outer = dimension - inner
    x, slopes = _axes(low, high, scale, rtol, 8 if may_jump else 0)

    def spread(first: int, axes: int) -> tuple[jax.Array, jax.Array, np.ndarray]:
        digits, functionals = _product(count, axes, dtype)
        points, slope = jnp.zeros((dimension, 2, count**axes), dtype), jnp.ones((2, 1), dtype)
        for k, digit in enumerate(digits, first):
            points = points.at[k].set(x[k][:, digit])
            slope = slope * slopes[k][:, digit]
        return points, slope, functionals

    (rows, row_slopes, across), (block, block_slopes, along) = (
        spread(0, outer),
        spread(outer, inner),
    )

    def add_rows(rows: jax.Array) -> jax.Array:
        points = rows[..., None] + block[:, :, None]
        values = over_last_axes(f, [points], points.shape[1:], inlines=True)
        is_finite = jnp.isfinite(values)
        values = jnp.where(is_finite, values, 0) * block_slopes[None, :, None]
        sums = dot(values, np.swapaxes(along, 1, 2)[None])
        plain = jnp.stack([jnp.abs(values[:, 0]), (~is_finite[:, 0]).astype(dtype)], 1)
        return jnp.concatenate([sums, dot(plain, along[0, :1].T)], -1)

    step = count ** min(outer, int(math.log(max(room // count**inner, 1), count)))
    if step == count**outer:
        sums = add_rows(rows)
    else:
        chunks = lax.map(add_rows, jnp.moveaxis(rows.reshape(dimension, 2, -1, step), 2, 0))
        sums = jnp.moveaxis(chunks, 0, 2).reshape(f.size, 2, count**outer, -1)

    weights = across * row_slopes[:, None]
    by_row = jnp.sum(sums[:, :, None, :, 0] * weights[None], -1)
    by_block = jnp.sum(sums[..., 1:-1] * weights[None, :, 0, :, None], 2)
    gauss, lobatto = jnp.moveaxis(jnp.concatenate([by_row, by_block], -1), 1, 0)
    gaps = jnp.abs(gauss - lobatto)
    by_axis = gaps[:, 1:].reshape(f.size, dimension, _TESTS - 1)
    mass = jnp.sum(sums[:, 0, :, -1] * weights[:1, 0], -1)
    holes = jnp.sum(sums[:, 1, :, -1] * across[:1, 0], -1)
    return BoxReading(
        gauss[:, 0], 2 * gaps[:, 0] + by_axis[..., 0].sum(1), mass, holes, by_axis.sum(2)
    )
