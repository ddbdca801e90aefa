"""Reading from a function's jaxpr where it may peak, kink, jump or blow up.

No set of nodes can see every spike, but nearly every spike is written as a function of ``x - c``.
Each intermediate value is followed for as long as it is a polynomial, of degree two at most, in x
or in an invertible function of x. Where such a value enters a nonlinear operation, its root is a
landmark. A landmark is only a hint: a false one costs time, and one that cannot be solved is NaN.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxint.core.fingerprint import bind
from jaxint.core.structure import Trait, interpret, own_traits

MOST = 64


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LINEAR = _names("add add_any sub neg concatenate stack")
_LINEAR_IN_FIRST = _names(
    "broadcast_in_dim convert_element_type copy dynamic_slice gather reduce_sum reshape rev slice "
    "split squeeze stop_gradient transpose unstack"
)
_COMPARISONS = _names("lt le gt ge max min clamp")
_SHARP = _names("abs sign")
_SINGULAR = _names("log sqrt rsqrt cbrt pow integer_pow")
_PEAKED = _names("exp exp2 cosh sinh tanh logistic erf erfc atan asinh log1p square")
_INVERSES: dict[str, Callable[[jax.Array], list[jax.Array]]] = {
    "exp": lambda y: [jnp.log(y)],
    "log": lambda y: [jnp.exp(y)],
    "log1p": lambda y: [jnp.expm1(y)],
    "expm1": lambda y: [jnp.log1p(y)],
    "sqrt": lambda y: [y * y],
    "abs": lambda y: [y, -y],
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Landmarks:
    """Places that are worth a look."""

    smooth: jax.Array  # centres of peaks and poles, which a value of f there gives away
    sharp: jax.Array  # kinks and jumps
    is_complete: bool = field(
        metadata={"static": True}
    )  # there are sharp ones, and every switch of f could be read
    is_legible: bool = field(metadata={"static": True})  # so could all that can make a peak


class _Form(NamedTuple):
    """A polynomial in a scalar function of x, and that function's inverse branches."""

    terms: list[Any]  # coefficients, from the constant up
    invert: Callable[[jax.Array], list[jax.Array]]


def find_landmarks(f: Callable[[Any], Any], origin: Any, direction: Any) -> Landmarks:
    """Return the steps s at which ``origin + s * direction`` is a landmark of ``f``.

    A coordinate of ``origin`` that is not known may be NaN.
    """
    reader = _Reader()
    interpret(f, origin, _Form([origin, direction], lambda s: [s]), reader.apply)
    empty = np.zeros(0, origin.dtype)
    smooth, sharp = (jnp.concatenate([empty, *found]) for found in reader.found)
    return Landmarks(smooth, sharp, len(sharp) > 0 and not reader.has_missed, reader.is_legible)


