"""A user's log density, as a function of one unconstrained vector."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from jaxint.core.arrays import PyTree, working_dtype
from jaxint.core.closure import Closure, trace_log_density
from jaxint.core.compiling import Effort
from jaxint.core.hoisting import hoisted
from jaxint.core.structure import footprint_of
from jaxint.distributions.parameters import space_of
from jaxint.distributions.space import Space


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Model:
    """The log density of the unconstrained parameters, Jacobian included."""

    space: Space
    log_density: Closure
    power: Any = None  # if given, it multiplies ``log_density``

    def __call__(self, z: jax.Array) -> jax.Array:
        x, log_jacobian = self.space.constrain(z)
        value = self.log_density(self.space.layout.unflatten(x))
        return (value if self.power is None else self.power * value) + log_jacobian

    def footprint(self) -> int:
        """Return the size of the widest array that one evaluation needs."""
        return footprint_of(self, jnp.zeros(self.space.size, working_dtype()))


def effort_for(model: Model, *_: Any) -> Effort:
    """Return how hard to optimise a plain call's program."""
    return Effort.SOME if model.space.size <= 16 else Effort.FULL


def prepared(density: Callable[[jax.Array], jax.Array], point: jax.Array) -> tuple[Any, int]:
    """Return a density with its fixed work done, as a pytree, and its footprint."""
    density = hoisted(density, point)
    return density, footprint_of(density, point)


def model_of(
    function: Callable[..., Any], init: PyTree, support: Any, args: Any, name: str, limit: int
) -> tuple[Model, Any]:
    """Check a user's model. Also returns the start, flat and on the natural scale."""
    if callable(init) and not callable(function):
        raise TypeError(f"jaxint: {name} comes before init; the two are swapped.")
    space, start = space_of(init, support)
    if space.size > limit:
        raise ValueError(
            f"jaxint: the model has {space.size:,} parameters, past the limit of {limit:,}, "
            "as the method holds their full covariance. Integrate some out first, or use MCMC."
        )
    return Model(space, trace_log_density(function, space.layout.example(), args, name)), start
