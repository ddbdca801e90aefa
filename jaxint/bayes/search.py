"""Looking for every mode, from many starts. Healthy weights would never ask for it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.approximation.mode import MAX_STEPS, NEWTON_SIZE, Quadratic, find_mode
from jaxint.approximation.model import Model
from jaxint.bayes.proposal import MAX_COMPONENTS, Proposal
from jaxint.core.arrays import dot, total_size
from jaxint.core.batching import in_chunks
from jaxint.core.compiling import Effort, compiled

_FURTHER_STEPS = 60
_NEGLIGIBLE = np.log(1e-6)


class Modes(NamedTuple):
    """What the search found."""

    proposal: Proposal  # a component for each mode that holds mass, the heaviest first
    is_mixed: jax.Array
    is_crowded: jax.Array  # there are more modes than a mixture can hold, or the search can find
    top: Quadratic  # the heaviest mode


def _offsets(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts' offsets from ``init`` in opposite pairs, and each pair's rank in 0..1.

    They are fixed, so that the modes found do not depend on the key.
    """
    pairs = 7 if size <= 16 else 3 if size <= NEWTON_SIZE else 2
    generator = np.random.default_rng(0)
    noise = generator.uniform(0.3, 1.3, (pairs, size)) * generator.choice([-1, 1], (pairs, size))
    ranks = np.repeat(np.arange(pairs) / max(pairs - 1, 1), 2)
    offsets = np.stack([noise, -noise], 1).reshape(2 * pairs, size)
    return np.concatenate([np.zeros((1, size)), offsets]), np.append(0, ranks)[:, None]


def _effort(model: Model, start: jax.Array) -> Effort:
    return Effort.LITTLE if total_size(model) < 100 else Effort.SOME


@compiled(effort=_effort)
def find_modes(model: Model, start: jax.Array) -> Modes:
    """Climb from ``start`` and from spread-out places around it."""
    footprint = model.footprint()
    offsets, ranks = (array.astype(start.dtype) for array in _offsets(len(start)))
    limits = np.where(np.arange(len(ranks)), _FURTHER_STEPS, MAX_STEPS).astype(np.int32)

    @jax.jit
    def climb(model: Model, start: jax.Array, limit: jax.Array) -> Quadratic:
        return find_mode(model, start, footprint, max_steps=limit)[0]

    def search(model: Model, start: jax.Array) -> Modes:
        z = model.space.unconstrain(start)[0][None]
        # A bounded parameter is on a log scale, where a few units are a long way.
        is_free = (jnp.isinf(model.space.low) & jnp.isinf(model.space.high))[None]
        reach = jnp.where(is_free, 0.7 * 400**ranks * (1 + jnp.abs(z)), 1 + 3 * ranks)
        each = in_chunks(climb, footprint * len(start))
        return _distinct(model, jax.vmap(each, (None, 0, 0))(model, z + reach * offsets, limits))

    return in_chunks(search, footprint * offsets.size)(model, start)


def _distinct(model: Model, ends: Quadratic) -> Modes:
    """Keep one end of a climb for each mode that holds mass."""
    masses, is_peak, factors = jax.vmap(lambda q: (q.log_mass, q.is_peak, q.factor))(ends)
    inverses = jax.vmap(lambda q: q.inverse_factor)(ends)
    # An unfinished climb counts only if it is above every finished one: it may be at a kink.
    highest = jnp.max(jnp.where(is_peak, ends.value, -jnp.inf))
    is_top = jnp.arange(len(masses)) == jnp.argmax(ends.value)
    counts = is_peak | (is_top & ((ends.value > highest + 1) | ~is_peak.any()))
    masses = jnp.where(counts, jnp.nan_to_num(masses), -jnp.inf)

    gaps = ends.point[None, :, :] - ends.point[:, None, :]
    is_same = jnp.sum(dot(gaps, inverses.mT) ** 2, -1) < 1
    is_same = (is_same | is_same.T) & counts[None, :]
    is_first = ~jnp.any(jnp.tril(is_same, -1), 1)
    masses = jnp.where(is_first, masses - masses.max(), -jnp.inf)
    masses -= masses.max()

    order = jnp.argsort(-masses)
    kept, spare = order[:MAX_COMPONENTS], order[MAX_COMPONENTS:]
    is_held = masses[kept] > _NEGLIGIBLE
    kept = jnp.where(is_held, kept, kept[0])
    # Three or more equal modes point to a symmetry. If one was reached once, others were not.
    is_tied = masses > -0.01
    is_symmetric = (is_tied.sum() > 2) & jnp.any(is_tied & (is_same.sum(1) == 1))
    upper = jnp.linalg.qr(factors[kept].mT, mode="r")
    lower = (upper * jnp.sign(jnp.diagonal(upper, axis1=1, axis2=2))[..., None]).mT
    shares = is_held.astype(masses.dtype) / is_held.sum()
    return Modes(
        Proposal(
            space=model.space,
            caution=jnp.zeros(()),
            shares=shares,
            centres=ends.point[kept],
            factors=lower,
        ).resized(MAX_COMPONENTS),
        is_mixed=is_held[1],
        is_crowded=is_symmetric | jnp.any(masses[spare] > np.log(1e-4)),
        top=jax.tree.map(lambda array: array[kept[0]], ends),
    )
