"""Fitting a flow: steps that are kept while they help, and that shorten once they stop gaining."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.approximation.mode import Quadratic
from jaxint.bayes import natural
from jaxint.bayes.bent import Bent
from jaxint.bayes.fence import Fenced
from jaxint.bayes.flow import Flow
from jaxint.bayes.outset import first_flow
from jaxint.bayes.scores import scores
from jaxint.core.batching import in_chunks, select
from jaxint.core.compiling import Effort, compiled
from jaxint.distributions.gaussian import normal_quantile
from jaxint.sampling.points import REPLICATES, Plan, Points

_DRAWS = 512
_MAX_STEPS = 200
_FASTEST, _SLOWEST, _STUCK = 0.7, 0.15, 0.01
_PATIENCE = 6


class _State(NamedTuple):
    flow: Flow
    kept: Bent  # the last flow that was no worse than the one before it
    floor: jax.Array  # the log weights that the next must reach
    record: jax.Array  # the highest median log weight so far
    reach: jax.Array
    rate: jax.Array
    radius: jax.Array
    idle: jax.Array
    steps: jax.Array


@compiled(effort=Effort.SOME)
def train(
    key: jax.Array, target: Fenced, start: jax.Array, top: Quadratic, turn: jax.Array
) -> Bent:
    """Fit a flow, given the user's start and the best place that the search found.

    A later ``turn`` takes other points, and another order of the coordinates.
    """
    footprint = max(target.footprint(), 4 * target.space.size, 64) * _DRAWS
    return in_chunks(_train, footprint)(key, target, start, top, turn)


def _train(
    key: jax.Array, target: Fenced, start: jax.Array, top: Quadratic, turn: jax.Array
) -> Bent:
    size, dtype, width = len(top.point), top.point.dtype, _DRAWS // REPLICATES
    key = jax.random.fold_in(key, turn)
    points = Points.of(key, Plan(False, _DRAWS * _MAX_STEPS, REPLICATES), size)

    def advance(state: _State) -> _State:
        tails = points.block(state.steps.astype(np.uint32) * width, width).tails
        seen = scores(target, state.flow, normal_quantile(tails).reshape(size, _DRAWS))
        # Walls of -inf are left to the final weights, since no slope shows them.
        logs = jnp.where(seen.log_weights > -jnp.inf, seen.log_weights, jnp.nan)[: seen.core]
        low, middle, high = jnp.nanquantile(logs, np.array([0.2, 0.5, 0.8], dtype))
        is_kept = (low + middle) / 2 > state.floor
        has_gained = middle > state.record + 0.1 * (high - low) + 0.01
        # The share of the far points that fit goes on growing after the core has settled.
        misfit = seen.misfit(seen.residual)
        usual = 1 + 4 * seen.mean(misfit[None] ** 0.25)[0, 0] ** 4
        reach = jnp.mean(((seen.log_weights > -jnp.inf) / (1 + misfit / usual))[seen.core :])
        has_reached = is_kept & (reach > state.reach + 0.02)
        is_close = (high - low < 0.5) & (reach > 0.6)
        idle = jnp.where(has_gained | has_reached, 0, state.idle + is_kept * (1 + is_close))
        decay = jnp.where(is_close, 0.55, 0.75)
        rate = state.rate * jnp.where(is_kept, jnp.where(idle > _PATIENCE, decay, 1.3), 0.5)
        rate = jnp.minimum(rate, _FASTEST)
        radius = jnp.where(has_gained, 2 * state.radius, jnp.minimum(state.radius, 2))
        radius = jnp.clip(jnp.where(is_kept, radius, state.radius / 4), 0.5, 1e6)

        centre = seen.mean(seen.points).T
        sd = 1.25 * seen.mean(jnp.abs(seen.points - centre.T)).T
        current = Bent(space=target.space, flow=state.flow, centres=centre, spreads=sd)
        return _State(
            select(is_kept, natural.step(state.flow, seen, rate, radius), state.kept.flow),
            select(is_kept, current, state.kept),
            jnp.where(is_kept, (low + middle) / 2 - (high - low) / 2 - 0.1, -jnp.inf),
            jnp.where(has_gained, middle, state.record),
            jnp.where(has_gained | has_reached, reach, state.reach),
            rate,
            radius,
            idle,
            state.steps + 1,
        )

    def goes_on(state: _State) -> jax.Array:
        slowest = jnp.where(state.idle > _PATIENCE, _SLOWEST, _STUCK)
        return (state.steps < _MAX_STEPS) & (state.rate > slowest)

    flow = first_flow(target, start, top, turn > 0)
    kept = Bent(space=target.space, flow=flow, centres=top.point[None], spreads=top.units[None])
    lowest, one, zero = jnp.array(-jnp.inf, dtype), jnp.ones((), dtype), jnp.int32(0)
    first = _State(flow, kept, lowest, lowest, lowest, _FASTEST * one, one, zero, zero)
    return lax.while_loop(goes_on, advance, first).kept
