"""The compiler's settings change no result."""

import os
import subprocess
import sys

from tests.support import in_single

PROGRAM = """
import jax, jax.numpy as jnp, jaxint, numpy as np
from scipy import integrate

for names in ("arccos arcsinh arctanh cbrt cos exp expm1 log log1p sin tan tanh", "arctan"):
    names = names.split()
    f = lambda x: [getattr(jnp, name)(x) for name in names]
    means = jaxint.monte_carlo(jax.random.key(0), f, jaxint.Uniform(0.1, 0.9), 2**17).value
    truths = [integrate.quad(getattr(np, name), 0.1, 0.9)[0] / 0.8 for name in names]
    np.testing.assert_allclose(means, truths, rtol=1e-4)
"""


@in_single
def test_a_long_plain_call_gets_the_elementary_functions_right():
    """XLA has miscompiled arctan for wide vectors. The suite's own flags would hide that."""
    ran = subprocess.run([sys.executable, "-c", PROGRAM], env=os.environ | {"XLA_FLAGS": ""})
    assert ran.returncode == 0
