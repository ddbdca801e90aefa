"""Gauss rules of the standard Normal, Gamma and Beta distributions.

The nodes are the eigenvalues of a Jacobi matrix, but a solver gives them only to the precision of
the largest, and the weights only to that of one. So rough nodes are polished by Newton's method,
and the weights are Christoffel's numbers, both by a recurrence in the matrix's Cholesky factor.
That factor fixes small nodes and tiny weights to their own precision.

Shapes that are Python floats give NumPy rules, in extended precision where there is one. JAX
scalars give rules in the working precision, which are differentiable.
"""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

MAX_NODES = 1000
_SWEEPS = 4  # each but the last is a Newton step, and doubles the number of right derivatives


class GaussRule(NamedTuple):
    """Increasing nodes, and the logs of weights that sum to one.

    In JAX a weight far below the smallest float is given as zero.
    """

    nodes: Any
    log_weights: Any


def _repeat(xp: Any, step: Callable[[Any, Any], Any], state: Any, *items: Any) -> Any:
    if xp is jnp:
        return lax.scan(lambda state, item: (step(state, item), None), state, items)[0]
    return functools.reduce(step, zip(*items, strict=True), state)


def _eigenvalues(q: np.ndarray, e: np.ndarray) -> np.ndarray:
    """Return those of the Jacobi matrix, whose factor has the roots of ``q`` and ``e``."""
    lower = np.diag(q + e) + np.diag(np.sqrt(q[:-1] * e[1:]), -1)
    return np.maximum(np.linalg.eigvalsh(lower.astype(float)), 0).astype(q.dtype)


