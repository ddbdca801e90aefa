"""``rejection``: the law of its draws, its bounds, its failures and its derivatives."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats as jst
from jax.scipy.special import gammaln
from scipy import integrate, optimize, stats

import jaxint
from jaxint import Normal, Status, Uniform, rejection
from tests.support import (
    KEY,
    assert_holds,
    compilations,
    coverage,
    fails,
    in_double,
    in_single,
    keys,
)

N = 5000
HALF_LOG_2PI = math.log(2 * math.pi) / 2
STANDARD = Normal(0.0, 1.0)


def on_the_line(x, p):
    """One program for many targets: two bells, a power, a cut and a region of NaN."""
    second = p["weight"] - 0.5 * ((x - p["far"]) / p["narrow"]) ** 2
    value = jnp.logaddexp(-0.5 * ((x - p["loc"]) / p["scale"]) ** 2, second)
    value += p["power"] * jnp.log1p(x * x) + jax.nn.log_sigmoid(p["skew"] * x) + math.log(2)
    value = jnp.where((x < p["nan_below"]) | (abs(x - p["nan_at"]) < 0.01), jnp.nan, value)
    return jnp.where(x > p["cut"], value, -jnp.inf)


def line(proposal=STANDARD, log_bound=None, throw=True, **changes):
    numbers = {"loc": 0.0, "scale": 1.0, "weight": -math.inf, "far": 0.0, "narrow": 1.0}
    numbers |= {"power": 0.0, "skew": 0.0, "cut": -math.inf}
    numbers |= {"nan_below": -math.inf, "nan_at": math.inf}
    args = (numbers | changes,)
    return rejection(KEY, on_the_line, proposal, N, args=args, log_bound=log_bound, throw=throw)


def beta(x, a, b):
    return jnp.where((x > 0) & (x < 1), (a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-x), -jnp.inf)


def assert_follows(samples, law):
    assert stats.kstest(np.asarray(samples, float), law.cdf).pvalue > 1e-3


def assert_tight(draws, log_bound):
    assert -0.02 < draws.log_bound - log_bound < 0.03


@pytest.mark.parametrize("scale", [1.0, 0.7, 0.1, 0.002])
@pytest.mark.parametrize("log_bound", [HALF_LOG_2PI, None])
def test_draws_follow_the_target_independently_at_the_rate_z_over_c(scale, log_bound):
    draws = line(scale=scale, log_bound=log_bound)
    x = np.asarray(draws.samples, float) / scale
    assert draws.ok
    assert x.shape == (N,)
    assert_follows(x, stats.norm)
    assert len(np.unique(x)) > (0.99 if scale > 0.01 else 0.9) * N
    for lag in (1, 2, 32):
        assert abs(np.corrcoef(x[lag:], x[:-lag])[0, 1]) < 4 / N**0.5
        assert abs(np.corrcoef(x[lag:] ** 2, x[:-lag] ** 2)[0, 1]) < 4 / N**0.5
    assert_tight(draws, HALF_LOG_2PI)
    rate = scale * math.exp(HALF_LOG_2PI - draws.log_bound)
    assert draws.acceptance == pytest.approx(rate, rel=4 * ((1.0001 - rate) / N) ** 0.5)
    assert_holds(draws.log_normalizer, math.log(scale) + HALF_LOG_2PI, 0.02)


def test_a_run_is_repeatable_and_compiles_nothing_new():
    first = line(scale=0.5)
    with compilations() as seen:
        again, other = line(scale=0.5), line(Normal(0.1, 2.0), scale=0.6)
    assert not seen
    np.testing.assert_array_equal(first.samples, again.samples)
    assert repr(other).startswith("5,000 draws by rejection: acceptance 0.")


def test_the_bound_is_found_at_an_edge_in_a_tail_and_at_infinity():
    draws = line(cut=3.09)
    assert_tight(draws, HALF_LOG_2PI)
    assert_follows(draws.samples, stats.truncnorm(3.09, np.inf))
    for skew in (1.0, 0.3, 0.05):
        assert_tight(line(skew=skew), HALF_LOG_2PI + math.log(2))
    draws = line(Normal(0.0, 2.0), weight=0.0, far=6.0, narrow=0.25)
    assert_tight(draws, HALF_LOG_2PI + math.log(2) + 36 / 2 / (4 - 0.25**2))
    assert np.mean(draws.samples > 4) == pytest.approx(0.2, abs=0.025)


def test_a_found_bound_is_raised_when_a_proposal_exceeds_it():
    width, height = 5e-5, math.log(200)
    draws = line(weight=height, far=0.7003, narrow=width)
    assert_tight(draws, HALF_LOG_2PI + math.log1p(200 * math.exp(0.7003**2 / 2)))
    assert np.mean(abs(draws.samples - 0.7003) < 4 * width) == pytest.approx(0.01, abs=0.005)


@pytest.mark.parametrize(
    "changes", [{"scale": 1.01}, {"loc": 0.1}, {"power": 0.1}, {"scale": 3.0, "cut": 0.0}]
)
def test_heavier_tails_than_the_proposal_raise(changes):
    with fails("no bound on the ratio"):
        line(**changes)


def test_an_exceeded_bound_raises_with_the_place_and_the_bound_needed():
    with fails(r"log_bound is 0\.9, but at \S+ it must be at least 0\.9189"):
        line(scale=0.5, log_bound=0.9)
    # One proposal in 10**12 goes there, but it holds a fifth of the target.
    with fails(r"but at 7\.\d* it must"):
        line(weight=0.0, far=7.0, narrow=0.25, log_bound=1.0)
    assert line(weight=-60.0, far=11.5, narrow=0.25, log_bound=1.0).ok


def test_a_mode_that_no_proposal_can_reach_raises():
    with fails(r"but at 30\d\.\d* it must"):
        line(weight=0.0, far=300.0, log_bound=1.0)
    with fails(r"accepted 0 .* at (29|30)\d\."):
        line(weight=0.0, far=300.0)


def test_hopeless_acceptance_raises_with_the_rate():
    with fails(r"accepted 0 of 1\d,\d+,\d+ proposals"):
        line(cut=7.0)
    with fails("acceptance rate of"):
        line(log_bound=20.0)


def test_nan_raises_unless_the_tail_has_died():
    wide = Normal(0.0, 10.0)
    assert_follows(line(wide, nan_below=-12.0).samples, stats.norm)
    for changes in ({"nan_below": -1.0}, {"nan_below": -12.0, "nan_at": 1.0}, {"loc": math.nan}):
        with fails("got nan from the log density"):
            line(wide, **changes)


@in_double
def test_ends_of_the_support():
    run = partial(rejection, KEY, beta, n=N)
    draws = run(Uniform(0.0, 1.0), args=(2.0, 5.0))
    assert_tight(draws, math.log(0.2 * 0.8**4))
    assert_follows(draws.samples, stats.beta(2, 5))
    assert_tight(run(Uniform(0.0, 1.0), args=(1.0, 40.0)), 0)
    for shapes in ((0.5, 0.5), (1.0, 0.8), (0.9, 2.0)):
        with fails("no bound on the ratio"):
            run(Uniform(0.0, 1.0), args=shapes)
    for proposal in (Uniform(0.0, 0.5), Uniform(1.0, 2.0)):
        with fails("outside the proposal's support"):
            run(proposal, args=(2.0, 5.0))


@in_single
def test_a_pole_that_rounding_blunts_is_still_a_pole():
    with fails("no bound on the ratio"):
        rejection(KEY, beta, Uniform(0.0, 1.0), 1, args=(1.0, 0.8))
    assert rejection(KEY, beta, Uniform(0.0, 1.0), 1, args=(2.0, 1.0)).samples.shape == (1,)


@in_single
def test_a_gaussian_under_its_own_laplace_fit_and_in_twenty_dimensions():
    generator = np.random.default_rng(0)
    axes = np.linalg.qr(generator.normal(size=(20, 20)))[0]
    precision = axes * np.r_[30, 5, np.full(18, 1.15)] @ axes.T
    mean = generator.normal(size=20) / 10

    def target(x):
        return -0.5 * (x - mean) @ precision @ (x - mean) - 100

    draws = rejection(KEY, target, Normal(np.zeros(20), 1.0), 200)
    peak = np.linalg.solve(precision - np.eye(20), precision @ mean)
    assert_tight(draws, target(peak) + peak @ peak / 2 + 20 * HALF_LOG_2PI)
    draws = rejection(KEY, target, jaxint.laplace(target, np.zeros(20)), 200)
    assert draws.acceptance > 0.96


@in_double
def test_a_heavy_tailed_laplace_fit_covers_what_the_fit_does_not():
    def target(p):
        return jst.gamma.logpdf(p["s"], 3.0) + jst.logistic.logpdf(p["m"] - 2)

    fit = jaxint.laplace(target, {"m": 0.0, "s": 1.0}, support={"s": (0, math.inf)})
    student = fit.heavy_tailed()
    law = stats.multivariate_t(np.asarray(fit.centre), np.asarray(fit.covariance), df=4)
    expected = law.logpdf([1.0, math.log(2)]) - math.log(2)
    assert jax.jit(student.log_prob)({"m": 1.0, "s": 2.0}) == pytest.approx(expected)
    draws = rejection(KEY, target, student, 500)
    assert_follows(draws.samples["s"], stats.gamma(3))
    assert_follows(draws.samples["m"], stats.logistic(2))
    assert_holds(draws.log_normalizer, 0.0)
    with pytest.raises(ValueError, match="df must be positive"):
        fit.heavy_tailed(-1)


@in_double
def test_rounding_error_in_a_dead_tail_is_not_a_peak():
    def target(t):
        """Student's t, and a difference that is zero but for rounding, which grows as exp(t)."""
        a = jnp.exp(t / 1000)
        return jst.t.logpdf(t, 3) + (gammaln(a + 1) - gammaln(a) - jnp.log(a))

    for log_bound in (None, 0.27):
        draws = rejection(KEY, target, jaxint.Cauchy(0.0, 1.0), 200, log_bound=log_bound)
        assert_tight(draws, math.log(3**1.5 / 4))


