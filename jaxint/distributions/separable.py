"""A distribution on a box whose axes are independent, each with a smooth quantile through knots."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import floats, read
from jaxint.distributions.base import Distribution, Requirement
from jaxint.distributions.supports import Interval, spacing

LIMITS_RULE = "low and high must not be nan, nor both the same infinity"


class Bins(NamedTuple):
    """Rational quadratic pieces (Gregory and Delbourgo 1982), by (axis, bin).

    The upper half of the bins is counted and crossed from the upper end, so that both ends keep
    their precision. A bin that reaches infinity starts at its inner knot, and ``width`` is the
    slope there. Where the knots crowd toward an end or fly apart, as they do for a power law, the
    last bin is crossed at the square of the usual pace, and ``outer`` is -1 to say so.
    """

    start: jax.Array
    stop: jax.Array
    outer: jax.Array  # the slope at the knot nearer to the end, over the mean slope
    inner: jax.Array

    @property
    def width(self) -> jax.Array:
        """Not stored: XLA would fuse a look-up with one use into f, and not vectorise it."""
        return self.stop - self.start


class Separable(Distribution):
    """The map that ``vegas`` trains. On each axis, the bins between knots are equally likely.

    The density is continuous. Toward an infinite end it falls no faster than ``abs(x) ** -1.5``.
    """

    fields = ("low", "high", "knots", "bins")
    settings = ("shape", "is_bounded")
    low: jax.Array
    high: jax.Array
    knots: jax.Array  # (axis, 2**k + 1 knots), as distances from ``origin``
    bins: Bins | None
    shape: tuple[int, ...]  # of a draw: a vector, or a number
    is_bounded: bool

    def __init__(
        self, low: Any, high: Any, knots: Any, shape: tuple[int, ...], is_bounded: bool
    ) -> None:
        vars(self).update(low=low, high=high, knots=knots, bins=None)
        vars(self).update(shape=shape, is_bounded=is_bounded)

    def __repr__(self) -> str:
        return f"Separable map from {self.low} to {self.high}"

    def requirements(self) -> Iterator[Requirement]:
        yield self.low < self.high, LIMITS_RULE

    @property
    def origin(self) -> jax.Array:
        """The point of the box that is nearest to zero."""
        return jnp.clip(0, self.low, self.high)

    @property
    def dimension(self) -> int:
        return self.knots.shape[-2]

    @property
    def support(self) -> Interval:
        return Interval(self.low.reshape(self.shape), self.high.reshape(self.shape))

    def through(self, knots: jax.Array) -> "Separable":
        """Return a map of the same box with other knots."""
        return Separable(self.low, self.high, knots, self.shape, self.is_bounded)

    def prepared(self, draws: int) -> "Separable":
        ready = self.through(self.knots)
        vars(ready).update(bins=self.bins or _bins(jnp.asarray(self.knots)))
        return ready

    def locate(self, tails: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the bin of each signed tail, and how far across it lies."""
        half = self.knots.shape[-1] // 2
        place = jnp.abs(tails) * (2 * half)
        whole = jnp.minimum(jnp.floor(place), half - 1)
        return jnp.where(jnp.signbit(tails), whole + half, whole).astype(np.int32), place - whole

    def _piece(self, index: jax.Array) -> tuple[Bins, Any]:
        """Return one bin of each axis, and whether it reaches infinity."""
        bins: Any = self.prepared(1).bins
        count = bins.start.shape[1]
        rows = index + count * lax.iota(np.int32, len(index))
        piece = Bins(*(read(column.ravel(), rows) for column in bins))
        if self.is_bounded:
            return piece, None
        is_first = (index == 0) & jnp.isinf(self.low)
        return piece, is_first | (index == count // 2) & jnp.isinf(self.high)

    def offsets(self, tails: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return each quantile as a distance from ``origin``, and its derivative."""
        index, t = self.locate(tails)
        piece, is_open = self._piece(index)
        return _curve(piece, is_open, t, self.knots.shape[-1] - 1)

    def place(self, tails: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return a point strictly inside the box, and the map's derivative on each axis."""
        offsets, slopes = self.offsets(tails)
        low, high = (jnp.nan_to_num(end) for end in (self.low, self.high))
        return lax.clamp(low + spacing(low), self.origin + offsets, high - spacing(high)), slopes

    def transform(self, tails: jax.Array, key: jax.Array | None) -> jax.Array:
        return self.place(tails)[0].reshape(self.shape)

    def transform_with_log_prob(
        self, tails: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        x, slopes = self.place(tails)
        return x.reshape(self.shape), -jnp.sum(jnp.log(slopes))

    def log_prob(self, x: Any) -> jax.Array:
        x = floats(x, "log_prob's x")
        if x.shape != self.shape:
            raise ValueError(
                f"jaxint: log_prob takes one draw, of shape {self.shape} for this map, but "
                f"got shape {x.shape}. Use jax.vmap for many draws."
            )
        return self.log_density(x.ravel())

    def log_density(self, x: jax.Array) -> jax.Array:
        """Return the log density at a vector."""
        offsets, count = x - self.origin, self.knots.shape[-1] - 1
        # Bisection, written out so that it is vectorised over points.
        rank, first = jnp.zeros(len(x), np.int32), (count + 1) * lax.iota(np.int32, len(x))
        for step in count >> np.arange(1, count.bit_length(), dtype=np.int32):
            knot = read(jnp.ravel(self.knots), first + rank + step)
            rank = jnp.where(offsets >= knot, rank + step, rank)
        piece, is_open = self._piece(jnp.where(rank < count // 2, rank, count * 3 // 2 - 1 - rank))
        t = _crossing(piece, is_open, (offsets - piece.start) / piece.width)
        log_slopes = jnp.log(_curve(piece, is_open, t, count)[1])
        is_outside = jnp.any((x < self.low) | (x > self.high) | jnp.isinf(x))
        return jnp.where(is_outside, -jnp.inf, -jnp.sum(log_slopes))


def _bins(knots: jax.Array) -> Bins:
    """Join the knots smoothly. The slope at each is the harmonic mean of its bins' widths."""
    half = knots.shape[1] // 2
    sides = jnp.stack([knots[:, : half + 2], knots[:, ::-1][:, : half + 2]], 1)
    widths = jnp.diff(sides)
    sizes = jnp.maximum(jnp.abs(widths), jnp.finfo(knots.dtype).tiny)
    inner = 2 / (1 + sizes[..., :-1] / sizes[..., 1:])
    outer = 2 / (1 + sizes[..., 1:-1] / sizes[..., :-2])
    is_open = jnp.isinf(sides[..., :half])
    last = inner[..., :1]
    is_steep = jnp.where(is_open[..., :1], inner[..., 1:2] < 0.55, last > 1.35)
    is_squared = is_steep & (np.arange(half) == 0)[None, None]
    last = jnp.where(last < 1, 1 / jnp.maximum(last, 1e-12), jnp.maximum(7 - 6 * last, 0))
    outer = jnp.concatenate([jnp.where(is_steep, -1, last), outer], -1)
    pace = jnp.where(is_squared, 0.5, 1)
    inner *= pace
    start = jnp.where(is_open, sides[..., 1:-1], sides[..., :half])
    stop = sides[..., 1:-1] + jnp.where(is_open, 2 * pace * widths[..., 1:], 0)
    return Bins(*(x.reshape(len(knots), 2 * half) for x in (start, stop, outer, inner)))


def _curve(piece: Bins, is_open: Any, t: jax.Array, bins: int) -> tuple[jax.Array, jax.Array]:
    """Return the place at ``t`` in one of so many bins, and the size of the map's derivative."""
    is_squared, outer = piece.outer < 0, jnp.maximum(piece.outer, 0)
    t, pace = jnp.where(is_squared, t * t, t), jnp.where(is_squared, 2 * bins * t, bins)
    r = 1 - t
    above, below = t * (t + outer * r), t * t + r * (r + (outer + piece.inner) * t)
    slope = piece.inner * t * t + r * (2 * t + outer * r)
    if is_open is not None:
        above, below = jnp.where(is_open, -r, above), jnp.where(is_open, t * t, below)
        slope = jnp.where(is_open, t * (1 + r), slope)
    inverse = 1 / below
    slope = slope * inverse * pace * jnp.abs(piece.width) * inverse
    return piece.start + piece.width * above * inverse, slope


def _crossing(piece: Bins, is_open: Any, share: jax.Array) -> jax.Array:
    """Invert ``_curve``: the odds of ``t`` solve a quadratic."""
    done = jnp.clip(share, 0, 1)
    left = 1 - done
    linear = jnp.maximum(piece.outer, 0) * left - piece.inner * done
    larger = jnp.abs(linear) + jnp.sqrt(linear**2 + 4 * done * left)
    t = jnp.where(linear > 0, 2 * done, larger)
    t /= t + jnp.where(linear > 0, larger, 2 * left)
    if is_open is not None:
        t = jnp.where(is_open, 2 / (1 + jnp.sqrt(1 + 4 * jnp.abs(share))), t)
    return jnp.where(piece.outer < 0, jnp.sqrt(t), t)
