"""Climbing to the ratio's peaks without derivatives, since it may have edges and steps.

Each climber is an evolution strategy that adapts its step and a factor of its covariance (Beyer
and Sendhoff's MA-ES), and goes back to its best point when it has lost it.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import dot
from jaxint.core.bits import signed_tails
from jaxint.core.splitmix import splitmix
from jaxint.distributions.gaussian import normal_quantile
from jaxint.sampling.rejection.chart import Chart, Sight, reach

_TOLL = 1e-4  # for each nat of the proposal's tail: growth that is slower is taken for rounding
_LEVEL = 2e-4  # a generation whose better half is within this has arrived
_CANDIDATES = 128
_PATIENCE = 4
_MAX_FACTOR = 64  # the most dimensions in which a covariance is learnt


class _Climber(NamedTuple):
    best: jax.Array
    score: jax.Array
    mean: jax.Array
    step: jax.Array
    factor: jax.Array | None
    path: jax.Array
    stalls: jax.Array
    has_arrived: jax.Array


def score_of(sight: Sight) -> jax.Array:
    """Return what is climbed: the ratio, less what rounding could have added to it."""
    score = sight.ratio - sight.rounding + _TOLL * sight.log_density
    return jnp.where(jnp.isfinite(score), score, -jnp.inf)


def _distances(these: jax.Array, those: jax.Array) -> jax.Array:
    return jnp.sum(jnp.square(these[:, None] - those[None]), -1)


def _starts(zs: jax.Array, scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Pick good points that are far from any better one; return them and their first steps."""
    size = zs.shape[1]
    # XLA's fast top_k takes float32 alone.
    shifted = jnp.where(scores > -jnp.inf, scores - scores.max(), -jnp.inf).astype(np.float32)
    good = lax.top_k(shifted, min(_CANDIDATES, len(zs)))[1]
    is_better = np.tri(len(good), k=-1, dtype=bool)
    isolation = jnp.where(is_better, _distances(zs[good], zs[good]), jnp.inf).min(1)
    isolation = jnp.where(scores[good] > -jnp.inf, isolation, -1)
    chosen = good[lax.top_k(isolation.astype(np.float32), 8 if size <= 4 else 4)[1]]
    gaps = _distances(zs[chosen], zs)
    return chosen, jnp.minimum(0.7 * jnp.sqrt(jnp.where(gaps > 0, gaps, 9).min(1) / size), 1)


def climb(chart: Chart, zs: jax.Array, scores: jax.Array, radius: jax.Array) -> jax.Array:
    """Return the highest coordinates within a radius that these scored ones lead to."""
    size, dtype = chart.size, zs.dtype
    scores = jnp.where(jnp.linalg.norm(zs, axis=-1) <= radius, scores, -jnp.inf)
    brood = 16 if size <= 2 else 32 if size <= 8 else 64
    chosen, steps = _starts(zs, scores)
    count = len(chosen)

    def generation(state: tuple[jax.Array, _Climber]) -> tuple[jax.Array, _Climber]:
        number, climbers = state
        index = lax.iota(np.uint32, count * brood * size)
        noise = normal_quantile(signed_tails(*splitmix((number, jnp.uint32(0)), index)))
        noise = noise.reshape(count, brood, size)
        moves = noise if climbers.factor is None else dot(noise, climbers.factor)
        free = climbers.mean[:, None] + climbers.step[:, None, None] * moves
        tried = jnp.clip(free, -reach(), reach())
        tried *= jnp.minimum(radius / jnp.linalg.norm(tried, axis=-1, keepdims=True), 1)
        scores = score_of(chart.look(tried.reshape(-1, size))).reshape(count, brood)
        scores -= 0.01 * jnp.sum(jnp.square(free - tried), -1)
        return number + 1, jax.vmap(_adapted)(climbers, noise, moves, tried, scores)

    def goes_on(state: tuple[jax.Array, _Climber]) -> jax.Array:
        return (state[0] < min(60 + 12 * size, 400)) & ~state[1].has_arrived.all()

    unit = jnp.broadcast_to(jnp.eye(size, dtype=dtype), (count, size, size))
    first = _Climber(
        zs[chosen], scores[chosen], zs[chosen], steps, unit if 1 < size <= _MAX_FACTOR else None,
        jnp.zeros((count, size), dtype), jnp.zeros(count, np.int32), scores[chosen] == -jnp.inf,
    )  # fmt: skip
    last = lax.while_loop(goes_on, generation, (jnp.uint32(0), first))[1]
    return last.best[jnp.argmax(last.score)]


def _adapted(
    climber: _Climber, noise: jax.Array, moves: jax.Array, tried: jax.Array, scores: jax.Array
) -> _Climber:
    """Move one climber towards the better half of its generation."""
    (brood, size), dtype = noise.shape, noise.dtype
    table = np.maximum(math.log((brood + 1) / 2) - np.log1p(np.arange(brood)), 0)
    table /= table.sum()
    parents = float(1 / np.sum(table**2))
    is_ahead = jnp.where(
        np.tri(brood, k=-1, dtype=bool),
        scores[None] >= scores[:, None],
        scores[None] > scores[:, None],
    )
    ranks = is_ahead.sum(1, dtype=np.int32)
    weights = jnp.asarray(table, dtype)[ranks]

    memory = (parents + 2) / (size + parents + 5)
    gain = math.sqrt(parents * memory * (2 - memory))
    path = (1 - memory) * climber.path + gain * jnp.sum(weights[:, None] * noise, 0)
    mean = climber.mean + climber.step * jnp.sum(weights[:, None] * moves, 0)
    step = climber.step * jnp.exp(jnp.minimum(memory / 2 * (jnp.sum(path**2) / size - 1), 0.7))
    factor = climber.factor
    if factor is not None:
        along = 2 / ((size + 1.3) ** 2 + parents)
        across = min(1 - along, 4 * (parents - 2 + 1 / parents) / ((size + 2) ** 2 + parents))
        spread = along * jnp.outer(path, path) + across * dot(noise.T * weights[None], noise)
        factor = (1 - (along + across) / 2) * factor + dot(spread, factor) / 2

    top, middle = scores.max(), jnp.where(ranks == brood // 2, scores, -jnp.inf).max()
    is_higher = top > climber.score
    best = jnp.where(is_higher, jnp.where((ranks == 0)[:, None], tried, 0).sum(0), climber.best)
    stalls = jnp.where(is_higher, 0, climber.stalls + 1)
    is_lost = stalls >= _PATIENCE + size // 2
    is_level = (top - middle < _LEVEL) & (top > climber.score - 10 * _LEVEL) & ~is_higher
    return _Climber(
        best,
        jnp.maximum(top, climber.score),
        jnp.where(is_lost | (top == -jnp.inf), best, mean),
        jnp.minimum(jnp.where(is_lost | (top == -jnp.inf), climber.step / 4, step), reach()),
        factor,
        jnp.where(is_lost, 0, path),
        jnp.where(is_lost, 0, stalls),
        climber.has_arrived | is_level,
    )
