"""Simplexes, ordered vectors and covariance matrices as supports."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxint
from jaxint.distributions.parameters import space_of
from tests.support import EPS

LOWER = np.tril_indices(3)
# Each has a start, the elements that a density is over, and what its points must satisfy.
SUPPORTS = {
    "simplex": (np.full((2, 3), 1 / 3), np.s_[:, :2], lambda x: np.allclose(x.sum(1), 1)),
    "ordered": ([0, 1, 2], ..., lambda x: np.all(np.diff(x) > 0)),
    jaxint.Ordered(low=-1): ([0, 1, 2], ..., lambda x: np.all(np.diff(x, prepend=-1) > 0)),
    jaxint.Ordered(high=3): ([0, 1, 2], ..., lambda x: np.all(np.diff(x, append=3) > 0)),
    jaxint.Ordered(-1, 3): ([0, 1, 2], ..., lambda x: np.all(np.diff([-1, *x, 3]) > 0)),
    "covariance": (np.eye(3), LOWER, lambda x: np.linalg.eigvalsh(x)[0] > 0),
}


@pytest.mark.parametrize("support", SUPPORTS, ids=str)
def test_the_map_stays_inside_inverts_and_has_its_jacobian(support):
    start, free, holds = SUPPORTS[support]
    space = space_of(start, support)[0]
    z = np.random.default_rng(0).normal(size=space.size)

    @jax.jit
    def look(z):
        x, log_jacobian = space.constrain(z)
        jacobian = jax.jacfwd(lambda z: space.natural(z)[free].ravel())(z)
        return space.natural(z), log_jacobian, jacobian, *space.unconstrain(x)

    x, log_jacobian, jacobian, back, is_inside = look(z)
    assert holds(np.asarray(x))
    assert is_inside.all()
    np.testing.assert_allclose(back, z, atol=1000 * EPS)
    assert log_jacobian == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1000 * EPS)


@pytest.mark.parametrize(
    ("init", "support", "words"),
    [
        ([0.5, 0.7, -0.2], "simplex", "starts outside"),
        ([2, 1], "ordered", "starts outside"),
        ([[1, 2], [2, 1]], "covariance", "starts outside"),
        (np.ones((2, 3)), "covariance", "does not suit"),
        (1.0, "simplex", "does not suit"),
    ],
)
def test_a_bad_start_is_refused(init, support, words):
    with pytest.raises(ValueError, match=f"jaxint: .*{words}"):
        jaxint.laplace(jnp.sum, init, support=support)


def test_bad_ends_are_refused():
    with pytest.raises(ValueError, match="low below high"):
        jaxint.Ordered(math.inf, 0)
