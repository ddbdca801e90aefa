"""Searching for a jump that moves with a parameter, which a pathwise derivative would miss.

The search follows some draws as the parameters move along a line. A lone jump is found by zooming
in on the roughest stretch until it proves smooth or is too short to resolve. A fine staircase looks
smooth at that scale, and is found because its slope does not add up to its rise.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import PyTree, working_dtype
from jaxint.core.batching import map_points
from jaxint.core.derivatives import restrict
from jaxint.sampling.points import spare_points
from jaxint.sampling.problem import Answer, Problem

_CELLS = 8
_PEERS = 6
# How far each trial moves a parameter: a share of its size, plus an absolute amount.
_WIDE, _NARROW = ((0.9, 0.0), (0.0, 3.0)), ((0.03, 0.0), (0.0, 0.03))

Height = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # of (along, tails, key)


class Terrain(NamedTuple):
    """A problem near its parameters' values, for a derivative of some order."""

    problem: Problem
    moving: list[bool]  # for each leaf of the problem
    order: int
    answer: Answer
    scale: Answer

    def height(self, reach: jax.Array) -> Height:
        """Return a draw's influence, as one number, along a line through the parameters.

        For a second derivative it returns the slope along that line, and so on.
        """
        rebuilt, free = restrict(lambda problem: problem, self.problem, self.moving)
        generator = np.random.default_rng(0)

        def scattered(leaf: Any) -> np.ndarray:
            """Uneven factors, so that no two effects cancel."""
            sizes = generator.uniform(0.6, 1, leaf.shape) * generator.choice([-1, 1], leaf.shape)
            return sizes.astype(working_dtype())

        steps = [scattered(leaf) * (reach[0] * jnp.abs(leaf) + reach[1]) for leaf in free]
        blend = jax.tree.map(lambda s: scattered(s) / jnp.where(s > 0, s, 1), self.scale)

        def height(along: jax.Array, tails: jax.Array, key: jax.Array) -> jax.Array:
            pairs = zip(free, steps, strict=True)
            problem = rebuilt([(x + along * step).astype(x.dtype) for x, step in pairs])
            terms, _, faulty = problem.screen(problem.terms(tails, key))
            shares = jax.tree.map(jnp.multiply, problem.influence(terms, self.answer), blend)
            total = sum(jnp.sum(leaf.real + leaf.imag) for leaf in jax.tree.leaves(shares))
            for is_broken in problem.broken_requirements().values():
                faulty |= is_broken
            return total * jnp.where(faulty, jnp.nan, 1)

        result: Height = height
        for _ in range(self.order - 1):
            result = _slope(result)
        return result

    @property
    def rounding(self) -> Any:
        """The relative rounding error of a height; a log's is absolute."""
        logs = jax.tree.leaves(self.answer if self.problem.log else self.answer.log_normalizer)
        return np.finfo(working_dtype()).eps * 32 * (1 + sum(jnp.abs(x).max() for x in logs))


def _slope(height: Height) -> Height:
    def slope(*point: jax.Array) -> jax.Array:
        try:
            return jax.grad(height)(*point)
        except ValueError:  # A while_loop has only forward mode, and a custom_vjp only reverse.
            return jax.jacfwd(height)(*point)

    return slope


