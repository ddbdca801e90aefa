"""The logarithm of a Gamma variate and the logit of a Beta variate, measured from their modes.

Both have log-concave densities ``exp(-drop(d) - log_mass)``, and ``drop`` is written so that
nothing cancels, whatever the shapes. Densities and quantiles are built on these two laws.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import working_dtype

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


def by_precision(single: Any, double: Any) -> Any:
    """Choose the setting for float32 or the one for float64."""
    return single if working_dtype() == np.float32 else double


def horner(coefficients: Any, x: jax.Array) -> jax.Array:
    """Evaluate a polynomial whose constant term comes first."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


@jax.custom_jvp
def exp_remainder(x: jax.Array) -> jax.Array:
    """Return ``exp(x) - 1 - x`` to full relative precision."""
    series = horner([1 / math.factorial(k) for k in range(2, by_precision(11, 18))], x)
    return jnp.where(abs(x) < 1, x * x * series, jnp.exp(x) - 1 - x)


exp_remainder.defjvps(lambda tangent, _, x: tangent * jnp.expm1(x))


def stirling_remainder(a: jax.Array) -> jax.Array:
    """Return what Stirling's formula lacks of ``log Gamma(a)``."""
    is_small = a < by_precision(3, 12)
    small, inverse = jnp.where(is_small, a, 1), 1 / jnp.where(is_small, 1, a)
    series = inverse * horner([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188], inverse**2)
    direct = lax.lgamma(small) - (small - 0.5) * jnp.log(small) + small - HALF_LOG_2PI
    return jnp.where(is_small, direct, series)


def log_ratio(x: jax.Array, y: jax.Array) -> jax.Array:
    """Return ``log(x / y)`` for positive numbers, to full precision where they are close."""
    is_close = abs(x - y) < 0.5 * y
    return jnp.where(
        is_close, jnp.log1p(jnp.where(is_close, x - y, 0) / y), jnp.log(x) - jnp.log(y)
    )


def _remainder_bound(level: jax.Array) -> jax.Array:
    """Return ``s`` such that ``exp_remainder`` is at least ``level`` at ``-s`` and ``log1p(s)``."""
    return level + jnp.sqrt(2 * level)


class LogGamma(NamedTuple):
    """The law of ``d = log(X / a)``, where ``X`` is Gamma with shape ``a`` and rate one."""

    a: jax.Array

    def drop(self, d: jax.Array) -> jax.Array:
        """Return how far the log density at ``d`` lies below its peak."""
        return self.a * exp_remainder(d)

    def slope(self, d: jax.Array) -> jax.Array:
        """Return the derivative of ``drop``."""
        return self.a * jnp.expm1(d)

    def reach(self, level: jax.Array, side: jax.Array) -> jax.Array:
        """Return a distance from the mode, towards ``side``, where ``drop`` is past ``level``."""
        bound = _remainder_bound(level / self.a)
        return jnp.where(side > 0, jnp.log1p(bound), bound)

    def knee(self) -> tuple[jax.Array, jax.Array]:
        """Return the place and width of the density's bend; small shapes bend far from the mode."""
        return jnp.log1p(1 / self.a), lax.rsqrt(self.a + 1)

    def log_mass(self) -> jax.Array:
        """Return the log of the integral of ``exp(-drop)``."""
        return HALF_LOG_2PI - 0.5 * jnp.log(self.a) + stirling_remainder(self.a)


class LogitBeta(NamedTuple):
    """The law of ``d = logit(X) - log(a / b)``, where ``X`` is Beta; methods as in ``LogGamma``."""

    a: jax.Array
    b: jax.Array

    def _shares(self, side: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return ``a / (a + b)`` and ``b / (a + b)`` of the law mirrored to face ``side``."""
        p, q = self.a / (self.a + self.b), self.b / (self.a + self.b)
        return jnp.where(side < 0, q, p), jnp.where(side < 0, p, q)

    def drop(self, d: jax.Array) -> jax.Array:
        total = self.a + self.b
        p, q = self._shares(d)
        distance = jnp.where(d < 0, -d, d)
        # Far out the drop is a straight line, and its exponentials would overflow.
        straight = lax.stop_gradient(
            (by_precision(18, 38) + jnp.log(total / jnp.minimum(*self))) / q
        )
        curved = jnp.where(distance < straight, distance, straight)
        excess = q * exp_remainder(-p * curved) + p * exp_remainder(q * curved)
        # Not distance - curved, whose two cotangents would swamp the rest when the total is large.
        beyond = jnp.where(distance < straight, 0, distance - straight)
        return total * (jnp.log1p(excess) + q * beyond)

    def slope(self, d: jax.Array) -> jax.Array:
        p, q = self._shares(d)
        inward = jnp.where(d < 0, d, -d)
        size = (self.a + self.b) * p * q * jnp.expm1(inward) / (p + q * jnp.exp(inward))
        return jnp.where(d < 0, size, -size)

    def reach(self, level: jax.Array, side: jax.Array) -> jax.Array:
        p, q = self._shares(side)
        level = level / (self.a + self.b)
        curved = jnp.minimum(level, 20)
        # Either term of the excess in ``drop`` is enough alone.
        by_rising = (jnp.log1p(_remainder_bound(jnp.expm1(curved) / p)) + (level - curved)) / q
        return jnp.minimum(by_rising, _remainder_bound(jnp.expm1(level) / q) / p)

    def knee(self) -> tuple[jax.Array, jax.Array]:
        place = jnp.log1p(1 / self.a) - jnp.log1p(1 / self.b)
        return place, jnp.sqrt(1 / (self.a + 1) + 1 / (self.b + 1))

    def log_mass(self) -> jax.Array:
        of_a, of_b, of_sum = stirling_remainder(jnp.stack([self.a, self.b, self.a + self.b]))
        return HALF_LOG_2PI + 0.5 * jnp.log(1 / self.a + 1 / self.b) + (of_a + of_b - of_sum)


Law = LogGamma | LogitBeta
