"""What every distribution offers to users and to the sampling loop.

Inside jaxint a uniform variate ``u`` travels as its *signed tail*: ``u`` itself below one half,
and ``u - 1`` above. Floats are dense near zero, so both tails keep their full relative precision,
where a plain float32 uniform cannot come closer to one than 6e-8.
"""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.core.arrays import PyTree, floats, is_traced, working_dtype
from jaxint.core.bits import as_key, signed_tails
from jaxint.distributions.supports import Interval, is_set

Requirement = tuple[Any, str]


class Distribution:
    """A distribution over one draw. Every subclass is an immutable pytree.

    A subclass names its pytree children in ``fields`` and its hashable settings in ``settings``,
    sets them with ``_store``, and defines ``support``, ``transform`` and ``log_prob``.
    """

    fields: ClassVar[tuple[str, ...]] = ()
    settings: ClassVar[tuple[str, ...]] = ()
    is_defensive: ClassVar[bool] = False  # fitted to its target, and with tails heavier than it
    is_smooth: ClassVar[bool] = False  # in its parameters, with no kink but at its support's ends

    def __init_subclass__(cls) -> None:
        keys = [jax.tree_util.GetAttrKey(name) for name in cls.fields]

        def flatten(dist: Distribution) -> tuple[list[Any], tuple[Any, ...]]:
            state = vars(dist)
            return [state[name] for name in cls.fields], tuple(state[s] for s in cls.settings)

        def flatten_with_keys(dist: Distribution) -> tuple[Any, tuple[Any, ...]]:
            children, settings = flatten(dist)
            return list(zip(keys, children, strict=True)), settings

        def unflatten(settings: tuple[Any, ...], children: Any) -> Distribution:
            dist = object.__new__(cls)
            vars(dist).update(zip(cls.fields + cls.settings, (*children, *settings), strict=True))
            return dist

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"jaxint: a {type(self).__name__} cannot be changed; make a new one.")

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={getattr(self, name)}" for name in self.fields)
        return f"{type(self).__name__}({shown})"

    def _store(self, **state: Any) -> None:
        """Set the attributes, and refuse parameters that are known to be invalid."""
        vars(self).update(state)
        if is_traced(self):
            return
        for holds, rule in jax.tree.map(np.asarray, self).requirements():
            if not np.all(holds):
                raise ValueError(f"jaxint: {rule}, but got {self!r}.")

    def requirements(self) -> Iterator[Requirement]:
        """Yield (booleans, rule in words) for each condition on the parameters.

        Parameters may be NumPy arrays or tracers here, so use operators and not ``jnp``.
        """
        yield from ()

    @property
    def dimension(self) -> int:
        """The number of uniform variates that one draw takes."""
        raise NotImplementedError

    @property
    def support(self) -> PyTree:
        """An ``Interval`` or ``Integers`` for each leaf of a draw, or None where unknown."""
        raise NotImplementedError

    def transform(self, tails: jax.Array, key: jax.Array | None) -> PyTree:
        """Map ``dimension`` signed tails to one draw; ``key`` serves parts with no quantile."""
        raise NotImplementedError

    def log_prob(self, x: PyTree) -> jax.Array:
        """Return the log density, or log mass, of one draw; it is -inf outside the support."""
        raise NotImplementedError

    def transform_with_log_prob(
        self, tails: jax.Array, key: jax.Array | None
    ) -> tuple[PyTree, jax.Array]:
        """Return a draw and its log density, for subclasses that get both more cheaply."""
        x = self.transform(tails, key)
        return x, self.log_prob(x)

    def prepared(self, draws: int) -> "Distribution":
        """Return the same distribution with whatever set-up pays off over this many draws."""
        return self

    def stepped_parameters(self) -> list[tuple[str, PyTree]]:
        """Name and return the parameters that move a draw by steps: no pathwise gradient."""
        return []

    @property
    def may_repeat(self) -> bool:
        """Whether draws may be discrete, so that a whole sample can miss a value that matters."""
        return bool(self.stepped_parameters())

    @property
    def has_ends(self) -> bool:
        """Whether continuous draws may pile up against a finite end."""
        sets = jax.tree.leaves(self.support, is_leaf=is_set)
        return any(isinstance(each, Interval) and each.may_end for each in sets)

    def inward(self, x: PyTree, log_prob: Any) -> tuple[PyTree, Any]:
        """Move a draw off an end that rounding holds it against; update its log density, if any."""

        def move(support: Any, leaf: Any) -> Any:
            return support.inward(leaf) if isinstance(support, Interval) else leaf

        x = jax.tree.map(move, self.support, x, is_leaf=is_set)
        return x, None if log_prob is None else self.log_prob(x)

    def to_show(self, x: PyTree) -> PyTree:
        """Return a draw as an error message should show it."""

        def plain(leaf: jax.Array) -> jax.Array:
            is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            return jax.random.key_data(leaf) if is_key else leaf

        return jax.tree.map(plain, x)

    def broken_requirements(self) -> dict[str, jax.Array]:
        """Return, for each rule on the parameters, whether it is broken."""
        broken: dict[str, jax.Array] = {}
        for holds, rule in self.requirements():
            broken[rule] = broken.get(rule, False) | ~jnp.all(holds)
        return broken

    def from_uniform(self, u: Any) -> PyTree:
        """Map ``dimension`` numbers in (0, 1) to one draw; uniform ``u`` gives this law."""
        u = jnp.ravel(floats(u, "u"))
        if u.size != self.dimension:
            raise ValueError(
                f"jaxint: from_uniform takes the {self.dimension} numbers of one draw, but got "
                f"{u.size}. Use jax.vmap for many draws."
            )
        # 0 and 1 map to the ends of the support, by the sign of a zero.
        return self.transform(jnp.where(u <= 0.5, u, -(1 - u)), None)

    def sample(self, key: jax.Array) -> PyTree:
        """Return one draw."""
        for_tails, for_rest = jax.random.split(as_key(key))
        stepped = [parameter for _, parameter in self.stepped_parameters()]
        return self.transform(random_tails(for_tails, stepped, self.dimension), for_rest)


