"""Derivatives that are computed apart from the value they belong to."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxint.core.arrays import PyTree


def restrict(
    function: Callable[[PyTree], PyTree], args: PyTree, moving: list[bool]
) -> tuple[Callable[[list[Any]], PyTree], list[Any]]:
    """Return ``function`` as a function of the moving leaves of ``args``, and those leaves."""
    leaves, structure = jax.tree.flatten(args)

    def restricted(free: list[Any]) -> PyTree:
        supply = iter(free)
        merged = [next(supply) if m else leaf for leaf, m in zip(leaves, moving, strict=True)]
        return function(jax.tree.unflatten(structure, merged))

    return restricted, [leaf for leaf, m in zip(leaves, moving, strict=True) if m]


def perturbed(tangents: PyTree) -> list[bool]:
    """Say which leaves a ``custom_jvp`` rule with symbolic zeros is being asked about."""
    return [
        not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
        for tangent in jax.tree.leaves(tangents)
    ]


def with_derivatives(value: PyTree, formula: Callable[[PyTree], PyTree], args: PyTree) -> PyTree:
    """Return ``value``, with the derivatives of ``formula(args)`` to every order.

    The formula is traced only if something is differentiated. It must close over no tracer.
    """
    return _with_derivatives(formula, lax.stop_gradient(value), args)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_derivatives(formula: Callable[[PyTree], PyTree], value: PyTree, args: PyTree) -> PyTree:
    return value


@partial(_with_derivatives.defjvp, symbolic_zeros=True)
def _with_derivatives_jvp(formula: Any, primals: Any, tangents: Any) -> tuple[PyTree, PyTree]:
    value, args = primals
    moving = perturbed(tangents[1])
    restricted, free = restrict(formula, args, moving)
    directions = [t for t, m in zip(jax.tree.leaves(tangents[1]), moving, strict=True) if m]
    return _with_derivatives(formula, value, args), jax.jvp(restricted, (free,), (directions,))[1]


# Given the arguments, which of their leaves move and the derivative's order, returns one or NaN.
Inspector = Callable[[PyTree, list[bool], int], jax.Array]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def inspected(inspector: Inspector, order: int, args: PyTree) -> PyTree:
    """Return ``args``; each derivative taken through them is multiplied by the inspector's word.

    The inspector must close over no tracer. Start with ``order=1``.
    """
    return args


@partial(inspected.defjvp, symbolic_zeros=True)
def _inspected_jvp(inspector: Inspector, order: int, primals: Any, tangents: Any) -> Any:
    (args,), moving = primals, perturbed(tangents)
    factor = inspector(lax.stop_gradient(args), moving, order)
    leaves, structure = jax.tree.flatten(tangents[0])
    scaled = [t * factor.astype(t.dtype) if m else t for t, m in zip(leaves, moving, strict=True)]
    return inspected(inspector, order + 1, args), jax.tree.unflatten(structure, scaled)
