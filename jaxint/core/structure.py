"""What a function's jaxpr tells about it before it runs."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxint.core.arrays import PyTree
from jaxint.core.fingerprint import is_library_rule


class Trait(enum.Flag):
    """How a value may depend on the inputs of interest. Each is a possibility, not a proof."""

    NONE = 0
    VARIES = enum.auto()
    SATURATES = enum.auto()  # may round to a constant over a whole region
    KINKS = enum.auto()
    JUMPS = enum.auto()


_TRAITS = {
    name: trait
    for trait, names in {
        Trait.SATURATES: "exp exp2 expm1 logistic tanh erf erfc pow igamma igammac "
        "regularized_incomplete_beta",
        Trait.KINKS: "abs max min clamp reduce_max reduce_min cummax cummin reduce_window_max "
        "reduce_window_min scatter-max scatter-min",
        Trait.JUMPS: "lt le gt ge lt_to le_to floor ceil round sign rem atan2 argmax argmin sort "
        "top_k approx_top_k bitcast_convert_type random_bits pure_callback ffi_call "
        "jaxint_block_sum",
    }.items()
    for name in names.split()
}


def traits(function: Callable[..., PyTree], args: PyTree, chosen: Sequence[bool]) -> list[Trait]:
    """Return how each leaf of ``function(*args)`` depends on the chosen leaves of ``args``."""
    jaxpr = jax.make_jaxpr(lambda *args: function(*args))(*args).jaxpr
    return _propagate(jaxpr, [Trait.VARIES if is_chosen else Trait.NONE for is_chosen in chosen])


def _propagate(jaxpr: Jaxpr, inputs: Sequence[Trait]) -> list[Trait]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> Trait:
        return Trait.NONE if isinstance(var, Literal) else known.get(var, Trait.NONE)

    for eqn in jaxpr.eqns:
        operands = [read(var) for var in eqn.invars]
        if not any(operands):
            continue
        if eqn.primitive.name == "jit":
            results = _propagate(eqn.params["jaxpr"].jaxpr, operands)
        else:
            results = [_through(eqn, _union(operands))] * len(eqn.outvars)
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _through(eqn: JaxprEqn, incoming: Trait) -> Trait:
    name = eqn.primitive.name
    own = _TRAITS.get(name, Trait.NONE)
    if name == "convert_element_type" and eqn.outvars[0].aval.dtype.kind in "biu":
        own = Trait.JUMPS
    if name in ("eq", "ne") and Trait.KINKS in incoming and eqn.invars[0] is not eqn.invars[1]:
        own = Trait.JUMPS  # as in x == max(x); otherwise floats are almost never equal
    for inner in jaxprs_in_params(eqn.params):
        own |= _union(_propagate(inner, [incoming] * len(inner.invars)))
    if is_library_rule(eqn) and Trait.JUMPS in own:
        own = own & ~Trait.JUMPS | Trait.KINKS  # JAX's special functions join their pieces
    return incoming | own


def _union(items: Sequence[Trait]) -> Trait:
    result = Trait.NONE
    for item in items:
        result |= item
    return result


def footprint(jaxpr: Jaxpr, varying: Sequence[bool] | None = None) -> int:
    """Return the size of the widest array computed from the varying inputs (by default, all)."""
    varying = [True] * len(jaxpr.invars) if varying is None else varying
    live = {var for var, varies in zip(jaxpr.invars, varying, strict=True) if varies}
    widest = 1
    for eqn in jaxpr.eqns:
        operands = [not isinstance(var, Literal) and var in live for var in eqn.invars]
        if not any(operands):
            continue
        live.update(eqn.outvars)
        sizes = [math.prod(getattr(var.aval, "shape", ())) for var in eqn.outvars]
        for inner in jaxprs_in_params(eqn.params):
            sizes.append(footprint(inner, operands if len(inner.invars) == len(operands) else None))
        widest = max([widest, *sizes])
    return widest


def footprint_of(function: Callable[..., PyTree], *point: PyTree) -> int:
    """Return the size of the widest array that ``function`` computes from one point."""
    return footprint(jax.make_jaxpr(lambda *point: function(*point))(*point).jaxpr)
