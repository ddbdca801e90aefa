"""Gamma, Beta and Student's t against SciPy and mpmath."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import stats

from jaxint.core.arrays import working_dtype
from jaxint.distributions.shaped import Beta, Gamma, StudentT

DTYPE = working_dtype()
INFO = np.finfo(DTYPE)
DOUBLE = np.float64 == DTYPE
TOLERANCE = 1e-10 if DOUBLE else 4e-6
SIZES = np.concatenate([2.0 ** -np.linspace(2, 65 if DOUBLE else 33, 24), [0.3, 0.45, 0.499]])
TAILS = np.concatenate([SIZES[np.argsort(SIZES)], -SIZES[np.argsort(-SIZES)]]).astype(DTYPE)
SHAPES = np.array([1e-3, 0.03, 0.5, 1, 2.5, 40, 1e4, 1e8], DTYPE)
A, B = (grid.ravel() for grid in np.meshgrid(SHAPES, SHAPES))


def exact(values):
    return np.asarray(values, np.float64)


@jax.jit
def both_ways(dist, tails):
    tails = jnp.broadcast_to(tails[:, None], (len(tails), dist.dimension))
    ways = dist, dist.prepared(10**6)
    return jnp.stack([jax.vmap(way.transform, (0, None))(tails, None) for way in ways])


@pytest.mark.parametrize(
    ("dist", "truth"),
    [
        # SciPy's Gamma tails lose digits from a shape of about 1e6.
        (Gamma(SHAPES[:-1], 2), stats.gamma(exact(SHAPES[:-1]), scale=0.5)),
        (Beta(A, B), stats.beta(exact(A), exact(B))),
        (StudentT(SHAPES[2:], 0, 2), stats.t(exact(SHAPES[2:]), 0, 2)),
    ],
    ids=["Gamma", "Beta", "StudentT"],
)
def test_quantiles_are_right_in_both_tails(dist, truth):
    tails = exact(TAILS)[:, None]
    for x in exact(both_ways(dist, TAILS)):
        assert np.all(x[1:] >= x[:-1])
        # The truth lies within the rounding of x, which came through its logarithm.
        size = abs(np.log(np.maximum(abs(x), INFO.tiny)))
        slack = (4 + size) * INFO.eps * abs(x) + 1e8 * INFO.tiny
        least = np.where(tails > 0, truth.cdf(x - slack), truth.sf(x + slack))
        most = np.where(tails > 0, truth.cdf(x + slack), truth.sf(x - slack))
        allowed = TOLERANCE * (1 - np.log(2 * abs(tails)) / 4)
        assert np.all(least <= abs(tails) * (1 + allowed))
        assert np.all(most >= abs(tails) * (1 - allowed))


def test_gamma_with_a_huge_shape_follows_wilson_and_hilferty():
    shapes = np.full(len(SHAPES) - 1, 1e8)
    z = -np.sign(TAILS) * stats.norm.isf(exact(abs(TAILS)))
    truth = 1e8 * (1 - 1 / 9e8 + z / 3e4) ** 3  # relative error about z**3 / (108 a**1.5)
    found = both_ways(Gamma(shapes, 2), TAILS)[..., 0]
    np.testing.assert_allclose(2 * found, [truth, truth], rtol=max(2e-11, 2 * INFO.eps))


def test_ends_and_underflow():
    ends = jax.jit(lambda dist, u: dist.from_uniform(u))
    assert ends(Gamma([2, 2, 1e-3]), np.array([0, 1, 0.2])).tolist() == [0, np.inf, 0]
    found = ends(Beta([2, 2, 1e-3, 1], [3, 3, 1, 1e-3]), np.array([0, 1, 0.2, 0.8]))
    assert found.tolist() == [0, 1 - INFO.epsneg, 0, 1 - INFO.epsneg]


def differences(function, theta, step):
    """Return five-point derivatives along each parameter, as the last axis."""
    columns = []
    for h in np.eye(len(theta))[:, :, None] * theta * step:
        near, far = (function(theta + k * h) - function(theta - k * h) for k in (1, 2))
        columns.append((8 * near - far) / (12 * h.sum(axis=0)))
    return np.stack(columns)


@pytest.mark.parametrize(
    ("make", "truth", "theta", "draws"),
    [
        (Gamma, stats.gamma, [[0.2, 1, 3, 200]], 1),
        (Gamma, stats.gamma, [[0.2, 1, 3, 200]], 10**6),
        (Beta, stats.beta, [[0.3, 2, 2, 50], [0.6, 3, 1e8, 300]], 1),
    ],
    ids=["Gamma", "Gamma table", "Beta"],
)
def test_first_and_second_derivatives_in_the_shapes(make, truth, theta, draws):
    theta, u = exact(theta), np.array([0.9, 0.5, 1e-4, 0.25])

    def gradient(theta):
        return jax.grad(lambda p: make(*p).prepared(draws).from_uniform(u).sum())(theta)

    direction = np.zeros_like(theta)
    direction[0] = 1
    first, second = jax.jit(lambda t, v: jax.jvp(gradient, (t,), (v,)))(theta, direction)

    def true_gradient(theta):
        return differences(lambda p: truth.ppf(u, *p), theta, 1e-3)

    np.testing.assert_allclose(first, true_gradient(theta), rtol=1e-8 if DOUBLE else 1e-4)
    true_second = differences(true_gradient, theta, 2e-3)[0]
    np.testing.assert_allclose(second, true_second, rtol=1e-5 if DOUBLE else 2e-3)


def test_student_derivatives_in_forward_mode():
    theta = exact([[3.0], [1.0], [2.0]])
    found = jax.jit(jax.jacfwd(lambda p: StudentT(*p).from_uniform(0.95)))(theta[:, 0])
    truth = differences(lambda p: stats.t.ppf(0.95, *p), theta, 1e-3)
    np.testing.assert_allclose(found, truth[:, 0], rtol=1e-8 if DOUBLE else 1e-5)


def gamma_log_density(x, a):
    return (a - 1) * mpmath.log(x) - x - mpmath.loggamma(a)


def beta_log_density(x, a, b):
    return (a - 1) * mpmath.log(x) + (b - 1) * mpmath.log1p(-x) - mpmath.log(mpmath.beta(a, b))


def student_log_density(x, df):
    return -(df + 1) / 2 * mpmath.log1p(x * x / df) - mpmath.log(df**0.5 * mpmath.beta(df / 2, 0.5))


@pytest.mark.parametrize(
    ("make", "truth", "parameters", "x"),
    [
        (Gamma, gamma_log_density, [SHAPES], SHAPES + np.sqrt(SHAPES)),
        (Beta, beta_log_density, [A, B], np.clip((A + A**0.5 / 2) / (A + B + 1), 0, 1 - 1e-7)),
        (StudentT, student_log_density, [SHAPES], [1e30, -1e12, 0, 1, 2, 3, -3, 4]),
    ],
    ids=["Gamma", "Beta", "StudentT"],
)
def test_densities_lose_no_digits_at_large_shapes(make, truth, parameters, x):
    x = np.asarray(x, DTYPE)
    log_prob = jax.value_and_grad(lambda x, *shapes: make(*shapes).log_prob(x))
    found, slope = exact(jax.jit(jax.vmap(log_prob))(x, *parameters))
    with mpmath.workdps(40):
        rows = zip(x.tolist(), *(p.tolist() for p in parameters), strict=True)
        expected = exact([truth(*map(mpmath.mpf, row)) for row in rows])
    rounding = INFO.eps * (abs(expected) + abs(slope * x))
    assert np.all(abs(found - expected) <= 200 * INFO.eps + 4 * rounding)


@pytest.mark.parametrize(
    ("dist", "truth", "x"),
    [
        (Gamma([0.5, 1, 3, 3, 1], 2), stats.gamma([0.5, 1, 3, 3, 1], scale=0.5), [0, 0, 0, -1, -1]),
        (
            Beta([1, 3, 3, 0.5, 3], [3, 1, 3, 1, 3]),
            stats.beta([1, 3, 3, 0.5, 3], [3, 1, 3, 1, 3]),
            [0, 1, 1, -1, 2],
        ),
        (StudentT([3, 3], 1, 2), stats.t([3, 3], 1, 2), [np.inf, 1]),
    ],
    ids=["Gamma", "Beta", "StudentT"],
)
def test_densities_at_and_beyond_the_ends(dist, truth, x):
    log_prob = jax.value_and_grad(lambda dist, x: dist.log_prob(x), argnums=(0, 1))
    found, gradients = jax.jit(jax.vmap(log_prob))(dist.broadcast(), np.asarray(x, DTYPE))
    np.testing.assert_allclose(found, truth.logpdf(x), rtol=1e-5)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


def test_one_draw_of_many_components_needs_little_memory():
    dist = Beta(np.linspace(0.1, 10, 100_000), 2)
    assert dist.prepared(10**6) is dist
    program = jax.jit(lambda dist, u: dist.from_uniform(u)).lower(dist, dist.a / 11).compile()
    assert program.memory_analysis().temp_size_in_bytes < 40 * dist.a.nbytes


@pytest.mark.parametrize(
    ("make", "parameters"),
    [(Gamma, (0,)), (Gamma, (1, -1)), (Beta, (1, np.nan)), (StudentT, (np.inf,))],
)
def test_invalid_parameters_are_refused(make, parameters):
    with pytest.raises(ValueError, match=f"jaxint: {make.__name__}'s"):
        make(*parameters)
