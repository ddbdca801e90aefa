"""Supports that tie the elements of one array together. Leading axes hold independent copies.

Each builds its array from numbers that are free or positive, which a ``Space`` then frees.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.core.arrays import dot


class Structured:
    """A named support."""

    rank = 1  # how many last axes one copy spans

    def check(self, shape: tuple[int, ...]) -> bool:
        """Say whether an array of this shape can have the support."""
        return len(shape) >= self.rank

    def parts(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """For each number behind a copy: the element it is named for, and if it is positive."""
        raise NotImplementedError

    def build(self, numbers: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        """Return one copy, and the log of the map's Jacobian."""
        raise NotImplementedError

    def numbers(self, x: Any) -> Any:
        """Invert ``build``. Off the support, some number is NaN or wrongly negative."""
        raise NotImplementedError


def _broken_stick(odds: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Break a unit stick, each piece at these odds against an even share of what is left."""
    logs = jnp.log(odds) - np.log(np.arange(len(odds), 0, -1)).astype(odds.dtype)
    left = jnp.cumsum(jax.nn.log_sigmoid(-logs))
    log_pieces = jnp.pad(jax.nn.log_sigmoid(logs), (0, 1)) + jnp.pad(left, (1, 0))
    pieces = jnp.maximum(jnp.exp(log_pieces), np.finfo(odds.dtype).tiny)
    return pieces, jnp.sum(log_pieces) - jnp.sum(jnp.log(odds))


def _odds(pieces: jax.Array) -> jax.Array:
    rest = jnp.cumsum(pieces[::-1])[::-1][1:]
    odds = pieces[:-1] / rest * np.arange(len(rest), 0, -1, dtype=pieces.dtype)
    return jnp.where(jnp.any(pieces < 0), -1, jnp.where(rest > 0, odds, 0))


@dataclass(frozen=True)
class Simplex(Structured):
    """Positive numbers that sum to one. A density is over all but the last, as Dirichlet's is."""

    def check(self, shape: tuple[int, ...]) -> bool:
        return len(shape) >= 1 and shape[-1] > 1

    def parts(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(size - 1), np.ones(size - 1, bool)

    def build(self, numbers: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        pieces, log_jacobian = _broken_stick(numbers)
        return pieces / jnp.sum(pieces), log_jacobian

    def numbers(self, x: Any) -> Any:
        return _odds(x)


@dataclass(frozen=True)
class Ordered(Structured):
    """Increasing numbers, all between ``low`` and ``high``."""

    low: float = -math.inf
    high: float = math.inf

    def __post_init__(self) -> None:
        ends = self.low, self.high
        if any(isinstance(end, jax.core.Tracer) or np.ndim(end) for end in ends):
            raise TypeError(f"jaxint: Ordered takes two fixed numbers, but got {ends}.")
        if not self.low < self.high:
            raise ValueError(f"jaxint: Ordered needs low below high, but got {ends}.")
        vars(self).update(low=float(self.low), high=float(self.high))

    def parts(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        has_end = math.isfinite(self.low) or math.isfinite(self.high)
        return np.arange(size), (np.arange(size) > 0) | has_end

    def build(self, numbers: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        nothing = jnp.zeros((), numbers.dtype)
        if math.isinf(self.high):
            return jnp.cumsum(numbers) + (self.low if self.low > -math.inf else 0), nothing
        if math.isinf(self.low):
            return self.high - jnp.cumsum(numbers[::-1])[::-1], nothing
        (gaps, log_jacobian), length = _broken_stick(numbers), self.high - self.low
        x = jnp.minimum(self.low + length * jnp.cumsum(gaps[:-1]), self.high)
        return x, log_jacobian + size * math.log(length)

    def numbers(self, x: Any) -> Any:
        if math.isinf(self.high):
            return jnp.diff(x, prepend=self.low if self.low > -math.inf else 0.0)
        if math.isinf(self.low):
            return jnp.diff(x, append=self.high)
        return _odds(jnp.diff(x, prepend=self.low, append=self.high))


@dataclass(frozen=True)
class Covariance(Structured):
    """A positive definite matrix. A density is that of its lower triangle, as Wishart's is."""

    rank = 2

    def check(self, shape: tuple[int, ...]) -> bool:
        return len(shape) >= 2 and shape[-1] == shape[-2]

    def parts(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = np.tril_indices(size)
        return rows * size + columns, rows == columns

    def build(self, numbers: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
        rows, columns = np.indices((size, size))
        places = np.minimum(rows * (rows + 1) // 2 + columns, len(numbers) - 1)
        root = jnp.where(columns <= rows, numbers[places], 0)
        powers = np.arange(size, 0, -1, dtype=numbers.dtype)
        log_jacobian = size * math.log(2) + jnp.sum(powers * jnp.log(numbers[places.diagonal()]))
        return dot(root, root.T), log_jacobian

    def numbers(self, x: Any) -> Any:
        return jnp.linalg.cholesky(x)[np.tril_indices(len(x))]


NAMED = {"simplex": Simplex(), "ordered": Ordered(), "covariance": Covariance()}
