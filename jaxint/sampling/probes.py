"""Looking where the points do not go: a healthy sample says nothing about those places."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.core.arrays import PyTree
from jaxint.core.batching import map_points
from jaxint.distributions.base import Distribution
from jaxint.distributions.supports import Integers, Interval
from jaxint.sampling.points import Plan, spare_points
from jaxint.sampling.problem import Answer, Problem, Terms

POINTS = 256
_DEPTH = 25.0  # how far past the sample's reach to look, in nats of tail probability
_STRETCHES = (1 / 16, 1.0, 8.0, 64.0)


def _shift(problem: Problem, answer: Answer, influences: Answer, weights: np.ndarray) -> Answer:
    """Return how far the answer would move if these influences were added to it."""

    def total(leaf: jax.Array) -> jax.Array:
        return jnp.sum(jax.vmap(jnp.multiply)(leaf, weights.astype(leaf.dtype)), 0)

    moved = problem.moved(answer, jax.tree.map(total, influences))
    return jax.tree.map(lambda new, old: jnp.where(new == old, 0, abs(new - old)), moved, answer)


def _influence(problem: Problem, terms: Terms, answer: Answer) -> Answer:
    return problem.influence(problem.screen(terms)[0], answer)


def beyond_reach(
    key: jax.Array, problem: Problem, plan: Plan, answer: Answer, footprint: int
) -> Answer:
    """Estimate what the tails add from so far out that a sample is unlikely to have been there.

    One coordinate at a time goes into its tail, by a quadrature rule in the log of the probability.
    """
    dimension = problem.dist.dimension
    faces = min(2 * dimension, POINTS // 2)
    depths = min(POINTS // faces, 32)
    depth, face = np.divmod(np.arange(faces * depths), faces)
    root = (depth + 0.5) / depths
    far = np.exp(-_DEPTH * root**2) / (2 * dimension * plan.draws)
    weights = far * 2 * _DEPTH * root / depths * (2 * dimension / faces)
    coordinate = face // 2 * dimension // (faces // 2)

    def evaluate(tails: jax.Array, key: jax.Array, coordinate: jax.Array, far: jax.Array) -> Answer:
        tails = jnp.where(jnp.arange(dimension) == coordinate, far, tails)
        own = _influence(problem, problem.terms(tails, key), answer)
        return jax.tree.map(jnp.subtract, own, problem.mean_influence(answer))

    tails, keys = spare_points(key, len(far), dimension)
    signed = np.where(face % 2, -far, far).astype(tails.dtype)
    influences = map_points(evaluate, footprint, tails, keys, coordinate, signed)
    return _shift(problem, answer, influences, weights)


class Outside(NamedTuple):
    """What the target's mass outside the proposal's support would change, and its densest point."""

    shift: Answer
    point: PyTree


def _is_set(node: Any) -> bool:
    return node is None or isinstance(node, Interval | Integers)


def outside_support(
    key: jax.Array, problem: Problem, plan: Plan, answer: Answer, footprint: int
) -> Outside | None:
    """Reflect draws across the finite ends of the proposal's support, and weigh them there.

    Reflection with a stretch is a change of variable, so these are importance weights too.
    """
    structure: Any
    sets, structure = jax.tree.flatten(problem.dist.support, is_leaf=_is_set)
    draw = structure.flatten_up_to(jax.eval_shape(problem.dist.transform, *problem.example()))
    # A function of whole numbers, such as a table look-up, is seldom -inf outside its domain.
    kinds = (Interval, Integers) if isinstance(problem.target, Distribution) else (Interval,)
    ends, faces = [], 0
    for leaf, support in enumerate(sets):
        for outward, side in ((-1, "low"), (1, "high")) if isinstance(support, kinds) else ():
            bound = getattr(support, side)
            if not (isinstance(bound, float) and math.isinf(bound)):
                ends.append((leaf, bound, outward * isinstance(support, Integers), faces))
                faces += draw[leaf].size
    if not faces:
        return None

    def evaluate(tails: jax.Array, key: jax.Array, face: jax.Array, stretch: jax.Array) -> Any:
        x, log_proposal = problem.dist.transform_with_log_prob(tails, key)
        leaves = structure.flatten_up_to(x)
        for leaf, bound, step, first in ends:
            own = leaves[leaf]
            bound = jnp.broadcast_to(bound, own.shape)
            chosen = first + jnp.arange(own.size).reshape(own.shape) == face
            factor = 1.0 if step else stretch
            mirrored = bound + step + factor * (bound - own)
            is_new = jnp.isfinite(mirrored) & (mirrored != bound)
            leaves[leaf] = jnp.where(chosen & is_new, mirrored, own).astype(own.dtype)
            log_proposal -= jnp.where(chosen, jnp.where(is_new, jnp.log(factor), -jnp.inf), 0).sum()
        x = jax.tree.unflatten(structure, leaves)
        return _influence(problem, problem.terms_at(x, log_proposal), answer), x

    count = min(max(plan.draws // 4, 32), POINTS) // 32 * 32
    index = np.arange(count)
    face = index % faces if faces <= count else index * faces // count
    tails, keys = spare_points(key, count, problem.dist.dimension)
    stretch = np.array(_STRETCHES, tails.dtype)[(index // faces + index % faces) % len(_STRETCHES)]
    influences, xs = map_points(evaluate, footprint, tails, keys, face, stretch)
    densest = jnp.argmax(influences.log_normalizer)
    shift = _shift(problem, answer, influences, np.full(count, faces / count))
    return Outside(shift, jax.tree.map(lambda leaf: leaf[densest], xs))
