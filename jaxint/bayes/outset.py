"""Where a flow's training starts, and the order of its coordinates."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.approximation.mode import Quadratic, newton
from jaxint.bayes.fence import Fenced
from jaxint.bayes.flow import Flow
from jaxint.core.arrays import dot
from jaxint.core.batching import map_points

_LEGS = 1, 2, 2, 3, 3, 3, 3, 4, 4, 6, 6, 8  # evaluations between two looks at a climb
_PLACES = 4
_STRAIGHT = 1e-4


def first_flow(target: Fenced, start: jax.Array, top: Quadratic, is_retry: jax.Array) -> Flow:
    """Return a linear flow, narrower than the posterior so that it meets nothing wild."""
    place = _roomiest(target, start, top)
    root = place.factor / place.excess[None]
    order, curvedness = _ranking(target, place, root)
    order = jnp.where(is_retry, _other_order(order, curvedness > curvedness.max() / 10), order)
    return Flow.of_normal(place.point, root / 2, order, curvedness > 0)


def _other_order(order: jax.Array, is_curved: jax.Array) -> jax.Array:
    """Curvature cannot tell which way a chain runs, so try the user's own order, or its reverse."""
    size = len(order)
    own, reverse = (
        order[jnp.argsort(jnp.where(is_curved, rank, size + jnp.arange(size)))]
        for rank in (order, -order)
    )
    return jnp.where(jnp.all(own == order), reverse, own)


def _roomiest(target: Fenced, start: jax.Array, top: Quadratic) -> Quadratic:
    """Return the place with the most mass that a few climbs pass: in a funnel, not the top."""
    z, footprint = target.space.unconstrain(start)[0], target.footprint()
    noise = np.random.default_rng(0).normal(size=(2, len(z))).astype(z.dtype)

    def mass(place: Quadratic) -> jax.Array:
        return jnp.nan_to_num(place.log_mass - jnp.sum(jnp.log(place.excess)), nan=-jnp.inf)

    def leg(
        carry: tuple[Quadratic, jax.Array], steps: jax.Array
    ) -> tuple[tuple[Quadratic, jax.Array], None]:
        best, points = carry
        ends = jax.vmap(lambda z: newton(target, z, footprint, steps).best)(points)
        every = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), best, ends)
        chosen = jnp.argmax(jax.vmap(mass)(every))
        return (jax.tree.map(lambda x: x[chosen], every), ends.point), None

    starts = jnp.stack([z, z + noise[0], top.point + noise[1]])
    return lax.scan(leg, (top, starts), jnp.array(_LEGS, np.int32))[0][0]


def _ranking(target: Fenced, place: Quadratic, root: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Put first the coordinates on which the others' curvature depends, and then their parents.

    One whose full conditional law is normal loses nothing by coming late. Returns the order, and in
    that order how curved each coordinate is, or zero if it is hardly so.
    """
    size, dtype = len(root), root.dtype
    sd = jnp.minimum(lax.rsqrt(jnp.sum(place.inverse_factor**2, 0)), jnp.linalg.norm(root, axis=1))
    normals = np.random.default_rng(0).normal(size=(_PLACES, size)).astype(dtype)
    moves = np.concatenate([np.eye(size), -np.eye(size), np.zeros((1, size))], dtype=dtype)
    points = (place.point[None] + dot(normals, root.T))[:, None] + (moves * sd[None])[None]
    slopes = map_points(jax.grad(target), target.footprint(), points.reshape(-1, size)) * sd[None]
    up, down, middle = jnp.split(slopes.reshape(points.shape), [size, 2 * size], 1)
    second, third = (down - up) / 2, up + down - 2 * middle
    own = jnp.abs(jnp.diagonal(second, axis1=1, axis2=2)) + 1e-3
    pairs = own[:, :, None] * own[:, None]
    # Row j and column i: how much coordinate i changes the curvature along j.
    effects = jnp.fmin(third**2 / pairs / own[:, :, None], 4).mean(0)
    links = jnp.sqrt(jnp.fmin(second**2 / pairs, 1).mean(0)).sum(0)
    shared = effects * ~np.eye(size, dtype=bool)
    curvedness = (shared.sum(0) + shared.sum(1) / 4) * jnp.diagonal(effects) ** 0.25
    curvedness *= curvedness > jnp.maximum(_STRAIGHT, curvedness.max() / 100)
    order = jnp.lexsort((-links, -curvedness))
    return order, curvedness[order]
