"""What a function's jaxpr tells about it before it runs."""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxint.core.arrays import PyTree
from jaxint.core.fingerprint import is_library_rule


class Trait(enum.Flag):
    """How a value may depend on the inputs. Each is a possibility, not a proof.

    An operation adds its own trait only to a value that both moves and is random.
    """

    NONE = 0
    MOVES = enum.auto()
    RANDOM = enum.auto()
    VARIES = MOVES | RANDOM
    VANISHES = enum.auto()  # may touch zero, as a size or a square does
    SATURATES = enum.auto()  # may round to a constant over a whole region
    KINKS = enum.auto()
    JUMPS = enum.auto()
    POLES = enum.auto()  # a quotient, which may pass through infinity
    SOARS = enum.auto()  # one whose pole moves, and that has only been scaled or shifted since
    FAILS = enum.auto()  # turns to NaN past an edge, as a log does
    HIDDEN = enum.auto()  # a kink or a jump inside a loop, a branch, a sort or the like
    POSITIVE = enum.auto()  # is sure to be
    SLIDES = enum.auto()  # changes smoothly along a path through the draws
    LEAPS = enum.auto()  # may change by a step along one
    BITS = enum.auto()  # a key, or the random bits from one
    STUCK = enum.auto()  # a continuous variate that no path can change


_TRAITS = {
    name: trait
    for trait, names in {
        Trait.SATURATES: "exp exp2 expm1 logistic tanh erf erfc pow igamma igammac "
        "regularized_incomplete_beta",
        Trait.KINKS: "abs max min clamp reduce_max reduce_min cummax cummin reduce_window_max "
        "reduce_window_min scatter-max scatter-min",
        Trait.JUMPS: "lt le gt ge lt_to le_to floor ceil round sign rem atan2 argmax argmin sort "
        "top_k approx_top_k bitcast_convert_type random_bits pure_callback ffi_call "
        "jaxint_block_sum jaxint_linear",
    }.items()
    for name in names.split()
}


_KEEP_ZEROS = {"mul", "sqrt", "reduce_sum", "convert_element_type", "broadcast_in_dim", "reshape"}
_IN_THE_OPEN = {"abs", "max", "min", "clamp", "lt", "le", "gt", "ge", "floor", "ceil", "round"}
_IN_THE_OPEN |= {"sign", "rem", "atan2"}
_ORDERINGS = {"lt", "le", "gt", "ge", "eq", "ne", "max", "min", "reduce_max", "reduce_min"}
_KEEP_POLES = {"mul", "div", "add", "sub", "neg", "convert_element_type", "broadcast_in_dim"}
_CAPS = {"tanh", "erf", "erfc", "logistic", "clamp", "max", "min"}  # they make a jump of a pole
_POLES = {"log": 0, "rsqrt": 0, "pow": 0, "div": 1}  # the operand that must not vanish


