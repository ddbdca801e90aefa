"""Gradients of expectations, against hand-written JAX."""

import math
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxint
from benchmarks.timing import fastest, in_new_process, race

KEY = jax.random.key(0)
RUNS = 40


def _blocked(term, key, n, size):
    """The mean of ``term(key, size)`` over blocks, as a careful user would stream it."""
    if size >= n:
        return term(key, n)
    means = jax.lax.map(partial(term, size=size), jax.random.split(key, n // size))
    return jax.tree.map(lambda x: x.mean(0), means)


def _sizes(n):
    return [size for size in (2**12, 2**15) if size < n] + [n]


def _by_hand(f, n, dimension):
    """The fastest of jax.grad on all the draws at once, and on blocks of them."""

    def gradient(size, theta, key):
        def term(key, size):
            z = jax.random.normal(key, (size, dimension))
            return jax.grad(lambda t: jax.vmap(lambda z: f(t + z))(z).mean())(theta)

        return _blocked(term, key, n, size)

    compiled = [jax.jit(partial(gradient, size)) for size in _sizes(n)]
    return fastest([partial(each, _THETA[:dimension], KEY) for each in compiled]).func


def _ours(f, n, **options):
    def mean(theta, key):
        return jaxint.monte_carlo(key, f, jaxint.Normal(theta, 1.0), n, **options).value

    return jax.jit(jax.grad(mean))


def _squared_error(gradient, theta, truth):
    runs = np.array([gradient(theta, key) for key in jax.random.split(KEY, RUNS)], float)
    return np.mean((runs - truth) ** 2)


_THETA = jnp.linspace(0.3, 0.6, 20)


def _wave(x):
    return jnp.sin(jnp.sum(x) / math.sqrt(len(x)))


def smooth():
    """Gradient of E sin(sum(x) / sqrt(d)) in the mean of x, from 2**20 draws."""
    n, rows = 2**20, []
    for dimension in (1, 5, 20):
        theta, root = _THETA[:dimension], math.sqrt(dimension)
        truth = math.cos(np.sum(np.asarray(theta, float)) / root) * math.exp(-0.5) / root
        gradients = {
            "hand": _by_hand(_wave, n, dimension),
            "iid": _ours(_wave, n, method="iid"),
            "default": _ours(_wave, n),
        }
        times = race({name: partial(each, theta, KEY) for name, each in gradients.items()})
        errors = {name: _squared_error(each, theta, truth) for name, each in gradients.items()}
        cost = {name: times[name] * errors[name] for name in gradients}
        rows.append({
            "dimension": dimension,
            "hand-written ms": 1e3 * times["hand"],
            "iid ms": 1e3 * times["iid"],
            "iid speed-up": times["hand"] / times["iid"],
            "default efficiency": cost["hand"] / cost["default"],
        })  # fmt: skip
    return rows


def _basket(prices):
    return 1.0 * (jnp.mean(prices) > 100)


def _worst(prices):
    return 1.0 * jnp.all(prices > 90)


def _from_scores(payoff, z, spot):
    return payoff(spot * jnp.exp(0.03 + 0.2 * z))


def barrier(z, spot):
    """A call struck at 100, knocked out if the price is ever under 90 at the close of a day."""
    step = 1 / len(z)

    def day(state, z):
        price = state[0] * jnp.exp(0.03 * step + 0.2 * math.sqrt(step) * z)
        return (price, state[1] * (price > 90)), None

    (price, alive), _ = jax.lax.scan(day, (spot, 1.0), z)
    return alive * jnp.maximum(price - 100, 0)


def barrier_delta(days, spot=100.0):
    """The derivative of the barrier's mean, by stepping its value back on a fine grid."""
    drift, sd = 0.03 / days, 0.2 / math.sqrt(days)
    width = math.log(100 / 90) / math.ceil(math.log(100 / 90) / (sd / 24))
    x = math.log(90) + width * (np.arange(int(1.6 / width)) + 0.5)
    offsets = width * np.arange(-int(8 * sd / width), int(8 * sd / width) + 1)
    value = np.maximum(np.exp(x) - 100, 0)
    for _ in range(days - 1):
        value = np.correlate(value, width * stats.norm.pdf(offsets, drift, sd), "same")
    z = (x - math.log(spot) - drift) / sd
    return np.sum(value * width * stats.norm.pdf(z) * z) / (sd * sd * spot)


def _basket_delta(assets):
    """Condition on the differences between the assets, which leaves one normal."""
    z = stats.norm.ppf(stats.qmc.Sobol(assets, seed=0).random(2**18))
    rest = np.exp(0.03 + 0.2 * (z - z.mean(1, keepdims=True))).mean(1)
    return np.mean(stats.norm.pdf(np.log(rest), 0, 0.2 / math.sqrt(assets))) / 100


def _peers(f, dimension, n, score):
    """Yield a score function with a baseline, and central differences on common numbers."""

    def by_score(size, spot, key):
        def term(key, size):
            z = jax.random.normal(key, (size, dimension))
            y, s = jax.vmap(f, (0, None))(z, spot), jax.vmap(score, (0, None))(z, spot)
            return jnp.sum((y - y.mean()) * s) / (size - 1)

        return _blocked(term, key, n, size)

    def by_differences(size, step, spot, key):
        def term(key, size):
            z = jax.random.normal(key, (size, dimension))
            means = [jax.vmap(f, (0, None))(z, spot + h).mean() for h in (step, -step)]
            return (means[0] - means[1]) / (2 * step)

        return _blocked(term, key, n, size)

    def best(method, *settings):
        calls = [partial(jax.jit(partial(method, size)), *settings) for size in _sizes(n)]
        return fastest([partial(call.func, *settings, 100.0, KEY) for call in calls]).func

    differences = best(by_differences, 1.0)
    return best(by_score), [partial(differences, step) for step in (0.5, 1.0, 2.0, 4.0, 8.0)]


def _score(z, spot):
    return jnp.sum(z) / (0.2 * spot)


def _first_day_score(z, spot):
    return z[0] * math.sqrt(len(z)) / (0.2 * spot)


def _jump_cases():
    """Yield a name, f(z, spot), its dimension, score and delta, the draws and our estimate."""
    edge = (math.log(100 / 90) + 0.03) / 0.2

    def in_f(f, dimension, n, spot, key):
        dist = jaxint.Normal(np.zeros(dimension), 1.0)
        return jaxint.monte_carlo(key, f, dist, n, args=(spot,)).value

    def in_dist(payoff, dimension, n, spot, key):
        dist = jaxint.LogNormal(jnp.full(dimension, jnp.log(spot) + 0.03), 0.2)
        return jaxint.monte_carlo(key, payoff, dist, n).value

    for name, payoff, dimension, truth in (
        ("digital", _basket, 1, stats.norm.pdf(0.15) / 20),
        ("basket of 5", _basket, 5, _basket_delta(5)),
        ("worst of 3", _worst, 3, 3 * stats.norm.cdf(edge) ** 2 * stats.norm.pdf(edge) / 20),
    ):
        f, n = partial(_from_scores, payoff), 2**16
        case = f, dimension, _score, truth, n
        yield f"{name}, spot in dist", *case, partial(in_dist, payoff, dimension, n)
        yield f"{name}, spot in f", *case, partial(in_f, f, dimension, n)
    case = barrier, 252, _first_day_score, barrier_delta(252), 2**13
    yield "barrier, 252 days", *case, partial(in_f, barrier, 252, 2**13)


def jumps():
    """Delta of options with a jump: efficiency against the better hand-written estimator."""
    rows = []
    for name, f, dimension, score, truth, draws, mean in _jump_cases():
        by_score, steps = _peers(f, dimension, draws, score)
        errors = [_squared_error(each, 100.0, truth) for each in steps]
        gradients = {"score": by_score, "differences": steps[np.argmin(errors)]}
        gradients["ours"] = jax.jit(jax.grad(mean))
        times = race({n: partial(each, 100.0, KEY) for n, each in gradients.items()}, rounds=3)
        errors = {n: _squared_error(each, 100.0, truth) for n, each in gradients.items()}
        peer = min(("score", "differences"), key=lambda n: times[n] * errors[n])
        rows.append({
            "case": name,
            "better peer": peer,
            "its ms": 1e3 * times[peer],
            "its relative error": math.sqrt(errors[peer]) / truth,
            "ms": 1e3 * times["ours"],
            "relative error": math.sqrt(errors["ours"]) / truth,
            "efficiency": times[peer] * errors[peer] / (times["ours"] * errors["ours"]),
        })  # fmt: skip
    return rows


def autoencoder():
    """A training step of an importance-weighted autoencoder: 256 images of 784, 20 latents."""
    sizes = {"encoder": (784, 200, 40), "decoder": (20, 200, 784)}
    rng = np.random.default_rng(0)
    weights = {
        name: [
            (jnp.asarray(rng.normal(size=(a, b)) / a**0.5), jnp.zeros(b))
            for a, b in pairwise(widths)
        ]
        for name, widths in sizes.items()
    }
    images = jnp.asarray(rng.random((256, 784)) < 0.2, float)

    def network(layers, x):
        return jnp.tanh(x @ layers[0][0] + layers[0][1]) @ layers[1][0] + layers[1][1]

    def log_joint(z, weights, image):
        logits = network(weights["decoder"], z)
        return jnp.sum(image * logits - jax.nn.softplus(logits)) - jnp.sum(z * z) / 2

    def by_hand(n, weights, image, key):
        loc, log_scale = jnp.split(network(weights["encoder"], image), 2)
        e = jax.random.normal(key, (n, 20))
        logs = jax.vmap(log_joint, (0, None, None))(loc + jnp.exp(log_scale) * e, weights, image)
        return jax.nn.logsumexp(logs + jnp.sum(e * e, 1) / 2 + log_scale.sum()) - math.log(n)

    def ours(n, weights, image, key):
        loc, log_scale = jnp.split(network(weights["encoder"], image), 2)
        proposal = jaxint.Normal(loc, jnp.exp(log_scale))
        result = jaxint.importance(key, None, log_joint, proposal, n, args=(weights, image))
        return result.log_normalizer.value

    def step(bound, n):
        def loss(weights, key):
            keys = jax.random.split(key, len(images))
            return -jax.vmap(partial(bound, n, weights))(images, keys).mean()

        return partial(jax.jit(jax.value_and_grad(loss)), weights, KEY)

    rows = []
    for n in (8, 64):
        times = race({"hand": step(by_hand, n), "ours": step(ours, n)})
        rows.append({
            "draws": n,
            "hand-written ms": 1e3 * times["hand"],
            "ms": 1e3 * times["ours"],
            "time ratio": times["ours"] / times["hand"],
        })  # fmt: skip
    return rows


def lanes():
    """Gradient of the sum of 10,000 means of 64 draws each."""
    theta = jnp.linspace(0, 1, 10_000)

    def by_hand(t, key):
        return jnp.sin(t + jax.random.normal(key, (64,))).mean()

    def ours(t, key):
        return jaxint.monte_carlo(key, jnp.sin, jaxint.Normal(t, 1.0), 64).value

    def step(mean):
        total = lambda theta, key: jax.vmap(mean)(theta, jax.random.split(key, len(theta))).sum()  # noqa: E731
        return partial(jax.jit(jax.grad(total)), theta, KEY)

    times = race({"hand": step(by_hand), "ours": step(ours)})
    ratio = times["ours"] / times["hand"]
    return [
        {"hand-written ms": 1e3 * times["hand"], "ms": 1e3 * times["ours"], "time ratio": ratio}
    ]


def memory():
    """Peak memory of reverse mode, each in a new process."""
    rows = []
    for kind, draws in (("smooth", 10**8), ("jump", 10**8), ("wide", 10**6)):
        small, large = (in_new_process("gradient", kind, n) for n in (draws // 1000, draws))
        rows.append({
            "case": kind,
            "draws": draws,
            "MB at a thousandth of them": small["MB"],
            "MB more": large["MB"] - small["MB"],
            "seconds": large["seconds"],
        })  # fmt: skip
    return rows
