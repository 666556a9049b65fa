"""CPU time to trace and compile a value and its gradient, beside the release.

python benchmarks/compile_times.py RELEASE [program ...] [--repeats N] [--run]

RELEASE is a folder that holds the release's `structops/`. Every measurement has a fresh process,
and the two versions take turns. With `--run`, the compiled programs are timed too, by the clock.
"""

import argparse
import functools
import json
import os
import pathlib
import statistics
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from _timing import seconds
from ragged_segments import batch

import structops as so
import structops.stochastic as st

PARAMETERS = np.array([1.0, 1.0, 0.1], np.float32)  # Lengthscale, variance and noise.


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def likelihood(op, y, **options):
    return jnp.sum(sum(so.inv_quad_logdet(op, y, **options))) / 2


def noisy(p, x):
    return so.Kernel(so.kernels.RBF(p[0], p[1]), x).add_diagonal(p[2])


def ragged():
    """1,000 ragged GPs of two features"""
    loss = lambda p, x, y: likelihood(noisy(p, x), y)
    return loss, PARAMETERS, batch(1000, (2,), 0), batch(1000, (), 1)


def blocks(sizes=range(5, 30)):
    """a block-diagonal of 25 kernels of distinct sizes"""
    loss = lambda p, xs, y: likelihood(so.block_diag([noisy(p, x) for x in xs]), y)
    return loss, PARAMETERS, [normal(n, 2, seed=n) for n in sizes], normal(sum(sizes))


def wide_blocks():
    """the same with 10 to 250 rows"""
    return blocks(range(10, 251, 10))


def sites(count=40):
    """a Python loop of 40 chained Bernoulli sites"""

    @st.expectation
    def cost(logits):
        z = 0.0
        for i in range(count):
            z = st.sample(f"z{i}", st.Bernoulli(logits=logits[i] + z), st.Score())
            st.add_cost((z - 0.3) ** 2)

    return lambda logits, key: cost(logits, key=key), normal(count), jax.random.key(0)


def cg():
    """the CG likelihood, n = 4,096 and d = 8"""
    loss = lambda p, x, y, key: likelihood(noisy(p, x), y, key=key)
    return loss, PARAMETERS * [3, 1, 1], normal(4096, 8), normal(4096, seed=1), jax.random.key(0)


def woodbury():
    """rank 40 plus noise, n = 40,000"""
    loss = lambda p, y: likelihood(so.LowRank(p[0]).add_diagonal(p[1]), y)
    return loss, (normal(40_000, 40), np.float32(0.1)), normal(40_000, seed=1)


def cholesky():
    """the Cholesky likelihood, n = 200"""
    return lambda p, x, y: likelihood(noisy(p, x), y), PARAMETERS, normal(200, 2), normal(200)


def kronecker():
    """a Kronecker product of 30 and 40 rows, plus noise"""

    def loss(p, x, z, y):
        kernels = (so.Kernel(so.kernels.RBF(p[0], p[1]), points) for points in (x, z))
        return likelihood(so.kron(*kernels).add_diagonal(p[2]), y)

    return loss, PARAMETERS, normal(30, 2), normal(40, 2), normal(1200)


def process(p, t, trend=False):
    k = so.kernels.Matern32(p[0], p[1])
    return so.GaussianProcess(k + so.kernels.Linear(variance=p[1]) if trend else k, t, noise=p[2])


def series(trend=False):
    """a time series of 5,000 points"""
    loss = lambda p, t, y: process(p, t, trend).log_prob(y)
    return loss, PARAMETERS, np.linspace(-5, 5, 5000, dtype=np.float32), normal(5000)


def trend():
    """the same with a `Linear` term"""
    return series(trend=True)


def prediction():
    """its posterior's means and variances at 500 times"""

    def loss(p, t, y):
        posterior = process(p, t, trend=True).condition(y)
        return jnp.sum(posterior.mean(t[::10] + 0.1) + posterior.variance(t[::10] + 0.1))

    return loss, *series()[1:]


def logsumexp():
    """a ragged kernel's `logsumexp`, for 1,000 segments"""
    near = lambda p, x: so.Kernel(lambda a, b: -p[0] * jnp.sum((a - b) ** 2), x).logsumexp(-1)
    return lambda p, x: so.ragged.sum(near(p, x)).sum(), PARAMETERS, batch(1000, (2,), 0)


