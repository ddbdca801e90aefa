"""Looking for every mode, from many starts. Healthy weights would never ask for it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.approximation.mode import NEWTON_SIZE, Quadratic, find_mode
from jaxint.approximation.model import Model
from jaxint.bayes.fence import values_and_noise
from jaxint.bayes.flow import triangular
from jaxint.bayes.plateau import far_points, is_level
from jaxint.bayes.proposal import Student, most_components
from jaxint.core.arrays import dot, total_size
from jaxint.core.batching import in_chunks
from jaxint.core.compiling import Effort, compiled

_FIRST_STEPS, _FURTHER_STEPS = 120, 60
_NEGLIGIBLE = np.log(1e-6)
_SOME_ROUNDS, _MAX_ROUNDS = 4, 12


class Modes(NamedTuple):
    """What the search found."""

    proposal: Student  # a component for each mode that holds mass, the heaviest first
    peaks: jax.Array  # those, and any that the mixture has no room for
    log_masses: jax.Array  # of the peaks, by Laplace's approximation; -inf in an unused place
    is_mixed: jax.Array
    has_rivals: jax.Array  # two of the components are at true peaks, and not just on a ridge
    is_crowded: jax.Array  # there are more modes than a mixture can hold
    is_incomplete: jax.Array  # there are modes that the search did not find
    top: Quadratic  # the heaviest mode
    is_noisy: jax.Array  # the density is rounding noise there
    summit: jax.Array  # the highest point reached
    is_rising: jax.Array  # that is no peak
    is_level: jax.Array  # for each coordinate: the density never dies away along it


class _Pool(NamedTuple):
    """Ends of climbs. Of those at one mode, the first has all the hits."""

    ends: Quadratic
    hits: jax.Array
    is_noisy: jax.Array
    masses: jax.Array  # logs; -inf if the end stands for no mode


class _State(NamedTuple):
    pool: _Pool
    rounds: jax.Array
    finished: jax.Array  # the climbs that reached a peak
    is_level: jax.Array


def _offsets(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each round's offsets from its centre in opposite pairs, and each pair's rank in 0..1.

    They are fixed, so that the modes found do not depend on the key.
    """
    pairs = 7 if size <= 16 else 3 if size <= NEWTON_SIZE else 2
    generator, shape = np.random.default_rng(0), (_MAX_ROUNDS, pairs, size)
    noise = generator.uniform(0.3, 1.3, shape) * generator.choice([-1, 1], shape)
    noise[1:] = generator.uniform(-1.3, 1.3, shape)[1:]
    ranks = np.repeat(np.arange(pairs) / max(pairs - 1, 1), 2)
    offsets = np.stack([noise, -noise], 2).reshape(_MAX_ROUNDS, 2 * pairs, size)
    return np.pad(offsets, ((0, 0), (1, 0), (0, 0))), np.append(0, ranks)[:, None]


def _effort(model: Model, start: jax.Array) -> Effort:
    return Effort.LITTLE if total_size(model) < 100 else Effort.SOME


@compiled(effort=_effort)
def find_modes(model: Model, start: jax.Array) -> Modes:
    """Climb from ``start`` and from spread-out places, in rounds while new modes seem likely."""
    footprint, size = model.footprint(), model.space.size
    offsets, ranks = (array.astype(start.dtype) for array in _offsets(size))
    lanes = len(ranks)
    limits = np.where(np.arange(lanes), _FURTHER_STEPS, _FIRST_STEPS).astype(np.int32)

    @jax.jit
    def climb(model: Model, start: jax.Array, limit: jax.Array) -> Quadratic:
        return find_mode(model, start, footprint, max_steps=limit)[0]

    def search(model: Model, start: jax.Array) -> Modes:
        z, bounds = model.space.unconstrain(start)[0], model.space.bounds
        is_free = (jnp.isinf(bounds.low) & jnp.isinf(bounds.high))[None]

        def widen(state: _State) -> _State:
            pool, done = state.pool, state.rounds
            # Every other round starts around the best mode, whose rivals are often close by.
            centre = jnp.where(done % 2, pool.ends.point[jnp.argmax(pool.masses)], z)[None]
            # A bounded parameter is on a log scale, where a few units are a long way.
            spread = jnp.where(done > 0, 0.3 * 30**ranks, 0.7 * 400**ranks)
            reach = jnp.where(is_free, spread * (1 + jnp.abs(centre)), 1 + 3 * ranks)
            starts = centre + reach * jnp.asarray(offsets)[done]
            # The first lane goes on with the highest climb.
            highest = pool.ends.point[
                jnp.argmax(jnp.where(pool.is_noisy, -jnp.inf, pool.ends.value))
            ]
            starts = starts.at[0].set(jnp.where(done > 0, highest, z))
            each = in_chunks(climb, footprint * size)
            ends = jax.vmap(each, (None, 0, 0))(model, starts, limits)
            own = jax.tree.map(lambda array: array[0], ends)
            looks = jnp.concatenate([ends.point, far_points(own, is_free[0])])
            values, is_noisy = values_and_noise(model, looks)
            levels, is_noisy = state.is_level | is_level(own, values[lanes:]), is_noisy[:lanes]
            is_peak = jax.vmap(lambda end: end.is_peak)(ends) & ~is_noisy
            hits = (is_peak & ((np.arange(lanes) > 0) | (done == 0))).astype(np.int32)
            new = _Pool(ends, hits, is_noisy, pool.masses)
            pool = _distinct(jax.tree.map(lambda *x: jnp.concatenate(x), pool, new))
            return _State(pool, done + 1, state.finished + hits.sum(dtype=np.int32), levels)

        def goes_on(state: _State) -> jax.Array:
            pool, done, finished, _ = state
            is_rugged = (jnp.sum(pool.hits > 0) > 1) | (2 * finished < lanes * done)
            # A mode that was reached once hints at others that were not reached at all.
            rounds = jnp.where(jnp.any(pool.hits == 1), _MAX_ROUNDS, _SOME_ROUNDS * is_rugged)
            return (done == 0) | ((finished > 0) & (done < rounds))

        ones, lowest = jnp.ones((lanes, size), z.dtype), jnp.full(lanes, -jnp.inf, z.dtype)
        nowhere = Quadratic(ones, lowest, jax.vmap(jnp.diag)(ones), ones, ones, ones)
        empty = _Pool(nowhere, jnp.zeros(lanes, np.int32), jnp.zeros(lanes, bool), lowest)
        first = _State(empty, jnp.int32(0), jnp.int32(0), jnp.zeros(size, bool))
        last = lax.while_loop(goes_on, widen, first)
        return _modes(model, last.pool, last.is_level)

    return in_chunks(search, footprint * lanes * size)(model, start)


