"""The rule on one panel: Gauss-Legendre, with the panel's two edges as witnesses.

The error comes from the two highest Legendre coefficients, and from how far the polynomial through
the nodes misses the edges, so that nothing hides between two panels. It assumes no smoothness: its
factors cover a jump or a kink at any place.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.polynomial import legendre

from jaxint.core.arrays import stored


class Rule(NamedTuple):
    """A rule on [0, 1]."""

    nodes: np.ndarray  # with both edges
    functionals: np.ndarray  # of the inner nodes: integral, two coefficients, two edge values
    barycentric: np.ndarray


class Reading(NamedTuple):
    """What the rule tells of each component on each panel."""

    value: jax.Array
    error: jax.Array
    mass: jax.Array  # the integral of |f|
    has_spike: jax.Array  # two nodes tower over their neighbours: the tail of an unseen peak


@functools.cache
def gauss_rule(count: int, dtype: np.dtype) -> Rule:
    """Return the rule with ``count`` nodes, the edges among them."""
    inner = count - 2
    x, weights = legendre.leggauss(inner)
    norms = np.arange(inner)[:, None] + 0.5
    moments = legendre.legvander(x, inner - 1).T * weights
    edges = legendre.legvander(np.array([-1.0, 1.0]), inner - 1) @ (moments * norms)
    functionals = np.vstack([weights / 2, (moments * np.sqrt(norms))[-2:] / 2, edges])
    barycentric = (-1.0) ** np.arange(inner) * np.sqrt((1 - x * x) * weights)
    nodes = np.concatenate([[0], (x + 1) / 2, [1]])
    return Rule(*(array.astype(dtype) for array in (nodes, functionals, barycentric)))


@jax.jit
def read(values: jax.Array) -> Reading:
    """Apply the rule to values whose axes are the component, the node and the panel.

    The sums are written out, so that they run across the panels in one vectorised loop.
    """
    rule = gauss_rule(values.shape[1], values.dtype)
    first, *inner, last = jnp.unstack(values, axis=1)
    sizes, mirrored = list(map(lax.abs, inner)), inner[: len(inner) // 2 - 1 : -1]
    even, odd = (list(map(fold, inner, mirrored)) for fold in (lax.add, lax.sub))

    def total(weights: np.ndarray, terms: list[jax.Array]) -> jax.Array:
        return functools.reduce(lax.add, map(lax.mul, weights, terms))

    weights, second, top, left, right = rule.functionals
    value, mass = stored(total(weights, even)), stored(total(weights, sizes))
    level, tilt = total((left + right) / 2, even), total((left - right) / 2, odd)
    pairs, flanks = map(lax.add, sizes[1:], sizes[2:]), map(lax.add, sizes, sizes[3:])
    towers = map(lax.gt, pairs, (lax.mul(flank, values.dtype.type(1000)) for flank in flanks))

    def miss(edge: jax.Array, predicted: jax.Array) -> jax.Array:
        """A NaN at an edge is a removable singularity, and an infinity is not."""
        gap = 8 * rule.nodes[1] * jnp.abs(edge - predicted)
        return jnp.where(jnp.isfinite(edge), gap, jnp.where(jnp.isnan(edge), 0, mass))

    error = jnp.abs(total(top, odd)) + jnp.abs(total(second, even))
    error += miss(first, level + tilt) + miss(last, level - tilt)
    # A panel that is far from resolved may hold a singularity, with much mass between its nodes.
    error *= jnp.where(error > 0.001 * mass, 12, 3).astype(error.dtype)
    signed = stored(jnp.where(functools.reduce(lax.bitwise_or, towers), -error, error))
    return Reading(value, jnp.abs(signed), mass, signed < 0)


def joined(readings: list[Any]) -> Any:
    """Return the readings of an integrand's parts as one."""
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *readings)


def interpolate(rule: Rule, values: jax.Array, place: jax.Array) -> jax.Array:
    """Return the polynomial through the inner nodes, at one place in each panel."""
    pairs = zip(rule.barycentric, rule.nodes[1:], strict=False)
    terms = [weight / (place[None] - node) for weight, node in pairs]
    weighted = map(jnp.multiply, terms, jnp.unstack(values, axis=1)[1:])
    return functools.reduce(lax.add, weighted) / functools.reduce(lax.add, terms)
