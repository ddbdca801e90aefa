"""The map that ``vegas`` samples with: trained, and then mended if it neglects a peak.

A separable map soon stops visiting a peak that is much narrower than another, and its error bar
then knows nothing of it. But the first round's points were spread evenly, and any that fell on such
a peak's flank would be an enormous term under the trained map. A second map climbs from the largest
and weighs the peak. It is blended in, or if it is too light to repay that, added to the error.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.batching import either, in_chunks
from jaxint.core.compiling import Effort, compiled
from jaxint.core.vectorize import over_last_axes
from jaxint.distributions.separable import Separable
from jaxint.sampling.stopping import Aim
from jaxint.sampling.vegas.integrand import Integrand
from jaxint.sampling.vegas.outset import Outset, around, find_scale, whole
from jaxint.sampling.vegas.training import Course, Trained, room, train

_ROUNDS = 8  # at least, and at most twice as many
_CLIMB_ROUNDS = 6
_VISITS = 200  # how many draws a blended peak should get
_LIKELY_DRAWS = 2**18  # what a run to a tolerance is reckoned to take


@jax.tree_util.register_static
@dataclass(frozen=True)
class Schedule:
    """How ``n`` is spent. The scan and the climb are set aside whether or not they are needed."""

    scan: int
    training: Course
    climb: Course
    bins: int
    draws: int

    @property
    def spent(self) -> int:
        """The evaluations that come before the estimate's own."""
        return self.scan + sum(each.rounds * each.size for each in (self.training, self.climb))


def schedule(n: int, width: int, is_budget: bool) -> Schedule:
    """Set aside a quarter of ``n``, up to a limit. A point and its values are ``width`` numbers."""
    most = min(2**13 if is_budget else 2**16, max(2**22 // width, 256))
    size = 1 << max(min(n // (4 * _ROUNDS), most), 1).bit_length() - 1
    rounds = min(n // (4 * size), 2 * _ROUNDS) if size >= 16 else 0
    climb = Course(_CLIMB_ROUNDS * (size >= 256), min(size // 4, 4096), purpose=103)
    draws = min(n, _LIKELY_DRAWS) if is_budget else n
    scan = min(size // 2, 2048) * (size >= 128)
    return Schedule(
        scan, Course(rounds, size, purpose=102), climb, min(max(size // 4, 8), 128), draws
    )


class _Review(NamedTuple):
    """A trained map, and whether it neglects a point of the first round."""

    knots: jax.Array
    masses: jax.Array
    usual: jax.Array
    limits: jax.Array  # the log of the largest term that its sample can be trusted to meet
    worst: Outset  # the neighbourhood of the most neglected point
    is_neglectful: jax.Array


def fit(
    key: jax.Array, box: Separable, integrand: Integrand, plan: Schedule, aim: Aim | None
) -> tuple[Separable, Any]:
    """Return the map, and the mass that it leaves out of each number. Neither has derivatives."""
    review = _trained(plan, key, box, integrand)
    knots, left_out = either(review.is_neglectful, _mended, plan, review, key, box, integrand, aim)
    return box.through(knots), left_out


@compiled()
def _trained(plan: Schedule, key: jax.Array, box: Separable, integrand: Integrand) -> _Review:
    def run(key: jax.Array, box: Separable, integrand: Integrand) -> _Review:
        scale = find_scale(key, box, integrand, plan.scan)
        trained = train(key, box, integrand, plan.training, plan.bins, partial(whole, box, scale))
        return _review(box, scale, trained, plan)

    return in_chunks(run, room(box, lax.stop_gradient(integrand), plan.training))(
        key, box, integrand
    )


def _review(box: Separable, scale: jax.Array, trained: Trained, plan: Schedule) -> _Review:
    knots, masses, usual, x, sizes = trained
    limits = jnp.maximum(masses + math.log(plan.draws / 1000), usual + math.log(30))
    densities = over_last_axes(
        box.through(knots).prepared(1).log_density, [x], x.shape[1:], inlines=True
    )
    excess = jnp.max(jnp.where(sizes > -jnp.inf, sizes - limits[:, None], -jnp.inf), 0) - densities
    excess = jnp.where(jnp.isnan(excess), -jnp.inf, excess)
    is_neglectful = (excess.max() > 0) & bool(plan.climb.rounds)
    worst = around(box, x[:, jnp.argmax(excess)], scale)
    return _Review(knots, masses, usual, limits, worst, is_neglectful)


@compiled(0, effort=Effort.SOME)
def _mended(is_needed: bool, plan: Schedule, review: _Review, *args: Any) -> Any:
    if not (is_needed and plan.climb.rounds):
        return review.knots, jnp.zeros_like(review.masses)
    _, box, integrand, _ = lax.stop_gradient(args)
    return in_chunks(partial(_mend, plan), room(box, integrand, plan.climb))(review, *args)


def _mend(
    plan: Schedule,
    review: _Review,
    key: jax.Array,
    box: Separable,
    integrand: Integrand,
    aim: Aim | None,
) -> tuple[jax.Array, jax.Array]:
    main, dimension = box.through(review.knots).prepared(1), len(box.low)

    def neglected(x: jax.Array, sizes: jax.Array) -> jax.Array:
        return jnp.where(sizes - main.log_density(x) > review.limits, sizes, -jnp.inf)

    peak = train(key, box, integrand, plan.climb, plan.bins, lambda _: review.worst, neglected)
    masses = jnp.where(review.is_neglectful, peak.masses, -jnp.inf)
    ratios = jnp.where(masses > -jnp.inf, masses - review.masses, -jnp.inf)
    # Apart on every axis, the peaks get share**dimension and (1 - share)**dimension of the draws.
    best = jax.nn.sigmoid(ratios.max() * 2 / (dimension + 1))
    share = jnp.maximum(best, min((_VISITS / plan.draws) ** (1 / dimension), 0.5))
    if aim is None:
        variances = jnp.exp(review.usual - review.masses) * (1 - share) ** -dimension - 1
        bearable = jnp.minimum(0.3 * jnp.sqrt(jnp.abs(variances) / plan.draws), 0.01)
    else:
        bearable = jnp.maximum(aim.rtol, jnp.exp(jnp.log(aim.atol) - review.masses)) / 5
    is_blended = jnp.any(jnp.exp(ratios) > jnp.nan_to_num(bearable))
    knots = jnp.where(is_blended, _blend(review.knots, peak.knots, share), review.knots)
    return knots, jnp.where(is_blended, 0, jnp.exp(masses))


def _blend(first: jax.Array, second: jax.Array, share: jax.Array) -> jax.Array:
    """Return the knots of a map that on each axis is a mixture, with this share of the second."""
    count = first.shape[1] - 2
    weights = jnp.where(np.arange(2 * count) < count, 1 - share, share)

    def axis(knots: jax.Array) -> jax.Array:
        knots, masses = lax.sort((knots, weights), num_keys=1)
        return jnp.interp(jnp.arange(count) + 0.5, jnp.cumsum(masses) - masses / 2, knots)

    inner = jax.vmap(axis)(jnp.concatenate([first[:, 1:-1], second[:, 1:-1]], 1))
    return first.at[:, 1:-1].set(inner)
