"""Two kinds of sum that ``jnp.sum`` does not offer."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Compensated:
    """A running sum that keeps what rounding drops (Knuth's two-sum)."""

    rounded: jax.Array
    lost: jax.Array

    @classmethod
    def zeros(cls, shape: tuple[int, ...], dtype: Any) -> "Compensated":
        """Return an empty sum."""
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    @property
    def value(self) -> jax.Array:
        """The sum; an infinite one stays infinite."""
        return jnp.where(jnp.isinf(self.rounded), self.rounded, self.rounded + self.lost)

    def plus(self, term: jax.Array) -> "Compensated":
        """Add a term, and with it what was lost before, so that the loss never builds up."""
        term = term + jnp.where(jnp.isfinite(self.lost), self.lost, 0)
        total = self.rounded + term
        taken = total - self.rounded
        return Compensated(total, (self.rounded - (total - taken)) + (term - taken))

    def times(self, factor: jax.Array) -> "Compensated":
        """Scale the sum."""
        return Compensated(self.rounded * factor, self.lost * factor)


SHORT_SUM = 16
_short_sum = Primitive("jaxint_short_sum")


def short_sum(terms: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Sum up to ``SHORT_SUM`` terms inside the loop that computes them.

    On a CPU, XLA hands any sum that it recognises to a library, which first writes every term to
    memory. For a sum over a few coordinates that costs several times the whole integrand.
    """
    return _short_sum.bind(terms, axes=axes)


def _kept(rank: int, axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis in range(rank) if axis not in axes)


def _abstract(terms: Any, axes: tuple[int, ...]) -> Any:
    return jax.make_jaxpr(lambda terms: lax.reduce_sum(terms, axes))(terms).out_avals[0]


def _unrecognised(terms: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return lax.reduce(terms, np.zeros((), terms.dtype), lambda a, b: a - (-b), axes)


def _transpose(cotangent: Any, terms: Any, axes: tuple[int, ...]) -> list[jax.Array]:
    shape = terms.aval.shape
    return [lax.broadcast_in_dim(cotangent, shape, _kept(len(shape), axes))]


def _batch(operands: Any, dims: Any, axes: tuple[int, ...]) -> tuple[jax.Array, int]:
    (terms,), (dim,) = operands, dims
    axes = tuple(axis + (axis >= dim) for axis in axes)
    return short_sum(terms, axes), _kept(terms.ndim, axes).index(dim)


_short_sum.def_impl(lax.reduce_sum)
_short_sum.def_abstract_eval(_abstract)
ad.deflinear2(_short_sum, _transpose)
batching.primitive_batchers[_short_sum] = _batch
mlir.register_lowering(_short_sum, mlir.lower_fun(lax.reduce_sum, multiple_results=False))
mlir.register_lowering(_short_sum, mlir.lower_fun(_unrecognised, False), platform="cpu")
