"""The path that every sampling estimator takes: stream, assess, probe, attach derivatives."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxint.core.arrays import PyTree, total_size
from jaxint.core.batching import in_chunks
from jaxint.core.compiling import Effort, compiled
from jaxint.core.estimate import Count, Estimate
from jaxint.core.failure import settle
from jaxint.core.status import gravest
from jaxint.core.structure import Trait, traits
from jaxint.distributions.joint import draw_shape
from jaxint.sampling import faults, probes
from jaxint.sampling.assess import Readings, allow_for_support, allow_for_tails, assess
from jaxint.sampling.gradients import Run, differentiable
from jaxint.sampling.points import SOBOL_FROM, Plan
from jaxint.sampling.problem import Answer, Problem
from jaxint.sampling.stream import Totals, stream


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class WeightedEstimate(Estimate):
    """An ``Estimate`` from importance sampling.

    Attributes:
        log_normalizer: The log of the target's total mass.
        ess: The effective sample size, ``sum(w)**2 / sum(w**2)``.
        pareto_k: The tail index of the weights; above 0.7 they cannot be trusted.
        points: With ``keep=True``, the draws.
        log_weights: With ``keep=True``, their log weights, not normalised.
    """

    log_normalizer: Estimate
    ess: jax.Array
    pareto_k: jax.Array
    points: PyTree = None
    log_weights: jax.Array | None = None


class Outcome(NamedTuple):
    """An estimate that has yet to be settled, with the status and the bare error of each number."""

    estimate: Any
    statuses: PyTree
    errors: PyTree
    suspect: jax.Array
    findings: faults.Findings


def estimate(key: jax.Array, problem: Problem, plan: Plan, throw: bool) -> Any:
    """Run a problem, and return its ``Estimate`` or fail."""
    result, _, _, suspect, findings = run(key, problem, plan, throw)
    return settle(result, suspect, faults.examine, (key, problem, plan, findings), throw)


def run(key: jax.Array, problem: Problem, plan: Plan, throw: bool) -> Outcome:
    """Stream and conclude. They are two programs, as only the first repays a slow compilation."""
    return conclude(key, problem, plan, stream(key, problem, plan), throw)


def effort_to_conclude(key: jax.Array, problem: Problem, plan: Plan, *_: Any) -> Effort:
    """Optimise only if the probes, which evaluate the problem, would otherwise be felt."""
    is_felt = plan.draws >= SOBOL_FROM and total_size(problem) > min(plan.draws // 32, 1500)
    return Effort.SOME if is_felt else Effort.LITTLE


@compiled(4, effort=effort_to_conclude)
def conclude(key: jax.Array, problem: Problem, plan: Plan, totals: Totals, throw: bool) -> Outcome:
    """Turn the totals of a stream into a differentiable estimate."""
    frozen = lax.stop_gradient(problem).prepared(1)
    footprint = frozen.footprint()
    survey = in_chunks(partial(_survey, footprint), footprint * probes.POINTS)
    readings, findings = survey(key, frozen, plan, totals)

    gather = partial(_gather, problem, readings)
    answer, scale = gather("value"), gather("scale")
    replay = Run(problem, key, plan, answer, scale, totals.marks)
    statuses = gather("status")
    errors = jax.tree.map(lambda e, s: jnp.where(s, jnp.inf, e), gather("error"), statuses)
    normalizer, result = (
        Estimate(
            value, error, Count(plan.draws), gravest(*jax.tree.leaves(status)), replicates,
            plan.dof, quantity, str(plan),
        )
        for value, error, status, replicates, quantity in zip(
            differentiable(replay, throw), errors, statuses, gather("replicates"),
            ("log normaliser", "log mean" if problem.log else "mean"), strict=True,
        )
    )  # fmt: skip
    if readings.ess is not None and readings.pareto_k is not None:
        if problem.f is None:
            result = normalizer if problem.log else _exponentiated(normalizer)
        result = WeightedEstimate(
            **vars(result), log_normalizer=normalizer, ess=readings.ess, pareto_k=readings.pareto_k
        )
    suspect = faults.is_suspect(frozen, findings)
    return Outcome(result, statuses.value, gather("error").value, suspect, findings)


def _exponentiated(log: Estimate) -> Estimate:
    value = jnp.exp(log.value)
    error = lax.stop_gradient(value) * log.error + jnp.finfo(value.dtype).tiny
    error, replicates = jnp.where(log.ok, error, jnp.inf), jnp.exp(log.replicates)
    return replace(log, value=value, error=error, replicates=replicates, quantity="normaliser")


def _traits(problem: Problem) -> list[Trait]:
    """Return how each leaf of the result of ``f`` may vary."""
    if problem.f is None:
        return []
    x = draw_shape(problem.dist)
    kinds = traits(problem.f, (x,), [Trait.VARIES] * len(jax.tree.leaves(x)))
    return [kind | Trait.JUMPS if kind and problem.dist.may_repeat else kind for kind in kinds]


def _gather(problem: Problem, readings: Readings, name: str) -> Answer:
    """Return one field of every reading, shaped as an answer."""
    normalizer, structure = readings.log_normalizer, jax.tree.structure(problem.output())
    values = jax.tree.unflatten(structure, [getattr(reading, name) for reading in readings.values])
    return Answer(None if normalizer is None else getattr(normalizer, name), values)


def _survey(
    footprint: int, key: jax.Array, problem: Problem, plan: Plan, totals: Totals
) -> tuple[Readings, faults.Findings]:
    """Read the totals, and allow for what lies where the points do not go."""
    readings, missed = assess(problem, plan, totals, _traits(problem)), None
    answer = _gather(problem, readings, "value")
    if plan.draws >= SOBOL_FROM and problem.dist.dimension:
        shifts = probes.in_the_tails(key, problem, plan, answer, footprint)
        readings = allow_for_tails(problem, readings, *shifts)
    if problem.target is not None:
        outside = probes.outside_support(key, problem, plan, answer, footprint)
        if outside is not None:
            readings, matters = allow_for_support(problem, readings, outside.shift)
            missed = matters, outside.point
    return readings, faults.Findings(totals.marks.faulty, missed)
