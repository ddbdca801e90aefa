"""Finite mixtures."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import PyTree, floats, is_traced
from jaxint.distributions.base import Distribution, Elementwise, Requirement
from jaxint.distributions.discrete import Categorical, logits_requirement
from jaxint.distributions.joint import as_distribution
from jaxint.distributions.multivariate import MultivariateNormal
from jaxint.distributions.prepared import Prepared
from jaxint.distributions.supports import Integers, Interval

# Up to here, reading every stacked component's table beats solving for the chosen one.
_MAX_TABLES = 64


class Mixture(Distribution):
    r"""A draw from one of ``components``, chosen with probabilities ``softmax(logits)``.

    .. math:: p(x) = \sum_k w_k \, p_k(x)

    ``components`` is a list of distributions whose draws have one structure, or one built-in
    distribution whose parameters have a leading component axis. The first uniform variate chooses
    the component, and the components share the others.

    Examples:
        >>> from jaxint.distributions.discrete import Poisson
        >>> zero_inflated = Mixture([0.0, 0.0], Poisson([0.0, 3.0]))
        >>> print(f"{jnp.exp(zero_inflated.log_prob(0)):.4f}")
        0.5249
    """

    fields = ("choice", "components")
    choice: Any
    components: Any

    def __init__(self, logits: Any, components: Any) -> None:
        logits = floats(logits, "Mixture's logits")
        if isinstance(components, list | tuple):
            components = tuple(as_distribution(component) for component in components)
            _require_alike([part.shape for part in components if _is_built_in(part)])
            count: Any = (len(components),)
        elif _is_built_in(components):
            is_vector = isinstance(components, MultivariateNormal)
            count = components.shape[: -1 if is_vector else None][:1]
        else:
            raise TypeError(
                f"jaxint: Mixture cannot split {components!r} into components. Pass a list of "
                "distributions, or one built-in whose parameters have a leading component axis."
            )
        if logits.shape != count or count in ((), (0,)):
            raise ValueError(
                f"jaxint: Mixture has logits of shape {logits.shape} and components of shape "
                f"{count}. Give one or more components, and a vector with one logit for each."
            )
        # Unchecked, so that bad logits are reported as the mixture's.
        choice = object.__new__(Categorical)
        vars(choice).update(logits=logits)
        vars(self).update(choice=choice, components=components)
        if not is_traced(logits):
            holds, rule = logits_requirement(np.asarray(logits), "Mixture")
            if not holds:
                raise ValueError(f"jaxint: {rule}, but got {self!r}.")

    def __repr__(self) -> str:
        return f"Mixture(logits={self.logits}, components={self.components})"

    @property
    def logits(self) -> jax.Array:
        """The components' log weights, up to a constant."""
        return getattr(self.choice, "source", self.choice).logits

    @property
    def _is_stacked(self) -> bool:
        return not isinstance(self.components, tuple)

    @property
    def _parts(self) -> tuple[Distribution, ...]:
        return (self.components,) if self._is_stacked else self.components

    def requirements(self) -> Iterator[Requirement]:
        yield logits_requirement(self.logits, "Mixture")
        for part in self._parts:
            yield from part.requirements()

    def stepped_parameters(self) -> list[tuple[str, PyTree]]:
        inherited = [named for part in self._parts for named in part.stepped_parameters()]
        return [("Mixture's logits", self.logits), *inherited]

    @property
    def dimension(self) -> int:
        if self._is_stacked:
            return 1 + self.components.dimension // len(self.logits)
        return 1 + max(part.dimension for part in self.components)

    @property
    def support(self) -> PyTree:
        if self._is_stacked:
            return _stacked_hull(self.components.support, self.components.shape)
        supports = [part.support for part in self.components]
        if any(support is None for support in supports):
            return None
        return jax.tree.map(_hull, *supports, is_leaf=_is_support)

    def prepared(self, draws: int) -> Distribution:
        components: Any
        if not self._is_stacked:
            components = tuple(part.prepared(draws) for part in self.components)
        elif isinstance(self.components, Elementwise) and len(self.logits) > _MAX_TABLES:
            components = self.components
        else:
            components = self._stack().prepared(draws)
        mixture = object.__new__(Mixture)
        vars(mixture).update(choice=self.choice.prepared(draws), components=components)
        return mixture

    def _stack(self) -> Any:
        """Return the stacked components with the component axis leading every leaf."""
        is_ready = isinstance(self.components, Prepared)
        return self.components if is_ready else self.components.broadcast()

    def transform(self, tails: jax.Array, key: jax.Array | None) -> PyTree:
        index, shared = self.choice.transform(tails[:1], None), tails[1:]
        if not self._is_stacked:
            draws = [part.transform(shared[: part.dimension], key) for part in self.components]
            _require_alike([jax.tree.map(jnp.shape, draw) for draw in draws])
            return jax.tree.map(functools.partial(_select, index), *draws)
        stack = self._stack()
        if isinstance(stack, Prepared) and len(self.logits) <= _MAX_TABLES:
            return jax.vmap(lambda part: part.transform(shared, key))(stack)[index]
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], stack).transform(shared, key)

    def log_prob(self, x: PyTree) -> jax.Array:
        if self._is_stacked:
            logs = jax.vmap(lambda part: part.log_prob(x))(self._stack())
        else:
            _require_one_measure(self.components)
            logs = jnp.stack([_guarded_log_prob(part, x) for part in self.components])
        weights = jax.nn.log_softmax(self.logits)
        is_absent = (weights == -jnp.inf) | (logs == -jnp.inf)
        terms = jnp.where(is_absent, -jnp.inf, weights + logs)
        total = jax.nn.logsumexp(jnp.where(is_absent.all(), 0, terms))
        return jnp.where(is_absent.all(), -jnp.inf, total)


