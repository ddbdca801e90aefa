"""A triangular map that bends a normal law into funnels and curved ridges.

The coordinates are put in an order and cut into tiers. Each tier is shifted and scaled by functions
of the earlier ones, which are called heads:

    x = linear @ [1, t, t**2] + factor @ (exp(scale @ f(t)) * (bend @ g(t) + inner @ warp(e)))

Here ``t`` holds the standardised heads, and ``factor`` and ``inner`` mix within a tier. Errors
inside the scale shrink with a funnel's neck, so only ``linear`` and ``factor`` must be exact there.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxint.core.arrays import dot

LEADERS = 3  # heads that have a tier to themselves, and the richest features
HEADS = 6


def tiers(size: int) -> list[tuple[int, int]]:
    """Return where each tier starts and stops."""
    return list(pairwise(sorted({min(end, size) for end in (*range(LEADERS + 1), HEADS, size)})))


class Features(NamedTuple):
    """Functions of the heads. Those of earlier tiers come first."""

    linear: jax.Array
    scale: jax.Array  # these are straight far out, as the log of a funnel's width is
    bend: jax.Array

    @classmethod
    def of_none(cls) -> "Features":
        """Return the features that the first tier has."""
        return cls(*[jnp.ones(1)] * 3)

    def extended(self, t: jax.Array, start: int, is_curved: jax.Array) -> "Features":
        """Add the features of the tier at ``start``. A head that is not curved has few."""
        own, hinge = is_curved[start : start + len(t)], jnp.sqrt(1 + t * t)
        smooth = [t, hinge, 2 * jnp.log(hinge)]
        if start < LEADERS:
            wide = jnp.sqrt(1 + t * t / 16)
            smooth += [t / hinge, 2 / hinge, 4 * wide, t / wide, 4 / wide]
        smooth = [own * feature for feature in smooth]
        # How much a head matters may depend on the leaders before it.
        leaders = self.linear[1 : 1 + 2 * LEADERS : 2]
        bump = is_curved[: len(leaders)] * lax.rsqrt(1 + leaders * leaders)
        gated = [(gate[:, None] * t[None]).ravel() for gate in (bump, leaders * bump)]
        new = [t, own * t * t], smooth, [is_curved[0] * t, *smooth[1:], *gated]
        return Features(
            *(jnp.concatenate([old, *more]) for old, more in zip(self, new, strict=True))
        )


def powers_of_heads(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return where each head stands among the linear features, and where its square does."""
    rows = [(start + i, stop + i) for start, stop in tiers(size)[:-1] for i in range(start, stop)]
    first, second = 1 + np.array(rows, int).reshape(-1, 2).T
    return first, second


def features_by_tier(t: jax.Array, is_curved: jax.Array, size: int) -> list[Features]:
    """Return the features that each tier may use."""
    features = [Features.of_none()]
    for start, stop in tiers(size)[:-1]:
        features.append(features[-1].extended(t[start:stop], start, is_curved))
    return features


def usable(size: int) -> Features:
    """Say which features each coordinate may use."""
    shapes = jax.eval_shape(lambda: features_by_tier(jnp.zeros(size), jnp.zeros(size), size))
    counts = np.array([[len(kind) for kind in tier] for tier in shapes])
    counts = counts.repeat([stop - start for start, stop in tiers(size)], 0)
    return Features(*(np.arange(each[-1])[None] < each[:, None] for each in counts.T))


