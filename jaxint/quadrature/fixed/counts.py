"""The counts of a Poisson distribution, as an axis whose length follows the rate."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.distributions.log_concave import by_precision, horner
from jaxint.quadrature.fixed.grid import Index, Nodes
from jaxint.quadrature.fixed.stencils import bernoulli
from jaxint.quadrature.fixed.tables import toward

_FIRST_FEW = 5


def _stirling_series(terms: int) -> list[float]:
    """Return the coefficients, in ``1 / k``, of Stirling's formula over the true ``k!``."""
    logs = [-bernoulli(j + 1, Fraction(0)) / (j * (j + 1)) if j else 0 for j in range(terms)]
    series = [Fraction(1)]
    for m in range(1, terms):
        series.append(sum((j * logs[j] * series[m - j] for j in range(1, m + 1)), Fraction(0)) / m)
    return list(map(float, series))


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


def _deviance(rate: jax.Array, counts: jax.Array) -> jax.Array:
    """Return ``k log(k / rate) - k + rate``, by a series where its terms would cancel."""
    gap = counts - rate
    v = gap / (counts + rate)
    series = horner([2 / (2 * j + 3) for j in range(by_precision(7, 16))], v * v)
    direct = counts * jnp.log(jnp.maximum(counts, 1) / rate) - gap
    return jnp.where(abs(v) < 1 / 3, v * (gap + counts * v * v * series), direct)


def _own_mass(counts: jax.Array) -> jax.Array:
    """Return the mass of each count when it is also the rate, by Stirling's series or exactly."""
    listed = by_precision(8, 40)
    exact = [k**k / math.factorial(k) * math.exp(-k) for k in range(listed)]
    inverse = 1 / jnp.maximum(counts, 1)
    series = horner(_stirling_series(by_precision(6, 10)), inverse) * jnp.sqrt(
        inverse / (2 * math.pi)
    )
    place = jnp.minimum(counts, listed - 1).astype(np.int32)
    return jnp.where(counts < listed, jnp.array(exact, counts.dtype)[place], series)


@jax.custom_jvp
def _mass_ratio(rate: jax.Array, counts: jax.Array) -> jax.Array:
    """Return one, with the derivatives of each count's mass over its present value."""
    return jnp.ones_like(counts)


@_mass_ratio.defjvp
def _mass_ratio_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (rate, counts), ratio = primals, _mass_ratio(*primals)
    floor = np.finfo(rate.dtype).tiny ** 0.25
    return ratio, ratio * ((counts - rate) * (1 / jnp.maximum(rate, floor))) * tangents[0]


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
        tiny = np.finfo(fixed.dtype).tiny
        dampers = jnp.exp(-0.5 * _deviance(jnp.maximum(fixed, tiny), counts))
        weights = dampers * _own_mass(counts) * _mass_ratio(self.rate, counts)
        # Written out, these have the right derivatives even where they are zero.
        mass = jnp.exp(-self.rate)
        for k in range(_FIRST_FEW):
            weights = jnp.where((fixed < 1) & (counts == k), mass, weights)
            mass = mass * jnp.where(fixed < 1, self.rate, 0) / (k + 1)
        dampers = jnp.where((fixed < 1) & (counts < _FIRST_FEW), 1, dampers)
        return Nodes(counts[None], jnp.where(flat < self.size, weights, 0), dampers)
