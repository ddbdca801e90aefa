"""Adaptive quadrature beside SciPy and quadax, in float64 at equal tolerances.

A peer's setting counts only if its answers are right to the tolerance.
"""

import itertools
import time
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import quadax
from scipy import integrate

import jaxint
from benchmarks.families import INTEGRALS
from benchmarks.genz import DIFFICULTY, genz
from benchmarks.timing import fastest, geometric_mean, in_new_process, race, seconds

RTOL, LANES = 1e-8, 10_000
RULES = (quadax.quadgk, 21), (quadax.quadgk, 61), (quadax.quadts, 61)


def ours(integral):
    f = partial(integral.f, jnp)
    return lambda t: jaxint.quad(f, integral.low, integral.high, args=(t,)).value


def theirs(integral, rule=quadax.quadgk, order=21):
    f, limits = partial(integral.f, jnp), np.array([integral.low, integral.high], float)
    options = {"epsabs": 0.0, "epsrel": RTOL, "order": order, "adjoint": quadax.LeibnizAdjoint()}
    return lambda t: rule(f, limits, (t,), **options)[0]


def _is_right(values, truth, rtol=RTOL):
    return bool(np.all(np.abs(np.asarray(values) - truth) <= rtol * np.abs(truth)))


def _in_chunks(function):
    """``lax.map`` over small ``vmap``s, which is faster than either alone."""
    return jax.jit(lambda ts: jax.lax.map(function, ts, batch_size=100))


def _scipy_calls(integral, ts):
    """SciPy's vectorised routines take every lane, and ``quad`` a hundredth of them."""
    f, limits = partial(integral.f, np), (integral.low, integral.high)

    def cubature():
        return integrate.cubature(
            lambda x: f(x, ts), *np.reshape(limits, (2, 1)), rtol=RTOL, max_subdivisions=100
        ).estimate

    def quad():
        return [integrate.quad(f, *limits, (t,), epsabs=0, epsrel=RTOL)[0] for t in ts[::100]]

    def tanhsinh():
        return integrate.tanhsinh(f, *limits, args=(ts,), rtol=RTOL).integral

    return {"quad": (quad, 100), "tanhsinh": (tanhsinh, 1), "cubature": (cubature, 1)}


def _compare(integral):
    ts = integral.parameters(LANES)
    lanes, truth = jnp.asarray(ts), integral.truth(ts)
    peers = {f"SciPy {name}": each for name, each in _scipy_calls(integral, ts).items()}
    rules = {f"quadax {rule.__name__} {n}": theirs(integral, rule, n) for rule, n in RULES}
    peers |= {name: (partial(_in_chunks(each), lanes), 1) for name, each in rules.items()}
    costs = {
        name: min(seconds(call), seconds(call)) * stride
        for name, (call, stride) in peers.items()
        if _is_right(call(), truth[::stride])
    }
    best, rule = min(costs, key=costs.get), min(rules, key=lambda name: costs.get(name, np.inf))

    value, slope = (jax.jit(jax.vmap(f)) for f in (ours(integral), jax.grad(ours(integral))))
    assert _is_right(value(lanes), truth)
    assert _is_right(slope(lanes), integral.slope(ts), 1e-4)
    batch = race(
        {
            "value": partial(value, lanes),
            "slope": partial(slope, lanes),
            "peer": peers[best][0],
            "peer slope": partial(_in_chunks(jax.grad(rules[rule])), lanes),
        },
        rounds=3,
    )
    mine, other = (partial(jax.jit(f), lanes[0]) for f in (ours(integral), rules[rule]))
    single = race({"jaxint": mine, "quadax": other}, rounds=200)
    return {
        "case": f"{integral.family}: {integral.name}",
        "µs each": batch["value"] / LANES * 1e6,
        "fastest peer": best,
        "speed-up": batch["peer"] * peers[best][1] / batch["value"],
        "gradient speed-up": batch["peer slope"] / batch["slope"],
        "gradient / value": batch["slope"] / batch["value"],
        "one call, µs": single["jaxint"] * 1e6,
        "one call speed-up": single["quadax"] / single["jaxint"],
    }


