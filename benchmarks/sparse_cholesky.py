"""The logdet of a precision on a Delaunay mesh, with its gradient in every entry, in float64.

The peer is sparsax, which calls CHOLMOD. It keeps factors that it has seen, so each step has new
values. Memory is the peak of the process before the peer is imported.

Run: python benchmarks/sparse_cholesky.py [nodes]
"""

import itertools
import resource
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
import scipy.spatial
from _timing import seconds

import structops as so


def precision(n):
    corners = scipy.spatial.Delaunay(np.random.default_rng(0).random((n, 2))).simplices
    ends = corners.ravel(), np.roll(corners, 1, axis=1).ravel()
    sides = scipy.sparse.coo_array((np.ones(corners.size), ends), (n, n))
    edges = 1.0 * (sides + sides.T > 0)
    return (scipy.sparse.diags_array(edges.sum(1) + 0.1) - edges).tocoo()


def measured(logdet, values):
    """The seconds of the first call and of a later one, and the result of the first."""
    step, start = jax.jit(jax.value_and_grad(logdet)), time.perf_counter()
    result = jax.block_until_ready(step(values))
    first, others = time.perf_counter() - start, (values * (2 + i) for i in itertools.count())
    return first, seconds(lambda: step(next(others)), repeats=3, warmup=0)[0], result


def main(n=200_000):
    jax.config.update("jax_enable_x64", True)
    q = precision(n)
    values, rows, columns = jnp.asarray(q.data), q.row, q.col
    logdet = lambda values: so.logdet(so.psd(so.Sparse(values, rows, columns, (n, n))))
    first, ours, (value, gradient) = measured(logdet, values)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6

    import sparsax

    _, theirs, (expected, slopes) = measured(lambda v: sparsax.logdet(rows, columns, v, n), values)
    # The peer reads the upper triangle, so an entry there has the slope of both of its places.
    share = np.sign(columns - rows) + 1
    assert abs(value / expected - 1) < 1e-12 and np.abs(gradient * share - slopes).max() < 1e-10
    print(f"{n:,} nodes: {ours * 1e3:.0f} ms; sparsax {theirs * 1e3:.0f} ms; {theirs / ours:.1f}×")
    print(f"first call: {first:.1f} s, or {first / theirs:.1f} of sparsax's steps; {peak:.2f} GB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
