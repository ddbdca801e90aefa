"""Finding the switches in a jaxpr, and which of them move with the parameters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from jaxint.core.closure import scan_layout
from jaxint.core.fingerprint import is_library_rule, is_own, is_reopened
from jaxint.core.structure import Trait, through, union, uses
from jaxint.sampling.gradients.levels import Switch, switch_of

WHILE_SLOTS = 8  # the turns of a while loop share so many sets of levels

_CALLS = "jit", "closed_call", "remat2", "checkpoint", "custom_vmap_call"
_RULES = "custom_jvp_call", "custom_vjp_call"
_STEPS = "floor", "ceil", "round", "sign"
_KEEP_SIGN = "reduce_sum", "broadcast_in_dim", "reshape", "squeeze", "add", "mul", "abs"
# JAX's functions whose branches meet, and those that only ask whether a number is finite.
_JOINED = "leaky_relu", "elu", "selu", "celu", "hard_tanh", "sparse_plus", "hypot", "clip"
_FINITE = "isinf", "isposinf", "isneginf", "nan_to_num"


class Step(NamedTuple):
    """One operation. ``action`` is a method of ``reading.Reader``."""

    eqn: JaxprEqn
    action: str
    parts: tuple["Chart", ...] = ()
    switch: Switch | None = None
    moves: tuple[bool, ...] = ()  # for each of its levels


class Chart(NamedTuple):
    """A jaxpr, with what to do at each operation to read its levels."""

    closed: ClosedJaxpr
    steps: list[Step]
    results: list[Trait]
    moves: tuple[bool, ...]


@dataclass
class Notes:
    """What was met on the way through a jaxpr."""

    harms: Trait  # the kinds of switch to follow
    has_jumps: bool = False  # a moving switch may be more than a kink
    has_poles: bool = False  # or another way in which a kink or a zero makes a jump
    has_roots: bool = False  # which make a kink of a zero
    has_masks: bool = False  # a test for NaN, which makes a jump of the end of a domain
    uses_key: bool = False
    has_noise: bool = False  # it draws continuous variates from the key, which can slide
    has_while: bool = False
    has_leaps: bool = False  # a level may depend on another switch's choice
    drops_rules: bool = False
    hidden: Trait = Trait.NONE  # what may happen where there is no level to read
    refusals: list[str] = field(default_factory=list)


def chart_of(closed: ClosedJaxpr, inputs: Sequence[Trait], order: int) -> tuple[Chart, Notes]:
    """Follow the switches that matter to a derivative of this order."""
    notes = Notes(Trait.JUMPS | (Trait.KINKS if order > 1 else Trait.NONE))
    chart = _walk(closed, inputs, notes)
    harms = notes.harms | (Trait.FAILS if notes.has_masks else Trait.NONE)
    if notes.has_poles or (notes.has_roots and order > 1):
        harms |= Trait.KINKS | Trait.VANISHES
    if harms != notes.harms:
        notes = Notes(harms)
        chart = _walk(closed, inputs, notes)
    return chart, notes


def body_of(eqn: JaxprEqn) -> ClosedJaxpr:
    """Return the function that an operation calls."""
    body = next(eqn.params[name] for name in ("jaxpr", "call_jaxpr", "call") if name in eqn.params)
    return body if isinstance(body, ClosedJaxpr) else ClosedJaxpr(body, ())


def _walk(
    closed: ClosedJaxpr, inputs: Sequence[Trait], notes: Notes, is_joined: bool = False
) -> Chart:
    known, steps = dict(zip(closed.jaxpr.invars, inputs, strict=True)), []

    def read(var: Any) -> Trait:
        return Trait.NONE if isinstance(var, Literal) else known.get(var, Trait.NONE)

    for eqn in closed.jaxpr.eqns:
        step, results = _step(eqn, [read(var) for var in eqn.invars], notes, is_joined)
        known.update(zip(eqn.outvars, map(_fitted, eqn.outvars, results), strict=True))
        steps.append(step)
    moves = tuple(moves for step in steps for moves in step.moves)
    return Chart(closed, steps, [read(var) for var in closed.jaxpr.outvars], moves)


def _fitted(var: Any, trait: Trait) -> Trait:
    """Whole numbers neither slide nor move: their leaps belong to the switch that made them."""
    if jnp.issubdtype(var.aval.dtype, jnp.inexact):
        return trait & ~(Trait.BITS | Trait.JUMPS)
    return trait & (Trait.RANDOM | Trait.BITS | Trait.LEAPS)


def _step(
    eqn: JaxprEqn, operands: list[Trait], notes: Notes, is_joined: bool
) -> tuple[Step, list[Trait]]:
    name, incoming = eqn.primitive.name, union(operands) & ~Trait.POSITIVE
    if name == "stop_gradient":
        return Step(eqn, "hold"), [operands[0] & ~Trait.MOVES]
    if Trait.RANDOM not in incoming:
        return Step(eqn, "apply"), [incoming] * len(eqn.outvars)
    notes.uses_key |= Trait.BITS in incoming
    if Trait.BITS in incoming and (action := _noise(eqn, operands, notes)):
        notes.has_noise = True
        return Step(eqn, action), [incoming | Trait.SLIDES]
    if name in _CALLS + _RULES:
        return _call(eqn, operands, notes, is_joined)
    if is_reopened(eqn):
        return {"cond": _cond, "scan": _scan, "while": _while}[name](eqn, operands, notes)

    is_positive = name in _KEEP_SIGN and all(Trait.POSITIVE in each for each in operands)
    if is_positive or (name == "sign" and Trait.POSITIVE in operands[0]):
        return Step(eqn, "apply"), [incoming & ~Trait.VANISHES | Trait.POSITIVE]
    result = through(eqn, [each & ~Trait.POSITIVE for each in operands])
    if name == "div" and Trait.POSITIVE in operands[1]:
        result &= ~Trait.SOARS | operands[0]
    result |= Trait.POSITIVE if name == "exp" else Trait.NONE
    if Trait.BITS in incoming and name == "convert_element_type":
        kind = eqn.outvars[0].aval.dtype.kind
        result = result | Trait.STUCK if kind in "uf" else result & ~Trait.BITS
    step = _switch_step(eqn, operands, result, notes, is_joined)
    result |= Trait.KINKS if name == "sort" else Trait.NONE
    if name in _STEPS:
        result = Trait.RANDOM | incoming & Trait.LEAPS
    if step.switch is not None and step.switch.harm == Trait.JUMPS:
        result |= Trait.LEAPS
    return step, [result] * len(eqn.outvars)


def _noise(eqn: JaxprEqn, operands: list[Trait], notes: Notes) -> str | None:
    """Recognise the operations by which random bits become continuous variates."""
    name = eqn.primitive.name
    if name == "bitcast_convert_type" and eqn.outvars[0].aval.dtype.kind == "f":
        return "uniform"  # jax.random fills the mantissa of a number between one and two
    if name == "random_gamma":
        return "gamma"
    if name != "jit" or eqn.params["name"] != "random_tails" or not is_own(body_of(eqn).jaxpr):
        return None
    if Trait.MOVES in union(operands[1:]):
        notes.refusals.append(
            "f calls sample() of a discrete distribution whose parameter moves. Put that "
            "distribution into dist, in a tuple or a dict with the rest."
        )
    return "tails"


def _switch_step(
    eqn: JaxprEqn, operands: list[Trait], result: Trait, notes: Notes, is_joined: bool
) -> Step:
    name, incoming = eqn.primitive.name, union(operands)
    switch, varies = switch_of(eqn), Trait.VARIES in incoming
    if varies and Trait.JUMPS in result and (switch is None or switch.harm != Trait.JUMPS):
        is_opaque = Trait.HIDDEN in through(eqn, [Trait.VARIES] * len(operands))
        notes.hidden |= Trait.JUMPS if is_opaque else Trait.NONE
        notes.has_poles |= not is_opaque and name != "convert_element_type"
    if varies and name in ("sqrt", "cbrt", "pow"):
        notes.has_roots |= Trait.VANISHES in operands[0]
    is_mask = name == "is_finite" or (name in ("eq", "ne") and eqn.invars[0] is eqn.invars[1])
    notes.has_masks |= varies and is_mask
    if switch is None:
        if varies and name.startswith(("reduce_window_m", "scatter-m")) and "mul" not in name:
            notes.hidden |= Trait.KINKS
        return Step(eqn, "apply")
    harm = Trait.KINKS if is_joined and switch.harm == Trait.JUMPS else switch.harm
    if harm not in notes.harms:
        return Step(eqn, "apply")
    if Trait.SLIDES not in incoming:
        if varies and Trait.STUCK in incoming:
            notes.refusals.append(
                f"f applies {name} to a moving number whose randomness it cannot follow. Draw it "
                "with jax.random, or put its distribution into dist."
            )
        return Step(eqn, "apply")
    notes.has_jumps |= varies and (harm in Trait.JUMPS | Trait.FAILS or notes.has_poles)
    notes.has_leaps |= notes.has_poles or Trait.LEAPS in incoming
    shape = jax.eval_shape(switch.level, *(var.aval for var in eqn.invars)).value.shape
    return Step(eqn, "switch", (), switch, (varies,) * math.prod(shape))


def _call(
    eqn: JaxprEqn, operands: list[Trait], notes: Notes, is_joined: bool
) -> tuple[Step, list[Trait]]:
    """Open a call, unless it is smooth or answers for its own derivatives."""
    body = body_of(eqn)
    name = eqn.params.get("name") or body.jaxpr.debug_info.func_name or ""
    is_plain_rule = is_library_rule(eqn) and not name.startswith("relu")
    if is_own(body.jaxpr) or is_plain_rule or name in _FINITE:
        incoming = union(operands) & ~(Trait.POSITIVE | Trait.VANISHES | Trait.SOARS)
        incoming |= Trait.STUCK if Trait.BITS in incoming else Trait.NONE
        return Step(eqn, "apply"), [incoming] * len(eqn.outvars)
    part = _walk(body, operands, notes, is_joined or name in _JOINED)
    action, results = "call", part.results
    if eqn.primitive.name in _RULES and not is_library_rule(eqn):
        # A rule for a staircase is a stand-in for the jumps, which are about to be counted.
        is_flat = not any(Trait.MOVES in each for each in results)
        if any(part.moves) and (is_flat or _has_stairs(body.jaxpr)):
            notes.drops_rules = True
        else:
            action, results = (
                "rule",
                [union([*operands, *results]) & ~Trait.POSITIVE] * len(results),
            )
    return Step(eqn, action, (part,), None, part.moves), results


def _has_stairs(jaxpr: Jaxpr) -> bool:
    return any(uses(jaxpr, name) for name in ("floor", "ceil", "round"))


def _merged(*columns: Sequence[Trait]) -> list[Trait]:
    return [union(each) & ~Trait.POSITIVE for each in zip(*columns, strict=True)]


def _cond(eqn: JaxprEqn, operands: list[Trait], notes: Notes) -> tuple[Step, list[Trait]]:
    parts = tuple(_walk(branch, operands[1:], notes) for branch in eqn.params["branches"])
    moves = tuple(moves for part in parts for moves in part.moves)
    notes.has_leaps |= Trait.LEAPS in operands[0] and bool(moves)
    results = _merged([operands[0]] * len(eqn.outvars), *(part.results for part in parts))
    return Step(eqn, "cond", parts, None, moves), results


def _settled(
    body: ClosedJaxpr, fixed: list[Trait], carry: list[Trait], items: list[Trait], notes: Notes
) -> tuple[Chart, list[Trait]]:
    """Walk a loop's body until the traits of what it carries stop growing."""
    while True:
        part = _walk(body, [*fixed, *carry, *items], notes)
        carry, before = _merged(carry, part.results[: len(carry)]), carry
        if carry == before:
            return part, carry


def _scan(eqn: JaxprEqn, operands: list[Trait], notes: Notes) -> tuple[Step, list[Trait]]:
    start, end = scan_layout(eqn)
    columns = operands[:start], operands[start:end], operands[end:]
    part, carry = _settled(eqn.params["jaxpr"], *columns, notes)
    step = Step(eqn, "scan", (part,), None, part.moves * eqn.params["length"])
    return step, carry + part.results[len(carry) :]


def _while(eqn: JaxprEqn, operands: list[Trait], notes: Notes) -> tuple[Step, list[Trait]]:
    a = eqn.params["cond_nconsts"]
    b = a + eqn.params["body_nconsts"]
    body, carry = _settled(eqn.params["body_jaxpr"], operands[a:b], operands[b:], [], notes)
    test = _walk(eqn.params["cond_jaxpr"], [*operands[:a], *carry], notes)
    notes.has_while = notes.has_leaps = True
    moves = (body.moves + test.moves) * WHILE_SLOTS
    return Step(eqn, "loop", (test, body), None, moves), _merged(carry, test.results * len(carry))
