"""A hashable key that is equal for two jaxprs only if they compute, and differentiate, alike.

A jaxpr's text will not do: it leaves out constants and custom derivative rules.
"""

import os
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

_JAX_LIBRARY = os.path.dirname(jax.__file__) + os.sep
_JITTED: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()

# How to tell apart the rules of two custom_jvp or custom_vjp calls.
RuleKey = Callable[[JaxprEqn], Hashable]
# Whether an equation's literal operand, by position, is an input of the compiled program.
Hoisted = Callable[[JaxprEqn | None, int, Literal], bool]


def bind(eqn: JaxprEqn, *operands: Any) -> list[Any]:
    """Evaluate one equation."""
    with eqn.ctx.manager:
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return result if eqn.primitive.multiple_results else [result]


def is_library_rule(eqn: JaxprEqn) -> bool:
    """Say whether this is one of JAX's own ``custom_jvp`` functions, such as ``logaddexp``."""
    if eqn.primitive.name != "custom_jvp_call":
        return False
    parts = eqn.params["call_jaxpr"].jaxpr, eqn.params["jvp_jaxpr_fun"]
    return all((part.debug_info.func_filename or "").startswith(_JAX_LIBRARY) for part in parts)


def fingerprint(jaxpr: Jaxpr, hoisted: Hoisted) -> tuple[Hashable, list[Literal]]:
    """Return the key, and in order the top-level literals that ``hoisted`` leaves out of it."""
    return _walk(jaxpr, _by_derivative, hoisted)


def _walk(jaxpr: Jaxpr, rule: RuleKey, hoisted: Hoisted | None = None) -> tuple[Hashable, Any]:
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    numbers = {var: number for number, var in enumerate(inputs)}
    literals = []

    def atom(eqn: JaxprEqn | None, position: int, var: Any) -> Hashable:
        if not isinstance(var, Literal):
            return numbers[var]
        if hoisted and hoisted(eqn, position, var):
            literals.append(var)
            return var.aval
        return var.aval, _by_value(var.val)

    key: list[Hashable] = [tuple(var.aval for var in inputs)]
    for eqn in jaxpr.eqns:
        operands = tuple([atom(eqn, position, var) for position, var in enumerate(eqn.invars)])
        key.append((eqn.primitive, operands, _parameters(eqn, rule)))
        for var in eqn.outvars:
            numbers[var] = len(numbers)
    key.extend(atom(None, position, var) for position, var in enumerate(jaxpr.outvars))
    return tuple(key), literals


def _parameters(eqn: JaxprEqn, rule: RuleKey) -> Hashable:
    name = eqn.primitive.name
    if name in ("custom_jvp_call", "custom_vjp_call"):
        key = _by_source if is_library_rule(eqn) else rule
        return _parameter(eqn.params["call_jaxpr"], rule), key(eqn)
    if name == "jit":
        # JAX hands back the same jaxpr, rules and all, for as long as it trusts the function.
        body = eqn.params["jaxpr"]
        if body not in _JITTED:
            _JITTED[body] = _Hashed(_parameter(body, _by_identity))
        return _JITTED[body]
    return tuple([_parameter(value, rule) for value in eqn.params.values()])


def _parameter(value: Any, rule: RuleKey) -> Hashable:
    if isinstance(value, ClosedJaxpr):
        return _walk(value.jaxpr, rule)[0], tuple(map(_by_value, value.consts))
    if isinstance(value, Jaxpr):
        return _walk(value, rule)[0]
    if isinstance(value, tuple):
        return tuple([_parameter(item, rule) for item in value])
    return value


def _by_value(value: Any) -> Hashable:
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    return np.asarray(value).tobytes()


def _by_identity(eqn: JaxprEqn) -> Hashable:
    return _Same(_rule(eqn))


def _by_source(eqn: JaxprEqn) -> Hashable:
    return _rule(eqn).debug_info.func_src_info


def _rule(eqn: JaxprEqn) -> Any:
    return eqn.params.get("jvp_jaxpr_fun") or eqn.params["bwd"]


def _by_derivative(eqn: JaxprEqn) -> Hashable:
    """Trace the rule: it may read numbers that the function itself does not."""
    avals = [var.aval for var in eqn.invars]
    fixed = eqn.params["num_consts"]

    def pullback(*operands: jax.Array) -> Any:
        def call(*free: jax.Array) -> list[jax.Array]:
            results = bind(eqn, *operands[:fixed], *free)
            return [result for result in results if jnp.issubdtype(result.dtype, jnp.inexact)]

        results, back = jax.vjp(call, *operands[fixed:])
        return back(results)

    try:
        return _parameter(jax.make_jaxpr(pullback)(*avals), _by_source)
    except Exception:  # A rule may refuse to run, which must not stop a call that needs none.
        return _by_identity(eqn)


class _Same:
    """A key that equals another only for the very same object, hashable or not."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.item is other.item


class _Hashed:
    """A large key that is hashed once."""

    def __init__(self, key: Hashable) -> None:
        self.key, self.hash = key, hash(key)

    def __hash__(self) -> int:
        return self.hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Hashed) and self.key == other.key
