"""Fitting a flow: the order of its coordinates, and the loop of steps."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.approximation.mode import Quadratic
from jaxint.approximation.model import Model
from jaxint.bayes import natural
from jaxint.bayes.bent import Bent
from jaxint.bayes.flow import Flow
from jaxint.core.arrays import dot
from jaxint.core.batching import in_chunks, map_points
from jaxint.core.compiling import Effort, compiled
from jaxint.distributions.gaussian import normal_quantile
from jaxint.sampling.points import REPLICATES, Plan, Points

_DRAWS = 512
_MAX_STEPS = 200
_FASTEST, _SLOWEST = 0.7, 0.15
_PATIENCE = 6
_PLACES = 4


def _ranking(model: Model, top: Quadratic, root: jax.Array) -> jax.Array:
    """Put first the coordinates on which the others' curvature depends, and then their parents.

    One whose full conditional law is normal loses nothing by coming late.
    """
    size, dtype = len(root), root.dtype
    sd = lax.rsqrt(jnp.sum(top.inverse_factor**2, 0))
    sd = jnp.minimum(sd, jnp.linalg.norm(root, axis=1))
    normals = np.random.default_rng(0).normal(size=(_PLACES, size)).astype(dtype)
    moves = np.concatenate([np.eye(size), -np.eye(size), np.zeros((1, size))], dtype=dtype)
    points = (top.point[None] + dot(normals, root.T))[:, None] + (moves * sd[None])[None]
    slopes = map_points(jax.grad(model), model.footprint(), points.reshape(-1, size)) * sd[None]
    up, down, middle = jnp.split(slopes.reshape(points.shape), [size, 2 * size], 1)
    second, third = (down - up) / 2, up + down - 2 * middle
    own = jnp.abs(jnp.diagonal(second, axis1=1, axis2=2)) + 1e-3
    pairs = own[:, :, None] * own[:, None]
    # Row j and column i: how much coordinate i changes the curvature along j.
    effects = jnp.fmin(third**2 / pairs / own[:, :, None], 4).mean(0)
    links = jnp.sqrt(jnp.fmin(second**2 / pairs, 1).mean(0)).sum(0)
    scores = effects.sum(0) * jnp.diagonal(effects) ** 0.25
    order = jnp.argsort(-(scores + 1e-4) * links)
    return order, scores[order] > 1e-4


class _State(NamedTuple):
    flow: Flow
    last_good: Flow
    score: jax.Array  # the middle log weight of the last good flow, less its spread
    record: jax.Array  # the highest middle log weight so far
    rate: jax.Array
    radius: jax.Array
    idle: jax.Array
    steps: jax.Array
    centre: jax.Array
    sd: jax.Array


@compiled(effort=Effort.SOME)
def train(key: jax.Array, model: Model, start, outset: Quadratic) -> Flow:
    """Fit a flow, starting from a narrow normal law."""
    return in_chunks(_train, model.footprint() * _DRAWS)(key, model, start, outset)


def _excess(place: Quadratic) -> jax.Array:
    reach = jnp.abs(place.factor) / (1 + jnp.abs(place.point))[:, None]
    return jnp.maximum(reach.max(0), 1)


def _outset(model, start, top):
    from jaxint.approximation.mode import _newton
    footprint = model.footprint()
    z = model.space.unconstrain(start)[0]
    noise = np.random.default_rng(0).normal(size=(3, len(z))).astype(z.dtype) * np.array([[0], [1], [1]], z.dtype)
    starts = jnp.stack([z, z, top.point]) + noise

    def mass(place):
        return jnp.nan_to_num(place.log_mass - jnp.sum(jnp.log(_excess(place))), nan=-jnp.inf)

    def leg(carry, limit):
        best, points = carry
        ends = jax.vmap(lambda z: _newton(model, z, footprint, limit).best)(points)
        every = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), best, ends)
        chosen = jnp.argmax(jax.vmap(mass)(every))
        return (jax.tree.map(lambda x: x[chosen], every), ends.point), None

    return lax.scan(leg, (top, starts), np.array([1, 2, 2, 3, 3, 3, 3, 4, 4, 6, 6, 8], np.int32))[0][0]


def _train(key: jax.Array, model: Model, start, outset: Quadratic) -> Flow:
    size, dtype, width = len(outset.point), outset.point.dtype, _DRAWS // REPLICATES
    outset = _outset(model, start, outset)
    root = outset.factor / _excess(outset)[None]
    first = Flow.of_normal(outset.point, root / 2, *_ranking(model, outset, root))
    points = Points.of(key, Plan(False, _DRAWS * _MAX_STEPS, REPLICATES), size, purpose=7)

    def advance(state: _State) -> _State:
        tails = points.block(state.steps.astype(np.uint32) * width, width).tails
        sample = natural.draw(model, state.flow, normal_quantile(tails).reshape(size, _DRAWS))
        # Walls of -inf are left to the weights, since no slope shows them.
        logs = jnp.where(sample.log_weights > -jnp.inf, sample.log_weights, jnp.nan)[: _DRAWS // 2]
        low, middle, high = jnp.nanquantile(logs, np.array([0.2, 0.5, 0.8], dtype))
        is_good = (low + middle) / 2 > state.score
        has_gained = middle > state.record + 0.1 * (high - low) + 0.003
        idle = jnp.where(has_gained, 0, state.idle + is_good)
        rate = jnp.minimum(state.rate * jnp.where(idle > _PATIENCE, 0.75, 1.3), _FASTEST)
        radius = jnp.where(has_gained, 2 * state.radius, jnp.minimum(state.radius, 2))
        rate, radius = jnp.where(is_good, rate, state.rate / 2), jnp.where(is_good, radius, state.radius / 4)
        stepped = natural.step(state.flow, sample, rate, jnp.maximum(radius, 0.5))
        choose = partial(jax.tree.map, partial(jnp.where, is_good))
        centre = sample.mean(sample.points)
        return _State(
            choose(stepped, state.last_good),
            choose(state.flow, state.last_good),
            jnp.where(is_good, (low + middle) / 2 - (high - low) / 2 - 0.1, -jnp.inf),
            jnp.where(has_gained, middle, state.record),
            rate,
            radius,
            idle,
            state.steps + 1,
            choose(centre[:, 0], state.centre),
            choose(1.25 * sample.mean(jnp.abs(sample.points - centre))[:, 0], state.sd),
        )

    def goes_on(state: _State) -> jax.Array:
        return (state.steps < _MAX_STEPS) & ((state.idle <= _PATIENCE) | (state.rate > _SLOWEST))

    lowest, zero = jnp.array(-jnp.inf, dtype), jnp.int32(0)
    rate, radius = jnp.array(_FASTEST, dtype), jnp.ones((), dtype)
    last = lax.while_loop(goes_on, advance, _State(first, first, lowest, lowest, rate, radius, zero, zero, outset.point, outset.units))
    return Bent.of(model.space, last.last_good, last.centre, last.sd)
