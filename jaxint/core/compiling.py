"""``jax.jit``, with the compiler settings that only an outermost call may have."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


class Effort(enum.Enum):
    """How hard a CPU program is optimised. Compiling is most of a first call."""

    LITTLE = 0  # a few hundred small operations, run once
    SOME = 1  # a small part of the run time
    FULL = 3  # a hot loop


def _cpu_options(effort: Effort) -> dict[str, Any]:
    # LLVM prefers 256-bit vectors even where there are wider ones, which halves a loop's speed.
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    if effort != Effort.FULL:
        options["xla_backend_optimization_level"] = effort.value
        if jax.__version_info__ < (0, 11):
            options["xla_cpu_use_fusion_emitters"] = False  # the older ones take half the time
    return options


def compiled(
    *static_argnums: int, effort: Effort = Effort.FULL
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator like ``jax.jit(static_argnums=...)``."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        jit = functools.partial(jax.jit, function, static_argnums=static_argnums)
        inner, tuned = jit(), jit(compiler_options=_cpu_options(effort))

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            is_outermost = get_opaque_trace_state() == _UNTRACED
            return (tuned if is_outermost and jax.default_backend() == "cpu" else inner)(*args)

        return call

    return decorate
