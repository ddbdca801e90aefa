"""The law that every proposal starts from."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxint.core.elementary import fast_log
from jaxint.distributions.gaussian import normal_quantile

HEAVY = 1 / 8  # the share of draws from Student's t with two degrees of freedom


@dataclass(frozen=True)
class Standard:
    """A law a little wider than the standard normal, to be shifted and scaled onto a mode.

    Most draws are normals stretched by ``z * sqrt(1 + a * z**2)``, which gives each coordinate the
    exponential tails that log-scale parameters have. The rest are a multivariate Student's t. Both
    have quantiles in closed form.
    """

    stretch: jax.Array
    variance: jax.Array

    @classmethod
    def of(cls, size: int, caution: jax.Array) -> "Standard":
        """Widen with ``caution``, from 0 to 1, and less in more dimensions: the cost compounds."""
        root = math.sqrt(size)
        return cls.widened((0.15 + 0.65 * caution) / root, 0.3 * (1 + caution) / root)

    @classmethod
    def widened(cls, stretch: jax.Array, excess: jax.Array) -> "Standard":
        """Return the law whose light part has a standard deviation of ``1 + excess``."""
        return cls(stretch, (1 + excess) ** 2 / (1 + 3 * stretch))

    def transform(self, tails: jax.Array) -> jax.Array:
        """Map signed tails to a draw; the first chooses between the two parts."""
        choice, z = tails[0], normal_quantile(tails[1:])
        is_heavy = (choice > 0) & (choice < HEAVY)
        chi = -jnp.log1p(jnp.where(is_heavy, -choice / HEAVY, -0.5))
        return z * jnp.sqrt(
            jnp.where(is_heavy, 1 / chi, self.variance * (1 + self.stretch * z * z))
        )

    def log_prob(self, y: jax.Array) -> jax.Array:
        """Return the log density of each row."""
        size, squares = y.shape[-1], y * y
        stretch, variance = (jnp.broadcast_to(x, y.shape) for x in (self.stretch, self.variance))
        root = jnp.sqrt(1 + 4 * stretch / variance * squares)  # this is 1 + 2 a z^2
        each = fast_log((1 + root) / (2 * variance * root * root))
        light = jnp.sum(each - (root - 1) * (0.5 / stretch), -1) / 2
        heavy = math.lgamma(1 + size / 2) - (1 + size / 2) * jnp.log1p(jnp.sum(squares, -1) / 2)
        both = jnp.logaddexp(light + math.log1p(-HEAVY), heavy + math.log(HEAVY))
        return both - size / 2 * math.log(2 * math.pi)
