"""Why a search's end may be no mode to expand around, and how to say so.

A gradient and a Hessian at one point cannot show a kink, a wall, or a curvature that is only just
vanishing. The gradient a short way to either side does.
"""

from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr

from jaxint.approximation.mode import LogDensity, Quadratic, is_settled, resolution_of, spacing_of
from jaxint.approximation.shortcut import GLIDING_SIZE, Summit
from jaxint.core.arrays import PyTree, dot
from jaxint.core.batching import map_points
from jaxint.core.failure import show
from jaxint.core.logistic import is_logaddexp

_SEAMLESS = frozenset(
    """add add_any sub mul div neg square integer_pow rev exp expm1 logistic tanh sin cos erf
    dot_general triangular_solve reduce_sum select_n broadcast_in_dim reshape squeeze cumsum
    transpose slice dynamic_slice gather split concatenate pad convert_element_type
    """.split()  # noqa: SIM905
)


class Fault(IntEnum):
    """What is wrong with the end of a search."""

    NONE = 0
    UNSETTLED = 1  # the shortcut gave up, and the trust region has yet to run
    LOST = 2
    WALL = 3
    KINK = 4
    RISING = 5
    LEVEL = 6
    SHEER = 7


_STORIES = {
    Fault.WALL: (
        "peaks on a boundary along {}, or is unbounded that way: just beyond, it is not finite",
        "Give that parameter a support if it has none, and a proper prior",
    ),
    Fault.KINK: (
        "has a kink or a jump along {}, so it has no curvature there",
        "Smooth it, or use posterior, which does not need a normal shape",
    ),
    Fault.RISING: (
        "is still rising along {}: it may be unbounded, or peak on a boundary or a kink",
        "Give bounded parameters a support and unbounded ones a proper prior",
    ),
    Fault.LEVEL: (
        "does not fall away along {}: it is flat, or has no top that way",
        "Give that parameter a proper prior, or a support if it is bounded, or remove it",
    ),
    Fault.SHEER: (
        "has no curvature along {} to match how it falls",
        "Use posterior, which does not need a normal shape",
    ),
}


