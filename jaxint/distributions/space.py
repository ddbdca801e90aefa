"""A model's parameters as one unconstrained vector."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.core.arrays import PyTree, floats, is_number_list, is_traced, working_dtype
from jaxint.core.estimate import leaf_name
from jaxint.distributions.base import Distribution, Requirement
from jaxint.distributions.location_scale import between
from jaxint.distributions.supports import Interval, spacing


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """How a pytree of arrays lies in a flat vector."""

    structure: jax.tree_util.PyTreeDef
    shapes: tuple[tuple[int, ...], ...]

    @property
    def size(self) -> int:
        """The length of the vector."""
        return sum(map(math.prod, self.shapes))

    def example(self) -> PyTree:
        """Return the shape and dtype of each leaf."""
        dtype = working_dtype()
        return self.structure.unflatten([jax.core.ShapedArray(s, dtype) for s in self.shapes])

    def flatten(self, tree: PyTree) -> Any:
        """Join the leaves, on the host unless they are traced."""
        leaves = self.structure.flatten_up_to(tree)
        xp = jnp if is_traced(leaves) else np
        pairs = zip(leaves, self.shapes, strict=True)
        return xp.concatenate(
            [xp.broadcast_to(floats(x, "a parameter"), s).ravel() for x, s in pairs]
        )

    def unflatten(self, vector: Any) -> PyTree:
        """Split the first axis into leaves."""
        leaves, start = [], 0
        for shape in self.shapes:
            stop = start + math.prod(shape)
            leaves.append(vector[start:stop].reshape(shape + vector.shape[1:]))
            start = stop
        return self.structure.unflatten(leaves)

    def names(self) -> list[str]:
        """Name each element, as in ``z[3]``."""
        return [
            (leaf_name(path) or "x") + (str(list(index)) if index else "")
            for path, leaf in jax.tree.leaves_with_path(self.example())
            for index in np.ndindex(leaf.shape)
        ]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Space:
    """Maps the real line onto each element's bounds: by exp for one end, by expit for two."""

    layout: Layout
    low: jax.Array
    high: jax.Array
    has_half_lines: bool = field(metadata={"static": True})
    has_intervals: bool = field(metadata={"static": True})

    @property
    def size(self) -> int:
        """The length of the unconstrained vector."""
        return self.layout.size

    def names(self) -> list[str]:
        """Name the parameter that each unconstrained coordinate moves most."""
        return self.layout.names()

    def _ends(self) -> tuple[jax.Array, ...]:
        """Return the half lines, their end and direction; then the intervals and their ends."""
        has_low, has_high = jnp.isfinite(self.low), jnp.isfinite(self.high)
        half, both = has_low ^ has_high, has_low & has_high
        end = jnp.where(has_low, self.low, jnp.where(has_high, self.high, 0))
        low, high = jnp.where(both, self.low, 0), jnp.where(both, self.high, 1)
        return half, end, jnp.where(has_low, 1, -1), both, low, high

    def constrain(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the flat vector on the natural scale, and the log of the map's Jacobian."""
        half, end, direction, both, low, high = self._ends()
        x, logs = z, jnp.zeros_like(z)
        if self.has_half_lines:
            logs = jnp.where(half, z, 0)
            x = jnp.where(half, end + direction * jnp.maximum(jnp.exp(logs), spacing(end)), x)
        if self.has_intervals:
            side = jnp.where(z < 0, 1, -1)
            inside = between(low, high, side * jax.nn.sigmoid(side * z))
            slope = jnp.log(high - low) + side * z - 2 * jnp.log1p(jnp.exp(side * z))
            x, logs = jnp.where(both, inside, x), jnp.where(both, slope, logs)
        return x, jnp.sum(logs)

    def natural(self, z: jax.Array) -> PyTree:
        """Return the parameters as the user's function takes them."""
        return self.layout.unflatten(self.constrain(z)[0])

    def unconstrain(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Invert ``constrain``. Also says which elements are inside; the others map to zero."""
        half, end, direction, both, _, high = self._ends()
        inside = (self.low < x) & (x < self.high)
        near = jnp.where(inside & (half | both), direction * (x - end), 1)
        far = jnp.where(inside & both, high - x, 1)
        return jnp.where(half | both, jnp.log(near) - jnp.log(far), x), inside


def _is_bound(node: Any) -> bool:
    if isinstance(node, tuple | list) and len(node) == 2:
        return all(np.isscalar(end) or hasattr(end, "shape") or is_number_list(end) for end in node)
    return isinstance(node, Interval)


def space_of(init: PyTree, support: Any) -> tuple[Space, Any]:
    """Read a user's start and bounds. Returns the start as a flat vector on the natural scale."""
    named, structure = jax.tree.flatten_with_path(init, is_leaf=is_number_list)
    leaves = [floats(leaf, f"init {leaf_name(path)}".strip()) for path, leaf in named]
    layout = Layout(structure, tuple(leaf.shape for leaf in leaves))
    if not layout.size:
        raise ValueError("jaxint: init has no parameters. Pass a starting value for each.")
    names = [leaf_name(path) for path, _ in named]
    bounds = [(-math.inf, math.inf)] * len(leaves)
    for path, bound in jax.tree.leaves_with_path(support, is_leaf=_is_bound):
        if not _is_bound(bound):
            raise TypeError(
                "jaxint: support must be a pair (low, high), an Interval, or a dict of them, as in "
                f"{{'tau': (0, jnp.inf)}}, but it is {support!r}."
            )
        prefix = leaf_name(path)
        matches = [
            i for i, name in enumerate(names) if f"{name}.".startswith(f"{prefix}.") or not path
        ]
        if not matches:
            raise ValueError(
                f"jaxint: support names {prefix!r}, but the leaves of init are {names}. Bounds "
                "that differ within one array go in one pair, (lows, highs)."
            )
        for i in matches:
            bounds[i] = (bound.low, bound.high) if isinstance(bound, Interval) else bound
    try:
        low, high = (
            layout.flatten(jax.tree.unflatten(structure, ends))
            for ends in zip(*bounds, strict=True)
        )
    except ValueError as error:
        raise ValueError(
            f"jaxint: each bound must broadcast to its leaf of init: {error}"
        ) from None
    start = layout.flatten(jax.tree.unflatten(structure, leaves))
    if is_traced((low, high)):
        return Space(layout, low, high, True, True), start

    _check(layout, low < high, low, high, "has bounds ({1}, {2}), but low must be below high")
    if not is_traced(start):
        within = (low <= start) & (start <= high) & np.isfinite(start)
        _check(layout, within, low, high, "starts outside ({1}, {2}). Change init or support")
    ends = np.isfinite(low).astype(int) + np.isfinite(high)
    return Space(layout, low, high, bool((ends == 1).any()), bool((ends == 2).any())), start


def _check(
    layout: Layout, holds: np.ndarray, low: np.ndarray, high: np.ndarray, fault: str
) -> None:
    if not holds.all():
        i = int(np.argmin(holds))
        raise ValueError(f"jaxint: {{0}} {fault}.".format(layout.names()[i], low[i], high[i]))


class Constrained(Distribution):
    """A distribution of unconstrained vectors, seen on the parameters' natural scale."""

    fields = ("space", "base")
    space: Space
    base: Distribution

    def __init__(self, space: Space, base: Distribution) -> None:
        vars(self).update(space=space, base=base)

    def requirements(self) -> Iterator[Requirement]:
        return self.base.requirements()

    def prepared(self, draws: int) -> Distribution:
        return Constrained(self.space, self.base.prepared(draws))

    @property
    def dimension(self) -> int:
        return self.base.dimension

    @property
    def support(self) -> PyTree:
        space = self.space
        if not (space.has_half_lines or space.has_intervals):
            return jax.tree.map(lambda _: Interval(-math.inf, math.inf), space.layout.example())
        return jax.tree.map(Interval, *map(space.layout.unflatten, (space.low, space.high)))

    def transform(self, tails: jax.Array, key: jax.Array | None) -> PyTree:
        return self.space.natural(self.base.transform(tails, key))

    def log_prob(self, x: PyTree) -> jax.Array:
        z, inside = self.space.unconstrain(self.space.layout.flatten(x))
        return jnp.where(inside.all(), self.base.log_prob(z) - self.space.constrain(z)[1], -jnp.inf)