def find_jump(terrain: Terrain, key: jax.Array, draws: int) -> tuple[jax.Array, PyTree]:
    """Return whether a jump was found, and a draw that meets it."""
    dist, dtype = terrain.problem.dist, working_dtype()
    reaches = np.array(_NARROW + _WIDE, dtype)
    count = min(max(draws // 256, 2), 64) * 8
    tails, keys = spare_points(key, np.arange(count * len(reaches)), dist.dimension)
    # Every fourth draw goes further out, to meet the edges of rare events.
    power = np.where(np.arange(len(tails)) % 4, 1, 2).astype(dtype)[:, None]
    tails = jnp.copysign(0.5 * (2 * jnp.abs(tails)) ** power, tails)
    trials = (
        reaches,
        tails.reshape(len(reaches), count, -1 if dist.dimension else 0),
        keys.reshape(-1, count),
    )
    footprint = terrain.problem.footprint() * 2 * _CELLS

    found, which = lax.map(lambda trial: _lone_jump(terrain, footprint, *trial), trials)
    narrow = tuple(array[: len(_NARROW)] for array in trials)
    has_stairs = lax.map(lambda trial: _staircase(terrain, footprint, *trial), narrow)
    trial = jnp.argmax(found)
    draw = trial * count + which[trial]
    return found.any() | has_stairs.any(), dist.transform(tails[draw], keys[draw])


def _lone_jump(
    terrain: Terrain, footprint: int, reach: jax.Array, tails: jax.Array, keys: jax.Array
) -> tuple[jax.Array, jax.Array]:
    dtype, height = tails.dtype, terrain.height(reach)

    def profile(low: Any, width: Any, tails: jax.Array, key: jax.Array) -> jax.Array:
        grid = low + width / _CELLS * jnp.arange(-1, _CELLS + 2, dtype=dtype)
        return jax.vmap(height, (0, None, None))(grid, tails, key)

    profiles = map_points(partial(profile, -1.0, 2.0), footprint, tails, keys)
    middle = profiles[:, _CELLS // 2 + 1]
    spread = jnp.nanmean(jnp.abs(middle - jnp.nanmean(middle)))

    def roughness(profiles: jax.Array, width: Any) -> tuple[jax.Array, jax.Array]:
        """Return how each cell's step stands out, and how much of that rounding could explain."""
        steps = jnp.diff(profiles)
        rough = jnp.abs(steps[:, 1:-1] - (steps[:, :-2] + steps[:, 2:]) / 2)
        floor = terrain.rounding * (1 + jnp.nanmax(jnp.abs(profiles), 1))
        floor += 4096 * np.finfo(dtype).eps * (spread + jnp.nanmin(jnp.abs(steps), 1) / width)
        is_known = jnp.isfinite(rough + floor[:, None])
        return jnp.where(is_known, rough, 0), jnp.nan_to_num(floor, nan=1.0)

    rough, floor = roughness(profiles, 2.0)
    _, peers = lax.top_k((rough.max(1) / (rough.min(1) + floor)).astype(np.float32), _PEERS)

    def zoom(interval: tuple[jax.Array, jax.Array], _: None) -> Any:
        low, width = interval
        profiles = jax.vmap(partial(profile, low, width))(tails[peers], keys[peers])
        rough, floor = roughness(profiles, width)
        # The cells on either side stay in, as a pole's own cell may look smooth.
        narrower = low + width / _CELLS * (jnp.argmax(rough[0]) - 1), 3 * width / _CELLS
        return narrower, (rough.max(1), floor)

    whole = jnp.array(-1.0, dtype), jnp.array(2.0, dtype)
    _, (sizes, floors) = lax.scan(zoom, whole, length=8 if dtype == np.float32 else 16)
    persists = (sizes[-1] > floors[-1]) & (sizes[-1] > 0.5 * sizes[-5])
    # A jump that other draws share at the very same place belongs to the parameter alone.
    return persists[0] & (persists[1:].sum() < 2), peers[0]


def _staircase(
    terrain: Terrain, footprint: int, reach: jax.Array, tails: jax.Array, keys: jax.Array
) -> jax.Array:
    """Say whether the draws rise by more or less than their slopes explain, at two widths alike."""
    dtype, height = tails.dtype, terrain.height(reach)
    widths = np.array([[2.0], [0.25]], dtype)
    grid = widths * np.linspace(-0.5, 0.5, 5, dtype=dtype)[None]

    def unexplained(tails: jax.Array, key: jax.Array) -> jax.Array:
        over_grid = partial(jax.vmap, in_axes=(0, None, None))
        heights, slopes = (
            over_grid(over_grid(f))(grid, tails, key) for f in (height, _slope(height))
        )
        rise = (heights[:, -1] - heights[:, 0]) / widths[:, 0]
        simpson = jnp.sum(slopes * np.array([[1, 4, 2, 4, 1]], dtype), 1) / 12
        doubt = slopes.std(1) + terrain.rounding * (1 + jnp.abs(heights).max(1)) / widths[:, 0]
        result = jnp.stack([rise - simpson, doubt + 0.01 * jnp.abs(rise)])
        return jnp.where(jnp.isfinite(result).all(), result, 0)

    gaps, doubts = jnp.moveaxis(map_points(unexplained, footprint, tails, keys), 1, 0)
    gap, chance = gaps.mean(0), gaps.std(0) / len(gaps) ** 0.5
    is_clear = jnp.abs(gap[0]) > 6 * chance[0] + doubts[:, 0].mean()
    is_same = jnp.abs(gap[1] - gap[0]) < 0.3 * jnp.abs(gap[0]) + 3 * chance[1] + doubts[:, 1].mean()
    return is_clear & is_same & (gap[1] * gap[0] > 0.1 * gap[0] ** 2)