def warp(e: jax.Array, log_powers: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Raise each tail to its own power, for skew and heavy tails. Also returns the slope."""
    left, right = jnp.exp(log_powers)
    root = jnp.sqrt(1 + e * e)
    side = jnp.where(e < 0, -1, 1)
    angle = side * jnp.log(side * e + root)
    down, up = jnp.exp(-left * angle), jnp.exp(right * angle)
    return (up - down) / (left + right), (right * up + left * down) / ((left + right) * root)


class Image(NamedTuple):
    """Where a point goes, and the steps on its way, which are in the flow's order."""

    point: jax.Array
    log_jacobian: jax.Array
    heads: jax.Array
    log_scale: jax.Array
    bend: jax.Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Flow:
    """The map. Rows of its coefficients are in its own order."""

    order: jax.Array
    is_curved: jax.Array  # for each head: whether the curvature of the density depends on it
    centre: jax.Array
    spread: jax.Array
    coefficients: Features
    log_powers: jax.Array
    inner: jax.Array
    factor: jax.Array

    @classmethod
    def of_normal(
        cls, mean: jax.Array, root: jax.Array, order: jax.Array, is_curved: jax.Array
    ) -> "Flow":
        """Return the linear map onto a normal law, whose covariance is ``root @ root.T``."""
        size, heads = len(mean), tiers(len(mean))[-1][0]
        mean, lower = mean[order], triangular(root[order])
        sd, spread = jnp.diagonal(lower), jnp.linalg.norm(lower[:heads], axis=1)
        own = jnp.where(same_tier(size), lower, 0)
        # The regression of each tier on the earlier ones.
        slopes = solve_triangular(lower.T, (lower - own).T, lower=False).T
        masks = usable(size)
        linear = jnp.zeros(masks.linear.shape).at[:, 0].set(mean)
        linear = linear.at[:, powers_of_heads(size)[0]].set(slopes[:, :heads] * spread[None])
        scale = jnp.zeros(masks.scale.shape).at[:, 0].set(jnp.log(sd))
        coefficients = Features(linear * masks.linear, scale, jnp.zeros(masks.bend.shape))
        return cls(
            order,
            is_curved[:heads],
            mean[:heads],
            spread,
            coefficients,
            jnp.zeros((2, size)),
            jnp.eye(size),
            own / sd[None],
        )

    @property
    def curved_heads(self) -> jax.Array:
        """The number of heads that are curved. They come first."""
        return jnp.sum(self.is_curved)

    def __call__(self, e: jax.Array, is_ignored: jax.Array | None = None) -> Image:
        """Map a point. Later tiers take a head that ``is_ignored`` to be at its centre."""
        size = len(e)
        y, slope = warp(e, self.log_powers)
        features, parts = Features.of_none(), []
        for start, stop in tiers(size):
            linear, log_scale, bend = self._terms(start, stop, features)
            own = jnp.exp(log_scale) * (bend + _mixed(self.inner, start, y[start:stop]))
            x = linear + _mixed(self.factor, start, own)
            parts.append((x, log_scale, bend))
            if stop < size:
                t = (x - self.centre[start:stop]) / self.spread[start:stop]
                t = t if is_ignored is None else jnp.where(is_ignored[start:stop], 0, t)
                features = features.extended(t, start, self.is_curved)
        x, log_scale, bend = map(jnp.concatenate, zip(*parts, strict=True))
        log_jacobian = jnp.sum(log_scale + jnp.log(slope))
        return Image(
            x[jnp.argsort(self.order)], log_jacobian, x[: len(self.centre)], log_scale, bend
        )

    def inverse(self, point: jax.Array) -> jax.Array:
        """Return the standard point that goes to this one."""
        size, x, parts = len(point), point[self.order], []
        t = (x[: len(self.centre)] - self.centre) / self.spread
        tiered = zip(tiers(size), features_by_tier(t, self.is_curved, size), strict=True)
        for (start, stop), features in tiered:
            parts.append(self._terms(start, stop, features))
        linear, log_scale, bend = map(jnp.concatenate, zip(*parts, strict=True))
        y = solve_triangular(self.factor, x - linear, lower=True) * jnp.exp(-log_scale) - bend
        y = solve_triangular(self.inner, y, lower=True)

        def halve(i: jax.Array, angle: jax.Array) -> jax.Array:
            is_low = warp(jnp.sinh(angle), self.log_powers)[0] < y
            return angle + jnp.where(is_low, 8, -8) * 0.5 ** i.astype(y.dtype)

        return jnp.sinh(lax.fori_loop(0, np.finfo(y.dtype).nmant + 4, halve, jnp.zeros_like(y)))

    def _terms(self, start: int, stop: int, features: Features) -> list[jax.Array]:
        pairs = zip(self.coefficients, features, strict=True)
        return [dot(weights[start:stop, : len(values)], values) for weights, values in pairs]


def _mixed(matrix: jax.Array, start: int, tier: jax.Array) -> jax.Array:
    stop = start + len(tier)
    return dot(matrix[start:stop, start:stop], tier) if len(tier) > 1 else tier


def same_tier(size: int) -> np.ndarray:
    """Say which pairs of coordinates share a tier."""
    tier = np.searchsorted([stop for _, stop in tiers(size)], np.arange(size), "right")
    return tier[:, None] == tier[None]


def triangular(root: jax.Array) -> jax.Array:
    """Return the Cholesky factor of ``root @ root.T``, without squaring its condition number."""
    upper = jnp.linalg.qr(root.mT, mode="r")
    return (upper * jnp.sign(jnp.diagonal(upper, axis1=-2, axis2=-1))[..., None]).mT