def _bisected(q: jax.Array, e: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
    """Return rough eigenvalues for each size, by counting those below a guess.

    Batches of LAPACK's eigenvalue solver can deadlock when XLA runs several at once.
    """
    orders, ranks = np.repeat(sizes, sizes), np.concatenate([np.arange(n) for n in sizes])
    items = np.arange(len(q)), q, jnp.append(e[1:], 0)

    def halve(_: Any, state: Any) -> Any:
        low, width = state[0], state[1] / 2
        x = (low + width) ** 2

        def pivot(state: Any, item: Any) -> Any:
            (shift, below), (k, diagonal, after) = state, item
            ratio = shift / (diagonal + shift)
            below += (diagonal + shift < 0) & (k < orders)
            return after * jnp.where(jnp.isnan(ratio), 1, ratio) - x, below

        below = _repeat(jnp, pivot, (-x, jnp.zeros(x.shape, np.int32)), *items)[1]
        return jnp.where(below > ranks, low, low + width), width

    reach = jnp.sqrt(e.max())
    low = jnp.maximum(jnp.sqrt(q.min()) - reach, 0)
    start = jnp.full(len(ranks), low), jnp.sqrt(q.max()) + reach - low
    low, width = lax.fori_loop(0, len(q).bit_length() + 16, halve, start)
    return (low + width / 2) ** 2


def _rules(xp: Any, q: Any, e: Any, sizes: tuple[int, ...]) -> GaussRule:
    """Return the rules of these sizes, end to end, for a measure on the positive numbers.

    ``q`` and ``e`` are the coefficients of its Stieltjes fraction; ``e[0]`` is zero.
    """
    info, orders = np.finfo(q.dtype), np.repeat(sizes, sizes)
    root_q, root_e = xp.sqrt(q), xp.sqrt(e[1:])
    zero = xp.zeros(1, q.dtype)
    steps = np.arange(len(q)), root_q, xp.append(zero, root_e), xp.append(root_e, zero + 1)
    # Starting low uses the whole range of floats. A node whose sum overflows has no weight.
    low, limit = np.sqrt(info.tiny / info.eps), info.max * info.eps

    def advance(x: Any, state: Any, item: Any) -> Any:
        (value, odd, slope, odd_slope, total), (k, diagonal, before, after) = state, item
        odd = (x * value - before * odd) / diagonal
        odd_slope = (value + x * slope - before * odd_slope) / diagonal
        total = xp.where(total > limit, total, total + value * value)
        value, slope = (odd - diagonal * value) / after, (odd_slope - diagonal * slope) / after
        new = value, odd, slope, odd_slope, total
        return tuple(xp.where(k < orders, a, b) for a, b in zip(new, state, strict=True))

    def sweep(state: Any, _: Any) -> Any:
        x, none = state[0], xp.zeros_like(state[0])
        start = none + low, none, none, none, none
        value, _, slope, _, total = _repeat(xp, partial(advance, x), start, *steps)
        # Scaled, so that no derivative of the quotient squares a tiny slope.
        scale = lax.optimization_barrier(lax.stop_gradient(1 / slope)) if xp is jnp else 1
        step = (value * scale) / (slope * scale)
        # A step that goes wild makes a NaN, so that a rough node cannot pass for a polished one.
        polished = xp.where(abs(step) < (q + e).max() / 16, x - step, np.nan)
        return xp.where(total > limit, x, polished), x, total

    guess: Any
    if xp is jnp:
        guess = _bisected(lax.stop_gradient(q), lax.stop_gradient(e), sizes)
    else:
        guess = np.concatenate([_eigenvalues(q[:n], e[:n]) for n in sizes])
    with np.errstate(all="ignore"):
        _, nodes, totals = _repeat(xp, sweep, (guess,) * 3, np.arange(_SWEEPS))
        logs = 2 * xp.log(low / xp.sqrt(totals)) if xp is np else _log_share(low, totals)
    return GaussRule(nodes, xp.where(totals > limit, -np.inf, logs))


def _log_share(low: Any, totals: jax.Array) -> jax.Array:
    """Return ``log(low**2 / totals)``, with derivatives that cannot overflow."""
    fixed = lax.stop_gradient(totals)
    return 2 * jnp.log(low / jnp.sqrt(fixed)) - jnp.log(totals / fixed)


def _split(xp: Any, joined: GaussRule, sizes: tuple[int, ...]) -> list[GaussRule]:
    rules, stops = [], np.cumsum(sizes)
    for start, stop in zip(stops - sizes, stops, strict=True):
        logs = joined.log_weights[start:stop]
        rules.append(GaussRule(joined.nodes[start:stop], logs - xp.log(xp.exp(logs).sum())))
    return rules


def _gamma(xp: Any, sizes: tuple[int, ...], shapes: Any) -> GaussRule:
    k = xp.arange(max(sizes), dtype=shapes.dtype)
    return _rules(xp, k + shapes[0], k, sizes)


def _beta_from_zero(xp: Any, sizes: tuple[int, ...], shapes: Any) -> GaussRule:
    (a, b), k = shapes, xp.arange(1, max(sizes), dtype=shapes.dtype)
    total = a + b
    q = (k + a) / (2 * k + total) * (((k - 1) + total) / ((2 * k - 1) + total))
    e = k / ((2 * k - 1) + total) * (((k - 1) + b) / ((2 * k - 2) + total))
    return _rules(xp, xp.append(a / total, q), xp.append(0 * a, e), sizes)


def _beta(xp: Any, sizes: tuple[int, ...], shapes: Any) -> GaussRule:
    """Take each node from the end that it is nearer to."""
    both, one = xp.stack([shapes, shapes[::-1]]), partial(_beta_from_zero, xp, sizes)
    nodes, logs = jax.vmap(one)(both) if xp is jnp else np.stack([one(s) for s in both], 1)
    mirror = np.concatenate(
        [s - 1 - np.arange(n) for n, s in zip(sizes, np.cumsum(sizes), strict=True)]
    )
    is_low = nodes[0] < 0.5
    upper = xp.minimum(1 - nodes[1][mirror], 1 - np.finfo(shapes.dtype).epsneg)
    return GaussRule(xp.where(is_low, nodes[0], upper), xp.where(is_low, logs[0], logs[1][mirror]))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_forward_mode(function: Callable[[jax.Array], Any], shapes: jax.Array) -> Any:
    """Call a function of a short vector, whose derivatives are all to be taken forwards.

    Going backwards would store every step, and spread the NaNs of the nodes that overflow.
    """
    return function(shapes)


@_in_forward_mode.defjvp
def _in_forward_mode_jvp(function: Any, primals: Any, tangents: Any) -> tuple[Any, Any]:
    def with_slopes(shapes: jax.Array) -> Any:
        along = jax.vmap(lambda way: jax.jvp(function, (shapes,), (way,)), out_axes=(None, 0))
        return along(jnp.eye(len(shapes), dtype=shapes.dtype))

    result, slopes = _in_forward_mode(with_slopes, *primals)
    (way,) = tangents
    return result, jax.tree.map(lambda s: sum(s[i] * way[i] for i in range(len(way))), slopes)


def _of_shapes(family: Any, sizes: tuple[int, ...], *shapes: Any) -> list[GaussRule]:
    if all(type(shape) is float for shape in shapes):
        return _on_host(family, sizes, shapes)
    return _split(jnp, _in_forward_mode(partial(family, jnp, sizes), jnp.stack(shapes)), sizes)


@functools.lru_cache(256)
def _on_host(family: Any, sizes: tuple[int, ...], shapes: tuple[float, ...]) -> list[GaussRule]:
    return _split(np, family(np, sizes, np.array(shapes, np.longdouble)), sizes)


def laguerre(sizes: tuple[int, ...], shape: Any) -> list[GaussRule]:
    """Return a rule of each size for ``Gamma(shape, 1)``."""
    return _of_shapes(_gamma, sizes, shape)


def jacobi(sizes: tuple[int, ...], a: Any, b: Any) -> list[GaussRule]:
    """Return a rule of each size for ``Beta(a, b)``."""
    return _of_shapes(_beta, sizes, a, b)


@functools.lru_cache(256)
def hermite(n: int) -> GaussRule:
    """Return the ``n``-point rule for ``Normal(0, 1)``, as NumPy arrays.

    Half the square of the variate is Gamma, so a Gamma rule gives the positive nodes.

    Examples:
        >>> nodes, log_weights = hermite(3)
        >>> print(np.float64(nodes**2).round(6), np.float64(6 * np.exp(log_weights)).round(6))
        [3. 0. 3.] [1. 4. 1.]
    """
    if n == 1:
        return GaussRule(np.zeros(1, np.longdouble), np.zeros(1, np.longdouble))
    halves, logs = laguerre((n // 2,), 0.5 + n % 2)[0]
    nodes, logs = np.sqrt(2 * halves), logs - np.log(np.longdouble(2))
    centre = np.zeros(n % 2, np.longdouble)
    logs = logs - 2 * np.log(nodes) if n % 2 else logs
    rest = centre + np.log1p(-2 * np.exp(logs).sum()) if n % 2 else centre
    return GaussRule(np.hstack([-nodes[::-1], centre, nodes]), np.hstack([logs[::-1], rest, logs]))
