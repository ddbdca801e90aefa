"""Compensated summation."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp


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
