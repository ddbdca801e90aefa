"""The path that every composite rule takes: sum, judge the error, attach derivatives, settle."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.compiling import compiled
from jaxint.core.derivatives import with_derivatives
from jaxint.core.estimate import Count, Estimate
from jaxint.core.failure import Verdict, settle, show
from jaxint.core.status import Status, flag, gravest
from jaxint.distributions.base import Requirement
from jaxint.quadrature.fixed import lattice, partition
from jaxint.quadrature.fixed.grid import Grid
from jaxint.quadrature.fixed.grid_faults import find_fault
from jaxint.quadrature.fixed.grid_formula import Excuses, weighted_sum
from jaxint.quadrature.fixed.grid_sum import Integrand, effort_for
from jaxint.quadrature.fixed.stencils import Rule

_NOT_FINITE = "needs finite limits, a finite distance apart. Use quad for an infinite range."
_NOT_IN_ORDER = "needs the edges of its partition in increasing or decreasing order. Sort them."
_SPARE_POINTS = 2**17  # that a small grid may always spend on judging its error
_FEWEST_NODES = 3
_SMALL_LEAF = 64

Leaves = list[jax.Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Box:
    """Equal panels along each axis of a range or a box."""

    a: Any
    b: Any
    rule: Rule = field(metadata={"static": True})
    panels: tuple[int, ...] = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a point."""
        return self.a.shape or self.b.shape

    @property
    def points(self) -> int:
        """The number of the rule's nodes."""
        return math.prod(map(self.rule.size, self.panels))

    @property
    def evals(self) -> int:
        """The number of points at which the function is needed."""
        judge = self.judge()
        return self.points + (0 if judge is None or judge is self else judge.points)

    def requirements(self) -> Iterator[Requirement]:
        """Yield each condition on the limits, with the complaint if it fails."""
        with np.errstate(all="ignore"):
            holds = abs(self.b - self.a) < math.inf
        yield holds, _NOT_FINITE

    def is_empty(self) -> jax.Array:
        """Say whether no point has any weight."""
        return jnp.any(self.a == self.b)

    def grid(self) -> Grid:
        """Return the rule's nodes."""
        count = len(self.panels)
        a, b = jnp.broadcast_to(self.a, count), jnp.broadcast_to(self.b, count)
        axes = [lattice.Lattice(a[k], b[k], self.rule, n) for k, n in enumerate(self.panels)]
        return Grid(tuple(axes), tuple(range(count)), count)

    def judge(self) -> "Box | None":
        """Return this box if it has enough nodes to judge its error, or else a finer one.

        Cutting a panel into an odd number, or for midpoints an even one, puts no node at its centre
        or its edges that was not there before: those are where a function is often singular.
        """
        rule = self.rule

        def refined(panels: int, nodes: int) -> int:
            if rule.size(panels) >= nodes:
                return panels
            cuts = 2 if rule.offset == 0.5 else 3
            while rule.size(panels * cuts) < nodes:
                cuts += 2
            return panels * cuts

        for nodes in range(rule.order + 1, _FEWEST_NODES - 1, -1):
            finer = replace(self, panels=tuple(refined(n, nodes) for n in self.panels))
            if finer.panels == self.panels:
                return self
            if finer.points <= max(2 * self.points, _SPARE_POINTS):
                return finer
        return None

    def integrate(self, integrand: Integrand) -> tuple[Leaves, Leaves]:
        """Return the integral and its error."""
        judge, grid = self.judge(), self.grid()
        if judge is self:
            values, errors = lattice.integrate(integrand, grid)
        else:
            values = [s * lattice.volume(grid) for s in weighted_sum("", False, integrand, grid)]
            errors = [jnp.where(jnp.isfinite(v), jnp.inf, abs(v)) for v in values]
        if judge is not None and judge is not self:
            finer = zip(values, *lattice.integrate(integrand, judge.grid(), True), strict=True)
            errors = [abs(value - better) + error for value, better, error in finer]
        return jax.tree.map(partial(jnp.where, self.is_empty(), 0), (values, errors))

    def formula(self, caller: str, throw: bool, integrand: Integrand, zeros: Leaves) -> Leaves:
        """Return the sum less ``zeros``, to be differentiated."""
        # An empty range at a singular point has derivatives of zero. The NaNs that it makes on
        # the way are discarded, and with NaN for its limits they raise no alarm.
        corner = lax.stop_gradient(integrand)(lax.stop_gradient(self).grid().heaviest())
        is_void = self.is_empty() & ~jnp.array([jnp.isfinite(y).all() for y in corner]).all()

        def freeze(leaf: Any) -> Any:
            if jnp.size(leaf) > _SMALL_LEAF or not jnp.issubdtype(leaf.dtype, jnp.inexact):
                return leaf
            return jnp.where(is_void, lax.stop_gradient(leaf), leaf)

        grid = jax.tree.map(lambda limit: jnp.where(is_void, jnp.nan, limit), self).grid()
        sums = weighted_sum(caller, throw, jax.tree.map(freeze, integrand), grid, None, zeros)
        return [jnp.where(is_void, 0, total * lattice.volume(grid)) for total in sums]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Edges:
    """Panels of any widths. Its members are as for ``Box``."""

    edges: Any
    rule: Rule = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def points(self) -> int:
        return self.rule.size(len(self.edges) - 1)

    @property
    def evals(self) -> int:
        panels = len(self.edges) - 1
        return panels * partition.steps_for(self.rule, panels) + 1

    def requirements(self) -> Iterator[Requirement]:
        with np.errstate(all="ignore"):
            widths = self.edges[1:] - self.edges[:-1]
        yield abs(widths) < math.inf, _NOT_FINITE
        yield ~((widths < 0).any() & (widths > 0).any()), _NOT_IN_ORDER

    def grid(self) -> Grid:
        return partition.own_grid(self.edges, self.rule)

    def integrate(self, integrand: Integrand) -> tuple[Leaves, Leaves]:
        return partition.integrate(integrand, self.edges, self.rule)

    def formula(self, caller: str, throw: bool, integrand: Integrand, zeros: Leaves) -> Leaves:
        grid = self.grid()
        excuses = Excuses(lax.stop_gradient(grid).heaviest(), None)
        return weighted_sum(caller, throw, integrand, grid, excuses, zeros)


