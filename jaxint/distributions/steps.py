"""The discrete choices in a draw, which have no pathwise derivative.

For a derivative they are drawn from a steady copy of the distribution, and weighted by their odds:
their probability over that of the copy. The derivative of the odds is the score. The copy gives
every outcome a fair chance, as one that is now rare or impossible still matters to the derivative.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.distributions.base import Distribution
from jaxint.distributions.discrete import Bernoulli, Categorical, Poisson
from jaxint.distributions.joint import Joint
from jaxint.distributions.mixture import Mixture


def _is_discrete(node: Any) -> bool:
    return isinstance(node, Bernoulli | Categorical | Poisson)


def _source(dist: Any) -> Any:
    return getattr(dist, "source", dist)


def steadied(dist: Distribution) -> Distribution:
    """Return the copy to draw from. Its odds have a second moment under 1.3 however many parts."""
    parts = filter(_is_discrete, jax.tree.leaves(dist, is_leaf=_is_discrete))
    least = 1 / (8 * max(sum(part.dimension for part in parts), 1))

    def fair(part: Any, leaf: jax.Array) -> jax.Array:
        if isinstance(part, Categorical):
            floor = math.log(least / leaf.shape[-1])
            return jnp.where(leaf > -jnp.inf, jnp.maximum(jax.nn.log_softmax(leaf), floor), leaf)
        return jnp.clip(leaf, least, 1 - least if isinstance(part, Bernoulli) else None)

    def steady(part: Any) -> Any:
        if not _is_discrete(part):
            return part
        return jax.tree.map(lambda leaf: fair(part, lax.stop_gradient(leaf)), part)

    return jax.tree.map(steady, dist, is_leaf=_is_discrete)


def enlivened(target: Any) -> Any:
    """Give a target's impossible outcomes a slight chance, as a weight of zero has no slope."""

    def moved(part: Any, leaf: jax.Array) -> jax.Array:
        slight, is_full = np.finfo(leaf.dtype).eps ** 0.5, isinstance(part, Bernoulli) & (leaf == 1)
        return leaf + jnp.where(leaf == 0, slight, -slight * is_full).astype(leaf.dtype)

    def each(part: Any) -> Any:
        may_vanish = isinstance(part, Bernoulli | Poisson)
        return jax.tree.map(partial(moved, part), part) if may_vanish else part

    return jax.tree.map(each, target, is_leaf=_is_discrete)


def odds(dist: Any, steady: Any, tails: jax.Array) -> Any:
    """Return the odds of the choices that ``steady`` makes at these tails."""
    if not dist.stepped_parameters():
        return 1.0
    if isinstance(dist, Joint):
        ends = np.cumsum([0] + [part.dimension for part in dist.parts])
        rows = zip(dist.parts, steady.parts, ends, ends[1:], strict=False)
        return math.prod(odds(part, copy, tails[start:end]) for part, copy, start, end in rows)
    if not isinstance(dist, Mixture):
        return _ratio(_source(dist), _source(steady), steady.transform(tails, None))
    index, own = (
        steady.choice.transform(tails[:1], None),
        odds(dist.choice, steady.choice, tails[:1]),
    )
    if isinstance(dist.components, tuple):
        pairs = zip(dist.components, steady.components, strict=True)
        each = [odds(part, copy, tails[1 : 1 + part.dimension]) for part, copy in pairs]
        return own * sum(jnp.where(index == k, ratio, 0) for k, ratio in enumerate(each))
    if not dist.components.stepped_parameters():
        return own
    stacks = _source(dist.components).broadcast(), _source(steady.components).broadcast()
    part, copy = jax.tree.map(lambda leaf: leaf[index], stacks)
    return own * _ratio(part, copy, steady.transform(tails, None))


def _ratio(dist: Any, steady: Any, x: jax.Array) -> jax.Array:
    """Written without logs of the parameters, whose derivatives fail at a probability of zero."""
    dist, steady = dist.broadcast(), steady.broadcast()
    if isinstance(dist, Categorical):
        return jnp.exp(dist.log_prob(x) - steady.log_prob(x))
    if isinstance(dist, Bernoulli):
        return jnp.prod(jnp.where(x == 1, dist.p / steady.p, (1 - dist.p) / (1 - steady.p)))
    excess = dist.rate - steady.rate
    share, is_zero = 1 + excess / steady.rate, excess <= -steady.rate
    power = jnp.exp(x * jnp.log(jnp.where(is_zero, 1, share)) - excess)
    at_zero = jnp.select([x == 0, x == 1, x == 2], [1, share, share * share], 0) * jnp.exp(-excess)
    return jnp.prod(jnp.where(is_zero, at_zero, power))


def stepped_coordinates(dist: Any) -> np.ndarray:
    """Say which of a draw's uniform variates make discrete choices and nothing else."""
    if isinstance(dist, Joint):
        return np.concatenate([stepped_coordinates(part) for part in dist.parts])
    if not isinstance(dist, Mixture):
        return np.full(dist.dimension, _is_discrete(_source(dist)))
    stepped = np.ones(dist.dimension, bool)
    for part in dist.components if isinstance(dist.components, tuple) else [dist.components]:
        own = stepped_coordinates(part)[: dist.dimension - 1]
        stepped[1 : 1 + len(own)] &= own
    return stepped
