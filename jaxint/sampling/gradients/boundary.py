"""What moving edges add to a derivative: the fall across each, times its speed and its density.

The terms here are zero. Their first two derivatives are those of the influence between where an
edge is and where it was. Nothing is smoothed, so there is no bandwidth and no bias from one.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxint.core.arrays import PyTree, dot
from jaxint.core.batching import select
from jaxint.core.derivatives import restrict
from jaxint.core.failure import Verdict, trust
from jaxint.core.status import Status, flag
from jaxint.core.structure import Trait
from jaxint.sampling.gradients.paths import Ground, Layout, Path, direction_of, each
from jaxint.sampling.gradients.search import Bracket, Node, in_units, resolution, search
from jaxint.sampling.gradients.subject import Subject
from jaxint.sampling.problem import Answer

_POLE, _HIDDEN, _CORNER, _ORDER = 1, 2, 3, 4
_REFUSALS = {
    _POLE: "the integrand has a pole that moves with the parameter. Change variables so that the "
    "pole stays put",
    _HIDDEN: "the integrand has a jump inside a callback or another operation that cannot be read. "
    "Write the comparison that makes it with jax.numpy",
    _CORNER: "it is a second derivative across jumps that may meet in corners. Take a difference "
    "of first derivatives with one key, or smooth the jumps with jax.nn.sigmoid",
    _ORDER: "it is of third order or more, across a jump or a kink. Smooth that with "
    "jax.nn.sigmoid or softplus; or if only dist has the parameter, pass gradient='score'",
}


class Crossing(NamedTuple):
    """Where a path meets an edge. The last six are by *passage*.

    The first passage is the whole fall, at the speed of the first switch. Switches that flip at the
    same place may move apart, so two more exchange that speed for its own in one of them.
    """

    weight: jax.Array
    place: jax.Array  # on the side where the level is to be read
    switches: jax.Array
    slopes: jax.Array
    factors: jax.Array
    falls: Answer
    ends: tuple[jax.Array, jax.Array]  # the places and the sides, before and after
    counts: jax.Array


class Edges(NamedTuple):
    """The series for one derivative."""

    layout: Layout
    moving: Subject
    order: int
    throw: bool

    @property
    def has_corners(self) -> bool:
        """Whether edges may meet, which a second derivative across a jump would feel."""
        return self.layout.has_circles and len(self.layout.charted.chart.moves) > 1

    def __call__(
        self, subject: Subject, key: jax.Array, count: Any, start: Any, width: int
    ) -> Answer:
        """Return each replicate's part of the mean over ``count`` paths."""
        layout, fixed = self.layout, lax.stop_gradient(subject)
        ground = Ground(layout, fixed, direction_of(layout, fixed, key))
        paths = layout.block(key, ground.direction, start, width)
        batch = paths.choice.shape
        crossings, faults = each(
            partial(self._examine, ground), batch, paths, search(ground, paths)
        )
        is_used = (crossings.weight > 0) & (start + lax.iota(np.uint32, width) < count)[None]
        facts = {"fault": faults.max()}
        status = flag(faults.max() > 0, Status.NO_GRADIENT)
        factor = trust(Verdict(status, facts, subject.problem.caller, _explain), self.throw)

        # A NaN on a path that is not used would still reach the gradient, as zero times NaN.
        def stand_in(x: jax.Array) -> jax.Array:
            some = x.reshape(*x.shape[:-2], is_used.size)[..., jnp.argmax(is_used)]
            return jnp.where(jnp.broadcast_to(is_used, x.shape), x, some[..., None, None])

        paths, crossings = jax.tree.map(stand_in, (paths, crossings))
        ground = ground._replace(subject=select(is_used.any(), subject, fixed))
        terms = each(partial(self._swept, ground), batch, paths, crossings, differentiable=True)
        factor *= layout.segments / (count * layout.plan.replicates)

        def by_replicate(x: jax.Array) -> jax.Array:
            sums = jnp.where(jnp.broadcast_to(is_used, x.shape), x, 0).sum(-1)
            return sums.reshape(*x.shape[:-2], layout.kinds, -1).sum(-2) * factor.astype(x.dtype)

        return jax.tree.map(by_replicate, terms)

    def _examine(self, ground: Ground, path: Path, bracket: Bracket) -> tuple[Crossing, jax.Array]:
        """Measure the fall across a bracket. Also return why it cannot be used, if it cannot."""
        layout, (left, right), dtype = self.layout, bracket[:2], bracket.chance.dtype
        switches, factors, sides = _passages(bracket)
        places = jnp.stack([left.s, right.s, left.s, left.s][: len(sides)])
        ends = [_pick(x, switches) for node in (left, right) for x in (node.levels, node.slopes)]
        # A level may be flat on one side, as that of relu(x) > 0 is.
        steepness = jnp.abs(ends[1][0]), jnp.abs(ends[3][0])
        is_flat = jnp.minimum(*steepness) < jnp.maximum(*steepness) / 2
        is_right = jnp.where(is_flat, steepness[1] > steepness[0], left.height == 0)
        place, slopes = select(is_right, (right.s, ends[3]), (left.s, ends[1]))

        def look(s: jax.Array, sides: jax.Array, heading: jax.Array) -> Any:
            at = partial(ground.at, path, sides=sides)
            return jax.jvp(at, (layout.spot(path, s),), (heading,), has_aux=True)

        turns = np.eye(2 + layout.spares, dtype=dtype)[: (2 + layout.spares) * layout.has_circles]
        (shares, _), (rises, tilts), counts = jax.vmap(look)(
            jnp.concatenate([places, jnp.full(len(turns), place)]),
            jnp.pad(sides, ((0, len(turns)), (0, 0))),
            jnp.concatenate([jnp.tile(layout.heading(path), (len(places), 1)), turns]),
        )
        tilts = jax.vmap(_pick, (0, None))(tilts[len(places) :], switches[:1])[:, 0]

        gaps = jnp.abs(jnp.stack([ends[0][0], ends[2][0]]))
        gaps = bracket.width * jnp.where(gaps.sum() > 0, gaps / gaps.sum(), 0.5)
        gaps = jnp.where(jnp.isfinite(gaps), gaps, 0)
        rises = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), rises)
        before, after = np.array([[0, 2, 2], [1, 3, 3]])[:, : len(switches)]

        def fall(x: jax.Array, rise: jax.Array) -> jax.Array:
            whole = x[0] - x[1] + gaps[0] * rise[0] + gaps[1] * rise[1]
            return jnp.stack([whole] + [x[2] - x[3] for _ in before[1:]])

        falls = jax.tree.map(fall, shares, rises)

        def size(tree: Answer, *rows: int) -> Any:
            return sum(abs(in_units(ground, jax.tree.map(lambda x, i=i: x[i], tree))) for i in rows)

        doubt = 64 * np.finfo(dtype).eps * size(shares, 0, 1)
        doubt += 2 * resolution() * (1 + size(rises, 0, 1))
        is_narrow = bracket.width <= 1.5 * resolution()
        is_real = is_narrow & jnp.any(size(falls, 0) + size(falls, len(switches) - 1) / 8 > doubt)
        is_found = is_narrow & jnp.any(bracket.flips | bracket.waves)
        weight = layout.density(path, left.s + gaps[0]) * layout.share(path, tilts) / bracket.chance
        is_usable = is_found & (slopes[0] != 0) & (weight > 0) & counts[:2].any()
        if self.order > 1:  # rounding in the fall would be magnified
            falls = jax.tree.map(lambda x: jnp.where(is_real, x, 0), falls)

        moves = np.array(layout.charted.chart.moves or [False])
        is_moving = is_found & jnp.any(moves & (bracket.flips | bracket.waves))
        faults = [
            (_POLE, is_moving & (_has_pole(left, gaps[0]) | _has_pole(right, -gaps[1]))),
            (_HIDDEN, is_real & ~is_found & (Trait.JUMPS in layout.charted.notes.hidden)),
            (_CORNER, is_moving & is_real & (self.order == 2 and self.has_corners)),
            (_ORDER, is_moving & (self.order > 2)),
        ]
        rows = np.stack([before, after], 1)
        # A point that does not count is read as its partner, and then left out.
        rows = jnp.where(counts[rows], rows, jnp.where(counts[0], 0, 1))
        crossing = Crossing(
            jnp.where(is_usable, weight, 0), place, switches, jnp.where(slopes == 0, 1, slopes),
            jnp.where(slopes == 0, 0, factors), falls,
            (places[rows], sides[rows]), counts[np.stack([before, after], 1)],
        )  # fmt: skip
        if self.order == 1:
            crossing = crossing._replace(ends=None, counts=None)
        return crossing, jnp.stack([code * holds for code, holds in faults]).max().astype(np.int32)

    def _swept(self, ground: Ground, path: Path, crossing: Crossing) -> Answer:
        """Return the influence that the edge has swept over, by the midpoint rule."""
        layout = self.layout

        def at(ground: Ground, s: jax.Array, sides: Any = None) -> Any:
            return ground.at(path, layout.spot(path, s), sides, is_sliding=False)[0]

        def levels(subject: Subject) -> jax.Array:
            return _pick(at(ground._replace(subject=subject), crossing.place)[1], crossing.switches)

        if layout.charted.notes.has_while and self.order == 1:
            levels = partial(_linearised, levels, self.moving)
        shifts = -_change(levels(ground.subject)) / crossing.slopes
        falls = crossing.falls
        if self.order > 1:

            def passage(
                shift: Any, switch: Any, slope: Any, fall: Any, ends: Any, counts: Any
            ) -> Any:
                miss = _pick(at(ground, crossing.place + shift)[1], switch[None])[0]
                shares, _ = jax.vmap(partial(at, ground))(ends[0] + shift / 2, ends[1])
                growth = self._growth(ground, path, crossing, shift / 2)

                def moved(fall: jax.Array, x: jax.Array) -> jax.Array:
                    now = jnp.where(counts[0], x[0], 0) - jnp.where(counts[1], x[1], 0)
                    return (fall + _change(now)) * growth

                return shift - _change(miss) / slope, jax.tree.map(moved, fall, shares)

            rows = shifts, crossing.switches, crossing.slopes, falls, crossing.ends, crossing.counts
            shifts, falls = jax.vmap(passage)(*rows)
        lengths = crossing.weight * crossing.factors * shifts
        return jax.tree.map(lambda x: sum(x[i] * lengths[i] for i in range(len(lengths))), falls)

    def _growth(
        self, ground: Ground, path: Path, crossing: Crossing, shift: jax.Array
    ) -> jax.Array:
        """Return the weight a little further along the path, over the weight at the edge."""
        layout, s = self.layout, crossing.place + shift
        weight = layout.density(path, s)
        if layout.has_circles and layout.charted.notes.has_jumps and not self.has_corners:
            fixed = ground._replace(subject=lax.stop_gradient(ground.subject))
            tilts = jax.jacfwd(lambda spot: fixed.at(path, spot)[0][1][0])(layout.spot(path, s))
            weight *= layout.share(path, tilts)
        return 1 + _change(weight) / lax.stop_gradient(jnp.maximum(weight, 1e-30))


