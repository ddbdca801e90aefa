"""Looking on purpose at the places where a flow has lost the posterior.

There the weights fall to nothing, just as they do in a tail that has died away, and look healthy.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.bayes.bent import Bent
from jaxint.bayes.fence import Fenced
from jaxint.bayes.standard import HEAVY
from jaxint.core.batching import map_points
from jaxint.sampling.points import spare_points

_STEP = 0.15
_LEVELS = np.arange(1.0, 4.0, _STEP)  # normal scores of a head, at which the later tiers are tried
_COMPANY = 8
_SCATTERED = 4.0  # nats between a level's best weight and its middle one
_LOOK_BACK = 3


def unseen_share(key: jax.Array, bent: Bent, target: Fenced, log_evidence: jax.Array) -> jax.Array:
    """Guess the share of the mass that lies out along a head, where the later tiers do not fit.

    One sign is that the weights scatter: the mass is then taken to go on fading as it did before.
    Another is that they would be higher had the later tiers ignored that head.
    """
    heads, dtype = len(bent.flow.centre), log_evidence.dtype
    if not heads:
        return jnp.zeros((), dtype)
    own, apart = _log_weights(key, bent, target, heads) - log_evidence
    log_slabs = np.log(_STEP / math.sqrt(2 * math.pi)) - _LEVELS[None, None] ** 2 / 2
    log_slabs = log_slabs + np.log(np.append(np.ones(heads), HEAVY))[:, None, None]
    # The middle weight is steadier than the mean, and short of it by half the logs' variance.
    middle, spread = own[..., _COMPANY // 2], own[..., -1] - own[..., _COMPANY // 2]
    slabs = middle + jnp.minimum(spread, _SCATTERED) ** 2 / 4 + log_slabs

    is_lost = jnp.cumsum((spread > _SCATTERED) | (middle < -1e29), -1) > 0
    is_last = is_lost[..., 1:] & ~is_lost[..., :-1]
    earlier = slabs[..., np.maximum(np.arange(len(_LEVELS)) - _LOOK_BACK, 0)]
    ratio = jnp.minimum(jnp.exp((slabs - earlier) / _LOOK_BACK), 0.75)
    beyond = jnp.where(is_last, (jnp.exp(slabs) * ratio / (1 - ratio))[..., :-1], 0)

    ignoring = apart[..., _COMPANY // 2]
    higher = jnp.where(ignoring > own[..., -1] + 1, jnp.exp(ignoring + log_slabs), 0)
    # In the heavy part the weights scatter however good the flow is.
    return (beyond[:-1].sum() + higher.sum()).astype(dtype)


def _log_weights(key: jax.Array, bent: Bent, target: Fenced, heads: int) -> jax.Array:
    """Return sorted log weights by (whether the head is ignored, head, side, level, company).

    After the heads comes the standard law's heavy part, which sends them all out together.
    """
    shape, size = (2, heads + 1, 2, len(_LEVELS), _COMPANY), bent.space.size
    is_ignored, head, side, level, company = np.indices(shape).reshape(5, -1)
    depths = np.array([math.erfc(score / math.sqrt(2)) / 2 for score in _LEVELS])
    others = spare_points(key, company, bent.dimension)[0].at[:, 0].set(-0.25)  # the light part
    is_radial = head == heads
    far = (np.where(is_radial, 2 * HEAVY, np.where(side, -1, 1)) * depths[level]).astype(
        others.dtype
    )
    place = np.where(is_radial, 0, head + 1)

    def log_weight(
        tails: jax.Array, place: jax.Array, far: jax.Array, is_ignored: jax.Array
    ) -> jax.Array:
        is_moved = jnp.arange(size + 1) == place
        e = bent.standard.transform(jnp.where(is_moved, far, tails))
        image = bent.flow(e, (is_moved[1:] | is_moved[0]) & (is_ignored > 0))
        log_weight = target(image.point) + image.log_jacobian - bent.standard.log_prob(e)
        return jnp.where(jnp.isfinite(log_weight), log_weight, -1e30)

    logs = map_points(log_weight, target.footprint(), others, place, far, is_ignored)
    return jnp.sort(logs.reshape(shape), -1)