def estimate(caller: str, integrand: Integrand, region: Box | Edges, throw: bool) -> Estimate:
    """Apply a region's rule, and return its ``Estimate`` or fail."""
    result, suspect = _run(integrand, region, caller, throw)
    return settle(result, suspect, _EXAMINERS[caller], (integrand, region, suspect), throw)


def _broken(region: Box | Edges) -> dict[str, jax.Array]:
    return {complaint: ~jnp.all(holds) for holds, complaint in region.requirements()}


@compiled(2, 3, effort=lambda integrand, region, *_: effort_for(region.points))
def _run(
    integrand: Integrand, region: Box | Edges, caller: str, throw: bool
) -> tuple[Estimate, jax.Array]:
    frozen = lax.stop_gradient(region)
    values, errors = frozen.integrate(lax.stop_gradient(integrand))
    signs = [~jnp.isfinite(value).all() for value in values] + list(_broken(frozen).values())
    # These are NaN where the value has failed, so that its derivative does not raise in its place.
    zeros = [0 * value for value in values]
    values = with_derivatives(
        values, lambda args: args[0].formula(caller, throw, *args[1:]), (region, integrand, zeros)
    )
    is_blind = isinstance(region, Box) and region.judge() is None
    errors = [jnp.where(jnp.isnan(error), jnp.inf, error.real) for error in errors]
    result = Estimate(
        integrand.shaped(values), integrand.shaped(errors), Count(region.evals),
        flag(is_blind, Status.TOO_FEW_DRAWS), None, None, "integral",
        f"{region.rule.name}, {region.points:,} point{'s' * (region.points > 1)}",
    )  # fmt: skip
    return result, jnp.any(jnp.stack(signs))


@compiled(0, effort=lambda caller, integrand, region, _: effort_for(region.points))
def _examine(caller: str, integrand: Integrand, region: Box | Edges, failed: jax.Array) -> Verdict:
    broken, fault = _broken(region), find_fault(integrand, region.grid())
    is_invalid = jnp.any(jnp.stack(list(broken.values())))
    status = gravest(flag(failed, Status.NOT_FINITE), flag(is_invalid, Status.INVALID_PARAMETER))
    return Verdict(status, {"broken": broken, "fault": fault}, caller, _explain)


_EXAMINERS = {
    name: partial(_examine, name) for name in ("riemann", "trapezoid", "simpson", "newton_cotes")
}


def _explain(status: Status, facts: dict[str, Any]) -> str:
    if status == Status.INVALID_PARAMETER:
        return next(complaint for complaint, is_broken in facts["broken"].items() if is_broken)
    if not facts["fault"].status:
        return "overflowed while adding up finite values of f. Scale f down, or use float64."
    return (
        f"got nan or inf from f at x = {show(facts['fault'].point)}. Keep the limits to where f is "
        "defined, or make f return 0 where it does not apply. If f is singular there, use quad."
    )