def _reaches(decrement: jax.Array, spacing: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return two short distances, in standard deviations: just above rounding, and well above."""
    eps = np.finfo(spacing.dtype).eps
    least = eps**0.5 + jnp.sqrt(4 * spacing + 25 * decrement)
    return least, jnp.maximum(4 * least, eps**0.2)


def _is_near_enough(decrement: jax.Array) -> jax.Array:
    """Allow for a gradient that is noisier than rounding, as an adaptive solver's is."""
    return decrement < min(np.finfo(decrement.dtype).eps ** 0.4, 5e-4)


def _is_seamless(jaxpr: Jaxpr) -> bool:
    """Say whether a function is built of operations that have no kink, jump or edge."""
    return all(
        _is_seamless(eqn.params["jaxpr"].jaxpr)
        if eqn.primitive.name in ("jit", "scan")
        else is_logaddexp(eqn)
        or (eqn.primitive.name in _SEAMLESS and eqn.outvars[0].aval.dtype.kind == "f")
        for eqn in jaxpr.eqns
    )


def _is_foretold(density: LogDensity, top: Summit, footprint: int) -> jax.Array:
    """Say whether the Hessian gives the gradient along one short line, which moves every axis."""
    way = (1 + np.modf(0.618034 * np.arange(len(top.point)))[0] / 2).astype(top.point.dtype)
    way = way * _reaches(top.decrement, top.spacing)[1]
    moves = np.array([[1], [-1]], way.dtype) * dot(top.factor, way)[None]
    values, slopes = map_points(jax.value_and_grad(density), footprint, top.point[None] + moves)
    seen = dot(slopes[1] - slopes[0], top.factor) / 2
    return jnp.all(jnp.abs(seen - way) < way / 4) & jnp.isfinite(values.sum())


def is_plain(density: LogDensity, top: Summit, is_steady: jax.Array, footprint: int) -> jax.Array:
    """Say whether the shortcut ended at a maximum beyond doubt."""
    is_seamless = _is_seamless(jax.make_jaxpr(lambda z: density(z))(top.point).jaxpr)
    is_smooth = (
        is_steady
        if is_seamless and len(top.point) <= GLIDING_SIZE
        else _is_foretold(density, top, footprint)
    )
    is_near = is_settled(top.decrement, top.spacing, top.condition) | _is_near_enough(top.decrement)
    return is_smooth & is_near & (8 * resolution_of(top.point) * top.condition < 1)


def diagnose(
    density: LogDensity, start: jax.Array, top: Quadratic, footprint: int
) -> tuple[jax.Array, jax.Array]:
    """Look both ways along each coordinate and each axis. Returns a fault, and its coordinate."""
    size, sides = len(top.point), jnp.array([1, -1], top.point.dtype)
    is_near = top.is_stationary | _is_near_enough(top.decrement)
    diagonal = jnp.abs(dot((top.axes / top.units[:, None]) ** 2, top.curvatures))
    is_curved = diagonal > top.resolution
    units = top.units * jnp.where(is_curved, lax.rsqrt(diagonal), 1)
    reaches = jnp.stack(
        _reaches(jnp.where(is_near, top.decrement, 0), spacing_of(top.point, units))
    )
    lines, steps = (
        jnp.concatenate([jnp.diag(units), top.factor.T]),
        jnp.outer(reaches, sides).ravel(),
    )

    def look(line: jax.Array) -> jax.Array:
        """Return the slope back towards the point, over the fitted normal's; NaN past a wall."""
        places = top.point[None] + jnp.outer(steps, line)
        values, slopes = jax.vmap(jax.value_and_grad(density))(places)
        return jnp.where(values > -jnp.inf, -dot(slopes, line) / steps, jnp.nan).reshape(2, 2)

    pulls = map_points(look, 4 * footprint, lines)  # by line, reach and side
    bends, is_drawn_back = pulls.mean(2), jnp.all(pulls[:, 0] > 0.01, 1)
    number = np.arange(2 * size)
    is_coordinate, is_weakest = (
        number < size,
        (number == size) & (top.curvatures[0] <= top.resolution),
    )
    is_odd = is_weakest | ~jnp.any(jnp.abs(bends - 1) < 0.5, 1)
    is_held = is_coordinate & is_odd & (jnp.tile(is_curved, 2) | ~is_near)
    travel = jnp.abs(top.point - start) / (1 + jnp.abs(start))
    travel = jnp.where(is_drawn_back[:size], -1 / (1 + travel), travel)
    tests = {
        Fault.LOST: jnp.full(2 * size, top.value == -jnp.inf),
        Fault.WALL: is_held & (jnp.isnan(pulls[:, 0]).sum(1) == 1),
        Fault.KINK: is_held & jnp.all(pulls[:, 0] > 0, 1) & (bends[:, 0] > 2 * bends[:, 1]),
        Fault.RISING: ~is_near & (number == jnp.argmax(travel)),
        Fault.LEVEL: ~is_coordinate & is_odd & ~is_drawn_back,
        Fault.SHEER: is_odd,
    }
    found = jnp.stack(list(tests.values())).ravel()
    test, line = jnp.divmod(jnp.argmax(found), 2 * size)
    fault = jnp.where(found.any(), jnp.array(list(tests), np.int32)[test], np.int32(Fault.NONE))
    return fault, jnp.argmax(jnp.abs(lines[line]) / units).astype(np.int32)


def explain_start(start: PyTree, subject: str = "the log density") -> str:
    """Say that a search could not begin."""
    return (
        f"found {subject} or its derivatives nan or infinite at the start, {show(start)}, "
        "and near it. Check the data for nan, start where the density is positive, and give "
        "bounded parameters a support."
    )


def explain_fault(facts: dict[str, Any]) -> str:
    """Say why there is no mode."""
    fault, space, subject = Fault(int(facts["fault"])), facts["space"], facts["call"].subject
    if fault == Fault.LOST:
        return explain_start(space.layout.unflatten(facts["start"]), subject)
    cause, remedy = _STORIES[fault]
    cause = cause.format(space.names()[facts["culprit"]])
    return f"found no mode. At {show(facts['point'])} {subject} {cause}. {remedy}."
