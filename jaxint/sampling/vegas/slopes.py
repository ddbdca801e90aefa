"""A second map, for derivatives. They may have their mass where ``f`` has almost none."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxint.core.arrays import PyTree, total_size
from jaxint.core.derivatives import restrict
from jaxint.core.structure import uses
from jaxint.sampling.problem import Problem
from jaxint.sampling.stopping import Aim
from jaxint.sampling.vegas.fitting import Schedule, fit
from jaxint.sampling.vegas.integrand import Cells, Integrand, Shaped

_GROUPS = 8  # the most derivatives that count on their own; more parameters share them


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Slopes(Shaped):
    """An integrand, together with its derivatives in the leaves that move."""

    integrand: Integrand
    moving: tuple[bool, ...] = field(metadata={"static": True})
    count: int = field(default=0, metadata={"static": True})

    @property
    def size(self) -> int:
        return self.count

    def at(self, x: jax.Array) -> PyTree:
        def values(integrand: Integrand) -> PyTree:
            return integrand((x, jnp.ones((), x.dtype)))

        restricted, free = restrict(values, self.integrand, list(self.moving))
        flat, unravel = ravel_pytree(free)
        members = np.arange(flat.size) % _GROUPS == np.arange(min(flat.size, _GROUPS))[:, None]
        # Uneven signs and sizes, so that no two members of a group cancel.
        weights = np.random.default_rng(0).normal(size=flat.size)
        directions = (members * weights[None]).astype(flat.dtype)
        if not uses(self.integrand.f.program.jaxpr, "custom_vjp_call"):
            y, linear = jax.linearize(lambda flat: restricted(unravel(flat)), flat)
            return y, jax.vmap(linear)(directions)
        # A custom_vjp, as in an ODE solver, has no forward mode.
        y, back = jax.vjp(lambda flat: restricted(unravel(flat)), flat)
        return y, jnp.sum(directions * back(jax.tree.map(jnp.ones_like, y))[0][None], 1)


@dataclass(frozen=True)
class Retraining:
    """Gives a problem a map that covers its derivatives. It is hashable by value."""

    plan: Schedule

    def __call__(self, key: jax.Array, problem: Problem, marks: Any) -> Problem:
        """``marks`` is the problem with a bool for each leaf: whether it moves."""
        frozen: Any = lax.stop_gradient(problem)
        box = frozen.dist.map.through(None)
        slopes = _Slopes(frozen.f, tuple(jax.tree.leaves(marks.f)))
        slopes = replace(slopes, count=total_size(jax.eval_shape(slopes.at, box.low)))
        # There is no error to add a light peak to, so all but the slightest are blended in.
        trained, _ = fit(key, box, slopes, self.plan, Aim(1e-3, 0.0))
        return replace(problem, dist=Cells(trained))
