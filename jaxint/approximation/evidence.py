"""From a model to its evidence: the driver that ``laplace`` and ``laplace_integral`` share."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxint.approximation.departures import probe_count, rivals, truncation
from jaxint.approximation.faults import explain_fault
from jaxint.approximation.implicit import following, frame_of
from jaxint.approximation.model import Model, prepared
from jaxint.approximation.nodes import dead_share, live_nan, log_mass
from jaxint.approximation.peak import Peak, locate
from jaxint.core.arrays import PyTree, dot
from jaxint.core.compiling import Effort, compiled
from jaxint.core.derivatives import with_derivatives
from jaxint.core.estimate import Estimate
from jaxint.core.failure import Verdict, refuse_nan, settle, show
from jaxint.core.lanewise import lanewise
from jaxint.core.status import Status, flag

MAX_PARAMETERS = 10_000


@jax.tree_util.register_static
@dataclass(frozen=True)
class Call:
    """The settings of a call, and the names that its messages use."""

    caller: str
    throw: bool
    nodes: int = 1
    subject: str = "the log density"

    def check_slopes(self, is_nan: jax.Array) -> jax.Array:
        """Raise at a NaN derivative."""
        return refuse_nan(self.caller, is_nan)

    @property
    def on_nan(self) -> Any:
        """What ``lanewise`` is to do about a NaN derivative."""
        return self.check_slopes if self.throw else None


class Fit(NamedTuple):
    """The numbers of a Laplace approximation."""

    mode: PyTree
    centre: jax.Array
    covariance: jax.Array
    log_evidence: Estimate


def fit(model: Model, start: jax.Array, call: Call, optimizer: Any = None) -> Fit:
    """Fit a checked model from a flat start on the natural scale."""
    peak = locate(model, start, optimizer)
    result, suspect = _fit_at(model, peak, call)
    return settle(
        result, suspect, _examine, (model, start, peak, result.log_evidence.value, call), call.throw
    )


@compiled(effort=Effort.SOME)
def _fit_at(model: Model, peak: Peak, call: Call) -> tuple[Fit, jax.Array]:
    fixed, size, nodes = lax.stop_gradient(model), len(peak.point), call.nodes
    has_nan = jnp.bool_(False)
    own = frame_of(peak).log_volume
    if nodes > 1:
        own, has_nan = lanewise(_by_nodes, (fixed, peak, call), (own, has_nan))
    error = lanewise(_error, (fixed, peak, call, own), own) + peak.rounding
    error += jnp.where(has_nan, dead_share(own.dtype), 0)

    args = model, peak, call
    value = with_derivatives(peak.value + own, _evidence_formula, args)
    moments = peak.point, dot(peak.factor, peak.factor.T)
    centre, covariance = with_derivatives(moments, _moments_formula, args)

    others = rivals(nodes, size)
    grids = sum(count**size for count in (nodes, *others) if count > 1)
    evals = peak.steps + grids + (0 if others else probe_count(size))
    method = "Laplace" if nodes == 1 else f"adaptive Gauss-Hermite, {nodes**size:,} nodes"
    evidence = Estimate(value, error, evals, peak.status, None, math.inf, "log evidence", method)
    suspect = (peak.fault > 0) | has_nan | ~jnp.isfinite(own)
    return Fit(model.space.natural(centre), centre, covariance, evidence), suspect


def _by_nodes(model: Model, peak: Peak, call: Call) -> tuple[jax.Array, jax.Array]:
    return log_mass(prepared(model, peak.point)[0], frame_of(peak), peak.value, call.nodes)


def _error(model: Model, peak: Peak, call: Call, own: jax.Array) -> jax.Array:
    return truncation(prepared(model, peak.point)[0], frame_of(peak), peak.value, call.nodes, own)


def _evidence(model: Model, peak: Peak, call: Call) -> jax.Array:
    density = prepared(model, peak.point)[0]
    frame = following(density, frame_of(peak))
    if call.nodes == 1:
        return density(frame.point) + frame.log_volume
    return log_mass(density, frame, peak.value, call.nodes, is_moving=True)[0]


def _evidence_formula(args: tuple[Model, Peak, Call]) -> jax.Array:
    return lanewise(_evidence, args, args[1].value, args[2].on_nan)


def _moments(model: Model, peak: Peak, call: Call) -> tuple[jax.Array, jax.Array]:
    point, factor, _ = following(prepared(model, peak.point)[0], frame_of(peak))
    return point, dot(factor, factor.T)


def _moments_formula(args: tuple[Model, Peak, Call]) -> tuple[jax.Array, jax.Array]:
    return lanewise(_moments, args, (args[1].point, args[1].factor), args[2].on_nan)


def peak_facts(model: Model, start: jax.Array, peak: Peak, call: Call) -> dict[str, Any]:
    """Return what it takes to say why a search failed."""
    point = model.space.natural(peak.point)
    facts = {"space": model.space, "start": start, "point": point, "call": call}
    return facts | {"fault": peak.fault, "culprit": peak.culprit}


@compiled(effort=Effort.SOME)
def _examine(model: Model, start: jax.Array, peak: Peak, value: jax.Array, call: Call) -> Verdict:
    facts, status = peak_facts(model, start, peak, call), peak.status
    if call.nodes > 1:
        look = partial(_live_nan, call.nodes)
        is_nan, place = lanewise(look, (model, peak), (jnp.bool_(False), peak.point))
        facts["node"] = model.space.natural(place)
        later = jnp.where(is_nan, Status.NOT_FINITE, flag(~jnp.isfinite(value), Status.DIVERGENT))
        status = jnp.where(status > 0, status, later.astype(status.dtype))
    return Verdict(status, facts, call.caller, _explain)


def _live_nan(nodes: int, model: Model, peak: Peak) -> tuple[jax.Array, ...]:
    return live_nan(prepared(model, peak.point)[0], frame_of(peak), peak.value, nodes)


def _explain(status: Status, facts: dict[str, Any]) -> str:
    if facts["fault"]:
        return explain_fault(facts)
    if status == Status.DIVERGENT:
        return (
            f"found the log density far higher at a node than at its mode, {show(facts['point'])}: "
            "it is unbounded, or has a higher mode. Give it a proper prior, or change init."
        )
    return (
        f"got nan or inf from the log density at the node {show(facts['node'])}, where it had not "
        "died away. Give bounded parameters a support, and write terms so that they cannot "
        "overflow, as with jax.nn.log_sigmoid."
    )