def eager():
    """the first, eager use of a nested operator"""
    a, rows = normal(3, 3), np.array([1, 7, 20])
    grid = so.kron(so.psd(a @ a.T + np.eye(3, dtype="f")), so.Toeplitz(0.5 ** np.arange(4.0)))
    op = so.block_diag(grid, noisy(PARAMETERS, normal(7, 2)), so.Diagonal(1 + normal(5) ** 2))
    op = 2.0 * op + so.LowRank(normal(24, 2))
    parts = [op[3, 5], op[2], op[2:15, 4:20].to_dense(), op[rows, rows + 1], op[rows].to_dense()]
    return jax.block_until_ready([op.to_dense(), op.diagonal(), *parts, so.solve(op, normal(24))])


def eager_solve():
    """a solve on 300 rows, without jit"""
    return so.solve(noisy(PARAMETERS, normal(300, 2)), normal(300))


def eager_woodbury():
    """the same with rank 5 plus noise"""
    return so.solve(so.LowRank(normal(300, 5)).add_diagonal(0.1), normal(300))


def eager_posterior():
    """a posterior's means and variances from 300 points, without jit"""
    posterior = so.GaussianProcess(so.kernels.RBF(), normal(300, 2), 0.1).condition(normal(300))
    return posterior.mean(normal(100, 2)), posterior.variance(normal(100, 2))


EAGER = eager, eager_solve, eager_woodbury, eager_posterior
FIRST = cholesky, cg, woodbury, kronecker, series, trend, prediction, ragged, logsumexp
PROGRAMS = {f.__name__: f for f in (*FIRST, blocks, wide_blocks, sites, *EAGER)}


def measure(name, run):
    """In this process: the CPU seconds, the seconds of a run if asked, and the answer."""
    jax.block_until_ready(jax.jit(lambda a: jnp.linalg.cholesky(a @ a))(np.eye(2)))  # Start XLA.
    if (step := PROGRAMS[name]) in EAGER:
        start = time.process_time()
        answer = jax.block_until_ready(step())
        taken = time.process_time() - start
    else:
        loss, *args = PROGRAMS[name]()
        args = jax.block_until_ready(jax.device_put(args))
        start = time.process_time()
        program = jax.jit(jax.value_and_grad(loss)).lower(*args).compile()
        taken, step = time.process_time() - start, functools.partial(program, *args)
        answer = step()
    norms = [float(jnp.linalg.norm(leaf.ravel())) for leaf in jax.tree.leaves(answer)]
    return taken, seconds(step, repeats=15, warmup=2)[0] if run else None, norms


def in_fresh_process(folder, name, run):
    command = [sys.executable, __file__, "--here", name, *(["--run"] if run else [])]
    env = os.environ | {"PYTHONPATH": str(folder), "JAX_ENABLE_COMPILATION_CACHE": "0"}
    return json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)


def compare(release, name, repeats, run):
    folders = pathlib.Path(release).resolve(), pathlib.Path(__file__).resolve().parents[1]
    rounds = [[in_fresh_process(folder, name, run) for folder in folders] for _ in range(repeats)]
    if name != "sites":  # Its draws need not agree, and CG's estimate only roughly.
        np.testing.assert_allclose(*(r[2] for r in rounds[0]), rtol=0.1 if name == "cg" else 5e-3)
    print(PROGRAMS[name].__doc__)
    for what, index, unit, scale in [("compile", 0, "s", 1), ("run", 1, "ms", 1e3)][: 1 + run]:
        old, new = (statistics.median(r[side][index] for r in rounds) * scale for side in (0, 1))
        print(
            f"  {what}: {new:.2f} {unit}, the release {old:.2f} {unit}: {old / new:.2f}x as quick"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", nargs="?")
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--run", action="store_true")
    parser.add_argument("--here", choices=list(PROGRAMS), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        print(json.dumps(measure(options.here, options.run)))
    elif options.release is None or not pathlib.Path(options.release, "structops").is_dir():
        parser.error(f"RELEASE must be a folder that holds structops/, but got {options.release}")
    else:
        for name in options.programs:
            compare(options.release, name, options.repeats, options.run)
