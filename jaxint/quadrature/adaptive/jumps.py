"""Locating the jumps of an integrand, to the last bit.

They are found from its switches and not from its values, so a jump that is tiny beside the rest of
the integrand, or that falls on the edge of a panel, is found too.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.batching import in_chunks, map_points
from jaxint.core.structure import footprint_of
from jaxint.quadrature.adaptive.integrands import Integrand
from jaxint.quadrature.adaptive.pieces import breakpoints, scan_grid

MOST_JUMPS = 64
_FAN = 16


class Jumps(NamedTuple):
    """The first four are by jump."""

    left: jax.Array
    right: jax.Array
    switch: jax.Array  # which of the integrand's switches makes it
    is_real: jax.Array
    is_lost: jax.Array  # there are too many, or no switch explains one
    place: jax.Array


def find_jumps(
    f: Integrand,
    low: jax.Array,
    high: jax.Array,
    points: jax.Array,
    is_hidden: bool,
    takes_all: bool = False,
) -> Jumps:
    """Return the jumps inside a range. If ``is_hidden``, some may have no switch that is seen.

    If ``takes_all``, every flip of a switch counts as one.
    """
    footprint = footprint_of(f, low)
    return in_chunks(partial(_find, is_hidden, takes_all, footprint), 256 * footprint)(
        f, low, high, points
    )


def _find(
    is_hidden: bool,
    takes_all: bool,
    footprint: int,
    f: Integrand,
    low: Any,
    high: Any,
    points: jax.Array,
) -> Jumps:
    info = np.finfo(low.dtype)
    points, _ = breakpoints(f, points)
    grid, is_seam = scan_grid(low, high, points)

    def signature(x: jax.Array) -> jax.Array:
        states = f.switches(x).states.astype(np.int32)
        weights = np.random.default_rng(0).integers(2**30, size=len(states), dtype=np.int32)
        return jnp.sum(states * (2 * weights + 1), dtype=np.int32)

    # Two compilations of f may round a tie differently. So the grid only says where to look, with
    # a cell to spare, and `_first_flip` alone decides.
    signatures = map_points(signature, footprint, grid)
    changes = jnp.pad(signatures[1:] != signatures[:-1], 1)
    is_wanted = changes[:-2] | changes[1:-1] | changes[2:] | (is_seam & is_hidden)
    is_wanted &= grid[1:] > grid[:-1]
    cells = np.arange(len(is_wanted), dtype=np.int32)

    def following(cell: Any) -> jax.Array:
        return jnp.min(jnp.where(is_wanted & (cells > cell), cells, len(cells)))

    def examine(state: Any) -> Any:
        cell, done, count, jumps = state
        start, stop = jnp.maximum(grid[cell], done), jnp.maximum(grid[cell + 1], done)
        left, right, switch, blur = _first_flip(f, start, stop)
        has_flip = switch >= 0
        left, right = jnp.maximum(left - blur, done), jnp.minimum(right + blur, grid[-1])
        step = 64 * (right - left)
        x = jnp.clip(jnp.stack([left - step, left, right, right + step]), grid[0], grid[-1])
        values, marks = jax.vmap(f)(x), jax.vmap(signature)(x)
        # A steep but continuous f changes as much on one side, unless that holds the next switch.
        before, across, after = jnp.abs(jnp.diff(values, axis=0))
        beside = jnp.where(marks[0] == marks[1], before, 0) + jnp.where(
            marks[2] == marks[3], after, 0
        )
        is_real = jnp.any(across > 2 * beside + 2 * info.eps * jnp.abs(values[1]))
        is_real |= takes_all
        is_real &= has_flip | (jnp.asarray(is_seam)[cell] & is_hidden & (done <= grid[cell]))
        is_lost = is_real & ((count >= MOST_JUMPS) | ~(blur > 0))
        new = left, right, jnp.maximum(switch, 0), is_real
        kept = [old.at[count].set(x, mode="drop") for old, x in zip(jumps, new, strict=False)]
        jumps = Jumps._make([*kept, is_lost, left])
        stays = has_flip & (right < stop)
        return (
            jnp.where(stays, cell, following(cell)),
            jnp.where(has_flip, right, done),
            count + is_real,
            jumps,
        )

    places = jnp.full(MOST_JUMPS, grid[len(grid) // 2])
    blank = jnp.zeros(MOST_JUMPS, np.int32)
    jumps = Jumps(places, places, blank, blank > 0, jnp.asarray(False), low)
    state = following(np.int32(-1)), grid[0], np.int32(0), jumps
    return lax.while_loop(lambda s: (s[0] < len(cells)) & ~s[3].is_lost, examine, state)[3]


def _first_flip(f: Integrand, start: jax.Array, stop: jax.Array) -> tuple[Any, ...]:
    """Bracket the first change of a switch, if there is one.

    Also return which switch it is, or -1; and how far rounding could move it, which is zero if the
    switch has no slope to follow.
    """
    eps = np.finfo(start.dtype).eps

    def narrow(state: Any) -> Any:
        left, right, _, _, steps = state
        x = (left + (right - left) * np.linspace(0, 1, _FAN + 1, dtype=eps.dtype)).at[-1].set(right)
        found, slopes = jax.jvp(jax.vmap(f.switches), (x,), (jnp.ones_like(x),))
        flips = jnp.pad(found.states != found.states[:1], ((0, 0), (0, 1)))
        first = jnp.argmax(flips.any(1))
        slope, size = (jnp.append(jnp.abs(each[first]), 0) for each in (slopes.levels, found.sizes))
        can_follow = flips[first] & (slope > 0) & (slope < jnp.inf)
        which = jnp.argmax(flips[first] + can_follow.astype(np.int32)).astype(np.int32)
        reach = (
            8 * eps * (size[which] / slope[which] + jnp.abs(x[first])) + np.finfo(eps.dtype).tiny
        )
        narrower = x[first - 1], x[first], which, jnp.where(can_follow.any(), reach, 0)
        kept = [jnp.where(first > 0, new, old) for new, old in zip(narrower, state, strict=False)]
        return *kept, jnp.where((first > 0) & (kept[1] - kept[0] > reach / 4), steps - 1, 0)

    state = (
        start,
        stop,
        np.int32(-1),
        jnp.zeros_like(start),
        np.int32(np.finfo(eps.dtype).nmant // 4 + 3),
    )
    return lax.while_loop(lambda state: state[4] > 0, narrow, state)[:4]
