"""Moving a map's knots toward the integrand, from one round's points.

By Lepage's rule, a bin's share goes as the root of its mean square term, which lowers the variance.
Axes move one after another, since moving all at once overshoots when there are several peaks. While
a few points would carry all the weight, the target is a power of ``abs(f)`` below one, whose peaks
are broader.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import dot, read
from jaxint.core.batching import any_lane
from jaxint.distributions.separable import Separable

_STEEPEST = 2.5
_FLOOR = 0.1  # the least part of its share that a bin keeps in one round


class Sample(NamedTuple):
    """A round's points, on the last axis. The last three fields are logs."""

    x: jax.Array
    bins: jax.Array
    sizes: jax.Array  # of each number that f returns; -inf where it is not finite
    volumes: jax.Array
    base: jax.Array  # the density that a power of zero stands for


def refit(
    now: Separable, sample: Sample, sizes: jax.Array, least: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return new knots for these log sizes, and the power that was fitted, ``least`` or more."""

    def terms(power: jax.Array) -> jax.Array:
        logs = power * (sizes - sample.base) + sample.base + sample.volumes
        logs = jnp.where(logs < jnp.inf, logs, -jnp.inf)
        return logs - logs.max()

    def highest_power() -> jax.Array:
        enough = jnp.minimum(len(sizes) ** 0.5, jnp.sum(sizes > -jnp.inf) / 4)

        def halve(_: Any, ends: Any) -> Any:
            low, high, trial = ends
            is_enough = _effective(jnp.exp(2 * terms(trial))) >= enough
            low, high = jnp.where(is_enough, trial, low), jnp.where(is_enough, high, trial)
            return low, high, jnp.sqrt(low * high)

        one = jnp.ones_like(least)
        return lax.fori_loop(0, 7, halve, (least, one, one))[0]

    power = lax.cond(any_lane(least < 1), highest_power, lambda: least)
    growth = _growth(sample.bins, terms(power), now.knots.shape[1] - 1, power == 1)
    return _moved(now, *growth), power


def _effective(weights: jax.Array) -> jax.Array:
    return jnp.sum(weights) ** 2 / jnp.sum(weights * weights)


def _growth(places: jax.Array, logs: jax.Array, bins: int, is_full: jax.Array) -> Any:
    """Return the factor for each bin's share, in order, and how far each end outweighs the next."""
    # With points to spare it lowers a higher moment than the second, on which the error bar rests.
    spare = _effective(jnp.exp(2 * logs))
    moment = jnp.where(is_full, 2 + spare / (spare + 100), 2)
    weights = jnp.exp(moment * logs)
    # It smooths over as many bins as the noise asks for.
    noise = jnp.maximum(1 / _effective(weights) - 1 / len(logs), 0)
    reach = 1.25 + 0.3 * bins * jnp.sqrt(noise)
    order = np.concatenate([np.arange(bins // 2), np.arange(bins - 1, bins // 2 - 1, -1)])
    kernel = jnp.exp(-0.5 * ((order[:, None] - order[None]).astype(logs.dtype) / reach) ** 2)
    kernel /= kernel.sum(1, keepdims=True)

    def axis(state: Any, number: jax.Array) -> Any:
        # The last axis's move is applied here, or XLA would compute its factors for every point.
        weights = state[0] * read(state[1], places[number - 1])
        sums = jax.ops.segment_sum(weights, places[number], bins, mode="promise_in_bounds")
        roots = dot(kernel, sums) ** (1 / moment)
        growth = jnp.maximum(roots / roots.mean(), _FLOOR)
        ends = sums.reshape(2, -1)
        leads = (ends[:, 0] / ends[:, 1]) ** (1 / moment)
        return (weights, growth ** (1 - moment) / sums.max()), (growth[order], leads)

    return lax.scan(axis, (weights, jnp.ones(bins, logs.dtype)), jnp.arange(len(places)))[1]


def _moved(now: Separable, growth: jax.Array, leads: jax.Array) -> jax.Array:
    """Return the knots that give each of the old bins its new share."""
    steps = np.linspace(0, 1, growth.shape[1] + 1, dtype=growth.dtype)
    masses = jnp.pad(jnp.cumsum(growth, 1), ((0, 0), (1, 0)))
    u = jax.vmap(lambda row: jnp.interp(steps[1:-1] * row[-1], row, steps))(masses)
    # Within the bin at a finite end, they follow the power law that its lead implies.
    leads = jnp.where(jnp.isinf(jnp.stack([now.low, now.high], 1)), 1, leads)
    powers = jnp.clip(1 / jnp.log2(1 + 1 / jnp.fmax(leads, 1)), 1, _STEEPEST)
    is_low, edge = u <= 0.5, steps[1]
    tails = jnp.where(is_low, u, 1 - u)
    bent = edge * (tails / edge) ** jnp.where(is_low, powers[:, :1], powers[:, 1:])
    tails = jnp.minimum(tails, bent)
    inner = jax.vmap(now.offsets, 1, 1)(jnp.where(is_low, tails, -tails))[0]
    return now.knots.at[:, 1:-1].set(inner)
