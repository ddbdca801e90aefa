"""One natural-gradient step of a flow on the evidence lower bound.

Each conditional law has parameters of its own, so the natural gradient is a regression of that
coordinate's residual score on what those parameters can do. Unlike a plain gradient it has no
scale, so it stays exact however narrow a funnel gets. The blocks are fitted in turn, each to what
the earlier ones left.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.bayes.flow import (
    Features,
    Flow,
    features_by_tier,
    powers_of_heads,
    same_tier,
    usable,
    warp,
)
from jaxint.bayes.regression import Basis, Outer, believed, solve
from jaxint.bayes.scores import Scores
from jaxint.core.arrays import dot
from jaxint.core.vectorize import over_last_axes

_POWERS = -0.4, 1.4  # the range of the logs of the tails' powers
_HEAVY, _SLIGHT = 0.4, 0.1
_INNER_PENALTY = 0.3
_MOST_INNER = 0.5  # with more mixing inside the scale, the rows' steps would disturb one another


class _View(NamedTuple):
    """What each (coordinate, point) looks like to a regression."""

    y: jax.Array
    slope: jax.Array  # of the warp
    width: jax.Array  # the scale, against its usual size
    is_heard: jax.Array
    weights: jax.Array  # of each point

    @property
    def lever(self) -> jax.Array:
        """How far a point moves as its log scale grows."""
        return self.y / self.slope


def step(flow: Flow, seen: Scores, rate: jax.Array, radius: jax.Array) -> Flow:
    """Take this share of a full step. No mean moves by over ``radius`` standard deviations."""
    mean, (size, count), masks = seen.mean, seen.e.shape, usable(len(seen.e))
    flow = _recentred(flow, seen, rate)
    t = (seen.heads - flow.centre[:, None]) / flow.spread[:, None]
    features = over_last_axes(
        lambda t: features_by_tier(t, flow.is_curved, size)[-1], [t], (count,)
    )
    y, slope, *by_power = over_last_axes(
        lambda e: _warp_and_tangents(e, flow.log_powers), [seen.e], (count,), inlines=True
    )
    usual = mean(seen.log_scale)
    width = jnp.exp(jnp.clip(seen.log_scale - usual, -30, 30))

    # A head's own far points would only show it how badly the later tiers fit out there.
    is_heard, lever = ~seen.is_placed, y / slope
    tamed = seen.tame(seen.residual) * is_heard
    level = mean(tamed * seen.residual) / mean(tamed)
    slack = mean(tamed * (seen.residual - level) * lever) / mean(tamed * lever * lever)
    curvature = jnp.maximum(jnp.abs(1 - slack), 0.4)
    residual = (seen.residual - slack * lever) * is_heard / curvature
    view = _View(y, slope, width, is_heard, _weights(seen, t, width, residual))

    bends = Basis.of(features.bend, view.weights, masks.bend)
    outer = Outer.of(features.linear, 1 / width, view.weights, masks.linear, bends)
    wanted = (
        jnp.where(seen.is_late, residual, residual * seen.tame(residual)) / slope / mean(slope**-2)
    )
    shift = outer.coefficients(wanted)
    bent = bends.signal(wanted - outer.values(shift))
    residual -= (outer.values(shift) + bent) / slope * is_heard
    share = _within(radius, seen.size_of(outer.values(shift) + bent), rate)
    # Of the bend as it stands, the terms outside the scale take all that they can.
    moved = outer.coefficients(seen.bend)
    shift, bend = share * shift + moved, share * bent + seen.bend - outer.values(moved)

    after, before, mixed = _mixing(view, seen.tame(residual), residual)
    residual -= mixed / slope * is_heard
    residual *= seen.tame(residual)
    share = _within(1, seen.size_of(mixed), rate)
    after, inner = share * after, share * before + flow.inner - jnp.eye(size)
    bend -= dot(after, seen.bend * width) / width

    scales = Basis.of(features.scale, view.weights, masks.scale)
    grown = scales.signal(residual * lever / mean(lever * lever))
    residual -= grown * lever * is_heard
    grown = (grown - mean(grown)) / 2
    grown *= _within(0.5, seen.size_of(grown), rate)

    # Shapes mean little until the scale is about right.
    moves = jnp.stack([*by_power, y, jnp.ones_like(y)], 1) / slope[:, None]
    shape = _reshaping(flow, moves[..., : seen.core], residual[:, : seen.core])
    shape *= _within(0.2, jnp.abs(shape[:, :2]).max(1, keepdims=True), rate / (1 + 20 * slack**2))
    grown += shape[:, 2:3] - rate * jnp.log(curvature) / 2

    flow = replace(
        flow,
        coefficients=Features(
            flow.coefficients.linear + dot(flow.factor, jnp.exp(usual) * shift),
            scales.coefficients(seen.log_scale + grown),
            bends.coefficients((bend + shape[:, 3:]) * jnp.exp(-jnp.clip(grown, -1, 1))),
        ),
        log_powers=jnp.clip(flow.log_powers + shape[:, :2].T, *_POWERS),
        inner=jnp.eye(size)
        + inner * _within(_MOST_INNER, jnp.linalg.norm(inner, axis=1), 1)[:, None],
        factor=flow.factor + dot(flow.factor, after * jnp.exp(usual - usual.T)),
    )
    return _pruned(flow, usual)


def _within(limit: jax.Array | float, length: jax.Array, rate: jax.Array | float) -> jax.Array:
    return jnp.minimum(rate, limit / length)


def _recentred(flow: Flow, seen: Scores, rate: jax.Array) -> Flow:
    """Let the features follow the heads. The scale and the bend must then be fitted afresh."""
    move = rate * (seen.mean(seen.heads)[:, 0] - flow.centre)
    sd = 1.25 * seen.mean(jnp.abs(seen.heads - (flow.centre + move)[:, None]))[:, 0]
    growth = (sd / flow.spread) ** rate
    # The old standardised head is offset + growth * t, in terms of the new one.
    linear, (first, second) = flow.coefficients.linear, powers_of_heads(len(flow.order))
    offset, slopes, squares = (move / flow.spread)[None], linear[:, first], linear[:, second]
    linear = linear.at[:, 0].add(jnp.sum((slopes + squares * offset) * offset, 1))
    linear = linear.at[:, first].set((slopes + 2 * squares * offset) * growth[None])
    linear = linear.at[:, second].set(squares * growth[None] ** 2)
    return replace(
        flow,
        centre=flow.centre + move,
        spread=flow.spread * growth,
        coefficients=flow.coefficients._replace(linear=linear),
    )


def _pruned(flow: Flow, usual: jax.Array) -> Flow:
    """Drop slight links from heavy-tailed coordinates, which far out would magnify the noise."""
    least = jnp.where(flow.log_powers.max(0) > _HEAVY, _SLIGHT, 0)[None]
    linear, first = flow.coefficients.linear, powers_of_heads(len(flow.order))[0]
    is_slight = jnp.abs(linear[:, first]) < jnp.exp(usual) * least[:, : len(first)]
    is_slight &= ~flow.is_curved[None]  # those have far points of their own to go by
    return replace(
        flow,
        coefficients=flow.coefficients._replace(
            linear=linear.at[:, first].multiply(~is_slight),
        ),
        inner=flow.inner * (jnp.abs(flow.inner) >= least),
        factor=flow.factor * (jnp.abs(flow.factor) >= least * jnp.exp(usual - usual.T)),
    )


def _warp_and_tangents(e: jax.Array, log_powers: jax.Array) -> tuple[jax.Array, ...]:
    (y, slope), linear = jax.linearize(lambda powers: warp(e, powers), log_powers)
    sides = np.eye(2, dtype=e.dtype)[..., None].repeat(len(e), 2)
    return y, slope, *(linear(side)[0] for side in sides)


def _weights(seen: Scores, t: jax.Array, width: jax.Array, residual: jax.Array) -> jax.Array:
    """Points count for less where the fit is poor, so it grows outwards from where it holds."""
    misfit = seen.misfit(residual) / len(residual)
    weights = (seen.log_weights > -jnp.inf) / (1 + jnp.sum(t * t, 0) / 400) ** 2
    weights /= 1 + misfit / (10 * seen.mean(misfit[None] ** 0.25)[0] ** 4 + 0.01)
    # The deepest points of a neck would leave the normal equations no digits for the others.
    weights /= 1 + np.finfo(t.dtype).eps ** 0.5 / width.min(0) ** 2
    return weights / weights.sum()


def _mixing(view: _View, tamed: jax.Array, residual: jax.Array) -> tuple[jax.Array, ...]:
    """Regress each row on the earlier ones of its tier, as they are after the scale and before it.

    Different rows are all but uncorrelated, so each pair's two coefficients are fitted alone.
    Also returns the fitted values.
    """
    y, width, size = view.y, view.width, len(view.y)
    weights = tamed * view.is_heard * view.weights[None] / jnp.square(view.slope)
    scaled, pull = y * width, weights * residual * view.slope
    late = dot(weights / (width * width), jnp.square(scaled).T)
    both = dot(weights / width, (scaled * y).T)
    early = dot(weights, jnp.square(y).T) * (1 + _INNER_PENALTY)
    to_late, ratio = dot(pull / width, scaled.T), both / late
    rest, noise = early - ratio * both, dot(pull * pull, jnp.square(y).T)
    before = believed((dot(pull, y.T) - ratio * to_late) / rest, noise / (early * rest))
    after = believed(to_late / late, dot(jnp.square(pull / width), jnp.square(scaled).T) / late**2)
    is_link = same_tier(size) & np.tri(size, k=-1, dtype=bool)
    after, before = jnp.where(is_link, after - ratio * before, 0), jnp.where(is_link, before, 0)
    # Where a few points carry the weight the rows are correlated after all, and would overshoot.
    fitted = dot(after, scaled) / width + dot(before, y)
    best = jnp.sum(pull * fitted, 1) / jnp.sum(weights * fitted * fitted, 1)
    share = jnp.where(best > 0, jnp.minimum(best, 1), 0)[:, None]
    return share * after, share * before, share * fitted


def _reshaping(flow: Flow, moves: jax.Array, residual: jax.Array) -> jax.Array:
    """Return steps in the two powers, with those in scale and shift that keep the bulk in place."""
    pull = jnp.mean(moves * residual[:, None], 2)
    gram = jnp.mean(moves[:, None] * moves[:, :, None], 3)
    gram += np.diag(np.array([3e-3, 3e-3, 0, 0], gram.dtype))[None]
    free = solve(gram, pull, jnp.ones(pull.shape, bool))[:, :2]
    is_held = jnp.where(free < 0, _POWERS[0] >= flow.log_powers.T, _POWERS[1] <= flow.log_powers.T)
    return 0.4 * solve(gram, pull, jnp.pad(~is_held, ((0, 0), (0, 2)), constant_values=True))