class Wide:
    """Another library's distribution: a key in, a draw out."""

    def sample(self, key):
        return 2 * jax.random.normal(key)

    def log_prob(self, x):
        return jst.norm.logpdf(x, 0.0, 2.0)


@in_single
def test_a_proposal_with_no_quantiles():
    draws = line(Wide(), weight=0.0, far=6.0, narrow=0.25)
    assert_tight(draws, HALF_LOG_2PI + math.log(2) + 36 / 2 / (4 - 0.25**2))
    assert_follows(line(Wide(), scale=0.5, nan_below=-4.0).samples, stats.norm(0, 0.5))
    with fails("got nan"):
        line(Wide(), scale=0.5, nan_below=-1.0)
    with fails("no bound on the ratio"):
        line(Wide(), scale=2.1)


@in_double
def test_mass_in_a_gap_between_components_raises():
    def run(start):
        halves = jaxint.Mixture([0.0, 0.0], Uniform([0.0, start], [0.5, 1.0]))
        return rejection(KEY, beta, halves, N, args=(2.0, 2.0), log_bound=-1.0)

    assert_follows(run(0.5).samples, stats.beta(2, 2))
    with fails(r"outside the proposal's support, as at 0\.5"):
        run(0.6)


@in_single
def test_a_longer_run_extends_a_shorter_one():
    def run(n):
        return rejection(KEY, Normal(0.0, 0.05), STANDARD, n, log_bound=3.0).samples

    np.testing.assert_allclose(run(30), run(N)[:30], rtol=1e-5)


