"""What moving faces add to the derivative of an integral over a box, and moving jumps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.status import Status, flag
from jaxint.core.structure import Trait
from jaxint.quadrature.adaptive.boxes import find_marks
from jaxint.quadrature.adaptive.derivatives import integrate, is_steep
from jaxint.quadrature.adaptive.integrands import Integrand
from jaxint.quadrature.adaptive.iterated import Section, inner_point
from jaxint.quadrature.adaptive.jumps import MOST_JUMPS, find_jumps
from jaxint.quadrature.adaptive.landmarks import Landmarks
from jaxint.quadrature.adaptive.leibniz import only_if, shift_of, speed_of
from jaxint.quadrature.adaptive.line import solve_line
from jaxint.quadrature.adaptive.problem import Problem
from jaxint.quadrature.adaptive.switches import Switches
from jaxint.quadrature.adaptive.ties import flipped_speeds, untied

_LINES = 16  # along each axis
_WALLS = 8  # the moving switches that can be followed, or two for each axis


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Face(Integrand):
    """``f`` with one coordinate held."""

    place: jax.Array
    is_held: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.f(jnp.where(self.is_held, self.place, x))

    def landmarks(self, origin: Any, direction: Any) -> Landmarks:
        origin = jnp.where(self.is_held, self.place, origin)
        return self.f.landmarks(origin, jnp.where(self.is_held, 0, direction))

    def switches(self, x: jax.Array) -> Switches:
        return self.f.switches(jnp.where(self.is_held, self.place, x))

    def traits(self, x: Any, point: Trait, moving: Sequence[bool]) -> Trait:
        slides = Trait.MOVES if moving[len(jax.tree.leaves(self.f))] else Trait.NONE
        return super().traits(x, point | slides, moving)


def box_boundary(
    is_aligned: bool,
    problem: Problem,
    moving: tuple[bool, ...],
    traits: Trait,
    steps: list[jax.Array],
    low_step: jax.Array | None,
    high_step: jax.Array | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the faces' terms, a status that may refuse the derivative, and its place.

    If ``is_aligned``, each switch reads one coordinate, so a jump is a pair of faces.
    """
    low, high, fixed = (
        jnp.asarray(problem.low),
        jnp.asarray(problem.high),
        lax.stop_gradient(problem),
    )
    total, refusal, place = jnp.zeros(problem.f.size, low.dtype), flag(False, Status.OK), fixed.low
    call = replace(problem.call, is_nested=True, throw=True)

    def face(f: Integrand, limit: Any, other: Any, is_held: Any) -> tuple[jax.Array, jax.Array]:
        size = jnp.maximum(jnp.abs(limit), np.finfo(low.dtype).tiny * 2**30)
        nudge = jnp.where(other < limit, -4, 4) * np.finfo(low.dtype).eps * size
        exists = jnp.isfinite(limit)
        f = Face(f, jnp.where(exists, limit + lax.stop_gradient(nudge), 0), is_held)
        sides = jnp.where(is_held, 0, low), jnp.where(is_held, exists.astype(low.dtype), high)
        outcome = integrate(replace(problem, f=f, low=sides[0], high=sides[1], call=call))
        return outcome.value, outcome.status.max()

    axes, f = jnp.eye(len(low), dtype=bool), problem.f
    sides = [(low, high, -low_step, axes)] if low_step is not None else []
    sides += [(high, low, high_step, axes)] if high_step is not None else []
    is_followed = Trait.JUMPS in traits and is_aligned and Trait.HIDDEN not in traits
    if is_followed:
        f, walls, is_lost = _walls(problem, moving, steps)
        sides, refusal = sides + walls, flag(is_lost, Status.NO_GRADIENT)
    if sides:
        limits, others, moves, held = (
            jnp.concatenate(column) for column in zip(*sides, strict=True)
        )
        areas, fails = jax.vmap(partial(face, f))(limits, others, held)
        total, refusal = jnp.sum(areas * moves[:, None], 0), jnp.maximum(refusal, fails.max())
        place = jnp.where(held, lax.stop_gradient(limits)[:, None], np.nan)[fails.argmax()]
    if Trait.JUMPS in traits and not is_followed:
        has_jump, where = _look_for_jumps(fixed, Trait.HIDDEN in traits)
        refusal = jnp.maximum(refusal, flag(has_jump, Status.NO_GRADIENT))
        place = jnp.where(has_jump, where, place)
    return total, refusal, place


