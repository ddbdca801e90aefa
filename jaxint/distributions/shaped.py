"""Gamma, Beta and Student's t: the distributions whose quantiles have no closed form."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxint.distributions.base import Distribution, Elementwise, Requirement, finite, positive
from jaxint.distributions.inversion import QuantileTable, interpolate, solve, table_size, tabulate
from jaxint.distributions.log_concave import Law, LogGamma, LogitBeta, by_precision, log_ratio
from jaxint.distributions.prepared import Prepared, pays_off
from jaxint.distributions.supports import Interval

# Below this shape the textbook density has nothing large to cancel.
_SMALL_SHAPE = 2


class _Shaped(Elementwise):
    """An increasing function of a log-concave variate."""

    def law(self) -> Law:
        """Return the law of the log-concave variate."""
        raise NotImplementedError

    def natural(self, d: jax.Array) -> jax.Array:
        """Map the log-concave variate to a draw."""
        raise NotImplementedError

    def quantile(self, tails: jax.Array) -> jax.Array:
        return self.natural(solve(self.law(), tails))

    def prepared(self, draws: int) -> Distribution:
        if not pays_off(table_size(), self.dimension, draws, break_even=2 * table_size()):
            return self
        full = self.broadcast()
        return Prepared(full, tabulate(full.law()))

    def look_up(self, table: QuantileTable, tails: jax.Array) -> jax.Array:
        """Return the quantiles from the table that ``prepared`` made."""
        return self.natural(interpolate(table, tails))


def _at_end(shape: jax.Array, otherwise: jax.Array) -> jax.Array:
    """Return the log density at an end where it behaves as ``distance ** (shape - 1)``."""
    return jnp.where(shape == 1, otherwise, jnp.where(shape < 1, jnp.inf, -jnp.inf))


class Gamma(_Shaped):
    r"""The Gamma distribution, with mean ``concentration / rate``.

    .. math:: p(x) = r^a x^{a - 1} e^{-r x} / \Gamma(a)

    A draw below the smallest float is 0, which is common for concentrations under about 0.05.

    Examples:
        >>> print(f"{Gamma(3.0, 2.0).from_uniform(0.5):.3f}")
        1.337
    """

    fields = ("concentration", "rate")
    concentration: jax.Array
    rate: jax.Array

    def __init__(self, concentration: Any, rate: Any = 1.0) -> None:
        self._store_parameters(concentration=concentration, rate=rate)

    def requirements(self) -> Iterator[Requirement]:
        yield positive(self.concentration, "Gamma's concentration")
        yield positive(self.rate, "Gamma's rate")

    @property
    def support(self) -> Interval:
        return Interval(0.0, math.inf)

    def law(self) -> LogGamma:
        return LogGamma(self.concentration)

    def natural(self, d: jax.Array) -> jax.Array:
        return self.concentration / self.rate * jnp.exp(d)

    def log_density(self, x: jax.Array) -> jax.Array:
        a, rate, law = self.concentration, self.rate, self.law()
        is_outside = (x < 0) | (x * rate == jnp.inf)
        safe = jnp.where(is_outside | (x == 0), 1, x)
        log_x, is_small = jnp.log(safe), a < _SMALL_SHAPE
        textbook = (
            (a - 1) * log_x + a * (jnp.log(rate / a) + 1) - rate * jnp.where(is_outside, 0, x)
        )
        centred = -law.drop(log_ratio(jnp.where(is_small, a, safe * rate), a)) - log_x
        value = jnp.where(is_small, textbook, centred) - law.log_mass()
        return jnp.where(is_outside, -jnp.inf, jnp.where(x == 0, _at_end(a, value), value))


class Beta(_Shaped):
    r"""The Beta distribution, with mean ``a / (a + b)``.

    .. math:: p(x) = x^{a - 1} (1 - x)^{b - 1} / B(a, b)

    A draw below the smallest float is 0; one that would round to 1 is the last float below 1.

    Examples:
        >>> print(f"{Beta(2.0, 5.0).from_uniform(0.5):.3f}")
        0.264
    """

    fields = ("a", "b")
    a: jax.Array
    b: jax.Array

    def __init__(self, a: Any, b: Any) -> None:
        self._store_parameters(a=a, b=b)

    def requirements(self) -> Iterator[Requirement]:
        yield positive(self.a, "Beta's a")
        yield positive(self.b, "Beta's b")

    @property
    def support(self) -> Interval:
        return Interval(0.0, 1.0)

    def law(self) -> LogitBeta:
        return LogitBeta(self.a, self.b)

    def natural(self, d: jax.Array) -> jax.Array:
        # Where the cap binds, the draw has long since rounded to one.
        left, right = self.a * jnp.exp(jnp.minimum(d, by_precision(45, 100))), self.b
        lesser = jnp.where(left < right, left, right) / (left + right)
        return jnp.where(left < right, lesser, 1 - jnp.maximum(lesser, jnp.finfo(d.dtype).epsneg))

    def log_density(self, x: jax.Array) -> jax.Array:
        a, b, law = self.a, self.b, self.law()
        log_x = jnp.log(jnp.where((x <= 0) | (x > 1), 1, x))
        log_rest = jnp.log1p(-jnp.where((x < 0) | (x >= 1), 0, x))
        log_peak = -a * jnp.log1p(b / a) - b * jnp.log1p(a / b)
        textbook = (a - 1) * log_x + (b - 1) * log_rest - log_peak
        is_small = jnp.minimum(a, b) < _SMALL_SHAPE
        safe = jnp.where(is_small | (x <= 0) | (x >= 1), 0.5, x)
        centred = -law.drop(log_ratio(safe * b, (1 - safe) * a)) - log_x - log_rest
        value = jnp.where(is_small, textbook, centred) - law.log_mass()
        value = jnp.where((x == 0) | (x == 1), _at_end(jnp.where(x == 0, a, b), value), value)
        return jnp.where((x < 0) | (x > 1), -jnp.inf, value)


class StudentT(_Shaped):
    r"""Student's t distribution with ``df`` degrees of freedom, shifted and scaled.

    .. math:: p(x) \propto (1 + t^2 / \nu)^{-(\nu + 1) / 2}, \quad t = (x - loc) / scale

    Examples:
        >>> print(f"{StudentT(4.0).from_uniform(0.975):.3f}")
        2.776
    """

    fields = ("df", "loc", "scale")
    df: jax.Array
    loc: jax.Array
    scale: jax.Array

    def __init__(self, df: Any, loc: Any = 0.0, scale: Any = 1.0) -> None:
        self._store_parameters(df=df, loc=loc, scale=scale)

    def requirements(self) -> Iterator[Requirement]:
        yield positive(self.df, "StudentT's df")
        yield finite(self.loc, "StudentT's loc")
        yield positive(self.scale, "StudentT's scale")

    @property
    def support(self) -> Interval:
        return Interval(-math.inf, math.inf)

    def law(self) -> LogitBeta:
        return LogitBeta(self.df / 2, self.df / 2)

    def natural(self, d: jax.Array) -> jax.Array:
        return self.loc + self.scale * jnp.sqrt(self.df) * jnp.sinh(d / 2)

    def log_density(self, x: jax.Array) -> jax.Array:
        is_outside = jnp.isinf(x)
        unit = self.scale * jnp.sqrt(self.df)
        offset = jnp.where(is_outside, 0, x) - self.loc
        # Far out the square would overflow, and the one beside it no longer counts.
        is_far = abs(offset) > 1e9 * unit
        far = 2 * (jnp.log(jnp.where(is_far, abs(offset), 1)) - jnp.log(unit))
        near = jnp.log1p((jnp.where(is_far, 0, offset) / unit) ** 2)
        at_centre = jnp.log(2 / unit) - self.law().log_mass()
        value = at_centre - (self.df + 1) / 2 * jnp.where(is_far, far, near)
        return jnp.where(is_outside, -jnp.inf, value)
