"""Bernoulli, Categorical and Poisson."""

import math
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import PyTree, floats, working_dtype
from jaxint.distributions.base import Distribution, Elementwise, Requirement
from jaxint.distributions.gaussian import normal_quantile
from jaxint.distributions.log_concave import LogGamma, by_precision, horner, log_ratio
from jaxint.distributions.prepared import Prepared, pays_off
from jaxint.distributions.supports import Integers


def _edges(masses: jax.Array) -> jax.Array:
    """Return where each cell of the last axis ends, each summed from the nearer end.

    An edge at the signed tail ``t`` is kept as ``-1 / t``, which increases with the uniform.
    """
    axis = masses.ndim - 1
    below = lax.cumsum(masses, axis)[..., :-1]
    above = lax.cumsum(masses, axis, reverse=True)[..., 1:]
    return (below + above) / jnp.where(below <= above, -below, above)


def _pick(rows: jax.Array, index: jax.Array) -> jax.Array:
    """Return one entry of each row."""
    return jnp.take_along_axis(rows, index[..., None], axis=-1, mode="clip")[..., 0]


def _cell(edges: jax.Array, tails: jax.Array) -> jax.Array:
    """Find each signed tail's cell by bisection; an empty cell at either end is never found."""
    largest = jnp.finfo(tails.dtype).max
    place = jnp.clip(-1 / tails, -largest, largest)
    cell, candidates = jnp.zeros(tails.shape, jnp.int32), edges.shape[-1] + 1
    while candidates > 1:
        half = candidates // 2
        cell = jnp.where(_pick(edges, cell + (half - 1)) < place, cell + half, cell)
        candidates -= half
    return cell


def _outside(x: jax.Array) -> jax.Array:
    """Return the log mass of a value that is never drawn: -inf, or NaN for NaN."""
    return jnp.where(jnp.isnan(x), jnp.nan, -jnp.inf)


class Bernoulli(Elementwise):
    """1 with probability ``p`` and otherwise 0, as int32.

    Examples:
        >>> print(Bernoulli([0.2, 0.8]).from_uniform([0.5, 0.5]))
        [0 1]
    """

    fields = ("p",)
    p: jax.Array

    def __init__(self, p: Any) -> None:
        self._store_parameters(p=p)

    def requirements(self) -> Iterator[Requirement]:
        yield (self.p >= 0) & (self.p <= 1), "Bernoulli's p must be between 0 and 1"

    def stepped_parameters(self) -> list[tuple[str, PyTree]]:
        return [("Bernoulli's p", self.p)]

    @property
    def support(self) -> Integers:
        return Integers(0, 1)

    def quantile(self, tails: jax.Array) -> jax.Array:
        is_one = jnp.where(jnp.signbit(tails), -tails < self.p, tails > 1 - self.p)
        return (is_one | (self.p == 1)).astype(jnp.int32)

    def log_density(self, x: jax.Array) -> jax.Array:
        one, zero = (x == 1) & (self.p != 0), (x == 0) & (self.p != 1)
        value = jnp.log(jnp.where(one, self.p, 1)) + jnp.log1p(-jnp.where(zero, self.p, 0))
        return jnp.where(one | zero, value, _outside(x))


def logits_requirement(logits: Any, owner: str) -> Requirement:
    """Require logits that define probabilities."""
    holds = (logits < math.inf).all(axis=-1) & (logits > -math.inf).any(axis=-1)
    return holds, f"{owner}'s logits must be finite or -inf, with at least one finite"


