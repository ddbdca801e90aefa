"""The discrete choices that a function makes at a point, and the values that decide them."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxint.core.fingerprint import bind
from jaxint.core.structure import interpret

_COMPARISONS = {"lt", "le", "gt", "ge", "max", "min", "clamp"}
_BY_SIGN = {"abs": 0, "sign": 0, "atan2": 0, "square": 0, "integer_pow": 0, "div": 1}
_STAIRS = {"floor", "ceil", "round", "convert_element_type"}
_BRANCH_CUTS = {"log", "log1p", "sqrt", "rsqrt", "pow"}


class Switches(NamedTuple):
    """A jump of the function changes one of ``states``, and follows a contour of its level."""

    states: jax.Array
    levels: jax.Array
    sizes: jax.Array  # of what a level is computed from, which sets its rounding error


class _Varying(NamedTuple):
    value: Any


def find_switches(f: Callable[[Any], Any], x: jax.Array) -> Switches:
    """Return the switches that depend on x, but for those inside loops and branches."""
    found: list[list[Any]] = [[np.zeros(0, x.dtype)] * 3]

    def apply(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        varies = [isinstance(each, _Varying) for each in operands]
        plain = [each.value if v else each for each, v in zip(operands, varies, strict=True)]
        results = bind(eqn, *plain)
        if not any(varies):
            return results
        for switch in _decided(eqn, plain, varies, results):
            parts = jnp.broadcast_arrays(*switch, jnp.abs(plain[0]))
            found.append([jnp.ravel(part).astype(x.dtype) for part in parts])
        return [_Varying(result) for result in results]

    interpret(f, x, _Varying(x), apply)
    return Switches(*map(jnp.concatenate, zip(*found, strict=True)))


def _side(level: jax.Array) -> jax.Array:
    """A tie is a state of its own: operations and their derivatives break it in different ways."""
    return jnp.where(level > 0, 1, jnp.where(level < 0, -1, 0))


def _decided(eqn: JaxprEqn, operands: list[Any], varies: list[bool], results: Any) -> list[Any]:
    name, first = eqn.primitive.name, operands[0]
    if jnp.iscomplexobj(first):
        return [(_side(first.imag), first.imag)] if name in _BRANCH_CUTS and varies[0] else []
    if not jnp.issubdtype(eqn.invars[0].aval.dtype, jnp.floating):
        return []
    if name in _COMPARISONS:
        pairs = pairwise(operands)
        return [(results[0] if len(name) == 2 else _side(x - y), x - y) for x, y in pairs]
    if name in _BY_SIGN and varies[_BY_SIGN[name]]:
        return [(_side(operands[_BY_SIGN[name]]), operands[_BY_SIGN[name]])]
    if name in ("mul", "dot_general") and eqn.invars[0] is eqn.invars[1]:
        return [(_side(first), first)]
    if name == "rem":
        return [(jnp.round((first - results[0]) / operands[1]), first / operands[1])]
    if name in _STAIRS and (name != "convert_element_type" or results[0].dtype.kind in "iu"):
        return [(results[0], first)]
    return []
