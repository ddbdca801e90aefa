"""Why a search's end may be no mode to expand around, and how to say so.

A gradient and a Hessian at one point cannot show a kink, a wall, or a curvature that is only just
vanishing. The gradient a short way to either side does.
"""

from enum import IntEnum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.approximation.mode import LogDensity, Quadratic, spacing_of
from jaxint.approximation.shortcut import Summit
from jaxint.core.arrays import PyTree, dot
from jaxint.core.batching import map_points
from jaxint.core.failure import show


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
        "peaks on a boundary along {}, past which it is not finite",
        "Give that parameter a support, so that the boundary moves to infinity",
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


def _short_way(decrement: jax.Array, spacing: jax.Array) -> jax.Array:
    """Return a small distance, in standard deviations, that is well above rounding."""
    return np.finfo(spacing.dtype).eps ** 0.2 + jnp.minimum(
        jnp.sqrt(4 * spacing + 25 * decrement), 1
    )


def looks_smooth(density: LogDensity, top: Summit, footprint: int) -> jax.Array:
    """Say whether the Hessian foretells the gradient along one line that moves every axis."""
    way = (1 + np.modf(0.618034 * np.arange(len(top.point)))[0] / 2).astype(top.point.dtype)
    way = way * _short_way(top.decrement, top.spacing)
    moves = np.array([[1], [-1]], way.dtype) * dot(top.factor, way)[None]
    values, slopes = map_points(jax.value_and_grad(density), footprint, top.point[None] + moves)
    seen = dot(slopes[1] - slopes[0], top.factor) / 2
    return jnp.all(jnp.abs(seen - way) < way / 4) & jnp.isfinite(values.sum())


def diagnose(density: LogDensity, top: Quadratic, footprint: int) -> tuple[jax.Array, jax.Array]:
    """Look both ways along each coordinate and each axis. Returns a fault, and its coordinate."""
    size, dtype = len(top.point), top.point.dtype
    is_settled = top.is_stationary
    reach = _short_way(jnp.where(is_settled, top.decrement, 0), spacing_of(top.point, top.units))
    lines = jnp.concatenate([jnp.diag(top.units), top.factor.T])

    def look(line: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the slopes ahead and behind, which are -1 and 1 for the fitted normal."""
        places = top.point[None] + np.array([[1], [-1]], dtype) * (reach * line)[None]
        values, slopes = jax.vmap(jax.value_and_grad(density))(places)
        return dot(slopes, line) / reach, values - top.value

    slopes, gains = map_points(look, 2 * footprint, lines)
    bend, is_coordinate = (slopes[:, 1] - slopes[:, 0]) / 2, np.arange(2 * size) < size
    is_wall = ~jnp.isfinite(gains.sum(1) + bend)
    is_sharp = ~(bend < 2)
    is_slack = jnp.any((slopes * np.array([[-1, 1]], dtype) < 0.01) | (gains > 1), 1)
    has_curvature = jnp.sum(top.units[:, None] ** -2 * top.axes**2 * top.curvatures[None], 1) > 0.5
    is_held = is_coordinate & (jnp.tile(has_curvature, 2) | ~is_settled)
    falls = gains.min(1) < -1 - jnp.abs(gains.max(1))
    shares = jnp.concatenate([jnp.zeros(size, dtype), top.slopes**2 / top.stiffness])
    tests = {
        Fault.LOST: jnp.full(2 * size, top.value == -jnp.inf),
        Fault.WALL: is_held & jnp.any(jnp.isnan(gains) | (gains == -jnp.inf), 1),
        Fault.KINK: is_coordinate
        & jnp.where(is_settled, is_sharp & (bend < 1e3), falls | (is_sharp & ~is_slack))
        & ~is_wall
        & (~is_slack | ~is_settled),
        Fault.RISING: ~is_settled & (jnp.arange(2 * size) == jnp.argmax(shares)),
        Fault.LEVEL: ~is_coordinate & is_slack & ~(jnp.abs(bend - 1) < 0.9),
        Fault.SHEER: is_sharp | is_wall | (~top.is_peak & (np.arange(2 * size) == size)),
    }
    found = jnp.stack(list(tests.values())).ravel()
    test, line = jnp.divmod(jnp.argmax(found), 2 * size)
    fault = jnp.where(found.any(), jnp.array(list(tests))[test], Fault.NONE)
    return fault.astype(np.int32), jnp.argmax(jnp.abs(lines[line]) / top.units).astype(np.int32)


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