def _believed(end: Quadratic) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the log of the mass near an end, and roots of its covariance and its precision."""
    # Rounding can make a peak, of any width, on a level ridge.
    is_clear = end.is_peak & (end.curvatures[0] > end.resolution**0.5)
    excess = jnp.where(is_clear, 1, end.excess)
    log_mass = end.log_mass - jnp.sum(jnp.log(excess))
    inverse = end.inverse_factor * jnp.where(end.is_peak, 1, excess)[:, None]
    return log_mass, end.factor / excess[None], inverse


def _distinct(pool: _Pool) -> _Pool:
    """Keep half of the ends: one for each mode, the heaviest first, and the highest of all."""
    ends, count = pool.ends, len(pool.hits)
    is_peak, decrements = jax.vmap(lambda end: (end.is_peak, end.decrement))(ends)
    masses, _, inverses = jax.vmap(_believed)(ends)
    is_peak &= ~pool.is_noisy
    # An unfinished climb counts only if it is above every finished one: it may be at a kink.
    values = jnp.where(pool.is_noisy & is_peak.any(), -jnp.inf, ends.value)
    highest = jnp.max(jnp.where(is_peak, values, -jnp.inf))
    is_top = jnp.arange(count) == jnp.argmax(values)
    is_firm = is_peak | (is_top & ((values > highest + 1) | ~is_peak.any()))
    # Or if it has all but stopped, as on a long ridge, which may lead to a mode of its own.
    counts = is_firm | ((decrements < 1) & (ends.value > -jnp.inf) & ~pool.is_noisy)

    gaps = ends.point[None, :, :] - ends.point[:, None, :]
    is_same = jnp.sum(dot(gaps, inverses.mT) ** 2, -1) < 1
    is_same = (is_same | is_same.T) & counts[None, :]
    ranks = jnp.arange(count) + count * ~is_firm
    is_first = counts & ~jnp.any(is_same & (ranks[None] < ranks[:, None]), 1)
    masses = jnp.where(is_first, jnp.nan_to_num(masses), -jnp.inf)
    hits = jnp.where(is_first, jnp.sum(is_same * pool.hits[None], 1, dtype=np.int32), 0)
    is_summit = jnp.arange(count) == jnp.argmax(ends.value)
    kept = jnp.argsort(-jnp.where(is_summit, jnp.inf, masses))[: count // 2]
    return jax.tree.map(lambda array: array[kept], _Pool(ends, hits, pool.is_noisy, masses))


def _modes(model: Model, pool: _Pool, is_level: jax.Array) -> Modes:
    """Make a component of each mode that holds mass. The pool's first end is the highest."""
    ends, masses = pool.ends, pool.masses - pool.masses.max()
    is_peak, factors = jax.vmap(lambda end: (end.is_peak, _believed(end)[1]))(ends)
    is_stop = jax.vmap(lambda end: end.decrement < 1)(ends)
    order, most = jnp.argsort(-masses), most_components(model.space.size)
    kept, spare = order[:most], order[most:]
    is_held = (masses[kept] > _NEGLIGIBLE).at[0].set(True)
    kept = jnp.where(is_held, kept, kept[0])
    is_lone = is_peak[kept[0]] & ~is_held[1]
    factors = jnp.where(is_lone, jax.vmap(lambda end: end.factor)(ends), factors)
    # Three or more equal modes point to a symmetry. If one was reached once, others were not.
    is_tied = masses > -0.01
    is_symmetric = (is_tied.sum() > 2) & jnp.any(is_tied & (pool.hits == 1))
    proposal = Student(
        space=model.space,
        caution=jnp.zeros(()),
        shares=is_held.astype(masses.dtype) / is_held.sum(),
        centres=ends.point[kept],
        factors=triangular(factors[kept]),
    )
    is_crowded = jnp.any(masses[spare] > np.log(1e-4))
    return Modes(
        proposal.resized(most),
        ends.point,
        jnp.where(is_stop, pool.masses, -jnp.inf),
        is_mixed=is_held[1],
        has_rivals=jnp.sum(is_held & is_peak[kept]) > 1,
        is_crowded=is_crowded,
        is_incomplete=is_symmetric & ~is_crowded,
        top=jax.tree.map(lambda array: array[kept[0]], ends),
        is_noisy=pool.is_noisy[kept[0]],
        summit=ends.point[0],
        is_rising=(~is_peak[0] | pool.is_noisy[0]) & (pool.masses[0] > -jnp.inf)
        | (ends.value[0] > jnp.max(jnp.where(pool.hits > 0, ends.value, -jnp.inf)) + 1),
        is_level=is_level,
    )
