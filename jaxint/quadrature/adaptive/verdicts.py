"""Failures of the adaptive methods: what they do to a result, and what they say."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.failure import NAN_SLOPE_ADVICE, Verdict, show, trust
from jaxint.core.status import Status
from jaxint.quadrature.adaptive.jumps import MOST_JUMPS
from jaxint.quadrature.adaptive.problem import Call, Outcome, Problem


def value_verdict(problem: Problem, outcome: Outcome) -> Verdict:
    """Return the verdict on a value."""
    shortfall = jnp.where(outcome.status > 0, outcome.error / jnp.abs(outcome.value), 0)
    facts = {
        **_region(problem, outcome.place),
        "error": jnp.max(jnp.where(outcome.status > 0, outcome.error, 0)),
        "relative": jnp.max(shortfall),
        "evals": outcome.evals,
        "budget": problem.tolerance.evals,
    }
    return Verdict(outcome.status.max(), lax.stop_gradient(facts), problem.call.caller, _explain)


def checked_slope(problem: Problem, slope: jax.Array, status: jax.Array, place: Any) -> jax.Array:
    """Return a derivative if its status allows."""
    facts = lax.stop_gradient(_region(problem, place))
    verdict = Verdict(status, facts, problem.call.caller, _explain_slope)
    return slope * factor(verdict, problem.call).astype(slope.dtype)


def factor(verdict: Verdict, call: Call) -> jax.Array:
    """Return one or NaN, or raise.

    A nested call leaves raising to the outer one, as its point may be one that does not count.
    """
    if call.is_nested and call.throw:
        return jnp.where(verdict.status == Status.OK, np.float32(1), np.float32(np.nan))
    return trust(verdict, call.throw)


def as_inner(outcome: Outcome) -> jax.Array:
    """Return the value for an outer integral, to which the remains of a cancellation are noise."""
    value, error = lax.stop_gradient((outcome.value, outcome.error))
    return outcome.value - jnp.where((jnp.abs(value) < error) & (outcome.status == 0), value, 0)


def _region(problem: Problem, place: Any) -> dict[str, Any]:
    high = problem.high
    if problem.call.method.has_many_limits:
        high = high[jnp.argmax(jnp.abs(high - problem.low))]
    return {"low": problem.low, "high": high, "place": place}


def _explain(status: Status, facts: dict[str, Any]) -> str:
    place, span = show(facts["place"]), f"from {show(facts['low'])} to {show(facts['high'])}"
    if status == Status.INVALID_PARAMETER:
        return (
            f"cannot integrate {span}. The limits must not be NaN, and with log=True they must be "
            "in order."
        )
    if status == Status.NOT_FINITE:
        return (
            f"got NaN or infinity from f near x = {place}, on the way {span}. Choose limits "
            "between which f is defined, or make f return 0 where it does not apply. If f "
            "overflows, the integral diverges or needs log=True. If f calls jaxint, call f at that "
            "x to see why it fails."
        )
    if status == Status.DIVERGENT:
        hint = " If it is a peak too narrow for floats, make the distance to it the variable."
        if np.isinf(facts["place"]).any():
            hint = " If f oscillates and falls off only far out, raise max_evals."
        return (
            f"found that the integral {span} diverges at x = {place}. Check f there, or keep the "
            f"limits away from it.{hint}"
        )
    if status == Status.ALL_ZERO:
        return (
            f"found f to be zero at all {facts['evals']:,.0f} nodes {span}, so it may have missed "
            "a narrow peak. Pass its place in points, or narrow the limits. If f underflows, use "
            "log=True. If zero is the answer, pass any positive atol."
        )
    remedy = "The integral may diverge there, or f may be too noisy: loosen rtol or atol."
    if facts["evals"] > 0.2 * facts["budget"]:
        remedy = "Raise max_evals, loosen rtol or atol, or pass f's singular places in points."
        remedy += " If f cancels there, as 1 - cos(x) does near 0, rewrite it."
    if facts["place"].dtype == np.float32:
        remedy += " float64 (jax_enable_x64) reaches much further."
    where = "" if np.isnan(facts["place"]).all() else f", and is worst near x = {place}"
    return (
        f"missed its tolerance {span}: after {facts['evals']:,.0f} evaluations the error is "
        f"{facts['error']:.2g} ({facts['relative']:.2g} of the value){where}. {remedy}"
    )


def _explain_slope(status: Status, facts: dict[str, Any]) -> str:
    causes = {
        Status.NOT_FINITE: f"the derivative of f is NaN or infinite there. {NAN_SLOPE_ADVICE}",
        Status.DIVERGENT: (
            "it diverges there. If a singularity moves with the parameter, substitute a variable "
            "in which it stays put, such as (x - a) / (b - a)."
        ),
        Status.NO_GRADIENT: (
            "f has a moving jump that cannot be followed: one inside a loop, a sort or a table "
            f"lookup, one of more than {MOST_JUMPS}, or one across the axes of a box. "
            "Split the integral at the jump, with its place as a limit."
        ),
    }
    missed = "it missed its tolerance there. Raise max_evals, or loosen rtol."
    where = "" if np.isnan(facts["place"]).all() else f", near x = {show(facts['place'])}"
    return (
        f"cannot give the derivative of the integral from {show(facts['low'])} to "
        f"{show(facts['high'])}{where}: {causes.get(status, missed)}"
    )
