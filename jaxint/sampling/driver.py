"""The path that every sampling estimator takes: stream, assess, probe, attach derivatives."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxint.core.arrays import PyTree
from jaxint.core.batching import block_budget, in_chunks
from jaxint.core.compiling import compiled
from jaxint.core.estimate import Count, Estimate
from jaxint.core.failure import settle
from jaxint.core.status import Status, flag, gravest
from jaxint.core.structure import Trait, traits
from jaxint.distributions.joint import draw_shape
from jaxint.sampling import faults, probes
from jaxint.sampling.assess import Reading, Readings, assess, widened
from jaxint.sampling.gradients import Run, differentiable
from jaxint.sampling.points import SOBOL_FROM, Plan, Points
from jaxint.sampling.problem import Answer, Problem
from jaxint.sampling.stream import block_footprint, stream

_FAR_TAIL = 10  # errors' worth of unreached tail past which the error bar is void
_MISSED = 1e-3  # the share of the integral outside the support past which there is no answer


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
    """An estimate that has yet to be settled. ``statuses`` has one code for each of its numbers."""

    estimate: Any
    statuses: PyTree
    suspect: jax.Array
    findings: faults.Findings


def estimate(key: jax.Array, problem: Problem, plan: Plan, throw: bool) -> Any:
    """Run a problem, and return its ``Estimate`` or fail."""
    result, suspect, findings = _compiled_run(key, problem, plan, throw)
    return settle(result, suspect, faults.examine, (key, problem, plan, findings), throw)


@compiled(3)
def _compiled_run(key: jax.Array, problem: Problem, plan: Plan, throw: bool) -> Any:
    outcome = run(key, problem, plan, throw)
    return outcome.estimate, outcome.suspect, outcome.findings


def run(key: jax.Array, problem: Problem, plan: Plan, throw: bool) -> Outcome:
    """Trace a whole run."""
    frozen = lax.stop_gradient(problem).prepared(plan.draws)
    footprint = frozen.footprint()
    shapes, kinds = _describe(frozen)
    lane = min(block_footprint(footprint, plan.replicates) * plan.length, block_budget())
    survey = in_chunks(partial(_survey, shapes, kinds, footprint), max(lane, footprint))
    readings, findings, first_counted, has_dropped = survey(key, frozen, plan)

    gather = partial(_gather, jax.tree.structure(shapes), readings)
    replay = Run(problem, key, plan, gather("value"), gather("scale"), first_counted, has_dropped)
    answer = differentiable(replay, throw)
    statuses, replicates = gather("status"), gather("replicates")
    errors = jax.tree.map(lambda e, s: jnp.where(s, jnp.inf, e), gather("error"), statuses)

    def fields(part: str, quantity: str) -> tuple[Any, ...]:
        value, error, status, each = (getattr(x, part) for x in (answer, errors, statuses, replicates))
        status = gravest(*jax.tree.leaves(status))
        return value, error, Count(plan.draws), status, each, plan.dof, quantity, str(plan)

    result = Estimate(*fields("value", "log mean" if problem.log else "mean"))
    if readings.ess is not None and readings.pareto_k is not None:
        normalizer = Estimate(*fields("log_normalizer", "log normaliser"))
        own = _normalizer(normalizer, problem.log) if problem.f is None else result
        result = WeightedEstimate(
            **vars(own), log_normalizer=normalizer, ess=readings.ess, pareto_k=readings.pareto_k
        )
    return Outcome(result, statuses.value, faults.is_suspect(frozen, findings), findings)


def _normalizer(log: Estimate, keep_log: bool) -> Estimate:
    if keep_log:
        return log
    value = jnp.exp(log.value)
    error = jnp.where(log.ok, lax.stop_gradient(value) * log.error, jnp.inf)
    error += jnp.finfo(value.dtype).tiny
    return replace(log, value=value, error=error, replicates=jnp.exp(log.replicates), quantity="normaliser")


def _describe(problem: Problem) -> tuple[PyTree, list[Trait]]:
    """Return the shapes of the result of ``f``, and how each of its leaves may vary."""
    if problem.f is None:
        return None, []
    x = draw_shape(problem.dist)
    kinds = traits(problem.f, (x,), [True] * len(jax.tree.leaves(x)))
    if problem.dist.may_repeat:
        kinds = [kind | Trait.JUMPS if kind else kind for kind in kinds]
    return jax.eval_shape(lambda x: problem.f(x), x), kinds


def _gather(structure: Any, readings: Readings, name: str) -> Answer:
    """Return one field of every reading, shaped as an answer."""
    normalizer = readings.log_normalizer
    values = structure.unflatten([getattr(reading, name) for reading in readings.values])
    return Answer(None if normalizer is None else getattr(normalizer, name), values)


def _survey(
    shapes: PyTree, kinds: list[Trait], footprint: int, key: jax.Array, problem: Problem, plan: Plan
) -> tuple[Readings, faults.Findings, jax.Array, jax.Array]:
    """Do all the work that is not differentiated."""
    points = Points.of(key, plan, problem.dist.dimension)
    totals = stream(problem, points, shapes, footprint)
    readings = assess(problem, plan, totals, kinds)
    answer = _gather(jax.tree.structure(shapes), readings, "value")
    if plan.draws >= SOBOL_FROM and problem.dist.dimension:
        readings = _allow_for_tails(problem, readings, probes.beyond_reach(problem, points, answer, footprint))
    missed = None
    if problem.target is not None:
        outside = probes.outside_support(problem, points, answer, footprint)
        if outside is not None:
            readings, matters = _allow_for_support(problem, readings, outside.shift)
            missed = matters, outside.point
    findings = faults.Findings(totals.first_faulty, missed)
    return readings, findings, totals.first_counted, totals.has_dropped


def _allow_for_tails(problem: Problem, readings: Readings, shift: Answer) -> Readings:
    def allow(reading: Reading, shift: jax.Array, status: Status) -> Reading:
        return widened(reading, shift, flag(~(shift <= _FAR_TAIL * reading.error), status))

    pairs = zip(readings.values, jax.tree.leaves(shift.value), strict=True)
    values = [allow(reading, own, Status.HEAVY_TAIL) for reading, own in pairs]
    normalizer = readings.log_normalizer
    if normalizer is not None:
        normalizer = allow(normalizer, shift.log_normalizer, Status.COLLAPSED_WEIGHTS)
        if problem.self_normalized:
            values = [r._replace(status=jnp.maximum(r.status, normalizer.status)) for r in values]
    return readings._replace(values=values, log_normalizer=normalizer)


def _allow_for_support(problem: Problem, readings: Readings, shift: Answer) -> tuple[Readings, jax.Array]:
    """Also say whether the result itself is spoilt, and not only a known normaliser's estimate."""
    assert readings.log_normalizer is not None
    pairs = list(zip([readings.log_normalizer, *readings.values], jax.tree.leaves(shift), strict=True))
    large = [own > _MISSED * reading.scale for reading, own in pairs]
    normalizer, *values = (
        widened(reading, own, flag(is_large, Status.PARTIAL_COVER))
        for (reading, own), is_large in zip(pairs, large, strict=True)
    )
    vital = large if problem.self_normalized or problem.f is None else large[1:]
    matters = jnp.any(jnp.stack([is_large.any() for is_large in vital]))
    return readings._replace(values=values, log_normalizer=normalizer), matters
