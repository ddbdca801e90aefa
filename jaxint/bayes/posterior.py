"""``posterior``: find the modes, adapt a proposal, then sample it with Sobol' points."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.approximation.laplace import explain_start
from jaxint.approximation.model import Model, model_of
from jaxint.bayes.adapt import adapt
from jaxint.bayes.proposal import MAX_COMPONENTS, Proposal
from jaxint.bayes.result import Posterior, Settings, Source
from jaxint.bayes.search import Modes, find_modes
from jaxint.core.arrays import PyTree, choice, count
from jaxint.core.batching import either
from jaxint.core.bits import as_key
from jaxint.core.compiling import Effort, compiled, pipelined
from jaxint.core.estimate import Estimate
from jaxint.core.failure import Verdict, settle, show
from jaxint.core.status import Status, flag, gravest
from jaxint.distributions.space import Space
from jaxint.sampling import faults
from jaxint.sampling.assess import FEW_WITNESSES
from jaxint.sampling.driver import conclude, effort_to_conclude
from jaxint.sampling.points import SOBOL_FROM, Plan, plan
from jaxint.sampling.problem import Problem
from jaxint.sampling.stream import Totals, stream

MAX_PARAMETERS = 1000
_FEWEST_EFFECTIVE = 100
_MOST_LOST = 1e-3


def posterior(
    key: jax.Array,
    log_joint: Callable[..., Any],
    init: PyTree,
    *,
    args: tuple[Any, ...] = (),
    support: Any = None,
    n: int | None = None,
    proposal: str = "auto",
    throw: bool = True,
) -> Posterior:
    r"""Compute a Bayesian posterior and its evidence, with no tuning and no chains.

    .. math:: Z = \int p(x, \theta)\,d\theta, \quad E[f | x] = \int f\,p(x, \theta)\,d\theta / Z

    It climbs to the modes from several starts, fits a heavy-tailed proposal to them, and weighs
    scrambled Sobol' draws from it. Each ``error`` is one standard error. If the weights cannot
    support one it raises, as it does for an improper posterior. No search can promise to find a
    narrow mode that is far from every start.

    Args:
        key: A PRNG key of either kind.
        log_joint: A function of the parameters and ``args``: log prior plus log likelihood, on the
            parameters' natural scale, with no Jacobian.
        init: A rough start: a number, an array or a pytree of them.
        args: Further arguments of ``log_joint``. The results are differentiable in them.
        support: A pair ``(low, high)`` or an ``Interval``, or a dict of them by leaf.
        n: The number of final draws, 1,024 at least. By default 32,768, and twice that from eight
            parameters on, where Sobol' points gain less.
        proposal: ``"student"``, a heavy-tailed mixture over the modes, which ``"auto"`` picks.
        throw: If False, a failure gives NaN and a ``status`` and does not raise.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxint
        >>> def log_joint(p, heads, tails):
        ...     return heads * jnp.log(p) + tails * jnp.log1p(-p)
        >>> post = jaxint.posterior(jax.random.key(0), log_joint, 0.5, args=(7, 1), support=(0, 1))
        >>> print(f"{post.mean.value:.3f} {jnp.exp(-post.log_evidence.value):.1f}")
        0.800 72.0
    """
    key = as_key(key)
    choice(proposal, "proposal", ("auto", "student"))
    model, start = model_of(log_joint, init, support, args, "log_joint", MAX_PARAMETERS)
    n = (2**15 if len(start) < 8 else 2**16) if n is None else count(n, "n")
    if n < SOBOL_FROM:
        raise ValueError(f"jaxint: posterior needs n >= {SOBOL_FROM:,} to check its fit, not {n}.")
    # The result evaluates the model again later, when the caller's arrays may have changed.
    model = jax.tree.map(lambda x: x if isinstance(x, jax.Array | float) else np.array(x), model)
    settings = Settings(plan(n, "sobol", len(start) + 2), throw)

    modes, fitted = _first_attempt(key, model, start, settings)
    fitted = either(fitted.needs_mixture, _escalate, key, model, modes, settings, fitted)
    clues = key, model, start, modes, settings, fitted
    summary = settle(fitted.summary, fitted.suspect, _examine, clues, throw)
    source = Source(key, model, fitted.proposal, fitted.is_mixture, settings)
    return Posterior(**summary._asdict(), source=source)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Powers:
    """The parameters on their natural scale, above their squared distances from a central point."""

    space: Space
    centres: jax.Array

    @property
    def output(self) -> jax.core.ShapedArray:
        return jax.core.ShapedArray((2, self.space.layout.size), self.centres.dtype)

    def origin(self) -> jax.Array:
        return lax.stop_gradient(self.space.constrain(self.centres[0])[0])

    def __call__(self, z: jax.Array) -> jax.Array:
        x = self.space.constrain(z)[0]
        square = jnp.minimum(jnp.square(x - self.origin()), jnp.finfo(x.dtype).max ** 0.75)
        return jnp.where(jnp.arange(2)[:, None] == 0, x[None], square[None])


class _Summary(NamedTuple):
    log_evidence: Estimate
    mean: Estimate
    sd: PyTree
    ess: jax.Array
    pareto_k: jax.Array


class _Fitted(NamedTuple):
    summary: _Summary
    proposal: Proposal
    is_mixture: jax.Array
    needs_mixture: jax.Array
    is_poor: jax.Array
    suspect: jax.Array
    findings: faults.Findings


def _problem(model: Model, proposal: Proposal) -> Problem:
    powers = _Powers(model.space, proposal.centres)
    return Problem(proposal, powers, model, "posterior", self_normalized=True)


def _fit(
    components: int, key: jax.Array, model: Model, start: Proposal, modes: Modes, settings: Settings
) -> _Fitted:
    problem = _problem(model, adapt(components, key, model, start))
    totals = stream(key, problem, settings.plan)
    return _summarise(key, problem, settings.plan, totals, modes, settings.throw)


@pipelined
def _first_attempt(
    key: jax.Array, model: Model, start: jax.Array, settings: Settings
) -> tuple[Modes, _Fitted]:
    modes = find_modes(model, start)
    return modes, _fit(1, key, model, modes.proposal, modes, settings)


def _escalate(
    is_needed: bool, key: jax.Array, model: Model, modes: Modes, settings: Settings, single: _Fitted
) -> _Fitted:
    """Go on to a mixture, which starts from the modes if there are several."""
    if not is_needed:
        return single
    start = _select(modes.is_mixed, modes.proposal, single.proposal)
    return _select(
        single.needs_mixture, _fit(MAX_COMPONENTS, key, model, start, modes, settings), single
    )


@compiled(effort=Effort.LITTLE)
def _select(condition: jax.Array, chosen: PyTree, otherwise: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


@compiled(5, effort=effort_to_conclude)
def _summarise(
    key: jax.Array, problem: Problem, plan: Plan, totals: Totals, modes: Modes, throw: bool
) -> _Fitted:
    outcome = conclude(key, problem, plan, totals, throw)
    proposal: Any = problem.dist
    weighted, unflatten = outcome.estimate, proposal.space.layout.unflatten

    evidence = replace(weighted.log_normalizer, quantity="log evidence")
    if proposal.has_ends:
        lost = lax.stop_gradient(proposal).mass_past_ends()
        status = jnp.maximum(evidence.status, flag(lost > _MOST_LOST, Status.UNRESOLVED))
        evidence = replace(evidence, error=evidence.error + lost, status=status)
    first, second = weighted.value
    variance = jnp.maximum(second - jnp.square(first - problem.f.origin()), 0)
    # A variance that is known this well exists, and then so does the mean.
    has_variance = outcome.errors[1] < 0.1 * second
    is_vouched = has_variance & (outcome.statuses[0] == Status.HEAVY_TAIL)
    error = jnp.where(is_vouched, FEW_WITNESSES * outcome.errors[0], weighted.error[0])
    mean = replace(
        evidence,
        value=unflatten(first),
        error=unflatten(error),
        status=gravest(jnp.where(is_vouched, 0, outcome.statuses[0])),
        replicates=unflatten(weighted.replicates[0]),
        quantity="posterior mean",
    )
    sd = jnp.where(has_variance & (error < jnp.inf), jnp.sqrt(variance), jnp.inf)
    summary = _Summary(evidence, mean, unflatten(sd), weighted.ess, weighted.pareto_k)

    is_poor = ~evidence.ok | ~(weighted.ess >= _FEWEST_EFFECTIVE) | modes.is_crowded
    # A density that is still rising far from every draw is a funnel: healthy weights miss it.
    is_poor |= ~modes.top.is_peak & ~proposal.is_near(modes.top.point)
    # In few dimensions a mixture is cheap, and uneven weights often hide a curved ridge.
    is_uneven = weighted.ess < 0.85 * 0.9 ** len(first) * float(plan.draws)
    return _Fitted(
        summary,
        proposal.resized(MAX_COMPONENTS),
        is_mixture=jnp.bool_(len(proposal.shares) > 1),
        needs_mixture=modes.is_mixed | is_poor | is_uneven | ~mean.ok,
        is_poor=is_poor,
        suspect=outcome.suspect | is_poor,
        findings=outcome.findings,
    )


@compiled(effort=Effort.LITTLE)
def _examine(
    key: jax.Array, model: Model, start: jax.Array, modes: Modes, settings: Settings, fit: _Fitted
) -> Verdict:
    sampled = faults.examine(key, _problem(model, fit.proposal), settings.plan, fit.findings)
    # With no peak to hold it, the proposal strays so far that any NaN it meets is beside the point.
    has_strayed = ~modes.top.is_peak & (modes.top.is_stationary | fit.is_poor)
    status = jnp.where(has_strayed, flag(sampled.status != 0, Status.POOR_PROPOSAL), sampled.status)
    is_lost = modes.top.value == -jnp.inf
    status = gravest(
        status, flag(fit.is_poor, Status.POOR_PROPOSAL), flag(is_lost, Status.NOT_FINITE)
    )
    facts = {
        "layout": model.space.layout,
        "start": start,
        "point": model.space.natural(modes.top.point),
        "top": modes.top,
        "is_crowded": modes.is_crowded,
        "doubt": fit.summary.log_evidence.status,
        "ess": fit.summary.ess,
        "k": fit.summary.pareto_k,
        "plan": settings.plan,
        "sampled": sampled.facts,
    }
    return Verdict(status, facts, "posterior", _explain)


def _explain(status: Status, facts: dict[str, Any]) -> str:
    layout, top = facts["layout"], facts["top"]
    if top.value == -jnp.inf:
        return explain_start(layout.unflatten(facts["start"]))
    if status == Status.NOT_FINITE:
        return faults.explain(status, facts["sampled"])
    if facts["is_crowded"]:
        return (
            f"found more modes than it can follow, the highest at {show(facts['point'])}. If they "
            "are relabellings of each other, reparameterise so that the labels have one order."
        )
    if facts["doubt"] == Status.UNRESOLVED:
        return f"cannot give an answer: {Status.UNRESOLVED.reason}."
    weights = (
        f"cannot trust its weights: {facts['ess']:.0f} effective draws of {facts['plan'].draws:,}, "
        f"Pareto k {facts['k']:.2f}."
    )
    if top.is_peak:
        return (
            f"{weights} Around the mode at {show(facts['point'])} it is far from normal, "
            "or it is improper. Check that each prior is proper, write a hierarchy in its "
            "non-centred form, bound parameters where the density loses precision, or use MCMC."
        )
    return (
        f"{weights} At {show(facts['point'])} the density has no peak along "
        f"{layout.names()[top.culprit()]}, so it may be improper, or a funnel. Give bounded "
        "parameters a support and each a proper prior, and write a hierarchy non-centred."
    )
