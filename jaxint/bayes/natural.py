"""One natural-gradient step of a flow on the evidence lower bound.

Seen through the flow, the posterior should be a standard normal. What is left of its score, the
residual, is how far each point wants to move. Each conditional law has parameters of its own, so
the natural gradient is a regression of that coordinate's residual on what those parameters can do.
Unlike a plain gradient it has no scale, and so it stays exact however narrow a funnel gets.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.bayes.flow import LEADERS, Features, Flow, features_by_tier, same_tier, usable, warp
from jaxint.bayes.regression import Basis, believed, solve
from jaxint.core.arrays import dot
from jaxint.core.vectorize import over_last_axes

import os
_WIDE = float(os.environ.get("WIDE",7))  # half of the points have one head this much further out, to learn the necks
_LEVER = 30.0  # how much narrower than usual a neck may get before its points stop gaining weight
_MOST_INNER = 0.5  # beyond this the coordinates' steps would disturb one another
_POWERS = -0.4, 1.4  # the range of the logs of the tails' powers
FAR,TOL,RHO,RHO2=(float(os.environ.get(k,v)) for k,v in dict(FAR=400,TOL=10,RHO=3e-3,RHO2=.3).items())


class Sample(NamedTuple):
    """Points of a flow, on the last axis. The first half follow its law, and are the core."""

    e: jax.Array
    log_weights: jax.Array  # up to a constant; -inf where the density or its slope is not finite
    residual: jax.Array
    points: jax.Array
    heads: jax.Array
    log_scale: jax.Array
    bend: jax.Array

    def mean(self, x: jax.Array) -> jax.Array:
        """Average each row over the core."""
        half = len(self.log_weights) // 2
        counts = self.log_weights[None, :half] > -jnp.inf
        return jnp.sum(x[:, :half] * counts, 1, keepdims=True) / counts.sum()

    def tame(self, residual: jax.Array) -> jax.Array:
        """Return Huber's weights, for a residual of any size."""
        usual = self.mean(jnp.sqrt(jnp.abs(residual))) ** 2
        return 1 / jnp.maximum(1, jnp.abs(residual) / (1 + 4 * usual))


