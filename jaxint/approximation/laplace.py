"""Laplace's approximation: a normal distribution fitted at the mode."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxint.approximation.mode import Quadratic, derivatives, find_mode
from jaxint.approximation.model import Model, model_of
from jaxint.core.arrays import PyTree, dot
from jaxint.core.batching import in_chunks, map_points
from jaxint.core.compiling import Effort, compiled
from jaxint.core.derivatives import with_derivatives
from jaxint.core.estimate import Estimate, is_concrete
from jaxint.core.failure import Verdict, settle, show
from jaxint.core.status import Status, flag
from jaxint.distributions.base import Distribution
from jaxint.distributions.multivariate import MultivariateNormal
from jaxint.distributions.space import Constrained, Space
from jaxint.distributions.student import MultivariateStudentT

MAX_PARAMETERS = 10_000
_DIAGONALS = 8


class Fit(NamedTuple):
    """The numbers of a Laplace approximation."""

    mode: PyTree
    centre: jax.Array
    covariance: jax.Array
    log_evidence: Estimate


class Laplace(Distribution):
    """A Laplace approximation. It is also a distribution, on the natural scale.

    Attributes:
        mode: The mode of the unconstrained density, on the natural scale and shaped as ``init``.
        covariance: The inverse of the negative Hessian there, flat and unconstrained.
        log_evidence: The log of the density's integral, with an indication of its error.
    """

    fields = ("mode", "centre", "covariance", "log_evidence", "space")
    mode: PyTree
    centre: jax.Array
    covariance: jax.Array
    log_evidence: Estimate
    space: Space

    def __init__(self, fit: Fit, space: Space) -> None:
        vars(self).update(fit._asdict(), space=space)

    @property
    def status(self) -> jax.Array:
        """A ``Status`` code."""
        return self.log_evidence.status

    @property
    def ok(self) -> jax.Array:
        """Whether a mode was found."""
        return self.log_evidence.ok

    @property
    def dimension(self) -> int:
        return self.space.layout.size

    @property
    def support(self) -> PyTree:
        return Constrained(self.space, self).support

    def heavy_tailed(self, df: Any = 4.0) -> Distribution:
        """Return a Student's t with this centre and scale matrix, on the unconstrained scale.

        As a proposal it bounds the weights of a target whose tails are heavier than a normal's.
        """
        return Constrained(self.space, MultivariateStudentT(df, self.centre, self.covariance))

    def prepared(self, draws: int) -> Distribution:
        normal = MultivariateNormal(self.centre, self.covariance)
        return Constrained(self.space, normal.prepared(draws))

    def transform(self, tails: jax.Array, key: jax.Array | None) -> PyTree:
        return self.prepared(1).transform(tails, key)

    def log_prob(self, x: PyTree) -> jax.Array:
        return self.prepared(1).log_prob(x)

    def __repr__(self) -> str:
        mode = jax.tree.map(np.asarray, self.mode) if is_concrete(self.mode) else self.mode
        return f"Laplace fit at {show(mode)}; {self.log_evidence!r}"


def laplace(
    log_density: Callable[..., Any],
    init: PyTree,
    *,
    args: tuple[Any, ...] = (),
    support: Any = None,
    optimizer: Any = None,
    throw: bool = True,
) -> Laplace:
    r"""Fit a normal distribution at the mode that a climb from ``init`` reaches.

    .. math:: \log Z \approx \log p(\hat z) + \tfrac{d}{2} \log 2\pi - \tfrac12 \log \det H

    Here ``H`` is the negative Hessian at the mode. Bounded parameters are first mapped to the real
    line, with the Jacobian. The evidence's ``error`` indicates how far from normal the density is
    near this mode; it is no bound, and knows nothing of other modes. Derivatives are those of the
    formula, with the mode differentiated implicitly.

    Args:
        log_density: A function of the parameters and ``args`` that returns one number.
        init: A start: a number, an array or a pytree of them.
        args: Further arguments of ``log_density``.
        support: A pair ``(low, high)`` or an ``Interval``, or a dict of them by leaf.
        optimizer: An optax transformation to run before the Newton steps. By default, L-BFGS
            for more than 48 parameters and none for fewer.
        throw: If False, a failure gives NaN and a ``status`` and does not raise.

    Examples:
        >>> import jaxint
        >>> fit = jaxint.laplace(lambda x: -0.5 * ((x - 3000) / 20) ** 2, 0)
        >>> print(f"{fit.mode:.1f} {fit.covariance[0, 0]:.1f} {fit.log_evidence.value:.3f}")
        3000.0 400.0 3.915
    """
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"jaxint: optimizer must be like optax.adam(0.1), but it is {optimizer!r}.")
    model, start = model_of(log_density, init, support, args, "log_density", MAX_PARAMETERS)
    return fit_model(model, start, optimizer, throw)


def fit_model(model: Model, start: jax.Array, optimizer: Any, throw: bool) -> Laplace:
    """Fit a checked model from a flat start."""
    fit, failed, peak = _laplace(model, start, optimizer)
    return Laplace(settle(fit, failed, _examine, (model, start, peak), throw), model.space)


class Peak(NamedTuple):
    """The end of a search, and how the density falls away from it."""

    quadratic: Quadratic
    steps: jax.Array
    error: jax.Array
    is_level: jax.Array  # for each axis: the density does not fall on one side
    is_sheer: jax.Array  # for each axis: it falls far faster than its curvature says

    @property
    def status(self) -> jax.Array:
        """Whether there is a Laplace approximation here."""
        is_mode = self.quadratic.is_peak & ~jnp.any(self.is_level | self.is_sheer)
        is_lost = self.quadratic.value == -jnp.inf
        return jnp.maximum(flag(~is_mode, Status.NO_MODE), flag(is_lost, Status.NOT_FINITE))


@compiled(2, effort=Effort.SOME)
def _laplace(model: Model, start: jax.Array, optimizer: Any) -> tuple[Fit, jax.Array, Peak]:
    footprint = model.footprint()

    def search(model: Model, start: jax.Array) -> Peak:
        found = find_mode(model, model.space.unconstrain(start)[0], footprint, optimizer)
        return _survey(model, *found, footprint)

    peak = in_chunks(search, footprint * len(start))(model, start)
    return _fit_at(model, peak), peak.status != Status.OK, peak


def _survey(model: Model, top: Quadratic, steps: jax.Array, footprint: int) -> Peak:
    """Compare the density with its quadratic along each axis, and along some diagonals.

    Even and odd departures at sqrt(3) standard deviations give the sizes of the quartic and cubic
    terms in the expansion of the log evidence, which are added so that they cannot cancel.
    """
    size, dtype = len(top.point), top.point.dtype
    signs = np.random.default_rng(0).choice([-1, 1], (_DIAGONALS * (size > 1), size))
    offsets = jnp.concatenate([math.sqrt(3) * jnp.eye(size, dtype=dtype), signs.astype(dtype)])
    moves = dot(jnp.concatenate([offsets, -offsets]), top.factor.T)
    values = map_points(lambda move: model(top.point + move), footprint, moves)
    drops = jnp.where(jnp.isnan(values), jnp.inf, top.value - values).reshape(2, -1)
    axial = np.arange(len(offsets)) < size
    excess = jnp.clip(np.where(axial, 1.5, size / 2).astype(dtype)[None] - drops, -50 - size, 50)
    even, odd = (excess[0] + excess[1]) / 2, (excess[0] - excess[1]) / 2
    terms = jnp.where(axial, jnp.abs(even) / 3 + 5 / 18 * odd**2, jnp.abs(even) + odd**2 / 2)
    error = jnp.sum(jnp.log1p(terms) * np.where(axial, 1, 1 / _DIAGONALS).astype(dtype))
    error += np.finfo(dtype).eps * (2 * jnp.abs(top.value) + jnp.sum(2 / top.stiffness))
    least = drops.min(0)[:size]
    return Peak(top, steps, error, least < 0.01, least > 1e3)


def _fit_at(model: Model, peak: Peak) -> Fit:
    """Return the approximation at a peak, differentiable in the model."""
    top = peak.quadratic
    values = top.point, dot(top.factor, top.factor.T), top.log_mass
    centre, covariance, log_mass = with_derivatives(
        values, _formula, (model, top.point, top.factor)
    )
    evals = peak.steps + 2 * (len(centre) + _DIAGONALS * (len(centre) > 1))
    evidence = Estimate(
        log_mass, peak.error, evals, peak.status, None, math.inf, "log evidence", "Laplace"
    )
    return Fit(model.space.natural(centre), centre, covariance, evidence)


def _formula(args: tuple[Model, jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
    """The centre, the covariance and, up to a constant, the log evidence, for differentiating."""
    model, centre, factor = args

    def whitened(c: jax.Array) -> jax.Array:
        return model(centre + dot(factor, c))

    def solve(linear: Callable[[jax.Array], jax.Array], target: jax.Array) -> jax.Array:
        unit = jnp.eye(len(target), dtype=target.dtype)
        return jnp.linalg.solve(map_points(linear, footprint, unit), target)

    footprint = model.footprint()
    c = lax.custom_root(jax.grad(whitened), jnp.zeros_like(centre), lambda _, known: known, solve)
    value, _, hessian = derivatives(whitened, c, footprint)
    root = jnp.linalg.cholesky(-hessian)
    half = solve_triangular(root, factor.T, lower=True)
    return centre + dot(factor, c), dot(half.T, half), value - jnp.sum(jnp.log(jnp.diagonal(root)))


def _examine(model: Model, start: jax.Array, peak: Peak) -> Verdict:
    point = model.space.natural(peak.quadratic.point)
    facts = {"layout": model.space.layout, "start": start, "point": point, "peak": peak}
    return Verdict(peak.status, facts, "laplace", _explain)


def explain_start(start: PyTree) -> str:
    """Say that a search could not begin."""
    return (
        f"found the log density or its derivatives nan or infinite at the start, {show(start)}, "
        "and near it. Check the data for nan, start where the density is positive, and give "
        "bounded parameters a support."
    )


def _explain(status: Status, facts: dict[str, Any]) -> str:
    layout, peak = facts["layout"], facts["peak"]
    if status == Status.NOT_FINITE:
        return explain_start(layout.unflatten(facts["start"]))
    axis = None
    if not peak.quadratic.is_stationary:
        cause = "is still rising along {}: it may be unbounded, or peak on a boundary or a kink"
        remedy = "Give bounded parameters a support and unbounded ones a proper prior"
    elif peak.is_sheer.any() and not peak.is_level.any():
        axis = np.argmax(peak.is_sheer)
        cause = "has no curvature along {} to match how it falls"
        remedy = "Use posterior, which does not need a normal shape"
    else:
        axis = np.argmax(peak.is_level)
        cause = "does not fall away along {}: it is flat, or has no top that way"
        remedy = "Give that parameter a proper prior, or a support if it is bounded, or remove it"
    cause = cause.format(layout.names()[peak.quadratic.culprit(axis)])
    return f"found no mode. At {show(facts['point'])} the log density {cause}. {remedy}."
