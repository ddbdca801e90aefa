"""The standard normal quantile."""

import jax
import jax.numpy as jnp
from jax.scipy import special


def normal_quantile(tails: jax.Array) -> jax.Array:
    """Return the standard normal quantile at each signed tail."""
    return -jnp.copysign(special.ndtri(jnp.abs(tails)), tails)
