"""``posterior`` against NUTS."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxint
from benchmarks.models import MODELS
from benchmarks.timing import geometric_mean, in_new_process

RUNS = 40
WARM_UP, DRAWS = 1000, 5000


def unconstrained(model):
    """Return a model's log density over free coordinates, their map to its own, and a start."""

    def natural(z):
        highs = {name: high for name, (_, high) in model.support.items()}
        return z | {
            name: jnp.exp(z[name]) if high == np.inf else high * jax.nn.sigmoid(z[name])
            for name, high in highs.items()
        }

    def log_density(z):
        logs = (
            z[name] - (0 if high == np.inf else 2 * jax.nn.softplus(z[name]))
            for name, (_, high) in model.support.items()
        )
        return model.log_joint(natural(z)) + sum(map(jnp.sum, logs))

    return log_density, natural, {name: jnp.zeros(np.shape(x)) for name, x in model.init.items()}


def nuts(log_density, natural, start, is_dense=True):
    """Return the posterior mean by BlackJAX's NUTS, as a function of a key."""
    import blackjax

    def run(key):
        warm_up, sampling = jax.random.split(key)
        adaptation = blackjax.window_adaptation(
            blackjax.nuts,
            log_density,
            is_mass_matrix_diagonal=not is_dense,
            adaptation_info_fn=blackjax.adaptation.base.get_filter_adapt_info_fn(),
        )
        (state, parameters), _ = adaptation.run(warm_up, start, WARM_UP)
        kernel = blackjax.nuts(log_density, **parameters).step

        def step(state, key):
            state, _ = kernel(key, state)
            return state, ravel_pytree(natural(state.position))[0]

        return jax.lax.scan(step, state, jax.random.split(sampling, DRAWS))[1].mean(0)

    return jax.jit(run)


def our_means(model):
    """Return the posterior mean by jaxint, as a function of a key; its error is computed too."""

    def run(key):
        post = jaxint.posterior(key, model.log_joint, model.init, support=model.support)
        return ravel_pytree(post.mean.value)[0], post.mean.error

    compiled = jax.jit(run)
    return lambda key: compiled(key)[0]


def trials(methods, runs):
    """Let functions of a key take turns. Returns each one's median time and its results."""
    times, results = ({name: [] for name in methods} for _ in range(2))
    for key in jax.random.split(jax.random.key(0), runs):
        for name, run in methods.items():
            start = time.perf_counter()
            results[name].append(np.asarray(run(key)))
            times[name].append(time.perf_counter() - start)
    return {name: (np.median(times[name][1:]), np.array(results[name])) for name in methods}


def worst_means(methods, truth, runs):
    """Return each method's time and error as cells of a row, and its time times squared error."""
    row, costs = {}, {}
    for name, (seconds, means) in trials(methods, runs).items():
        square = np.mean(((means - truth.mean) / truth.sd) ** 2, 0).max()
        row |= {f"{name} ms": 1e3 * seconds, f"{name} rmse": square**0.5}
        costs[name] = seconds * square
    return row, costs


def efficiency():
    """The worst posterior mean, in units of its sd, against BlackJAX's NUTS; float64, compiled."""
    jax.config.update("jax_enable_x64", True)
    rows = []
    for name, build in MODELS.items():
        model = build()
        methods = {"jaxint": our_means(model), "NUTS": nuts(*unconstrained(model))}
        row, costs = worst_means(methods, model.truth(), RUNS)
        rows.append({"case": name} | row | {"efficiency ratio": costs["NUTS"] / costs["jaxint"]})
    return [*rows, geometric_mean(rows, "efficiency ratio")]


def first_call():
    """A first call, compilation included, against NumPyro's NUTS with 1,000 + 1,000 steps."""
    rows = []
    for name in MODELS:
        pairs = [
            [in_new_process("first_call", name, x) for x in ("jaxint", "numpyro")] for _ in range(3)
        ]
        ours, theirs = np.median(pairs, 0)
        rows.append({"case": name, "jaxint s": ours, "NumPyro s": theirs, "share": ours / theirs})
    return [*rows, geometric_mean(rows, "share")]
