"""Families of integrals with closed forms. Each has two integrands and one random parameter."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special


class Integral(NamedTuple):
    """``f(xp, x, t)`` takes the array library first, so that every peer gets its own."""

    family: str
    name: str
    f: Callable
    low: float
    high: float
    span: tuple[float, float]  # of the parameter
    truth: Callable

    def parameters(self, count):
        return np.random.default_rng(0).uniform(*self.span, count)

    def slope(self, t):
        """The derivative of the truth, by a fourth-order difference."""
        h = 1e-4 * np.abs(t).min()
        near, far = (self.truth(t + k * h) - self.truth(t - k * h) for k in (1, 2))
        return (8 * near - far) / (12 * h)


INTEGRALS = [
    Integral(
        "smooth",
        "exp(-t x²)",
        lambda xp, x, t: xp.exp(-t * x * x),
        0,
        1,
        (0.5, 2),
        lambda t: np.sqrt(np.pi / t) / 2 * special.erf(np.sqrt(t)),
    ),
    Integral(
        "smooth",
        "log(1 + t x)",
        lambda xp, x, t: xp.log(1 + t * x),
        0,
        1,
        (0.5, 2),
        lambda t: (1 + 1 / t) * np.log1p(t) - 1,
    ),
    Integral(
        "peaked",
        "1 / (1e-4 + (x - t)²)",
        lambda xp, x, t: 1 / (1e-4 + (x - t) ** 2),
        0,
        1,
        (0.1, 0.4),
        lambda t: 100 * (np.arctan(100 * (1 - t)) + np.arctan(100 * t)),
    ),
    Integral(
        "peaked",
        "exp(-((x - 0.4) / t)²)",
        lambda xp, x, t: xp.exp(-(((x - 0.4) / t) ** 2)),
        0,
        1,
        (0.01, 0.03),
        lambda t: np.sqrt(np.pi) * t,
    ),
    Integral(
        "oscillating",
        "x sin(t x)",
        lambda xp, x, t: x * xp.sin(t * x),
        0,
        1,
        (50, 150),
        lambda t: np.sin(t) / t**2 - np.cos(t) / t,
    ),
    Integral(
        "oscillating",
        "exp(-x) cos(t x)",
        lambda xp, x, t: xp.exp(-x) * xp.cos(t * x),
        0,
        5,
        (5, 20),
        lambda t: (1 + np.exp(-5) * (t * np.sin(5 * t) - np.cos(5 * t))) / (1 + t * t),
    ),
    Integral("singular", "x^-t", lambda xp, x, t: x**-t, 0, 1, (0.1, 0.7), lambda t: 1 / (1 - t)),
    Integral(
        "singular",
        "log(x) exp(-t x)",
        lambda xp, x, t: xp.log(x) * xp.exp(-t * x),
        0,
        1,
        (0.5, 2),
        lambda t: -(np.euler_gamma + np.log(t) + special.exp1(t)) / t,
    ),
    Integral(
        "infinite",
        "exp(-(x - t)² / 2) x",
        lambda xp, x, t: xp.exp(-((x - t) ** 2) / 2) * x,
        -np.inf,
        np.inf,
        (0.5, 3),
        lambda t: np.sqrt(2 * np.pi) * t,
    ),
    Integral(
        "infinite",
        "x² exp(-t x)",
        lambda xp, x, t: x * x * xp.exp(-t * x),
        0,
        np.inf,
        (0.5, 3),
        lambda t: 2 / t**3,
    ),
]
