"""Keys, and random bits turned into floats."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import working_dtype


def as_key(key: Any) -> jax.Array:
    """Return a typed PRNG key from either kind of key."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) and key.shape == ():
        return key
    if dtype == np.uint32 and key.ndim == 1:
        return jax.random.wrap_key_data(key)
    raise TypeError(
        f"jaxint: the first argument must be one PRNG key, but it is {key!r}. "
        "Pass jax.random.key(0), and use jax.vmap for many keys."
    )


def signed_tails(high: jax.Array, low: jax.Array) -> jax.Array:
    """Turn random 32-bit words into signed tails, uniform on (-1/2, 1/2) and never zero.

    float32 uses ``high`` alone and reaches 2**-33; float64 uses both words and reaches 2**-65.
    """
    dtype = working_dtype()
    cell = lax.bitcast_convert_type(high, jnp.int32).astype(dtype)
    if dtype == np.float32:
        return (cell + 0.5) * 2.0**-32
    inside = lax.bitcast_convert_type(low, jnp.int32).astype(dtype)
    return (cell + (inside * 2.0**-32 + (0.5 + 2.0**-33))) * 2.0**-32
