"""Control variates. A pilot with points of its own fits the coefficients, so there is no bias."""

import math
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve

from jaxint.core.arrays import PyTree, dot, floats, is_traced
from jaxint.core.batching import in_chunks
from jaxint.core.closure import Closure, trace
from jaxint.core.compiling import Effort, compiled
from jaxint.distributions.joint import draw_shape
from jaxint.sampling.draws import collect
from jaxint.sampling.points import REPLICATES, Plan, Points
from jaxint.sampling.problem import Problem, Terms

MAX_CONTROLS = 1024
_PILOT = 1024  # the most draws of a pilot, for up to 32 controls
_WITNESSES = 6  # the fewest weighted draws that must carry a control's variance
_PURPOSE = 101


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Control:
    """The correction ``coefficients . (g(x) - centre)``, shaped as the result of ``f``."""

    g: Closure  # returns a vector
    mean: jax.Array
    centre: Any
    coefficients: PyTree  # for each leaf of the result of f, with the controls on a last axis

    def __call__(self, x: PyTree) -> PyTree:
        return self._combine(self.coefficients, self.g(x) - self.centre)

    def expected(self) -> tuple[PyTree, PyTree]:
        """Return the correction's mean, and how far the rounding of the means may shift it."""
        lost = np.finfo(self.mean.dtype).eps * jnp.abs(self.mean)
        rounding = self._combine(jax.tree.map(jnp.abs, self.coefficients), lost)
        return self._combine(self.coefficients, self.mean - self.centre), rounding

    @staticmethod
    def _combine(coefficients: PyTree, vector: jax.Array) -> PyTree:
        return jax.tree.map(
            lambda leaf: jnp.sum(leaf * jnp.broadcast_to(vector, leaf.shape), -1), coefficients
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Both:
    """``f`` and the controls, as the pilot evaluates them."""

    f: Closure
    g: Closure

    def __call__(self, x: PyTree) -> PyTree:
        return self.f(x), self.g(x)


def with_control(
    key: jax.Array, problem: Problem, plan: Plan, control: Any, args: tuple[Any, ...], most: int
) -> tuple[Problem, Plan]:
    """Fit a user's controls. Returns the controlled problem, and the plan less the pilot.

    Together they take at ``most`` so many evaluations.
    """
    if problem.f is None or problem.log:
        raise ValueError(
            "jaxint: a control is subtracted from the values of f, so it needs an f, and cannot go "
            "with log=True. Leave out one or the other."
        )
    g, mean = _read(control, draw_shape(problem.dist), args)
    pilot, plan = _split(plan, len(mean), most)
    if pilot is None:
        return problem, plan
    # Unless weights are normalised, a constant would carry them into regions where f is zero.
    centre = mean if problem.target is None or problem.is_ratio else np.zeros(len(mean), mean.dtype)
    coefficients = _fit(key, replace(problem, f=_Both(problem.f, g)), pilot, centre)
    return replace(problem, control=Control(g, mean, centre, coefficients)), plan


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2 and callable(value[0])


def _read(control: Any, point: PyTree, args: tuple[Any, ...]) -> tuple[Closure, Any]:
    """Return all the controls as one function to a vector, and their means."""
    pairs = [control] if _is_pair(control) else control
    if not (isinstance(pairs, tuple | list) and pairs and all(map(_is_pair, pairs))):
        raise TypeError(
            "jaxint: control must be a pair (g, mean_of_g) or a list of such pairs, but it is "
            f"{control!r}."
        )
    means: list[Any] = []

    def joined(x: PyTree, *args: Any) -> jax.Array:
        try:
            results = [g(x, *args) for g, _ in pairs]
        except TypeError as error:
            error.add_note("jaxint: a control is called as f is, as g(x, *args).")
            raise
        outputs.extend(jax.tree.map(jax.typeof, results))
        return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(results)])

    outputs: list[PyTree] = []
    g = trace(joined, point, args, "the control")
    if g.output.dtype.kind == "c" or not 0 < g.output.size <= MAX_CONTROLS:
        raise ValueError(
            f"jaxint: the controls must be 1 to {MAX_CONTROLS:,} real numbers, but they return "
            f"{g.output}. Keep the most useful, and split a complex one into its two parts."
        )
    for output, (_, mean) in zip(outputs, pairs, strict=True):
        means += _means(output, mean)
    if is_traced(means):
        return g, jnp.concatenate(means)
    if not np.isfinite(flat := np.concatenate(means)).all():
        raise ValueError(f"jaxint: the controls' means must be finite, but they are {flat}.")
    return g, flat


