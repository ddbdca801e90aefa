"""What the posterior's proposals share, and the cheap one: a mixture of heavy-tailed components."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxint.bayes.standard import Standard
from jaxint.core.arrays import PyTree, dot
from jaxint.distributions.base import Distribution
from jaxint.distributions.space import Space
from jaxint.distributions.supports import Interval, spacing


def most_components(size: int) -> int:
    """Return the size of a mixture over this many coordinates."""
    return 12 if size <= 3 else 6


class Proposal(Distribution):
    """A law over unconstrained vectors. The first axis of each array is the component."""

    is_defensive = True
    space: Space
    shares: Any
    centres: jax.Array

    def __init__(self, **state: Any) -> None:
        vars(self).update(dict.fromkeys(self.fields) | state)

    @property
    def sd(self) -> jax.Array:
        """Roughly each coordinate's standard deviation."""
        raise NotImplementedError

    @property
    def support(self) -> None:
        return None

    @property
    def has_ends(self) -> bool:
        return self.space.bounds.has_ends

    def inward(self, x: jax.Array, log_prob: jax.Array) -> tuple[jax.Array, jax.Array]:
        bounds = self.space.bounds
        natural, log_jacobian = bounds.constrain(x)
        moved = Interval(bounds.low, bounds.high).inward(natural)
        z = jnp.where(moved == natural, x, bounds.unconstrain(moved)[0])
        # The target carries the Jacobian, which is to stay as it was.
        return z, log_prob + bounds.constrain(z)[1] - log_jacobian

    def is_near(self, z: jax.Array) -> jax.Array:
        """Say whether a point is within five standard deviations of some component."""
        return jnp.any(
            jnp.all(jnp.abs(z[None] - self.centres) < 5 * self.sd, 1) & (self.shares > 0)
        )

    def mass_past_ends(self) -> jax.Array:
        """Guess the mass closer to a bound than floats go, for parameters spread over many decades.

        It lies in an exponential tail, which is too flat there for the sampling probes to notice.
        """
        bounds, shares = self.space.bounds, self.shares[:, None]
        # Several components may share one long tail between them.
        centre = jnp.sum(shares * self.centres, 0)
        sd = jnp.sqrt(jnp.sum(shares * (self.sd**2 + (self.centres - centre[None]) ** 2), 0))
        sd = jnp.where(self.sd > 4, jnp.maximum(self.sd, sd[None]), 0)
        total = jnp.zeros(())
        for end, inward in ((bounds.low, 1), (bounds.high, -1)):
            last, is_bounded = bounds.unconstrain(end + inward * 2 * spacing(end))
            beyond = jnp.exp(-1 - jnp.abs(last[None] - self.centres) / sd)
            total += jnp.sum(shares * jnp.where(is_bounded[None] & (sd > 0), beyond, 0))
        return total

    def to_show(self, x: jax.Array) -> PyTree:
        return self.space.natural(x)


class Student(Proposal):
    """A mixture of shifted and scaled copies of the standard law.

    ``factors`` are lower triangular, so that each standard coordinate's tails serve one parameter.
    A component with no share is spare.
    """

    fields = ("space", "caution", "shares", "centres", "factors", "inverses")
    caution: jax.Array
    factors: jax.Array
    inverses: jax.Array | None

    def changed(self, **state: Any) -> Self:
        """Return a copy with some fields replaced."""
        return type(self)(**(vars(self) | {"inverses": None} | state))

    def resized(self, components: int) -> Self:
        """Keep the first components, or add spare ones."""
        extra = max(components - len(self.shares), 0)

        def fill(array: jax.Array) -> jax.Array:
            return jnp.concatenate([array[:components]] + [array[:1]] * extra)

        shares = jnp.pad(self.shares, (0, extra)) if components > 1 else jnp.ones(1)
        return self.changed(shares=shares, centres=fill(self.centres), factors=fill(self.factors))

    def prepared(self, draws: int) -> Self:
        unit = jnp.broadcast_to(jnp.eye(self.space.size), self.factors.shape)
        return self.changed(inverses=solve_triangular(self.factors, unit, lower=True))

    @property
    def dimension(self) -> int:
        return self.space.size + 1 + (len(self.shares) > 1)

    @property
    def sd(self) -> jax.Array:
        return jnp.sqrt(jnp.sum(self.factors**2, 2))

    @property
    def _standard(self) -> Standard:
        return Standard.of(self.space.size, self.caution)

    def place(self, tails: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return a draw, and where it stands in each component's standard coordinates."""
        y = self._standard.transform(tails[: self.space.size + 1])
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
        on_diagonal = jnp.eye(self.space.size, dtype=bool)[None]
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
