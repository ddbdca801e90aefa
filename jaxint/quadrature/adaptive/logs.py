"""Finding the scale and the peaks of an integrand that is given by its log."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.batching import map_points
from jaxint.core.structure import footprint_of
from jaxint.quadrature.adaptive.integrands import Integrand
from jaxint.quadrature.adaptive.iterated import Section, inner_point
from jaxint.quadrature.adaptive.pieces import breakpoints, scan_grid
from jaxint.quadrature.adaptive.problem import Problem

_FAN = 16
_SWEEPS = 8


def climb(f: Integrand, low: Any, high: Any, points: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return a rough log of each component's integral, and the peaks of each, the highest first."""
    zero = np.zeros((), points.dtype)
    points, _ = breakpoints(f, points)
    grid, _ = scan_grid(jnp.minimum(low, high), jnp.maximum(low, high), points)
    footprint = footprint_of(f, zero)

    def heights(x: jax.Array) -> jax.Array:
        logs = map_points(f, footprint, x)
        return jnp.where(jnp.isfinite(logs), logs, -jnp.inf)

    # Weighing a point by its cell keeps a singularity from setting the scale.
    logs, padded = heights(grid), jnp.pad(grid, 1, "edge")
    below = lax.cummax(jnp.where(padded[:-2] < grid, padded[:-2], grid[0]))
    above = lax.cummin(jnp.where(padded[2:] > grid, padded[2:], grid[-1]), reverse=True)
    masses = logs + jnp.log(above - below)[:, None]
    is_new = jnp.diff(grid, prepend=-jnp.inf) > 0
    sides = [logs[jnp.searchsorted(grid, x, method="scan_unrolled")] for x in (below, above)]
    is_peak = is_new[:, None] & (logs >= jnp.maximum(*sides))
    _, cells = lax.top_k(jnp.where(is_peak, masses, -jnp.inf).T, 3 if f.size <= 4 else 1)

    def zoom(component: jax.Array, cell: jax.Array) -> tuple[jax.Array, jax.Array]:
        def step(state: Any, _: None) -> Any:
            left, right, place, mass = state
            width = (right - left) / _FAN
            x = left + width * np.arange(_FAN + 1, dtype=zero.dtype)
            found = heights(x)[:, component]
            best = jnp.argmax(found)
            here = found[best] + jnp.log(width)
            # The first cell was too wide to weigh its point, but a finer one still counts.
            is_higher = here > mass
            near = jnp.maximum(x[best] - width, left), jnp.minimum(x[best] + width, right)
            return (*near, jnp.where(is_higher, x[best], place), jnp.maximum(here, mass)), None

        state = below[cell], above[cell], grid[cell], masses[cell, component]
        return lax.scan(step, state, length=np.finfo(zero.dtype).nmant // 3)[0][2:]

    components = np.repeat(np.arange(f.size), cells.shape[1])
    places, peaks = map_points(zoom, _FAN * footprint, components, cells.ravel())
    places, peaks = places.reshape(cells.shape), peaks.reshape(cells.shape)
    shift = jnp.maximum(peaks.max(1), masses.max(0))
    places = jnp.take_along_axis(places, jnp.argsort(-peaks, 1), 1)
    return jnp.where(jnp.isfinite(shift), shift, 0), places


def climb_line(problem: Problem) -> tuple[jax.Array, jax.Array]:
    """Climb over a range."""
    shift, peaks = climb(problem.f, problem.low, problem.high, problem.points)
    return shift, peaks.ravel()


def climb_box(problem: Problem) -> tuple[jax.Array, jax.Array]:
    """Climb along each axis in turn, for each component."""
    f, dimension = problem.f, len(problem.low)

    def ascend(component: jax.Array) -> tuple[jax.Array, jax.Array]:
        def step(origin: jax.Array, axis: jax.Array) -> tuple[jax.Array, Any]:
            section = Section(f, origin, np.arange(dimension) == axis)
            limits = problem.low[axis], problem.high[axis], problem.points[:, axis]
            masses, peaks = climb(section, *limits)
            moved = section.at(peaks[component, 0])
            height = f(moved)[component]
            is_found = jnp.isfinite(height)
            return jnp.where(is_found, moved, origin), (height, masses[component] - height)

        axes = jnp.tile(jnp.arange(dimension), _SWEEPS)
        peak, (heights, widths) = lax.scan(step, inner_point(problem.low, problem.high), axes)
        return jnp.nan_to_num(heights[-1] + widths[-dimension:].sum(), nan=0, neginf=0), peak

    return lax.map(ascend, np.arange(f.size))
