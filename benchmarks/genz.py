"""Genz's six families on the unit cube, with their integrals in closed form."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from scipy import special

# The sum of each family's coefficients, which sets its difficulty.
DIFFICULTY = {
    "oscillatory": 9.0,
    "product peak": 7.25,
    "corner peak": 1.85,
    "gaussian": 7.03,
    "continuous": 20.4,
    "discontinuous": 4.3,
}


def genz(family, dimension, seed, xp=jnp):
    """Return an integrand with random coefficients, and its integral. NumPy's takes rows."""
    generator = np.random.default_rng(seed)
    c, w = generator.uniform(0.2, 1, dimension), generator.uniform(0.2, 0.8, dimension)
    c *= DIFFICULTY[family] / c.sum()

    def inner(x, weights):
        return jnp.sum(weights * x) if xp is jnp else x @ weights

    if family == "oscillatory":
        phase = 2 * math.pi * w[0]
        truth = math.cos(phase + c.sum() / 2) * np.prod(np.sin(c / 2) / (c / 2))
        return lambda x: xp.cos(phase + inner(x, c)), truth
    if family == "product peak":
        truth = np.prod(c * (np.arctan(c * (1 - w)) + np.arctan(c * w)))
        return lambda x: 1 / xp.prod(c**-2 + (x - w) ** 2, -1), truth
    if family == "corner peak":
        corners = np.array(list(itertools.product((0, 1), repeat=dimension)))
        total = math.fsum((-1.0) ** corners.sum(1) / (1 + corners @ c))
        truth = total / math.factorial(dimension) / c.prod()
        return lambda x: (1 + inner(x, c)) ** -(dimension + 1), truth
    if family == "gaussian":
        truth = np.prod(
            math.sqrt(math.pi) / (2 * c) * (special.erf(c * (1 - w)) + special.erf(c * w))
        )
        return lambda x: xp.exp(-inner((x - w) ** 2, c**2)), truth
    if family == "continuous":
        truth = np.prod((2 - np.exp(-c * w) - np.exp(-c * (1 - w))) / c)
        return lambda x: xp.exp(-inner(abs(x - w), c)), truth
    truth = np.prod(np.expm1(c * np.append(w[:2], np.ones(dimension - 2))) / c)
    return lambda x: xp.where(
        (x[..., 0] < w[0]) & (x[..., 1] < w[1]), xp.exp(inner(x, c)), 0
    ), truth
