"""The multivariate normal distribution."""

import math
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import floats, is_traced
from jaxint.distributions.base import Distribution, Requirement, finite
from jaxint.distributions.gaussian import normal_quantile
from jaxint.distributions.log_concave import HALF_LOG_2PI
from jaxint.distributions.prepared import Prepared
from jaxint.distributions.supports import Interval


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, precision=lax.Precision.HIGHEST)


def _diagonal(matrix: Any) -> Any:
    return matrix.diagonal(axis1=-2, axis2=-1)


def _scales(cov: Any) -> Any:
    """Return the standard deviations, raised to where rounding in the largest cannot swamp them."""
    variances, info = abs(_diagonal(cov)), np.finfo(cov.dtype)
    floor = cov.shape[-1] * info.eps**0.5 * variances.max(axis=-1, keepdims=True)
    return (variances + floor + (floor == 0)) ** 0.5


def _scaled(cov: Any, scales: Any) -> Any:
    return cov / scales[..., :, None] / scales[..., None, :]


def _is_definite(matrix: Any) -> Any:
    if is_traced(matrix):
        return jnp.isfinite(jnp.linalg.cholesky(lax.stop_gradient(matrix))).all()
    try:
        return np.isfinite(np.linalg.cholesky(matrix)).all()
    except np.linalg.LinAlgError:
        return False


def _singular_root(cov: jax.Array) -> jax.Array:
    """Return a square root of a covariance that may be singular, with two right derivatives.

    Eigenvectors have no derivative at repeated eigenvalues, but the symmetric root ``S`` has: it
    solves ``S dS + dS S = dC``. The corrections below are zero, and each makes one order right.
    """
    scales = _scales(lax.stop_gradient(cov))
    scaled = _scaled((cov + cov.T) / 2, scales)
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(scaled))
    roots = jnp.sqrt(jnp.where(values > jnp.finfo(cov.dtype).eps * values[-1], values, 0))
    sums = roots[:, None] + roots[None, :]
    inverse = jnp.where(sums > 0, 1 / sums, 0)
    change = _product(vectors.T, _product(scaled - lax.stop_gradient(scaled), vectors))
    first = change * inverse
    second = (change - _product(first, first)) * inverse
    return scales[:, None] * _product(vectors, _product(jnp.diag(roots) + second, vectors.T))


def _root(cov: jax.Array) -> jax.Array:
    """Return Cholesky's factor, or another square root if a pivot is lost in rounding."""
    size, fixed = len(cov), lax.stop_gradient(cov)
    pivots = _diagonal(jnp.linalg.cholesky(fixed)) ** 2
    is_regular = jnp.all(pivots > 4 * size * jnp.finfo(cov.dtype).eps * _diagonal(fixed))
    # Under vmap both branches run, so neither may see a matrix that would give it NaNs.
    regular = jnp.where(is_regular, cov, jnp.eye(size, dtype=cov.dtype))
    return lax.cond(is_regular, lambda: jnp.linalg.cholesky(regular), lambda: _singular_root(cov))


