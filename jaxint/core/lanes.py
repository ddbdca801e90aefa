"""One routine for all the lanes of any number of ``vmap``s, so that they can share their work.

Under plain ``vmap`` a loop runs for as long as its slowest lane needs. Here batching only notes
which operands have which lane axes, and the routine is traced when the lanes are all known.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxint.core.arrays import PyTree, is_traced, read


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Lanes:
    """A pytree for each lane. What lanes share is stored once."""

    leaves: list[Any]
    structure: Any = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})
    axes: tuple[tuple[bool, ...], ...] = field(metadata={"static": True})  # those each leaf has

    @property
    def count(self) -> int:
        """The number of lanes."""
        return math.prod(self.shape)

    @property
    def first(self) -> PyTree:
        """The first lane's pytree."""
        pairs = zip(self.leaves, self.axes, strict=True)
        return self.structure.unflatten([x[(0,) * sum(a)] if any(a) else x for x, a in pairs])

    @property
    def own_size(self) -> int:
        """The size of the largest array that differs between lanes, in one lane."""
        pairs = zip(self.leaves, self.axes, strict=True)
        return max([1, *(math.prod(x.shape[sum(a) :]) for x, a in pairs if any(a))])

    def select(self, part: Callable[[Any], PyTree]) -> "Lanes":
        """Return the lanes of a subtree."""
        places, structure = jax.tree.flatten(part(self.structure.unflatten(range(len(self.axes)))))
        leaves, axes = [self.leaves[i] for i in places], tuple(self.axes[i] for i in places)
        return Lanes(leaves, structure, self.shape, axes)

    def take(self, ids: jax.Array) -> tuple[Callable[..., PyTree], list[jax.Array]]:
        """Return these lanes' own arrays, and the function that makes a pytree from one row."""
        digits, rest = [], ids
        for length in self.shape[:0:-1]:
            digits.append(lax.rem(rest, np.array(length, ids.dtype)))
            rest = lax.div(rest, np.array(length, ids.dtype))
        digits = [rest, *digits[::-1]][: len(self.shape)]
        own = [
            read(x, tuple(d for d, has in zip(digits, axes, strict=True) if has))
            for x, axes in zip(self.leaves, self.axes, strict=True)
            if any(axes)
        ]

        def rebuild(*rows: jax.Array) -> PyTree:
            supply = iter(rows)
            pairs = zip(self.leaves, self.axes, strict=True)
            return self.structure.unflatten([next(supply) if any(a) else x for x, a in pairs])

        return rebuild, own

    def map(self, function: Callable[..., PyTree], ids: jax.Array, *rows: PyTree) -> PyTree:
        """Apply ``function(pytree, *row)`` to these lanes."""
        rebuild, own = self.take(ids)

        def one(own: list[jax.Array], *row: PyTree) -> PyTree:
            return function(rebuild(*own), *row)

        if len(ids) > 1:
            return jax.vmap(one, axis_size=len(ids))(own, *rows)
        result = one(*jax.tree.map(lambda x: x[0], (own, *rows)))
        return jax.tree.map(lambda x: jnp.asarray(x)[None], result)

    def each(self, function: Callable[[jax.Array], PyTree], width: int) -> PyTree:
        """Apply ``function(ids)`` to all lanes, at most ``width`` at a time."""
        if self.count <= width:
            return self.shaped(function(jnp.arange(self.count, dtype=np.int32)))
        chunks = -(-self.count // width)
        width = -(-self.count // (chunks * 8)) * 8 if width > 64 else width
        ids = jnp.minimum(jnp.arange(chunks * width, dtype=np.int32), self.count - 1)
        stacked = lax.map(function, ids.reshape(chunks, width))
        flat = jax.tree.map(lambda x: x.reshape(chunks * width, *x.shape[2:]), stacked)
        return self.shaped(jax.tree.map(lambda x: x[: self.count], flat))

    def redo(
        self, function: Callable[..., PyTree], needed: jax.Array, results: PyTree, width: int
    ) -> PyTree:
        """Replace the results where ``needed`` by ``function(ids, is_real, their results)``.

        It gets ``width`` lanes at a time, and the last are padded with lanes that are not real.
        """
        count, width = self.count, min(width, self.count)
        needed = needed.reshape(count)
        flat = jax.tree.map(lambda x: x.reshape(count, *x.shape[len(self.shape) :]), results)

        def alone() -> PyTree:
            return function(np.zeros(1, np.int32), np.ones(1, bool), flat)

        def in_chunks() -> PyTree:
            ranks = jnp.cumsum(needed, dtype=np.int32)
            queue = jnp.full(count + width, count, np.int32)
            places = jnp.where(needed, ranks - 1, len(queue))
            queue = queue.at[places].set(jnp.arange(count, dtype=np.int32), mode="drop")

            def chunk(number: jax.Array, flat: PyTree) -> PyTree:
                ids = lax.dynamic_slice_in_dim(queue, number * width, width)
                safe = jnp.where(ids < count, ids, ids[0])
                fresh = function(safe, ids < count, jax.tree.map(lambda x: x[safe], flat))
                return jax.tree.map(lambda x, y: x.at[ids].set(y, mode="drop"), flat, fresh)

            return lax.fori_loop(np.int32(0), (ranks[-1] + width - 1) // width, chunk, flat)

        return self.shaped(lax.cond(needed.any(), in_chunks if count > 1 else alone, lambda: flat))

    def shaped(self, flat: PyTree) -> PyTree:
        """Turn a leading axis of ``count`` rows into the lanes' own axes."""
        return jax.tree.map(lambda x: x.reshape(self.shape + x.shape[1:]), flat)


def escalate(needed: jax.Array, stage: Callable[..., PyTree], *args: Any) -> PyTree:
    """Return ``stage(*args)``, or its last argument if a plain call sees that no lane needs it."""
    return stage(*args) if is_traced(needed) or np.any(np.asarray(needed)) else args[-1]


@dataclass(frozen=True)
class _Job:
    routine: Callable[[Lanes], PyTree]
    structure: Any
    outputs: tuple[jax.core.ShapedArray, ...]  # of one lane
    shape: tuple[int, ...]
    axes: tuple[tuple[bool, ...], ...]
    may_jump: bool


_pooled = Primitive("jaxint_pooled")
_pooled.multiple_results = True


def pooled(
    routine: Callable[[Lanes], PyTree], args: PyTree, like: PyTree, may_jump: bool = False
) -> PyTree:
    """Return this lane's part of ``routine(lanes of args)``, which is shaped as ``like``.

    The routine is a module-level function, and ``args`` must carry no gradient. ``may_jump``
    tells an enclosing integral that the result need not be continuous in them.
    """
    leaves, structure = jax.tree.flatten(args)
    shapes, outputs = jax.tree.flatten(like)
    avals = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in shapes)
    job = _Job(routine, structure, avals, (), ((),) * len(leaves), may_jump)
    return jax.tree.unflatten(outputs, _pooled.bind(*leaves, job=job))


def _shapes(*_: Any, job: _Job) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(job.shape + x.shape, x.dtype) for x in job.outputs]


def _run(*leaves: Any, job: _Job) -> list[jax.Array]:
    if 0 in job.shape:
        return [jnp.zeros(x.shape, x.dtype) for x in _shapes(job=job)]
    return jax.tree.leaves(job.routine(Lanes(list(leaves), job.structure, job.shape, job.axes)))


def _batch(leaves: Any, dims: Any, job: _Job) -> tuple[Any, list[int]]:
    pairs = list(zip(leaves, dims, strict=True))
    length = next(x.shape[dim] for x, dim in pairs if dim is not None)
    leaves = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]
    axes = tuple((dim is not None, *had) for dim, had in zip(dims, job.axes, strict=True))
    results = _pooled.bind(*leaves, job=replace(job, shape=(length, *job.shape), axes=axes))
    return results, [0] * len(results)


_pooled.def_impl(_run)
_pooled.def_abstract_eval(_shapes)
batching.primitive_batchers[_pooled] = _batch
mlir.register_lowering(_pooled, mlir.lower_fun(_run))
