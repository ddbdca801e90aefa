"""Peaked integrands on the unit cube, with their integrals in closed form.

Each is written once for any array library, with the coordinates on the first axis.
"""

import math

import numpy as np
from scipy import special, stats


def _column(vector, x):
    return vector.reshape(-1, *[1] * (x.ndim - 1))


def _bumps(centres, width):
    def f(xp, x):
        return sum(xp.exp(-((x - _column(c, x)) ** 2).sum(0) / width**2) for c in centres)

    sides = special.erf(centres / width) + special.erf((1 - centres) / width)
    return f, np.prod(sides * width * math.sqrt(math.pi) / 2, 1).sum()


def gaussian(generator, dimension):
    return _bumps(generator.uniform(0.3, 0.7, (1, dimension)), 0.1)


def two_peaks(generator, dimension):
    """Peaks on the diagonal: a separable map spends all but 2 of 2**d parts on phantoms."""
    return _bumps(np.outer([1 / 3, 2 / 3], np.ones(dimension)), 0.1)


def lorentzian(generator, dimension):
    centre, width = generator.uniform(0.2, 0.8, dimension), 0.02

    def f(xp, x):
        return 1 / (1 + ((x - _column(centre, x)) / width) ** 2).prod(0)

    return f, np.prod(width * (np.arctan(centre / width) + np.arctan((1 - centre) / width)))


def cusp(generator, dimension):
    centre, rate = generator.uniform(0.2, 0.8, dimension), 20.0

    def f(xp, x):
        return xp.exp(-rate * abs(x - _column(centre, x)).sum(0))

    return f, np.prod((2 - np.exp(-rate * centre) - np.exp(-rate * (1 - centre))) / rate)


def correlated(generator, dimension):
    """A normal peak whose neighbouring coordinates have correlation 0.5, far from the faces."""
    sd, rho = 0.05, 0.5

    def f(xp, x):
        z = (x - 0.5) / sd
        return xp.exp(-(z[0] ** 2 + ((z[1:] - rho * z[:-1]) ** 2).sum(0) / (1 - rho**2)) / 2)

    return f, (2 * math.pi * sd**2) ** (dimension / 2) * (1 - rho**2) ** ((dimension - 1) / 2)


def shell(generator, dimension):
    """A normal peak, cut off where it holds nine tenths of its mass."""
    sd, radius = 0.08, stats.chi2.ppf(0.9, dimension)

    def f(xp, x):
        squares = ((x - 0.5) ** 2).sum(0) / sd**2
        return xp.where(squares < radius, xp.exp(-squares / 2), 0)

    return f, 0.9 * (2 * math.pi * sd**2) ** (dimension / 2)


PEAKS = {
    "gaussian": (gaussian, (4, 8, 16)),
    "lorentzian": (lorentzian, (4, 8, 16)),
    "cusp": (cusp, (4, 8, 16)),
    "correlated": (correlated, (4, 8, 16)),
    "cut off": (shell, (4, 8)),
    "two peaks": (two_peaks, (4, 8)),
}