class MultivariateNormal(Distribution):
    r"""The normal distribution of a vector, given ``cov`` or its Cholesky factor ``scale_tril``.

    .. math:: X = mean + L Z, \quad L L^T = cov, \quad Z \sim N(0, I)

    A singular ``cov`` is drawn from as it is, with no jitter; it has no density, so ``log_prob``
    may be NaN. Leading axes of the parameters are independent components.

    Examples:
        >>> dist = MultivariateNormal([0.0, 1.0], [[4.0, 1.0], [1.0, 1.25]])
        >>> print(f"{dist.log_prob([0.0, 1.0]):.4f}")
        -2.5310
    """

    fields = ("mean", "cov", "scale_tril")
    is_smooth = True
    mean: jax.Array
    cov: Any
    scale_tril: Any

    def __init__(self, mean: Any, cov: Any = None, *, scale_tril: Any = None) -> None:
        if (cov is None) == (scale_tril is None):
            raise TypeError(
                "jaxint: MultivariateNormal needs one description of its spread. Pass either cov "
                "or scale_tril."
            )
        name, matrix = ("scale_tril", scale_tril) if cov is None else ("cov", cov)
        mean = floats(mean, "MultivariateNormal's mean")
        matrix = floats(matrix, f"MultivariateNormal's {name}")
        leading = zip(mean.shape[-2::-1], matrix.shape[-3::-1], strict=False)
        is_square = (
            mean.ndim > 0 and mean.shape[-1] > 0 and matrix.shape[-2:] == mean.shape[-1:] * 2
        )
        if not is_square or any(m != n and 1 not in (m, n) for m, n in leading):
            raise ValueError(
                f"jaxint: MultivariateNormal's mean has shape {mean.shape} and its {name} has "
                f"shape {matrix.shape}. Give them shapes (d,) and (d, d), after any leading axes "
                "that broadcast."
            )
        if is_traced(mean) and not is_traced(matrix):
            MultivariateNormal(np.zeros(mean.shape[-1]), **{name: matrix})  # checks the matrix now
        self._store(**{"mean": mean, "cov": None, "scale_tril": None, name: matrix})

    def __repr__(self) -> str:
        name = "scale_tril" if self.cov is None else "cov"
        return f"MultivariateNormal(mean={self.mean}, {name}={getattr(self, name)})"

    @property
    def _matrix(self) -> Any:
        return self.scale_tril if self.cov is None else self.cov

    def requirements(self) -> Iterator[Requirement]:
        yield finite(self.mean, "MultivariateNormal's mean")
        size = self.shape[-1]
        if self.cov is None:
            yield finite(self.scale_tril, "MultivariateNormal's scale_tril")
            holds = (self.scale_tril == 0) | np.tri(size, dtype=bool)[self._leading]
            yield holds, "MultivariateNormal's scale_tril must be lower triangular"
            return
        yield finite(self.cov, "MultivariateNormal's cov")
        scaled, slack = _scaled(self.cov, _scales(self.cov)), np.finfo(self.cov.dtype).eps ** 0.5
        yield abs(scaled - scaled.mT) <= slack, "MultivariateNormal's cov must be symmetric"
        holds = _is_definite(scaled + slack * np.eye(size, dtype=scaled.dtype)[self._leading])
        yield holds, "MultivariateNormal's cov must be positive semidefinite"

    @property
    def _leading(self) -> tuple[None, ...]:
        return (None,) * (self._matrix.ndim - 2)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one draw."""
        return np.broadcast_shapes(self.mean.shape, self._matrix.shape[:-1])

    @property
    def dimension(self) -> int:
        return math.prod(self.shape)

    @property
    def support(self) -> Interval:
        return Interval(-math.inf, math.inf)

    def broadcast(self) -> Self:
        """Return a copy whose parameters all have the leading axes of a draw."""
        shapes = self.shape, (*self.shape, self.shape[-1])
        leaves, structure = jax.tree.flatten(self)
        return jax.tree.unflatten(structure, map(jnp.broadcast_to, leaves, shapes))

    def _factor(self, factorize: Any) -> jax.Array:
        """Return a square root of each component's covariance, factoring a shared one once."""
        if self.cov is None:
            factor = jnp.tril(self.scale_tril)
        else:
            factor = jnp.vectorize(factorize, signature="(d,d)->(d,d)")(self.cov)
        return jnp.broadcast_to(factor, (*self.shape, self.shape[-1]))

    def transform(self, tails: jax.Array, key: jax.Array | None) -> jax.Array:
        return self.look_up({"root": self._factor(_root)}, tails.reshape(self.shape))

    def log_prob(self, x: Any) -> jax.Array:
        return self._log_prob(self._factor(jnp.linalg.cholesky), x)

    def prepared(self, draws: int) -> Distribution:
        factors = {"root": self._factor(_root), "cholesky": self._factor(jnp.linalg.cholesky)}
        return _Factored(self, factors)

    def look_up(self, table: dict[str, jax.Array], tails: jax.Array) -> jax.Array:
        """Return the draw from the factor that ``prepared`` made."""
        spread = _product(table["root"], normal_quantile(tails)[..., None])[..., 0]
        return jnp.broadcast_to(self.mean, self.shape) + spread

    def _log_prob(self, cholesky: jax.Array, x: Any) -> jax.Array:
        x = floats(x, "log_prob's x")
        if x.shape != self.shape:
            raise ValueError(
                f"jaxint: log_prob takes one draw, of shape {self.shape} for this "
                f"MultivariateNormal, but got shape {x.shape}. Use jax.vmap for many draws."
            )
        offset = jnp.where(jnp.isinf(x), 0, x) - jnp.broadcast_to(self.mean, self.shape)
        z = lax.linalg.triangular_solve(cholesky, offset[..., None], left_side=True, lower=True)
        log_norm = jnp.sum(jnp.log(abs(_diagonal(cholesky)))) + self.dimension * HALF_LOG_2PI
        return jnp.where(jnp.isinf(x).any(), -jnp.inf, -0.5 * jnp.sum(z * z) - log_norm)


class _Factored(Prepared):
    """A multivariate normal whose density, too, reuses a factor."""

    def log_prob(self, x: Any) -> jax.Array:
        return self.source._log_prob(self.table["cholesky"], x)
