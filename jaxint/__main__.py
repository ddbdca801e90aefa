"""``python -m jaxint``: two Bayesian analyses, from log density to table."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy import stats

import jaxint

# Rubin (1981): the estimated effect of coaching on test scores in eight schools.
EFFECTS = [28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0]
STANDARD_ERRORS = [15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0]
MEASUREMENTS = [1.2, 0.4, 2.9, -7.0, 1.6]


def eight_schools(p: dict[str, jax.Array], effects: jax.Array, errors: jax.Array) -> jax.Array:
    """School j's true effect is ``mu + tau * z[j]``."""
    prior = stats.norm.logpdf(p["mu"], 0.0, 5.0) + stats.norm.logpdf(p["z"]).sum()
    prior += jnp.log(2.0) + stats.cauchy.logpdf(p["tau"], 0.0, 5.0)
    return prior + stats.norm.logpdf(effects, p["mu"] + p["tau"] * p["z"], errors).sum()


def cauchy_location(theta: jax.Array, data: jax.Array) -> jax.Array:
    """A normal prior on the centre of Cauchy measurements."""
    return stats.norm.logpdf(theta, 0.0, 3.0) + stats.cauchy.logpdf(data, theta).sum()


def analyse(title: str, log_joint: Callable[..., Any], init: Any, **options: Any) -> None:
    """Print a posterior, and the time of a first and a second call."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        post = jax.block_until_ready(
            jaxint.posterior(jax.random.key(0), log_joint, init, **options)
        )
        seconds.append(time.perf_counter() - start)
    print(f"\n{title}\n{post}")
    print(f"time {seconds[1] * 1e3:.0f} ms, after {seconds[0]:.1f} s for the call that compiled it")


def main() -> None:
    """Run both analyses."""
    device = jax.devices()[0]
    print(f"device {device.device_kind}, JAX {jax.__version__}, {jnp.zeros(()).dtype}")
    analyse(
        "Eight schools (Rubin 1981)",
        eight_schools,
        {"mu": 0.0, "tau": 1.0, "z": jnp.zeros(8)},
        args=(EFFECTS, STANDARD_ERRORS),
        support={"tau": (0, jnp.inf)},
    )
    analyse("Normal prior, Cauchy likelihood", cauchy_location, 0.0, args=(MEASUREMENTS,))


if __name__ == "__main__":
    main()
