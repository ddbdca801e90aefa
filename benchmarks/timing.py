"""Timing that is fair on a noisy machine."""

import json
import subprocess
import sys
import time

import jax
import numpy as np


def seconds(call):
    """Return the time of one call."""
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def race(calls, rounds=7):
    """Return each call's median time. They take turns, after one call each to compile."""
    times = [[seconds(call) for call in calls.values()] for _ in range(rounds + 1)]
    return dict(zip(calls, np.median(times[1:], 0).tolist(), strict=True))


def fastest(calls):
    """Return the call that is fastest: a peer's best setting."""
    times = race(dict(enumerate(calls)), rounds=3)
    return calls[min(times, key=times.get)]


def in_new_process(*arguments):
    """Run one of ``benchmarks.fresh``'s jobs, and return what it reports."""
    command = [sys.executable, "-m", "benchmarks.fresh", *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def geometric_mean(rows, column):
    """Return a closing row for a table."""
    return {
        "case": "geometric mean",
        column: float(np.exp(np.mean([np.log(r[column]) for r in rows]))),
    }
