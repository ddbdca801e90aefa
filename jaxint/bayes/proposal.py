"""The posterior's proposal: heavy-tailed components, one for each mode."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from jaxint.core.arrays import PyTree, dot
from jaxint.distributions.base import Distribution
from jaxint.distributions.gaussian import fast_log, normal_quantile
from jaxint.distributions.space import Space

_HEAVY = 1 / 8  # the share of draws from Student's t with two degrees of freedom


@dataclass(frozen=True)
class Standard:
    """A law of about unit variance, to be shifted and scaled onto a mode.

    Most draws are normals stretched by ``z * sqrt(1 + a * z**2)``, which gives each coordinate the
    exponential tails that log-scale parameters have. The rest are a multivariate Student's t.
    Both have quantiles in closed form. The stretch fades with the dimension, as its cost compounds.
    """

    size: int

    @property
    def _stretch(self) -> float:
        return 0.15 / math.sqrt(self.size)

    @property
    def _scale(self) -> float:
        return (1 + 0.3 / math.sqrt(self.size)) / math.sqrt(1 + 3 * self._stretch)

    def transform(self, tails: jax.Array) -> jax.Array:
        """Map ``size + 1`` signed tails to a draw."""
        choice, z = tails[0], normal_quantile(tails[1:])
        is_heavy = (choice < 0) & (choice > -_HEAVY)
        chi = -jnp.log1p(jnp.where(is_heavy, choice / _HEAVY, -0.5))
        squared = jnp.where(is_heavy, 1 / chi, self._scale**2 * (1 + self._stretch * z * z))
        return z * jnp.sqrt(squared)

    def log_prob(self, y: jax.Array) -> jax.Array:
        """Return the log density at a point."""
        size, stretch, squares = self.size, self._stretch, y * y
        root = jnp.sqrt(1 + 4 * stretch / self._scale**2 * squares)  # this is 1 + 2 a z^2
        each = fast_log((1 + root) / (2 * root * root)) / 2 - (root - 1) / (4 * stretch)
        light = jnp.sum(each) - size * math.log(self._scale)
        heavy = math.lgamma(1 + size / 2) - (1 + size / 2) * jnp.log1p(jnp.sum(squares) / 2)
        both = jnp.logaddexp(light + math.log1p(-_HEAVY), heavy + math.log(_HEAVY))
        return both - size / 2 * math.log(2 * math.pi)


class Proposal(Distribution):
    """A mixture over unconstrained vectors. Each array's first axis is the component.

    ``factors`` map the standard law onto the components, and ``inverses`` map it back.
    """

    fields = ("space", "shares", "centres", "factors", "inverses", "log_dets")
    space: Space
    shares: jax.Array
    centres: jax.Array
    factors: jax.Array
    inverses: jax.Array
    log_dets: jax.Array

    def __init__(self, *state: PyTree) -> None:
        vars(self).update(zip(self.fields, state, strict=True))

    def first(self) -> "Proposal":
        """Return the first component alone."""
        arrays = [getattr(self, name)[:1] for name in self.fields[2:]]
        return Proposal(self.space, jnp.ones_like(self.shares[:1]), *arrays)

    def padded(self, components: int) -> "Proposal":
        """Return the same law with this many components; the new ones are never drawn."""
        extra = components - len(self.shares)
        arrays = [getattr(self, name) for name in self.fields[2:]]
        copies = [jnp.concatenate([array] + [array[:1]] * extra) for array in arrays]
        return Proposal(self.space, jnp.pad(self.shares, (0, extra)), *copies)

    @property
    def standard(self) -> Standard:
        """The law that each component is an image of."""
        return Standard(self.space.layout.size)

    @property
    def dimension(self) -> int:
        return self.space.layout.size + 1 + (len(self.shares) > 1)

    @property
    def support(self) -> None:
        return None

    def to_show(self, x: jax.Array) -> PyTree:
        return self.space.natural(x)

    def place(self, tails: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return a draw, and where it stands in each component's standard coordinates."""
        y = self.standard.transform(tails[: self.space.layout.size + 1])
        if len(self.shares) == 1:
            return self.centres[0] + dot(self.factors[0], y), y[None]
        ends = jnp.cumsum(self.shares)
        chosen = jnp.sum((tails[-1] + (tails[-1] < 0)) * ends[-1] > ends[:-1])
        is_own = (jnp.arange(len(ends)) == chosen)[:, None]
        x = jnp.sum(jnp.where(is_own, self.centres + dot(self.factors, y), 0), 0)
        return x, jnp.where(is_own, y[None], self._standardised(x))

    def _standardised(self, x: jax.Array) -> jax.Array:
        offsets = x[None] - self.centres
        return jnp.einsum("kij,kj->ki", self.inverses, offsets, precision=lax.Precision.HIGHEST)

    def log_parts(self, standardised: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the log density, and the log of each component's part in it."""
        each = jnp.stack([self.standard.log_prob(y) for y in standardised])
        parts = each + (jnp.log(self.shares) - self.log_dets)
        return parts[0] if len(parts) == 1 else jax.nn.logsumexp(parts), parts

    def transform(self, tails: jax.Array, key: jax.Array | None) -> jax.Array:
        return self.place(tails)[0]

    def transform_with_log_prob(
        self, tails: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        x, standardised = self.place(tails)
        return x, self.log_parts(standardised)[0]

    def log_prob(self, x: jax.Array) -> jax.Array:
        return self.log_parts(self._standardised(x))[0]
