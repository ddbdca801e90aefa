"""The result of ``rejection``."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.core.arrays import PyTree, is_traced
from jaxint.core.closure import Closure, trace
from jaxint.core.derivatives import inspected
from jaxint.core.estimate import Estimate, complaint, is_concrete, with_error
from jaxint.core.failure import IntegrationError
from jaxint.core.status import Status
from jaxint.sampling.problem import Problem
from jaxint.sampling.rejection import scores
from jaxint.sampling.rejection.verdict import Summary


class Source(NamedTuple):
    """What the draws came from. Only this carries derivatives."""

    key: jax.Array
    problem: Problem
    given_bound: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Draws:
    """Independent draws from a target. It is a frozen pytree, and takes a batch as it is."""

    stored: PyTree
    summary: Summary
    source: Source
    throw: bool = field(metadata={"static": True})

    @property
    def samples(self) -> PyTree:
        """The draws, on a leading axis. They have no derivative."""
        return self._without_derivative(self.stored, "samples")

    @property
    def acceptance(self) -> jax.Array:
        """The share of proposals that were accepted under the final bound."""
        return self._without_derivative(self.summary.acceptance, "acceptance")

    @property
    def log_bound(self) -> jax.Array:
        """The log of the bound on the target over the proposal, as given or found."""
        return self._without_derivative(self.summary.log_bound, "log_bound")

    @property
    def log_normalizer(self) -> Estimate:
        """The log of the target's mass, from the bound and the acceptance rate."""
        return self._each(_log_normalizer) if is_traced(self) else self.summary.log_normalizer

    @property
    def status(self) -> jax.Array:
        """A ``Status`` code."""
        return self.summary.status

    @property
    def ok(self) -> jax.Array:
        """Whether ``status`` is ``Status.OK``."""
        return self.status == Status.OK.value

    def expect(
        self, f: Callable[..., Any], args: tuple[Any, ...] = (), *, throw: bool | None = None
    ) -> Estimate:
        """Estimate the mean of ``f(x, *args)`` under the target, with its true derivatives.

        ``throw`` is by default as it was for ``rejection``.
        """
        axes = jnp.ndim(self.status) + 1
        point = jax.tree.map(lambda x: jax.core.ShapedArray(x.shape[axes:], x.dtype), self.stored)
        closure = trace(f, point, args, "f")
        return self._each(partial(_expect, closure, self.throw if throw is None else throw))

    def _each(self, method: Callable[["Draws"], Estimate]) -> Estimate:
        for _ in range(jnp.ndim(self.status)):
            method = jax.vmap(method)
        return method(self)

    def _without_derivative(self, value: PyTree, name: str) -> PyTree:
        if not is_traced(self.source):
            return value
        return inspected(value, partial(_refuse, name, self.throw), self.source)

    def __repr__(self) -> str:
        if not is_concrete(self.summary):
            return f"Draws({self.stored})"
        shape = jax.tree.leaves(self.stored)[0].shape[: self.status.ndim + 1]
        normalizer = self.summary.log_normalizer
        rate, bound = (
            np.array2string(np.asarray(x), precision=4, separator=", ", threshold=6)
            for x in (self.acceptance, self.log_bound)
        )
        return (
            f"{' × '.join(f'{size:,}' for size in shape)} draws by rejection: acceptance {rate}, "
            f"log bound {bound}, log normaliser {with_error(normalizer.value, normalizer.error)}"
            f"{complaint(self.status)}"
        )


def _refuse(name: str, throw: bool, *_: Any) -> jax.Array:
    if throw:
        raise IntegrationError(
            f"jaxint: Draws.{name} has no gradient that is right, since proposals are accepted by "
            "steps. Differentiate Draws.expect(f) or Draws.log_normalizer, or read it from "
            "jax.lax.stop_gradient(draws)."
        )
    return jnp.float32(jnp.nan)


def _log_normalizer(draws: Draws) -> Estimate:
    (key, problem, _), own = draws.source, draws.summary.log_normalizer
    own = scores.log_normalizer(key, draws.stored, problem, own, draws.throw)
    return replace(own, value=own.value * draws.summary.trust)


def _expect(f: Closure, throw: bool, draws: Draws) -> Estimate:
    key, problem, _ = draws.source
    result = scores.mean(key, draws.stored, problem, draws.summary.log_normalizer, f, throw)
    return _answering_for(result, draws.summary.trust, draws.status)


@jax.jit
def _answering_for(result: Estimate, trust: jax.Array, status: jax.Array) -> Estimate:
    """Pass a failure of the draws on to an estimate that was made from them."""
    value, error = jax.tree.map(lambda leaf: leaf * trust, (result.value, result.error))
    status = jnp.where(status == Status.OK, result.status, status)
    return replace(result, value=value, error=error, status=status)
