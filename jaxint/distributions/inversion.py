"""Quantiles of the log-concave laws: solved for one by one, or interpolated in a table.

A tail's mass is a Gauss-Legendre sum of positive terms that starts at the law's knee or beyond it.
No mass is found by subtraction, so both tails keep their relative precision.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import read, working_dtype
from jaxint.distributions.gaussian import normal_quantile
from jaxint.distributions.log_concave import HALF_LOG_2PI, Law, by_precision, horner

_MAX_STEPS = 40


def _negligible() -> float:
    """Return the drop in log density past which the rest of a tail does not count."""
    return by_precision(18.0, 30.0)


@functools.cache
def _legendre_rule(n: int) -> np.ndarray:
    """Return rows of (node, weight) on the unit interval."""
    nodes, weights = np.polynomial.legendre.leggauss(n)
    return np.stack([(nodes + 1) / 2, weights / 2], axis=1)


def _mass(law: Law, start: jax.Array, side: Any, length: jax.Array) -> jax.Array:
    """Integrate from ``start`` towards ``side``, in units of its density times two knee widths.

    The nodes spread out geometrically, since a small shape has a tail thousands of widths long.
    """
    unit = 2 * lax.stop_gradient(law).knee()[1]
    span, base = jnp.log1p(length / unit), law.drop(start)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add(total: jax.Array, row: jax.Array) -> tuple[jax.Array, None]:
        v = row[0] * span
        drop = law.drop(start + side * unit * (jnp.exp(v) - 1))
        return total + row[1] * jnp.exp(v + (base - drop)), None

    rule = _legendre_rule(by_precision(20, 40)).astype(working_dtype())
    return span * lax.scan(add, jnp.zeros_like(span), rule)[0]


def _halves(law: Law) -> jax.Array:
    """Return the masses below and above the knee, stacked."""
    fixed = lax.stop_gradient(law)
    knee = fixed.knee()[0]
    side = np.array([-1, 1], knee.dtype).reshape((2,) + (1,) * knee.ndim)
    law, fixed, knee = jax.tree.map(lambda leaf: leaf[None], (law, fixed, knee))
    return _mass(law, knee, side, fixed.reach(_negligible() + 1, side) - side * knee)


class _Tail(NamedTuple):
    """The equation that the probability beyond a point, on ``side``, is ``exp(log_tail)``."""

    law: Law
    side: jax.Array
    log_tail: jax.Array
    past_knee: jax.Array
    total: jax.Array

    def miss(self, d: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the log of the tail at ``d`` over its target, and how fast that falls outwards."""
        law, side = self.law, self.side
        fixed, fixed_d, log_tail = lax.stop_gradient((law, d, self.log_tail))
        knee, width = fixed.knee()
        gap = side * (d - knee)
        is_past = gap > 0
        to_end = jnp.minimum(
            fixed.reach(_negligible() - log_tail, side) - side * fixed_d,
            _negligible() / jnp.maximum(side * fixed.slope(fixed_d), 0),
        )
        start = jnp.where(is_past, d, knee)
        mass = _mass(law, start, jnp.where(is_past, side, -side), jnp.where(is_past, to_end, -gap))
        mass += jnp.where(is_past, 0, self.past_knee)
        base = law.drop(start)
        miss = jnp.log(mass / self.total) + (law.drop(knee) - base) - self.log_tail
        return miss, jnp.exp(base - law.drop(d)) / (2 * width * mass)


@jax.custom_jvp
def _root(tail: _Tail) -> jax.Array:
    """Solve by Halley's method, from outside, where a concave log tail cannot mislead it."""
    law, side = tail.law, tail.side
    # Chernoff's bound: the mass beyond a point is at most exp(-drop).
    limit = law.reach(-tail.log_tail, side)

    def step(state: Any) -> Any:
        count, d, _ = state
        miss, hazard = tail.miss(d)
        newton = miss / hazard
        bend = jnp.maximum(1 + 0.5 * newton * (hazard - side * law.slope(d)), 0.5)
        return count + 1, side * jnp.minimum(side * d + newton / bend, limit), miss

    def unfinished(state: Any) -> jax.Array:
        count, _, miss = state
        return (count < _MAX_STEPS) & jnp.any(abs(miss) > by_precision(2e-3, 2e-5))

    return lax.while_loop(unfinished, step, (jnp.int32(0), side * limit, jnp.ones_like(limit)))[1]


@_root.defjvp
def _root_jvp(primals: tuple[_Tail], tangents: tuple[_Tail]) -> tuple[jax.Array, jax.Array]:
    d = _root(*primals)
    _, change, hazard = jax.jvp(lambda tail: tail.miss(d), primals, tangents, has_aux=True)
    return d, change * (primals[0].side / hazard)


