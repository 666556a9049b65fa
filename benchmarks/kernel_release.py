"""Kernel products and Vecchia's gradient, beside a release and on another JAX.

python benchmarks/kernel_release.py RELEASE [PYTHON ...]

RELEASE is a folder that holds the release's `structops/`, which runs under this Python. This
checkout runs under it and under each other PYTHON. Each has one process, and they take turns.
"""

import contextlib
import functools
import os
import pathlib
import statistics
import subprocess
import sys

import jax
import numpy as np
from _timing import compiled, seconds

import structops as so

ROUNDS = 9


def product(kernel, d, columns=1, cross=False, n=15_013, lengthscale=2.0, draw="normal"):
    rng = np.random.default_rng(0)
    x, y = getattr(rng, draw)(size=(2, n, d))
    multiply = lambda p, x, y, v: so.Kernel(kernel(*p), x, y if cross else None) @ v
    return multiply, np.array([lengthscale, 1.5]), x, y, rng.normal(size=(n, columns))


def vecchia(n=50_000):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(n, 2)).astype(np.float32)
    graph = so.neighbors(x, 16)

    def loss(p, x, y):
        k = so.kernels.Matern32(p[0], p[1])
        return so.GaussianProcess(k, x, noise=p[2], graph=graph).log_prob(y)

    return jax.grad(loss), np.array([0.05, 1.0, 0.1]), x, rng.normal(size=n)


RBF = functools.partial(product, so.kernels.RBF)
PROGRAMS = {
    "RBF, d = 3": lambda: RBF(3),
    "the same between two sets": lambda: RBF(3, cross=True),
    "Matérn-3/2, d = 2": lambda: product(so.kernels.Matern32, 2),
    "RBF, d = 16, 11 columns": lambda: RBF(16, 11, lengthscale=4.0),
    "100,000 points in a square": lambda: RBF(2, n=100_000, lengthscale=0.008, draw="uniform"),
    "Vecchia's gradient": vecchia,
}


def serve(name):
    """Answer each line of input with the time of a run and the norm of its result."""
    fn, *args = PROGRAMS[name]()
    args = jax.device_put([a.astype(np.float32) for a in args])
    program, compiling = compiled(fn, *args)
    for _ in sys.stdin:
        taken, result = seconds(program, *args, repeats=1, warmup=0)
        print(taken, compiling, np.linalg.norm(result), jax.__version__, flush=True)


def compare(name, sides):
    def start(python, folder):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        env = os.environ | {"PYTHONPATH": str(folder)}
        return subprocess.Popen([python, __file__, "--serve", name], env=env, **pipes)

    def ask(process):
        print(file=process.stdin, flush=True)
        return process.stdout.readline().split()

    with contextlib.ExitStack() as stack:
        processes = []
        for side in sides:
            processes.append(stack.enter_context(start(*side)))
            ask(processes[-1])
        rounds = [list(map(ask, processes)) for _ in range(3 if "100,000" in name else ROUNDS)]
    times, first = np.array([[float(r[0]) for r in row] for row in rounds]), rounds[0]
    print(f"{name}: the release takes {1e3 * statistics.median(times[:, 0]):.0f} ms")
    for own, (_, compiling, norm, version) in zip(times.T[1:], first[1:], strict=True):
        np.testing.assert_allclose(float(norm), float(first[0][2]), rtol=1e-3)
        print(
            f"  JAX {version}: {1e3 * statistics.median(own):.0f} ms (compiled in "
            f"{float(compiling):.1f} s), {statistics.median(own / times[:, 0]):.2f} of that"
        )


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        serve(sys.argv[2])
    else:
        here = pathlib.Path(__file__).resolve().parents[1]
        ours = [(python, here) for python in (sys.executable, *sys.argv[2:])]
        for name in PROGRAMS:
            compare(name, [(sys.executable, pathlib.Path(sys.argv[1]).resolve()), *ours])
