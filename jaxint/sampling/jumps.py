"""Refusing a pathwise derivative that would be wrong.

Differentiating under the integral sign misses a jump that moves with a parameter, and at second
order a kink. The jaxpr tells when there cannot be one. Otherwise a search decides, since a
``where`` whose branches meet is harmless: follow some draws as the parameters move, and zoom in on
the least smooth stretch until it proves smooth or too short to resolve.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxint.core.arrays import PyTree, working_dtype
from jaxint.core.batching import map_points
from jaxint.core.derivatives import restrict
from jaxint.core.failure import IntegrationError, Verdict, show, trust
from jaxint.core.status import Status, flag
from jaxint.core.structure import Trait, traits
from jaxint.distributions.base import Distribution
from jaxint.sampling.points import spare_points
from jaxint.sampling.problem import Problem

if TYPE_CHECKING:
    from jaxint.sampling.gradients import Run

_CELLS = 8
_PEERS = 6
# How far each trial moves a parameter: a share of its size, plus an absolute amount.
_TRIALS = ((0.9, 0.0), (0.03, 0.0), (0.0, 3.0), (0.0, 0.03))


def inspect_steps(caller: str, throw: bool, dist: Distribution, moving: list[bool]) -> jax.Array:
    """Refuse to differentiate in a parameter that moves the draws by steps."""
    marked = jax.tree.unflatten(jax.tree.structure(dist), moving)
    names = [name for name, marks in marked.stepped_parameters() if any(jax.tree.leaves(marks))]
    if names and throw:
        raise IntegrationError(
            f"jaxint: {caller} cannot differentiate with respect to {names[0]}: it moves the draws "
            "by steps, so the pathwise gradient would be a wrong zero. Use importance, with this "
            "distribution as the target and jax.lax.stop_gradient of it as the proposal."
        )
    return jnp.float32(jnp.nan if names else 1)


def inspect_run(throw: bool, run: "Run", moving: list[bool], order: int) -> jax.Array:
    """Return one if the pathwise derivative of this order is right; else raise, or return NaN."""
    problem = run.problem
    marks = jax.tree.unflatten(jax.tree.structure(run), moving).problem
    moving = jax.tree.leaves(marks)
    factor = inspect_steps(problem.caller, throw, problem.dist, jax.tree.leaves(marks.dist))

    def terms(problem: Problem) -> PyTree:
        return problem.terms(*problem.example())

    harmful = Trait.JUMPS if order == 1 else Trait.JUMPS | Trait.KINKS
    if not any(trait & harmful for trait in traits(terms, (problem,), moving)):
        return factor
    found, point = _search(run, moving, order)
    facts = {"point": problem.dist.to_show(point), "order": np.int32(order)}
    verdict = Verdict(flag(found, Status.NO_GRADIENT), facts, problem.caller, _explain)
    return factor * trust(verdict, throw)


def _search(run: "Run", moving: list[bool], order: int) -> tuple[jax.Array, PyTree]:
    problem, dtype = run.problem, working_dtype()
    count = min(max(run.plan.draws // 256, 2), 64) * 8
    tails, keys = spare_points(run.key, count * len(_TRIALS), problem.dist.dimension)
    # Every fourth draw goes further out, to meet the edges of rare events.
    power = np.where(np.arange(len(tails)) % 4, 1, 2).astype(dtype)[:, None]
    tails = jnp.copysign(0.5 * (2 * jnp.abs(tails)) ** power, tails)
    footprint = problem.footprint() * (_CELLS + 3)
    zooms = 4 if dtype == np.float32 else 8
    logs = jax.tree.leaves(run.answer if problem.log else run.answer.log_normalizer)
    log_size = sum(jnp.abs(leaf).max() for leaf in logs)
    noise = np.finfo(dtype).eps * (4096 + 32 * log_size)

    def trial(inputs: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, PyTree]:
        reach, tails, keys = inputs
        path = _path(run, moving, reach, order)

        def roughness(low: Any, width: Any, tails: jax.Array, key: jax.Array) -> Any:
            grid = low + width / _CELLS * jnp.arange(-1, _CELLS + 2, dtype=dtype)
            heights = jax.vmap(path, (0, None, None))(grid, tails, key)
            steps = jnp.diff(heights)
            rough = jnp.abs(steps[1:-1] - (steps[:-2] + steps[2:]) / 2)
            floor = noise * (1 + jnp.nanmax(jnp.abs(heights)) + jnp.nanmin(jnp.abs(steps)) / width)
            return jnp.where(jnp.isfinite(rough + floor), rough, 0), jnp.nan_to_num(floor, nan=1.0)

        rough, floor = map_points(
            lambda *point: roughness(-1.0, 2.0, *point), footprint, tails, keys
        )
        sharpness = rough.max(1) / (rough.min(1) + floor)
        _, peers = lax.top_k(sharpness.astype(np.float32), _PEERS)

        def zoom(interval: tuple[jax.Array, jax.Array], _: None) -> Any:
            low, width = interval
            rough, floor = jax.vmap(roughness, (None, None, 0, 0))(
                low, width, tails[peers], keys[peers]
            )
            narrower = low + width / _CELLS * jnp.argmax(rough[0]), width / _CELLS
            return narrower, (rough.max(1), floor)

        whole = jnp.array(-1.0, dtype), jnp.array(2.0, dtype)
        _, (sizes, floors) = lax.scan(zoom, whole, length=zooms)
        persists = (sizes[-1] > floors[-1]) & (sizes[-1] > 0.5 * sizes[-3])
        # A jump that other draws share at the very same place belongs to the parameter alone.
        is_jump = persists[0] & (persists[1:].sum() < 2)
        return is_jump, problem.dist.transform(tails[peers[0]], keys[peers[0]])

    shape = len(_TRIALS), count
    trials = np.array(_TRIALS, dtype), tails.reshape(*shape, tails.shape[1]), keys.reshape(shape)
    found, where = lax.map(trial, trials)
    return found.any(), jax.tree.map(lambda leaf: leaf[jnp.argmax(found)], where)


def _path(run: "Run", moving: list[bool], reach: jax.Array, order: int) -> Callable[..., jax.Array]:
    """Return a draw's influence, as one number, along a line through the parameters.

    For a second derivative it returns the slope along that line, and so on.
    """
    rebuilt, free = restrict(lambda problem: problem, run.problem, moving)
    generator = np.random.default_rng(0)

    def scattered(leaf: Any) -> np.ndarray:
        """Uneven factors, so that no two effects cancel."""
        sizes = generator.uniform(0.6, 1, leaf.shape) * generator.choice([-1, 1], leaf.shape)
        return sizes.astype(working_dtype())

    directions = [scattered(leaf) * (reach[0] * jnp.abs(leaf) + reach[1]) for leaf in free]
    blend = jax.tree.map(lambda s: scattered(s) / jnp.where(s > 0, s, 1), run.scale)

    def height(along: jax.Array, tails: jax.Array, key: jax.Array) -> jax.Array:
        moved = [
            (x + along * step).astype(x.dtype) for x, step in zip(free, directions, strict=True)
        ]
        problem = rebuilt(moved)
        terms, _, faulty = problem.screen(problem.terms(tails, key))
        shares = jax.tree.map(jnp.multiply, problem.influence(terms, run.answer), blend)
        total = sum(jnp.sum(leaf.real + leaf.imag) for leaf in jax.tree.leaves(shares))
        for is_broken in problem.broken_requirements().values():
            faulty |= is_broken
        return total * jnp.where(faulty, jnp.nan, 1)

    for _ in range(order - 1):
        height = jax.grad(height)
    return height


def _explain(status: Status, facts: dict[str, Any]) -> str:
    what = "a jump" if facts["order"] == 1 else "a kink"
    return (
        f"cannot give this derivative, of order {facts['order']}: the integrand has {what} that "
        f"moves with the parameter, as for the draw {show(facts['point'])}, and the pathwise "
        "derivative misses it. Smooth it, say with jax.nn.sigmoid or softplus. If only the "
        "distribution has the parameter, and its support stays put, use importance with it as the "
        "target and jax.lax.stop_gradient of it as the proposal."
    )