class _Reader:
    """A value is a ``_Form``, an array if it does not depend on x, or else None."""

    def __init__(self) -> None:
        self.found: tuple[list[jax.Array], list[jax.Array]] = [], []
        self.seen: list[tuple[_Form, bool]] = []
        self.has_missed, self.is_legible = False, True

    def apply(self, eqn: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        forms = [x for x in operands if isinstance(x, _Form)]
        is_known = all(x is not None for x in operands)
        if is_known and not forms:
            return bind(eqn, *operands)
        is_known = is_known and all(form.invert is forms[0].invert for form in forms)
        self.look(eqn, operands, is_known)
        is_real = all(jnp.issubdtype(var.aval.dtype, jnp.floating) for var in eqn.outvars)
        results: Any = _follow(eqn, operands, forms) if is_known and is_real else None
        return results or [None] * len(eqn.outvars)

    def look(self, eqn: JaxprEqn, operands: list[Any], is_known: bool) -> None:
        name = eqn.primitive.name
        is_plain = name in _LINEAR | _LINEAR_IN_FIRST | {"mul"}
        is_plain |= name == "div" and operands[1] is not None
        self.is_legible &= is_plain or (is_known and name in _SHARP | _SINGULAR | _PEAKED)
        if name in _COMPARISONS | _SHARP:
            self.has_missed |= not is_known
        else:
            self.has_missed |= Trait.JUMPS in own_traits(eqn)
        if name in _COMPARISONS and is_known:
            for left, right in pairwise(operands):
                self.note(_difference(left, right), is_sharp=True, has_roots=True)
        elif name in _SHARP | _SINGULAR | _PEAKED:
            self.note(operands[0], name in _SHARP, name not in _PEAKED)
        elif name == "div":
            self.note(operands[1], is_sharp=False, has_roots=True)
        elif name in ("mul", "dot_general") and all(isinstance(x, _Form) for x in operands):
            self.note(operands[0], is_sharp=False, has_roots=False)

    def note(self, form: Any, is_sharp: bool, has_roots: bool) -> None:
        """Record a line's root, or a parabola's vertex and perhaps its roots."""
        if not isinstance(form, _Form) or any(f is form and s >= is_sharp for f, s in self.seen):
            return
        self.seen.append((form, is_sharp))
        if len(form.terms) == 2:
            places = [-form.terms[0] / form.terms[1]]
        else:
            c, b, a = form.terms
            vertex = -b / (2 * a)
            places = [vertex]
            if has_roots:
                q = -(b + jnp.copysign(jnp.sqrt(b * b - 4 * a * c), b)) / 2
                places = [jnp.where(jnp.isnan(q), vertex, q / a), c / q]
        for place in places:
            for step in form.invert(place):
                if step.size + sum(x.size for kind in self.found for x in kind) <= MOST:
                    self.found[is_sharp].append(step.ravel())
                else:
                    self.has_missed, self.is_legible = True, False


def _terms(value: Any, count: int) -> list[Any]:
    terms = value.terms if isinstance(value, _Form) else [value]
    return terms + [jnp.zeros_like(terms[0]) for _ in range(count - len(terms))]


def _difference(left: Any, right: Any) -> _Form | None:
    forms = [x for x in (left, right) if isinstance(x, _Form)]
    if not forms:
        return None
    count = max(len(form.terms) for form in forms)
    pairs = zip(_terms(left, count), _terms(right, count), strict=True)
    return _Form([x - y for x, y in pairs], forms[0].invert)


def _follow(eqn: JaxprEqn, operands: list[Any], forms: list[_Form]) -> list[_Form] | None:
    """Return the operation's results, if they are forms."""
    name, first, invert = eqn.primitive.name, operands[0], forms[0].invert
    is_first_alone = forms[0] is first and len(forms) == 1

    def collect(terms: list[list[Any]]) -> list[_Form]:
        return [_Form(list(each), invert) for each in zip(*terms, strict=True)]

    if name in _LINEAR:
        columns = [_terms(x, max(len(form.terms) for form in forms)) for x in operands]
        return collect([bind(eqn, *row) for row in zip(*columns, strict=True)])
    if is_first_alone and (name in _LINEAR_IN_FIRST or name == "div"):
        return collect([bind(eqn, term, *operands[1:]) for term in first.terms])
    if name in ("mul", "dot_general"):
        return _product(lambda x, y: bind(eqn, x, y)[0], first, operands[1], invert)
    if name == "square" or (name == "integer_pow" and eqn.params["y"] == 2):
        return _product(jnp.multiply, first, first, invert)
    if len(forms) > 1 or len(forms[0].terms) > 2 or eqn.outvars[0].aval.shape:
        return None
    undo = _inverse(eqn, operands)
    if undo is None:
        return None
    offset, slope = forms[0].terms

    def unwind(y: jax.Array) -> list[jax.Array]:
        return [x for inner in undo(y) for x in invert((inner - offset) / slope)]

    return [_Form([jnp.zeros_like(offset), jnp.ones_like(offset)], unwind)]


def _product(multiply: Any, left: Any, right: Any, invert: Any) -> list[_Form] | None:
    left, right = _terms(left, 0), _terms(right, 0)
    if len(left) + len(right) > 4:
        return None
    terms: dict[int, Any] = {}
    for i, x in enumerate(left):
        for j, y in enumerate(right):
            terms[i + j] = terms[i + j] + multiply(x, y) if i + j in terms else multiply(x, y)
    return [_Form(list(terms.values()), invert)]


def _inverse(eqn: JaxprEqn, operands: list[Any]) -> Callable[[jax.Array], list[jax.Array]] | None:
    name = eqn.primitive.name
    if name == "div":
        return lambda y: [operands[0] / y]
    if name == "pow" and isinstance(operands[0], _Form):
        return lambda y: [y ** (1 / operands[1])]
    if name == "pow":
        return lambda y: [jnp.log(y) / jnp.log(operands[0])]
    return _INVERSES.get(name)
