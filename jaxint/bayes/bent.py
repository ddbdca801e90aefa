"""The rich proposal: a heavy-tailed law sent through a flow."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.bayes.flow import Flow
from jaxint.bayes.proposal import Proposal
from jaxint.bayes.standard import Standard


class Bent(Proposal):
    """A flow's image of the standard law, whose tails make up for a fit that prefers the bulk."""

    fields = ("space", "flow", "centres", "spreads")
    shares = np.ones(1, np.float32)
    flow: Flow
    spreads: jax.Array

    @property
    def sd(self) -> jax.Array:
        return self.spreads

    @property
    def dimension(self) -> int:
        return self.space.size + 1

    @property
    def standard(self) -> Standard:
        """The caution is shared among the coordinates that are far from normal."""
        size, flow = self.space.size, self.flow
        need = jnp.minimum(5 * jnp.abs(flow.log_powers).max(0), 1) ** 2
        need = need.at[0].set(1)
        need *= jax.lax.rsqrt(jnp.sum(need * need))
        even = 1 / math.sqrt(size)
        law = Standard.widened(0.1 * even + 0.5 * need, 0.15 * even + 0.4 * need)
        # A high power points to a tail that no power of a normal can match, as Cauchy's is.
        extra = 0.5 * jnp.maximum(jnp.exp(flow.log_powers).min(0) - 1.7, 0)
        return Standard(law.stretch + extra, law.variance / (1 + extra))

    def transform(self, tails: jax.Array, key: jax.Array | None) -> jax.Array:
        return self.transform_with_log_prob(tails, key)[0]

    def transform_with_log_prob(
        self, tails: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        e = self.standard.transform(tails)
        image = self.flow(e)
        log_prob = self.standard.log_prob(e) - image.log_jacobian
        # Far out the map can overflow. Such a point gets no weight, and a harmless place.
        is_sound = jnp.isfinite(log_prob + jnp.sum(image.point))
        return jnp.where(is_sound, image.point, self.centres[0]), jnp.where(
            is_sound, log_prob, jnp.inf
        )

    def log_prob(self, x: jax.Array) -> jax.Array:
        e = self.flow.inverse(x)
        return self.standard.log_prob(e) - self.flow(e).log_jacobian
