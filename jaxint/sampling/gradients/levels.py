"""The level of each operation that makes a discrete choice: its sign flips with the choice."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxint.core.structure import Trait

_PAIRED = 12  # the longest sort whose every pair has a level


class Level(NamedTuple):
    """Levels, and how fast they rise with the first operand, if each follows one element of it."""

    value: jax.Array
    rate: Any = None


class Switch(NamedTuple):
    """What an operation may do to a function: JUMPS, KINKS, FAILS, or VANISHES for a zero."""

    harm: Trait
    level: Callable[..., Level]


def switch_of(eqn: JaxprEqn) -> Switch | None:
    """Return the switch that an operation makes, if any."""
    name, kind = eqn.primitive.name, eqn.invars[0].aval.dtype
    if jnp.issubdtype(kind, jnp.complexfloating):
        has_cut = name in ("log", "log1p", "sqrt", "rsqrt", "pow")
        return Switch(Trait.JUMPS, lambda z, *_: Level(z.imag)) if has_cut else None
    if not jnp.issubdtype(kind, jnp.floating):
        return None
    if name in _ELEMENTWISE:
        return _ELEMENTWISE[name]
    if name in ("convert_element_type", "bitcast_convert_type"):
        is_whole = eqn.outvars[0].aval.dtype.kind in "iu"
        level = _stairs if name == "convert_element_type" else _sign
        return Switch(Trait.JUMPS, level) if is_whole else None
    if name in ("square", "integer_pow") or (name in ("mul", "dot_general") and _is_square(eqn)):
        return Switch(Trait.VANISHES, lambda x, *_: Level(x))
    return _ranking(eqn)


def _is_square(eqn: JaxprEqn) -> bool:
    return eqn.invars[0] is eqn.invars[1]


def _ranking(eqn: JaxprEqn) -> Switch | None:
    name, options = eqn.primitive.name, eqn.params
    if name in ("argmax", "argmin", "reduce_max", "reduce_min"):
        sign, harm = (1 if "max" in name else -1), Trait.JUMPS if "arg" in name else Trait.KINKS
        return Switch(harm, lambda x: _leads(_last(sign * x, options["axes"])))
    if name in ("sort", "top_k", "approx_top_k", "cummax", "cummin"):
        axis = next((options[n] for n in _AXIS_NAMES if n in options), -1)
        harm = Trait.JUMPS if len(eqn.outvars) > 1 else Trait.KINKS
        return Switch(harm, lambda x, *_: _ranks(jnp.moveaxis(x, axis, -1)))
    return None


def _last(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Merge some axes into a last one."""
    moved = jnp.moveaxis(x, axes, tuple(range(-len(axes), 0)))
    return moved.reshape(*moved.shape[: x.ndim - len(axes)], -1)


def _sign(x: jax.Array, *_: Any) -> Level:
    return Level(x, 1)


def _above(a: jax.Array, b: jax.Array) -> Level:
    return Level(a - b, 1)


def _below(a: jax.Array, b: jax.Array) -> Level:
    return Level(b - a, -1)


def _stairs(x: jax.Array) -> Level:
    """A triangle wave, with a zero at each whole number."""
    nearest = lax.stop_gradient(jnp.round(x))
    rate = 1 - 2 * jnp.abs(nearest - 2 * jnp.round(nearest / 2))
    return Level(rate * (x - nearest), rate)


def _remainder(a: jax.Array, b: jax.Array) -> Level:
    wave = _stairs(a / b)
    return Level(wave.value, wave.rate / b)


def _leads(x: jax.Array) -> Level:
    """How far each element is ahead of the best of the others."""
    places = lax.broadcasted_iota(np.int32, x.shape, x.ndim - 1)
    is_first = places == jnp.argmax(x, -1, keepdims=True)
    first = jnp.where(is_first, x, 0).sum(-1, keepdims=True)
    second = jnp.where(is_first, jnp.finfo(x.dtype).min, x).max(-1, keepdims=True)
    return Level(x - jnp.where(is_first, second, first))


def _ranks(x: jax.Array) -> Level:
    """All differences; or each element's gap to its nearest, signed by the parity of its rank."""
    if x.shape[-1] <= _PAIRED:
        left, right = np.triu_indices(x.shape[-1], 1)
        return Level(x[..., left] - x[..., right])
    order = jnp.argsort(x)
    gaps, ranks = jnp.diff(jnp.take_along_axis(x, order, -1)), jnp.argsort(order)
    gaps = jnp.concatenate([gaps[..., :1], gaps, gaps[..., -1:]], -1)
    nearest = jnp.where(gaps[..., 1:] < gaps[..., :-1], gaps[..., 1:], gaps[..., :-1])
    return Level(jnp.take_along_axis(nearest, ranks, -1) * (1 - 2 * (ranks % 2)))


def forced(operand: jax.Array, level: Level, sides: jax.Array) -> jax.Array:
    """Move the first operand just across the edge wherever ``sides``, of 1, -1 or 0, says so."""
    info, sides = jnp.finfo(operand.dtype), sides.astype(operand.dtype)
    step = 2 * jnp.abs(level.value / level.rate) + 4 * info.eps * jnp.abs(operand) + 4 * info.tiny
    is_wrong = (sides != 0) & (sides * level.value <= 0)
    return operand + lax.stop_gradient(jnp.where(is_wrong, sides * jnp.sign(level.rate) * step, 0))


_AXIS_NAMES = "dimension", "axis", "reduction_dimension"
_ELEMENTWISE = {
    **dict.fromkeys(("gt", "le", "le_to"), Switch(Trait.JUMPS, _above)),
    **dict.fromkeys(("lt", "ge", "lt_to"), Switch(Trait.JUMPS, _below)),
    **dict.fromkeys(("floor", "ceil"), Switch(Trait.JUMPS, _stairs)),
    **dict.fromkeys(("max", "min"), Switch(Trait.KINKS, _above)),
    "sign": Switch(Trait.JUMPS, _sign),
    "atan2": Switch(Trait.JUMPS, lambda y, x: Level(y + jnp.zeros_like(x), 1)),
    "round": Switch(Trait.JUMPS, lambda x: _stairs(x - 0.5)),
    "rem": Switch(Trait.JUMPS, _remainder),
    "abs": Switch(Trait.KINKS, _sign),
    "clamp": Switch(Trait.KINKS, lambda low, x, high: Level(jnp.stack([x - low, x - high]))),
    **dict.fromkeys(("log", "sqrt", "rsqrt", "pow"), Switch(Trait.FAILS, _sign)),
    **dict.fromkeys(("asin", "acos", "atanh"), Switch(Trait.FAILS, lambda x: Level(1 - x * x))),
    "log1p": Switch(Trait.FAILS, lambda x: Level(1 + x, 1)),
    "div": Switch(Trait.VANISHES, lambda _, below: Level(below)),
}
