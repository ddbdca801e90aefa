"""Whole optimisations with optax, each against a closed form."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.stats import norm
from scipy import special, stats

import jaxint
from jaxint import Normal
from tests.support import keys


def minimised(loss, start, steps, rate):
    """Return the mean of the second half of Adam's iterates."""
    optimizer = optax.adam(optax.cosine_decay_schedule(rate, steps))

    def step(state, key):
        updates, memory = optimizer.update(jax.grad(loss)(state[0], key), state[1])
        return (optax.apply_updates(state[0], updates), memory), state[0]

    start = jnp.asarray(start, float)
    path = jax.jit(lambda: jax.lax.scan(step, (start, optimizer.init(start)), keys(steps))[1])()
    return np.mean(np.asarray(path[steps // 2 :], float), 0)


def test_empirical_bayes_by_the_gradient_of_the_evidence():
    data = np.random.default_rng(0).normal(0, 2, 20)

    def loss(log_scale, key):
        def log_evidence(key, y):
            def joint(mean):
                return norm.logpdf(mean, 0, jnp.exp(log_scale)) + norm.logpdf(y, mean)

            return jaxint.importance(key, None, joint, Normal(y, 1.5), 256).log_normalizer.value

        return -jax.vmap(log_evidence)(jax.random.split(key, len(data)), data).sum()

    scale = math.exp(minimised(loss, 0.0, 400, 0.05))
    assert scale == pytest.approx(math.sqrt(np.mean(data**2) - 1), 0.01)


def test_variational_inference_with_a_discrete_latent_variable():
    y, means = 0.8, jnp.array([-1.0, 0.0, 2.0])

    def loss(params, key):
        """Given the class, z is drawn round the midpoint of y and the class's mean."""
        logits, spread = params[:3], jnp.exp(params[3])

        def gain(draw):
            label, z = draw[0], (y + means[draw[0]]) / 2 + draw[1]
            joint = norm.logpdf(z, means[label]) + norm.logpdf(y, z)
            return joint - jax.nn.log_softmax(logits)[label] - norm.logpdf(draw[1], 0, spread)

        guide = jaxint.Categorical(logits), Normal(0, spread)
        return -jaxint.monte_carlo(key, gain, guide, 16).value

    params = minimised(loss, np.zeros(4), 4000, 0.03)
    exact = special.softmax(stats.norm.logpdf(y, means, math.sqrt(2)))
    np.testing.assert_allclose(special.softmax(params[:3]), exact, atol=0.01)
    assert math.exp(params[3]) == pytest.approx(math.sqrt(0.5), 0.02)


def test_a_digital_strike_is_calibrated_in_a_hundred_thousand_small_steps():
    def loss(strike, key):
        def price(key):
            return jaxint.monte_carlo(key, lambda x: x > strike, jaxint.LogNormal(0, 0.2), 4).value

        # With independent factors, the product of a miss and a slope has no bias.
        first, second = jax.random.split(key)
        return jax.lax.stop_gradient(price(first) - 0.3) * price(second)

    strike = minimised(loss, 1.0, 100_000, 0.001)
    assert strike == pytest.approx(math.exp(0.2 * stats.norm.isf(0.3)), abs=2e-3)


def test_a_design_maximises_the_expected_information_gain():
    def gain(design, key):
        """y is design * theta plus noise; the gain is log(1 + design**2) / 2."""

        def surprise(draw):
            theta, noise, key = draw
            y = design * theta + noise
            inner = jaxint.monte_carlo(
                key, lambda other: norm.logpdf(y, design * other), Normal(0, 1), 256, log=True
            )
            return norm.logpdf(noise) - inner.value

        return jaxint.monte_carlo(
            key, surprise, (Normal(0, 1), Normal(0, 1), jaxint.Key()), 64
        ).value

    design = minimised(lambda design, key: design**2 / 4 - gain(design, key), 0.4, 1000, 0.03)
    assert design == pytest.approx(1, abs=0.03)
