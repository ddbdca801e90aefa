"""SplitMix64, the counter-based generator behind every point.

Output ``i`` of a stream is a fixed hash of ``seed + (i + 1) * golden`` (Steele, Lea and Flood
2014, *Fast splittable pseudorandom number generators*). It takes three multiplications where
Threefry takes seventy operations, and it fuses into the loop that uses it.

Words travel as pairs of uint32. The primitive widens them only at lowering, so it works whether or
not ``jax_enable_x64`` is set.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

Word = tuple[jax.Array, jax.Array]  # the high and low halves

_splitmix = Primitive("jaxint_splitmix")
_splitmix.multiple_results = True


def splitmix(seed: Word, counter: Any) -> Word:
    """Return output number ``counter`` of each stream. The three arrays broadcast."""
    high, low = _splitmix.bind(*jnp.broadcast_arrays(*seed, jnp.asarray(counter, jnp.uint32)))
    return high, low


def seed_of(key: jax.Array) -> Word:
    """Hash a typed key, of any implementation, to one seed."""
    words = jax.random.key_data(key)
    high = low = jnp.uint32(0)
    for i in range(0, words.size, 2):
        high, low = splitmix((high ^ words[i], low ^ words[i + 1]), 0)
    return high, low


def _hash(high: jax.Array, low: jax.Array, counter: jax.Array) -> list[jax.Array]:
    with jax.enable_x64():
        wide = np.uint64
        z = (high.astype(wide) << wide(32)) | low.astype(wide)
        z += (counter.astype(wide) + wide(1)) * wide(0x9E3779B97F4A7C15)
        z = (z ^ (z >> wide(30))) * wide(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> wide(27))) * wide(0x94D049BB133111EB)
        z ^= z >> wide(31)
        return [(z >> wide(32)).astype(np.uint32), z.astype(np.uint32)]


def _batch(operands: Any, dims: Any) -> tuple[Word, tuple[int, int]]:
    high, low, counter = (
        x[None] if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(operands, dims, strict=True)
    )
    return splitmix((high, low), counter), (0, 0)


_splitmix.def_impl(_hash)
_splitmix.def_abstract_eval(lambda high, low, counter: [high, high])
batching.primitive_batchers[_splitmix] = _batch
mlir.register_lowering(_splitmix, mlir.lower_fun(_hash))