class Categorical(Elementwise):
    """An int32 index, drawn with probabilities ``softmax(logits)``.

    The last axis of ``logits`` is the categories, and leading axes are independent components.
    A category whose logit is -inf is never drawn.

    Examples:
        >>> print(Categorical([0.0, 0.0, 0.0, 0.0]).from_uniform(0.6))
        2
    """

    fields = ("logits",)
    logits: jax.Array

    def __init__(self, logits: Any) -> None:
        logits = floats(logits, "Categorical's logits")
        if logits.ndim == 0 or logits.shape[-1] == 0:
            raise ValueError(
                f"jaxint: Categorical's logits have shape {logits.shape}. Give them a last axis "
                "with one entry for each category."
            )
        self._store(logits=logits)

    def requirements(self) -> Iterator[Requirement]:
        yield logits_requirement(self.logits, "Categorical")

    def stepped_parameters(self) -> list[tuple[str, PyTree]]:
        return [("Categorical's logits", self.logits)]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.logits.shape[:-1]

    @property
    def support(self) -> Integers:
        return Integers(0, self.logits.shape[-1] - 1)

    def broadcast(self) -> Self:
        return jax.tree.map(jnp.asarray, self)

    def _table(self) -> tuple[jax.Array, jax.Array]:
        """Return the cells' edges and their categories.

        Rare categories go first, rarest foremost: only near zero are floats dense enough for them.
        """
        masses = jax.nn.softmax(lax.stop_gradient(self.logits))
        rarity = jnp.minimum(masses, np.sqrt(np.finfo(masses.dtype).eps))
        labels = lax.broadcasted_iota(jnp.int32, masses.shape, masses.ndim - 1)
        _, masses, labels = lax.sort((rarity, masses, labels), is_stable=True)
        return _edges(masses), labels

    def quantile(self, tails: jax.Array) -> jax.Array:
        return self.look_up(self._table(), tails)

    def prepared(self, draws: int) -> Distribution:
        return Prepared(self, self._table())

    def look_up(self, table: tuple[jax.Array, jax.Array], tails: jax.Array) -> jax.Array:
        """Return the draws from the table that ``prepared`` made."""
        edges, labels = table
        return _pick(labels, _cell(edges, tails))

    def log_density(self, x: jax.Array) -> jax.Array:
        is_category = (x >= 0) & (x < self.logits.shape[-1]) & (x == jnp.floor(x))
        index = jnp.where(is_category, x, 0).astype(jnp.int32)
        value = _pick(jax.nn.log_softmax(self.logits), index)
        return jnp.where(is_category & (value != -jnp.inf), value, _outside(x))


def _poisson_log_mass(rate: jax.Array, x: jax.Array) -> jax.Array:
    is_counted = (x > 0) & (x < jnp.inf) & (x == jnp.floor(x)) & (rate != 0)
    law = LogGamma(jnp.where(is_counted, x, 1))
    drop = law.drop(log_ratio(jnp.where(is_counted, rate, 1), law.a))
    value = -drop - (law.log_mass() + jnp.log(law.a))
    return jnp.where(is_counted, value, jnp.where(x == 0, -rate, _outside(x)))


def _largest_summed_rate() -> float:
    """Return the rate from which the expansion is as good as summing the masses."""
    return by_precision(1000.0, 8000.0)


def _window() -> int:
    """Return a number of counts that holds all the mass of any rate that is summed."""
    return by_precision(512, 2048)


def _poisson_by_expansion(rate: jax.Array, tails: jax.Array) -> jax.Array:
    """Return the quantile at a large rate, from its series in ``1 / sqrt(rate)``.

    References:
        Giles (2016), Algorithm 955: approximation of the inverse Poisson cumulative distribution
        function, *ACM Transactions on Mathematical Software* 42.
    """
    z, sd, whole = normal_quantile(tails), jnp.sqrt(rate), jnp.floor(rate)
    square = z * z
    terms = (square + 2) / 6, -z * (square + 2) / 72, horner([-16, 7, 3], square) / 810
    return whole + jnp.floor((rate - whole) + sd * z + horner(terms, 1 / sd))


