"""The adaptive integral, whose every derivative is again an adaptive integral.

The loop is never differentiated. With few parameters, the integrand and its Jacobian are integrated
together, each component to its own tolerance. With many, the tangent or the cotangent is.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxint.core.adjoint import linear_map
from jaxint.core.compiling import Effort, compiled
from jaxint.core.derivatives import perturbed
from jaxint.core.status import Status, flag
from jaxint.core.structure import Trait, uses
from jaxint.quadrature.adaptive.integrands import Jacobian, Pulled, Pushed, flatten, real_size
from jaxint.quadrature.adaptive.problem import Outcome, Problem
from jaxint.quadrature.adaptive.verdicts import checked_slope

_FEW = 16  # parameters
_STEEP = {np.dtype(np.float64): 1e-6, np.dtype(np.float32): 1e-3}


@jax.custom_jvp
def integrate(problem: Problem) -> Outcome:
    """Solve the problem. Only the value has a derivative."""
    return problem.call.method.solve(problem)


@partial(integrate.defjvp, symbolic_zeros=True)
def _integrate_jvp(primals: Any, tangents: Any) -> tuple[Outcome, Outcome]:
    (problem,), (tangent,) = primals, tangents
    moving = tuple(perturbed(tangent.f))
    steps = [t for t, moves in zip(jax.tree.leaves(tangent.f), moving, strict=True) if moves]
    low, high = (None if isinstance(t, SymbolicZero) else t for t in (tangent.low, tangent.high))
    f, count = problem.f, real_size([jax.typeof(step) for step in steps])
    traits = f.traits(problem.point, Trait.RANDOM, moving) if count else Trait.NONE
    is_hidden = (Trait.JUMPS | Trait.HIDDEN) in traits
    problem = replace(
        problem, call=replace(problem.call, minds_jumps=problem.call.minds_jumps or is_hidden)
    )

    inside = None
    if 0 < count <= _FEW or (count and problem.call.method.has_many_limits):
        joint = Jacobian(f, moving, count, _is_forward(problem, moving, count))
        outcome = integrate(replace(problem, f=joint))
    else:
        outcome = integrate(problem)
    if outcome.value.shape[-1] == f.size and count:
        shape = outcome.value.shape
        maps = partial(_push, moving), partial(_pull, moving, count)
        inside = linear_map(*maps, flatten(steps).astype(outcome.value.dtype), problem, shape)

    outcome, slope = _assemble(problem, moving, traits, outcome, inside, steps, low, high)
    zeros = [np.zeros(x.shape, jax.typeof(x).to_tangent_aval().dtype) for x in outcome]
    return outcome, Outcome._make([slope, *zeros[1:]])


def is_steep(outcome: Outcome) -> jax.Array:
    """Say whether the solver closed in on something like a jump."""
    return outcome.steepness.max() > _STEEP[outcome.steepness.dtype]


def _is_forward(problem: Problem, moving: tuple[bool, ...], count: int) -> bool:
    """Prefer forward mode, in which the unused branch of a ``where`` cannot spread a NaN."""
    jaxpr = jax.make_jaxpr(lambda x: problem.f(x))(problem.point).jaxpr
    if uses(jaxpr, "custom_vjp_call"):
        return False
    return count <= max(_FEW, problem.f.size) or uses(jaxpr, "while")


@compiled(1, 2, effort=Effort.LITTLE)
def _assemble(
    problem: Problem,
    moving: tuple[bool, ...],
    traits: Trait,
    outcome: Outcome,
    inside: jax.Array | None,
    steps: list[jax.Array],
    *limits: jax.Array | None,
) -> tuple[Outcome, jax.Array]:
    """Split a joint outcome, add the boundary terms, and refuse a derivative that is not right."""
    size, failure = problem.f.size, outcome.status.max()
    slope = jnp.zeros_like(outcome.value[..., :size]) if inside is None else inside
    if outcome.value.shape[-1] > size:
        jacobian = outcome.value[..., size:].reshape(*slope.shape[:-1], -1, size)
        weights = flatten(steps).astype(slope.dtype).reshape((1,) * (slope.ndim - 1) + (-1, 1))
        slope = jnp.sum(jacobian * weights, -2)
    own = outcome.leading(size)

    assert problem.call.method.boundary is not None
    edge, refusal, where = problem.call.method.boundary(problem, moving, traits, steps, *limits)
    place = jnp.where(refusal > 0, where, outcome.place)
    if (Trait.JUMPS | Trait.HIDDEN) in traits:
        place = jnp.where(is_steep(own) & (refusal == 0), np.nan, place)
        refusal = jnp.maximum(refusal, flag(is_steep(own), Status.NO_GRADIENT))
    failure = jnp.maximum(failure, refusal)
    slope = checked_slope(problem, slope + edge, _beyond(failure, own.status), place)
    missed = flag(failure == Status.TOLERANCE_NOT_MET, Status.TOLERANCE_NOT_MET)
    return own._replace(status=jnp.maximum(own.status, missed)), slope


def _beyond(failure: jax.Array, own: jax.Array) -> jax.Array:
    """Return a derivative's status, but leave a failure of the value to be reported as such."""
    is_own = (own.max() > Status.TOLERANCE_NOT_MET) | (own.max() == failure)
    return jnp.where(is_own, 0, failure)


def _push(moving: tuple[bool, ...], direction: jax.Array, problem: Problem) -> jax.Array:
    return _appended(problem, Pushed(problem.f, moving, direction))


def _pull(
    moving: tuple[bool, ...], count: int, cotangent: jax.Array, problem: Problem
) -> jax.Array:
    return _appended(problem, Pulled(problem.f, moving, cotangent, count))


def _appended(problem: Problem, joint: Pushed | Pulled) -> jax.Array:
    """Integrate the components that follow f's own."""
    outcome = integrate(replace(problem, f=joint))
    size = problem.f.size
    failure = _beyond(outcome.status.max(), outcome.status[:size])
    return checked_slope(problem, outcome.value[size:], failure, lax.stop_gradient(outcome.place))
