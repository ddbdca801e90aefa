"""Integrands as the adaptive methods see them: pytrees that map a point to a real vector."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import PyTree
from jaxint.core.closure import Closure
from jaxint.core.derivatives import restrict
from jaxint.core.lanes import Lanes
from jaxint.core.structure import Trait, own_traits, traits, uses
from jaxint.core.vectorize import over_last_axes
from jaxint.quadrature.adaptive.landmarks import Landmarks, find_landmarks
from jaxint.quadrature.adaptive.switches import Switches, find_switches

STATIC = {"static": True}


def flatten(tree: PyTree) -> jax.Array:
    """Return a pytree's numbers as one real vector."""
    parts = [
        jnp.ravel(part)
        for leaf in jax.tree.leaves(tree)
        for part in ((leaf.real, leaf.imag) if jnp.iscomplexobj(leaf) else (leaf,))
    ]
    return jnp.concatenate(parts) if len(parts) > 1 else parts[0]


def real_size(tree: PyTree) -> int:
    """Return the length of ``flatten(tree)``."""
    return sum(math.prod(x.shape) * (1 + (x.dtype.kind == "c")) for x in jax.tree.leaves(tree))


def unflatten(vector: jax.Array, like: PyTree, join: Callable[..., Any] = lax.complex) -> PyTree:
    """Undo ``flatten`` along the last axis; ``join`` makes one number of a complex one's parts."""
    start = 0

    def take(shape: tuple[int, ...]) -> jax.Array:
        nonlocal start
        start += math.prod(shape)
        return vector[..., start - math.prod(shape) : start].reshape(vector.shape[:-1] + shape)

    def leaf(x: Any) -> jax.Array:
        return join(take(x.shape), take(x.shape)) if x.dtype.kind == "c" else take(x.shape)

    return jax.tree.map(leaf, like)