def _is_widened(flow: Flow, count: int) -> jax.Array:
    """Share the second half of the points among the leaders that are curved."""
    point, leaders = np.arange(count)[None], jnp.maximum(flow.is_curved[:LEADERS].sum(), 1)
    return (np.arange(len(flow.order))[:, None] == point // 2 % leaders) & (point >= count // 2)


def draw(density: Callable[[jax.Array], jax.Array], flow: Flow, normals: jax.Array) -> Sample:
    """Send (coordinate, point) normals through the flow, and take the density's slope there."""

    def log_weight(e: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        point, log_jacobian, *steps = flow(e)
        return density(point) + log_jacobian + jnp.sum(e * e) / 2, (point, *steps)

    count = normals.shape[1]
    far = np.linspace(2 - _WIDE, _WIDE, count) * np.resize([1, -1], count)
    e = jnp.where(_is_widened(flow, count), far.astype(normals.dtype)[None], normals)
    weigh = jax.value_and_grad(log_weight, has_aux=True)
    (logs, steps), residual = over_last_axes(weigh, [e], e.shape[1:], inlines=True)
    counts = jnp.isfinite(logs + jnp.sum(residual * residual, 0))
    steps = [jnp.where(counts[None], x, x[:, jnp.argmax(counts), None]) for x in steps]
    return Sample(e, jnp.where(counts, logs, -jnp.inf), jnp.where(counts[None], residual, 0), *steps)


def step(flow: Flow, sample: Sample, rate: jax.Array, radius: jax.Array) -> Flow:
    """Take this share of a full step. No mean moves by over ``radius`` standard deviations."""
    mean, (size, count) = sample.mean, sample.e.shape
    # The features follow the heads, and every function of them is fitted afresh below.
    centre = flow.centre + rate * (mean(sample.heads)[:, 0] - flow.centre)
    offsets = sample.heads - centre[:, None]
    spread = flow.spread * (1.25 * mean(jnp.abs(offsets))[:, 0] / flow.spread) ** rate
    t = offsets / spread[:, None]
    features = over_last_axes(lambda t: features_by_tier(t, flow.is_curved, size)[-1], [t], (count,))
    masks = usable(size)

    y, slope, *powers = over_last_axes(
        lambda e: _warp_and_tangents(e, flow.log_powers), [sample.e], (count,), inlines=True
    )
    lever = y / slope  # how far a point moves as its log scale grows
    usual = mean(sample.log_scale)
    width = jnp.exp(jnp.clip(sample.log_scale - usual, -30, 30))
    # A head's own far points would only show it how badly the later tiers fit out there.
    is_heard = ~_is_widened(flow, count)
    tamed = sample.tame(sample.residual) * is_heard
    level = mean(tamed * sample.residual) / mean(tamed)
    slack = mean(tamed * (sample.residual - level) * lever) / mean(tamed * lever * lever)
    curvature = jnp.maximum(jnp.abs(1 - slack), 0.4)
    residual = (sample.residual - slack * lever) * is_heard / curvature

    # Points count for less where the fit is poor, so that it grows outwards from where it holds.
    is_late = np.arange(size)[:, None] >= jnp.minimum(flow.is_curved[:LEADERS].sum(), size - 1)
    misfit = jnp.sum(residual * residual * is_late, 0, keepdims=True) / is_late.sum()
    weights = (sample.log_weights > -jnp.inf) / (1 + jnp.sum(t * t, 0) / FAR) ** 2
    weights /= 1 + misfit[0] / (TOL * mean(misfit**0.25)[0] ** 4 + 0.01)
    weights /= 1 + jnp.finfo(t.dtype).eps ** 0.5 / width.min(0) ** 2
    weights /= weights.sum()

    bends = Basis.of(features.bend, weights, masks.bend)
    outer = _outer_fit(bends, features.linear, 1 / width, weights, masks.linear)
    wanted = residual / slope / mean(slope**-2)
    wanted = jnp.where(is_late, wanted, wanted * sample.tame(residual))
    shift, moved = outer(wanted), outer(sample.bend)
    straight = dot(shift, features.linear) / width
    bent = bends.signal(wanted - straight)
    residual -= (straight + bent) / slope * is_heard
    share = _within(radius, jnp.sqrt(mean(jnp.square(straight + bent))), rate)
    shift, bent = share * shift, share * bent

    heavy = sample.tame(residual) * is_heard * weights[None] / (slope * slope)
    mixing, inner, mixed = _mixing(heavy, y, width, residual * slope)
    residual -= mixed / slope * is_heard
    residual *= sample.tame(residual)
    share = _within(1, jnp.sqrt(mean(mixed * mixed)), rate)
    mixing, inner = share * mixing, share * inner

    scales = Basis.of(features.scale, weights, masks.scale)
    grown = scales.signal(residual * lever / mean(lever * lever))
    residual -= grown * lever * is_heard
    grown = (grown - mean(grown)) / 2
    grown *= _within(0.5, jnp.sqrt(mean(grown * grown)), rate)

    # Shapes mean little until the scale is about right.
    shape = _reshaping(sample, flow, residual, jnp.stack([*powers, y, y**0], 1) / slope[:, None])
    shape *= _within(0.2, jnp.abs(shape[:, :2]).max(1, keepdims=True), rate / (1 + 20 * slack**2))
    grown += shape[:, 2:3] - rate * jnp.log(curvature) / 2

    taken = (dot(moved, features.linear) + dot(mixing, sample.bend * width)) / width
    kept = sample.bend - taken
    bend = (kept + bent + shape[:, 3:]) * jnp.exp(-jnp.clip(grown, -1, 1))

    intercepts, slopes = flow.coefficients.linear[:, :1], flow.coefficients.linear[:, 1:]
    intercepts += dot(slopes, (centre - flow.centre) / flow.spread)[:, None]
    linear = jnp.concatenate([intercepts, slopes * (spread / flow.spread)[None]], 1)
    linear += dot(flow.factor, jnp.exp(usual) * (shift + moved))
    unit = jnp.eye(size)
    inner += flow.inner - unit
    return replace(
        flow,
        centre=centre,
        spread=spread,
        coefficients=Features(
            linear, scales.coefficients(sample.log_scale + grown), bends.coefficients(bend)
        ),
        log_powers=jnp.clip(flow.log_powers + shape[:, :2].T, *_POWERS),
        inner=unit + inner * _within(_MOST_INNER, jnp.linalg.norm(inner, axis=1, keepdims=True), 1),
        factor=flow.factor + dot(flow.factor, mixing * jnp.exp(usual - usual.T)),
    )


def _outer_fit(
    bends: Basis, linear: jax.Array, narrowness: jax.Array, weights: jax.Array, is_used: np.ndarray
) -> Callable[[jax.Array], jax.Array]:
    """Return the fit of the terms outside the scale, made jointly with those inside it.

    The inner ones bear a slight penalty, so the outer ones take all that either kind could.
    """
    size, count = narrowness.shape

    def with_linear(rows: jax.Array, others: jax.Array) -> jax.Array:
        products = (linear[:, None] * others[None]).reshape(-1, count)
        return dot(rows, products.T).reshape(size, len(linear), len(others))

    cross = with_linear(narrowness, bends.weighted) * bends.is_used[:, None] / (1 + RHO) ** 0.5
    plain = with_linear(narrowness * narrowness * weights[None], linear)
    plain *= (1 + 100 * np.finfo(plain.dtype).eps * np.eye(len(linear), dtype=plain.dtype))[None]
    gram = plain - jnp.sum(cross[:, :, None] * cross[:, None], 3)

    def fit(target: jax.Array) -> jax.Array:
        inner = jnp.sum(cross * dot(target, bends.weighted.T)[:, None], 2) / (1 + RHO) ** 0.5
        return solve(gram, dot(narrowness * weights[None] * target, linear.T) - inner, is_used)

    return fit


def _within(limit: jax.Array | float, length: jax.Array, rate: jax.Array) -> jax.Array:
    return jnp.minimum(rate, limit / length)


def _warp_and_tangents(e: jax.Array, log_powers: jax.Array) -> tuple[jax.Array, ...]:
    (y, slope), linear = jax.linearize(lambda powers: warp(e, powers), log_powers)
    sides = np.eye(2, dtype=e.dtype)[..., None].repeat(len(e), 2)
    return y, slope, *(linear(side)[0] for side in sides)


def _mixing(
    weights: jax.Array, y: jax.Array, width: jax.Array, target: jax.Array
) -> tuple[jax.Array, ...]:
    """Regress each row on the earlier ones of its tier, as they are after the scale and before it.

    Different rows are all but uncorrelated, so each pair's two coefficients are fitted on their own.
    """
    size, scaled, pull = len(y), y * width, weights * target
    after = dot(weights / (width * width), (scaled * scaled).T)
    both = dot(weights / width, (scaled * y).T)
    before = dot(weights, (y * y).T) * (1 + RHO2)
    to_after, to_before = dot(pull / width, scaled.T), dot(pull, y.T)
    ratio, noise = both / after, dot(pull * pull, (y * y).T)
    rest = before - ratio * both
    inner = believed((to_before - ratio * to_after) / rest, noise / (before * rest))
    outer = believed(to_after / after, dot(jnp.square(pull / width), (scaled * scaled).T) / after**2)
    is_link = same_tier(size) & np.tri(size, k=-1, dtype=bool)
    outer, inner = jnp.where(is_link, outer - ratio * inner, 0), jnp.where(is_link, inner, 0)
    # Where a few points carry the weight the rows are correlated after all, and would overshoot.
    fitted = dot(outer, scaled) / width + dot(inner, y)
    best = jnp.sum(pull * fitted, 1) / jnp.sum(weights * fitted * fitted, 1)
    share = jnp.where(best > 0, jnp.minimum(best, 1), 0)[:, None]
    return share * outer, share * inner, share * fitted


def _reshaping(sample: Sample, flow: Flow, residual: jax.Array, moves: jax.Array) -> jax.Array:
    """Return steps in the two powers, with those in scale and shift that keep the bulk in place."""
    half = residual.shape[1] // 2
    moves, residual = moves[..., :half], residual[:, None, :half]
    pull = jnp.mean(moves * residual, 2)
    gram = jnp.mean(moves[:, None] * moves[:, :, None], 3)
    gram += np.diag(np.array([3e-3, 3e-3, 0, 0], gram.dtype))[None]
    free = solve(gram, pull, jnp.ones(pull.shape, bool))[:, :2]
    is_held = jnp.where(free < 0, flow.log_powers.T <= _POWERS[0], flow.log_powers.T >= _POWERS[1])
    return 0.4 * solve(gram, pull, jnp.pad(~is_held, ((0, 0), (0, 2)), constant_values=True))
