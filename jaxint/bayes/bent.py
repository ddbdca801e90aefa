"""The rich proposal: a heavy-tailed law sent through a flow."""

import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.bayes.flow import HEADS, Flow
from jaxint.bayes.proposal import Proposal
from jaxint.bayes.standard import Standard
from jaxint.core.batching import map_points
from jaxint.distributions.gaussian import normal_quantile
from jaxint.distributions.space import Space
from jaxint.sampling.points import spare_points

_STEP = 0.15
_LEVELS = np.arange(1.0, 3.7, _STEP)  # normal scores of a head, at which the later tiers are tried
_COMPANY = 8
_BROKEN = 6.0  # nats by which a level's best weight must pass its middle one


class Bent(Proposal):
    """A flow's image of the standard law, whose tails make up for a fit that prefers the bulk."""

    fields = ("space", "flow", "centres", "spreads")
    shares = np.ones(1, np.float32)
    flow: Flow
    spreads: jax.Array

    @classmethod
    def of(cls, space: Space, flow: Flow, centre: jax.Array, sd: jax.Array) -> "Bent":
        """The centre and ``sd`` are those of the flow's points."""
        return cls(space=space, flow=flow, centres=centre[None], spreads=sd[None])

    @property
    def sd(self) -> jax.Array:
        return self.spreads

    @property
    def dimension(self) -> int:
        return self.space.size + 1

    @property
    def _standard(self) -> Standard:
        """The caution goes to the coordinates that are far from normal, and is shared among them."""
        size, flow = self.space.size, self.flow
        need = jnp.minimum(5 * jnp.abs(flow.log_powers).max(0), 1) ** 2
        need = need.at[0].set(1)
        need *= jax.lax.rsqrt(jnp.sum(need * need))
        A, B = float(os.environ.get("A", 0.5)), float(os.environ.get("B", 0.4))
        return Standard.widened(0.1 / math.sqrt(size) + A * need, 0.15 / math.sqrt(size) + B * need)

    def transform(self, tails: jax.Array, key: jax.Array | None) -> jax.Array:
        return self.transform_with_log_prob(tails, key)[0]

    def transform_with_log_prob(
        self, tails: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        e = self._standard.transform(tails)
        image = self.flow(e)
        log_prob = self._standard.log_prob(e) - image.log_jacobian
        # Far out the map can overflow. Such a point gets no weight, and a harmless place.
        is_sound = jnp.isfinite(log_prob + jnp.sum(image.point))
        return jnp.where(is_sound, image.point, self.centres[0]), jnp.where(is_sound, log_prob, jnp.inf)

    def log_prob(self, x: jax.Array) -> jax.Array:
        e = self.flow.inverse(x)
        return self._standard.log_prob(e) - self.flow(e).log_jacobian

    def unseen(self, key: jax.Array, density: Any, log_evidence: jax.Array) -> jax.Array:
        """Guess the share of the mass that lies where the later tiers stop fitting.

        Down a neck that the flow has lost, the weights fall to nothing and so look healthy. The sign
        is that they also scatter. The mass just short of that place is taken to go on beyond it.
        """
        size, dtype = self.space.size, log_evidence.dtype
        heads = min(size - 1, HEADS)
        if not heads:
            return jnp.zeros((), dtype)
        shape = heads, 2, len(_LEVELS), _COMPANY
        head, side, level, company = np.indices(shape).reshape(4, -1)
        scores = np.where(side, 1, -1) * _LEVELS[level]
        tails = np.array([-math.copysign(math.erfc(abs(s) / 2**0.5) / 2, s) for s in scores], dtype)
        others = spare_points(key, company, self.dimension)[0].at[:, 0].set(-0.25)
        others = jnp.where(np.arange(size + 1)[None] == head[:, None] + 1, tails[:, None], others)

        def log_weight(tails: jax.Array) -> jax.Array:
            x, log_prob = self.transform_with_log_prob(tails, None)
            return jnp.nan_to_num(density(x) - log_prob - log_evidence, nan=-1e30, neginf=-1e30)

        logs = jnp.sort(map_points(log_weight, density.footprint(), others).reshape(shape), -1)
        middle = logs[..., _COMPANY // 2]
        is_lost = jnp.cumsum(logs[..., -1] - middle > _BROKEN, -1) > 0
        slabs = jnp.exp(middle - _LEVELS[None, None] ** 2 / 2) * _STEP / math.sqrt(2 * math.pi)
        is_last = is_lost[..., 1:] & ~is_lost[..., :-1]
        if os.environ.get("DBG"): jax.debug.print("{}\n{}", jnp.maximum(middle[:1],-99), jnp.minimum(logs[..., -1] - middle,99)[:1])
        return jnp.sum(jnp.where(is_last, slabs[..., :-1], 0)).astype(dtype)