def _solve(law: Law, halves: jax.Array, side: jax.Array, log_tail: jax.Array) -> jax.Array:
    below, above = halves
    return _root(_Tail(law, side, log_tail, jnp.where(side > 0, above, below), below + above))


def _with_ends(d: jax.Array, tails: jax.Array) -> jax.Array:
    return jnp.where(tails == 0, -jnp.copysign(jnp.inf, tails), d)


@jax.jit
def solve(law: Law, tails: jax.Array) -> jax.Array:
    """Return each component's quantile at its signed tail, without a table."""
    side = jnp.where(jnp.signbit(tails), 1, -1).astype(tails.dtype)
    log_tail = jnp.log(jnp.where(tails == 0, 0.5, abs(tails)))
    return _with_ends(_solve(law, _halves(law), side, log_tail), tails)


def table_size() -> int:
    """Return the number of pieces in one component's table."""
    return by_precision(64, 256)


def _score_limit() -> float:
    """Return a normal score just past the farthest that ``signed_tails`` gives."""
    return by_precision(6.5, 9.25)


class QuantileTable(NamedTuple):
    """Quintic pieces of the quantile against the normal score; leading axes are components.

    The pieces lengthen geometrically on both sides of the score ``centre``, starting from a
    multiple of ``width``. ``pieces`` holds their left ends, then six Taylor coefficients there.
    """

    centre: jax.Array
    width: jax.Array
    first: jax.Array
    density: jax.Array
    pieces: list[jax.Array]


def _warp(score: Any, centre: jax.Array, width: jax.Array) -> jax.Array:
    return jnp.copysign(jnp.log(1 + abs(score - centre) / width), score - centre)


def _tabulate(law: Law) -> QuantileTable:
    halves = _halves(law)
    knee, knee_width = lax.stop_gradient(law).knee()
    total = halves[0] + halves[1]

    def steepness(score: jax.Array, d: jax.Array) -> jax.Array:
        log_odds = law.drop(d) - law.drop(knee) - 0.5 * score**2 - HALF_LOG_2PI
        return 2 * knee_width * total * jnp.exp(log_odds)

    centre = normal_quantile(jnp.where(halves[0] < halves[1], halves[0], -halves[1]) / total)
    width = 4 * knee_width / steepness(centre, knee)
    centre, width = lax.stop_gradient((centre, width))
    first, last = _warp(-_score_limit(), centre, width), _warp(_score_limit(), centre, width)
    density = table_size() / (last - first)
    warped = first + jnp.arange(table_size() + 1, dtype=first.dtype) / density
    score = centre + jnp.copysign(width * (jnp.exp(abs(warped)) - 1), warped)

    side = jnp.where(score > 0, 1, -1).astype(score.dtype)
    d = _solve(law, halves, side, jnp.log(0.5 * lax.erfc(abs(score) * 0.5**0.5)))
    slope = steepness(score, d)
    bend = 0.5 * slope * (law.slope(d) * slope - score)
    return QuantileTable(centre, width, first, density, _hermite(score, d, slope, bend))


def _hermite(x: jax.Array, y: jax.Array, slope: jax.Array, bend: jax.Array) -> list[jax.Array]:
    """Return the quintics that match three Taylor coefficients at both ends of each piece."""
    h = jnp.diff(x)
    # What the left end's parabola misses at the right end, in value, slope and bend.
    r0 = ((jnp.diff(y) / h - slope[:-1]) / h - bend[:-1]) / h
    r1 = (jnp.diff(slope) / h - 2 * bend[:-1]) / h
    r2 = jnp.diff(bend) / h
    higher = 10 * r0 - 4 * r1 + r2, (7 * r1 - 15 * r0 - 2 * r2) / h, (6 * r0 - 3 * r1 + r2) / h**2
    return [x[:-1], y[:-1], slope[:-1], bend[:-1], *higher]


@jax.jit
def tabulate(law: Law) -> QuantileTable:
    """Tabulate each component's quantile over the tails that ``signed_tails`` can give."""
    build = _tabulate
    for _ in law.a.shape:
        build = jax.vmap(build)
    return build(law)


def interpolate(table: QuantileTable, tails: jax.Array) -> jax.Array:
    """Read each component's quantile at its signed tail from the table."""
    score = jnp.clip(normal_quantile(tails), -_score_limit(), _score_limit())
    place = (_warp(score, table.centre, table.width) - table.first) * table.density
    piece = jnp.clip(place.astype(jnp.int32), 0, table_size() - 1)
    row = piece + table_size() * np.arange(tails.size, dtype=np.int32).reshape(tails.shape)
    # Gathers of single numbers fuse with the arithmetic; a gather of whole rows does not.
    left, *taylor = (read(column.ravel(), row) for column in table.pieces)
    return _with_ends(horner(taylor, score - left), tails)
