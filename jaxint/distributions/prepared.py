"""A distribution together with the table that makes its draws fast."""

from collections.abc import Iterator
from typing import Any

import jax

from jaxint.core.arrays import PyTree
from jaxint.distributions.base import Distribution, Requirement

_MAX_ROWS = 2**21


def pays_off(rows: int, components: int, draws: int, break_even: int) -> bool:
    """Say whether there are enough draws, and room, for a table of ``rows`` per component."""
    return draws >= break_even and rows * components <= _MAX_ROWS


class Prepared(Distribution):
    """``source`` in all but speed: draws come from ``source.look_up(table, tails)``.

    The table's leading axes are the source's components.
    """

    fields = ("source", "table")
    is_smooth = True
    source: Any
    table: PyTree

    def __init__(self, source: Distribution, table: PyTree) -> None:
        vars(self).update(source=source, table=table)

    def __repr__(self) -> str:
        return repr(self.source)

    def requirements(self) -> Iterator[Requirement]:
        return self.source.requirements()

    def stepped_parameters(self) -> list[tuple[str, PyTree]]:
        return self.source.stepped_parameters()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one draw."""
        return self.source.shape

    @property
    def dimension(self) -> int:
        return self.source.dimension

    @property
    def support(self) -> PyTree:
        return self.source.support

    def transform(self, tails: jax.Array, key: jax.Array | None) -> jax.Array:
        return self.source.look_up(self.table, tails.reshape(self.shape))

    def log_prob(self, x: Any) -> jax.Array:
        return self.source.log_prob(x)
