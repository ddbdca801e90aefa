"""Means over stored draws, and their derivatives in the target's parameters.

The draws move by steps, so they stay fixed, and each is weighted by the target over its own
present value. Those weights are all one, and their derivatives are the scores.
"""

from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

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
    """The log of a power of the target."""

    target: Any
    power: float = field(metadata={"static": True})

    def __call__(self, x: PyTree) -> jax.Array:
        target = self.target
        return self.power * (target.log_prob(x) if isinstance(target, Distribution) else target(x))


def _scored(key: jax.Array, draws: _Listed, target: Any, f: Any, throw: bool) -> Any:
    """Return an estimate whose derivatives are the true ones."""
    n = draws.plan.draws
    # A covariance about the sample's own mean is short by one part in n.
    power = 1.0 if f is None else n / max(n - 1, 1)
    density = _Powered(target.prepared(1) if isinstance(target, Distribution) else target, power)
    dist = lax.stop_gradient(_Listed(draws.draws, density, draws.is_discrete))
    problem = Problem(dist, f, density, "rejection", self_normalized=True)
    return run(key, problem, draws.plan, throw).estimate


def log_normalizer(
    key: jax.Array, draws: PyTree, source: Problem, value: jax.Array, throw: bool
) -> jax.Array:
    """Give the log normaliser its derivatives."""
    args = key, _Listed(draws, None, source.dist.may_repeat), source.target
    return with_derivatives(value, partial(_log_mass, throw), args)


def _log_mass(throw: bool, args: Any) -> jax.Array:
    key, draws, target = args
    return _scored(key, draws, target, None, throw).log_normalizer.value


def mean(key: jax.Array, draws: PyTree, source: Problem, f: Closure, throw: bool) -> Estimate:
    """Average ``f`` over the draws. The target is evaluated only for a derivative."""
    dist = _Listed(draws, None, source.dist.may_repeat)
    args, plan = (key, dist, source.target, f), dist.plan
    problem = Problem(dist, f, None, "Draws.expect")
    moves = is_traced(args)
    problem = lax.stop_gradient(problem) if moves else problem
    outcome = run(key, problem, plan, throw)
    result = Estimate(*(getattr(outcome.estimate, each.name) for each in fields(Estimate)))
    result = replace(result, method=f"rejection, {plan.draws:,} draws")
    if moves:
        value = with_derivatives(result.value, partial(_mean, throw), args)
        if plan.draws == 1:
            value = inspected(value, partial(_needs_two, throw), source.target)
        result = replace(result, value=value)
    return settle(
        result, outcome.suspect, faults.examine, (key, problem, plan, outcome.findings), throw
    )


def _mean(throw: bool, args: Any) -> PyTree:
    key, draws, target, f = args
    return _scored(key, draws, target, f, throw).value


def _needs_two(throw: bool, *_: Any) -> jax.Array:
    if throw:
        raise IntegrationError(
            "jaxint: Draws.expect cannot be differentiated in the target's parameters from one "
            "draw, since that derivative is a covariance. Take two draws or more."
        )
    return jnp.float32(jnp.nan)
