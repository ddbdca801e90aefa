"""What a call asks for, and the ratio that all its stages look at."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.core.arrays import PyTree, working_dtype
from jaxint.sampling.points import Plan
from jaxint.sampling.problem import Problem

ROWS = 32  # a block's replicates: one for each bit of a word


@jax.tree_util.register_static
@dataclass(frozen=True)
class Job:
    """The options of a call. ``is_flat`` says that the proposal's support is a box."""

    n: int
    min_acceptance: float | None
    is_flat: bool

    @property
    def plan(self) -> Plan:
        """The layout of the proposals. Its size is a guess, which only guides the set-up."""
        return Plan(False, ROWS * -(-4 * self.n // ROWS), ROWS)

    def least_acceptance(self, footprint: int) -> float:
        """Return the rate below which the draws would take too long."""
        if self.min_acceptance is not None:
            return self.min_acceptance
        return min(max(1e-6, self.n / 2**33) * max(1, footprint / 64), 5e-4)


def log_ratio(problem: Problem, x: PyTree, log_proposal: jax.Array) -> jax.Array:
    """Return the log of the target over the proposal."""
    return problem.terms_at(x, log_proposal).log_weight


def rounding(ratio: Any, log_proposal: Any) -> jax.Array:
    """Return how far rounding may have moved a log ratio.

    The constant part allows for terms that cancel inside a density.
    """
    eps = float(np.finfo(working_dtype()).eps)
    return eps**0.55 + 8 * eps * (jnp.abs(ratio) + 2 * jnp.abs(log_proposal))
