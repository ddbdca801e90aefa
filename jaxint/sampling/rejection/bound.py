"""Finding a bound on the ratio, or looking for where a given one fails."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import PyTree, working_dtype
from jaxint.core.batching import in_chunks, map_points
from jaxint.core.compiling import Effort, compiled
from jaxint.sampling.problem import Problem
from jaxint.sampling.rejection.chart import (
    Chart,
    Sight,
    chart_of,
    fresh_points,
    is_float,
    joined,
    on_line,
    reach,
    rows,
    sight,
)
from jaxint.sampling.rejection.climb import climb, score_of
from jaxint.sampling.rejection.growth import look_around
from jaxint.sampling.rejection.job import Job
from jaxint.sampling.rejection.scouts import scouts

NEGLIGIBLE = 1e-6  # the share of the target that may lie above the bound, where no proposal went
_MARGIN = 0.01
_FURTHEST = 100.0
_SCOUTS = 4096
_NEIGHBOURS = 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bound:
    """A log bound, and the point that tests it most.

    ``log_excess`` is the log of the target's mass above a given bound times the proposal.
    """

    log: jax.Array
    point: PyTree
    ratio: jax.Array
    log_excess: jax.Array
    is_unbounded: jax.Array
    is_usable: jax.Array
    is_given: bool = field(metadata={"static": True})
    is_climbed: bool = field(metadata={"static": True})


def broken_requirements(problem: Problem, given: Any) -> dict[str, jax.Array]:
    """Return, for each rule on the parameters and on a given bound, whether it is broken."""
    own = {} if given is None else {"log_bound must be finite": ~jnp.isfinite(given)}
    return problem.broken_requirements() | own


@compiled(effort=Effort.SOME)
def bound_of(problem: Problem, job: Job, given: Any) -> Bound:
    """Search the ratio. This takes no key, so a ``vmap`` over keys does it once."""
    problem = lax.stop_gradient(problem).prepared(1)
    count = _SCOUTS if given is None else min(max(1 << job.n.bit_length(), 128), _SCOUTS // 2)
    return in_chunks(partial(_search, count), count * problem.footprint())(problem, job, given)


def _search(count: int, problem: Problem, job: Job, given: Any) -> Bound:
    chart = chart_of(problem, job.is_flat)
    zs, seen, log_masses = _scout(problem, chart, count)
    scores = score_of(seen)
    far = _off_the_chart(chart, seen)
    log_excess, is_unbounded = jnp.full((), -jnp.inf, working_dtype()), jnp.bool_(False)
    if given is not None:
        if far is not None:
            seen, log_masses = joined((seen, log_masses), far)
        masses = _target_masses(seen, log_masses, given)
        log_excess = jax.nn.logsumexp(masses)
        # The highest ratio where there is mass; further out it may be of no account.
        scores = jnp.where(masses >= log_excess - 10, score_of(seen), -jnp.inf)
        top = rows(seen, jnp.argmax(scores))
    elif chart is None:
        top = rows(seen, jnp.argmax(scores))
    else:
        heaviest = jnp.where(scores > -jnp.inf, seen.log_density, -jnp.inf)
        others = jnp.argmax(heaviest.reshape(_NEIGHBOURS, -1), 1)
        others += np.arange(_NEIGHBOURS, dtype=others.dtype) * (len(scores) // _NEIGHBOURS)
        top, is_unbounded = look_around(chart, climb(chart, zs, scores), rows(seen.point, others))
        if far is not None:
            masses = _target_masses(*far, top.ratio)
            matters = masses.max() > _target_masses(seen, log_masses).max() + math.log(NEGLIGIBLE)
            heaviest = rows(far[0], jnp.argmax(masses))
            top = jax.tree.map(partial(jnp.where, matters & ~is_unbounded), heaviest, top)
    ratio = jnp.where(top.ratio < jnp.inf, top.ratio, -jnp.inf)
    is_broken = jnp.stack([is_unbounded, *broken_requirements(problem, given).values()]).any()
    return Bound(
        ratio + _MARGIN if given is None else given, top.point, ratio, log_excess, is_unbounded,
        ~is_broken, given is not None, chart is not None,
    )  # fmt: skip


def _off_the_chart(chart: Chart | None, seen: Sight) -> tuple[Sight, jax.Array] | None:
    """Extend a grid on the line far past both its ends; return the log masses as ``_scout`` does.

    A mode there is out of any proposal's reach, and the ratio need show no sign of it.
    """
    leaves = jax.tree.leaves(seen.point)
    if chart is None or chart.size > 1 or len(leaves) > 1 or not is_float(leaves[0]):
        return None
    count = len(leaves[0])
    stretches = np.tile(np.geomspace(1.02, _FURTHEST, count // 4, dtype=working_dtype()), 2)
    centre = rows(seen.point, count // 2)
    ends = rows(seen.point, np.repeat([0, count - 1], count // 4))
    far = chart.look_at(jax.vmap(on_line, (None, 0, 0))(centre, ends, stretches))
    distances = jnp.abs(jax.tree.leaves(far.point)[0] - leaves[0][count // 2])
    widths = distances.reshape(len(stretches), -1).max(1) * (4 * math.log(_FURTHEST) / count)
    return far, far.log_density + jnp.log(widths)


def _target_masses(seen: Sight, log_masses: jax.Array, bound: Any = -np.inf) -> jax.Array:
    """Return the log of the target's mass around each point, above a bound times the proposal."""
    over = seen.ratio - bound
    masses = log_masses + seen.ratio + jnp.log(-jnp.expm1(-over))
    return jnp.where((over > seen.rounding) & (masses < jnp.inf), masses, -jnp.inf)


def _scout(problem: Problem, chart: Chart | None, count: int) -> tuple[Any, Sight, jax.Array]:
    """Return coordinates, what is there, and the log of the proposal's mass around each."""
    dtype = working_dtype()
    if chart is None:

        def look(tails: jax.Array, key: jax.Array) -> Sight:
            return sight(problem, *problem.draw(tails, key), jnp.zeros((), dtype))

        seen = map_points(look, problem.footprint(), *fresh_points(count, problem.dist.dimension))
        return None, seen, jnp.full(count, -np.log(count), dtype)
    count //= 2 if chart.size == 1 else 1
    zs, volumes = (jnp.asarray(x, dtype) for x in scouts(count, chart.size, reach()))
    seen = chart.look(zs)
    return zs, seen, seen.log_density + volumes
