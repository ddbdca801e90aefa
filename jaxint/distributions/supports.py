"""The sets that draws and parameters live on."""

from dataclasses import dataclass
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Interval:
    """The real numbers between ``low`` and ``high``; either may be infinite or an array."""

    low: Any
    high: Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Integers:
    """The whole numbers from ``low`` to ``high``, both included; ``high`` may be infinite."""

    low: Any
    high: Any
