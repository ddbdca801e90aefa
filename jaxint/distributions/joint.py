"""Pytrees of distributions, keys, samplers and other libraries' objects, as distributions."""

import functools
import inspect
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.core.arrays import PyTree, floats, working_dtype
from jaxint.core.closure import Closure, trace
from jaxint.distributions.base import Distribution, Requirement
from jaxint.distributions.supports import Integers, Interval


def _needs_key(key: jax.Array | None) -> jax.Array:
    if key is None:
        raise TypeError("jaxint: this distribution has no quantile function; use sample(key).")
    return key


class Key(Distribution):
    """A fresh PRNG key for each draw, to drive a simulator or a nested estimator."""

    @property
    def dimension(self) -> int:
        return 0

    @property
    def support(self) -> None:
        return None

    def transform(self, tails: jax.Array, key: jax.Array | None) -> jax.Array:
        return _needs_key(key)

    def log_prob(self, x: PyTree) -> jax.Array:
        return jnp.zeros((), working_dtype())


class Joint(Distribution):
    """Independent parts, whose draws form a pytree."""

    fields = ("parts",)
    settings = ("structure",)
    parts: list[Distribution]
    structure: jax.tree_util.PyTreeDef

    def __init__(self, parts: list[Distribution], structure: jax.tree_util.PyTreeDef) -> None:
        vars(self).update(parts=parts, structure=structure)

    def requirements(self) -> Iterator[Requirement]:
        for part in self.parts:
            yield from part.requirements()

    @property
    def dimension(self) -> int:
        return sum(part.dimension for part in self.parts)

    @property
    def support(self) -> PyTree:
        return self.structure.unflatten([part.support for part in self.parts])

    def transform(self, tails: jax.Array, key: jax.Array | None) -> PyTree:
        draws, start = [], 0
        for number, part in enumerate(self.parts):
            own_key = None if key is None else jax.random.fold_in(key, number)
            draws.append(part.transform(tails[start : start + part.dimension], own_key))
            start += part.dimension
        return self.structure.unflatten(draws)

    def log_prob(self, x: PyTree) -> jax.Array:
        draws = self.structure.flatten_up_to(x)
        terms = [part.log_prob(draw) for part, draw in zip(self.parts, draws, strict=True)]
        return functools.reduce(jnp.add, terms)

    @property
    def may_repeat(self) -> bool:
        return any(part.may_repeat for part in self.parts)

    def prepared(self, draws: int) -> Distribution:
        return Joint([part.prepared(draws) for part in self.parts], self.structure)

    def stepped_parameters(self) -> list[tuple[str, PyTree]]:
        return [named for part in self.parts for named in part.stepped_parameters()]


class Foreign(Distribution):
    """A bare ``sampler(key)``, or any object with ``sample`` and perhaps ``log_prob``.

    Its methods are traced, like any user's function. One with ``dimension`` and ``from_uniform``
    gets Sobol' points.
    """

    fields = ("draw", "density", "bounds")
    settings = ("uniforms",)
    draw: Closure
    density: Closure | None
    bounds: Interval | Integers | None
    uniforms: int

    def __init__(self, source: Any) -> None:
        uniforms = int(source.dimension) if hasattr(source, "from_uniform") else 0
        sampler = getattr(source, "sample", source)
        if uniforms:
            vector = jax.ShapeDtypeStruct((uniforms,), working_dtype())
            draw = trace(source.from_uniform, vector, (), "from_uniform", exact=True)
        elif sampler is not source and "seed" in inspect.signature(sampler).parameters:
            draw = trace(lambda key: sampler(seed=key), _key_shape(), (), "sample", exact=True)
        else:
            draw = trace(sampler, _key_shape(), (), "the sampler", exact=True)
        density = None
        if hasattr(source, "log_prob"):
            density = trace(lambda x: jnp.sum(source.log_prob(x)), draw.output, (), "log_prob")
        vars(self).update(draw=draw, density=density, bounds=_bounds(source), uniforms=uniforms)

    @property
    def dimension(self) -> int:
        return self.uniforms

    @property
    def support(self) -> PyTree:
        return self.bounds

    @property
    def may_repeat(self) -> bool:
        return True

    def transform(self, tails: jax.Array, key: jax.Array | None) -> PyTree:
        if not self.uniforms:
            return self.draw(_needs_key(key))
        below_one = 1 - np.finfo(tails.dtype).epsneg
        return self.draw(jnp.minimum(tails + jnp.signbit(tails), below_one))

    def log_prob(self, x: PyTree) -> jax.Array:
        if self.density is None:
            raise TypeError(
                "jaxint: a bare sampler has no density. Pass a distribution with log_prob."
            )
        wanted = self.draw.output
        return self.density(
            jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), x, wanted)
        )


def _bounds(source: Any) -> Interval | Integers | None:
    """Read a jaxint support, or the ends of a NumPyro constraint."""
    support = getattr(source, "support", None)
    support = getattr(support, "base_constraint", support)
    if isinstance(support, Interval | Integers):
        return support
    if not (hasattr(support, "lower_bound") or hasattr(support, "upper_bound")):
        return None
    kind = Integers if getattr(support, "is_discrete", False) else Interval
    return kind(
        floats(getattr(support, "lower_bound", -math.inf), "the support's lower bound"),
        floats(getattr(support, "upper_bound", math.inf), "the support's upper bound"),
    )


@functools.cache
def _key_shape() -> jax.ShapeDtypeStruct:
    return jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))


def _is_source(value: Any) -> bool:
    return hasattr(value, "sample") or hasattr(value, "from_uniform") or callable(value)


def as_distribution(source: Any, name: str = "dist") -> Distribution:
    """Return anything that users may pass as a distribution as a ``Distribution``."""
    if isinstance(source, Distribution):
        return source
    parts, structure = jax.tree.flatten(source, is_leaf=_is_source)
    if not parts or any(isinstance(part, type) or not _is_source(part) for part in parts):
        raise TypeError(
            f"jaxint: {name} must be a distribution, such as jaxint.Normal(0.0, 1.0), a pytree of "
            f"them or a function sampler(key), but it is {source!r}."
        )
    if _is_source(source):
        return Foreign(source)
    return Joint([as_distribution(part) for part in parts], structure)


def draw_shape(dist: Distribution) -> PyTree:
    """Return the shape and dtype of each leaf of a draw."""
    leaves, structure = jax.tree.flatten(dist)
    shapes: Any = tuple([(np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves])
    return _draw_shape(structure, shapes, working_dtype())


@functools.lru_cache(256)
def _draw_shape(structure: Any, shapes: Any, precision: np.dtype) -> PyTree:
    canonical = jax.dtypes.canonicalize_dtype
    leaves = [jax.ShapeDtypeStruct(s, canonical(t, allow_extended_dtype=True)) for s, t in shapes]
    draw = jax.eval_shape(Distribution.sample, structure.unflatten(leaves), _key_shape())
    return jax.tree.map(lambda leaf: jax.core.ShapedArray(leaf.shape, leaf.dtype), draw)
