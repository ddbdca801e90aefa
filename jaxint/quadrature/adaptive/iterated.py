"""A box as integrals within integrals, which brings the whole method for a range to each axis."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.status import Status, flag
from jaxint.core.structure import Trait
from jaxint.quadrature.adaptive.derivatives import integrate
from jaxint.quadrature.adaptive.integrands import STATIC, Integrand
from jaxint.quadrature.adaptive.landmarks import Landmarks
from jaxint.quadrature.adaptive.problem import Call, Method, Outcome, Problem, Tolerance
from jaxint.quadrature.adaptive.switches import Switches
from jaxint.quadrature.adaptive.verdicts import as_inner

_INNER_EVALS = 2.0**17  # for each axis of an inner integral


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Section(Integrand):
    """``f`` along one axis through a point."""

    origin: jax.Array
    along: Any  # which coordinate varies

    def at(self, x: Any) -> jax.Array:
        """Return the whole point."""
        return jnp.where(self.along, x, self.origin)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.f(self.at(x))

    def landmarks(self, origin: Any, direction: Any) -> Landmarks:
        return self.f.landmarks(self.at(origin), self.along * direction)

    def switches(self, x: jax.Array) -> Switches:
        return self.f.switches(self.at(x))

    def traits(self, x: Any, point: Trait, moving: Sequence[bool]) -> Trait:
        slides = Trait.MOVES if moving[len(jax.tree.leaves(self.f))] else Trait.NONE
        return super().traits(jax.typeof(self.origin), point | slides, moving)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Marginal(Section):
    """The integral over all later axes, followed by its error, that of a miss, and its cost."""

    low: jax.Array
    high: jax.Array
    points: jax.Array
    tolerance: Tolerance
    axis: int = field(metadata=STATIC)
    call: Call = field(metadata=STATIC)

    def __call__(self, x: jax.Array) -> jax.Array:
        box = Problem(self.f, self.low, self.high, self.points, self.tolerance, self.call)
        inner = _along(box, self.at(x), self.axis + 1)
        outcome = _total(inner, integrate(inner))
        has_value = outcome.status.max() <= Status.TOLERANCE_NOT_MET
        excess = jnp.where(outcome.status > 0, outcome.error, 0)
        costs = lax.stop_gradient([outcome.error, excess, outcome.evals[None]])
        return jnp.concatenate([as_inner(outcome) * jnp.where(has_value, 1, np.nan), *costs])

    @property
    def watched(self) -> np.ndarray:
        return np.append(self.f.watched, np.zeros(2 * self.f.size + 1, bool))

    @property
    def is_brief(self) -> bool:
        return False

    @property
    def is_compound(self) -> bool:
        return True

    def evals(self, values: jax.Array) -> Any:
        return jnp.nansum(values[3 * self.f.size], 0)

    def landmarks(self, origin: Any, direction: Any) -> Landmarks:
        is_later = np.arange(len(self.origin)) > self.axis
        sure = self.f.landmarks(
            jnp.where(is_later, np.nan, self.at(origin)), self.along * direction
        )
        # A rounded shape is widest through its centre, so its outline has landmarks there.
        axes = jnp.eye(len(is_later), dtype=self.origin.dtype)
        centres = jax.vmap(self.f.landmarks)(jnp.where(axes > 0, 0, np.nan), axes).smooth
        centre = jnp.nan_to_num(jnp.nanmax(centres, 1, initial=-np.inf), neginf=0)
        centre = jnp.clip(
            centre, jnp.minimum(self.low, self.high), jnp.maximum(self.low, self.high)
        )
        outline = self.f.landmarks(
            jnp.where(is_later, centre, self.at(origin)), self.along * direction
        )
        return Landmarks(sure.smooth, jnp.concatenate([sure.sharp, outline.sharp]), False, False)


def inner_point(low: jax.Array, high: jax.Array) -> jax.Array:
    """Return a point of a box that is at no special place."""
    left, right = jnp.minimum(low, high), jnp.maximum(low, high)
    near_zero = jnp.clip(0.3, left + 0.7, right - 0.7)
    return jnp.where(jnp.isinf(right - left), near_zero, 0.53 * left + 0.47 * right)


def solve_iterated(line: Method, box: Problem) -> Outcome:
    """Integrate over a box with the method for a range. The result can be differentiated."""
    outer = _pose(line, box)
    return _wrap_up(box, outer, integrate(outer))


@jax.jit(static_argnums=0)
def _pose(line: Method, box: Problem) -> Problem:
    inside = inner_point(*lax.stop_gradient((box.low, box.high)))
    return _along(replace(box, call=replace(box.call, method=line)), inside, 0)


@jax.jit
def _wrap_up(box: Problem, outer: Problem, outcome: Outcome) -> Outcome:
    outcome = _total(outer, outcome)
    is_invalid = jnp.isnan(box.low).any() | jnp.isnan(box.high).any()
    status = jnp.where(is_invalid, np.int32(Status.INVALID_PARAMETER), outcome.status)
    place = jnp.where(np.arange(len(box.low)) == 0, outcome.place, np.nan)
    return outcome._replace(status=status, place=place)


def _along(box: Problem, origin: jax.Array, axis: int) -> Problem:
    """Return the problem on one axis, with the earlier coordinates as in ``origin``."""
    along = np.arange(len(origin)) == axis
    f = Section(box.f, origin, along)
    if axis + 1 < len(origin):
        # The outer integral may cancel, and it sees the inner one's error as noise.
        rtol, atol, grain, evals = box.tolerance
        tight = jnp.maximum(rtol / 16, jnp.minimum(rtol / 2, 32 * grain))
        side = lax.stop_gradient(jnp.abs(box.high[axis] - box.low[axis]))
        inner = Tolerance(
            tight,
            jnp.where(side > 0, atol / (4 * side), 0),
            grain,
            jnp.minimum(evals, _INNER_EVALS ** (len(origin) - axis - 1)),
        )
        call = replace(box.call, is_nested=True, throw=True)
        f = Marginal(box.f, origin, along, box.low, box.high, box.points, inner, axis, call)
    elif axis and jax.eval_shape(lambda x: f.landmarks(x, x), origin[0]).is_complete:
        # Every edge is known, so a line that meets none of them needs no search.
        box = replace(box, call=replace(box.call, scans=False))
    limits = box.low[axis], box.high[axis]
    return Problem(f, *limits, box.points[:, axis], box.tolerance, box.call)


def _total(problem: Problem, outcome: Outcome) -> Outcome:
    """Add the integral of the inner errors to the outer error."""
    if not isinstance(problem.f, Marginal):
        return outcome
    size, tolerance = problem.f.f.size, problem.tolerance
    own, passive = outcome.leading(size), jnp.abs(lax.stop_gradient(outcome.value[size:-1]))
    inner, excess = passive.reshape(2, size)
    is_short = excess > jnp.maximum(tolerance.of(lax.stop_gradient(own.value), 0), own.error)
    status = jnp.maximum(own.status, flag(is_short, Status.TOLERANCE_NOT_MET))
    return own._replace(error=own.error + inner, status=status)
