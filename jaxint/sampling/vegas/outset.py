"""Where the training of a map begins."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp

from jaxint.core.batching import any_lane, map_points
from jaxint.core.elementary import vector_log
from jaxint.core.structure import footprint_of
from jaxint.distributions.separable import Separable
from jaxint.sampling.points import spare_points
from jaxint.sampling.vegas.integrand import Shaped

_SCALES = 4.0 ** np.arange(-7, 9)
_ZOOM = 32.0


class Outset(NamedTuple):
    """On each axis, a Cauchy distribution cut to the box. A far wider one is even."""

    centre: jax.Array
    scale: jax.Array

    def tangents(self, box: Separable, u: Any) -> tuple[jax.Array, jax.Array]:
        """Return each axis's standardised quantile at ``u``, and the angle that the box spans."""
        low, high = (jnp.arctan2(end - self.centre, self.scale) for end in (box.low, box.high))
        return jnp.tan(low * (1 - u) + high * u), high - low

    def knots(self, box: Separable, bins: int) -> jax.Array:
        """Return the knots of a map that follows it."""

        def knot(u: jax.Array) -> jax.Array:
            return self.centre - box.origin + self.scale * self.tangents(box, u)[0]

        knots = jax.vmap(knot, 0, 1)(jnp.linspace(0, 1, bins + 1))
        return knots.at[:, 0].set(box.low - box.origin).at[:, -1].set(box.high - box.origin)

    def log_shape(self, x: jax.Array) -> jax.Array:
        """Return the log density, up to a constant."""
        return -jnp.sum(vector_log(1 + jnp.square((x - self.centre) / self.scale)))


def whole(box: Separable, scale: Any, blanks: Any = 0) -> Outset:
    """Cover a finite axis evenly, and an infinite one on this scale.

    After ``blanks`` rounds that found nothing, other scales about the origin take turns.
    """
    width, is_odd = box.high - box.low, blanks % 2 == 1
    zoom = _ZOOM ** jnp.asarray((blanks + 1) // 2, width.dtype)
    is_likely = (width > _ZOOM) | (box.low < 0) & (box.high > 0)
    finite = width * jnp.where(is_odd & is_likely, 1 / zoom, 2.0**27)
    infinite = scale * jnp.where(is_odd, zoom, 1 / zoom)
    return Outset(box.origin, jnp.where(width < jnp.inf, finite, infinite))


def around(box: Separable, point: jax.Array) -> Outset:
    """Cover the neighbourhood of a point. On an infinite axis that grows with its distance."""
    width, far = box.high - box.low, jnp.abs(point - box.origin)
    usual = jnp.exp(jnp.mean(jnp.log(far), where=(width == jnp.inf) & (far > 0)))
    return Outset(point, jnp.where(width < jnp.inf, width / 16, (far + usual) / 4))


class Scan(NamedTuple):
    """The scale for infinite axes, and the points that were tried, with the logs of their sizes."""

    scale: jax.Array
    x: jax.Array
    sizes: jax.Array


def scan(key: jax.Array, box: Separable, integrand: Shaped, evals: int) -> Scan:
    """If an axis is infinite, find the scale on which a few points meet the most mass."""
    evals, dtype = 0 if box.is_bounded else evals, box.low.dtype
    nothing = jnp.full((integrand.size, evals), -jnp.inf, dtype)
    none = Scan(jnp.ones((), dtype), jnp.zeros((len(box.low), evals), dtype), nothing)
    if not evals:
        return none
    is_open = any_lane(jnp.isinf(box.high - box.low).any())
    return lax.cond(is_open, lambda: _scan(key, box, integrand, evals), lambda: none)


def _scan(key: jax.Array, box: Separable, integrand: Shaped, evals: int) -> Scan:
    scales, each = jnp.asarray(_SCALES, box.low.dtype), evals // len(_SCALES)

    def look(tails: jax.Array, scale: jax.Array) -> tuple[jax.Array, ...]:
        outset = whole(box, scale)
        tangents, span = outset.tangents(box, tails + 0.5)
        x = jnp.clip(outset.centre + outset.scale * tangents, box.low, box.high)
        sizes = integrand.log_sizes(x)
        term = sizes.max() + jnp.sum(jnp.log(outset.scale * span)) - outset.log_shape(x)
        return x, sizes, jnp.where(term < jnp.inf, term, -jnp.inf)

    tails = spare_points(jax.random.fold_in(key, 1), np.arange(evals) % each, len(box.low))[0]
    x, sizes, terms = map_points(
        look, footprint_of(integrand.at, box.low), tails, scales.repeat(each)
    )
    masses = logsumexp(terms.reshape(len(scales), each), 1)
    # In few dimensions a wider look costs little, and may find a second peak further out.
    margin = 4 ** min(4 / len(box.low), 1)
    best = jnp.where(masses.max() > -jnp.inf, margin * scales[jnp.argmax(masses)], 1)
    # Under vmap, a lane with no infinite axis must get what it would get alone.
    return Scan(best, x.T, jnp.where(jnp.isinf(box.high - box.low).any(), sizes.T, -jnp.inf))