@dataclass(frozen=True)
class Integrand:
    """A function built on another, ``f``, whose landmarks and switches it shares."""

    f: Any

    def __call__(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError

    def parts(self, x: jax.Array) -> list[jax.Array]:
        """Return the result in pieces. XLA does not vectorise a loop that joins them."""
        return [self(x)]

    @property
    def watched(self) -> np.ndarray:
        """For each component, whether the tolerance applies to it."""
        return self.f.watched

    @property
    def size(self) -> int:
        """The number of components."""
        return len(self.watched)

    @property
    def primal_size(self) -> int:
        """The number of leading components that are not derivatives."""
        return self.f.primal_size

    @property
    def is_brief(self) -> bool:
        """Whether it is a few operations on scalars."""
        return self.f.is_brief

    @property
    def has_edges(self) -> bool:
        """Whether it has an operation that can kink or jump."""
        return self.f.has_edges

    @property
    def is_compound(self) -> bool:
        """Whether it holds an adaptive integral."""
        return self.f.is_compound

    def evals(self, values: jax.Array) -> Any:
        """Return how many calls of the user's function made each column of ``evaluate``."""
        return self.f.evals(values)

    def landmarks(self, origin: Any, direction: Any) -> Landmarks:
        """Return the landmarks on a line."""
        return self.f.landmarks(origin, direction)

    def switches(self, x: jax.Array) -> Switches:
        """Return the switches at a point."""
        return self.f.switches(x)

    def traits(self, x: Any, point: Trait, moving: Sequence[bool]) -> Trait:
        """Say how it may depend on a point with this trait and on the moving leaves together."""
        return self.f.traits(x, point, moving[: len(jax.tree.leaves(self.f))])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Flat(Integrand):
    """The user's function."""

    f: Closure

    def __call__(self, x: jax.Array) -> jax.Array:
        return flatten(self.f(x))

    @property
    def watched(self) -> np.ndarray:
        return np.ones(real_size(self.f.output), bool)

    @property
    def primal_size(self) -> int:
        return self.size

    @property
    def is_brief(self) -> bool:
        code = self.f.program.jaxpr
        is_scalar = all(not var.aval.shape for eqn in code.eqns for var in eqn.outvars)
        has_loop = any(uses(code, name) for name in ("scan", "while", "jaxint_pooled"))
        return is_scalar and len(code.eqns) < 64 and not has_loop

    @property
    def has_edges(self) -> bool:
        edges = Trait.KINKS | Trait.JUMPS
        return any(own_traits(eqn) & edges for eqn in self.f.program.jaxpr.eqns)

    @property
    def is_compound(self) -> bool:
        return uses(self.f.program.jaxpr, "jaxint_pooled")

    def evals(self, values: jax.Array) -> Any:
        return jnp.full(values.shape[2], values.shape[1], values.dtype)

    def landmarks(self, origin: Any, direction: Any) -> Landmarks:
        return find_landmarks(self.f, origin, direction)

    def switches(self, x: jax.Array) -> Switches:
        return find_switches(self.f, x)

    def traits(self, x: Any, point: Trait, moving: Sequence[bool]) -> Trait:
        inputs = [Trait.MOVES if moves else Trait.NONE for moves in moving]
        return traits(Flat.__call__, (self, x), [*inputs, point])[0]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Exponential(Integrand):
    """The integrand whose log is ``f``, scaled into the range of floats."""

    shift: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.exp(self.f(x) - self.shift)


@dataclass(frozen=True)
class Derivative(Integrand):
    """``f``, followed by derivatives in its moving leaves: one mesh must suit them all."""

    moving: tuple[bool, ...] = field(metadata=STATIC)

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.concatenate(self.parts(x))

    def restricted(self, x: jax.Array) -> tuple[Callable[[list[Any]], jax.Array], list[Any]]:
        """Return ``f(x)`` as a function of the moving leaves, and those leaves."""
        return restrict(lambda f: f(x), self.f, list(self.moving))

    @property
    def free(self) -> list[Any]:
        """The moving leaves."""
        return [x for x, m in zip(jax.tree.leaves(self.f), self.moving, strict=True) if m]

    def traits(self, x: Any, point: Trait, moving: Sequence[bool]) -> Trait:
        found = super().traits(x, point, moving)
        return found | Trait.JUMPS if Trait.KINKS in found else found


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Jacobian(Derivative):
    """With the slope of every component in each parameter in turn."""

    parameters: int = field(metadata=STATIC)
    is_forward: bool = field(metadata=STATIC)

    def parts(self, x: jax.Array) -> list[jax.Array]:
        function, free = self.restricted(x)
        if self.is_forward:
            value, push = jax.linearize(function, free)
            basis = np.eye(self.parameters, dtype=value.dtype)
            return [value, jnp.concatenate([push(directions(row, free)) for row in basis])]
        value, pull = jax.vjp(function, free)
        rows = [covector(pull(row)[0]) for row in np.eye(len(value), dtype=value.dtype)]
        return [value, jnp.stack(rows, 1).ravel()]

    @property
    def watched(self) -> np.ndarray:
        return np.tile(self.f.watched, 1 + self.parameters)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pushed(Derivative):
    """With its derivative along one direction."""

    direction: jax.Array

    def parts(self, x: jax.Array) -> list[jax.Array]:
        function, free = self.restricted(x)
        return list(jax.jvp(function, (free,), (directions(self.direction, free),)))

    @property
    def watched(self) -> np.ndarray:
        return np.tile(self.f.watched, 2)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Pulled(Derivative):
    """With the gradient of one combination of its components."""

    cotangent: jax.Array
    parameters: int = field(metadata=STATIC)

    def parts(self, x: jax.Array) -> list[jax.Array]:
        value, pull = jax.vjp(*self.restricted(x))
        return [value, covector(pull(self.cotangent)[0]).astype(value.dtype)]

    @property
    def watched(self) -> np.ndarray:
        return np.append(self.f.watched, np.ones(self.parameters, bool))


def directions(vector: Any, free: list[Any]) -> list[Any]:
    """Return a real vector as tangents of these leaves."""
    leaves = [jax.typeof(leaf) for leaf in free]
    return [x.astype(y.dtype) for x, y in zip(unflatten(vector, leaves), leaves, strict=True)]


def covector(cotangents: list[Any]) -> jax.Array:
    """Return the real vector whose product with ``flatten(tangents)`` is the derivative."""
    return flatten([jnp.conj(cotangent) for cotangent in cotangents])


def evaluate(f: Lanes, ids: jax.Array, x: jax.Array) -> list[jax.Array]:
    """Evaluate the integrand of lane ``ids[j]`` at the points ``x[..., i, j]``.

    The result is in parts, whose axes are the component, i and j.
    """
    rebuild, own = f.take(ids)
    *point, nodes, width = x.shape
    if not own or width == 1:
        flat = x.reshape(*point, nodes * width)
        values = over_last_axes(
            rebuild(*(row[0] for row in own)).parts, [flat], (nodes * width,), inlines=True
        )
        return [part.reshape(len(part), nodes, width) for part in values]

    def lane(x: jax.Array, *row: jax.Array) -> list[jax.Array]:
        return over_last_axes(rebuild(*row).parts, [x], (nodes,), inlines=True)

    return over_last_axes(lane, [x, *(jnp.moveaxis(rows, 0, -1) for rows in own)], (width,))
