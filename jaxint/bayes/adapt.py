"""Fitting the proposal to the posterior, by rounds of weighted moments.

For a mixture this is population Monte Carlo (Cappe, Douc, Guillin, Marin and Robert 2008).
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.approximation.model import Model
from jaxint.bayes.proposal import Student
from jaxint.core.arrays import dot
from jaxint.core.batching import in_chunks
from jaxint.core.block_sum import block_width
from jaxint.core.compiling import Effort, compiled
from jaxint.sampling.points import REPLICATES, Plan, Points, over_block
from jaxint.sampling.stream import block_footprint

MAX_ROUNDS = 32
_GOOD = 0.7  # a share of effective draws that further rounds would hardly raise
_HEAVIEST = 8  # the most that a good round's largest weight is above its mean
_USABLE = 0.1


class _State(NamedTuple):
    proposal: Student
    efficiency: jax.Array  # the share of effective draws in the last round
    rounds: jax.Array
    is_done: jax.Array


class _Sample(NamedTuple):
    points: jax.Array  # (coordinate, point)
    log_weights: jax.Array  # (point)
    memberships: jax.Array  # (component, point)
    standardised: jax.Array  # (component, coordinate, point)


@compiled(0, effort=Effort.SOME)
def adapt(
    components: int, key: jax.Array, model: Model, proposal: Student, patience: jax.Array
) -> tuple[Student, jax.Array]:
    """Move each component to the weighted mean and covariance of its points, until that settles.

    Also returns False if it gave up, as the weights were still collapsed after ``patience`` rounds.
    """
    proposal, size = proposal.resized(components), model.space.size
    footprint = max(model.footprint(), proposal.centres.size)
    draws = min(max(1 << (200 * size - 1).bit_length(), 2048), 8192) * (4 if components > 1 else 1)
    rounds = in_chunks(partial(_rounds, draws, footprint), footprint * draws)
    return rounds(key, model, proposal, patience)


def _rounds(
    draws: int, footprint: int, key: jax.Array, model: Model, first: Student, patience: jax.Array
) -> tuple[Student, jax.Array]:
    length, components = draws // REPLICATES, len(first.shares)
    plan = Plan(True, draws * MAX_ROUNDS, REPLICATES)
    points = Points.of(key, plan, first.dimension, purpose=components)
    width = block_width(length, block_footprint(footprint, plan))

    def improve(state: _State) -> _State:
        proposal = state.proposal.prepared(draws)

        def weigh(tails: jax.Array, key: jax.Array) -> _Sample:
            x, standardised = proposal.place(tails)
            total, parts = proposal.log_parts(standardised)
            log_weight = model(x) - total
            is_usable = log_weight < jnp.inf
            return _Sample(
                x,
                jnp.where(is_usable, log_weight, -jnp.inf),
                jnp.exp(parts - total) if components > 1 else jnp.ones(1),
                standardised,
            )

        def block(start: jax.Array) -> Any:
            return over_block(weigh, points.block(start, width))

        offset = state.rounds.astype(np.uint32) * length
        blocks = lax.map(block, offset + jnp.arange(0, length, width, dtype=np.uint32))
        sample = _Sample(*(jnp.moveaxis(x, 0, -3).reshape(*x.shape[1:-2], draws) for x in blocks))
        weights = jnp.exp(sample.log_weights - sample.log_weights.max())
        efficiency = weights.sum() ** 2 / (weights * weights).sum() / draws

        is_good = (efficiency > _GOOD) & (weights.mean() > 1 / _HEAVIEST)
        rounds = state.rounds + 1
        # The first round judges the Laplace fit, and the second a fit by moments.
        caution = jnp.where(is_good | (rounds == 1), proposal.caution, 1)
        proposal = _refit(proposal, sample, efficiency < _USABLE).changed(caution=caution)
        if components > 1:
            proposal = _recruit(proposal, sample, ~is_good)
        has_settled = (efficiency > _USABLE) & (efficiency < 1.1 * state.efficiency)
        is_done = is_good | (has_settled & (rounds > 2 * components)) | (rounds == MAX_ROUNDS)
        return _State(proposal, efficiency, rounds, is_done | gives_up(efficiency, rounds))

    def gives_up(efficiency: jax.Array, rounds: jax.Array) -> jax.Array:
        return ~(efficiency > _USABLE) & (rounds >= patience) & (patience < MAX_ROUNDS)

    start = _State(first, jnp.zeros((), first.shares.dtype), jnp.int32(0), patience == 0)
    last = lax.while_loop(lambda state: ~state.is_done, improve, start)
    return last.proposal, ~gives_up(last.efficiency, last.rounds)


def _refit(proposal: Student, sample: _Sample, is_collapsed: jax.Array) -> Student:
    y = sample.standardised
    components, size, _ = y.shape
    # Capping the largest weights keeps enough points alive while the weights are collapsed.
    logs = sample.log_weights - sample.log_weights.max()
    top = lax.top_k(jnp.maximum(logs, -1e37).astype(np.float32), 16 + 2 * size)[0]
    cap = jnp.where(is_collapsed, lax.optimization_barrier(top)[-1], 0)
    capped = jnp.exp(jnp.minimum(logs - cap, 0))
    # Far points count for less, since the posterior's variance need not exist.
    pull = jnp.minimum(1, (36 + 4 * size) / jnp.sum(y * y, 1))
    weights = capped[None] * sample.memberships * pull
    masses = weights.sum(1)
    weighted = y * weights[:, None]
    mean = weighted.sum(2) / masses[:, None]
    covariance = dot(weighted, y.mT) / masses[:, None, None] - mean[:, :, None] * mean[:, None, :]

    # Moments of few points are mostly noise, so they move the old ones only part of the way.
    effective = masses**2 / jnp.sum(weights * weights, 1)
    rate = (effective / (effective + 1 + size * size))[:, None, None]
    root = jnp.linalg.cholesky(rate * covariance + (1 - rate) * jnp.eye(size)[None])
    step = mean * (effective / (effective + size))[:, None]
    is_sound = jnp.isfinite(root).all((1, 2))
    centres = proposal.centres + jnp.sum(proposal.factors * step[:, None], 2)
    centres = jnp.where(is_sound[:, None], centres, proposal.centres)
    factors = jnp.where(is_sound[:, None, None], dot(proposal.factors, root), proposal.factors)
    if components == 1:
        return proposal.changed(centres=centres, factors=factors)
    # Every component keeps some draws, however little mass it seems to have.
    is_used = proposal.shares > 0
    shares = jnp.nan_to_num(masses / masses.sum()) + 0.3 * is_used / is_used.sum()
    return proposal.changed(shares=shares / shares.sum(), centres=centres, factors=factors)


def _recruit(proposal: Student, sample: _Sample, is_needed: jax.Array) -> Student:
    """Put a spare component, if there is one, where the proposal falls shortest."""
    worst, spare = jnp.argmax(sample.log_weights), jnp.argmin(proposal.shares)
    parent = jnp.argmax(sample.memberships[:, worst])
    factor = proposal.factors[parent]
    centre = sample.points[:, worst]
    is_new = (jnp.arange(len(proposal.shares)) == spare) & (proposal.shares == 0) & is_needed
    shares = jnp.where(is_new, 0.15, proposal.shares)
    return proposal.changed(
        shares=shares / shares.sum(),
        centres=jnp.where(is_new[:, None], centre[None], proposal.centres),
        factors=jnp.where(is_new[:, None, None], factor[None], proposal.factors),
    )