@jax.jit(static_argnums=2)
def random_tails(key: jax.Array, stepped: PyTree, dimension: int) -> jax.Array:
    """Draw signed tails. A derivative of a simulator finds this call, and checks ``stepped``."""
    return signed_tails(*jax.random.bits(key, (2, dimension), jnp.uint32))


class Elementwise(Distribution):
    """Independent scalar components, one for each element of the broadcast parameters."""

    is_smooth = True

    def _store_parameters(self, **parameters: Any) -> None:
        name = type(self).__name__
        arrays = {key: floats(value, f"{name}'s {key}") for key, value in parameters.items()}
        try:
            np.broadcast_shapes(*(array.shape for array in arrays.values()))
        except ValueError:
            shapes = " and ".join(f"{key} has shape {a.shape}" for key, a in arrays.items())
            raise ValueError(f"jaxint: {name}'s parameters must broadcast, but {shapes}.") from None
        self._store(**arrays)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one draw."""
        return np.broadcast_shapes(*(np.shape(getattr(self, name)) for name in self.fields))

    @property
    def dimension(self) -> int:
        return math.prod(self.shape)

    def broadcast(self) -> Self:
        """Return a copy whose parameters all have the shape of a draw."""
        return jax.tree.map(lambda parameter: jnp.broadcast_to(parameter, self.shape), self)

    def transform(self, tails: jax.Array, key: jax.Array | None) -> jax.Array:
        return self.broadcast().quantile(tails.reshape(self.shape))

    def log_prob(self, x: Any) -> jax.Array:
        x = jnp.asarray(x, working_dtype())
        if x.shape != self.shape:
            raise ValueError(
                f"jaxint: log_prob takes one draw, of shape {self.shape} for this "
                f"{type(self).__name__}, but got shape {x.shape}. Give the parameters the shape "
                "of a draw, or use jax.vmap for many draws."
            )
        return jnp.sum(self.broadcast().log_density(x))

    def quantile(self, tails: jax.Array) -> jax.Array:
        """Return each component's quantile at its signed tail."""
        raise NotImplementedError

    def log_density(self, x: jax.Array) -> jax.Array:
        """Return each component's log density."""
        raise NotImplementedError


def positive(value: Any, what: str) -> Requirement:
    """Require positive, finite values."""
    return (value > 0) & (value < math.inf), f"{what} must be positive and finite"


def finite(value: Any, what: str) -> Requirement:
    """Require finite values."""
    return abs(value) < math.inf, f"{what} must be finite"
