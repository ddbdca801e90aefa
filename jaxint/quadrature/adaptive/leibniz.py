"""What moving limits and moving jumps add to the derivative of an integral over a range."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.batching import map_points
from jaxint.core.derivatives import restrict
from jaxint.core.status import Status, flag
from jaxint.core.structure import Trait, footprint_of
from jaxint.quadrature.adaptive.integrands import Integrand
from jaxint.quadrature.adaptive.jumps import find_jumps
from jaxint.quadrature.adaptive.problem import Problem
from jaxint.quadrature.adaptive.ties import flipped_speeds, untied


def line_boundary(
    problem: Problem,
    moving: tuple[bool, ...],
    traits: Trait,
    steps: list[jax.Array],
    low_step: jax.Array | None,
    high_step: jax.Array | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the terms, a status that may refuse them, and its place. ``high`` may be a vector."""
    f, low, highs = problem.f, jnp.asarray(problem.low), jnp.atleast_1d(problem.high)
    total = jnp.zeros((len(highs), f.size), low.dtype)
    refusal, place = flag(False, Status.OK), lax.stop_gradient(low)

    # All the limits are evaluated together, as each use of f is compiled apart.
    terms = [(low[None], highs.max()[None], -low_step[None])] if low_step is not None else []
    terms += (
        [(highs, jnp.full_like(highs, low), jnp.atleast_1d(high_step))]
        if high_step is not None
        else []
    )
    if terms:
        limits, others = (jnp.concatenate(column) for column in list(zip(*terms, strict=True))[:2])
        heights, is_singular = _heights(f, limits, others)
        for start, (_, _, step) in zip((0, len(terms[0][0])), terms, strict=False):
            total += heights[start : start + len(step)] * step[:, None]
        refusal = flag(is_singular.any(), Status.DIVERGENT)
        place = lax.stop_gradient(limits)[jnp.argmax(is_singular)]

    if Trait.JUMPS in traits:
        span = jnp.minimum(low, highs.min()), jnp.maximum(low, highs.max())
        where = lax.stop_gradient((*span, problem.points))

        def find(f: Integrand) -> Any:
            jumps = find_jumps(f, *where, Trait.HIDDEN in traits)
            return jumps, jax.vmap(partial(flipped_speeds, f, moving))(jumps.left, jumps.right)

        f, jumps, _ = untied(f, moving, find)
        term = partial(_jump_term, f, moving, steps)
        each = jax.vmap(term)(jumps.left, jumps.right, jumps.switch, jumps.is_real)
        sides = [(jumps.left[None] < x[:, None]).astype(low.dtype) for x in (highs, low[None])]
        total += jnp.sum((sides[0] - sides[1])[..., None] * each[None], 1)
        place = jnp.where(refusal > 0, place, jumps.place)
        refusal = jnp.maximum(refusal, flag(jumps.is_lost, Status.NO_GRADIENT))
    return total.reshape(*jnp.shape(problem.high), f.size), refusal, place


def only_if(counts: jax.Array, function: Callable[..., jax.Array], *args: Any) -> jax.Array:
    """Return ``function(*args)`` or zeros; an unused NaN reaches no derivative either."""
    args = jax.tree.map(lambda x: jnp.where(counts, x, lax.stop_gradient(x)), args)
    return jnp.where(counts, function(*args), 0)


def _heights(f: Integrand, limits: jax.Array, others: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return f as each limit is approached from the side of the other, and whether it blows up."""
    eps, footprint = np.finfo(limits.dtype).eps, footprint_of(f, limits[0])

    def choose(limit: jax.Array, other: jax.Array) -> tuple[jax.Array, jax.Array]:
        gap = jnp.abs(other - limit)
        scale = jnp.where(limit == 0, jnp.where(gap > 0, jnp.minimum(gap, 1), 1), jnp.abs(limit))
        nudge = jnp.where(other < limit, -4, 4) * eps * scale
        exact, near, far = jax.vmap(lax.stop_gradient(f))(
            limit + nudge * np.array([0, 1, 16], eps.dtype)
        )
        slack = 8 * jnp.abs(near - far) + 64 * eps * jnp.abs(near)
        is_exact = jnp.isfinite(exact) & ~(jnp.abs(exact - near) > slack)
        grows = ~is_exact & ~(jnp.abs(near) <= 1.001 * jnp.abs(far))
        # The limit itself may lie on either side of a switch, so it is used only where it matters.
        matters = jnp.abs(exact - near) > 64 * eps * jnp.abs(near)
        return jnp.where(is_exact.all() & matters.any(), 0, nudge), jnp.isfinite(
            limit
        ) & grows.any()

    def height(limit: jax.Array, nudge: jax.Array) -> jax.Array:
        return only_if(jnp.isfinite(limit), lambda f, x: f(x), f, limit + nudge)

    nudges, is_singular = map_points(choose, 3 * footprint, *lax.stop_gradient((limits, others)))
    return map_points(height, footprint, limits, nudges), is_singular


def _jump_term(
    f: Integrand,
    moving: tuple[bool, ...],
    steps: list[jax.Array],
    left: jax.Array,
    right: jax.Array,
    switch: jax.Array,
    is_real: jax.Array,
) -> jax.Array:
    """Return the fall of f across one jump, times the jump's speed."""
    middle = left / 2 + right / 2

    def fall(f: Integrand) -> jax.Array:
        before, after = jax.vmap(f)(jnp.stack([left, right]) + shift_of(f, middle, switch))
        return before - after

    speed = partial(speed_of, moving, steps, middle, switch)
    return only_if(is_real, fall, f) * only_if(is_real, speed, f)


def speed_of(
    moving: tuple[bool, ...], steps: list[jax.Array], place: Any, switch: Any, f: Integrand
) -> jax.Array:
    """Return how fast a jump moves as the moving leaves take these steps."""
    shift, free = restrict(lambda f: shift_of(f, place, switch), f, list(moving))
    return jax.jvp(shift, (free,), (steps,))[1]


@jax.custom_jvp
def shift_of(f: Integrand, place: jax.Array, switch: jax.Array) -> jax.Array:
    """How far a jump is from where it was found: zero, with the implicit function's derivatives."""
    return place - place  # batched as the derivative is


@shift_of.defjvp
def _shift_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    f, place, switch = primals
    shift = shift_of(f, place, switch)

    def level(f: Integrand, x: jax.Array) -> jax.Array:
        levels = f.switches(x).levels
        return levels[switch] if len(levels) else x

    rise = jax.jvp(partial(level, x=place + shift), (f,), (tangents[0],))[1]
    slope = jax.jacfwd(level, 1)(f, place + shift)
    return shift, rise * (-1 / jnp.where(slope == 0, 1, slope))
