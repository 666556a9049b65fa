"""A likelihood and its gradient for light curves in three bands, beside tinygp, in float64.

Usage: python benchmarks/light_curves.py [n]

The bands share a Matérn-3/2 kernel in time, and have a matrix of covariances. tinygp takes
that as a sum of kernels of rank one, by the wrapper that its manual gives for many bands.
"""

import sys

import jax
import numpy as np
import tinygp
from _timing import compiled, seconds
from tinygp.kernels import quasisep

import structops as so
from structops.kernels import Coregion, Matern32

jax.config.update("jax_enable_x64", True)

BANDS = 3


class Band(quasisep.Wrapper):
    amplitudes: jax.Array

    def coord_to_sortable(self, x):
        return x[0]

    def observation_model(self, x):
        return self.amplitudes[x[1]] * self.kernel.observation_model(x[0])


def ours(p, t, band, y):
    k = Matern32(p["scale"]).on("t") * Coregion(p["w"] @ p["w"].T).on("band")
    return so.GaussianProcess(k, {"t": t, "band": band}, p["noise"]).log_prob(y)


def by_tinygp(p, t, band, y):
    first, *others = (Band(quasisep.Matern32(p["scale"]), column) for column in p["w"].T)
    k = sum(others, first)
    return tinygp.GaussianProcess(
        k, (t, band), diag=p["noise"], assume_sorted=True
    ).log_probability(y)


def compare(n, rank):
    rng = np.random.default_rng(0)
    t, band = np.sort(rng.uniform(0, n / 20, n)), rng.integers(0, BANDS, n)
    y = (1 + band / 2) * np.sin(t) + 0.3 * rng.normal(size=n)
    p = {"scale": 1.0, "noise": 0.1, "w": np.eye(BANDS, rank) + 0.5}
    args, found = jax.device_put((p, t, band, y)), []
    print(f"n = {n:,}, and the bands' matrix has rank {rank}")
    for name, loss in ("structops", ours), ("tinygp", by_tinygp):
        program, compiling = compiled(jax.value_and_grad(loss), *args)
        time, answer = seconds(program, *args, repeats=9)
        found.append((time, np.hstack([leaf.ravel() for leaf in jax.tree.leaves(answer)])))
        print(f"  {name}: {1e3 * time:.1f} ms, after {compiling:.1f} s to compile", flush=True)
    (time, answer), (theirs, right) = found
    error = np.max(np.abs(answer / right - 1))
    assert error < 1e-8, error
    print(f"  {theirs / time:.1f} times as fast, and they differ by {error:.0e}")


if __name__ == "__main__":
    for rank in (BANDS, 1):
        compare(int(sys.argv[1]) if sys.argv[1:] else 20_000, rank)
