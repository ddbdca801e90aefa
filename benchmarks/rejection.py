"""``rejection`` against a ``vmap`` of a ``while_loop``, and against batched NumPy."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxint
from benchmarks.timing import fastest, race

HALF_LOG_2PI = math.log(2 * math.pi) / 2
LAWS = {"uniform": jaxint.Uniform, "normal": jaxint.Normal}
# Under vmap the rbg generators read the first lane's key alone, so such a loop may never end.
GENERATORS = ("threefry2x32", "philox4x32")


class Case(NamedTuple):
    """A log density of (array module, x), a standard proposal and a tight bound."""

    target: Callable
    law: str
    log_bound: float
    acceptance: float

    def log_chance(self, xp, x):
        """Return the log of the chance that a proposal is kept."""
        if self.law == "uniform":
            return self.target(xp, x) - self.log_bound
        return self.target(xp, x) + 0.5 * x * x + (HALF_LOG_2PI - self.log_bound)

    def ours(self, n, key):
        """Return jaxint's draws."""
        target, proposal = partial(self.target, jnp), LAWS[self.law](0.0, 1.0)
        return jaxint.rejection(key, target, proposal, n, log_bound=self.log_bound).samples


def _beta(power, xp, x):
    logs = xp.log(x) + xp.log1p(-x)
    return logs if power == 1 else power * logs


def _bell(centre, width, xp, x):
    return -0.5 / width**2 * xp.square(x - centre if centre else x)


def _tail(xp, x):
    return xp.where(x > 3.09, -0.5 * x * x, -xp.inf)


CASES = {
    "Beta(2, 2) from uniform": Case(partial(_beta, 1), "uniform", -math.log(4), 0.667),
    "normal from normal": Case(partial(_bell, 0, 0.7), "normal", HALF_LOG_2PI, 0.7),
    "Beta(79, 79) from uniform": Case(partial(_beta, 78), "uniform", -78 * math.log(4), 0.1),
    "narrow normal from normal": Case(partial(_bell, 0, 0.1), "normal", HALF_LOG_2PI, 0.1),
    "spike from uniform": Case(partial(_bell, 0.5, 4e-4), "uniform", 0.0, 0.001),
    "tail from normal": Case(_tail, "normal", HALF_LOG_2PI, 0.001),
}


def _is_cpu():
    return jax.default_backend() == "cpu"


def _one_by_hand(case, key):
    def propose(state):
        key, for_x, for_u = jax.random.split(state[0], 3)
        x = getattr(jax.random, case.law)(for_x)
        return key, x, jax.random.uniform(for_u) < jnp.exp(case.log_chance(jnp, x))

    return jax.lax.while_loop(lambda state: ~state[2], propose, (key, jnp.zeros(()), False))[1]


def _by_hand(case, n):
    """Return the usual sampler, with its best generator and number of lanes."""

    def draw(lanes, key):
        keys = jax.random.split(key, (n // lanes, lanes))
        return jax.lax.map(jax.vmap(partial(_one_by_hand, case)), keys).ravel()

    widths = {min(lanes, n) for lanes in ((1, 16, 1024) if _is_cpu() else (2**14, n))}
    options = {"xla_cpu_prefer_vector_width": 512} if _is_cpu() else {}
    samplers = [jax.jit(partial(draw, lanes), compiler_options=options) for lanes in widths]
    keys = [jax.random.key(0, impl=generator) for generator in GENERATORS]
    return fastest([partial(sampler, key) for sampler in samplers for key in keys])


def _numpy(case, n, dtype):
    """Return a batched sampler, with its best generator and batch size."""

    def run(bits, chunk):
        generator, (x, u) = np.random.Generator(bits(0)), np.empty((2, chunk), dtype)
        propose = generator.random if case.law == "uniform" else generator.standard_normal
        draws, filled = np.empty(n + chunk, dtype), 0
        with np.errstate(divide="ignore"):
            while filled < n:
                propose(dtype=dtype, out=x), generator.random(dtype=dtype, out=u)
                kept = x.compress(u < np.exp(case.log_chance(np, x)))
                draws[filled : filled + len(kept)] = kept
                filled += len(kept)
        return draws[:n]

    settings = itertools.product((np.random.PCG64, np.random.SFC64), (2**12, 2**14, 2**16))
    return fastest([partial(run, *setting) for setting in settings])


def _power_of_two(x):
    return 2 ** round(math.log2(x))


def rate(name, dtype):
    """Return one row of ``rates``."""
    jax.config.update("jax_enable_x64", dtype == "float64")
    case, key, scale = CASES[name], jax.random.key(0), 1 if _is_cpu() else 64
    n = _power_of_two(2**20 * case.acceptance**0.7)
    sizes = {"plain": n * scale, "jit": n * scale, "JAX": n * scale // 64, "NumPy": n}
    calls = {
        "plain": partial(case.ours, n * scale, key),
        "jit": partial(jax.jit(partial(case.ours, n * scale)), key),
        "JAX": _by_hand(case, sizes["JAX"]),
        "NumPy": _numpy(case, n, dtype),
    }
    millions = {way: sizes[way] / time / 1e6 for way, time in race(calls).items()}
    row = {"case": f"{name}, {dtype}", "acceptance": case.acceptance}
    row |= {f"{way} M/s": each for way, each in millions.items()}
    return row | {
        f"{way} / {peer}": millions[way] / millions[peer]
        for peer in ("JAX", "NumPy")
        for way in ("plain", "jit")
    }


def rates():
    """Rejection sampling under a given bound: millions of draws a second."""
    return [rate(name, dtype) for dtype in ("float32", "float64") for name in CASES]
