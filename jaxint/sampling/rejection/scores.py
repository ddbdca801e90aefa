"""Means over stored draws, and their derivatives in the target's parameters.

The draws move by steps, so they stay fixed, and each is weighted by the target over its own
present value. Those weights are all one, and their derivatives are the scores.
"""

from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import PyTree, is_traced
from jaxint.core.closure import Closure
from jaxint.core.derivatives import inspected, with_derivatives
from jaxint.core.estimate import Estimate
from jaxint.core.failure import IntegrationError, settle
from jaxint.distributions.base import Distribution
from jaxint.sampling import faults
from jaxint.sampling.driver import run
from jaxint.sampling.gradients.replay import WANTS_REPLICATES
from jaxint.sampling.points import REPLICATES, Plan
from jaxint.sampling.problem import Problem


class _Listed(Distribution):
    """Stored draws, for a listed plan. ``density`` is the log density that they follow."""

    fields = ("draws", "density")
    settings = ("is_discrete",)
    draws: PyTree
    density: Any
    is_discrete: bool

    def __init__(self, draws: PyTree, density: Any, is_discrete: bool) -> None:
        vars(self).update(draws=draws, density=density, is_discrete=is_discrete)

    @property
    def plan(self) -> Plan:
        """The plan that visits each draw once."""
        n = len(jax.tree.leaves(self.draws)[0])
        return Plan(False, n, min(n, REPLICATES), is_listed=True)

    @property
    def dimension(self) -> int:
        return 0

    @property
    def support(self) -> None:
        return None

    @property
    def may_repeat(self) -> bool:
        return self.is_discrete

    def transform(self, tails: jax.Array, key: Any) -> PyTree:
        row = jax.random.key_data(key)[1] % np.uint32(self.plan.draws)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[row], self.draws)

    def log_prob(self, x: PyTree) -> jax.Array:
        return self.density(x)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Powered:
    """The log of a power of the target over its mass."""

    target: Any
    power: float = field(metadata={"static": True})
    log_mass: Any = 0.0

    def __call__(self, x: PyTree) -> jax.Array:
        target = self.target
        log_density = target.log_prob(x) if isinstance(target, Distribution) else target(x)
        return self.power * (log_density - self.log_mass)


class _Origin(NamedTuple):
    """Draws, and what they came from."""

    key: jax.Array
    draws: _Listed
    target: Any
    proposal: Distribution
    log_mass: Estimate

    @classmethod
    def of(cls, key: jax.Array, draws: PyTree, source: Problem, log_mass: Estimate) -> "_Origin":
        listed = _Listed(draws, None, source.dist.may_repeat)
        return cls(key, listed, source.target, *lax.stop_gradient((source.dist, log_mass)))


def _scored(throw: bool, origin: _Origin, f: Any) -> Any:
    """Return an estimate whose derivatives are the true ones. Jumps are met by the proposal."""
    draws, target, n = origin.draws, origin.target, origin.draws.plan.draws
    # A covariance about the sample's own mean is short by one part in n.
    power = 1.0 if f is None else n / max(n - 1, 1)
    target = target.prepared(1) if isinstance(target, Distribution) else target
    density = _Powered(target, power)
    dist = lax.stop_gradient(_Listed(draws.draws, density, draws.is_discrete))
    normalised, error = _Powered(target, 1.0, origin.log_mass.value), origin.log_mass.error
    outline = Problem(origin.proposal, f, normalised, "rejection", True), jnp.minimum(error, 1)
    problem = Problem(dist, f, density, "rejection", True, outline=outline)
    return run(origin.key, problem, draws.plan, throw).estimate


def _attached(throw: bool, own: Estimate, origin: _Origin, f: Closure | None) -> Estimate:
    """Give a mean of ``f``, or without one the log normaliser, its derivatives."""
    value, replicates = with_derivatives(
        (own.value, own.replicates), partial(_read, throw), (origin, f)
    )
    return replace(own, value=value, replicates=replicates)


def _read(throw: bool, args: tuple[_Origin, Closure | None]) -> tuple[PyTree, PyTree]:
    result = _scored(throw, *args)
    result = result.log_normalizer if args[1] is None else result
    return result.value, result.replicates


def log_normalizer(
    key: jax.Array, draws: PyTree, source: Problem, own: Estimate, throw: bool
) -> Estimate:
    """Give the log normaliser its derivatives."""
    origin = _Origin.of(key, draws, source, own)
    # The value has no replicates, but its gradient has.
    stand_ins = jnp.full(origin.draws.plan.replicates, own.value)
    result = _attached(throw, replace(own, replicates=stand_ins), origin, None)
    return result if WANTS_REPLICATES.value else replace(result, replicates=None)


def mean(
    key: jax.Array, draws: PyTree, source: Problem, log_mass: Estimate, f: Closure, throw: bool
) -> Estimate:
    """Average ``f`` over the draws. The target is evaluated only for a derivative."""
    moves = is_traced((key, draws, source.target, f))
    dist = _Listed(draws, None, source.dist.may_repeat)
    problem, plan = Problem(dist, f, None, "Draws.expect"), dist.plan
    problem = lax.stop_gradient(problem) if moves else problem
    outcome = run(key, problem, plan, throw)
    result = Estimate(*(getattr(outcome.estimate, each.name) for each in fields(Estimate)))
    result = replace(result, method=f"rejection, {plan.draws:,} draws")
    if moves:
        result = _attached(throw, result, _Origin.of(key, draws, source, log_mass), f)
        if plan.draws == 1:
            value = inspected(result.value, partial(_needs_two, throw), source.target)
            result = replace(result, value=value)
    return settle(
        result, outcome.suspect, faults.examine, (key, problem, plan, outcome.findings), throw
    )


def _needs_two(throw: bool, *_: Any) -> jax.Array:
    if throw:
        raise IntegrationError(
            "jaxint: Draws.expect cannot be differentiated in the target's parameters from one "
            "draw, since that derivative is a covariance. Take two draws or more."
        )
    return jnp.float32(jnp.nan)
