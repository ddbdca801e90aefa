"""The multivariate Student's t distribution."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln

from jaxint.core.arrays import dot, floats
from jaxint.distributions.base import Distribution, Requirement, positive
from jaxint.distributions.gaussian import normal_quantile
from jaxint.distributions.shaped import Gamma
from jaxint.distributions.supports import Interval


class MultivariateStudentT(Distribution):
    r"""A normal vector with covariance ``scatter``, over an independent root mean square.

    .. math:: X = centre + L Z / \sqrt{G}, \quad L L^T = scatter, \quad \nu G \sim \chi^2_\nu
    """

    fields = ("df", "centre", "root", "inverse", "log_peak", "mixing")
    df: jax.Array
    centre: jax.Array
    root: jax.Array
    inverse: jax.Array
    log_peak: jax.Array
    mixing: Distribution

    def __init__(self, df: Any, centre: jax.Array, scatter: jax.Array) -> None:
        df = floats(df, "df")
        if df.shape:
            raise ValueError(f"jaxint: df must be one number, but it has shape {df.shape}.")
        # Unchecked, so that a bad df is reported as this distribution's.
        mixing = object.__new__(Gamma)
        vars(mixing).update(concentration=df / 2, rate=df / 2)
        root, inverse, log_peak = _factored(df, scatter)
        self._store(
            df=df, centre=centre, root=root, inverse=inverse, log_peak=log_peak, mixing=mixing
        )

    def __repr__(self) -> str:
        return f"MultivariateStudentT(df={self.df}, centre={self.centre}, root={self.root})"

    def requirements(self) -> Iterator[Requirement]:
        yield positive(self.df, "a multivariate Student's df")

    @property
    def dimension(self) -> int:
        return len(self.centre) + 1

    @property
    def support(self) -> Interval:
        return Interval(-math.inf, math.inf)

    def prepared(self, draws: int) -> Distribution:
        copy = object.__new__(MultivariateStudentT)
        vars(copy).update(vars(self), mixing=self.mixing.prepared(draws))
        return copy

    def transform(self, tails: jax.Array, key: jax.Array | None) -> jax.Array:
        spread = dot(self.root, normal_quantile(tails[1:]))
        return self.centre + spread / jnp.sqrt(self.mixing.transform(tails[:1], key))

    def log_prob(self, x: Any) -> jax.Array:
        z = dot(self.inverse, x - self.centre)
        return self.log_peak - (self.df + len(z)) / 2 * jnp.log1p(jnp.sum(z * z) / self.df)


@jax.jit
def _factored(df: jax.Array, scatter: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return Cholesky's factor, its inverse, and the log density at the centre."""
    size, root = len(scatter), jnp.linalg.cholesky(scatter)
    inverse = solve_triangular(root, jnp.eye(size, dtype=root.dtype), lower=True)
    log_peak = gammaln((df + size) / 2) - gammaln(df / 2) - size / 2 * jnp.log(df * math.pi)
    return root, inverse, log_peak - jnp.sum(jnp.log(jnp.diagonal(root)))
