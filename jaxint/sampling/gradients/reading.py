"""Running a charted function, to read the levels of its switches or to set them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jaxint.core.arrays import working_dtype
from jaxint.core.closure import scan_layout, scan_settings
from jaxint.core.fingerprint import bind
from jaxint.distributions.shaped import Gamma
from jaxint.sampling.gradients.chart import WHILE_SLOTS, Chart, Step
from jaxint.sampling.gradients.levels import forced

Results = tuple[list[Any], Any]  # of a function, and a vector of levels or None
Sides = Any  # for each level, 1 or -1 to set its sign and 0 to leave it; or None


@dataclass(frozen=True)
class Reader:
    """Each public method carries out one kind of ``Step``.

    Attributes:
        noise: Turns random bits into signed tails, in place of the function's own variates.
        is_sliding: Whether derivatives are in the point. They pass through ``stop_gradient``, and
            need a forward mode.
    """

    noise: Callable[[jax.Array], jax.Array] | None = None
    is_sliding: bool = False

    def run(self, chart: Chart, inputs: Sequence[Any], sides: Sides = None) -> Results:
        """Return the function's results and its levels."""
        jaxpr, found, start = chart.closed.jaxpr, [], 0
        variables = [*jaxpr.constvars, *jaxpr.invars]
        values = dict(zip(variables, [*chart.closed.consts, *inputs], strict=True))

        def read(var: Any) -> Any:
            return var.val if isinstance(var, Literal) else values[var]

        for step in chart.steps:
            end = start + len(step.moves)
            own = None if sides is None or start == end else sides[start:end]
            operands = [read(var) for var in step.eqn.invars]
            results, levels = getattr(self, step.action)(step, operands, own)
            values.update(zip(step.eqn.outvars, results, strict=True))
            if step.moves:
                found.append(jnp.ravel(levels).astype(working_dtype()))
            start = end
        levels = jnp.concatenate(found) if found else jnp.zeros(0, working_dtype())
        return [read(var) for var in jaxpr.outvars], levels

    def apply(self, step: Step, operands: list[Any], sides: Sides) -> Results:
        if step.eqn.primitive.name == "pure_callback":  # only a rule round it has a derivative
            operands = lax.stop_gradient(operands)
        return bind(step.eqn, *operands), None

    def hold(self, step: Step, operands: list[Any], sides: Sides) -> Results:
        return (operands if self.is_sliding else bind(step.eqn, *operands)), None

    def switch(self, step: Step, operands: list[Any], sides: Sides) -> Results:
        assert step.switch is not None
        operands = list(map(jnp.asarray, operands))
        level = step.switch.level(*operands)
        if sides is not None and level.rate is not None:
            operands[0] = forced(operands[0], level, sides.reshape(level.value.shape))
        return bind(step.eqn, *operands), level.value

    def call(self, step: Step, operands: list[Any], sides: Sides) -> Results:
        return self.run(step.parts[0], operands, sides)

    def rule(self, step: Step, operands: list[Any], sides: Sides) -> Results:
        """Take the derivatives from the user's rule, and all else from the function itself."""
        results, levels = self.run(step.parts[0], operands, sides)
        if self.is_sliding and step.eqn.primitive.name == "custom_vjp_call":
            return results, levels
        ruled = bind(step.eqn, *operands)
        if not step.moves:
            return ruled, levels

        def joined(own: jax.Array, by_rule: jax.Array) -> jax.Array:
            if not jnp.issubdtype(by_rule.dtype, jnp.inexact):
                return own
            return by_rule + lax.stop_gradient(jnp.where(own == by_rule, 0, own - by_rule))

        return list(map(joined, results, ruled)), levels

    def uniform(self, step: Step, operands: list[Any], sides: Sides) -> Results:
        if self.noise is None:
            return self.apply(step, operands, sides)
        tails, dtype = self.noise(operands[0]), step.eqn.outvars[0].aval.dtype
        value = (1 + jnp.signbit(tails) + tails).astype(dtype)
        return [jnp.minimum(value, 2 - jnp.finfo(dtype).eps)], None

    def tails(self, step: Step, operands: list[Any], sides: Sides) -> Results:
        if self.noise is None:
            return self.apply(step, operands, sides)
        return [self.noise(_bits(operands[0], step.eqn.outvars[0].aval.shape))], None

    def gamma(self, step: Step, operands: list[Any], sides: Sides) -> Results:
        if self.noise is None:
            return self.apply(step, operands, sides)
        key, shape = operands
        draw = Gamma(shape).transform(self.noise(_bits(key, jnp.shape(shape))), None)
        draw = jnp.log(draw) if step.eqn.params["log_space"] else draw
        return [draw.astype(step.eqn.outvars[0].aval.dtype)], None

    def cond(self, step: Step, operands: list[Any], sides: Sides) -> Results:
        ends = np.cumsum([0] + [len(part.moves) for part in step.parts]).tolist()

        def branch(part: Chart, start: int, end: int, *operands: Any) -> Results:
            results, levels = self.run(part, operands, None if sides is None else sides[start:end])
            return results, jnp.pad(levels, (start, ends[-1] - end), constant_values=1)

        branches = [partial(branch, *row) for row in zip(step.parts, ends, ends[1:], strict=False)]
        return lax.switch(operands[0], branches, *operands[1:])

    def scan(self, step: Step, operands: list[Any], sides: Sides) -> Results:
        (start, end), settings = scan_layout(step.eqn), scan_settings(step.eqn)

        def body(carry: list[Any], rows: Any) -> Any:
            results, levels = self.run(
                step.parts[0], [*operands[:start], *carry, *rows[0]], rows[1]
            )
            return results[: end - start], (results[end - start :], levels)

        rows = operands[end:], None if sides is None else sides.reshape(settings["length"], -1)
        last, (stacked, levels) = lax.scan(body, operands[start:end], rows, **settings)
        return last + stacked, levels

    def loop(self, step: Step, operands: list[Any], sides: Sides) -> Results:
        """Turns that share a slot leave there the product of their signs, and their least size."""
        (test, body), a = step.parts, step.eqn.params["cond_nconsts"]
        b = a + step.eqn.params["body_nconsts"]

        def checked(turn: Any, carry: list[Any], slots: jax.Array, inside: jax.Array) -> Any:
            (goes_on,), ending = self.run(test, [*operands[:a], *carry])
            new = jnp.concatenate([inside, ending])[None]
            is_less = jnp.abs(new) < jnp.abs(slots)
            least, other = jnp.where(is_less, new, slots), jnp.where(is_less, slots, new)
            is_own = (np.arange(WHILE_SLOTS) == turn % WHILE_SLOTS)[:, None]
            slots = jnp.where(is_own, jnp.where(other < 0, -least, least), slots)
            return goes_on, turn + 1, carry, slots

        def turn(state: Any) -> Any:
            carry, levels = self.run(body, [*operands[a:b], *state[2]])
            return checked(state[1], carry, state[3], levels)

        far = jnp.full((WHILE_SLOTS, len(step.moves) // WHILE_SLOTS), 1e30, working_dtype())
        first = checked(jnp.int32(0), operands[b:], far, far[0, : len(body.moves)])
        return lax.while_loop(lambda state: state[0], turn, first)[2:]


def _bits(keys: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Return a random word for each element; the keys have the leading axes."""
    draw: Any = partial(jax.random.bits, shape=shape[keys.ndim :], dtype=np.uint32)
    for _ in range(keys.ndim):
        draw = jax.vmap(draw)
    return draw(keys)