def batches():
    """10,000 integrals against the fastest peer; their gradients, and one call, against quadax."""
    with jax.enable_x64(), warnings.catch_warnings(action="ignore"):
        rows = [_compare(integral) for integral in INTEGRALS]
    means = {}
    for column in ("speed-up", "gradient speed-up", "gradient / value", "one call speed-up"):
        means |= geometric_mean(rows, column)
    return [*rows, means]


def cumulative():
    """Comoving distances at 2,000 redshifts, against quadax under vmap."""

    def inverse_rate(z, matter):
        return 1 / jnp.sqrt(matter * (1 + z) ** 3 + 1 - matter)

    def by_quadax(order, matter, zs):
        options = {"epsabs": 0.0, "epsrel": RTOL, "order": order}
        limits = jnp.stack([jnp.zeros_like(zs), zs], 1)
        return jax.vmap(lambda ab: quadax.quadgk(inverse_rate, ab, (matter,), **options)[0])(limits)

    def by_jaxint(matter, zs):
        return jaxint.cumulative_quad(inverse_rate, 0, zs, args=(matter,)).value

    rows, redshifts = [], np.random.default_rng(0).uniform(0.01, 2.3, 2000)
    with jax.enable_x64():
        peers = [jax.jit(partial(by_quadax, order)) for order in (15, 21, 31)]
        for case, zs in (("sorted", np.sort(redshifts)), ("shuffled", redshifts)):
            inputs = jnp.asarray(0.3), jnp.asarray(zs)
            mine = partial(jax.jit(by_jaxint), *inputs)
            peer = fastest([partial(each, *inputs) for each in peers])
            assert _is_right(mine(), np.asarray(peer()))
            times = race({"jaxint": mine, "quadax": peer}, rounds=50)
            micros = {f"{name}, µs": elapsed * 1e6 for name, elapsed in times.items()}
            rows.append({"case": case, **micros, "speed-up": times["quadax"] / times["jaxint"]})
    return rows


def first_calls():
    """Seconds for a first value and gradient, in a new process."""
    rows = []
    for index, how in [*((i, "plain") for i in range(0, len(INTEGRALS), 2)), (2, "jit")]:
        times = {lib: in_new_process("first_quad", index, lib, how) for lib in ("jaxint", "quadax")}
        case = f"{INTEGRALS[index].family}, {how}"
        rows.append({"case": case, **times, "share": times["jaxint"] / times["quadax"]})
    return rows


def _scipy_cubature(f, dimension, truth, limit):
    """Return the time of SciPy's faster rule that is right, or else of its first failure."""
    batched, box = jax.jit(jax.vmap(f)), (np.zeros(dimension), np.ones(dimension))

    def run(rule, steps):
        start = time.perf_counter()
        options = {"rule": rule, "rtol": 1e-6, "max_subdivisions": steps}
        found = integrate.cubature(lambda x: np.asarray(batched(x)), *box, **options)
        is_right = found.status == "converged" and _is_right(found.estimate, truth, 1e-6)
        return not is_right, time.perf_counter() - start

    def within_limit(rule):
        run(rule, 1)
        return run(rule, max(int(2 * limit / run(rule, 2)[1]), 1))

    return min(map(within_limit, ("genz-malik", "gk21")[: 1 + (dimension <= 4)]))


def cubatures():
    """Genz's families at rtol 1e-6, under jit. Where SciPy fails, the speed-up is a lower bound."""
    rows = []
    with jax.enable_x64():
        for family, dimension in itertools.product(DIFFICULTY, (2, 4, 6)):
            f, truth = genz(family, dimension, 0)
            plain = partial(jaxint.cubature, f, np.zeros(dimension))
            assert _is_right(plain(1).value, truth, 1e-6)
            jitted = jax.jit(lambda high, plain=plain: plain(high).value)
            times = race({"plain": partial(plain, 1), "jit": partial(jitted, 1.0)}, rounds=3)
            elapsed = times["jit"]
            has_failed, peer = _scipy_cubature(f, dimension, truth, limit=max(1, 10 * elapsed))
            rows.append(
                {
                    "case": f"{family}, {dimension}",
                    "plain call, ms": times["plain"] * 1e3,
                    "jit, ms": elapsed * 1e3,
                    "SciPy, ms": peer * 1e3,
                    "SciPy is right": "no" if has_failed else "yes",
                    "speed-up": peer / elapsed,
                }
            )
    return [*rows, geometric_mean(rows, "speed-up")]
