"""Whole small problems, with their loops and matrix products, mapped over a last axis."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxint.core.arrays import stored
from jaxint.core.vectorize import Interpreter, spread_over

_FAN = 8
_LONG = 1024


class LanesLast(Interpreter):
    """Runs a jaxpr that will not be differentiated on ``width`` lanes."""

    def __init__(self, width: int) -> None:
        super().__init__((width,), differentiable=False, inlines=True)

    def evaluate(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        has_lanes = any(
            jnp.ndim(x) > v.aval.ndim for x, v in zip(operands, eqn.invars, strict=True)
        )
        if has_lanes and eqn.primitive.name == "while":
            return self.loop(eqn, operands)
        if has_lanes and eqn.primitive.name == "reduce_sum" and operands[0].dtype.kind == "f":
            axes = tuple(eqn.params["axes"])
            return [_total(jnp.moveaxis(operands[0], axes, range(len(axes))), len(axes))]
        return super().evaluate(eqn, operands)

    def loop(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        """Step every lane until the last has finished; those that have keep their state."""
        first, options = eqn.params["cond_nconsts"], eqn.params
        second = first + options["body_nconsts"]
        test, shapes = options["cond_jaxpr"], [var.aval.shape for var in eqn.outvars]

        def full(state: Sequence[Any]) -> list[Any]:
            return [spread_over(x, s, self.batch) for x, s in zip(state, shapes, strict=True)]

        def goes_on(state: list[Any]) -> Any:
            (flags,) = self.run(test, [*operands[:first], *state])
            return spread_over(flags, test.out_avals[0].shape, self.batch)

        def step(old: list[Any]) -> list[Any]:
            new, flags = (
                self.run(options["body_jaxpr"], [*operands[first:second], *old]),
                goes_on(old),
            )
            axes = tuple(range(flags.ndim - 1))
            return [
                lax.select(lax.broadcast_in_dim(flags, x.shape, (*axes, x.ndim - 1)), x, y)
                for x, y in zip(full(new), old, strict=True)
            ]

        return lax.while_loop(lambda state: goes_on(state).any(), step, full(operands[second:]))

    def product(self, eqn: JaxprEqn, operands: list[Any], batched: list[bool]) -> Any:
        """Multiply and add up, lane by lane: a library would take the lanes one at a time."""
        result = eqn.outvars[0].aval
        if any(var.aval.dtype != result.dtype for var in eqn.invars) or result.dtype.kind != "f":
            return None
        summed, shared = eqn.params["dimension_numbers"]
        if not all(batched) and not shared[0]:
            own = batched.index(True)
            if eqn.invars[1 - own].aval.size > 64:
                return super().product(eqn, operands, batched)
        lengths = tuple(eqn.invars[0].aval.shape[axis] for axis in summed[0])
        shape, place, factors = (*lengths, *result.shape, *self.batch), len(shared[0]), []
        for x, var, inner, common in zip(operands, eqn.invars, summed, shared, strict=True):
            free = [axis for axis in range(var.aval.ndim) if axis not in (*inner, *common)]
            x = spread_over(x, var.aval.shape, self.batch)
            x = lax.transpose(x, (*inner, *common, *free, var.aval.ndim))
            start = len(lengths) + place
            axes = (*range(len(inner) + len(common)), *range(start, start + len(free)))
            factors.append(lax.broadcast_in_dim(x, shape, (*axes, len(shape) - 1)))
            place += len(free)
        return _total(lax.mul(*factors), len(lengths))


def _total(terms: Any, rank: int) -> Any:
    """Add up over the first ``rank`` axes, a few slices at a time: XLA's own sum is far slower."""
    terms = terms.reshape(math.prod(terms.shape[:rank]), *terms.shape[rank:])
    if not 0 < len(terms) <= _LONG:
        return terms.sum(0)
    spare = []
    while len(terms) > _FAN:
        fan = min(range(_FAN, 2, -1), key=lambda fan: len(terms) % fan)
        size = len(terms) // fan
        spare += [terms[i] for i in range(fan * size, len(terms))]
        terms = stored(functools.reduce(lax.add, [terms[i * size :][:size] for i in range(fan)]))
    return functools.reduce(lax.add, [*(terms[i] for i in range(len(terms))), *spare])
