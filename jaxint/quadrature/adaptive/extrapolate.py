"""The sum of a series whose terms are sums of geometric ones, by Wynn's epsilon algorithm.

The algorithm also sums divergent series, and sums past a change that it has not reached. So the
terms must be seen to fall, and an estimate must agree with all that come from later terms.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

STILL = 1 - 1e-4  # terms with a larger ratio cannot be told from those that never fall
_ORDERS = 3
_RUN = 3  # how many estimates in a row must agree


class Limit(NamedTuple):
    """The sum of a series."""

    value: jax.Array
    error: jax.Array
    ratio: jax.Array  # of one late term's size to the one before


def _ahead(array: jax.Array, steps: int) -> jax.Array:
    return jnp.pad(
        array[..., steps:], [(0, 0)] * (array.ndim - 1) + [(0, steps)], constant_values=np.nan
    )


def limit(terms: jax.Array, count: Any, noise: Any, shake: Any = 0) -> Limit:
    """Sum a series from its first ``count`` terms.

    Their relative errors may be as large as ``noise``, and are known to be ``shake`` times that.
    """
    index = np.arange(len(terms), dtype=np.int32)
    sizes = jnp.where(index < count, jnp.abs(terms), 0)
    scale = jnp.maximum(sizes.max(), np.finfo(terms.dtype).tiny * 2**10)
    terms = jnp.where(index < count, terms / scale, np.nan)

    lag = jnp.clip(count // 3, 1, 8)
    late = jnp.max(jnp.where(index >= count - 2, sizes * (1 + noise), 0))
    early = jnp.max(jnp.where((index >= count - 2 - lag) & (index < count - lag), sizes, 0))
    ratio = jnp.where(late > 0, (late / early) ** (1 / lag.astype(terms.dtype)), 0)

    # Each even column is kept less the partial sum, so that small corrections keep their digits.
    following = _ahead(terms, 1)
    odd, columns = 1 / following, [jnp.where(index < count, 0, terms)]
    for _ in range(_ORDERS):
        columns.append(_ahead(columns[-1], 1) + following + 1 / (_ahead(odd, 1) - odd))
        odd = _ahead(odd, 1) + 1 / (_ahead(columns[-1], 1) + following - columns[-1])
    estimates = jnp.stack(columns) + jnp.cumsum(terms)[None]

    spread = sum(jnp.abs(_ahead(estimates, steps) - estimates) for steps in range(1, _RUN + 1))
    slowness = 1 / (1 - jnp.minimum(ratio, STILL))
    spread *= jnp.where(np.arange(_ORDERS + 1)[:, None] == 0, slowness, 1 + slowness / 32)
    spread += (2 * shake * slowness**2 * jnp.abs(terms) * noise)[None]
    # A higher order than the series needs gives chance results, so it must gain something.
    eps = np.finfo(terms.dtype).eps
    spread += (
        eps * jnp.abs(estimates) * (2.0 * np.arange(_ORDERS + 1, dtype=eps.dtype) ** 3)[:, None]
    )
    spread = jnp.where(jnp.isfinite(spread), spread, jnp.inf)
    order, start = jnp.divmod(jnp.argmin(spread), len(terms))
    value = estimates[order, start]

    gain = (2 * slowness) ** (order + 1).astype(terms.dtype) * 4 ** order.astype(terms.dtype)
    doubt = gain * jnp.abs(terms) * noise * 4 ** order.astype(terms.dtype)
    drift = jnp.abs(estimates[order] - value) - doubt
    drift = jnp.minimum(jnp.minimum(drift, _ahead(drift, 1)), _ahead(drift, 2))
    drift = jnp.max(jnp.where((index > start) & jnp.isfinite(drift), drift, 0))
    plain = jnp.nansum(terms)
    slack = 3 * slowness * late / scale + jnp.nansum(jnp.abs(terms) * noise)
    drift = jnp.maximum(drift, jnp.abs(value - plain) - slack)
    error = jnp.maximum(spread.min(), 2 * drift) + 4 * np.finfo(terms.dtype).eps * jnp.abs(value)
    error = jnp.where(ratio < STILL, error * scale, jnp.inf)
    # Terms that are too small to matter need not fall.
    everything = jnp.where(count < 8, jnp.inf, sizes.sum() * len(terms))
    is_better = error < everything
    value = jnp.where(is_better, value, plain) * scale
    return Limit(value, jnp.where(is_better, error, everything), ratio)