def _is_built_in(dist: Any) -> bool:
    return isinstance(dist, Elementwise | MultivariateNormal)


def _require_alike(shapes: list[Any]) -> None:
    for shape in shapes:
        if shape != shapes[0]:
            raise ValueError(
                f"jaxint: one component of a Mixture draws shapes {shapes[0]} and another {shape}. "
                "Give every component's draw the same structure and shapes."
            )


def _select(index: jax.Array, *options: jax.Array) -> jax.Array:
    chosen = options[0]
    for k, option in enumerate(options[1:], start=1):
        chosen = jnp.where(index == k, option, chosen)
    return chosen


def _guarded_log_prob(part: Distribution, x: PyTree) -> jax.Array:
    """Return ``part.log_prob(x)``, with derivatives that are zero, not NaN, where it is -inf."""

    def evaluate(is_frozen: Any) -> jax.Array:
        def freeze(leaf: Any) -> Any:
            if not (is_traced(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)):
                return leaf
            return jnp.where(is_frozen, lax.stop_gradient(leaf), leaf)

        frozen_part, frozen_x = jax.tree.map(freeze, (part, x))
        return frozen_part.log_prob(frozen_x)

    return evaluate(evaluate(True) == -jnp.inf)


def _is_support(node: Any) -> bool:
    return node is None or isinstance(node, Interval | Integers)


def _require_one_measure(parts: tuple[Distribution, ...]) -> None:
    supports = [part.support for part in parts]
    leaves = [jax.tree.leaves(s, is_leaf=_is_support) for s in supports if s is not None]
    for column in zip(*leaves, strict=False):
        if {Interval, Integers} <= {type(support) for support in column}:
            raise ValueError(
                "jaxint: a Mixture of discrete and continuous components has no density. Use it "
                "for draws alone, or make all its components of one kind."
            )


def _hull(*supports: Any) -> Interval | Integers | None:
    if any(support is None for support in supports):
        return None
    xp = jnp if is_traced(supports) else np
    kind = Integers if all(isinstance(support, Integers) for support in supports) else Interval
    lows, highs = [support.low for support in supports], [support.high for support in supports]
    return kind(
        xp.stack(xp.broadcast_arrays(*lows)).min(0), xp.stack(xp.broadcast_arrays(*highs)).max(0)
    )


def _stacked_hull(support: Any, shape: tuple[int, ...]) -> Interval | Integers:
    low, high = support.low, support.high
    return type(support)(
        low.min(0) if np.ndim(low) == len(shape) else low,
        high.max(0) if np.ndim(high) == len(shape) else high,
    )
