"""An integral over a box, as a mean over the draws of a map."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import PyTree, is_traced, total_size
from jaxint.core.closure import Closure
from jaxint.core.elementary import vector_log
from jaxint.distributions.base import Distribution
from jaxint.distributions.separable import LIMITS_RULE, Separable
from jaxint.distributions.supports import Interval


class Cells(Distribution):
    """A map whose draws are pairs: a point, and the volume that it stands for."""

    fields = ("map",)
    is_smooth = True
    map: Separable

    def __init__(self, map: Separable) -> None:
        vars(self).update(map=map)

    def requirements(self) -> Any:
        return self.map.requirements()

    @property
    def dimension(self) -> int:
        return self.map.dimension

    @property
    def support(self) -> PyTree:
        return Interval(self.map.low, self.map.high), None

    def prepared(self, draws: int) -> "Cells":
        return Cells(self.map.prepared(draws))

    def transform(self, tails: jax.Array, key: jax.Array | None) -> PyTree:
        x, slopes = self.map.place(tails)
        # Kept finite, as it multiplies an integrand that has died away.
        return x, jnp.minimum(jnp.prod(slopes), jnp.finfo(x.dtype).max)

    def to_show(self, x: PyTree) -> PyTree:
        return x[0].reshape(self.map.shape)


class Shaped:
    """A function whose shape a map can be trained to follow."""

    @property
    def size(self) -> int:
        """How many numbers it returns."""
        raise NotImplementedError

    def at(self, x: jax.Array) -> PyTree:
        """Evaluate it at a point of the map."""
        raise NotImplementedError

    def log_sizes(self, x: jax.Array) -> jax.Array:
        """Return the log of the size of each number; one that is not finite counts as zero."""
        sizes = jnp.concatenate([jnp.abs(y).ravel() for y in jax.tree.leaves(self.at(x))])
        return vector_log(jnp.where(sizes < jnp.inf, sizes, 0))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Integrand(Shaped):
    """``f`` times the volume. The map stands still, and its points follow the limits.

    They move to ``shift + stretch * x``, which is ``x`` itself except on an axis of no width.
    """

    f: Closure
    shape: tuple[int, ...] = field(metadata={"static": True})
    shift: Any  # None if the limits are known and in order
    stretch: Any
    growth: Any  # of the volume

    @property
    def output(self) -> PyTree:
        """The shape and dtype of each leaf of the result."""
        return self.f.output

    @property
    def size(self) -> int:
        return total_size(self.output)

    def at(self, x: jax.Array) -> PyTree:
        return self.f(
            (x if self.shift is None else self.shift + self.stretch * x).reshape(self.shape)
        )

    def __call__(self, cell: tuple[jax.Array, jax.Array]) -> PyTree:
        x, volume = cell
        return jax.tree.map(lambda y: y * self.growth * volume, self.at(x))


def box_of(f: Closure, low: Any, high: Any) -> tuple[Separable, Integrand, Any]:
    """Put the limits in order, and set their derivatives apart from the map.

    Returns a map without knots, its integrand, and a factor for the integral: a sign for reversed
    axes, or zero for an empty box.
    """
    shape, low, high = low.shape, low.ravel(), high.ravel()
    is_known, one = not is_traced((low, high)), np.ones((), low.dtype)
    if is_known:
        low, high = np.asarray(low), np.asarray(high)
        if np.any(np.isnan([low, high]) | (np.isinf(low) & (low == high))[None]):
            raise ValueError(f"jaxint: {LIMITS_RULE}, but they are {low} and {high}.")
    is_bounded = is_known and bool(np.isfinite([low, high]).all())
    motion: list[Any] = [None, None, one]
    factor = one
    if not (is_known and np.all(low < high)):
        low, high, *motion, factor = _general_box(low, high)
    return Separable(low, high, None, shape, is_bounded), Integrand(f, shape, *motion), factor


@jax.jit
def _general_box(low: jax.Array, high: jax.Array) -> tuple[jax.Array, ...]:
    is_reversed = high < low
    low, high = jnp.where(is_reversed, high, low), jnp.where(is_reversed, low, high)
    is_finite = jnp.isfinite(low) & jnp.isfinite(high)
    width = jnp.where(is_finite, high - low, 1)
    anchor = jnp.where(jnp.isfinite(low), low, jnp.where(jnp.isfinite(high), high, 0))
    is_empty = width == 0
    still_width, still_anchor = lax.stop_gradient((width, anchor))
    stretch = jnp.where(is_empty, width, 1 + (width - still_width) / (still_width + is_empty))
    return (
        lax.stop_gradient(jnp.where(is_empty, 0, low)),
        lax.stop_gradient(jnp.where(is_empty, 1, high)),
        anchor - stretch * jnp.where(is_empty, 0, still_anchor),
        stretch,
        jnp.prod(jnp.where(is_empty, 1, stretch)),
        jnp.prod(jnp.where(is_empty, width, jnp.where(is_reversed, -1, 1))),
    )
