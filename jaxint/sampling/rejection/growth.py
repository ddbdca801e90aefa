"""Telling a ratio that grows without bound from one that levels off.

Floats end somewhere, so a search always finds a highest point. What differs is the approach to it:
even the slowest growth that matters, a logarithm's, gains as much in each step of a geometric
ladder as in the one before.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.core.arrays import PyTree, working_dtype
from jaxint.core.batching import map_points
from jaxint.sampling.rejection.chart import Chart, Sight, sight

_GAIN = 0.02  # the least rise in one step that counts as growth
_REMOTE = 20.0  # the nats of tail beyond which no proposal goes
_HUGE = 1e6  # from here on, a log density of -inf is taken for an overflow
_RAY = np.array([1, 1.05, 0.95, 0.9, 0.5**0.5, 0.5])
_LADDER = 4.0 ** np.arange(4)


def look_around(chart: Chart, z: jax.Array, others: PyTree) -> tuple[Sight, jax.Array]:
    """Return what is at the search's best coordinates, and whether the ratio is unbounded there.

    ``others`` are some points at which the target is not zero.
    """
    size = jnp.abs(z)
    # Growth may need all the coordinates to move out, or the remote ones alone.
    moving = size[None] >= size.max() * np.array([[0], [0.6], [1]], z.dtype)
    rays = jnp.where(moving[:, None], _RAY.astype(z.dtype)[None, :, None], 1) * z[None, None]
    seen = chart.look(jnp.concatenate([rays.reshape(-1, chart.size), jnp.zeros_like(z)[None]]))
    top = jax.tree.map(lambda leaf: leaf[0], seen)
    is_remote = seen.log_density[-1] - top.log_density > _REMOTE
    rises = _rises_outward(seen.ratio[:-1].reshape(len(rays), -1), top)
    return top, (is_remote & rises) | _is_pole(chart, top, others)


def _rises_outward(ratios: jax.Array, top: Sight) -> jax.Array:
    here, beyond, near, nearer, far, farther = ratios.T
    is_huge = jnp.stack([jnp.abs(x).max(initial=0) > _HUGE for x in _floats(top.point)] + [False])
    has_overflowed = ~(beyond < jnp.inf) | ((beyond == -jnp.inf) & is_huge.any())
    last = here - near
    return jnp.any(
        (here - far > _GAIN + top.rounding)
        & ((here - far > 0.85 * (far - farther)) | (farther == -jnp.inf))
        & (last > 0.45 * (near - nearer))
        & ((beyond - here > 0.3 * last) & (last > 0) | has_overflowed)
    )


def _floats(point: PyTree) -> list[jax.Array]:
    return [x for x in jax.tree.leaves(point) if jnp.issubdtype(x.dtype, jnp.floating)]


def _is_pole(chart: Chart, top: Sight, others: PyTree) -> jax.Array:
    """Step away from the top, towards each other point, and see if the ratio falls as a log."""
    if not _floats(top.point):
        return jnp.bool_(False)
    problem, dtype = chart.problem, working_dtype()
    eps = float(np.finfo(dtype).eps)

    def ratio(index: jax.Array) -> jax.Array:
        other, rung = jnp.divmod(index, len(_LADDER))

        def move(x: jax.Array, ends: jax.Array) -> jax.Array:
            if not jnp.issubdtype(x.dtype, jnp.floating):
                return x
            way = ends[other] - x
            least = jnp.maximum(4 * eps * jnp.abs(x), max(16 * eps, 1e-9) * jnp.abs(way))
            return x + (jnp.sign(way) * least * jnp.asarray(_LADDER, dtype)[rung]).astype(x.dtype)

        x = jax.tree.map(move, top.point, others)
        return sight(problem, x, problem.dist.log_prob(x), top.log_density).ratio

    count = len(jax.tree.leaves(others)[0])
    ratios = map_points(ratio, chart.footprint, jnp.arange(count * len(_LADDER)))
    falls = -jnp.diff(ratios.reshape(count, -1))
    is_steady = (falls.min(1) > _GAIN + top.rounding) & (falls.max(1) < 1.6 * falls.min(1))
    return is_steady.any()
