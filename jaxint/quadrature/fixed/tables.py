"""An axis whose nodes are listed."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.quadrature.fixed.grid import Index, Nodes


def toward(index: Any, centre: Any, steps: Any) -> Any:
    """Move int32 or float indices up to this many steps towards the centre."""
    if isinstance(steps, int) and not steps:
        return index
    return index + jnp.clip(centre - index, -steps, steps)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Table:
    """Points (coordinate, node), with their weights and any dampers.

    The nodes may be several ``runs`` of one length, each with a mode and tails of its own.
    """

    points: Any
    weights: Any
    dampers: Any = None
    runs: int = field(default=1, metadata={"static": True})

    @property
    def size(self) -> int:
        """The number of nodes."""
        return self.weights.shape[-1]

    def heaviest(self) -> jax.Array:
        """Return the node of the largest weight."""
        return jnp.asarray(self.points)[:, jnp.argmax(abs(self.weights))]

    def at(self, index: Index, inward: Any = 0) -> Nodes:
        """Return nodes and their weights."""
        flat, columns = index.flat, Nodes(self.points, self.weights, self.dampers)
        is_still = self.dampers is None or (isinstance(inward, int) and not inward)
        if is_still and isinstance(flat, np.ndarray) and np.array_equal(flat[0], range(self.size)):
            return jax.tree.map(lambda column: column[..., None, :], columns)
        place = jnp.minimum(flat, self.size - 1).astype(np.int32)
        if not is_still:
            length = self.size // self.runs
            modes = jnp.argmax(jnp.reshape(self.weights, (self.runs, length)), 1).astype(np.int32)
            place = toward(place, place // length * length + modes[place // length], inward)
        nodes = jax.tree.map(lambda column: jnp.take(column, place, -1, mode="clip"), columns)
        return nodes._replace(weights=jnp.where(flat < self.size, nodes.weights, 0))
