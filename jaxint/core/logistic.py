"""``logaddexp``, with derivatives of every order from one exponential.

It is most of the work in a logistic model, as ``softplus`` or ``log_sigmoid``. JAX's own rule takes
three exponentials and a logarithm for the first derivative, and loses the second to cancellation.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from jaxint.core.fingerprint import is_library_rule


def is_logaddexp(eqn: JaxprEqn) -> bool:
    """Say whether this is JAX's ``logaddexp`` of real numbers, or the one below."""
    if eqn.primitive.name != "custom_jvp_call" or len(eqn.invars) != 2:
        return False
    source = eqn.params["call_jaxpr"].jaxpr.debug_info
    is_known = is_library_rule(eqn) or source.func_filename == __file__
    return is_known and source.func_name == "logaddexp" and eqn.outvars[0].aval.dtype.kind == "f"


def _gap(x: jax.Array, y: jax.Array) -> jax.Array:
    most = jnp.finfo(y.dtype).max  # both may be the same infinity
    return x - jnp.clip(y, -most, most)


@jax.custom_jvp
def logaddexp(x: jax.Array, y: jax.Array) -> jax.Array:
    """Return ``log(exp(x) + exp(y))``."""
    return jnp.maximum(x, y) + jnp.log1p(jnp.exp(-jnp.abs(_gap(x, y))))


@partial(logaddexp.defjvp, symbolic_zeros=True)
def _logaddexp_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    pairs = zip(_shares(_gap(*primals)), tangents, strict=True)
    terms = [share * way for share, way in pairs if not isinstance(way, SymbolicZero)]
    return logaddexp(*primals), sum(terms[1:], terms[0])


@jax.custom_jvp
def _shares(gap: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the sigmoids of ``gap`` and of ``-gap``."""
    small = jnp.exp(-jnp.abs(gap))
    large = 1 / (1 + small)
    return jnp.where(gap > 0, large, small * large), jnp.where(gap > 0, small * large, large)


@_shares.defjvp
def _shares_jvp(primals: Any, tangents: Any) -> Any:
    first, second = _shares(*primals)
    slope = first * second * tangents[0]
    return (first, second), (slope, -slope)
