"""A user's function as a pytree: its program is static, and every number it reads is a leaf.

Each call traces the function afresh, so it cannot go stale. Calls that differ only in numbers get
the same ``Program`` object, and so reuse one compiled executable.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxint.core.arrays import PyTree, is_number_list, working_dtype
from jaxint.core.fingerprint import bind, fingerprint

_PROGRAMS: weakref.WeakValueDictionary[Hashable, "Program"] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Program:
    """The structure of a traced function. Equal structures share one object."""

    jaxpr: Jaxpr
    outputs: jax.tree_util.PyTreeDef


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Closure:
    """A function of one point."""

    program: Program = field(metadata={"static": True})
    constants: list[Any]
    arguments: list[Any]
    literals: dict[str, Any]  # one vector for each dtype: every leaf slows a call down

    @property
    def output(self) -> PyTree:
        """The shape and dtype of each leaf of the result."""
        return self.program.outputs.unflatten([var.aval for var in self.program.jaxpr.outvars])

    def __call__(self, point: PyTree) -> PyTree:
        jaxpr = self.program.jaxpr
        inputs = [*self.constants, *self.arguments, *jax.tree.leaves(point)]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
        used: Counter[str] = Counter()

        def read(eqn: JaxprEqn | None, position: int, var: Any) -> Any:
            if not isinstance(var, Literal):
                return values[var]
            if not _hoisted(eqn, position, var):
                return var.val
            name = var.aval.dtype.name
            used[name] += 1
            return jax.lax.index_in_dim(self.literals[name], used[name] - 1, keepdims=False)

        for eqn in jaxpr.eqns:
            operands = [read(eqn, position, var) for position, var in enumerate(eqn.invars)]
            values.update(zip(eqn.outvars, bind(eqn, *operands), strict=True))
        results = [read(None, position, var) for position, var in enumerate(jaxpr.outvars)]
        return self.program.outputs.unflatten(results)


def _hoisted(eqn: JaxprEqn | None, position: int, literal: Literal) -> bool:
    """Make an input of every scalar but the exponents that XLA turns into cheap operations."""
    if literal.aval.shape or not jnp.issubdtype(literal.aval.dtype, jnp.number):
        return False
    is_exponent = eqn is not None and eqn.primitive.name == "pow" and position == 1
    return not (is_exponent and float(abs(literal.val)) in (0.5, 2.0))


def check_callable(function: Any, name: str) -> None:
    """Refuse anything but a function."""
    if not callable(function):
        raise TypeError(
            f"jaxint: {name} must be a function, but it is {function!r}. Check the order of the "
            "arguments."
        )


def trace(
    function: Callable[..., Any], point: PyTree, args: Any, name: str, exact: bool = False
) -> Closure:
    """Trace ``function(point, *args)``; unless ``exact``, its result takes the working precision.

    ``point`` holds shapes and dtypes, and ``name`` is what error messages call the function.
    Arrays, floats and lists of numbers in ``args`` are traced. Ints, strings and the like reach
    the function as they are, so that they can be shapes and options.
    """
    check_callable(function, name)
    if not isinstance(args, tuple | list):
        raise TypeError(f"jaxint: args must be a tuple. Write args=(value,) for one {type(args)}.")
    leaves, structure = jax.tree.flatten(tuple(args), is_leaf=is_number_list)
    leaves = [np.asarray(leaf) if isinstance(leaf, list) else leaf for leaf in leaves]
    traced = [i for i, leaf in enumerate(leaves) if _is_data(leaf)]
    arguments = [leaves[i] for i in traced]
    outputs = []

    def fresh(arguments: list[Any], point: PyTree) -> list[jax.Array]:
        filled = dict(enumerate(leaves)) | dict(zip(traced, arguments, strict=True))
        results, tree = jax.tree.flatten(
            function(point, *jax.tree.unflatten(structure, filled.values()))
        )
        if not results:
            raise TypeError(f"jaxint: {name} returned nothing. It must return a number or arrays.")
        outputs.append(tree)
        return [jnp.asarray(result) if exact else _inexact(result, name) for result in results]

    try:
        closed = jax.make_jaxpr(fresh)(arguments, point)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise TypeError(
            f"jaxint: {name} needs the concrete value of a traced array. Use jax.numpy in place "
            "of numpy, scipy or math, and jnp.where in place of a Python `if`."
        ) from error

    key, literals = fingerprint(closed.jaxpr, _hoisted)
    program = _PROGRAMS.setdefault((key, outputs[0]), Program(closed.jaxpr, outputs[0]))
    by_dtype: dict[np.dtype, list[Any]] = {}
    for literal in literals:
        by_dtype.setdefault(literal.aval.dtype, []).append(literal.val)
    packed = {dtype.name: np.array(values, dtype) for dtype, values in by_dtype.items()}
    return Closure(program, list(closed.consts), arguments, packed)


def trace_log_density(function: Callable[..., Any], point: PyTree, args: Any, name: str) -> Closure:
    """Trace a function that must return one real number."""
    closure = trace(function, point, args, name)
    output = closure.output
    if getattr(output, "shape", None) != () or output.dtype.kind != "f":
        raise ValueError(
            f"jaxint: {name} must return one real number, the log density of one point, but it "
            f"returns {output}. Add up its terms with jnp.sum."
        )
    return closure


def _is_data(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biufc"
    return isinstance(leaf, jax.Array | float | complex)


def _inexact(result: Any, name: str) -> jax.Array:
    if not (_is_data(result) or isinstance(result, int)):
        raise TypeError(f"jaxint: {name} must return numbers or arrays, but it returns {result!r}.")
    dtype = working_dtype()
    if jnp.iscomplexobj(result):
        dtype = np.result_type(dtype, np.complex64)
    if isinstance(result, jax.Array) and result.dtype == dtype:
        return result
    return jnp.asarray(result, dtype)