def _poisson_by_summing(rate: jax.Array, tails: jax.Array) -> jax.Array:
    """Add up masses, from far out in the tail inwards, until they reach the tail's size."""
    is_upper, log_tail = jnp.signbit(tails), jnp.log(abs(tails))
    # The mass beyond k is at most exp(-level) where k log(k / rate) - k + rate = level.
    level = by_precision(15, 30) - log_tail
    spread = jnp.sqrt(2 * rate * level)
    far = jnp.where(is_upper, rate + spread + level, rate - spread)
    for _ in range(3):
        far = jnp.maximum(far, 0.01)
        far = (level + far - rate) / (jnp.log(far) - jnp.log(rate))
    start = jnp.where(is_upper | (level < rate), jnp.floor(jnp.maximum(far, 0)), 0)

    def is_short(count: jax.Array, total: jax.Array) -> jax.Array:
        return (total < 1) & jnp.where(is_upper, count > 0, count < rate + 1)

    def step(state: Any) -> Any:
        count, mass, total = state
        mass *= jnp.where(is_upper, count, rate) / jnp.where(is_upper, rate, count + 1)
        count += jnp.where(is_short(count, total), jnp.where(is_upper, -1, 1), 0)
        return count, mass, total + mass

    mass = jnp.exp(_poisson_log_mass(rate, start) - log_tail)
    state = (start, mass, mass)
    return lax.while_loop(lambda state: jnp.any(is_short(state[0], state[2])), step, state)[0]


class Poisson(Elementwise):
    r"""The Poisson distribution. Draws are whole floats, so that their powers do not wrap round.

    .. math:: P(X = k) = \lambda^k e^{-\lambda} / k!

    Examples:
        >>> print(Poisson(4.5).from_uniform(0.9))
        7.0
    """

    fields = ("rate",)
    rate: jax.Array

    def __init__(self, rate: Any) -> None:
        self._store_parameters(rate=rate)

    def requirements(self) -> Iterator[Requirement]:
        holds = (self.rate >= 0) & (self.rate < math.inf)
        yield holds, "Poisson's rate must be finite and not negative"

    def stepped_parameters(self) -> list[tuple[str, PyTree]]:
        return [("Poisson's rate", self.rate)]

    @property
    def support(self) -> Integers:
        return Integers(0, math.inf)

    def _summed_rate(self) -> jax.Array:
        """Return the rate, or zero where the expansion serves."""
        return lax.stop_gradient(jnp.where(self.rate < _largest_summed_rate(), self.rate, 0))

    def _combine(self, summed: jax.Array, tails: jax.Array) -> jax.Array:
        rate, tails = lax.stop_gradient((self.rate, tails))
        count = jnp.where(rate < _largest_summed_rate(), summed, _poisson_by_expansion(rate, tails))
        count = jnp.where(tails == 0, jnp.where(jnp.signbit(tails), jnp.inf, 0), count)
        return jnp.where(rate == 0, 0, count)

    def quantile(self, tails: jax.Array) -> jax.Array:
        tails = lax.stop_gradient(tails)
        safe = jnp.where(tails == 0, 0.5, tails)
        return self._combine(_poisson_by_summing(self._summed_rate(), safe), tails)

    def prepared(self, draws: int) -> Distribution:
        if not pays_off(_window(), self.dimension, draws, break_even=_window()):
            return self
        rate = self._summed_rate()
        first = jnp.maximum(jnp.floor(rate) - _window() * 15 // 32, 0)
        counts = first[..., None] + lax.broadcasted_iota(
            working_dtype(), (*self.shape, _window()), rate.ndim
        )
        masses = jnp.exp(_poisson_log_mass(rate[..., None], counts))
        return Prepared(self, (first, _edges(masses)))

    def look_up(self, table: tuple[jax.Array, jax.Array], tails: jax.Array) -> jax.Array:
        """Return the draws from the table that ``prepared`` made."""
        first, edges = table
        return self._combine(first + _cell(edges, tails), tails)

    def log_density(self, x: jax.Array) -> jax.Array:
        return _poisson_log_mass(self.rate, x)
