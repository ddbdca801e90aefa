"""A function, less the work that does not depend on its argument.

XLA leaves such work inside a loop: a kernel matrix would be factorised again at every step.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxint.core.fingerprint import bind
from jaxint.core.logistic import is_logaddexp, logaddexp
from jaxint.core.structure import interpret


class _Slot:
    """A value that is supplied or computed when the function is called."""


def _logaddexp(x: Any, y: Any) -> list[jax.Array]:
    return [logaddexp(x, y)]


def hoisted(function: Callable[[jax.Array], jax.Array], point: jax.Array) -> jax.tree_util.Partial:
    """Do now all that ``function`` does without its one array, which is shaped as ``point``.

    Returns the rest of it: a pytree whose leaves are the traced values that it reads.
    """
    argument = _Slot()
    steps: list[tuple[Callable[..., list[Any]], list[Any], list[_Slot]]] = []
    held: dict[int, tuple[_Slot, Any]] = {}

    def refer(value: Any) -> Any:
        is_held = isinstance(value, jax.core.Tracer)
        return held.setdefault(id(value), (_Slot(), value))[0] if is_held else value

    def apply(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if not any(isinstance(operand, _Slot) for operand in operands):
            return bind(eqn, *operands)
        operation = _logaddexp if is_logaddexp(eqn) else partial(bind, eqn)
        steps.append((operation, list(map(refer, operands)), [_Slot() for _ in eqn.outvars]))
        return steps[-1][2]

    result = refer(*interpret(function, point, argument, apply, keeps_rules=True))
    slots = [slot for slot, _ in held.values()]

    def rest(leaves: list[Any], point: jax.Array) -> jax.Array:
        values = dict(zip([*slots, argument], [*leaves, point], strict=True))

        def read(item: Any) -> Any:
            return values[item] if isinstance(item, _Slot) else item

        for operation, operands, results in steps:
            values.update(zip(results, operation(*map(read, operands)), strict=True))
        return jnp.asarray(read(result))

    return jax.tree_util.Partial(rest, [value for _, value in held.values()])
