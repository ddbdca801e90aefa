"""Pathwise derivatives are right, and are refused where they would not be."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxint
from tests.support import KEY, fails, keys

N = 2**16
NORMAL = jaxint.Normal(0, 1)


def mean(f, dist=lambda t: NORMAL, n=N, **options):
    """Return the estimate as a function of the parameter."""
    return lambda t: jaxint.monte_carlo(KEY, f, dist(t), n, args=(t,), **options).value


@pytest.mark.parametrize("n", [4096, 2**19])
def test_every_mode_and_order_on_a_smooth_mean(n):
    def exact(p):
        return p[2] * jnp.sin(p[0]) * jnp.exp(-(p[1] ** 2) / 2)

    def estimated(p):
        return jaxint.monte_carlo(
            KEY, lambda x: p[2] * jnp.sin(x), jaxint.Normal(p[0], p[1]), n
        ).value

    p = jnp.array([0.7, 0.8, 2.0])
    for transform in (jax.grad, jax.jacfwd, jax.hessian):
        np.testing.assert_allclose(
            transform(estimated)(p), transform(exact)(p), atol=100 / n + 1e-5
        )


def test_gradients_under_vmap_and_scan():
    f, ts = mean(lambda x, t: jnp.exp(t * x), n=2**14), jnp.array([0.1, 0.5])
    exact = ts * jnp.exp(ts**2 / 2)
    np.testing.assert_allclose(jax.vmap(jax.grad(f))(ts), exact, atol=0.005)
    np.testing.assert_allclose(jax.grad(lambda ts: jax.vmap(f)(ts).sum())(ts), exact, atol=0.005)
    np.testing.assert_allclose(jax.grad(lambda ts: jax.lax.map(f, ts).sum())(ts), exact, atol=0.005)


@pytest.mark.parametrize(
    ("estimate", "t", "slope"),
    [
        (mean(lambda x, t: jnp.maximum(x - t, 0)), 0.5, -stats.norm.sf(0.5)),
        (mean(lambda x, t: jnp.where(x > t, x - t, 0)), 0.5, -stats.norm.sf(0.5)),
        (mean(lambda x, t: t * (x > 1)), 2.0, stats.norm.sf(1)),
        (mean(lambda x, t: jnp.where(t > 0, t * x**2, 5.0)), 0.5, 1.0),
        (mean(lambda x, t: x**2, lambda t: jaxint.Uniform(0, t)), 3.0, 2.0),
        (
            mean(lambda x, t: jnp.log(x), lambda t: jaxint.Gamma(t, 2)),
            2.5,
            special.polygamma(1, 2.5),
        ),
        (mean(lambda x, t: t * x, lambda t: jaxint.Bernoulli(0.3)), 1.0, 0.3),
        (mean(lambda x, t: t * x, log=True), 0.5, 0.5),
    ],
)
def test_continuous_integrands_are_not_refused(estimate, t, slope):
    assert jax.grad(estimate)(t) == pytest.approx(slope, abs=2e-3)


def _in_a_scan(x, t):
    return jax.lax.scan(lambda alive, step: (alive * (step < t), None), 1.0, jnp.cumsum(x))[0]


@pytest.mark.parametrize(
    ("estimate", "t", "words"),
    [
        (mean(lambda x, t: x > t), 3.5, "a jump"),
        (
            mean(lambda x, t: jnp.sin(x) + 0.05 * (x > 1), lambda t: jaxint.Normal(t, 1)),
            0.0,
            "a jump",
        ),
        (mean(lambda x, t: jnp.floor(x), jaxint.Exponential), 0.8, "a jump"),
        (mean(_in_a_scan, lambda t: jaxint.Normal(np.zeros(20), 1)), 2.0, "a jump"),
        (mean(lambda key, t: jax.random.bernoulli(key, t), lambda t: jaxint.Key()), 0.3, "a jump"),
        (mean(lambda x, t: jnp.mean(x + t > np.linspace(-2, 2, 300)), n=4096), 0.0, "a jump"),
        (mean(lambda x, t: jnp.round(t * jnp.exp(x / 5), 2), n=4096), 100.0, "a jump"),
        (mean(lambda x, t: 1e4 + x + (x > t)), 0.0, "a jump"),
        (mean(lambda x, t: jnp.log(-1 + 1j * (x + t)).imag), 0.0, "a jump"),
        (mean(lambda x, t: jnp.log(jnp.abs(x - t))), 1.0, "a pole"),
        (mean(lambda x, t: jnp.sqrt(jnp.maximum(x - t, 0))), 1.0, "nan derivative"),
        (mean(lambda x, t: x, jaxint.Poisson), 3.0, "Poisson's rate"),
        (jax.grad(mean(lambda x, t: jnp.maximum(x - t, 0))), 0.5, "a kink"),
    ],
)
def test_a_gradient_that_needs_another_estimator_raises(estimate, t, words):
    with fails(words):
        jax.grad(estimate)(t).item()


def test_a_refused_gradient_without_throw_is_nan_and_can_be_forced():
    value, slope = jax.value_and_grad(mean(lambda x, t: x > t, throw=False))(0.0)
    assert value == pytest.approx(0.5, abs=1e-3)
    assert np.isnan(slope)
    assert jax.grad(mean(lambda x, t: x > t, gradient="pathwise"))(0.0) == 0


def test_forward_mode_is_guarded_where_autodiff_sees_no_dependence():
    with fails("a jump"):
        jax.jvp(mean(lambda x, t: x > t), (0.0,), (1.0,))[1].item()
    assert np.isnan(jax.hessian(mean(lambda x, t: jnp.abs(x - t), throw=False))(0.0))


def test_small_noisy_steps_never_raise():
    def huber(x, t):
        return jnp.where(jnp.abs(x - t) < 1, (x - t) ** 2 / 2, jnp.abs(x - t) - 0.5)

    def slope(key, t):
        return jax.grad(lambda t: jaxint.monte_carlo(key, huber, NORMAL, 8, args=(t,)).value)(t)

    slopes = jax.jit(jax.vmap(slope))(keys(20_000), jnp.linspace(-3, 3, 20_000))
    assert slopes.mean() == pytest.approx(0, abs=0.01)


def test_importance_is_differentiable_where_dead_points_are_nan():
    def run(a):
        def target(x):
            return jnp.where(x > 0, (a - 1) * jnp.log(x) - x, -jnp.inf)

        result = jaxint.importance(KEY, lambda x: jnp.log(x), target, jaxint.Cauchy(4, 3), N)
        return jnp.stack([result.value, result.log_normalizer.value])

    np.testing.assert_allclose(jax.jacrev(run)(5.0), special.polygamma([1, 0], 5), atol=1e-3)


def test_weights_carry_the_gradient_across_a_jump_but_not_a_moving_support():
    def tail(t):
        return jaxint.importance(
            KEY, lambda x: x > 1, jaxint.Normal(t, 1), jaxint.Normal(0, 2), N
        ).value

    assert jax.grad(tail)(0.0) == pytest.approx(math.exp(-0.5) / math.sqrt(2 * math.pi), abs=1e-3)
    with fails("a jump"):
        jax.grad(
            lambda t: (
                jaxint.importance(KEY, jnp.sin, jaxint.Uniform(0, t), jaxint.Normal(0, 2), N).value
            )
        )(1.0).item()
