"""The adaptive methods, each put together from its parts."""

from dataclasses import replace
from functools import partial
from typing import Any

from jax.extend.core import Literal

from jaxint.core.closure import Closure, Program
from jaxint.core.structure import Trait, own_traits, uses
from jaxint.quadrature.adaptive.boxes import solve_boxes
from jaxint.quadrature.adaptive.cumulative import solve_cumulative
from jaxint.quadrature.adaptive.faces import box_boundary
from jaxint.quadrature.adaptive.integrands import Flat
from jaxint.quadrature.adaptive.iterated import solve_iterated
from jaxint.quadrature.adaptive.leibniz import line_boundary
from jaxint.quadrature.adaptive.line import solve_line
from jaxint.quadrature.adaptive.logs import climb_box, climb_line
from jaxint.quadrature.adaptive.problem import Method

LINE = Method("adaptive Gauss", solve_line, line_boundary, climb_line)
CUMULATIVE = replace(LINE, solve=solve_cumulative, has_many_limits=True)
ITERATED = Method("iterated adaptive Gauss", partial(solve_iterated, LINE), None, climb_box)
BOXES = Method("adaptive Gauss products", solve_boxes, partial(box_boundary, False), climb_box)
ALIGNED_BOXES = replace(BOXES, boundary=partial(box_boundary, True))

_EDGES = Trait.KINKS | Trait.JUMPS
_ROOTS = "sqrt", "rsqrt", "cbrt", "pow", "log", "log1p"
_MIXERS = "reduce_sum", "reduce_prod", "dot_general", "cumsum", "reduce_max", "reduce_min", "sort"
_JOINERS = "concatenate", "stack"


def box_method(dimension: int, f: Closure) -> Method:
    """Choose by the dimension and by f's operations.

    Boxes cost far less to compile. But they cannot follow a slanted edge, or reach the mass that a
    singular face holds within its last floats.
    """
    if dimension == 2:
        is_rough = Flat(f).has_edges or any(uses(f.program.jaxpr, name) for name in _ROOTS)
        return ITERATED if is_rough else BOXES
    if dimension > 2 and not _has_slanted_edge(f.program):
        return ALIGNED_BOXES
    return ITERATED if dimension <= 3 else BOXES


def _has_slanted_edge(program: Program) -> bool:
    """Say whether a switch may depend on more than one coordinate."""
    found = []

    def run(jaxpr: Any, inputs: list[int]) -> list[int]:
        """A value depends on no coordinate (0), on one for each element (1), or on more (2)."""
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(var: Any) -> int:
            return 0 if isinstance(var, Literal) else known.get(var, 0)

        for eqn in jaxpr.eqns:
            name, operands = eqn.primitive.name, [read(var) for var in eqn.invars]
            varying = {var for var in eqn.invars if read(var)}
            mixes = name in _MIXERS or (len(varying) > 1 and name not in _JOINERS)
            results = [2 if varying and mixes else max(operands, default=0)] * len(eqn.outvars)
            if name == "jit":
                results = run(eqn.params["jaxpr"].jaxpr, operands)
            found.append(name != "jit" and results[0] == 2 and own_traits(eqn) & _EDGES)
            known.update(zip(eqn.outvars, results, strict=True))
        return [read(var) for var in jaxpr.outvars]

    run(program.jaxpr, [0] * (len(program.jaxpr.invars) - 1) + [1])
    return any(found)