def _change(x: jax.Array) -> jax.Array:
    return x - lax.stop_gradient(x)


def _pick(vector: jax.Array, places: jax.Array) -> jax.Array:
    is_own = np.arange(len(vector))[None] == places[:, None]
    return jnp.sum(jnp.where(is_own, vector[None], 0), 1)


def _passages(bracket: Bracket) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return each passage's switch and factor, and the sides at which to read the function.

    Those are the left and the right; then, with tied switches set one by one, around one of them.
    """
    left, right, dtype = bracket.left, bracket.right, bracket.chance.dtype
    # A level that leaps only follows an earlier switch.
    reach = 4 * resolution() * jnp.maximum(jnp.abs(left.slopes), jnp.abs(right.slopes))
    is_tied = bracket.flips & ~bracket.waves & (jnp.abs(right.levels - left.levels) <= reach)
    first = jnp.argmax(bracket.flips | bracket.waves)
    places = np.arange(len(is_tied))
    is_tied |= (places == first) & bracket.flips & ~bracket.waves
    sides = jnp.where(is_tied, jnp.where(left.levels > 0, 1, -1), 0).astype(np.int8)
    if len(places) == 1:
        return first[None], jnp.ones(1, dtype), jnp.stack([sides, -sides])
    count = jnp.sum(is_tied, dtype=np.int32)
    rank = jnp.minimum((bracket.choice * count).astype(np.int32), count - 1)
    other = jnp.argmax(jnp.cumsum(is_tied) > rank)
    factor = jnp.where(other == first, 0, count * (count > 1)).astype(dtype)
    mixed = [jnp.where(places < other + done, -sides, sides) for done in (0, 1)]
    factors = jnp.stack([jnp.ones((), dtype), factor, -factor])
    return jnp.stack([first, other, first]), factors, jnp.stack([sides, -sides, *mixed])


def _has_pole(node: Node, gap: jax.Array) -> jax.Array:
    """Say whether the height grows toward an edge ``gap`` away as a power or a log of the gap."""
    growth, size = node.rise * gap * jnp.sign(node.height), jnp.abs(node.height)
    return (growth > 0.05) & (growth > 100 * resolution() * size) & (growth < 4 * size)


def _linearised(function: Callable[[Any], jax.Array], moving: PyTree, args: PyTree) -> jax.Array:
    """Return the first-order change of a function that has a forward mode only."""
    restricted, free = restrict(function, args, jax.tree.leaves(moving))
    flat, unravel = ravel_pytree(free)
    return dot(jax.jacfwd(lambda x: restricted(unravel(x)))(lax.stop_gradient(flat)), flat)


def _explain(status: Status, facts: dict[str, Any]) -> str:
    return f"cannot give this derivative: {_REFUSALS[int(facts['fault'])]}."
