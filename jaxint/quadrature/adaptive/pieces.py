"""A range cut at its breakpoints, and the panels on the pieces.

Each piece has two halves. A half measures distance from its own end, the anchor, so floats stay
dense where a singularity may be. A panel is a range of distances, and its ends choose its map:
linear, logarithmic if it spans a wide ratio, or reciprocal if it reaches infinity.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import stored
from jaxint.quadrature.adaptive.integrands import Integrand

LONG = 256.0  # a longer panel at an anchor could step over a feature of unit size
_HALF_LINE = np.array([0, 4, 64, 2**13, np.inf])


class Halves(NamedTuple):
    """Arrays over the halves. On a half line both have the finite end as their anchor."""

    anchor: jax.Array
    sign: jax.Array
    length: jax.Array  # zero if the piece is empty
    is_far: jax.Array  # its end is the one at infinity
    cut: jax.Array  # the distance at which panels give way to extrapolation; zero for never


class Depths(NamedTuple):
    """Where cuts lie, in powers of two."""

    first: int
    step: int
    most: int  # steps

    @classmethod
    def of(cls, dtype: Any) -> "Depths":
        """Return the depths for a precision. The first keeps half of the bits of a distance."""
        return cls(26, 24, 8) if dtype == np.float64 else cls(10, 24, 3)


def breakpoints(f: Integrand, points: jax.Array) -> tuple[jax.Array, Any]:
    """Return where to divide a range, and how far from an anchor at zero a witness must stand."""
    zero = np.zeros((), points.dtype)
    marks = f.landmarks(zero, zero + 1)
    # At zero itself a removable singularity is an honest NaN, but a jump takes sides.
    nudge = zero + np.finfo(zero.dtype).tiny * (len(marks.sharp) + len(points) > 0)
    return jnp.concatenate([zero[None], points, marks.smooth, marks.sharp]), nudge


def in_order(points: jax.Array) -> jax.Array:
    """Sort a vector. XLA's own sort calls a function for each comparison."""
    if len(points) > 24:
        return jnp.sort(points)
    order = np.arange(len(points), dtype=np.int32)
    mine, other = points[None], points[:, None]
    is_before = jnp.where(order[:, None] < order[None], other <= mine, other < mine)
    ranks = is_before.sum(0, dtype=np.int32)
    return jnp.max(jnp.where(ranks[:, None] == order[None], other, -jnp.inf), 0)


def halve(low: jax.Array, high: jax.Array, points: jax.Array) -> Halves:
    """Divide a range at the points inside it."""
    close = 16 * np.finfo(points.dtype).eps
    is_inside = (points - low > close * jnp.abs(points)) & (high - points > close * jnp.abs(points))
    points = in_order(jnp.where(is_inside, points, high))
    edges = jnp.concatenate([low[None], points, high[None]])
    is_twin = jnp.diff(edges, prepend=-jnp.inf) < close * jnp.abs(edges)
    edges = lax.cummax(jnp.where(is_twin & (edges < high), low, edges))

    is_right = np.arange(2 * len(edges) - 2) % 2 == 1
    left, right = jnp.repeat(edges[:-1], 2), jnp.repeat(edges[1:], 2)
    own, other = jnp.where(is_right, right, left), jnp.where(is_right, left, right)
    is_far = jnp.isinf(own)
    anchor = jnp.where(right > left, jnp.where(is_far, other, own), 0)
    length = jnp.where(right > left, right / 2 - left / 2, 0)
    sign = jnp.where(is_right ^ is_far, -1, 1).astype(points.dtype)
    return Halves(anchor, sign, length, is_far, jnp.zeros_like(anchor))


