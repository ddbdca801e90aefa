"""What an adaptive method is asked, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.core.arrays import working_dtype
from jaxint.core.lanes import Lanes
from jaxint.core.status import Status
from jaxint.core.structure import footprint_of
from jaxint.quadrature.adaptive.integrands import STATIC, Integrand

ULPS = 16  # of the integral of |f|: no tolerance is tighter


class Tolerance(NamedTuple):
    """How accurate to be, and at what cost."""

    rtol: Any
    atol: Any
    grain: Any  # the relative rounding error of the integrand's values
    evals: Any

    def of(self, value: jax.Array, mass: Any) -> jax.Array:
        """Return the error allowed in an integral, given that of ``|f|``."""
        relative = jnp.maximum(self.rtol * jnp.abs(value), ULPS * self.grain * mass)
        return jnp.maximum(self.atol, relative)


class Outcome(NamedTuple):
    """The first four have a last axis of components."""

    value: jax.Array
    error: jax.Array
    status: jax.Array
    steepness: jax.Array  # about the largest jump met, as a share of the integral of |f|
    evals: jax.Array
    place: jax.Array  # of a failure

    def leading(self, count: int) -> "Outcome":
        """Return the outcome of the first components."""
        return Outcome._make([*(part[..., :count] for part in self[:4]), *self[4:]])

    def or_better(self, latest: "Outcome") -> "Outcome":
        """Return the latest pass's, unless both only missed the tolerance and it missed by more."""
        missed = (self.status == Status.TOLERANCE_NOT_MET) & (latest.status == self.status)
        keeps = missed & (self.error < latest.error)
        value, error = (jnp.where(keeps, self[i], latest[i]) for i in (0, 1))
        return latest._replace(value=value, error=error, evals=self.evals + latest.evals)


@dataclass(frozen=True)
class Method:
    """How to integrate over one kind of region."""

    name: str
    solve: Callable[["Problem"], Outcome]
    # The part of a derivative that comes from moving limits and jumps: (problem, which leaves of f
    # move, f's traits, their tangents, each limit's or None) -> (tangent, status, place).
    # A method has none if ``solve`` is made of others, and so can be differentiated as it is.
    boundary: Callable[..., tuple[jax.Array, jax.Array, jax.Array]] | None
    # For an integrand given by its log: roughly the log of each integral, and the places of peaks.
    climb: Callable[["Problem"], tuple[jax.Array, jax.Array]]
    has_many_limits: bool = False


@dataclass(frozen=True)
class Call:
    """The settings that shape a program."""

    caller: str
    method: Method
    throw: bool
    is_nested: bool  # inside another integrand, which decides whether a failure counts
    is_bounded: bool  # the limits are known to be finite
    minds_jumps: bool = False  # ``Outcome.steepness`` is wanted
    counts_waves: bool = False
    glance: int = 32  # nodes in the first look at a range
    scans: bool = True  # an integrand that looks like zero is searched more finely


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """The integral of ``f`` from ``low`` to ``high``."""

    f: Integrand
    low: Any
    high: Any
    points: Any
    tolerance: Tolerance
    call: Call = field(metadata=STATIC)

    @property
    def point(self) -> jax.ShapeDtypeStruct:
        """The shape of a point."""
        return jax.ShapeDtypeStruct(np.shape(self.low), working_dtype())

    @property
    def outcome(self) -> Outcome:
        """The shapes of the answer."""
        dtype, size, shaped = working_dtype(), (self.f.size,), jax.ShapeDtypeStruct
        real = shaped(size, dtype)
        return Outcome._make(
            [real, real, shaped(size, np.int32), real, shaped((), dtype), self.point]
        )

    def unsolved(self, is_invalid: Any) -> Outcome:
        """Return the outcome for an empty region, or for limits that make no sense."""
        blank = Outcome(*(jnp.zeros(x.shape, x.dtype) for x in self.outcome))
        return blank._replace(status=blank.status + is_invalid * np.int32(Status.INVALID_PARAMETER))

    @property
    def needs_mass(self) -> Any:
        """Whether an integrand that is zero at every node is a failure."""
        return (self.tolerance.atol == 0) & (not self.call.is_nested)


def point_footprint(problems: Lanes) -> int:
    """Return the size of the widest array that the integrand needs for one point."""
    problem = problems.first
    return max(footprint_of(problem.f, problem.point), problem.f.size, problems.own_size // 16)


def statuses(is_met: jax.Array, *causes: tuple[Any, Status]) -> jax.Array:
    """Return each component's status: the first cause that holds, or else whether it is met."""
    status = jnp.where(is_met, np.int32(Status.OK), np.int32(Status.TOLERANCE_NOT_MET))
    for holds, cause in reversed(causes):
        status = jnp.where(holds, np.int32(cause), status)
    return status
