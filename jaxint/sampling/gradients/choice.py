"""Choosing the estimator for each derivative, from what moves in it."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxint.core.block_sum import Series
from jaxint.core.failure import IntegrationError
from jaxint.core.structure import Trait, footprint
from jaxint.distributions.base import Distribution
from jaxint.distributions.joint import Foreign, Joint
from jaxint.distributions.location_scale import Uniform
from jaxint.distributions.mixture import Mixture
from jaxint.sampling.gradients import interior
from jaxint.sampling.gradients.boundary import Edges, touching
from jaxint.sampling.gradients.interior import Replay
from jaxint.sampling.gradients.paths import Layout
from jaxint.sampling.gradients.subject import Charted, Subject
from jaxint.sampling.points import Plan
from jaxint.sampling.stream import block_footprint


class Rim(NamedTuple):
    """The arguments of the series over paths."""

    subject: Subject
    key: jax.Array
    count: Any  # of the paths in a replicate, for a run to a tolerance


class _Finding(NamedTuple):
    charted: Charted
    edges: Edges | None = None
    needs_score: bool = False
    refusal: str | None = None


class Choices:
    """The two series of one run's derivatives: over its own points, and across edges."""

    def __init__(self, replay: Replay, rim: Rim, plan: Plan, throw: bool) -> None:
        self.outer = jax.tree.map(_shape, rim.subject)
        self.plan, self.throw = Plan(plan.is_sobol, plan.draws, plan.replicates), throw
        self.problem = jax.tree.map(_shape, replay.subject.problem)
        self.footprint = block_footprint(replay.subject.problem.footprint(), plan)
        self.is_outlined = replay.subject is not rim.subject
        self.may_stop = plan.reached is not None
        self.findings: dict[Any, _Finding] = {}

    def interior(self, order: int, moving: Replay) -> Series:
        """Return the series over the run's points."""
        estimator, charted = self.problem.gradient, None
        if order and estimator == "auto" and not self.is_outlined:
            finding = self._find(order, moving.subject)
            estimator = "score" if finding.needs_score else estimator
            charted = finding.charted if finding.charted.notes.drops_rules else None
        if "score" in estimator:
            term = partial(interior.by_score, estimator == "score")
            return Series(term, self.plan.length, self.footprint, estimator)
        has_steps = estimator == "auto" and _steps_move(moving.subject)
        term = partial(interior.pathwise, has_steps, charted)
        return Series(term, self.plan.length, self.footprint, "score" if has_steps else "pathwise")

    def boundary(self, order: int, moving: Rim) -> Series | None:
        """Return the series over paths, if an edge may move."""
        if not order:
            return None
        _, edges, _, refusal = self._find(order, moving.subject)
        if refusal is not None and self.throw:
            caller = self.problem.caller
            raise IntegrationError(f"jaxint: {caller} cannot give this derivative: {refusal}")
        if refusal is not None:
            return Series(partial(_no_derivative, moving.subject, self.plan.replicates), 1, 1)
        if edges is None:
            return None
        layout = edges.layout
        widest = max(footprint(layout.charted.chart.closed.jaxpr), len(layout.charted.chart.moves))
        size = layout.kinds * layout.plan.replicates * 8 * max(widest, 4)
        return Series(partial(_across, edges), layout.plan.length, size, "boundary")

    def _find(self, order: int, moving: Subject) -> _Finding:
        key = order, tuple(jax.tree.leaves(moving))
        if key not in self.findings:
            self.findings[key] = self._look(order, moving)
        return self.findings[key]

    def _look(self, order: int, moving: Subject) -> _Finding:
        subject = self.outer
        if not _steps_move(moving):
            subject, moving = subject._replace(steady=None), moving._replace(steady=None)
        charted, dist = Charted.of(subject, moving, order), subject.problem.dist
        notes, refusals = charted.notes, charted.notes.refusals
        if Trait.KINKS in notes.hidden & notes.harms:
            refusals = ["it is a second derivative across a pooled or scattered maximum."]
        layout = (
            Layout.of(charted, dist, self.plan, self.may_stop, order) if charted.has_edges else None
        )
        edges = layout and Edges(layout, moving, order, self.throw)
        is_hard = order > 2 or (
            order == 2 and notes.has_jumps and edges and edges.layout.has_corners
        )
        can_score = not (self.is_outlined or subject.steady or self.problem.for_derivatives)
        if edges and is_hard and can_score and _keeps_support(dist, moving.problem.dist):
            held = Charted.of(subject, moving, order, is_held=True)
            if not (held.has_edges or held.notes.refusals):
                return _Finding(charted, needs_score=True)
        return _Finding(charted, edges, refusal=next(iter(refusals), None))


def _shape(leaf: Any) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)


def _steps_move(moving: Subject) -> bool:
    return any(jax.tree.leaves([marks for _, marks in moving.problem.dist.stepped_parameters()]))


def _keeps_support(dist: Distribution, moving: Distribution) -> bool:
    """Say whether the score is sure to be right: there is a density, and its support stays put."""

    def is_bounded(node: Any) -> bool:
        return isinstance(node, Uniform | Foreign)

    parts = [part for part in jax.tree.leaves(moving, is_leaf=is_bounded) if is_bounded(part)]
    is_sure = not any(isinstance(part, Foreign) or any(jax.tree.leaves(part)) for part in parts)
    return is_sure and (isinstance(dist, Joint | Mixture) or dist.is_smooth)


def _across(edges: Edges, rim: Rim, start: Any, width: int) -> Any:
    subject = rim.subject._replace(steady=None) if edges.moving.steady is None else rim.subject
    length = edges.layout.plan.length
    is_cut_short = rim.count is not None and not edges.layout.is_one_line
    count = jnp.minimum(rim.count, length) if is_cut_short else length
    return edges(subject, rim.key, count, start, width)


def _no_derivative(moving: Subject, replicates: int, rim: Rim, start: Any, width: int) -> Any:
    """Return a term whose every derivative is NaN."""
    lost = jnp.nan * touching(rim.subject, moving)
    return jax.tree.map(
        lambda x: jnp.full((*x.shape, replicates), lost, x.dtype), rim.subject.answer
    )
