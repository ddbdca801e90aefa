"""``vegas`` against the package of that name, and runs to a tolerance against QMCPy."""

import itertools
import time
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxint
from benchmarks.genz import DIFFICULTY, genz
from benchmarks.peaks import PEAKS
from benchmarks.timing import geometric_mean

RTOL = 1e-4
# Training iterations, their share of the evaluations, and the damping alpha.
_VEGAS_SETTINGS = (10, 0.3, 0.5), (10, 0.3, 1.0), (16, 0.5, 1.0), (6, 0.2, 1.0)


def _trials(calls, runs):
    """Return each call's median time, and its results. The calls take turns, seed by seed."""
    times, values = {name: [] for name in calls}, {name: [] for name in calls}
    for seed, (name, call) in itertools.product(range(runs), calls.items()):
        start = time.perf_counter()
        values[name].append(call(seed))
        times[name].append(time.perf_counter() - start)
    return {name: (np.median(times[name]), np.array(values[name])) for name in calls}


def _their_vegas(f, dimension, n, setting, seed):
    """Train, then average two iterations of a frozen map, as the package's manual advises."""
    import gvar
    import vegas

    iterations, share, alpha = setting
    gvar.ranseed(seed + 1)
    integrator = vegas.Integrator([[0, 1]] * dimension)
    batch = vegas.rbatchintegrand(partial(f, np))
    integrator(batch, nitn=iterations, neval=n * share / iterations, alpha=alpha)
    return integrator(batch, nitn=2, neval=n * (1 - share) / 2, adapt=False).mean


def _our_vegas(f, dimension, n, seed):
    estimate = jaxint.vegas(jax.random.key(seed), partial(f, jnp), np.zeros(dimension), 1, n)
    return float(estimate.value), bool(estimate.ok)


def vegas_efficiency(n=10**6, runs=12):
    """Plain calls of ``vegas`` in float64, with training, against the best of four settings."""
    jax.config.update("jax_enable_x64", True)
    rows = []
    for name, (build, dimensions) in PEAKS.items():
        for dimension in dimensions:
            f, truth = build(np.random.default_rng(0), dimension)
            calls = {s: partial(_their_vegas, f, dimension, n, s) for s in _VEGAS_SETTINGS}
            results = _trials(calls | {"ours": partial(_our_vegas, f, dimension, n)}, runs)
            seconds, ours = results.pop("ours")
            square = np.mean((ours[:, 0] / truth - 1) ** 2)
            peers = [(t, np.mean((values / truth - 1) ** 2)) for t, values in results.values()]
            peer_seconds, peer_square = min(peers, key=np.prod)
            rows.append({
                "case": f"{name}, {dimension}",
                "jaxint ms": 1e3 * seconds,
                "jaxint rmse": square**0.5,
                "ok": ours[:, 1].mean(),
                "vegas ms": 1e3 * peer_seconds,
                "vegas rmse": peer_square**0.5,
                "efficiency ratio": peer_seconds * peer_square / (seconds * square),
            })  # fmt: skip
    # The map's pieces fit a Lorentzian all but exactly, which would swamp the mean.
    others = [row for row in rows if "lorentzian" not in row["case"]]
    mean = geometric_mean(others, "efficiency ratio")
    return [*rows, mean | {"case": "geometric mean, less lorentzian"}]


def _asian_call(dates, xp):
    """Return an Asian call's discounted payoff, from normals that drive principal components."""
    spot, strike, rate, volatility = 100.0, 100.0, 0.05, 0.3
    times = np.arange(1, dates + 1) / dates
    values, vectors = np.linalg.eigh(np.minimum.outer(times, times))
    loadings = volatility * (vectors * values**0.5)[:, ::-1].T.copy()
    drift = (rate - volatility**2 / 2) * times

    def payoff(z):
        average = spot * xp.exp(drift + z @ loadings).mean(-1)
        return np.exp(-rate) * xp.maximum(average - strike, 0)

    return payoff


def _qmcpy(rule, f, is_normal, dimension, seed):
    import qmcpy

    points, criterion = {
        "net": (qmcpy.DigitalNetB2, qmcpy.CubQMCNetG),
        "lattice": (qmcpy.Lattice, qmcpy.CubQMCLatticeG),
        "replicated": (
            partial(qmcpy.DigitalNetB2, replications=16),
            partial(qmcpy.CubQMCRepStudentT, alpha=0.05),
        ),
    }[rule]
    sampler = points(dimension, seed=seed + 1)
    measure = qmcpy.Gaussian(sampler) if is_normal else qmcpy.Uniform(sampler)
    with warnings.catch_warnings(action="ignore"):
        try:
            value, data = criterion(
                qmcpy.CustomFun(measure, f), abs_tol=0, rel_tol=RTOL
            ).integrate()
        except qmcpy.util.ParameterError:  # Its lattice has 2**20 points.
            return np.nan, np.nan
    return float(np.squeeze(value)), data.n_total


def _ours(run, seed):
    estimate = run(jax.random.key(seed))
    return float(estimate.value), int(estimate.evals)


def to_tolerance(runs=7):
    """Runs to rtol=1e-4 in float64, against the fastest of three QMCPy rules."""
    jax.config.update("jax_enable_x64", True)
    cases = {
        f"{family}, {d}": (genz(family, d, 0)[0], genz(family, d, 0, np)[0], False, d)
        for family, d in itertools.product(DIFFICULTY, (4, 8))
    } | {f"Asian call, {d}": (_asian_call(d, jnp), _asian_call(d, np), True, d) for d in (12, 52)}
    rows = []
    for name, (f, on_host, is_normal, dimension) in cases.items():
        dist = (jaxint.Normal if is_normal else jaxint.Uniform)(np.zeros(dimension), 1)
        peer = partial(_qmcpy, f=on_host, is_normal=is_normal, dimension=dimension)
        rules = {
            r: lambda s, r=r, peer=peer: peer(r, seed=s) for r in ("net", "lattice", "replicated")
        }
        first = {rule: t for rule, (t, x) in _trials(rules, 1).items() if np.isfinite(x).all()}
        best = min(first, key=first.get)
        run = partial(jaxint.monte_carlo, f=f, dist=dist, n=2**32, rtol=RTOL)
        calls = {"plain": partial(_ours, run), "jit": partial(_ours, jax.jit(run))}
        _trials(calls, 1)
        results = _trials(calls | {best: rules[best]}, runs)
        (seconds, ours), (jit_seconds, _), (peer_seconds, theirs) = results.values()
        rows.append({
            "case": name,
            "plain ms": 1e3 * seconds,
            "jit ms": 1e3 * jit_seconds,
            "points": np.median(ours[:, 1]),
            "QMCPy rule": best,
            "QMCPy ms": 1e3 * peer_seconds,
            "QMCPy points": np.median(theirs[:, 1]),
            "largest gap": np.max(np.abs(ours[:, 0] / theirs[:, 0] - 1)),
            "QMCPy / plain": peer_seconds / seconds,
            "QMCPy / jit": peer_seconds / jit_seconds,
        })  # fmt: skip
    return [*rows, geometric_mean(rows, "QMCPy / plain") | geometric_mean(rows, "QMCPy / jit")]
