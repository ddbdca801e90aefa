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

_WIDE = 3.0  # half of the points have one head this much further out, to learn the necks
_LEVER = 30.0  # how much narrower than usual a neck may get before its points stop gaining weight
_POWERS = -0.4, 1.4  # the range of the logs of the tails' powers
_NECK = 3.0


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


def _is_widened(size: int, count: int) -> np.ndarray:
    point = np.arange(count)[None]
    return (np.arange(size)[:, None] == point % min(size, LEADERS)) & (point >= count // 2)


def draw(density: Callable[[jax.Array], jax.Array], flow: Flow, normals: jax.Array) -> Sample:
    """Send (coordinate, point) normals through the flow, and take the density's slope there."""

    def log_weight(e: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        point, log_jacobian, *steps = flow(e)
        return density(point) + log_jacobian + jnp.sum(e * e) / 2, (point, *steps)

    e = normals * np.where(_is_widened(*normals.shape), np.linspace(2 - _WIDE, _WIDE, normals.shape[1])[None], 1).astype(normals.dtype)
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
    weights = (sample.log_weights > -jnp.inf) / (1 + jnp.sum(t * t, 0) / 50) ** 2 / count
    masks = usable(size)

    y, slope, *powers = over_last_axes(
        lambda e: _warp_and_tangents(e, flow.log_powers), [sample.e], (count,), inlines=True
    )
    lever = y / slope  # how far a point moves as its log scale grows
    usual = mean(sample.log_scale)
    width = jnp.exp(jnp.clip(sample.log_scale - usual, -30, 30))
    # A head's own far points would only show it how badly the later tiers fit out there.
    is_heard = ~_is_widened(size, count)
    tamed = sample.tame(sample.residual) * is_heard
    level = mean(tamed * sample.residual) / mean(tamed)
    slack = mean(tamed * (sample.residual - level) * lever) / mean(tamed * lever * lever)
    curvature = jnp.maximum(jnp.abs(1 - slack), 0.4)
    residual = (sample.residual - slack * lever) * is_heard / curvature

    # The terms outside the scale take all that they can of the mean where the flow is narrowest.
    reach = width * slope
    neck = jnp.exp(-_NECK * jnp.sqrt(mean(jnp.square(sample.log_scale - usual))))
    heavy = sample.tame(residual * jnp.minimum(width, 1)) * is_heard * weights[None] / slope**2
    heaviest = heavy / jnp.square(1 + jnp.square(width / neck))
    products = (features.linear[:, None] * features.linear[None]).reshape(-1, count)
    gram = dot(heaviest, products.T).reshape(size, *[len(features.linear)] * 2)
    shift, moved = (
        solve(gram, dot(heaviest * target, features.linear.T), masks.linear)
        for target in (residual * reach, sample.bend * width)
    )
    residual -= dot(shift, features.linear) / reach * is_heard
    mixing = _mixing(heavy / (width * width + neck * neck), y * width, residual * reach)
    residual -= dot(mixing, y * width) / reach * is_heard
    shift *= _within(radius, jnp.linalg.norm(shift, axis=1, keepdims=True), rate)
    mixing *= _within(1, jnp.linalg.norm(mixing, axis=1, keepdims=True), rate)

    bends = Basis.of(features.bend, weights, masks.bend)
    bent = bends.signal(residual * sample.tame(residual) / slope / mean(slope**-2))
    residual -= bent / slope * is_heard
    residual *= sample.tame(residual)
    bent *= _within(radius, jnp.sqrt(mean(bent * bent)), rate)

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
    most = 2 * (1 + jnp.abs(sample.bend) + mean(jnp.abs(sample.bend)))
    kept = sample.bend - jnp.clip(taken, -most, most)
    bend = (kept + bent + shape[:, 3:]) * jnp.exp(-jnp.clip(grown, -1, 1))

    intercepts, slopes = flow.coefficients.linear[:, :1], flow.coefficients.linear[:, 1:]
    intercepts += dot(slopes, (centre - flow.centre) / flow.spread)[:, None]
    linear = jnp.concatenate([intercepts, slopes * (spread / flow.spread)[None]], 1)
    linear += dot(flow.factor, jnp.exp(usual) * (shift + moved))
    return replace(
        flow,
        centre=centre,
        spread=spread,
        coefficients=Features(
            linear, scales.coefficients(sample.log_scale + grown), bends.coefficients(bend)
        ),
        log_powers=jnp.clip(flow.log_powers + shape[:, :2].T, *_POWERS),
        factor=flow.factor + dot(flow.factor, mixing * jnp.exp(usual - usual.T)),
    )


def _within(limit: jax.Array | float, length: jax.Array, rate: jax.Array) -> jax.Array:
    return jnp.minimum(rate, limit / length)


def _warp_and_tangents(e: jax.Array, log_powers: jax.Array) -> tuple[jax.Array, ...]:
    (y, slope), linear = jax.linearize(lambda powers: warp(e, powers), log_powers)
    sides = np.eye(2, dtype=e.dtype)[..., None].repeat(len(e), 2)
    return y, slope, *(linear(side)[0] for side in sides)


def _mixing(weights: jax.Array, sources: jax.Array, target: jax.Array) -> jax.Array:
    """Regress each row on the earlier sources of its tier, which are all but uncorrelated."""
    size, squares = len(target), jnp.square(sources).T
    mass, pull = dot(weights, squares), weights * target
    found = believed(dot(pull, sources.T) / mass, dot(pull * pull, squares) / mass**2)
    found = jnp.where(same_tier(size) & np.tri(size, k=-1, dtype=bool), found, 0)
    # Where a few points carry the weight they are correlated after all, and would overshoot.
    fitted = dot(found, sources)
    best = jnp.sum(pull * fitted, 1) / jnp.sum(weights * fitted * fitted, 1)
    return found * jnp.where(best > 0, jnp.minimum(best, 1), 0)[:, None]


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