def _walls(
    problem: Problem, moving: tuple[bool, ...], steps: list[jax.Array]
) -> tuple[Integrand, list[Any], jax.Array]:
    """Return the faces on both sides of each switch that moves, and whether there are too many.

    A face has a place, a place on its inner side, a speed and an axis. Spare ones are at infinity.
    The integrand comes first, nudged if switches coincide.
    """
    low, high, points = lax.stop_gradient((problem.low, problem.high, problem.points))
    origin, axes = inner_point(low, high), jnp.eye(len(low), dtype=bool)
    own = (*moving, False, False)

    def line(f: Integrand, along: jax.Array) -> Any:
        axis = jnp.argmax(along)
        ends = jnp.minimum(low, high)[axis], jnp.maximum(low, high)[axis], points[:, axis]
        section = Section(f, origin, along)
        jumps = find_jumps(section, *ends, False, takes_all=True)
        return jumps, jax.vmap(partial(flipped_speeds, section, own))(jumps.left, jumps.right)

    f, jumps, speeds = untied(problem.f, moving, lambda f: jax.vmap(partial(line, f))(axes))
    is_moving = jumps.is_real & jnp.any(jnp.abs(speeds) > 0, -1)
    chosen = jnp.argsort(~is_moving.ravel())[: max(_WALLS, 2 * len(low))]
    left, right, switch, exists = (x.ravel()[chosen] for x in (*jumps[:3], is_moving))
    held = axes[chosen // MOST_JUMPS]

    def wall(left: Any, right: Any, switch: Any, exists: Any, along: Any) -> Any:
        section, middle = Section(f, origin, along), left / 2 + right / 2
        shift = only_if(exists, lambda f: shift_of(f, middle, switch), section)
        speed = only_if(exists, partial(speed_of, own, steps, middle, switch), section)
        sign = jnp.sign(jnp.sum(jnp.where(along, high - low, 0)))
        return [jnp.where(exists, x + shift, jnp.inf) for x in (left, right)], sign * speed

    (before, after), speed = jax.vmap(wall)(left, right, switch, exists, held)
    far = jnp.full_like(before, jnp.inf)
    is_lost = jumps.is_lost.any() | (is_moving.sum() > len(chosen))
    return f, [(before, -far, speed, held), (after, far, -speed, held)], is_lost


def _look_for_jumps(problem: Problem, is_hidden: bool) -> tuple[jax.Array, jax.Array]:
    """Search lines along each axis, through the landmarks' middle and through other points."""
    low, high = jnp.minimum(problem.low, problem.high), jnp.maximum(problem.low, problem.high)
    centre = jnp.nanmean(find_marks(problem), 1)
    centre = jnp.where((centre > low) & (centre < high), centre, inner_point(low, high))
    shares = np.random.default_rng(0).uniform(-1, 1, (_LINES, len(low))).astype(low.dtype)
    shares *= np.linspace(0, 1, _LINES, dtype=low.dtype)[:, None]
    reach = jnp.where(shares > 0, (high - centre)[None], (centre - low)[None])
    origins = centre[None] + shares * jnp.where(jnp.isinf(reach), 3, reach)

    def line(origin: jax.Array, along: jax.Array) -> tuple[jax.Array, jax.Array]:
        f, axis = Section(problem.f, origin, along), jnp.argmax(along)
        limits = low[axis], high[axis], problem.points[:, axis]
        jumps = find_jumps(f, *limits, is_hidden)
        found = jumps.is_real[0] | jumps.is_lost
        if is_hidden:
            call = replace(problem.call, minds_jumps=True, is_nested=True)
            found |= is_steep(solve_line(Problem(f, *limits, problem.tolerance, call)))
        return found, f.at(jumps.left[0])

    axes = jnp.tile(jnp.eye(len(low), dtype=bool), (_LINES, 1))
    found, places = jax.vmap(line)(jnp.repeat(origins, len(low), 0), axes)
    return found.any(), places[found.argmax()]
