"""Factorising a matrix in a way that is fast, and safe, under ``vmap``.

A batched LAPACK call waits for XLA's own threads, so two at once can deadlock. Here small matrices
need no LAPACK, and large ones reach it one at a time.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap

from jaxint.core.arrays import stored

_SMALL = 10


def inverse_root(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the upper triangular ``F`` with ``F F' = inverse(matrix)``, and Cholesky's pivots.

    The matrix is positive definite if every pivot is positive. If not, ``F`` is NaN, or is that of
    a matrix with the pivots' signs dropped. It is not to be differentiated.
    """
    return _by_elimination(matrix) if len(matrix) <= _SMALL else _by_lapack(matrix)


def _by_elimination(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Eliminate in place: each cleared column makes room for one of the inverse factor."""
    rows, columns = np.indices(matrix.shape)
    for j in range(len(matrix) - 1):
        ratios = matrix[:, j : j + 1] / matrix[j, j]
        cleared = jnp.where(columns == j, -ratios, matrix - ratios * matrix[j : j + 1])
        matrix = stored(jnp.where(rows > j, cleared, matrix))
    pivots = jnp.sum(jnp.where(rows == columns, matrix, 0), 0)
    unit = jnp.where(rows < columns, matrix.T, (rows == columns).astype(matrix.dtype))
    return unit / jnp.sqrt(jnp.abs(pivots))[None], pivots


@sequential_vmap
def _by_lapack(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    lower = lax.linalg.cholesky(matrix, symmetrize_input=False)
    unit = jnp.eye(len(matrix), dtype=matrix.dtype)
    inverse = lax.linalg.triangular_solve(lower, unit, left_side=True, lower=True)
    return inverse.T, jnp.diagonal(lower) ** 2


@sequential_vmap
def eigenpairs(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the eigenvalues of a symmetric matrix, in increasing order, and its eigenvectors."""
    return tuple(jnp.linalg.eigh(matrix))
