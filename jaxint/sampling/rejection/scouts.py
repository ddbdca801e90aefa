"""A fixed set of coordinates that covers the proposal's bulk and goes far into its tails."""

import functools
import math

import numpy as np

from jaxint.distributions.log_concave import HALF_LOG_2PI

_MAX_NUMBERS = 2**17
_EVEN = 2.0  # the score up to which the points on an axis are about evenly spaced


@functools.lru_cache(32)
def scouts(count: int, size: int, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """Return about ``count`` rows of coordinates, and the log of the volume that each stands for.

    In one dimension they are a grid. Otherwise a quarter each follow the axes and a standard
    normal, and the rest narrower and wider normals.
    """
    count = min(count, max(1 << (_MAX_NUMBERS // size).bit_length() - 1, 64))
    on_axes = count if size == 1 else count // 4
    normals = np.random.default_rng(0).standard_normal((count, size))
    inverse_densities = normals**2 / 2 + HALF_LOG_2PI

    axes = min(size, on_axes // 8)
    level, axis = np.divmod(np.arange(on_axes), axes)
    levels, axis = level[-1] + 1, axis * size // axes
    stretch = math.asinh(reach / _EVEN)
    along = stretch * (2 * level / (levels - 1) - 1)
    rows = np.arange(on_axes)
    normals[rows, axis] = _EVEN * np.sinh(along)
    inverse_densities[rows, axis] = np.log(_EVEN * np.cosh(along) * 2 * stretch)

    plain = (count - on_axes) // 3
    widths = np.ones(count)
    widths[on_axes + plain :] = np.geomspace(0.3, reach / 2, count - on_axes - plain)
    volumes = inverse_densities.sum(1) + size * np.log(widths) - math.log(count)
    return np.clip(normals * widths[:, None], -reach, reach), volumes
