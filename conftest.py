"""Settings for every test and doctest. JAX_ENABLE_X64=1 selects float64."""

import os

import jax
from hypothesis import settings

from jaxint.core.compiling import Effort, cpu_options

# Compiling is most of the suite's time, so traced programs get the effort of a short plain call.
options = cpu_options(Effort.SOME, vector_width=256)
flags = [f"--{name}={str(value).lower()}" for name, value in options.items()]
os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])

jax.config.update("jax_numpy_rank_promotion", "raise")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