@in_single
def test_discrete_draws_raise_or_are_marked_in_compiled_code():
    chances, even = np.array([0.1, 0.2, 0.7]), jaxint.Categorical(np.zeros(3))

    @jax.jit
    def run(log_bound):
        target = jaxint.Categorical(np.log(chances))
        return rejection(KEY, target, even, N, log_bound=log_bound).samples

    assert stats.chisquare(np.bincount(run(math.log(2.1))), N * chances).pvalue > 1e-3
    with fails("at 2 it must be at least 0.7419"):
        run(0.5).block_until_ready()


@in_double
def test_lanes_are_independent_and_a_bad_one_is_alone():
    def run(key, scale, spread, log_bound):
        target, proposal = (lambda x: -0.5 * (x / scale) ** 2), Normal(0.0, spread)
        return rejection(key, target, proposal, 50, log_bound=log_bound, throw=False)

    lanes = 400
    scale, spread, bound = np.full(lanes, 0.3), np.ones(lanes), np.ones(lanes)
    bound[1], spread[2], scale[3], bound[4], scale[5] = 0.5, -1, np.nan, np.inf, 0.001
    batched = jax.jit(jax.vmap(run))
    assert "callback" not in batched.lower(keys(lanes), scale, spread, bound).as_text()
    draws = batched(keys(lanes), scale, spread, bound)
    causes = Status.BOUND_EXCEEDED, Status.INVALID_PARAMETER, Status.NOT_FINITE
    assert draws.status.tolist() == [0, *causes, Status.INVALID_PARAMETER] + [0] * (lanes - 5)
    assert np.isnan(draws.samples[1:5]).all()
    assert "not ok in 4 of 400" in repr(draws)
    for lane in (0, 5):
        alone = run(keys(lanes)[lane], scale[lane], spread[lane], bound[lane])
        np.testing.assert_allclose(draws.samples[lane], alone.samples, rtol=1e-12)

    means = draws.expect(lambda x: x)
    np.testing.assert_array_equal(means.status[1:5], draws.status[1:5])
    np.testing.assert_allclose(means.value, np.mean(draws.samples, 1), atol=1e-12)
    truth = np.log(scale) + HALF_LOG_2PI
    assert 0.92 < coverage(draws.log_normalizer, truth)[5:].mean() < 0.98