def _means(output: PyTree, mean: Any) -> list[Any]:
    """Return a flat mean for each leaf of a control. One number may stand for a whole array."""
    structure: Any = jax.tree.structure(output)
    shapes = [leaf.shape for leaf in jax.tree.leaves(output)]
    is_row = isinstance(mean, tuple | list) or getattr(mean, "shape", ()) != ()
    try:
        is_spread = is_row and isinstance(output, tuple | list)
        given = list(mean) if is_spread else structure.flatten_up_to(mean)
        arrays = [floats(each, "a control's mean") for each in given]
    except ValueError:
        arrays = []
    pairs = list(zip(arrays, shapes, strict=False))
    if len(arrays) != len(shapes) or any(array.shape not in ((), shape) for array, shape in pairs):
        raise ValueError(
            f"jaxint: a control returns {output}, but its mean is {mean!r}. Give the mean the same "
            "structure and shapes."
        )
    return [array.ravel() * np.ones(math.prod(shape), array.dtype) for array, shape in pairs]


def _split(plan: Plan, controls: int, most: int) -> tuple[Plan | None, Plan]:
    """Take a pilot's draws out of a plan. A plan of a few draws has none to spare."""
    size = max(plan.draws // REPLICATES, 2 * math.isqrt(controls * plan.draws))
    size = min(size, max(_PILOT, 32 * controls), plan.draws // 2)
    if size < controls + 3:
        return None, plan
    draws, replicates = plan.draws - size, min(plan.replicates, plan.draws - size)
    if plan.is_sobol:
        # Nets stay whole. The pilot comes on top if the rounding of n leaves room for it.
        room = max(most // plan.copies, plan.draws) - size
        replicates = min(plan.replicates, room // plan.length)
        draws = replicates * plan.length
    pilot = Plan(False, size, min(size, REPLICATES), is_paired=plan.is_paired)
    return pilot, replace(plan, draws=draws, replicates=replicates, spent=pilot.evals)


@compiled(effort=Effort.SOME)
def _fit(key: jax.Array, problem: Problem, pilot: Plan, centre: jax.Array) -> PyTree:
    problem = lax.stop_gradient(problem).prepared(pilot.draws)
    footprint = problem.footprint()
    return in_chunks(partial(_regress, footprint), footprint * pilot.evals)(
        key, problem, pilot, centre
    )


def _regress(
    footprint: int, key: jax.Array, problem: Problem, pilot: Plan, centre: jax.Array
) -> PyTree:
    """Regress the terms that ``f`` adds to the estimate on those that the controls add."""

    def screened(tails: jax.Array, key: jax.Array) -> Terms:
        return problem.screen(problem.terms(tails, key))[0]

    points = Points.of(key, pilot, problem.dist.dimension, _PURPOSE)
    terms = collect(screened, points, footprint, pilot.evals)
    blur = 256 * np.finfo(centre.dtype).eps * jnp.abs(terms.values[1]).mean(0)
    if pilot.is_paired:
        halves = [jax.tree.map(itemgetter(np.s_[row::2]), terms) for row in (0, 1)]
        terms = jax.vmap(problem.merged)(*halves)
    logs = jnp.zeros(pilot.draws, centre.dtype) if terms.log_weight is None else terms.log_weight
    weights = jax.nn.softmax(logs)[:, None]

    def centred(values: jax.Array) -> jax.Array:
        values = values.reshape(pilot.draws, -1)
        if problem.is_ratio or problem.target is None:
            return weights * (values - jnp.sum(weights * values, 0, keepdims=True))
        return weights * values - jnp.mean(weights * values, 0, keepdims=True)

    # A control that varies only by rounding would get a huge coefficient.
    controls = centred(terms.values[1] - centre[None])
    sizes = jnp.abs(controls).sum(0)
    scales = jnp.where(sizes > blur, 1 / sizes, 0)
    scales /= jnp.maximum(jnp.linalg.norm(controls * scales[None], axis=0), 1 / pilot.draws)
    if problem.target is not None:  # and one that rests on a few weights would only add their tail
        scales *= jnp.sum((controls * scales[None]) ** 4, 0) < 1 / _WITNESSES
    controls *= scales[None]
    ridge = 8 * len(centre) * np.finfo(centre.dtype).eps * jnp.eye(len(centre), dtype=centre.dtype)
    gram = dot(controls.T, controls) + ridge

    def coefficients(values: jax.Array) -> jax.Array:
        y = centred(values)
        unit = jnp.abs(y).max(0, keepdims=True)
        y /= unit
        fit = solve(gram.astype(y.dtype), dot(controls.T, y), assume_a="pos")
        # Shrink by the share of the fit that chance alone would give.
        explained = dot(controls, fit)
        chance = jnp.sum(jnp.abs(y - explained) ** 2, 0) * len(centre) / (len(y) - len(centre) - 1)
        kept = jnp.maximum(1 - chance / jnp.sum(jnp.abs(explained) ** 2, 0), 0)
        fit *= kept[None] * unit * scales[:, None]
        return jnp.where(jnp.isfinite(fit), fit, 0).T.reshape(*values.shape[1:], len(centre))

    return jax.tree.map(coefficients, terms.values[0])
