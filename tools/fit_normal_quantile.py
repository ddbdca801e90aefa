"""Print the coefficients in ``jaxint/distributions/gaussian.py``. Needs mpmath.

With ``w = -log(2 tail)`` and ``s = sqrt(w + 1) - 1``, the quantile's size is ``w P(s) / Q(s)``.
The fit is linearised least squares, reweighted towards the smallest worst relative error.
"""

import mpmath as mp

mp.mp.dps = 60


def ratio(s: mp.mpf) -> mp.mpf:
    """Return the quantile's size over w."""
    w = s * (s + 2)
    return mp.findroot(lambda z: mp.log(2 * mp.ncdf(-z)) + w, 1.5 * s) / w


def fit(degree: int, largest_w: int, nodes: int = 120) -> tuple[list[float], list[float], float]:
    """Return P and Q, highest power first, and the worst relative error."""
    top = mp.log(largest_w + 1) / 2
    grid = [mp.expm1(top * mp.sin(mp.pi * (i + 0.5) / (2 * nodes)) ** 2) for i in range(nodes)]
    truth = [ratio(s) for s in grid]
    below, weights = [mp.mpf(1)] * nodes, [mp.mpf(1)] * nodes
    for step in range(12):
        scales = [mp.sqrt(w) / (q * g) for w, q, g in zip(weights, below, truth, strict=True)]
        rows = [
            [c * s**k for k in range(degree)] + [-c * g * s ** (k + 1) for k in range(degree)]
            for s, g, c in zip(grid, truth, scales, strict=True)
        ]
        sides = [c * g for c, g in zip(scales, truth, strict=True)]
        solution = list(mp.qr_solve(mp.matrix(rows), mp.matrix(sides))[0])[::-1]
        p, q = solution[degree:], [*solution[:degree], 1]
        below = [abs(mp.polyval(q, s)) for s in grid]
        errors = [
            abs(mp.polyval(p, s) / mp.polyval(q, s) / g - 1)
            for s, g in zip(grid, truth, strict=True)
        ]
        if step > 4:
            weights = [w * e / max(errors) for w, e in zip(weights, errors, strict=True)]
    return [float(c) for c in p], [float(c) for c in q], float(max(errors))


if __name__ == "__main__":
    for name, degree, largest_w in (("float32", 5, 88), ("float64", 12, 709)):
        print(name, *fit(degree, largest_w), sep="\n")
