"""What many tests share."""

import contextlib
import math

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxint

KEY = jax.random.key(0)
EPS = float(np.finfo(jax.dtypes.canonicalize_dtype(float)).eps)
IS_DOUBLE = EPS < 1e-10
RTOL = 1e-8 if IS_DOUBLE else 1e-5  # the default of quad

# For what is slow to compile and does not hang on the precision.
in_double = pytest.mark.skipif(not IS_DOUBLE, reason="run in float64")
in_single = pytest.mark.skipif(IS_DOUBLE, reason="run in float32")


def keys(count):
    return jax.random.split(jax.random.key(1), count)


def assert_holds(estimate, truth, at_most=math.inf):
    """The estimate is ok, within five errors of the truth, and its error is of some use."""
    assert np.all(estimate.ok), estimate
    leaves = (jax.tree.leaves(tree) for tree in (estimate.value, estimate.error, truth))
    for value, error, exact in zip(*leaves, strict=True):
        assert np.all(np.abs(np.asarray(value) - exact) <= 5 * np.asarray(error)), (estimate, truth)
        assert np.all(error <= at_most), estimate


def assert_solves(model, widest=0.01):
    """``posterior`` gets a model's evidence and moments, with several keys."""
    truth = model.truth()
    for key in keys(3):
        post = jaxint.posterior(key, model.log_joint, model.init, support=model.support)
        assert_holds(post.log_evidence, truth.log_evidence, at_most=widest)
        assert_holds(post.mean, ravel_pytree(post.mean.value)[1](truth.mean))
        assert np.all(ravel_pytree(post.mean.error)[0] < 0.02 * truth.sd)
        np.testing.assert_allclose(ravel_pytree(post.sd)[0], truth.sd, rtol=0.05)


def coverage(estimates, truth):
    """Return whether each 95% interval holds the truth; one that is not ok counts as a miss."""
    low, high = estimates.interval(0.95)
    return np.ravel(np.isfinite(high) & (low <= truth) & (truth <= high))


@contextlib.contextmanager
def fails(words):
    """Expect jaxint's message, whether from Python or from compiled code."""
    kinds = jaxint.IntegrationError, jax.errors.JaxRuntimeError, ValueError
    with pytest.raises(kinds, match=f"jaxint: .*{words}"):
        yield


@contextlib.contextmanager
def compilations():
    """Collect the programs that XLA compiles."""
    seen = []

    def listener(event, duration, **details):
        if "backend_compile" in event:
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def assert_covers(estimate, truth, mass=0, rtol=RTOL):
    """An adaptive estimate is ok, and its error covers the truth and meets the tolerance."""
    assert np.all(estimate.ok), estimate
    leaves = (jax.tree.leaves(tree) for tree in (estimate.value, estimate.error, truth))
    for value, error, exact in zip(*leaves, strict=True):
        size = np.abs(exact)
        assert np.all(np.abs(np.asarray(value) - exact) <= error + 2 * EPS * size), (
            estimate,
            truth,
        )
        assert np.all(error <= 1.5 * np.maximum(rtol * size, 16 * EPS * 4 * mass)), estimate
