"""The posterior's proposal: a mixture of heavy-tailed components."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxint.core.arrays import PyTree, dot
from jaxint.core.elementary import fast_log
from jaxint.distributions.base import Distribution
from jaxint.distributions.gaussian import normal_quantile
from jaxint.distributions.space import Space
from jaxint.distributions.supports import Interval, spacing

MAX_COMPONENTS = 6
_HEAVY = 1 / 8  # the share of draws from Student's t with two degrees of freedom


@dataclass(frozen=True)
class Standard:
    """A law a little wider than the standard normal, to be shifted and scaled onto a mode.

    Most draws are normals stretched by ``z * sqrt(1 + a * z**2)``, which gives each coordinate the
    exponential tails that log-scale parameters have. The rest are a multivariate Student's t. Both
    have quantiles in closed form.
    """

    stretch: jax.Array
    variance: jax.Array

    @classmethod
    def of(cls, size: int, caution: jax.Array) -> "Standard":
        """Widen with ``caution``, from 0 to 1, and less in more dimensions: the cost compounds."""
        stretch = (0.15 + 0.65 * caution) / math.sqrt(size)
        return cls(stretch, (1 + 0.3 * (1 + caution) / math.sqrt(size)) ** 2 / (1 + 3 * stretch))

    def transform(self, tails: jax.Array) -> jax.Array:
        """Map signed tails to a draw; the first chooses between the two parts."""
        choice, z = tails[0], normal_quantile(tails[1:])
        is_heavy = (choice > 0) & (choice < _HEAVY)
        chi = -jnp.log1p(jnp.where(is_heavy, -choice / _HEAVY, -0.5))
        return z * jnp.sqrt(
            jnp.where(is_heavy, 1 / chi, self.variance * (1 + self.stretch * z * z))
        )

    def log_prob(self, y: jax.Array) -> jax.Array:
        """Return the log density of each row."""
        size, squares = y.shape[-1], y * y
        root = jnp.sqrt(1 + 4 * self.stretch / self.variance * squares)  # this is 1 + 2 a z^2
        each = fast_log((1 + root) / (2 * self.variance * root * root))
        light = jnp.sum(each - (root - 1) * (0.5 / self.stretch), -1) / 2
        heavy = math.lgamma(1 + size / 2) - (1 + size / 2) * jnp.log1p(jnp.sum(squares, -1) / 2)
        both = jnp.logaddexp(light + math.log1p(-_HEAVY), heavy + math.log(_HEAVY))
        return both - size / 2 * math.log(2 * math.pi)


class Proposal(Distribution):
    """A mixture over unconstrained vectors. Each array's first axis is the component.

    ``factors`` are lower triangular, so that each standard coordinate's tails serve one parameter.
    A component with no share is spare.
    """

    fields = ("space", "caution", "shares", "centres", "factors", "inverses")
    is_defensive = True
    space: Space
    caution: jax.Array
    shares: jax.Array
    centres: jax.Array
    factors: jax.Array
    inverses: jax.Array | None

    def __init__(self, **state: Any) -> None:
        vars(self).update({"inverses": None} | state)

    def changed(self, **state: Any) -> "Proposal":
        """Return a copy with some fields replaced."""
        return Proposal(**(vars(self) | {"inverses": None} | state))

    def resized(self, components: int) -> "Proposal":
        """Keep the first components, or add spare ones."""
        extra = max(components - len(self.shares), 0)

        def fill(array: jax.Array) -> jax.Array:
            return jnp.concatenate([array[:components]] + [array[:1]] * extra)

        shares = jnp.pad(self.shares, (0, extra)) if components > 1 else jnp.ones(1)
        return self.changed(shares=shares, centres=fill(self.centres), factors=fill(self.factors))

    def prepared(self, draws: int) -> "Proposal":
        unit = jnp.broadcast_to(jnp.eye(self.space.layout.size), self.factors.shape)
        return self.changed(inverses=solve_triangular(self.factors, unit, lower=True))

    @property
    def dimension(self) -> int:
        return self.space.layout.size + 1 + (len(self.shares) > 1)

    @property
    def support(self) -> None:
        return None

    @property
    def has_ends(self) -> bool:
        return self.space.has_half_lines or self.space.has_intervals

    def inward(self, x: jax.Array, log_prob: jax.Array) -> tuple[jax.Array, jax.Array]:
        natural, log_jacobian = self.space.constrain(x)
        moved = Interval(self.space.low, self.space.high).inward(natural)
        z = jnp.where(moved == natural, x, self.space.unconstrain(moved)[0])
        # The target carries the Jacobian, which is to stay as it was.
        return z, log_prob + self.space.constrain(z)[1] - log_jacobian

    @property
    def _sd(self) -> jax.Array:
        return jnp.sqrt(jnp.sum(self.factors**2, 2))

    def is_near(self, z: jax.Array) -> jax.Array:
        """Say whether a point is within five standard deviations of some component."""
        return jnp.any(
            jnp.all(jnp.abs(z[None] - self.centres) < 5 * self._sd, 1) & (self.shares > 0)
        )

    def mass_past_ends(self) -> jax.Array:
        """Guess the mass closer to a bound than floats go, for parameters spread over many decades.

        It lies in an exponential tail, which is too flat there for the sampling probes to notice.
        """
        space, sd = self.space, self._sd
        total = jnp.zeros(())
        for end, inward in ((space.low, 1), (space.high, -1)):
            last, is_bounded = space.unconstrain(end + inward * 2 * spacing(end))
            beyond = jnp.exp(-1 - jnp.abs(last[None] - self.centres) / sd)
            total += jnp.sum(
                self.shares[:, None] * jnp.where(is_bounded[None] & (sd > 4), beyond, 0)
            )
        return total

    def to_show(self, x: jax.Array) -> PyTree:
        return self.space.natural(x)

    @property
    def _standard(self) -> Standard:
        return Standard.of(self.space.layout.size, self.caution)

    def place(self, tails: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return a draw, and where it stands in each component's standard coordinates."""
        y = self._standard.transform(tails[: self.space.layout.size + 1])
        if len(self.shares) == 1:
            return self.centres[0] + dot(self.factors[0], y), y[None]
        ends = jnp.cumsum(self.shares)
        chosen = jnp.sum((tails[-1] + (tails[-1] < 0)) * ends[-1] > ends[:-1])
        is_own = (jnp.arange(len(ends)) == chosen)[:, None]
        x = jnp.sum(jnp.where(is_own, self.centres + dot(self.factors, y), 0), 0)
        return x, jnp.where(is_own, y[None], self._standardised(x))

    def _standardised(self, x: jax.Array) -> jax.Array:
        inverses = self.prepared(1).inverses if self.inverses is None else self.inverses
        return jnp.einsum("kij,kj->ki", inverses, x[None] - self.centres, precision="highest")

    def log_parts(self, standardised: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the log density, and the log of each component's part in it."""
        on_diagonal = jnp.eye(self.space.layout.size, dtype=bool)[None]
        log_dets = jnp.log(jnp.where(on_diagonal, self.factors, 0).sum(2)).sum(1)
        parts = self._standard.log_prob(standardised) - log_dets
        if len(parts) == 1:
            return parts[0], parts
        parts += jnp.log(self.shares)
        return jax.nn.logsumexp(parts), parts

    def transform(self, tails: jax.Array, key: jax.Array | None) -> jax.Array:
        return self.place(tails)[0]

    def transform_with_log_prob(
        self, tails: jax.Array, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        x, standardised = self.place(tails)
        return x, self.log_parts(standardised)[0]

    def log_prob(self, x: jax.Array) -> jax.Array:
        return self.log_parts(self._standardised(x))[0]
