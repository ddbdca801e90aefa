"""The working precision, and users' numbers turned into arrays of it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any


def working_dtype() -> np.dtype:
    """Return JAX's default float: float64 if ``jax_enable_x64`` is set, else float32."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def is_traced(tree: PyTree) -> bool:
    """Say whether any leaf is being traced by a JAX transformation."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def floats(value: Any, name: str) -> Any:
    """Convert a number, a list or an array to the working precision.

    Host values become NumPy arrays, which costs a plain call far less than a device array.
    """
    if isinstance(value, list | tuple) and is_traced(value):
        value = jnp.asarray(value)
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (np.floating, np.integer, np.bool_)):
        raise TypeError(f"jaxint: {name} must be a real number or array, but it is {value!r}.")
    return array if array.dtype == working_dtype() else array.astype(working_dtype())
