"""``jax.jit``, with the compiler settings that only an outermost call may have."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

# LLVM prefers 256-bit vectors even where there are wider ones, which halves the loop's speed.
CPU_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}

with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


def compiled(*static_argnums: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator like ``jax.jit(static_argnums=...)``."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        inner = jax.jit(function, static_argnums=static_argnums)
        outermost = jax.jit(function, static_argnums=static_argnums, compiler_options=CPU_OPTIONS)

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            return (outermost if get_opaque_trace_state() == _UNTRACED else inner)(*args)

        return call

    return decorate
