"""``posterior``: find the modes, adapt a proposal, then sample it with Sobol' points."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxint.approximation.laplace import explain_start
from jaxint.approximation.model import Model, model_of
from jaxint.bayes.adapt import adapt
from jaxint.bayes.proposal import Proposal
from jaxint.bayes.result import Posterior, Settings, Source
from jaxint.bayes.search import MAX_MODES, Modes, find_modes
from jaxint.core.arrays import PyTree, choice, count
from jaxint.core.batching import either
from jaxint.core.bits import as_key
from jaxint.core.compiling import compiled
from jaxint.core.estimate import Estimate
from jaxint.core.failure import Verdict, settle, show
from jaxint.core.status import Status, flag, gravest
from jaxint.distributions.space import Space
from jaxint.sampling import faults
from jaxint.sampling.driver import run
from jaxint.sampling.points import SOBOL_FROM, plan
from jaxint.sampling.problem import Problem

DEFAULT_DRAWS = 2**15
MAX_PARAMETERS = 1000
_FEWEST_EFFECTIVE = 100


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

    .. math:: Z = \int p(x, \theta)\,d\theta, \qquad E[f \mid x] = \frac1Z \int f\,p(x, \theta)\,d\theta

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
        n: The number of final draws: 32,768 by default, and 1,024 at least.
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
    n = DEFAULT_DRAWS if n is None else count(n, "n")
    if n < SOBOL_FROM:
        raise ValueError(f"jaxint: posterior needs n >= {SOBOL_FROM:,} to check its fit, not {n}.")
    model, start = model_of(log_joint, init, support, args, "log_joint", MAX_PARAMETERS)
    settings = Settings(plan(n, "sobol", len(start) + 2), throw)

    modes = find_modes(model, start)
    fitted = either(modes.is_mixed, _fit, key, model, modes, settings)
    clues = key, model, start, modes, settings, fitted
    summary = settle(fitted.summary, fitted.suspect, _examine, clues, throw)
    return Posterior(*summary, Source(key, model, fitted.proposal, modes.is_mixed, settings))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Powers:
    """The parameters on their natural scale, above their squared distances from the main mode."""

    space: Space
    mode: jax.Array

    def __call__(self, z: jax.Array) -> jax.Array:
        x = self.space.constrain(z)[0]
        square = jnp.minimum(jnp.square(x - self.mode), jnp.finfo(x.dtype).max ** 0.75)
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
    suspect: jax.Array
    is_poor: jax.Array
    findings: faults.Findings


def _problem(model: Model, proposal: Proposal) -> Problem:
    mode = lax.stop_gradient(model.space.constrain(proposal.centres[0])[0])
    return Problem(proposal, _Powers(model.space, mode), model, "posterior", self_normalized=True)


@compiled(0)
def _fit(is_mixed: bool, key: jax.Array, model: Model, modes: Modes, settings: Settings) -> _Fitted:
    proposal = adapt(key, model, modes.proposal if is_mixed else modes.proposal.first())
    problem = _problem(model, proposal)
    outcome = run(key, problem, settings.plan, settings.throw)
    weighted, unflatten = outcome.estimate, model.space.layout.unflatten

    evidence = replace(weighted.log_normalizer, quantity="log evidence")
    (first, second), has_moment = weighted.value, outcome.statuses == Status.OK
    mean = replace(
        evidence,
        value=unflatten(first),
        error=unflatten(weighted.error[0]),
        status=gravest(outcome.statuses[0]),
        replicates=unflatten(weighted.replicates[0]),
        quantity="posterior mean",
    )
    variance = jnp.maximum(second - jnp.square(first - problem.f.mode), 0)
    is_steady = has_moment[1] | (weighted.replicates[1].std(-1) < 0.15 * variance)
    sd = jnp.where(has_moment[0] & is_steady, jnp.sqrt(variance), jnp.inf)
    summary = _Summary(evidence, mean, unflatten(sd), weighted.ess, weighted.pareto_k)

    is_poor = ~evidence.ok | ~(weighted.ess >= _FEWEST_EFFECTIVE) | modes.is_crowded
    padded = proposal.padded(MAX_MODES)
    return _Fitted(summary, padded, outcome.suspect | is_poor, is_poor, outcome.findings)


@jax.jit
def _examine(
    key: jax.Array, model: Model, start: jax.Array, modes: Modes, settings: Settings, fit: _Fitted
) -> Verdict:
    sampled = faults.examine(key, _problem(model, fit.proposal), settings.plan, fit.findings)
    # Without a peak the proposal strays so far that any NaN it meets is beside the point.
    status = jnp.where(fit.is_poor & ~modes.top.is_peak, 0, sampled.status)
    is_lost = modes.top.value == -jnp.inf
    status = gravest(status, flag(fit.is_poor, Status.POOR_PROPOSAL), flag(is_lost, Status.NOT_FINITE))
    facts = {
        "layout": model.space.layout,
        "start": start,
        "point": model.space.natural(modes.top.point),
        "top": modes.top,
        "is_crowded": modes.is_crowded,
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
    weights = (
        f"cannot trust its weights: {facts['ess']:.0f} effective draws of {facts['plan'].draws:,}, "
        f"Pareto k {facts['k']:.2f}."
    )
    if top.is_peak:
        return (
            f"{weights} Around the mode at {show(facts['point'])} the posterior is far from normal, "
            "or it is improper. Check that each prior is proper, write a hierarchy in its "
            "non-centred form, raise n, or use MCMC."
        )
    return (
        f"{weights} At {show(facts['point'])} the density has no peak along "
        f"{layout.names()[top.culprit()]}, so it may be improper, or a funnel. Give bounded "
        "parameters a support and each a proper prior, and write a hierarchy in its non-centred form."
    )