def _bell(t, n=20_000, **options):
    """Normal(t, 0.5), with mass exp(t**2)."""

    def target(x):
        return jst.norm.logpdf(x, t, 0.5) + t**2

    return rejection(KEY, target, STANDARD, n, log_bound=1.5, **options)


@in_single
def test_expect_and_the_normaliser_have_their_true_derivatives():
    def answers(t):
        draws = jax.jit(_bell)(t)
        return draws.expect(lambda x: t * x * x).value, draws.log_normalizer.value

    values, slopes = jax.jit(lambda t: jax.jvp(answers, (t,), (1.0,)))(0.5)
    np.testing.assert_allclose(values, [0.25, 0.25], atol=0.02)
    np.testing.assert_allclose(slopes, [1.0, 1.0], atol=0.05)


@in_double
def test_what_has_no_right_derivative_refuses():
    for name in ("samples", "acceptance"):
        with fails(f"Draws.{name} has no gradient.*expect"):
            jax.eval_shape(jax.grad(lambda t, name=name: getattr(_bell(t), name).sum()), 0.5)
    with fails("two draws"):
        jax.eval_shape(jax.grad(lambda t: _bell(t, 1).expect(jnp.sin).value), 0.5)


@in_single
def test_the_normaliser_follows_a_moving_edge():
    def moving_edge(t):
        def target(x):
            return jnp.where(x > t, -x * x / 2, -jnp.inf)

        return rejection(KEY, target, STANDARD, 500, log_bound=1.0).log_normalizer.value

    hazard = stats.norm.pdf(0.5) / stats.norm.sf(0.5)
    assert jax.grad(moving_edge)(0.5) == pytest.approx(-hazard, 0.15)  # four errors of its mass


@in_double
def test_the_normal_prior_with_a_cauchy_likelihood():
    def log_joint(theta, data):
        return jst.norm.logpdf(theta, 0.0, 3.0) + jst.cauchy.logpdf(data, theta).sum()

    for data in ([1.2, 0.4, 2.9, -7.0, 1.6], [-5.0, -5.2, 0.3, 4.9, 5.1]):

        def likelihood(theta, data=data):
            return stats.cauchy.pdf(data, theta).prod()

        def moment(power):
            def f(theta):
                return theta**power * stats.norm.pdf(theta, 0, 3) * likelihood(theta)

            return integrate.quad(f, -30, 30, epsabs=0, points=(-5, 0, 5))[0]

        draws = rejection(KEY, log_joint, Normal(0.0, 3.0), N, args=(data,))
        assert_holds(draws.log_normalizer, math.log(moment(0)), 0.02)
        assert_holds(draws.expect(lambda theta: theta), moment(1) / moment(0), 0.1)
        tops = [optimize.minimize_scalar(lambda t: -likelihood(t), (x, x + 0.1)) for x in data]
        assert_tight(draws, math.log(-min(top.fun for top in tops)))


def test_bad_input_is_refused_at_once():
    for options in ({"log_bound": math.nan}, {"log_bound": [0, 1]}, {"min_acceptance": 0}):
        with pytest.raises(ValueError, match="jaxint: "):
            rejection(KEY, STANDARD, STANDARD, 10, **options)
    with pytest.raises(ValueError, match="past the limit"):
        rejection(KEY, STANDARD, STANDARD, 2**31)
    with pytest.raises(ValueError, match="one real number"):
        rejection(KEY, lambda x: x, Normal(np.zeros(2), 1.0), 10)
    with pytest.raises(TypeError, match="no density"):
        rejection(KEY, STANDARD, jax.random.normal, 10)
