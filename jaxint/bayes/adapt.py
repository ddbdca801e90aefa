"""Fitting the proposal to the posterior, by rounds of weighted moments."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxint.approximation.model import Model
from jaxint.bayes.proposal import Proposal
from jaxint.core.arrays import dot
from jaxint.core.batching import in_chunks
from jaxint.core.block_sum import block_width
from jaxint.sampling.points import REPLICATES, Plan, Points, over_block
from jaxint.sampling.stream import block_footprint

_MAX_ROUNDS = 32
_GOOD = 0.7  # a share of effective draws that further rounds would hardly raise
_USABLE = 0.1
_PURPOSE = 1


class _State(NamedTuple):
    proposal: Proposal
    efficiency: jax.Array  # the share of effective draws in the last round
    rounds: jax.Array
    is_done: jax.Array


def adapt(key: jax.Array, model: Model, proposal: Proposal) -> Proposal:
    """Move each component to the weighted mean and covariance of its points, until that settles."""
    footprint = max(model.footprint(), proposal.centres.size)
    draws = min(max(1 << (256 * model.space.layout.size - 1).bit_length(), 2048), 16384)
    return in_chunks(partial(_rounds, draws, footprint), footprint * draws)(key, model, proposal)


def _rounds(draws: int, footprint: int, key: jax.Array, model: Model, proposal: Proposal) -> Proposal:
    length = draws // REPLICATES
    plan = Plan(False, draws * _MAX_ROUNDS, REPLICATES)
    points = Points.of(key, plan, proposal.dimension, _PURPOSE)
    width = block_width(length, block_footprint(footprint, REPLICATES))

    def improve(state: _State) -> _State:
        proposal = state.proposal

        def weigh(tails: jax.Array, key: jax.Array) -> Any:
            x, standardised = proposal.place(tails)
            total, parts = proposal.log_parts(standardised)
            return model(x) - total, jnp.exp(parts - total), standardised

        def block(start: jax.Array) -> Any:
            return over_block(weigh, points.block(start, width))

        first = state.rounds.astype(np.uint32) * length
        blocks = lax.map(block, first + jnp.arange(0, length, width, dtype=np.uint32))
        flat = [jnp.moveaxis(x, 0, -3).reshape(*x.shape[1:-2], draws) for x in blocks]
        proposal, efficiency = _refit(proposal, *flat)
        has_settled = (efficiency > _USABLE) & (efficiency < 1.1 * state.efficiency)
        rounds = state.rounds + 1
        is_done = (efficiency > _GOOD) | (has_settled & (rounds > 3)) | (rounds == _MAX_ROUNDS)
        return _State(proposal, efficiency, rounds, is_done)

    start = _State(proposal, jnp.zeros((), proposal.shares.dtype), jnp.int32(0), jnp.bool_(False))
    return lax.while_loop(lambda state: ~state.is_done, improve, start).proposal


def _refit(
    proposal: Proposal, log_weights: jax.Array, memberships: jax.Array, y: jax.Array
) -> tuple[Proposal, jax.Array]:
    """Take (point), (component, point) and (component, coordinate, point) arrays."""
    components, size, draws = y.shape
    log_weights = jnp.where(log_weights < jnp.inf, log_weights, -jnp.inf)
    # Capping the largest weights keeps enough points alive while the weights are collapsed.
    logs = jnp.maximum(log_weights - log_weights.max(), -1e37)
    cap = lax.top_k(logs.astype(np.float32), 16 + 2 * size)[0].min()
    raw, capped = jnp.exp(logs), jnp.exp(jnp.minimum(logs - cap, 0))
    capped = jnp.where(log_weights > -jnp.inf, capped, 0)
    efficiency = raw.sum() ** 2 / (raw * raw).sum() / draws

    # Far points count for less, since the posterior's variance need not exist.
    pull = jnp.minimum(1, (25 + 4 * size) / jnp.sum(y * y, 1))
    weights = capped[None] * memberships * pull
    masses = weights.sum(1)
    weights /= masses[:, None]
    mean = jnp.sum(y * weights[:, None], 2)
    centred = y - mean[..., None]
    covariance = dot(centred * weights[:, None], centred.mT)
    # A covariance from few points is mostly noise, so it moves the old one only part of the way.
    effective = 1 / jnp.sum(weights * weights, 1)
    rate = (effective / (effective + 1 + size * size))[:, None, None]
    unit = jnp.eye(size, dtype=y.dtype)[None]
    root = jnp.linalg.cholesky(rate * covariance + (1 - rate) * unit)
    step = mean * (effective / (effective + size))[:, None]

    def kept(new: jax.Array, old: jax.Array) -> jax.Array:
        return jax.vmap(jnp.where)(jnp.isfinite(log_dets), new, old)

    log_dets = proposal.log_dets + jnp.log(jnp.diagonal(root, axis1=1, axis2=2)).sum(1)
    shares = proposal.shares
    if components > 1:
        # Every mode keeps some draws, however little mass it seems to have.
        shares = 0.75 * jnp.nan_to_num(masses / masses.sum()) + 0.25 * (shares > 0) / (shares > 0).sum()
    refitted = Proposal(
        proposal.space,
        shares / shares.sum(),
        kept(proposal.centres + jnp.sum(proposal.factors * step[:, None], 2), proposal.centres),
        kept(dot(proposal.factors, root), proposal.factors),
        kept(solve_triangular(root, proposal.inverses, lower=True), proposal.inverses),
        kept(log_dets, proposal.log_dets),
    )
    return refitted, efficiency
