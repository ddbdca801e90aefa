"""Widening or voiding error bars for what a sample's own spread cannot show."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxint.core.status import Status, flag
from jaxint.core.structure import Trait
from jaxint.sampling.assess import BEARABLE, Reading, Readings
from jaxint.sampling.problem import Answer, Problem

_FAR_TAIL = 10  # errors' worth of unreached tail past which the error bar is void
_UNSEEN_STEP = 1 / 32  # the share of the allowance for a step that always stays
_CANCELLED = 0.01  # terms left with this share of their range are suspiciously even
_STRAYED = 7  # errors by which a control's average must miss its mean for that to be wrong
MISSED = 1e-3  # the share of the integral outside the support past which there is no answer


def _widened(reading: Reading, shift: jax.Array, doubt: jax.Array) -> Reading:
    """Allow for a part of the integral that the points left out."""
    error = jnp.hypot(reading.error, jnp.where(jnp.isnan(shift), math.inf, shift))
    return reading._replace(error=error, status=jnp.where(reading.status, reading.status, doubt))


def allow_for_steps(
    problem: Problem, readings: Readings, traits: list[Trait], found: Answer | None
) -> Readings:
    """Widen the errors: across a step, scramblings often agree and are all off by part of a point.

    The step may be as high as the largest deviation. Where the jaxpr shows no jump, and lines along
    the axes have ``found`` less, most of that allowance is dropped.
    """

    def allow(reading: Reading, seen: Any) -> Reading:
        step = reading.step
        if seen is not None:
            step = jnp.fmin(step, jnp.maximum(seen, _UNSEEN_STEP * step))
        return reading._replace(error=jnp.hypot(reading.error, 2 * step))

    normalizer, weights = readings.log_normalizer, found and found.log_normalizer
    seen: Any = [None] * len(traits) if found is None else jax.tree.leaves(found.value)
    if found and problem.log and problem.self_normalized:
        seen = [each + weights for each in seen]
    values = [
        allow(reading, None if Trait.JUMPS in trait else each)
        for reading, trait, each in zip(readings.values, traits, seen, strict=True)
    ]
    return readings._replace(
        values=values, log_normalizer=normalizer and allow(normalizer, weights)
    )


def allow_for_tails(
    problem: Problem, readings: Readings, unreached: Answer, rounded: Answer | None
) -> Readings:
    """Widen the errors by what the probes of the tails found, or void them if that is much."""

    def allow(reading: Reading, far: jax.Array, near: Any, status: Status) -> Reading:
        if near is not None:
            # The true points lie further out than the probe moved in.
            reading = _widened(
                reading, 4 * near, flag(4 * near > BEARABLE * reading.scale, Status.UNRESOLVED)
            )
        is_slight = far <= _FAR_TAIL * jnp.maximum(reading.error, 2 * reading.step)
        return _widened(reading, far, flag(~is_slight, status))

    nears = [None] * len(readings.values) if rounded is None else jax.tree.leaves(rounded.value)
    rows = zip(readings.values, jax.tree.leaves(unreached.value), nears, strict=True)
    values = [allow(reading, far, near, Status.HEAVY_TAIL) for reading, far, near in rows]
    normalizer = readings.log_normalizer
    if normalizer is not None:
        near = None if rounded is None else rounded.log_normalizer
        normalizer = allow(normalizer, unreached.log_normalizer, near, Status.COLLAPSED_WEIGHTS)
        if problem.self_normalized:
            values = [r._replace(status=jnp.maximum(r.status, normalizer.status)) for r in values]
    return readings._replace(values=values, log_normalizer=normalizer)


def allow_for_support(
    problem: Problem, readings: Readings, shift: Answer
) -> tuple[Readings, jax.Array]:
    """Do likewise for mass outside the proposal's support, and say if it spoils the result.

    With a normalised target it may spoil the normaliser alone, since ``f`` may be zero there.
    """
    every: list[Any] = [readings.log_normalizer, *readings.values]
    pairs = list(zip(every, jax.tree.leaves(shift), strict=True))
    large = [own > MISSED * reading.scale for reading, own in pairs]
    # The probe's narrow reflections cover only a part of the outside, so it reads low.
    normalizer, *values = (
        _widened(reading, 2 * own, flag(is_large, Status.PARTIAL_COVER))
        for (reading, own), is_large in zip(pairs, large, strict=True)
    )
    vital = large if problem.self_normalized or problem.f is None else large[1:]
    matters = jnp.any(jnp.stack([is_large.any() for is_large in vital]))
    return readings._replace(values=values, log_normalizer=normalizer), matters


def allow_for_cancelling(readings: Readings, traits: list[Trait], steps: list[Any]) -> Readings:
    """Widen the errors where pairs or controls took ``steps`` this large out of the terms.

    Past a kink or a jump that no draw has met, as at a barrier, that cancelling may stop.
    """

    def allow(reading: Reading, trait: Trait, step: jax.Array) -> Reading:
        if not trait & (Trait.KINKS | Trait.JUMPS):
            return reading
        weight = jnp.where(reading.step < _CANCELLED * step, 2, 0.5 * (Trait.JUMPS in trait))
        return reading._replace(error=jnp.hypot(reading.error, weight * step))

    rows = zip(readings.values, traits, steps, strict=True)
    return readings._replace(values=[allow(*row) for row in rows])


def allow_for_control(problem: Problem, readings: Readings, traits: list[Trait]) -> Readings:
    """Keep the readings of ``f``, and void those whose correction does not average as it should."""
    half, values = len(readings.values) // 2, []
    own, corrections = readings.values[:half], readings.values[half:]
    means, roundings = map(jax.tree.leaves, problem.control.expected())
    for reading, correction, mean, rounding in zip(own, corrections, means, roundings, strict=True):
        is_far = jnp.abs(correction.value - mean) > _STRAYED * (correction.error + rounding)
        doubt = flag(is_far & (correction.status == Status.OK), Status.WRONG_CONTROL)
        replicates = reading.replicates + mean[..., None]
        reading = reading._replace(value=reading.value + mean, replicates=replicates)
        values.append(_widened(reading, rounding, doubt))
    steps = [correction.step for correction in corrections]
    return allow_for_cancelling(readings._replace(values=values), traits[:half], steps)
