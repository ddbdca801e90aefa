"""All that it takes to regenerate a posterior's weighted draws, whichever proposal gave them."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxint.approximation.model import Model
from jaxint.bayes.bent import Bent
from jaxint.bayes.fence import Fenced
from jaxint.bayes.proposal import Proposal, Student
from jaxint.core.arrays import PyTree, is_traced
from jaxint.core.batching import any_lane, select
from jaxint.sampling.points import Plan


class Stage(IntEnum):
    """The kinds of proposal."""

    SINGLE = 0
    MIXTURE = 1
    FLOW = 2


@jax.tree_util.register_static
@dataclass(frozen=True)
class Settings:
    """The options of a call."""

    plan: Plan
    throw: bool
    stages: tuple[Stage, ...]


class Source(NamedTuple):
    """A model and its proposals. A plain call leaves None for what it did not need."""

    key: jax.Array
    model: Model
    stage: Any
    student: Student
    bent: Bent | None
    fence: tuple[jax.Array, jax.Array] | None
    settings: Settings

    def proposal(self, stage: Stage) -> Proposal:
        """Return a stage's proposal."""
        if stage == Stage.FLOW and self.bent is not None:
            return self.bent
        return self.student.resized(1) if stage == Stage.SINGLE else self.student

    def target(self, stage: Stage) -> Any:
        """Return the log density that a stage weighs."""
        if stage == Stage.SINGLE or self.fence is None:
            return self.model
        return Fenced(self.model, *self.fence)


def by_stage(run: Callable[..., PyTree], source: Source, *args: PyTree) -> PyTree:
    """Return ``run(stage, source, *args)`` for the source's own stage, as a Python value.

    Traced code holds every stage, and under ``vmap`` runs those that some lane is at.
    """
    if not is_traced(source.stage):
        return run(Stage(int(source.stage)), source, *args)
    return _by_traced_stage(run, source, *args)


@jax.jit(static_argnums=0)
def _by_traced_stage(run: Callable[..., PyTree], source: Source, *args: PyTree) -> PyTree:
    stages = [s for s in source.settings.stages if s != Stage.FLOW or source.bent is not None]
    shapes = jax.eval_shape(partial(run, stages[0]), source, *args)
    result = blank(shapes)
    for stage in stages:
        is_here = source.stage == stage

        def branch(result: PyTree, stage: Stage = stage, is_here: Any = is_here) -> PyTree:
            # What this stage makes of the other lanes, NaN perhaps, must not reach their gradients.
            own = select(is_here, (source, args), lax.stop_gradient((source, args)))
            return select(is_here, run(stage, own[0], *own[1]), result)

        result = lax.cond(any_lane(is_here), branch, lambda result: result, result)
    return result


def blank(shapes: PyTree) -> PyTree:
    """Return zeros of these shapes."""
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf), shapes)
