"""The integral beyond a cut, at a singular end or in a slow tail.

Much of the mass may lie closer to an end than floats go. On a ladder of distances that halve (or,
towards infinity, double) the mass for each rung is a sum of geometric terms, which can be summed to
the very end. The Euler-Maclaurin formula turns that sum into the integral.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.core.batching import block_budget
from jaxint.core.lanes import Lanes, pooled
from jaxint.quadrature.adaptive.extrapolate import STILL, limit
from jaxint.quadrature.adaptive.integrands import evaluate
from jaxint.quadrature.adaptive.pieces import Depths, Halves
from jaxint.quadrature.adaptive.problem import Problem, point_footprint

RUNGS = 35  # with the probes; XLA takes two passes over a sum of more than 32
_PROBES = 3


class End(NamedTuple):
    """The first four are by component."""

    value: jax.Array
    error: jax.Array
    surprise: jax.Array  # the mass by which probes far beyond the ladder contradict it
    grows: jax.Array
    is_spent: jax.Array  # the ladder reached the last floats that f can use


def beyond_cuts(problem: Problem, halves: Halves, is_open: jax.Array) -> End:
    """Integrate each open end from its cut on; the others give zeros."""
    like = problem.outcome.value
    flags, flag = (jax.ShapeDtypeStruct(shape, bool) for shape in (like.shape, ()))
    shapes = End._make([like, like, like, flags, flag])
    return jax.vmap(lambda *end: pooled(_ends, (problem, *end), shapes))(halves, is_open)


def _ends(lanes: Lanes) -> End:
    problem, needed = lanes.first[0], lanes.select(lambda end: end[2]).leaves[0]
    dtype, size = problem.outcome.value.dtype, problem.f.size
    first = Depths.of(dtype).first
    back = first // 6 + 2
    rungs = np.append(
        np.arange(-back, RUNGS - back - _PROBES), (first + 18) * np.array([1.25, 2, 4])
    )
    inward, outward = (np.exp2(sign * rungs).astype(dtype)[:, None] for sign in (-1, 1))

    def chunk(ids: jax.Array, *_: Any) -> End:
        half = lanes.select(lambda end: end[1]).map(lambda half: half, ids)
        distance = half.cut[None] * jnp.where(half.is_far[None], outward, inward)
        x = half.anchor[None] + half.sign[None] * distance
        masses = (
            jnp.concatenate(evaluate(lanes.select(lambda end: end[0].f), ids, x)) * distance[None]
        )
        blur = np.finfo(dtype).eps * jnp.abs(half.anchor)[None] / distance
        return jax.vmap(functools.partial(_climb, rungs), -1)(
            masses * np.log(2).item(), blur, half.is_far
        )

    zeros, flags = (jnp.zeros((*lanes.shape, size), kind) for kind in (dtype, bool))
    nothing = End(zeros, zeros, zeros, flags, jnp.zeros(lanes.shape, bool))
    footprint = point_footprint(lanes.select(lambda end: end[0]))
    fitting = block_budget() // (32 * len(rungs) * footprint)
    return lanes.redo(chunk, needed, nothing, max(1, min(fitting, lanes.count // 8)))


def _climb(rungs: np.ndarray, masses: jax.Array, blur: jax.Array, is_far: jax.Array) -> End:
    *parts, is_spent = jax.vmap(lambda row: _component(rungs, row, blur, is_far))(masses)
    return End._make([*parts, is_spent.any()])


def _component(rungs: np.ndarray, masses: jax.Array, blur: jax.Array, is_far: jax.Array) -> End:
    """``blur`` is the relative error that rounding gives a rung's distance."""
    info, back = np.finfo(masses.dtype), int(-rungs[0])
    terms, probes = masses[:-_PROBES], masses[-_PROBES:]
    length, index = len(terms), np.arange(len(terms), dtype=np.int32)

    # An overflow inside f shows as an infinity, or as a zero with no steep fall before it.
    sizes = jnp.abs(terms)
    before = jnp.pad(sizes, (2, 0))
    is_abrupt = (sizes == 0) & (before[1:-1] > 0.25 * before[:-2])
    is_abrupt &= jnp.max(jnp.where(sizes > 0, index, -1)) < index
    stop = jnp.min(jnp.where(~jnp.isfinite(terms) | is_abrupt, index, 4 * length))
    # Near an end it shows where f's own rounding, as in exp(x) - 1, has used up the distance.
    own = jnp.where(is_far, 0, jnp.exp2((index - stop + 1).astype(info.dtype)))
    blur = jnp.maximum(blur[:length], own)
    count = jnp.sum((blur <= 0.125) & (index < stop), dtype=np.int32)
    noise = blur + 4 * info.eps
    bend = 1 - (terms[2:] / terms[1:-1]) * (terms[:-2] / terms[1:-1])
    is_late = (index[2:] < count) & (index[2:] >= count - 3) & (count < length) & ~is_far
    shake = jnp.nan_to_num(jnp.max(jnp.where(is_late, jnp.abs(bend) / noise[2:], 0)))
    value, error, ratio = limit(terms, count, noise, jnp.minimum(shake, 1))

    weights, difference = _stencils(back, info.dtype)
    value -= jnp.sum(weights * terms[: len(weights)])
    # The sum stands for the integral only as far as the masses are smooth from rung to rung.
    windows = length - 2 * back
    rough = jnp.abs(sum(c * terms[i : i + windows] for i, c in enumerate(difference)))
    rough -= (sizes * noise)[2 * back - 3 :][:windows]
    error += jnp.sum(jnp.where((index[2 * back :] < count) & (rough > 0), rough, 0))
    # A singularity that levels off just short of the last floats bends the masses more and more.
    levels_off = (bend[3:] > 2 * jnp.abs(bend[:-3]) + 1.5 * noise[5:]) & (index[5:] < count)
    unsure = jnp.max(jnp.where(levels_off, (sizes[5:] * jnp.minimum(bend[3:], 1)), 0))
    error += jnp.where(ratio > 0.52, unsure, 0) * (count < length)
    # If the masses fall ever more slowly, as for 1 / (x log(x)**2), they are no geometric sum.
    earlier = (sizes[length // 2] / sizes[length // 2 - 8]) ** (1 / 8)
    slowing = (1 / (1 - jnp.minimum(ratio, STILL)) - 1 / (1 - earlier)) / (length // 2 - 1)
    rest = sizes[-1] / (1 - jnp.minimum(ratio, STILL))
    doubt = 4 * jnp.minimum(slowing, 1) ** 2 * rest
    error += jnp.where((count == length) & (earlier < ratio) & (doubt > 0), doubt, 0)
    is_short = count <= 2 * back + 2
    error = jnp.where(is_short | ~jnp.isfinite(value), jnp.inf, error)

    foreseen = sizes[-1] * ratio ** (rungs[-_PROBES:] - rungs[length - 1]).astype(info.dtype)
    is_odd = (jnp.abs(probes) > 4 * foreseen) | (jnp.abs(probes) < foreseen / 4)
    beyond = rest + jnp.abs(probes)
    is_spent = count < length
    surprise = jnp.max(jnp.where(is_odd & jnp.isfinite(probes) & ~is_spent, beyond, 0))
    # A jump up among the last rungs is no growth: the masses go on halving after it.
    is_last = (index[1:] >= count - 3) & (index[1:] < count)
    grows = (ratio >= STILL) & ~is_short & ~jnp.any(is_last & (sizes[1:] <= 0.6 * sizes[:-1]))
    return End(
        jnp.where(is_short, 0, value),
        error,
        surprise,
        grows,
        is_spent & (is_far | ~is_short),
    )


@functools.cache
def _stencils(back: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Return what the sum of all rungs counts in excess of the integral from the cut on.

    Each step between two rungs is integrated through the ``2 * back`` rungs around it. Also return
    the next difference, scaled so that it passes an alternating sequence unchanged.
    """
    places = np.arange(-back + 1, back + 1)
    x, w = np.polynomial.legendre.leggauss(back + 1)
    one_step = [
        w @ np.prod([((x + 1) / 2 - q) / (p - q) for q in places if q != p], 0) / 2 for p in places
    ]
    excess = 1 - np.cumsum([0, *one_step[:-1]])
    difference = np.polynomial.polynomial.polypow([0.5, -0.5], 2 * back)
    return excess.astype(dtype), difference.astype(dtype)
