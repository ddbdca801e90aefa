"""Sobol' nets with a random linear scramble and a digital shift (Matousek 1998)."""

import functools
from importlib import resources

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.splitmix import Word, splitmix

MAX_DIMENSION = 21201
CYCLE_BITS = 7


@functools.lru_cache(32)
def directions(dimension: int, bits: int) -> np.ndarray:
    """Return the (dimension, bits) direction numbers of Joe and Kuo, as 32-bit fractions."""
    with (resources.files(__package__) / "data" / "joe_kuo.npz").open("rb") as file:
        data = np.load(file)
        polynomials, initial = data["polynomials"][:dimension], data["initial"][:dimension]
    degrees = np.frexp(polynomials)[1] - 1
    rows = np.arange(dimension)
    numbers = np.zeros((dimension, bits), np.uint32)
    for i in range(bits):
        recurred = numbers[rows, np.maximum(i - degrees, 0)]
        for lag in range(1, i + 1):
            used = (lag <= degrees) & (polynomials >> np.maximum(degrees - lag, 0) & 1 == 1)
            recurred = recurred ^ np.where(used, numbers[:, i - lag] << np.uint32(lag), 0)
        given = initial[:, min(i, initial.shape[1] - 1)]
        numbers[:, i] = np.where(degrees == 0, 1, np.where(i < degrees, given, recurred))
    numbers <<= np.uint32(31) - np.arange(bits, dtype=np.uint32)
    # This reorders each net and keeps its points. Without it, the indices that agree modulo
    # 2**CYCLE_BITS, which share a slot of the weights' tail, would lie in one thin slab.
    later = np.arange(CYCLE_BITS, bits)
    numbers[:, later] ^= numbers[:, later % CYCLE_BITS]
    return numbers


def _xor(words: jax.Array) -> jax.Array:
    return lax.reduce_xor(words, (words.ndim - 1,))


def scrambled_directions(seeds: Word, bits: int) -> jax.Array:
    """Multiply each (dimension, replicate)'s directions by its own random triangular matrix."""
    place = np.arange(bits, dtype=np.uint32)
    diagonal = (np.uint32(1) << (31 - place))[None, None, :]
    noise, _ = splitmix((seeds[0][..., None], seeds[1][..., None]), (1 + place)[None, None, :])
    columns = diagonal | (noise & (diagonal - 1))
    digits = directions(len(seeds[0]), bits)[:, None, :, None] & diagonal[None] != 0
    return _xor(jnp.where(digits, columns[:, :, None, :], np.uint32(0)))


def words_at(scrambled: jax.Array, index: jax.Array) -> jax.Array:
    """Return the (dimension, replicate, k) unshifted points at a (replicate or 1, k) index."""
    place = np.arange(scrambled.shape[-1], dtype=np.uint32)[None, None, :]
    digits = (index[:, :, None] >> place) & 1 == 1
    return _xor(jnp.where(digits[None], scrambled[:, :, None, :], np.uint32(0)))


def words_from(scrambled: jax.Array, start: jax.Array, width: int) -> jax.Array:
    """Return an aligned block, at one XOR a word: every block is the first plus an offset."""
    first = words_at(scrambled[..., : width.bit_length() - 1], lax.iota(np.uint32, width)[None])
    return first ^ words_at(scrambled, jnp.reshape(start, (1, 1)))
