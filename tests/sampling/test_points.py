"""The points: their law, their structure, and what they depend on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.stats import qmc

import jaxint
from jaxint.sampling import sobol
from jaxint.sampling.points import Points, plan
from tests.support import KEY, keys


@given(st.integers(1, 2**44), st.sampled_from(["iid", "sobol", "auto"]))
def test_a_plan_takes_n_draws_or_barely_more(n, method):
    layout = plan(n, method, 3)
    assert n <= layout.draws < (1.07 * n if layout.is_sobol else n + 1)
    assert layout.counts.sum(dtype=object) == layout.draws
    assert layout.is_sobol == (method == "sobol" or (method == "auto" and n >= 1024))


def test_unscrambled_nets_are_scipys():
    numbers = sobol.directions(1200, 10)
    ours = sobol.words_at(jnp.asarray(numbers)[:, None], jnp.arange(1024, dtype=np.uint32)[None])
    theirs = qmc.Sobol(1200, scramble=False).random(1024) * 2**32
    ours = np.asarray(ours[:, 0]).T
    np.testing.assert_array_equal(ours[np.argsort(ours[:, 0])], theirs[np.argsort(theirs[:, 0])])


def test_late_direction_numbers_are_scipys():
    engine = qmc.Sobol(40, scramble=False, bits=32)
    point = engine.fast_forward(2**21 - 1).random(1)[0]  # its Gray code is 2**20
    numbers = sobol.directions(40, 21)
    np.testing.assert_array_equal(numbers[:, 20] ^ numbers[:, 20 % sobol.CYCLE_BITS], point * 2**32)


def test_scrambling_keeps_each_replicate_a_net():
    scrambled = Points.of(KEY, plan(16 * 256, "sobol", 1000), 1000).scrambled
    words = np.asarray(sobol.words_from(scrambled, np.uint32(0), 256))
    assert (np.sort(words >> 24) == np.arange(256)).all()
    assert len({tuple(cell) for cell in words[:2, 3].T >> 28}) == 256


@pytest.mark.parametrize("method", ["iid", "sobol"])
def test_a_point_depends_on_its_index_alone(method):
    points = Points.of(KEY, plan(2**14, method, 3), 3)
    whole = points.block(np.uint32(0), 1024).tails
    np.testing.assert_array_equal(points.block(np.uint32(640), 128).tails, whole[..., 640:768])
    longer = Points.of(KEY, plan(2**36, method, 5), 5)
    index = jnp.array([[5, 1000]], np.uint32)
    np.testing.assert_array_equal(longer.at(index).tails[:3, :16], whole[..., [5, 1000]])


def test_iid_points_are_uniform_and_uncorrelated():
    cube = jaxint.Uniform(np.zeros(4), 1)
    draws = [jaxint.sample(jax.random.key(seed), cube, 2**16, method="iid") for seed in (0, 1)]
    u = np.concatenate(draws, 1).astype(float)
    assert stats.kstest(u.ravel(), "uniform").pvalue > 1e-3
    lagged = np.concatenate([u, np.roll(u, 1, 0), np.roll(u, 16, 0)], 1)
    assert np.abs(np.corrcoef(lagged.T) - np.eye(24)).max() < 4.5 / 256
    cells = np.histogramdd(u[:, :3], 16, [(0, 1)] * 3)[0]
    assert 1e-3 < stats.chisquare(cells.ravel()).pvalue < 1 - 1e-3


def test_each_sobol_point_is_uniform():
    u = jax.vmap(lambda key: jaxint.sample(key, jaxint.Uniform(0, 1), 40, method="sobol"))(
        keys(4000)
    )
    assert all(stats.kstest(u[:, i], "uniform").pvalue > 1e-3 for i in (0, 39))


@pytest.mark.parametrize("n", [1001, 4096])
def test_sample_gives_the_points_that_monte_carlo_uses(n):
    dist = jaxint.Normal(0, 1)
    x, result = (
        np.asarray(jaxint.sample(KEY, dist, n), float),
        jaxint.monte_carlo(KEY, jnp.cos, dist, n),
    )
    assert x.shape == (n,)
    assert result.value == pytest.approx(np.cos(x).mean(), rel=1e-6)
    if n < 1024:
        assert result.error == pytest.approx(stats.sem(np.cos(x)), rel=1e-4)


def test_either_kind_of_key_gives_the_same_points():
    dist = jaxint.Normal(0, 1)
    typed, raw = (jaxint.sample(key, dist, 8) for key in (jax.random.key(7), jax.random.PRNGKey(7)))
    np.testing.assert_array_equal(typed, raw)
    assert len(set(jaxint.sample(jax.random.key(7, impl="rbg"), dist, 8).tolist())) == 8
