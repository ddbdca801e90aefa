"""The standard normal quantile, in one branch-free formula that vectorises.

``jax.scipy.special.ndtri`` evaluates three formulas and selects one, and XLA's float64 logarithm
may be a scalar library call. Drawing normals is most of the cost of a cheap integrand.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxint.core.elementary import fast_log, polynomial

# From tools/fit_normal_quantile.py. Relative errors: 2e-9 and 7e-17, down to the smallest float.
# fmt: off
_RATIONALS = {
    np.dtype(np.float32): (
        (0.06966560794086595, 1.061647534298255, 3.940281039833878, 4.150368208647738,
         1.253314134757316),
        (0.049253401295644594, 0.8007038425867943, 3.6159427823163086, 6.241551695057477,
         4.311514319841508, 1.0),
    ),
    np.dtype(np.float64): (
        (5.74694834998635e-07, 9.911089251954693e-05, 0.005003031930561279, 0.10482620131453838,
         1.0728137199674017, 5.942946987412559, 19.06654476958063, 36.530722307373374,
         41.48809519773969, 26.945029057901674, 9.153360042632222, 1.2533141373155001),
        (4.0636986816632096e-07, 7.048897343751364e-05, 0.003608896414683026, 0.07780091029741146,
         0.8379586622699609, 5.040878096233749, 18.257694377504357, 41.444868291923086,
         59.55227119273191, 53.37314680859529, 28.588483115310503, 8.303324657486078, 1.0),
    ),
}
# fmt: on


@jax.custom_jvp
@jax.jit
def normal_quantile(tails: jax.Array) -> jax.Array:
    """Return the standard normal quantile at each signed tail."""
    above, below = _RATIONALS[tails.dtype]
    w = -fast_log(2 * jnp.abs(tails))
    s = jnp.sqrt(w + 1) - 1
    # XLA ends a kernel at a division, and would repeat the generator for any later use of tails.
    size = jnp.where(tails == 0, jnp.inf, w * polynomial(above, s))
    return jnp.copysign(size, -tails) / polynomial(below, s)


@normal_quantile.defjvp
def _normal_quantile_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    z = normal_quantile(*primals)
    return z, tangents[0] * (math.sqrt(2 * math.pi) * jnp.exp(z * z / 2))