def traits(function: Callable[..., PyTree], args: PyTree, inputs: Sequence[Trait]) -> list[Trait]:
    """Return the traits of each leaf of ``function(*args)``, given those of the arguments'."""
    return _propagate(jax.make_jaxpr(lambda *args: function(*args))(*args).jaxpr, inputs)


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
            results = [through(eqn, operands)] * len(eqn.outvars)
        known.update(zip(eqn.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def own_traits(eqn: JaxprEqn) -> Trait:
    """Return what one operation may do to operands that vary."""
    return through(eqn, [Trait.VARIES] * len(eqn.invars))


def through(eqn: JaxprEqn, operands: list[Trait]) -> Trait:
    """Return the traits of an operation's results."""
    name, incoming = eqn.primitive.name, union(operands)
    if name == "stop_gradient":
        return incoming & ~Trait.MOVES
    if name not in _KEEP_ZEROS:
        incoming &= ~Trait.VANISHES
    is_capped = name in _CAPS and Trait.SOARS in incoming
    if name not in _KEEP_POLES:
        incoming &= ~Trait.SOARS
    if Trait.VARIES not in incoming:
        return incoming
    if name in _ORDERINGS and eqn.invars[0].aval.dtype.kind in "biu":
        return incoming  # any jump was noted when the integer was made
    own = _TRAITS.get(name, Trait.NONE)
    if name == "jaxint_pooled" and eqn.params["job"].may_jump:
        own = Trait.JUMPS
    if own & (Trait.KINKS | Trait.JUMPS) and name not in _IN_THE_OPEN:
        own |= Trait.HIDDEN
    if name == "div" and Trait.RANDOM in operands[1]:
        own |= Trait.POLES
    if (name == "div" and Trait.VARIES in operands[1]) or (
        name == "integer_pow" and eqn.params["y"] < 0
    ):
        own |= Trait.POLES | Trait.SOARS
    if is_capped or (name == "atan" and Trait.POLES in incoming):
        own |= Trait.JUMPS
    if name in ("sqrt", "cbrt", "pow") and Trait.VANISHES in operands[0]:
        own |= Trait.KINKS
    is_square = name in ("mul", "dot_general") and eqn.invars[0] is eqn.invars[1]
    if is_square or name in ("abs", "square", "integer_pow"):
        own |= Trait.VANISHES
    pole = 0 if name == "integer_pow" and eqn.params["y"] < 0 else _POLES.get(name)
    if pole is not None and Trait.VANISHES in operands[pole]:
        own |= Trait.JUMPS
    if name in ("log", "log1p", "sqrt", "rsqrt", "pow") and eqn.invars[0].aval.dtype.kind == "c":
        own |= Trait.JUMPS  # across the branch cut
    if name == "convert_element_type" and eqn.outvars[0].aval.dtype.kind in "biu":
        own = Trait.JUMPS
    if name in ("eq", "ne") and Trait.KINKS in incoming and eqn.invars[0] is not eqn.invars[1]:
        own = Trait.JUMPS  # as in x == max(x); otherwise floats are almost never equal
    for inner in jaxprs_in_params(eqn.params):
        own |= union(_propagate(inner, [incoming] * len(inner.invars)))
        if own & (Trait.KINKS | Trait.JUMPS) and not is_library_rule(eqn):
            own |= Trait.HIDDEN
    if is_library_rule(eqn) and Trait.JUMPS in own:
        own = own & ~Trait.JUMPS | Trait.KINKS  # JAX's special functions join their pieces
    return incoming | own


def union(items: Sequence[Trait]) -> Trait:
    """Return the traits that any of the items has."""
    result = Trait.NONE
    for item in items:
        result |= item
    return result


def interpret(
    function: Callable[[Any], PyTree],
    point: Any,
    stand_in: Any,
    apply: Callable[[JaxprEqn, list[Any]], Sequence[Any]],
    keeps_rules: bool = False,
) -> list[Any]:
    """Pass each operation of a function of one array to ``apply``, which returns its results.

    The array is replaced by ``stand_in``. Calls of ``jit`` are opened, and unless ``keeps_rules``,
    so are JAX's own functions that have a derivative rule. Returns the leaves of the result.
    """

    def run(closed: ClosedJaxpr, inputs: Sequence[Any]) -> list[Any]:
        variables = [*closed.jaxpr.constvars, *closed.jaxpr.invars]
        values = dict(zip(variables, [*closed.consts, *inputs], strict=True))

        def read(var: Any) -> Any:
            return var.val if isinstance(var, Literal) else values[var]

        for eqn in closed.jaxpr.eqns:
            operands = [read(var) for var in eqn.invars]
            if eqn.primitive.name == "jit" or (is_library_rule(eqn) and not keeps_rules):
                results: Sequence[Any] = run(
                    eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], operands
                )
            else:
                results = apply(eqn, operands)
            values.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in closed.jaxpr.outvars]

    return run(jax.make_jaxpr(lambda point: function(point))(point), [stand_in])


def uses(jaxpr: Jaxpr, primitive: str) -> bool:
    """Say whether a primitive appears at any depth."""
    return any(
        eqn.primitive.name == primitive
        or any(uses(inner, primitive) for inner in jaxprs_in_params(eqn.params))
        for eqn in jaxpr.eqns
    )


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
