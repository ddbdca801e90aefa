"""Refusing a pathwise derivative that would be wrong.

Differentiating under the integral sign misses a jump that moves with a parameter, and at second
order a kink. The jaxpr tells when there cannot be one. Otherwise a search decides, since a
``where`` whose branches meet is harmless.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.core.failure import IntegrationError, Verdict, show, trust
from jaxint.core.status import Status, flag
from jaxint.core.structure import Trait, traits
from jaxint.distributions.base import Distribution
from jaxint.sampling.jumps import Terrain, find_jump
from jaxint.sampling.problem import Problem

_BY_WEIGHTS = "importance, with it as the target and jax.lax.stop_gradient of it as the proposal"


def inspect_steps(caller: str, throw: bool, dist: Distribution, moving: list[bool]) -> jax.Array:
    """Refuse to differentiate in a parameter that moves the draws by steps."""
    marked = jax.tree.unflatten(jax.tree.structure(dist), moving)
    names = [name for name, marks in marked.stepped_parameters() if any(jax.tree.leaves(marks))]
    if names and throw:
        raise IntegrationError(
            f"jaxint: {caller} cannot differentiate with respect to {names[0]}: it moves the draws "
            f"by steps, so the pathwise gradient would be a wrong zero. Use {_BY_WEIGHTS}."
        )
    return jnp.float32(jnp.nan if names else 1)


def inspect(terrain: Terrain, key: jax.Array, draws: int, throw: bool) -> jax.Array:
    """Return one if the pathwise derivative is right; else raise, or return NaN."""
    problem = terrain.problem
    marks = jax.tree.unflatten(jax.tree.structure(problem), terrain.moving)
    factor = inspect_steps(problem.caller, throw, problem.dist, jax.tree.leaves(marks.dist))
    inputs = [Trait.MOVES if moves else Trait.NONE for moves in terrain.moving]
    if problem.dist.may_repeat:
        kinds = traits(Problem.terms, (problem, *problem.example()), inputs + [Trait.RANDOM] * 2)
    else:  # A built-in quantile is smooth, whatever branches compute it.
        drawn = jax.eval_shape(problem.draw, *problem.example())
        own = Trait.VARIES if any(jax.tree.leaves(marks.dist)) else Trait.RANDOM
        inputs += [own] * len(jax.tree.leaves(drawn))
        kinds = traits(Problem.terms_at, (problem, *drawn), inputs)
    harmful = Trait.JUMPS if terrain.order == 1 else Trait.JUMPS | Trait.KINKS
    if not any(kind & harmful for kind in kinds):
        return factor
    found, point = find_jump(terrain, key, draws)
    facts = {"point": problem.dist.to_show(point), "order": np.int32(terrain.order)}
    verdict = Verdict(flag(found, Status.NO_GRADIENT), facts, problem.caller, _explain_jump)
    return factor * trust(verdict, throw)


def _explain_jump(status: Status, facts: dict[str, Any]) -> str:
    what = "a jump or a pole" if facts["order"] == 1 else "a kink"
    return (
        f"cannot give this derivative, of order {facts['order']}: the integrand has {what} that "
        f"moves with the parameter, as for the draw {show(facts['point'])}, and the pathwise "
        "derivative misses it. Smooth it, say with jax.nn.sigmoid or softplus. If only the "
        f"distribution has the parameter, and its support stays put, use {_BY_WEIGHTS}."
    )
