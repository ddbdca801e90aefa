"""The mode of a model and its curvature: by the shortcut if that will do, and else with care."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.approximation.faults import Fault, diagnose, is_plain
from jaxint.approximation.mode import LogDensity, Quadratic, find_mode
from jaxint.approximation.model import Model, prepared
from jaxint.approximation.shortcut import Summit, shortcut
from jaxint.core.arrays import dot, is_traced, working_dtype
from jaxint.core.batching import block_budget, in_chunks
from jaxint.core.compiling import Effort, compiled
from jaxint.core.lanes import Lanes, escalate, pooled
from jaxint.core.lanewise import lanewise
from jaxint.core.status import Status, flag
from jaxint.core.triangular import inverse_root

_HARD_LANES = 64  # how many to search again at a time


class Peak(NamedTuple):
    """The end of a search."""

    point: jax.Array
    value: jax.Array
    factor: jax.Array  # the upper triangular square root of the covariance
    rounding: jax.Array  # its effect on the log evidence
    decrement: jax.Array  # the squared distance that is left to the mode, in standard deviations
    steps: jax.Array
    fault: jax.Array
    culprit: jax.Array  # the coordinate at fault

    @property
    def status(self) -> jax.Array:
        """Whether there is a Laplace approximation here."""
        is_lost = self.fault == Fault.LOST
        return jnp.maximum(flag(self.fault > 0, Status.NO_MODE), flag(is_lost, Status.NOT_FINITE))


def peak_like(size: int) -> Peak:
    """Return the shapes and dtypes of a peak."""
    real = partial(jax.ShapeDtypeStruct, dtype=working_dtype())
    integer: Any = jax.ShapeDtypeStruct((), np.int32)
    shapes: list[Any] = [real((size,)), real(()), real((size, size)), real(()), real(())]
    return Peak(*shapes, *[integer] * 3)


def _peak(top: Summit | Quadratic, factor: jax.Array, condition: jax.Array, *codes: Any) -> Peak:
    """Record the end of either search; ``codes`` are the steps, the fault and the culprit."""
    rounding = 2 * np.finfo(factor.dtype).eps * (jnp.abs(top.value) + condition) + top.decrement
    return Peak(top.point, top.value, factor, rounding, top.decrement, *map(jnp.int32, codes))


def quick_peak(density: LogDensity, start: jax.Array) -> Peak:
    """Take the shortcut from an unconstrained start."""
    density, footprint = prepared(density, start)
    top, is_steady, steps = shortcut(density, start, footprint)
    fault = jnp.where(is_plain(density, top, is_steady, footprint), Fault.NONE, Fault.UNSETTLED)
    return _peak(top, top.factor, top.condition, steps, fault, 0)


def _careful_peak(model: Model, start: jax.Array, optimizer: Any = None) -> Peak:
    start = model.space.unconstrain(start)[0]
    density, footprint = prepared(model, start)
    top, steps = find_mode(density, start, footprint, optimizer)
    fault, culprit = diagnose(density, start, top, footprint)
    scaled = top.inverse_factor * top.units[None]
    factor, pivots = inverse_root(dot(scaled.T, scaled))
    is_flat = (fault == Fault.NONE) & ~jnp.all(pivots > 0)
    fault = jnp.where(is_flat, np.int32(Fault.LEVEL), fault)
    culprit = jnp.where(is_flat, jnp.argmax(jnp.abs(top.axes[:, 0]) / top.units), culprit)
    factor, steps = top.units[:, None] * factor, steps + 8 * len(start)
    return _peak(top, factor, jnp.sum(1 / top.stiffness), steps, fault, culprit)


def _from_natural(model: Model, start: jax.Array) -> Peak:
    return quick_peak(model, model.space.unconstrain(start)[0])


@compiled(effort=Effort.SOME)
def _first_try(model: Model, start: jax.Array) -> Peak:
    return lanewise(_from_natural, (model, start), peak_like(model.space.size))


def _width(model: Model) -> int:
    return model.footprint() * model.space.size


@compiled(effort=Effort.SOME)
def _second_try(problems: Lanes, peaks: Peak) -> Peak:
    def again(ids: jax.Array, *_: Any) -> Peak:
        return problems.map(lambda problem: _careful_peak(*problem), ids)

    width = min(max(block_budget() // _width(problems.first[0]), 1), _HARD_LANES)
    return problems.redo(again, peaks.fault > 0, peaks, width)


def _mend(lanes: Lanes) -> Peak:
    peaks = Peak(*lanes.select(lambda x: x[1]).leaves)
    return escalate(peaks.fault > 0, _second_try, lanes.select(lambda x: x[0]), peaks)


@compiled(2, effort=Effort.SOME)
def _with_optimizer(model: Model, start: jax.Array, optimizer: Any) -> Peak:
    return in_chunks(partial(_careful_peak, optimizer=optimizer), _width(model))(model, start)


def locate(model: Model, start: jax.Array, optimizer: Any = None) -> Peak:
    """Climb from a flat start on the natural scale. The result carries no gradient."""
    if is_traced((model, start)):
        model, start = lax.stop_gradient((model, start))
    if optimizer is not None:
        return _with_optimizer(model, start, optimizer)
    peak = _first_try(model, start)
    if not is_traced(peak.fault) and not peak.fault:
        return peak
    return pooled(_mend, ((model, start), peak), peak)
