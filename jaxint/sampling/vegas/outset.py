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
from jaxint.sampling.vegas.integrand import Integrand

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


def around(box: Separable, point: jax.Array, scale: jax.Array) -> Outset:
    """Cover the neighbourhood of a point, in a box whose infinite axes have this scale."""
    width, far = box.high - box.low, scale + jnp.abs(point - box.origin)
    return Outset(point, jnp.where(width < jnp.inf, width / 16, far / 4))


def find_scale(key: jax.Array, box: Separable, integrand: Integrand, evals: int) -> jax.Array:
    """Return the scale for infinite axes on which a few points find the most mass."""
    one = jnp.ones((), box.low.dtype)
    if box.is_bounded or not evals:
        return one
    is_open = any_lane(jnp.isinf(box.high - box.low).any())
    return lax.cond(is_open, lambda: _scan(key, box, integrand, evals), lambda: one)


def _scan(key: jax.Array, box: Separable, integrand: Integrand, evals: int) -> jax.Array:
    scales = jnp.asarray(_SCALES, box.low.dtype)

    def log_terms(tails: jax.Array, scale: jax.Array) -> jax.Array:
        outset = whole(box, scale)
        tangents, span = outset.tangents(box, tails + 0.5)
        x = outset.centre + outset.scale * tangents
        terms = integrand.log_sizes(x) + jnp.sum(jnp.log(outset.scale * span)) - outset.log_shape(x)
        return jnp.where(terms < jnp.inf, terms, -jnp.inf).max()

    each = evals // len(scales)
    tails = spare_points(jax.random.fold_in(key, 1), np.arange(evals) % each, len(box.low))[0]
    terms = map_points(log_terms, footprint_of(integrand.at, box.low), tails, scales.repeat(each))
    masses = logsumexp(terms.reshape(len(scales), each), 1)
    # In few dimensions a wider look costs little, and may find a second peak further out.
    margin = 4 ** min(4 / len(box.low), 1)
    return jnp.where(masses.max() > -jnp.inf, margin * scales[jnp.argmax(masses)], 1)
