"""Least squares for every coordinate at once. Arrays end in the axis of the points."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import dot

_DOUBT = 4.0  # a coefficient is halved if its square is this many times its variance
_RIDGE = 1e-4
_PENALTY = 3e-3


def _swept(gram: jax.Array, right: jax.Array | np.ndarray, is_full: bool) -> jax.Array:
    """Run Gaussian elimination below each pivot and, if ``is_full``, above it too.

    LAPACK is not used, as two batched calls at once can deadlock a small thread pool.
    """
    size = gram.shape[-1]
    rows = np.arange(size).reshape(*[1] * (gram.ndim - 2), size, 1)

    def sweep(i: jax.Array, system: jax.Array) -> jax.Array:
        row = lax.dynamic_index_in_dim(system, i, -2)
        row /= lax.dynamic_index_in_dim(row, i, -1)
        cleared = system - lax.dynamic_index_in_dim(system, i, -1) * row
        if is_full:
            return jnp.where(rows == i, row, cleared)
        return jnp.where(rows > i, cleared, system)

    return lax.fori_loop(0, size, sweep, jnp.concatenate([gram, right], -1))


def solve(gram: jax.Array, right: jax.Array, is_used: jax.Array) -> jax.Array:
    """Solve each coordinate's normal equations. Features that it does not use get zero."""
    unit = np.eye(gram.shape[-1], dtype=gram.dtype)[None]
    gram = jnp.where(is_used[:, None] & is_used[:, :, None], gram, unit)
    return _swept(gram, (right * is_used)[..., None], True)[..., -1]


def believed(coefficients: jax.Array, variances: jax.Array) -> jax.Array:
    """Shrink the coefficients that noise could explain."""
    squares = coefficients * coefficients
    return coefficients * squares / (squares + _DOUBT * variances + np.finfo(squares.dtype).tiny)


class Basis(NamedTuple):
    """Features made orthonormal in their order, so that any leading few can be fitted alone."""

    mixing: jax.Array
    values: jax.Array
    weighted: jax.Array
    is_used: Any

    @classmethod
    def of(cls, features: jax.Array, weights: jax.Array, is_used: Any) -> "Basis":
        """The first feature is the constant, which alone has no penalty."""
        gram, size = dot(features * weights[None], features.T), len(features)
        unit = np.eye(size, dtype=gram.dtype)
        gram = gram * (1 + 30 * np.finfo(gram.dtype).eps * unit) + _RIDGE * unit * (1 - unit[:1])
        system = _swept(gram, unit, False)
        mixing = system[:, size:] * lax.rsqrt(jnp.diagonal(system))[:, None]
        values = dot(mixing, features)
        return cls(mixing, values, values * weights[None], is_used)

    def coefficients(self, target: jax.Array) -> jax.Array:
        """Return the coefficients of the original features that fit each row of ``target``."""
        return dot(dot(target, self.weighted.T) * self.is_used, self.mixing)

    def signal(self, target: jax.Array) -> jax.Array:
        """Return the part of each row that the features explain beyond doubt."""
        found = dot(target, self.weighted.T) * self.is_used
        noise = dot(jnp.square(target - dot(found, self.values)), jnp.square(self.weighted).T)
        return dot(believed(found, noise), self.values)


class Outer(NamedTuple):
    """Features that each row multiplies by factors of its own, fitted jointly with a basis.

    The basis bears a slight penalty, so these take all that either kind could.
    """

    features: jax.Array
    factors: jax.Array
    weights: jax.Array
    is_used: jax.Array
    basis: Basis
    cross: jax.Array
    gram: jax.Array  # less what the basis explains

    @classmethod
    def of(
        cls,
        features: jax.Array,
        factors: jax.Array,
        weights: jax.Array,
        is_used: Any,
        basis: Basis,
    ) -> "Outer":
        """``factors`` has a row for each coordinate."""

        def against(rows: jax.Array, others: jax.Array) -> jax.Array:
            products = (features[:, None] * others[None]).reshape(-1, len(weights))
            return dot(rows, products.T).reshape(len(rows), len(features), len(others))

        cross = against(factors, basis.weighted) * basis.is_used[:, None]
        gram = against(factors * factors * weights[None], features)
        gram *= (1 + 100 * np.finfo(gram.dtype).eps * np.eye(len(features), dtype=gram.dtype))[None]
        is_there = jnp.any(features != 0, 1)[None] & is_used
        gram -= jnp.sum(cross[:, :, None] * cross[:, None], 3) / (1 + _PENALTY)
        return cls(features, factors, weights, is_there, basis, cross, gram)

    def coefficients(self, target: jax.Array) -> jax.Array:
        """Return these features' part in the joint fit of each row."""
        explained = jnp.sum(self.cross * dot(target, self.basis.weighted.T)[:, None], 2)
        own = dot(self.factors * self.weights[None] * target, self.features.T)
        return solve(self.gram, own - explained / (1 + _PENALTY), self.is_used)

    def values(self, coefficients: jax.Array) -> jax.Array:
        """Return what such coefficients add at each point."""
        return dot(coefficients, self.features) * self.factors