def with_cuts(halves: Halves, depth: jax.Array) -> Halves:
    """Place the cuts, at powers of two; ``depth`` counts how often each has been moved."""
    anchor, _, length, is_far, _ = halves
    first, step, _ = Depths.of(anchor.dtype)
    info = np.finfo(anchor.dtype)
    size, room = _exponent(anchor), _exponent(length)
    wanted, floor = jnp.minimum(room, 0) - first - step * depth, size - first
    floor = jnp.where(anchor == 0, info.minexp + first, floor)
    # At the floor, a cut can move once more, by a little. Then it is given up.
    beyond = jnp.clip((floor - wanted) // step, 0, depth)
    near = jnp.maximum(wanted, floor - beyond * (first // 3))
    near = jnp.minimum(near, room - first // 6 - 4)
    is_spent = (beyond > 1) | (near < floor - first // 2)
    far = jnp.minimum(jnp.maximum(size, 0) + max(first, 22) + step * depth, info.maxexp - first)
    cut = jnp.where(is_far, _power(far, info), jnp.where(is_spent, 0, _power(near, info)))
    return halves._replace(cut=cut)


def quick_cuts(halves: Halves) -> Halves:
    """Place cuts for a pass that gives up at them, before f can overflow or lose its digits."""
    first, size = Depths.of(halves.anchor.dtype).first, jnp.abs(halves.anchor)
    near = jnp.maximum(size * 2.0**-first, jnp.minimum(halves.length, 1) * 2.0 ** (-5 * first))
    far = jnp.maximum(size, 1) * 2.0**26
    return halves._replace(cut=jnp.where(halves.is_far, far, jnp.minimum(near, halves.length / 64)))


def _exponent(x: jax.Array) -> jax.Array:
    info = np.finfo(x.dtype)
    bits = lax.bitcast_convert_type(jnp.abs(x), np.dtype(f"int{info.bits}"))
    return (bits >> info.nmant).astype(np.int32) - (info.maxexp - 1)


def _power(exponent: jax.Array, info: Any) -> jax.Array:
    biased = jnp.maximum(exponent + (info.maxexp - 1), 0).astype(f"int{info.bits}")
    return lax.bitcast_convert_type(biased << info.nmant, info.dtype)


def seeds(halves: Halves, per_lane: int, is_sparse: bool) -> tuple[jax.Array, jax.Array]:
    """Return rows (half, low, high, pace) of the first panels to split, and which are wanted.

    Their parts are at least eight for a finite range, or four if ``is_sparse``, and eight for each
    half line.
    """
    dtype, length, is_far = halves.length.dtype, halves.length[:, None], halves.is_far[:, None]
    total = jnp.repeat(halves.length.reshape(-1, per_lane).sum(1), per_lane)[:, None]
    step, is_line = np.arange(2, dtype=dtype)[None], jnp.isinf(length)
    is_double = is_line | ((length > 0.26 * total) & (not is_sparse))

    def edge(offset: int) -> jax.Array:
        near, far = _HALF_LINE[offset : offset + 4].astype(dtype).reshape(2, 1, 2)
        even = length * (step + offset) * jnp.where(is_double, 0.5, 1).astype(dtype)
        return jnp.where(is_line, jnp.where(is_far, far, near), even)

    half = jnp.arange(len(length), dtype=dtype)[:, None]
    pace = jnp.where(is_line, jnp.where(is_far, 2.0**-7, 0.25), 0.5).astype(dtype)
    fields = jnp.stack(jnp.broadcast_arrays(half, edge(0), edge(1), pace), -1)
    return fields.reshape(-1, 4), ((length > 0) & (is_double | (step == 0))).ravel()


def place_nodes(
    nodes: np.ndarray, low: jax.Array, high: jax.Array, nudge: jax.Array, is_crowded: jax.Array
) -> Any:
    """Return the nodes' distances and the map's slope there, by node and panel.

    An edge at an anchor moves ``nudge`` inside, and one at infinity has the slope NaN.
    """
    u, low, high = nodes[:, None], low[None], high[None]
    is_tail, is_log = jnp.isinf(high), (high > 5 * low) & (low > 0)
    stretch = np.where(u < 1, 1 / np.maximum(1 - u, 1e-9), 1).astype(u.dtype)
    steepening = np.where(u < 1, stretch**2, np.nan).astype(u.dtype)
    # A sixteenth power serves as well as an exponential, and costs four steps.
    rate = stored(jnp.expm1(jnp.log(high / low) / 16))
    gain, growth = rate * u, 16 * rate
    for _ in range(4):
        gain, growth = gain * (2 + gain), growth * (1 + gain)
    distance = low + jnp.where(
        is_log, low * jnp.where(is_tail, u * stretch, gain), (high - low) * u
    )
    slope = jnp.where(is_log, low * jnp.where(is_tail, steepening, growth), high - low)
    # A high power of u makes a singularity at zero smooth. Its edge then has nothing to tell.
    power = 16 if u.dtype == np.float64 else 8
    distance = jnp.where(is_crowded[None], high * u**power, distance)
    crowded = np.where(u > 0, power * u ** (power - 1), np.nan).astype(u.dtype)
    slope = jnp.where(is_crowded[None], high * crowded, slope)
    return jnp.where(distance == 0, nudge[None], distance), slope


def split_point(low: jax.Array, high: jax.Array, pace: jax.Array, cut: jax.Array) -> jax.Array:
    """Return where to split panels. One at an end closes in on its cut by the ratio ``pace``."""
    middle = jnp.where(high > 5 * low, jnp.sqrt(low) * jnp.sqrt(high), low / 2 + high / 2)
    middle = jnp.where(low == 0, jnp.maximum(high * pace, cut), middle)
    return jnp.where(jnp.isinf(high), jnp.minimum(low / pace, cut), middle)


def scan_grid(low: jax.Array, high: jax.Array, points: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return points in order that cover a range on every scale, and which steps cross a breakpoint.

    A half has even steps and steps that shrink towards its anchor. The limits are left out.
    """
    info = np.finfo(points.dtype)
    halves = halve(low, high, points)
    shares = np.union1d(np.linspace(0, 1, 65), np.geomspace(info.eps, 1 / 64, 64))
    lengths = np.append(0, np.geomspace(info.eps, info.eps**-2, 2 * len(shares) - 1))
    near, far = lengths.astype(info.dtype).reshape(2, 1, -1)
    anchor, sign, length, is_far = (x[:, None] for x in halves[:4])
    distance = jnp.where(is_far, far, near)
    distance = jnp.where(jnp.isinf(length), distance, length * shares.astype(info.dtype)[None])
    nudge = jnp.minimum(jnp.maximum(8 * info.eps * jnp.abs(anchor), info.tiny * 2**20), length)
    x = anchor + sign * jnp.maximum(distance, nudge)
    x = jnp.where(length > 0, jnp.where(sign > 0, x, x[:, ::-1]), -jnp.inf)
    grid = lax.cummax(x.ravel())
    grid = jnp.where(jnp.isinf(grid), jnp.where(low < high, grid[-1], low), grid)
    return grid, np.arange(1, len(grid)) % (2 * len(shares)) == 0
