"""A problem as a derivative sees it: one point's influence, and the switches on the way to it."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import PyTree
from jaxint.core.structure import Trait
from jaxint.distributions.base import Distribution
from jaxint.distributions.joint import Joint
from jaxint.distributions.mixture import Mixture
from jaxint.distributions.steps import odds, stepped_coordinates
from jaxint.distributions.supports import Interval
from jaxint.sampling.gradients.chart import Chart, Notes, chart_of
from jaxint.sampling.gradients.reading import Reader, Sides
from jaxint.sampling.problem import Answer, Problem, Terms


class Subject(NamedTuple):
    """Only ``problem`` carries derivatives. ``steady`` replaces its ``dist`` if steps move."""

    problem: Problem
    steady: Distribution | None
    answer: Answer
    scale: Answer  # the usual size of an influence
    peak: Answer  # the largest

    def terms(self, tails: jax.Array, key: jax.Array) -> Terms:
        """Draw a point and evaluate there."""
        if self.steady is None:
            return self.problem.terms(tails, key)
        return self._weighed(self.steady.transform(tails, key), self.problem.dist)

    def held_terms(self, tails: jax.Array, key: jax.Array) -> tuple[Terms, jax.Array]:
        """Evaluate at a point that stays where it is; also return the odds of that point."""
        x = lax.stop_gradient(self.problem.dist).transform(tails, key)
        log_prob = self.problem.dist.log_prob(x)
        return self.problem.terms_at(x, log_prob), jnp.exp(log_prob - lax.stop_gradient(log_prob))

    def odds(self, tails: jax.Array) -> Any:
        """Return the weight of a point's discrete choices."""
        return 1.0 if self.steady is None else odds(self.problem.dist, self.steady, tails)

    def _weighed(self, x: PyTree, proposal: Distribution) -> Terms:
        has_weights = self.problem.target is not None
        return self.problem.terms_at(x, proposal.log_prob(x) if has_weights else None)

    def sealed_terms(self, tails: jax.Array, key: jax.Array) -> Terms:
        """Return ``terms``, with what is known to be smooth inside calls that no chart opens."""
        dist, target = self.problem.dist, self.problem.target
        own = self._replace(problem=replace(self.problem, target=_sealed_density(target, dist)))
        if self.steady is None and not isinstance(dist, Joint | Mixture) and not dist.is_smooth:
            return own.problem.terms(tails, key)
        x = _sealed_draws(dist if self.steady is None else self.steady).transform(tails, key)
        return own._weighed(x, _sealed_density(dist, dist))


class Charted(NamedTuple):
    """The chart of a subject's terms. It holds no numbers, so it serves every call of a term."""

    chart: Chart
    notes: Notes
    structure: Any

    @classmethod
    def of(cls, subject: Subject, moving: Subject, order: int, is_held: bool = False) -> "Charted":
        """Chart a subject, given shapes and which leaves move. A held point does not move."""

        def terms(subject: Subject, tails: jax.Array, key: jax.Array) -> Terms:
            return (
                subject.held_terms(tails, key)[0] if is_held else subject.sealed_terms(tails, key)
            )

        point = jax.eval_shape(Problem.example, subject.problem)
        closed, shapes = jax.make_jaxpr(terms, return_shape=True)(subject, *point)
        inputs = [Trait.MOVES if moves else Trait.NONE for moves in jax.tree.leaves(moving)]
        inputs += [Trait.RANDOM | Trait.SLIDES, Trait.RANDOM | Trait.BITS]
        return cls(*chart_of(closed, inputs, order), jax.tree.structure(shapes))

    @property
    def has_edges(self) -> bool:
        """Whether anything may move that a pathwise derivative would miss."""
        return any(self.chart.moves) or bool(self.notes.hidden & self.notes.harms)

    @property
    def moves(self) -> np.ndarray:
        """For each level, whether it moves."""
        return np.array(self.chart.moves or [False])

    def read(
        self, reader: Reader, subject: Subject, tails: Any, key: Any, sides: Sides = None
    ) -> tuple[Terms, jax.Array]:
        """Return a point's terms, and its levels: at least one."""
        results, levels = reader.run(self.chart, [*jax.tree.leaves(subject), tails, key], sides)
        levels = levels if self.chart.moves else jnp.ones(1, levels.dtype)
        return self.structure.unflatten(results), levels


class _Sealed(Distribution):
    fields = ("inner",)
    inner: Distribution

    def __init__(self, inner: Distribution) -> None:
        vars(self).update(inner=inner)

    @property
    def dimension(self) -> int:
        return self.inner.dimension

    def transform(self, tails: jax.Array, key: jax.Array | None) -> PyTree:
        return self._transform(tails)

    @jax.jit
    def _transform(self, tails: jax.Array) -> PyTree:
        return self.inner.transform(tails, None)

    @jax.jit
    def log_prob(self, x: PyTree) -> jax.Array:
        return self.inner.log_prob(x)


def _sealed_draws(dist: Distribution) -> Distribution:
    """Seal each part whose draws cannot leap along a path, which leaves discrete choices alone."""
    if isinstance(dist, Joint):
        return Joint([_sealed_draws(part) for part in dist.parts], dist.structure)
    if not isinstance(dist, Mixture):
        return _Sealed(dist) if dist.is_smooth else dist
    if not isinstance(dist.components, tuple):
        return _Sealed(dist)
    is_left_alone = stepped_coordinates(dist)[1:]

    def component(part: Distribution) -> Distribution:
        leaps = stepped_coordinates(part) & ~is_left_alone[: part.dimension]
        return part if leaps.any() else _sealed_draws(part)

    parts = _Sealed(dist.choice), tuple(map(component, dist.components))
    return jax.tree.unflatten(
        jax.tree.structure(dist, is_leaf=lambda node: node is not dist), parts
    )


def _sealed_density(target: Any, proposal: Distribution) -> Any:
    """Seal each built-in density that has no edge among the proposal's draws."""
    if isinstance(target, Joint) and isinstance(proposal, Joint):
        parts = list(map(_sealed_density, target.parts, proposal.parts))
        return Joint(parts, target.structure) if target.structure == proposal.structure else target
    if not (isinstance(target, Distribution) and target.is_smooth):
        return target
    outer, inner = target.support, proposal.support
    if target is proposal or not isinstance(outer, Interval) or not outer.may_end:
        return _Sealed(target)
    if not isinstance(inner, Interval):
        return target
    ends = outer.low, inner.low, inner.high, outer.high
    is_inside = all(isinstance(end, float) for end in ends) and list(ends) == sorted(ends)
    return _Sealed(target) if is_inside else target
