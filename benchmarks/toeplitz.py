"""Toeplitz solves against SciPy's `solve_toeplitz`, and the exact log-determinant's cost.

Run: python benchmarks/toeplitz.py [n].
"""

import sys

import jax
import numpy as np
import scipy.linalg
from _timing import compiled, seconds

import structops as so

if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    n = int(sys.argv[1]) if sys.argv[1:] else 20_000
    lag, b = np.arange(n), np.random.default_rng(0).normal(size=n)
    smooth, slow = np.exp(-((lag / 50) ** 2) / 2) + 0.1 * (lag == 0), (1.0 + lag) ** -0.5
    psd = lambda column: so.psd(so.Toeplitz(column))
    cases = {
        "RBF plus noise, psd": (psd, smooth),
        "long memory, symmetric": (so.Toeplitz, slow),
        "not symmetric": (so.Toeplitz, (1.0 + lag) ** -1.5, (1.0 + lag) ** -1.2),
    }
    for name, (build, *arrays) in cases.items():
        solve = lambda b, *arrays, build=build: so.solve(build(*arrays), b, return_info=True)
        solve, setup = compiled(solve, b, *arrays)
        ours, (x, info) = seconds(solve, b, *arrays)
        given = (arrays[0], arrays[-1]), b
        peer, expected = seconds(scipy.linalg.solve_toeplitz, *given, repeats=1, warmup=0)
        np.testing.assert_allclose(x, expected, atol=1e-8 * abs(expected).max())
        print(f"{name}: {1e3 * ours:.1f} ms in {info.steps} steps, compiled in {setup:.1f} s")
        print(f"  SciPy {1e3 * peer:.0f} ms, {peer / ours:.0f}× as long")

    both, setup = compiled(jax.value_and_grad(lambda c: so.logdet(psd(c))), 0.9**lag)
    time, (value, _) = seconds(both, smooth, repeats=2, warmup=0)
    np.testing.assert_allclose(both(0.9**lag)[0], (n - 1) * np.log(1 - 0.81))
    memory = both.memory_analysis().temp_size_in_bytes / 2**20
    print(f"logdet with its gradient: {time:.2f} s, {memory:.1f} MiB, compiled in {setup:.1f} s")
