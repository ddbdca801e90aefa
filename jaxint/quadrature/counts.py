"""The counts of a Poisson distribution, as an axis whose length follows the rate."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.distributions.discrete import Poisson
from jaxint.quadrature.grid import Index, Nodes
from jaxint.quadrature.tables import toward

_FIRST_FEW = 4  # counts that have a mass or a derivative of it even at a rate of zero


def largest_rate(dtype: Any) -> float:
    """Return the largest rate that can be summed; float32 cannot count past 2**24."""
    return 1.6e7 if dtype == np.float32 else 1e8


def window(xp: Any, rate: Any) -> tuple[Any, Any]:
    """Return the first and last count whose mass times a finite float can exceed the least float.

    The mass of ``k`` is at most ``exp(-level)`` where ``k log(k / rate) - k + rate = level``.
    """
    level = -2 * float(np.log(np.finfo(rate.dtype).tiny))
    rate = xp.maximum(rate, 1e-3)
    spread = xp.sqrt(2 * level * rate)
    above = spread + level
    for _ in range(3):
        above = (level + above) / xp.log1p(above / rate) - rate
    above = xp.where(rate < 1e4, above, spread + level)
    return xp.floor(xp.maximum(rate - spread, 0)), xp.ceil(rate + above)


def _log_mass(rate: jax.Array, counts: jax.Array) -> jax.Array:
    unchecked = jax.tree.unflatten(jax.tree.structure(Poisson(0)), [rate])
    return unchecked.log_density(counts)


@jax.custom_jvp
def _mass_over(rate: jax.Array, counts: jax.Array, log_dampers: jax.Array) -> jax.Array:
    """Return the masses over their dampers, with derivatives that hold at a rate of zero too."""
    return jnp.exp(_log_mass(rate, counts) - log_dampers)


@_mass_over.defjvp
def _mass_over_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    rate, counts, log_dampers = primals
    masses, is_small = _mass_over(*primals), rate < 1
    by_difference = _mass_over(rate, counts - 1, log_dampers) - masses
    by_score = masses * ((counts - rate) / jnp.where(is_small, 1, rate))
    return masses, jnp.where(is_small, by_difference, by_score) * tangents[0]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Counts:
    """Every count that can matter, however the function grows."""

    rate: jax.Array
    first: jax.Array
    size: jax.Array

    @classmethod
    def of(cls, rate: jax.Array) -> "Counts":
        """Find the counts of one rate. A rate out of range gets a few."""
        fixed = lax.stop_gradient(rate)
        is_valid = (fixed >= 0) & (fixed <= largest_rate(rate.dtype))
        first, last = window(jnp, jnp.where(is_valid, fixed, 0))
        return cls(rate, first, (last - first + 1).astype(np.uint32))

    def heaviest(self) -> jax.Array:
        """Return the mode."""
        return jnp.floor(lax.stop_gradient(self.rate))[None]

    def at(self, index: Index, inward: Any = 0) -> Nodes:
        """Return counts and their masses."""
        fixed, flat = lax.stop_gradient(self.rate), index.flat
        counts = lax.stop_gradient(self.first) + jnp.minimum(flat, self.size - 1).astype(
            fixed.dtype
        )
        counts = toward(counts, jnp.floor(fixed), inward)
        logs = _log_mass(fixed, counts)
        halves = jnp.maximum(logs / 2, np.log(np.finfo(fixed.dtype).tiny) + 1)
        halves = jnp.where((fixed < 1) & (counts <= _FIRST_FEW), 0, halves)
        weights = jnp.where(flat < self.size, _mass_over(self.rate, counts, halves), 0)
        return Nodes(counts[None], weights, jnp.exp(halves))
