"""The weights of equally spaced rules, and of their error estimates, from exact rationals.

Lengths are in steps, the distance between two nodes.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

MAX_DEGREE = 20


def _weights_for(nodes: Sequence[Fraction], moments: Sequence[Fraction]) -> list[Fraction]:
    """Return the weights at ``nodes`` that take each power ``x**m`` to ``moments[m]``."""
    weights = []
    for node in nodes:
        lagrange = [Fraction(1)]
        for other in nodes:
            if other != node:
                pairs = zip([Fraction(0), *lagrange], [*lagrange, Fraction(0)], strict=True)
                lagrange = [(raised - other * kept) / (node - other) for raised, kept in pairs]
        weights.append(sum((c * m for c, m in zip(lagrange, moments, strict=True)), Fraction(0)))
    return weights


@functools.cache
def newton_cotes_weights(degree: int) -> tuple[Fraction, ...]:
    """Return the weights of the closed rule on ``0, 1, ..., degree``."""
    powers = range(degree + 1)
    moments = [Fraction(degree ** (m + 1), m + 1) for m in powers]
    return tuple(_weights_for([Fraction(i) for i in powers], moments))


@functools.cache
def bernoulli(m: int, x: Fraction) -> Fraction:
    """Return the Bernoulli polynomial of degree ``m`` at ``x``."""
    lower = sum((math.comb(m + 1, j) * bernoulli(j, x) for j in range(m)), Fraction(0))
    return x**m - lower / (m + 1)


def difference(order: int) -> np.ndarray:
    """Return the coefficients of a finite difference, scaled so that their sizes sum to one."""
    return np.array([(-1) ** i * math.comb(order, i) / 2**order for i in range(order + 1)])


@dataclass(frozen=True)
class Rule:
    """One panel: a closed rule of ``degree`` steps, or one node at ``offset`` in a single step."""

    name: str
    degree: int = 1
    offset: Fraction | None = None

    @property
    def is_closed(self) -> bool:
        """Whether neighbouring panels share a node."""
        return self.offset is None

    @property
    def panel(self) -> list[tuple[Fraction, Fraction]]:
        """The place and weight of each node of a panel."""
        if self.offset is not None:
            return [(self.offset, Fraction(1))]
        return [(Fraction(i), w) for i, w in enumerate(newton_cotes_weights(self.degree))]

    @property
    def pattern(self) -> np.ndarray:
        """The weights that repeat along the range. A closed rule has half the first at its ends."""
        weights = np.array([float(weight) for _, weight in self.panel[: self.degree]])
        weights[0] *= 1 + self.is_closed
        return weights

    @property
    def order(self) -> int:
        """The order of the differences that judge the rule: beyond its own, and at least 8."""
        return max(8, self.degree // 2 * 2 + 4)

    @property
    def jump_error(self) -> float:
        """The largest error that a unit jump can cause."""
        places, weights = np.array(self.panel, float).T
        passed = np.cumsum(weights)
        return float(max(abs(passed - places).max(), abs(passed - weights - places).max()))

    def size(self, panels: int) -> int:
        """Count the nodes of this many panels."""
        return panels * self.degree + self.is_closed


@functools.cache
def end_error(rule: Rule, order: int, is_upper: bool) -> np.ndarray:
    """Return weights for the ``order + 1`` nodes nearest an end, the nearest first.

    They give that end's terms of the Euler-Maclaurin series for the rule's error.
    """
    degree = rule.degree
    panel = [(degree - place if is_upper else place, weight) for place, weight in rule.panel]
    moments = [
        -sum(w * bernoulli(m + 1, place / degree) for place, w in panel)
        * Fraction(degree**m, m + 1)
        for m in range(order)
    ]
    first = min(place for place, _ in panel)
    return np.array([*_weights_for([first + i for i in range(order)], moments), 0], float)


@functools.cache
def roughness_factor(rule: Rule, order: int) -> float:
    """Return the multiple of the summed sizes of ``difference(order)`` that bounds an error.

    It is enough for a jump, and for a wave that keeps step with the pattern of the weights.
    """
    harmonics = abs(np.fft.fft(rule.pattern))[1:] / rule.degree
    responses = np.sin(np.pi * np.arange(1, rule.degree) / rule.degree) ** order
    return 4 * max(rule.jump_error, float(np.sum(harmonics / responses)))
