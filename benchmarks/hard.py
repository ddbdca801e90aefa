"""``posterior`` on hard models, against tempered SMC, nested sampling and NUTS.

SMC and nested sampling work on the standard normals behind each prior, where no funnel remains.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxint
from benchmarks.bayes import nuts, our_means, trials, unconstrained, worst_means
from benchmarks.hard_models import HARD_MODELS
from benchmarks.timing import geometric_mean

RUNS = 24
WANTED = 0.01
CHAINS = {"walk": 64, "independent": 4, "Langevin": 32}  # states in each chain of waste-free SMC


def _size(model):
    return sum(map(np.size, model.init.values()))


def _move(kind, particles):
    """Return a BlackJAX kernel's ``init`` and ``step``, tuned to the particles."""
    import blackjax

    size, mean = particles.shape[1], particles.mean(0)
    root = jnp.linalg.cholesky(jnp.atleast_2d(jnp.cov(particles.T)))
    inverse, walks = jnp.linalg.inv(root), blackjax.mcmc.random_walk

    def step(key, state, density):
        def noise(key):
            return root @ jax.random.normal(key, (size,))

        def log_proposal(old, new):
            return -jnp.sum((inverse @ (new.position - mean)) ** 2) / 2

        if kind == "walk":
            move = lambda key, x: 2.38 / size**0.5 * noise(key)  # noqa: E731
            return walks.build_additive_step()(key, state, density, move)
        if kind == "independent":
            draw = lambda key: mean + noise(key)  # noqa: E731
            return walks.build_irmh()(key, state, density, draw, log_proposal)
        length = 1.2 / size ** (1 / 6)
        return blackjax.hmc.build_kernel()(key, state, density, length, root @ root.T, 1)

    return blackjax.hmc.init if kind == "Langevin" else walks.init, step


def _smc(model, kind, count):
    """Return the log evidence by BlackJAX's adaptive, tempered, waste-free SMC."""
    import blackjax
    from blackjax.smc import resampling, tempered, waste_free

    def temper(carry):
        key, state, total = carry
        key, own = jax.random.split(key)
        chosen = resampling.systematic(key, state.weights, min(count, 4096))
        init, step = _move(kind, state.particles[chosen])
        smc = blackjax.adaptive_tempered_smc(
            lambda z: -jnp.sum(z * z) / 2,
            lambda z: model.log_likelihood(model.from_normals(z)),
            step,
            init,
            {},
            resampling.systematic,
            0.5,
            num_mcmc_steps=None,
            update_strategy=waste_free.waste_free_smc(count, CHAINS[kind]),
        )
        state, info = smc.step(own, state)
        return jax.random.fold_in(key, 1), state, total + info.log_likelihood_increment

    def run(key):
        key, own = jax.random.split(key)
        first = key, tempered.init(jax.random.normal(own, (count, _size(model)))), jnp.zeros(())
        return lax.while_loop(lambda carry: carry[1].tempering_param < 1, temper, first)[2]

    return jax.jit(run)


def _nested(model):
    """Return the seconds of one compiled JAXNS run, and the variance that it reports."""
    from jaxns.core import NestedSampler
    from jaxns.model import Model
    from jaxns.priors import Prior
    from tensorflow_probability.substrates.jax import distributions

    def log_likelihood():
        z = Prior(distributions.Normal(jnp.zeros(_size(model)), 1.0), name="z").realise()
        return model.log_likelihood(model.from_normals(z))

    sampler = NestedSampler(Model(log_likelihood), root_allocation_degree=200)
    for _ in range(2):
        start = time.perf_counter()
        state = jax.block_until_ready(sampler.run(jax.random.key(0)))
        seconds = time.perf_counter() - start
    return seconds, float(state.to_result().log_Z_uncert) ** 2


def _our_evidence(model, n):
    @jax.jit
    def run(key):
        post = jaxint.posterior(
            key, model.log_joint, model.init, support=model.support, n=n, throw=False
        )
        return jnp.stack([post.log_evidence.value, post.log_evidence.error])

    return run


def evidence():
    """Milliseconds to a log evidence with a root mean square error of 0.01; float64, compiled."""
    jax.config.update("jax_enable_x64", True)
    rows = []
    for name, build in HARD_MODELS.items():
        model = build()
        truth = model.truth().log_evidence
        methods = {kind: _smc(model, kind, 16384) for kind in CHAINS}
        results = trials(methods | {"jaxint": _our_evidence(model, 4096)}, RUNS)
        seconds, found = results.pop("jaxint")
        rmse = np.mean((found[:, 0] - truth) ** 2) ** 0.5
        # The peers' times are scaled by their variances, either way, and their bias is forgiven.
        ours = 1e3 * seconds * np.maximum(rmse / WANTED, 1) ** 2
        costs = {kind: t * np.var(x, ddof=1) for kind, (t, x) in results.items()}
        kind = min(costs, key=costs.get)
        smc, nested = (1e3 * cost / WANTED**2 for cost in (costs[kind], np.prod(_nested(model))))
        row = {"case": name, "jaxint ms": ours, "jaxint rmse": rmse, "SMC ms": smc, "move": kind}
        rows.append(row | {"JAXNS ms": nested, "ratio": min(smc, nested) / ours})
    return [*rows, geometric_mean(rows, "ratio")]


def means():
    """The worst posterior mean, against NUTS on the model as written and non-centred; float64."""
    jax.config.update("jax_enable_x64", True)
    rows = []
    for name, build in HARD_MODELS.items():
        model = build()

        def whitened(z, model=model):
            return model.log_likelihood(model.from_normals(z)) - jnp.sum(z * z) / 2

        is_dense = _size(model) < 10
        methods = {
            "jaxint": our_means(model),
            "NUTS": nuts(*unconstrained(model), is_dense),
            "non-centred": nuts(whitened, model.from_normals, jnp.zeros(_size(model)), is_dense),
        }
        row, costs = worst_means(methods, model.truth(), RUNS)
        ratio = min(costs["NUTS"], costs["non-centred"]) / costs["jaxint"]
        rows.append({"case": name} | row | {"efficiency ratio": ratio})
    return [*rows, geometric_mean(rows, "efficiency ratio")]
