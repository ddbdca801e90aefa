"""A linear map whose transpose is computed by a routine of its own.

``custom_vjp`` would forbid forward mode, and JAX cannot transpose an adaptive loop.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxint.core.arrays import PyTree
from jaxint.core.derivatives import restrict

Map = Callable[..., jax.Array]  # of the vector, and then the arrays that it is not linear in


@dataclass(frozen=True)
class _Pair:
    forward: Map
    backward: Map
    shape: tuple[int, ...]  # of the forward result


_linear = Primitive("jaxint_linear")


def linear_map(
    forward: Map, backward: Map, vector: jax.Array, fixed: PyTree, shape: tuple[int, ...]
) -> jax.Array:
    """Return ``forward(vector, fixed)``, whose transpose is ``backward(cotangent, fixed)``.

    Both must be differentiable, and close over no tracer.
    """
    leaves, structure = jax.tree.flatten(fixed)

    def flat(function: Map) -> Map:
        return lambda vector, *leaves: function(vector, jax.tree.unflatten(structure, leaves))

    return _linear.bind(vector, *leaves, pair=_Pair(flat(forward), flat(backward), shape))


def _run(*operands: Any, pair: _Pair) -> jax.Array:
    return pair.forward(*operands)


def _jvp(primals: Any, tangents: Any, pair: _Pair) -> tuple[jax.Array, jax.Array]:
    slope = jnp.zeros(pair.shape, primals[0].dtype)
    if not isinstance(tangents[0], ad.Zero):
        slope += _linear.bind(tangents[0], *primals[1:], pair=pair)
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents[1:]]
    if any(moving):
        forward, free = restrict(
            lambda fixed: pair.forward(primals[0], *fixed), primals[1:], moving
        )
        directions = [t for t, moves in zip(tangents[1:], moving, strict=True) if moves]
        slope += jax.jvp(forward, (free,), (directions,))[1]
    return _linear.bind(*primals, pair=pair), slope


def _transpose(cotangent: Any, vector: Any, *fixed: Any, pair: _Pair) -> list[Any]:
    flipped = _Pair(pair.backward, pair.forward, vector.aval.shape)
    return [
        _linear.bind(ad.instantiate_zeros(cotangent), *fixed, pair=flipped),
        *[None] * len(fixed),
    ]


def _batch(operands: Any, dims: Any, pair: _Pair) -> tuple[jax.Array, int]:
    lanes = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
    vector = batching.bdim_at_front(operands[0], dims[0], lanes)
    forward, backward = (jax.vmap(each, (0, *dims[1:])) for each in (pair.forward, pair.backward))
    return _linear.bind(
        vector, *operands[1:], pair=_Pair(forward, backward, (lanes, *pair.shape))
    ), 0


_linear.def_impl(_run)
_linear.def_abstract_eval(lambda vector, *_, pair: jax.core.ShapedArray(pair.shape, vector.dtype))
ad.primitive_jvps[_linear] = _jvp
ad.primitive_transposes[_linear] = _transpose
batching.primitive_batchers[_linear] = _batch
mlir.register_lowering(_linear, mlir.lower_fun(_run, multiple_results=False))
