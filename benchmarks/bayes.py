"""``posterior`` against NUTS."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxint
from benchmarks.models import MODELS
from benchmarks.timing import geometric_mean, in_new_process, seconds

RUNS = 40
WARM_UP, DRAWS = 1000, 5000


def _nuts(model):
    """Return the posterior mean by BlackJAX's NUTS, as a function of a key."""
    import blackjax

    def natural(z):
        return {name: jnp.exp(x) if name in model.support else x for name, x in z.items()}

    def log_density(z):
        return model.log_joint(natural(z)) + sum(z[name] for name in model.support)

    def run(key):
        warm_up, sampling = jax.random.split(key)
        start = {name: jnp.zeros(np.shape(x)) for name, x in model.init.items()}
        adaptation = blackjax.window_adaptation(
            blackjax.nuts,
            log_density,
            is_mass_matrix_diagonal=False,
            adaptation_info_fn=blackjax.adaptation.base.get_filter_adapt_info_fn(),
        )
        (state, parameters), _ = adaptation.run(warm_up, start, WARM_UP)
        kernel = blackjax.nuts(log_density, **parameters).step

        def step(state, key):
            state, _ = kernel(key, state)
            return state, ravel_pytree(natural(state.position))[0]

        return jax.lax.scan(step, state, jax.random.split(sampling, DRAWS))[1].mean(0)

    return jax.jit(run)


def _ours(model):
    def run(key):
        post = jaxint.posterior(key, model.log_joint, model.init, support=model.support)
        return ravel_pytree(post.mean.value)[0], post.mean.error

    compiled = jax.jit(run)
    return lambda key: compiled(key)[0]


def efficiency():
    """The worst posterior mean, in units of its sd, against BlackJAX's NUTS; float64, compiled."""
    jax.config.update("jax_enable_x64", True)
    keys, rows = list(jax.random.split(jax.random.key(0), RUNS)), []
    for name, build in MODELS.items():
        model = build()
        truth, methods = model.truth(), {"jaxint": _ours(model), "NUTS": _nuts(model)}
        times, means = ({method: [] for method in methods} for _ in range(2))
        for key in keys:
            for method, run in methods.items():
                kept = means[method]
                times[method].append(seconds(lambda: kept.append(run(key)) or kept[-1]))  # noqa: B023
        row, cost = {"case": name}, {}
        for method in methods:
            square = np.mean(((np.array(means[method]) - truth.mean) / truth.sd) ** 2, 0).max()
            time = np.median(times[method][1:])
            row |= {f"{method} ms": 1e3 * time, f"{method} rmse": square**0.5}
            cost[method] = time * square
        rows.append(row | {"efficiency ratio": cost["NUTS"] / cost["jaxint"]})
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
